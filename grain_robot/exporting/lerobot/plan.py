"""What an export is to write. Making the plan refuses what LeRobot cannot hold, and writes nothing."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from grain_robot.codecs.resize import Resize
from grain_robot.conversion.signature import is_digested_whole
from grain_robot.core.field import step_bytes
from grain_robot.core.rows import groups, starts_of
from grain_robot.errors import ConfigError, DatasetError, abridged
from grain_robot.exporting.lerobot.copying import runs_of
from grain_robot.exporting.lerobot.features import Feature, Options, features_of
from grain_robot.exporting.lerobot.names import COUNTERS
from grain_robot.exporting.lerobot.tasks import Tasks, as_text
from grain_robot.formats.opening import refuse_lost
from grain_robot.formats.store.manifest import UNFINISHED
from grain_robot.progress import progress_bar
from grain_robot.sources import lasting_ids
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.identity import evenly_spaced
from grain_robot.sources.splits import stored_splits
from grain_robot.storage import documents
from grain_robot.storage.location import Location

_log = logging.getLogger("grain_robot")
VERSION = 1  # Of what an export holds beside LeRobot's own, and of an unfinished one's files.
FILES_A_CHUNK = 1000
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
# A shard's size before compression. A small dataset is cut finer, so that many workers have something to do.
_FEWEST_SHARDS = 64
_SMALLEST_SHARD = 16 << 20
_LARGEST_TABLE = 128 << 20
_LARGEST_VIDEO = 4 << 30
_EXACT_SECONDS = 2048  # Later, a float32 timestamp may be off by more than lerobot tolerates.


class Shard(NamedTuple):
    """One task of a worker: the table of some episodes, or their video of one camera."""

    camera: Feature | None
    number: int  # Among the tables, or among this camera's shards.
    runs: Sequence[range]  # The episodes, by their numbers in the export. Those of a run share frames of a video.

    @property
    def episodes(self) -> range:
        return range(self.runs[0].start, self.runs[-1].stop)


@dataclasses.dataclass
class Plan:
    source: EpisodeSource
    destination: Location
    episodes: np.ndarray  # For each episode of the export, its number in the source.
    starts: np.ndarray  # Each one's first row in the export, followed by the number of rows.
    rate: Fraction
    features: Sequence[Feature]  # Without the counters.
    tasks: Tasks
    resize: Resize | None
    is_lerobot: bool  # Whether the source's episodes come from a LeRobot dataset.
    signature: str  # A digest of the input and options. Finished shards are kept only for a plan with the same one.

    @property
    def work(self) -> Location:
        return self.destination / UNFINISHED

    @property
    def cameras(self) -> list[Feature]:
        """The features that are written as video."""
        return [feature for feature in self.features if feature.form == "video"]

    @property
    def columns(self) -> list[Feature]:
        return [feature for feature in self.features if feature.form != "video"]

    def rows_of(self, episode: int) -> np.ndarray:
        """The source's rows for an episode of the export."""
        return self.source._rows_of_episode(int(self.episodes[episode]))

    def shards(self) -> list[Shard]:
        """They do not depend on the number of workers. The slow ones come first."""
        shards = []
        for camera in self.cameras:
            shards += self._cut(camera, step_bytes(camera.field), _LARGEST_VIDEO)
        row_bytes = 8 * len(COUNTERS) + sum(step_bytes(feature.field) for feature in self.columns)
        return shards + self._cut(None, row_bytes, _LARGEST_TABLE)

    def _cut(self, camera: Feature | None, row_bytes: int, largest: int) -> list[Shard]:
        size = min(largest, max(_SMALLEST_SHARD, int(self.starts[-1]) * row_bytes // _FEWEST_SHARDS))
        if camera is None or camera.is_resized:
            runs = [range(episode, episode + 1) for episode in range(len(self.episodes))]
        else:
            runs = runs_of(self.source, camera.field_name, self.episodes)
        members = groups(self.starts[[run.start for run in runs]] * row_bytes // size)
        return [Shard(camera, number, runs[some[0] : some[-1] + 1]) for number, (_, some) in enumerate(members)]


def place_of_file(number: int) -> dict[str, int]:
    return {"chunk_index": number // FILES_A_CHUNK, "file_index": number % FILES_A_CHUNK}


def as_json(metadata: Any) -> str:
    return json.dumps(metadata, default=_plain, skipkeys=True)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def plan_export(source: EpisodeSource, destination: Location, options: Options) -> Plan:
    name = source.source_info.name
    if not source.fps:
        raise ConfigError(
            f"{name} does not say how many steps it has in a second, which LeRobot needs. Give that as stored_fps."
        )
    episodes = _episodes_of(source)
    metadata = list(source._metadata_of_episodes(episodes))
    is_lerobot = {"episode_index", "length"} <= metadata[0].keys() and (
        "tasks" in metadata[0] or "frame_index" in source.fields
    )
    tasks = Tasks(source, metadata, is_lerobot, options.task)
    features = features_of(source, options, is_lerobot, [*tasks.covered, *(COUNTERS if is_lerobot else ())])
    lengths = source.episode_lengths[episodes]
    content = _surveyed(source, episodes, features, tasks)
    described = [[feature.field_name, feature.name, feature.codec, feature.description()] for feature in features]
    signature = documents.digest([VERSION, float(source.fps), lengths.tolist(), described, content, as_json(metadata)])
    rate = Fraction(float(source.fps)).limit_denominator(100_000)
    plan = Plan(
        source, destination, episodes, starts_of(lengths), rate, features, tasks, options.resize, is_lerobot, signature
    )
    if plan.cameras and lengths.max() > _EXACT_SECONDS * rate:
        _log.warning(
            "lerobot keeps times as float32, which is too coarse for an episode of over %d s. Open this dataset there "
            "with tolerance_s=%.3g.",
            _EXACT_SECONDS,
            0.25 / rate,
        )
    return plan


def _episodes_of(source: EpisodeSource) -> np.ndarray:
    """Split after split, as LeRobot's splits are ranges."""
    shards = [np.zeros(0, np.int64)]
    for split in stored_splits(source).values():
        shards += split
    episodes = np.concatenate(shards)
    refuse_lost(source, episodes.tolist())
    is_empty = source.episode_lengths[episodes] == 0
    name = source.source_info.name
    if is_empty.all():
        raise ConfigError(f"{name} has no steps, and a LeRobot dataset cannot be empty.")
    if is_empty.any():
        _log.warning("%s: the episodes %s have no steps, and are left out.", name, abridged(episodes[is_empty]))
    return episodes[~is_empty]


def _surveyed(source: EpisodeSource, episodes: np.ndarray, features: Sequence[Feature], tasks: Tasks) -> Any:
    """Reads all text and small numbers, to list the tasks and refuse what cannot be written. Returns their digest.

    Of pictures and large arrays, the digest has a few steps and the stamps of their files.
    """
    small = [feature for feature in features if is_digested_whole(feature.field)]
    digest = hashlib.sha256()
    with progress_bar("Checking", len(episodes)) as bar:
        for episode in episodes.tolist():
            rows = source._rows_of_episode(episode)
            digest.update(_bytes_of(tasks.note(episode)))
            for feature in small:
                values = source._read_by_column(feature.field_name, rows)
                digest.update(_bytes_of(_checked(values, feature, source._label_of_episode(episode))))
            bar.update()
    tasks.finish()
    first_rows = source.episode_starts[episodes]
    stamps = []
    for feature in features:
        if not is_digested_whole(feature.field):
            sampled = source._read_by_column(feature.field_name, evenly_spaced(len(source), 4))
            digest.update(_bytes_of(sampled))
            for part in source._column_of(feature.field_name).located(first_rows):
                stamps.append(part.column.stamp())
                digest.update(_bytes_of(part.rows))
    return [digest.hexdigest(), stamps, lasting_ids.ids_of(source, episodes)]


def _checked(values: np.ndarray, feature: Feature, episode: str) -> np.ndarray:
    if feature.form == "text":
        return as_text(values.ravel(), f"{episode}: {feature.field_name!r}")
    if values.dtype == np.uint64 and values.max() > np.iinfo(np.int64).max:
        raise DatasetError(
            f"{episode}: {feature.field_name!r} has numbers above those of int64, which lerobot cannot read. Leave it "
            "out with fields=."
        )
    return values


def _bytes_of(values: np.ndarray) -> bytes:
    return "\0".join(values.tolist()).encode() + b"\0" if values.dtype.hasobject else values.tobytes()
