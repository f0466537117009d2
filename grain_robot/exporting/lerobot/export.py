"""`export`: claims the destination, writes the unfinished shards, and publishes the dataset."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence

from grain_robot import subprocesses, threads
from grain_robot.core.field import step_bytes
from grain_robot.errors import ConfigError, DatasetError, Error, abridged, describe
from grain_robot.exporting.lerobot import records
from grain_robot.exporting.lerobot.features import Options
from grain_robot.exporting.lerobot.meta import INFO, NOTE, write_meta
from grain_robot.exporting.lerobot.plan import Plan, Shard, plan_export
from grain_robot.exporting.lerobot.tables import write_table
from grain_robot.exporting.lerobot.videos import write_videos
from grain_robot.formats.opening import DatasetPath, open_whole, roots_of
from grain_robot.formats.store.manifest import UNFINISHED
from grain_robot.progress import progress_bar
from grain_robot.storage import documents
from grain_robot.storage.local import SCRATCH_PREFIX, Local
from grain_robot.storage.location import Location, PathLike
from grain_robot.storage.paths import locate

_log = logging.getLogger("grain_robot")
_STRAY_FILES = (".DS_Store", "Thumbs.db", "desktop.ini", "lost+found")
_MARK = "job-"
# A smaller dataset is written in less time than it takes to start workers.
_QUICK_BYTES = 16 << 20
_QUICK_EPISODES = 100


def export(src: DatasetPath, dst: PathLike, options: Options, workers: int | None) -> None:
    destination = locate(dst)
    for root in roots_of(src):
        if destination.is_within(root):
            raise ConfigError(f"{destination} lies in the dataset {root}. Convert into a folder outside it.")
    with _writing(destination):
        _earlier_job(destination)  # A destination that no plan can have is refused before the data is read.
    plan = plan_export(open_whole(src), destination, options)
    with _writing(destination), _locked(destination):
        if _claim(plan):
            shards = plan.shards()
            with _locked(plan.work):  # This also deletes what killed workers have left there.
                _write_shards(plan, shards, workers or _usual_workers(plan))
                write_meta(plan, shards)
        plan.work.delete()


def _usual_workers(plan: Plan) -> int:
    size = int(plan.starts[-1]) * sum(step_bytes(feature.field) for feature in plan.features)
    is_quick = size < _QUICK_BYTES and len(plan.episodes) < _QUICK_EPISODES
    return 1 if is_quick else threads.usable_cores()


def _locked(folder: Location) -> contextlib.AbstractContextManager[None]:
    return folder.locked() if isinstance(folder, Local) else contextlib.nullcontext()


@contextlib.contextmanager
def _writing(destination: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DatasetError(
            f"Cannot write to {destination}: {describe(error)}. Mend that and run this again; finished files are kept."
        ) from error


def _is_finished(destination: Location) -> bool:
    return (destination / INFO).size() is not None


def _earlier_job(destination: Location) -> str | None:
    """The signature of the job that has begun or finished here, or None for an empty place. It refuses any other."""
    if _is_finished(destination):
        if (destination / NOTE).size() is None:
            raise _holds_a_dataset(destination)
        with documents.parsing(destination / NOTE):
            return str(documents.read_json(destination / NOTE)["job"])
    work = destination / UNFINISHED
    for name in work.file_names():
        if name.startswith(_MARK):
            return name.removeprefix(_MARK)
    found = [*destination.file_names(), *work.file_names()]
    found += [name for name in destination.folders() if name != UNFINISHED]
    found += [name for name in work.folders() if not name.startswith(SCRATCH_PREFIX)]
    if others := [name for name in found if name not in _STRAY_FILES]:
        raise ConfigError(f"{destination} is not empty (it holds {abridged(others)}). Choose a new or empty folder.")
    return None


def _holds_a_dataset(destination: Location) -> ConfigError:
    return ConfigError(f"{destination} already holds a dataset. Choose an empty folder, or delete that one.")


def _claim(plan: Plan) -> bool:
    """Marks the destination as this plan's, or refuses it. False if this very export has already finished there."""
    earlier = _earlier_job(plan.destination)
    if _is_finished(plan.destination):
        if earlier != plan.signature:
            raise _holds_a_dataset(plan.destination)
        _log.warning("%s already holds this conversion.", plan.destination)
        return False
    if earlier is None:
        plan.work.write(f"{_MARK}{plan.signature}", b"")
    elif earlier != plan.signature:
        raise ConfigError(
            f"{plan.destination} holds an unfinished conversion of other data or with other options. Finish that one, "
            "delete the folder, or choose another."
        )
    return True


def _write_shards(plan: Plan, shards: Sequence[Shard], workers: int) -> None:
    todo = [shard for shard in shards if records.summary_of(plan, shard) is None]
    total = sum(len(shard.episodes) for shard in shards)
    left = sum(len(shard.episodes) for shard in todo)
    videos = sum(shard.camera is not None for shard in todo)
    work = functools.partial(_write_shard, plan, max(1, workers // max(1, videos)))
    with progress_bar("Exporting", total, "piece", initial=total - left) as bar:
        try:
            subprocesses.results_of(work, todo, workers, bar.update)
        except subprocesses.WorkerDiedError as error:
            raise Error(
                f"{error} Run this again, with fewer workers if memory ran out; finished files are kept."
            ) from error


def _write_shard(plan: Plan, cores: int, shard: Shard, episode_done: Callable[[], object]) -> None:
    with _writing(plan.destination), plan.work.scratch() as scratch:
        if shard.camera is None:
            written = write_table(plan, shard, scratch, episode_done)
        else:
            written = write_videos(plan, shard, scratch, cores, episode_done)
        records.publish(plan, shard, written, scratch)
