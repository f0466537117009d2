"""Sources that show another source, or a part of it."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot import arguments
from grain_robot.core.rows import block_of
from grain_robot.errors import ConfigError, DamagedRowError
from grain_robot.sources import own
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.column import Column, ComposedColumn, Part, RowFault
from grain_robot.sources.composed import ColumnSource
from grain_robot.sources.info import SourceInfo


def info_of_episodes(info: SourceInfo, episodes: np.ndarray, splits: Mapping[str, Any]) -> SourceInfo:
    """The info of a source that shows these episodes of another, in this order, and has these splits."""

    def renumbered(by_episode: Mapping[int, str]) -> dict[int, str]:
        return {new: by_episode[old] for new, old in enumerate(episodes.tolist()) if old in by_episode}

    missing = {name: renumbered(reasons) for name, reasons in info.missing.items()}
    return dataclasses.replace(info, splits=splits, lost=renumbered(info.lost), missing=missing)


class ViewColumn(ComposedColumn):
    """Some episodes of another column."""

    def __init__(self, inner: Column, starts: np.ndarray, shifts: np.ndarray) -> None:
        """`shifts` lead from each episode's rows to the inner column's."""
        self.field = inner.field
        self.parts = [inner]
        self._starts = starts
        self._shifts = shifts
        self._is_one_run = bool((shifts == shifts[:1]).all())

    def route(self, rows: np.ndarray) -> list[Part]:
        shifts = self._shifts[:1] if self._is_one_run else self._shifts[block_of(self._starts, rows)]
        return [Part(self.parts[0], np.arange(len(rows)), rows + shifts)]

    def read(self, rows: np.ndarray) -> np.ndarray:
        """There is one part, so its values need no copying."""
        (part,) = self.route(rows)
        try:
            return part.column.read(part.rows)
        except (RowFault, DamagedRowError) as error:
            raise part.fault(error) from None


class SourceView(ColumnSource):
    """A source that shows only some episodes and fields of another source, without copying any data.

    Its episodes and rows are numbered from 0, also in its errors. Its methods are those of `EpisodeSource`.

    A subclass that overrides `read` changes what every reader gets, images included. Shapes and types stay as
    the fields declare them; `gr.transforms.Derive` makes a field of another shape or type.

    Args:
        inner: The source to show.
        episodes: The numbers of its episodes to show, in this order. None is all of them.
        fields: The names of its fields to show. None is all of them.

    Example:
        ```python
        source = gr.open_source("data/lerobot")
        first_three = gr.sources.SourceView(source, episodes=range(3), fields=["action"])
        ```
    """

    def __init__(
        self,
        inner: EpisodeSource,
        episodes: Sequence[int] | np.ndarray | None = None,
        fields: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(inner, EpisodeSource):
            raise ConfigError(f"SourceView needs a source, such as gr.open_source(path), not {inner!r:.80}.")
        self._inner = inner
        self._sources_shown = [inner]
        self._shows_all = episodes is None
        self._episodes = np.arange(len(inner.episode_lengths)) if episodes is None else _numbers_in(inner, episodes)
        info = inner.source_info
        shown = dict(inner.fields)
        if fields is not None:
            declared = {name: inner._column_of(name).field for name in arguments.names("fields", fields)}
            shown = {name: field for name, field in declared.items() if name not in info.absent}
            absent = {name: info.absent[name] for name in declared.keys() - shown}
            info = dataclasses.replace(info, absent=absent, named_only=frozenset())
        super().__init__(shown, inner.episode_lengths[self._episodes], inner.fps, info.name)
        if episodes is not None:
            info = info_of_episodes(info, self._episodes, self._default_source_info.splits)
        self.source_info = info
        self._shifts = inner._starts[self._episodes] - self._starts[:-1]

    def _make_column(self, name: str) -> Column:
        inner = self._inner._column_of(name)
        return inner if self._shows_all else ViewColumn(inner, self._starts, self._shifts)

    def _make_side_column(self, name: str) -> Column | None:
        """The view's own metadata, or what the inner source has beside its fields, such as LeRobot's scores."""
        column = super()._make_side_column(name)
        if column is None and name not in self._inner.fields and name in self._inner._side_names():
            return self._make_column(name)
        return column

    def episode_metadata(self, episode: int) -> dict[str, Any]:
        return self._inner.episode_metadata(int(self._episodes[self._episode_number(episode)]))

    def metadata_column(self, key: str) -> list[Any]:
        if own.changes_metadata(self) and not key.startswith("_"):
            return super().metadata_column(key)
        values = self._inner.metadata_column(key)
        return [values[episode] for episode in self._episodes.tolist()]

    def _metadata_of_episodes(self, episodes: np.ndarray) -> Iterator[dict[str, Any]]:
        if own.changes_metadata(self):
            return super()._metadata_of_episodes(episodes)
        return self._inner._metadata_of_episodes(self._episodes[episodes])

    def _all_metadata(self, episode: int) -> dict[str, Any]:
        stored = self._inner._all_metadata(int(self._episodes[episode]))
        return {name: value for name, value in stored.items() if name.startswith("_")} | self.episode_metadata(episode)

    def _lasting_ids(self, episodes: Sequence[int]) -> list[str]:
        return self._inner._lasting_ids(self._episodes[list(episodes)].tolist())

    def _recording_numbers(self) -> np.ndarray:
        inner = self._inner._recording_numbers()
        has_parts = len(np.unique(inner)) < len(inner)
        return inner[self._episodes] if has_parts else super()._recording_numbers()

    def _check(self, episode: int) -> list[str]:
        return self._inner._check(int(self._episodes[episode]))


def _numbers_in(source: EpisodeSource, episodes: Sequence[int] | np.ndarray) -> np.ndarray:
    count = len(source.episode_lengths)
    if isinstance(episodes, np.ndarray):
        numbers = episodes
    else:
        numbers = np.array(arguments.as_tuple(episodes) if isinstance(episodes, Iterable) else episodes)
    are_integers = numbers.ndim == 1 and (numbers.dtype.kind in "iu" or not numbers.size)
    if not are_integers or ((numbers < 0) | (numbers >= count)).any():
        raise ConfigError(
            f"episodes must list episodes of {source.source_info.name}, from 0 to {count - 1}, not {episodes!r:.80}."
        )
    return numbers.astype(np.int64)
