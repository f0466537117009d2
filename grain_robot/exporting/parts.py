"""A source whose episodes are stretches of another source's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from grain_robot.formats.minestudio.events import METADATA_KEY as _EVENTS
from grain_robot.sources import lasting_ids
from grain_robot.sources.base import EpisodeSource, without_hidden
from grain_robot.sources.column import Column
from grain_robot.sources.composed import ColumnSource
from grain_robot.sources.views import ViewColumn, info_of_episodes


class PartsSource(ColumnSource):
    """Episode `i` is the steps from `firsts[i]` up to `stops[i]` of the inner source's `episodes[i]`.

    A whole episode keeps its lasting id. A part has other steps, so it gets an id of its own. That begins with the
    episode's, which keeps the parts of one episode in one split.
    """

    def __init__(self, inner: EpisodeSource, episodes: np.ndarray, firsts: np.ndarray, stops: np.ndarray) -> None:
        info = inner.source_info
        super().__init__(inner.fields, stops - firsts, inner.fps, info.name)
        self._inner = inner
        self._sources_shown = [inner]
        self._episodes = episodes
        self._firsts = firsts
        self._stops = stops
        self._is_cut = self._lengths < inner.episode_lengths[episodes]
        self._has_cuts = bool(self._is_cut.any())
        self.source_info = info_of_episodes(info, episodes, self._default_source_info.splits)

    def _make_column(self, name: str) -> Column:
        shifts = self._inner.episode_starts[self._episodes] + self._firsts - self._starts[:-1]
        return ViewColumn(self._inner._column_of(name), self._starts, shifts)

    def episode_metadata(self, episode: int) -> dict[str, Any]:
        return without_hidden(self._all_metadata(episode))

    def _all_metadata(self, episode: int) -> dict[str, Any]:
        episode = self._episode_number(episode)
        own = int(self._episodes[episode])
        metadata = dict(self._inner._all_metadata(own))
        if not self._has_cuts:
            return metadata
        first = int(self._firsts[episode])
        ends_early = bool(self._stops[episode] < self._inner.episode_lengths[own])
        metadata["first_step"] = first + metadata.get("first_step", 0)
        metadata["truncated"] = ends_early or metadata.get("truncated", False)
        metadata.setdefault(lasting_ids.PART, 0)
        if lasting_ids.is_lerobots(metadata):
            metadata["length"] = int(self._lengths[episode])
        if _EVENTS in metadata:  # Each of MineStudio's events ends with its step.
            inside = [event for event in metadata[_EVENTS] if first <= event[-1] < self._stops[episode]]
            metadata[_EVENTS] = [[*event[:-1], event[-1] - first] for event in inside]
        return metadata

    def _lasting_ids(self, episodes: Sequence[int]) -> list[str]:
        ids = lasting_ids.ids_of(self._inner, self._episodes[list(episodes)])
        for place, episode in enumerate(episodes):
            if self._is_cut[episode] and ids[place] != lasting_ids.UNKNOWN:
                ids[place] += f"-{self._firsts[episode]}to{self._stops[episode]}"
        return ids

    def _recording_numbers(self) -> np.ndarray:
        return self._inner._recording_numbers()[self._episodes]
