"""openpi's filters of DROID: successful episodes, a file of ranges, and the rule that wrote that file."""

import dataclasses
from typing import Any

import numpy as np

from grain_robot import limits
from grain_robot.episodes.filters import metadata_column
from grain_robot.errors import ConfigError
from grain_robot.recipes import Anchors, Filter
from grain_robot.sources import access
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.rows import block_of, expand, groups, starts_of
from grain_robot.storage import documents
from grain_robot.storage.location import PathLike
from grain_robot.storage.paths import locate

_ROWS_AT_ONCE = 1 << 18


def recording_names(source: EpisodeSource) -> np.ndarray:
    """openpi's name for each episode."""
    folders, files = metadata_column(source, "recording_folderpath"), metadata_column(source, "file_path")
    return np.array([f"{folder}--{file}" for folder, file in zip(folders, files, strict=True)], object)


@dataclasses.dataclass(frozen=True)
class Contains(Filter):
    """Keeps the episodes in whose metadata text a word stands."""

    key: str
    word: str

    def keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        texts = metadata_column(source, self.key)
        return anchors.in_episodes([episode for episode, text in enumerate(texts) if self.word in (text or "")])

    def _label(self) -> str:
        return f"{self.word!r} in {self.key}"


def _is_range(item: Any) -> bool:
    if type(item) is not list or len(item) != 2:
        return False
    # Spreadsheets and NumPy write 10 as 10.0.
    return (
        all(type(end) is int or (type(end) is float and end.is_integer()) for end in item) and 0 <= item[0] <= item[1]
    )


@dataclasses.dataclass(frozen=True)
class KeepRanges(Filter):
    """Keeps the steps that a JSON file lists, as `{episode name: [[start, end], ...]}`, half-open."""

    path: PathLike
    names: np.ndarray = dataclasses.field(repr=False)

    def keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        file = locate(self.path)
        listed = documents.read_json(file, ConfigError)
        if not isinstance(listed, dict):
            raise ConfigError(f"{file} must map episode names to lists of [start, end].")
        for name, ranges in listed.items():
            if type(ranges) is not list or not all(map(_is_range, ranges)):
                wrong = next(item for item in ranges if not _is_range(item)) if type(ranges) is list else ranges
                raise ConfigError(
                    f"{file}: {name!r} has the malformed range {wrong!r:.80}. "
                    "Give a list of [start, end], in whole steps, with 0 <= start <= end."
                )
        if not any(name in listed for name in self.names):
            raise ConfigError(
                f"{file} names no episode of {access.name_of(source)}, whose names look like {self.names[0]!r}."
            )
        most = limits.EPISODE_STEPS
        rows = [(e, min(a, most), min(b, most)) for e, name in enumerate(self.names) for a, b in listed.get(name, ())]
        return anchors.within(*np.array(rows, np.int64).reshape(-1, 3).T)

    def _label(self) -> str:
        return f"the ranges in {self.path}"


def _runs(flags: np.ndarray, breaks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The starts and stops of the maximal runs of True, none of which goes on across a break."""
    joined = np.concatenate([[False], flags[1:] & flags[:-1] & ~breaks[1:], [False]])
    return np.flatnonzero(flags & ~joined[:-1]), np.flatnonzero(flags & ~joined[1:]) + 1


@dataclasses.dataclass(frozen=True)
class NonIdle(Filter):
    """Drops long stretches in which a field does not change, short stretches between those, and each stretch's end."""

    field: str
    threshold: float = 1e-3
    shortest_idle: int = 7
    shortest_kept: int = 16
    dropped_at_end: int = 10

    def keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        episodes, found = anchors.distinct_episodes(), [np.zeros((3, 0), np.int64)]
        for _, where in groups(starts_of(source.episode_lengths[episodes])[:-1] // _ROWS_AT_ONCE):
            found.append(self._ranges(source, episodes[where]))
        return anchors.within(*np.concatenate(found, axis=1))

    def _ranges(self, source: EpisodeSource, episodes: np.ndarray) -> np.ndarray:
        lengths = source.episode_lengths[episodes]
        edges = starts_of(lengths)
        values = access.read(source, self.field, expand(access.episode_starts(source)[episodes], lengths)).reshape(
            edges[-1], -1
        )
        is_first = np.zeros(len(values), bool)
        is_first[edges[:-1]] = True
        still = (np.abs(np.diff(values, axis=0, prepend=values[:1])) < self.threshold).all(axis=1)
        starts, stops = _runs(still & ~is_first, is_first)
        long = stops - starts >= self.shortest_idle
        moving = np.ones(len(values), bool)
        moving[expand(starts[long], (stops - starts)[long])] = False
        starts, stops = _runs(moving, is_first)
        starts, stops = np.stack([starts, stops])[:, stops - starts >= self.shortest_kept]
        owners = block_of(edges, starts)
        return np.stack([episodes[owners], starts - edges[owners], stops - edges[owners] - self.dropped_at_end])

    def _label(self) -> str:
        return "the non-idle rule"
