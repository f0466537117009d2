"""`export`: claims the destination, writes the unfinished shards, and publishes the dataset."""

import functools
import logging
from collections.abc import Callable, Sequence

from grain_robot import threads
from grain_robot.conversion import claiming
from grain_robot.conversion.workers import write_in_workers
from grain_robot.core.field import step_bytes
from grain_robot.errors import ConfigError
from grain_robot.exporting.lerobot import records
from grain_robot.exporting.lerobot.features import Options
from grain_robot.exporting.lerobot.meta import INFO, NOTE, write_meta
from grain_robot.exporting.lerobot.plan import Plan, Shard, plan_export
from grain_robot.exporting.lerobot.tables import write_table
from grain_robot.exporting.lerobot.videos import write_videos
from grain_robot.formats.opening import DatasetPath, open_whole
from grain_robot.progress import progress_bar
from grain_robot.storage import documents
from grain_robot.storage.location import Location, PathLike
from grain_robot.storage.paths import locate

_log = logging.getLogger("grain_robot")
# A smaller dataset is written in less time than it takes to start workers.
_QUICK_BYTES = 16 << 20
_QUICK_EPISODES = 100


def export(src: DatasetPath, dst: PathLike, options: Options, workers: int | None) -> None:
    destination = locate(dst)
    claiming.require_outside(destination, src)
    with claiming.writing(destination):
        _earlier_job(destination)  # A destination that no plan can have is refused before the data is read.
    plan = plan_export(open_whole(src), destination, options)
    with claiming.writing(destination), claiming.locked(destination):
        if _claim(plan):
            shards = plan.shards()
            with claiming.locked(plan.work):  # This also deletes what killed workers have left there.
                _write_shards(plan, shards, workers or _usual_workers(plan))
                write_meta(plan, shards)
        plan.work.delete()


def _usual_workers(plan: Plan) -> int:
    size = int(plan.starts[-1]) * sum(step_bytes(feature.field) for feature in plan.features)
    is_quick = size < _QUICK_BYTES and len(plan.episodes) < _QUICK_EPISODES
    return 1 if is_quick else threads.usable_cores()


def _is_finished(destination: Location) -> bool:
    return (destination / INFO).size() is not None


def _earlier_job(destination: Location) -> str | None:
    """The signature of the job that has begun or finished here, or None for an empty place. It refuses any other."""
    if _is_finished(destination):
        if (destination / NOTE).size() is None:
            raise _holds_a_dataset(destination)
        with documents.parsing(destination / NOTE):
            return str(documents.read_json(destination / NOTE)["job"])
    return claiming.unfinished_job(destination)


def _holds_a_dataset(destination: Location) -> ConfigError:
    return ConfigError(f"{destination} already holds a dataset. Choose an empty folder, or delete that one.")


def _claim(plan: Plan) -> bool:
    """Marks the destination as this plan's, or refuses it. False if this very export has already finished there."""
    if not _is_finished(plan.destination):
        claiming.claim(plan.destination, plan.signature)
        return True
    if _earlier_job(plan.destination) != plan.signature:
        raise _holds_a_dataset(plan.destination)
    _log.warning("%s already holds this conversion.", plan.destination)
    return False


def _write_shards(plan: Plan, shards: Sequence[Shard], workers: int) -> None:
    todo = [shard for shard in shards if records.summary_of(plan, shard) is None]
    total = sum(len(shard.episodes) for shard in shards)
    left = sum(len(shard.episodes) for shard in todo)
    videos = sum(shard.camera is not None for shard in todo)
    work = functools.partial(_write_shard, plan, max(1, workers // max(1, videos)))
    with progress_bar("Exporting", total, "piece", initial=total - left) as bar:
        write_in_workers(work, todo, workers, bar.update)


def _write_shard(plan: Plan, cores: int, shard: Shard, episode_done: Callable[[], object]) -> None:
    with claiming.writing(plan.destination), plan.work.scratch() as scratch:
        if shard.camera is None:
            written = write_table(plan, shard, scratch, episode_done)
        else:
            written = write_videos(plan, shard, scratch, cores, episode_done)
        records.publish(plan, shard, written, scratch)
