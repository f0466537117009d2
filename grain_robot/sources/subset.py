"""Splits and slices: some of a source's episodes, numbered from 0."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from grain_robot.errors import ConfigError, DamagedRowError, describe, unknown
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.frames import FrameSink
from grain_robot.sources.rows import block_of


def split_names(split: str | None, known: list[str], dataset: object) -> list[str]:
    """The splits that an expression such as `train[:90%]+val` draws on."""
    if split is None:
        if "train" not in known and len(known) != 1:
            raise ConfigError(f"{dataset} has no split 'train'. Pass split= one of {known}.")
        return ["train"] if "train" in known else known
    if not isinstance(split, str):
        raise ConfigError(f"split must be text such as 'train[:90%]', not {split!r}.")
    names = []
    for part in split.split("+"):
        name = part.partition("[")[0].strip()
        if name != "all" and name not in known:
            raise ConfigError(f"{dataset}: {unknown('split', name, known)}")
        names += known if name == "all" else [name]
    return names


def select_split(source: EpisodeSource, split: str | None) -> EpisodeSource:
    names = split_names(split, list(source._splits), source._name)
    if split is not None and "[" in split:
        shards = _sliced(source, split)
    else:
        shards = [shard for name in names for shard in source._splits[name]]
    episodes = np.concatenate([np.zeros(0, np.int64), *shards])
    if not len(episodes):
        raise ConfigError(f"{source._name}: the split {split or names[0]!r} holds no episodes.")
    if np.array_equal(episodes, np.arange(len(source.episode_lengths))) and len(source._splits) == 1:
        return source
    return Subset(source, episodes)


def _sliced(source: EpisodeSource, split: str) -> list[np.ndarray]:
    # TFDS defines this syntax and its rounding. It takes a second to import, so only slices do.
    try:
        from tensorflow_datasets.core import naming, splits
    except ImportError as error:
        raise ConfigError(
            f"The slice {split!r} needs tensorflow_datasets, which cannot be imported ({error}). With protobuf 4, as "
            "openpi has it, install tensorflow-metadata==1.17.1."
        ) from error

    infos = []
    shards: dict[str, np.ndarray] = {}
    for name, episodes in source._splits.items():
        template = naming.ShardedFileTemplate(data_dir=".", dataset_name="data", split=name, filetype_suffix="shard")
        infos.append(splits.SplitInfo(name, [len(shard) for shard in episodes], 0, filename_template=template))
        shards.update(zip(infos[-1].filenames, episodes, strict=True))
    try:
        reads = splits.SplitDict(infos)[re.sub(r"\s", "", split)].file_instructions
    except (ValueError, AssertionError, KeyError) as error:
        raise ConfigError(f"{source._name}: cannot use the split {split!r}: {describe(error)}.") from error
    return [shards[read.basename()][read.skip :][: None if read.take < 0 else read.take] for read in reads]


class Subset(EpisodeSource):
    def __init__(self, whole: EpisodeSource, episodes: np.ndarray) -> None:
        super().__init__(whole.fields, whole.episode_lengths[episodes], whole.fps, whole._name)
        self._whole, self._episodes = whole, episodes
        self._format, self._remote = whole._format, whole._remote
        self._absent, self._left_out, self._videos = whole._absent, whole._left_out, whole._videos
        self._lost = {new: whole._lost[old] for new, old in enumerate(episodes.tolist()) if old in whole._lost}
        self._shifts = whole._starts[episodes] - self._starts[:-1]  # from our rows to the whole's
        self._one_run = bool((self._shifts == self._shifts[:1]).all())

    def __reduce__(self) -> tuple[Any, ...]:
        return Subset, (self._whole, self._episodes), {"_fields": self._fields}

    @contextlib.contextmanager
    def _whole_rows(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        self._check_rows(rows)
        whole_rows = rows + self._shifts[0 if self._one_run else block_of(self._starts, rows)]
        try:
            yield whole_rows
        except DamagedRowError as error:
            row = rows[np.argmax(whole_rows == error.row)]
            raise self._damaged(error.file, error.reason, error.field, row) from error.__cause__

    def read(self, field: str, rows: np.ndarray) -> np.ndarray:
        with self._whole_rows(np.asarray(rows, np.int64)) as whole_rows:
            return self._whole.read(field, whole_rows)

    def _frames(self, name: str, rows: np.ndarray, sink: FrameSink) -> None:
        with self._whole_rows(rows) as whole_rows:
            self._whole._frames(name, whole_rows, sink)

    def _encoded(self, name: str, rows: np.ndarray) -> list[bytes] | None:
        with self._whole_rows(rows) as whole_rows:
            return self._whole._encoded(name, whole_rows)

    def _codec(self, name: str) -> str | None:
        return self._whole._codec(name)

    def episode_metadata(self, episode: int) -> dict[str, Any]:
        return self._whole.episode_metadata(int(self._episodes[self._episode_number(episode)]))

    def _all_metadata(self, episode: int) -> dict[str, Any]:
        return self._whole._all_metadata(int(self._episodes[episode]))

    def _metadata_values(self, key: str) -> list[Any]:
        values = self._whole._metadata_values(key)
        return [values[episode] for episode in self._episodes.tolist()]

    def _check(self, episode: int) -> list[str]:
        return self._whole._check(int(self._episodes[episode]))
