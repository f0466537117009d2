"""Filters that choose steps by the values of a field, or by a list of ranges."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot import arguments, limits
from grain_robot.core.corrections import Correction
from grain_robot.core.field import step_bytes
from grain_robot.core.rows import block_of, expand, groups, starts_of
from grain_robot.episodes.base import Filter
from grain_robot.errors import ConfigError
from grain_robot.order.anchors import Anchors
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.labels import names
from grain_robot.sources.labels.cells import tidied
from grain_robot.sources.lasting_ids import as_name
from grain_robot.storage import documents
from grain_robot.storage.location import PathLike
from grain_robot.storage.paths import locate

_BYTES_AT_ONCE = 64 << 20
_ROWS_AT_ONCE = 1 << 18
OPENPI_NAMES = ("recording_folderpath", "file_path")
_BY_EPISODE_INDEX = Correction(
    "ranges_by_index",
    "T.KeepRanges takes numbers for a LeRobot dataset's own episode_index, and not for an episode's place.",
    'on="episode"',
    moves_anchors=True,
)
_NAMES_TIDIED = Correction(
    "ranges_by_tidied_name",
    "T.KeepRanges finds an episode whose name differs only in spaces around it, or in how its accents are encoded.",
    "its ranges to those of the episodes whose names match exactly",
    moves_anchors=True,
)


def _in_groups(anchors: Anchors, source: EpisodeSource, field: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the episodes that have anchors in groups, each with a field's values at all the steps of the group."""
    rows = min(_ROWS_AT_ONCE, 1 + _BYTES_AT_ONCE // max(step_bytes(source._readable_column(field).field), 1))
    episodes = anchors.distinct_episodes()
    for _, where in groups(starts_of(source.episode_lengths[episodes])[:-1] // rows):
        some = episodes[where]
        yield (
            some,
            source._read_by_column(field, expand(source.episode_starts[some], source.episode_lengths[some])),
        )


@dataclasses.dataclass(frozen=True)
class Keep(Filter):
    """Keeps the steps, or the whole episodes, for which a function of a field is True. It goes in `filters`.

    Args:
        field: A stored, derived or joined field, or a key of the episodes' metadata.
        predicate: Takes one episode's array `[T, ...]`, and returns one bool for each step or one for the episode.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"reward": 0})
        config.filters = (T.Keep("reward", lambda reward: reward > 2),)
        assert (gr.make_loader(config).batch(0)["reward"] > 2).all()
        ```
    """

    field: str
    predicate: Callable[[np.ndarray], Any]

    def __post_init__(self) -> None:
        arguments.name("Keep's field", self.field)
        arguments.function("Keep's predicate", self.predicate)

    def keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        is_kept = np.zeros(len(source), bool)
        starts = source.episode_starts.tolist()
        for episodes, values in _in_groups(anchors, source, self.field):
            end = 0
            for episode in episodes.tolist():
                start = end
                end = end + starts[episode + 1] - starts[episode]
                is_kept[starts[episode] : starts[episode + 1]] = self._answer(values[start:end], episode)
        flags = np.empty(len(anchors), bool)
        for piece, rows in anchors._rows(source.episode_starts):
            flags[piece] = is_kept[rows]
        return anchors._only(flags)

    def _answer(self, values: np.ndarray, episode: int) -> np.ndarray:
        answer = np.asarray(self.predicate(values))
        if answer.dtype != bool or answer.shape not in ((), (1,), (len(values),), (len(values), 1)):
            raise ConfigError(
                f"The predicate of Keep({self.field!r}) must return one bool, or one for each of the {len(values)} "
                f"steps of episode {episode}, not {answer.dtype}{list(answer.shape)}."
            )
        return answer.ravel()

    def _label(self) -> str:
        return f"Keep({self.field!r})"


def _is_step(end: Any) -> bool:
    # Spreadsheets and NumPy write 10 as 10.0.
    return type(end) is int or isinstance(end, np.integer) or (isinstance(end, float) and end.is_integer())


def _is_range(item: Any) -> bool:
    is_pair = (isinstance(item, list | tuple) or np.shape(item) == (2,)) and len(item) == 2
    return is_pair and _is_step(item[0]) and _is_step(item[1]) and 0 <= item[0] <= item[1]


@dataclasses.dataclass(frozen=True)
class KeepRanges(Filter):
    """Keeps the listed ranges of steps, and drops every episode that is not listed. It goes in `filters`.

    Args:
        ranges: A dict or a JSON file of the form `{episode: [[start, end], ...]}`. A range does not include its end.
        on: The key of the metadata that names an episode, or a list of keys whose values are joined by `--`. With None,
            episodes are named by their numbers, as in `config.episodes`, or else as in openpi's file for DROID. A name
            that stands for several episodes, such as `demo_0` in several files, is an error.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        config.filters = (T.KeepRanges({1: [[2, 10]], 3: [[0, 5], [15, 20]]}),)
        assert set(gr.make_loader(config).batch(0)["origin"]["episode"]) == {1, 3}
        ```
    """

    ranges: PathLike | Mapping[Any, Any]
    on: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.ranges, str | os.PathLike | Mapping):
            raise ConfigError(f"The ranges to keep must be a JSON file or a dict, not {self.ranges!r:.80}.")
        object.__setattr__(self, "on", arguments.reusable(self.on))
        arguments.names("KeepRanges' on", self.on)

    @property
    def _origin(self) -> str:
        return "The dict of ranges" if isinstance(self.ranges, Mapping) else str(locate(self.ranges))

    def _listed(self) -> dict[str, Any]:
        given = (
            self.ranges if isinstance(self.ranges, Mapping) else documents.read_json(locate(self.ranges), ConfigError)
        )
        if not isinstance(given, Mapping):
            raise ConfigError(f"{self._origin} must map episode names to lists of [start, end].")
        listed = {}
        for name, ranges in given.items():
            if tidied(as_name(name)) in listed:
                raise ConfigError(f"{self._origin} names the episode {name!r} twice. List all its ranges together.")
            listed[tidied(as_name(name))] = ranges.tolist() if isinstance(ranges, np.ndarray) else ranges
        for name, ranges in listed.items():
            if not isinstance(ranges, list | tuple) or not all(map(_is_range, ranges)):
                wrong = next(e for e in ranges if not _is_range(e)) if isinstance(ranges, list | tuple) else ranges
                raise ConfigError(
                    f"{self._origin}: {name!r} has the malformed range {wrong!r:.80}. "
                    "Give a list of [start, end], in whole steps, with 0 <= start <= end."
                )
        return listed

    def _is_by_own_number(self, listed: Mapping[str, Any]) -> bool:
        return not self.on and all(map(str.isdecimal, listed))

    def _numbers(self, source: EpisodeSource, listed: Mapping[str, Any]) -> list[str]:
        """Each episode's number. One that the dataset lacks is an error, unless it may be that of another split."""
        places = list(range(len(source.episode_lengths)))
        own = names.episode_keys(source, [names.BY_NUMBER])[0] if self.on else names.own_numbers(source)
        spelt = [str(number) for number in own]
        if own == places and (strays := sorted(listed.keys() - set(spelt))):
            raise ConfigError(
                f"{self._origin} names episode {strays[0]}, but {source.source_info.name} {names.numbering(own)}."
            )
        return spelt

    def _names(self, source: EpisodeSource, listed: Mapping[str, Any]) -> list[str]:
        on = arguments.as_tuple(self.on) or OPENPI_NAMES
        if self._is_by_own_number(listed) or list(on) == [names.BY_NUMBER]:
            return self._numbers(source, listed)
        if not self.on and not any(source.metadata_column(on[0])):
            raise ConfigError(
                f"{self._origin} names episodes such as {next(iter(listed))!r}. Say which metadata of "
                f"{source.source_info.name} that is, such as with KeepRanges(ranges, on='file_path')."
            )
        keys = names.episode_keys(source, on)
        own = ["--".join(tidied(as_name(value)) for value in values) for values in zip(*keys, strict=True)]
        for episode in sorted(names.ambiguous_episodes(source, on, keys)):
            if own[episode] in listed:
                raise ConfigError(
                    f"{self._origin} names {own[episode]!r}, as {own.count(own[episode])} episodes of "
                    f"{source.source_info.name} are called, so its ranges are ambiguous. {names.TELLING_APART}."
                )
        return own

    def _corrections(self, source: EpisodeSource) -> list[Correction]:
        is_by_own_number = self._is_by_own_number(self._listed())
        if is_by_own_number and names.own_numbers(source) != list(range(len(source.episode_lengths))):
            return [_BY_EPISODE_INDEX]
        given = self.ranges if isinstance(self.ranges, Mapping) else documents.read_json(locate(self.ranges))
        spellings = [as_name(name) for name in given]
        if not is_by_own_number:
            for values in names.episode_keys(source, arguments.as_tuple(self.on) or OPENPI_NAMES):
                spellings += [as_name(value) for value in values]
        return [_NAMES_TIDIED] if any(name != tidied(name) for name in spellings) else []

    def keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        listed = self._listed()
        own = self._names(source, listed)
        if not any(name in listed for name in own):
            raise ConfigError(
                f"{self._origin} names no episode of {source.source_info.name}, whose names look like {own[0]!r}."
            )
        most = limits.EPISODE_STEPS
        rows = [(e, min(a, most), min(b, most)) for e, name in enumerate(own) for a, b in listed.get(name, ())]
        return anchors.within(*np.array(rows, np.int64).reshape(-1, 3).T)

    def _label(self) -> str:
        return "the listed ranges" if isinstance(self.ranges, Mapping) else f"the ranges in {self.ranges}"


def _runs(flags: np.ndarray, breaks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The starts and stops of the maximal runs of True, none of which goes on across a break."""
    joined = np.concatenate([[False], flags[1:] & flags[:-1] & ~breaks[1:], [False]])
    return np.flatnonzero(flags & ~joined[:-1]), np.flatnonzero(flags & ~joined[1:]) + 1


@dataclasses.dataclass(frozen=True)
class NonIdle(Filter):
    """Drops the stretches in which the robot stands still. It goes in `filters`.

    The defaults are openpi's rule for DROID, which is recorded at 15 Hz.

    Args:
        field: A field of numbers that do not change while the robot is idle, such as its actions.
        threshold: A step is idle if every number differs by less than this from the step before.
        shortest_idle: An idle stretch is dropped only if it has at least this many steps.
        shortest_kept: A stretch between idle ones is kept only if it has at least this many steps.
        dropped_at_end: The number of steps to drop from the end of each kept stretch, because their action chunks would
            be mostly idle.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        config.filters = (T.NonIdle("action", threshold=1e-2),)
        batch = gr.make_loader(config).batch(0)
        ```
    """

    field: str
    threshold: float = 1e-3
    shortest_idle: int = 7
    shortest_kept: int = 16
    dropped_at_end: int = 10

    def __post_init__(self) -> None:
        arguments.name("NonIdle's field", self.field)
        arguments.number("NonIdle's threshold", self.threshold, 0)
        for setting in ("shortest_idle", "shortest_kept", "dropped_at_end"):
            arguments.integer(f"NonIdle's {setting}", getattr(self, setting), 0, limits.EPISODE_STEPS)

    def keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        if (field := source._readable_column(self.field).field).kind != "array":
            raise ConfigError(f"NonIdle needs a field of numbers, and {self.field!r} is {field}.")
        found = [
            self._ranges(episodes, starts_of(source.episode_lengths[episodes]), values)
            for episodes, values in _in_groups(anchors, source, self.field)
        ]
        return anchors.within(*np.concatenate([np.zeros((3, 0), np.int64), *found], axis=1))

    def _ranges(self, episodes: np.ndarray, edges: np.ndarray, values: np.ndarray) -> np.ndarray:
        values = values.reshape(len(values), -1).astype(
            values.dtype if values.dtype.kind == "f" else np.float64, copy=False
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
