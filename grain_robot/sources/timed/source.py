"""The source whose steps are the ticks of one clock."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot.core.rows import expand
from grain_robot.errors import ConfigError, DatasetError
from grain_robot.sources import lasting_ids
from grain_robot.sources.base import EpisodeSource, without_hidden
from grain_robot.sources.column import Column
from grain_robot.sources.composed import ColumnSource
from grain_robot.sources.timed import columns, rules
from grain_robot.sources.timed.ticks import Ticks
from grain_robot.sources.timed.track import Track


class NothingToAlign(DatasetError):
    """The recordings have no stream in common that is read by default. Inspection can still show their topics."""

    recordings: Any = None


def _check_channels(track: Track) -> None:
    if track.stream.channels and (track.field.kind != "image" or track.field.shape[-1] != 3):
        raise ConfigError(f"it is {track.field}, and channels= is for colour pictures.")


class AlignedSource(ColumnSource):
    """`recordings` has one episode for each recording, with its metadata. Its fields are not used."""

    _is_of_topics = False  # Whether it aligns recorded topics, and not the fields of a source that has steps.

    def __init__(self, recordings: EpisodeSource, tracks: Mapping[str, Track], ticks: Ticks) -> None:
        self._recordings = recordings
        self._sources_shown = [recordings]
        self._tracks = tracks
        self._ticks = ticks
        self._parts = ticks.parts
        info = recordings.source_info
        fields = {}
        for name, track in tracks.items():
            try:
                _check_channels(track)
                fields[name] = rules.field_under(rules.checked_rule(track.stream.rule), track.field)
            except ConfigError as error:
                raise ConfigError(f"{info.name}: the stream {name!r}: {error}") from error
        super().__init__(fields, np.diff(ticks.starts), ticks.fps, info.name)
        addresses = {name: track.stream.address for name, track in tracks.items()}
        missing = {name: info.missing[address] for name, address in addresses.items() if address in info.missing}
        self.source_info = dataclasses.replace(
            info,
            splits={name: [self._episodes_of(shard) for shard in shards] for name, shards in info.splits.items()},
            lost=self._renumbered(info.lost),
            missing={name: self._renumbered(reasons) for name, reasons in missing.items()},
            videos=frozenset(name for name, track in tracks.items() if track.is_video),
            dimension_names={name: track.dimension_names for name, track in tracks.items() if track.dimension_names},
        )

    def _episodes_of(self, recordings: np.ndarray) -> np.ndarray:
        firsts = np.searchsorted(self._ticks.recordings, recordings)
        return expand(firsts, np.searchsorted(self._ticks.recordings, recordings, "right") - firsts)

    def _renumbered(self, by_recording: Mapping[int, str]) -> dict[int, str]:
        episodes = self._episodes_of(np.array(sorted(by_recording), np.int64))
        return {episode: by_recording[self._recording_of(episode)] for episode in episodes.tolist()}

    def _recording_of(self, episode: int) -> int:
        return int(self._ticks.recordings[self._episode_number(episode)])

    def _make_column(self, name: str) -> Column:
        return columns.column_of(self._tracks[name], self._ticks)

    @functools.cached_property
    def _own_metadata(self) -> dict[str, list[Any]]:
        """A value of each key for each episode. A source that had steps gains these keys only if it has gaps."""
        if not self._ticks.gaps and not self._is_of_topics:
            return {}
        parts = self._parts.tolist()
        return {"part": parts, "truncated": self._ticks.is_truncated.tolist(), lasting_ids.PART: parts}

    def _all_metadata(self, episode: int) -> dict[str, Any]:
        own = {key: values[episode] for key, values in self._own_metadata.items()}
        return self._recordings._all_metadata(self._recording_of(episode)) | own

    def episode_metadata(self, episode: int) -> dict[str, Any]:
        recording = self._recording_of(episode)
        own = {key: values[episode] for key, values in without_hidden(self._own_metadata).items()}
        return self._recordings.episode_metadata(recording) | own

    def metadata_column(self, key: str) -> list[Any]:
        if key in self._own_metadata:
            return list(self._own_metadata[key])
        values = self._recordings.metadata_column(key)
        return [values[recording] for recording in self._ticks.recordings.tolist()]

    def _recording_numbers(self) -> np.ndarray:
        return self._recordings._recording_numbers()[self._ticks.recordings]

    def _lasting_ids(self, episodes: Sequence[int]) -> list[str]:
        wanted = list(episodes)
        ids = lasting_ids.ids_of(self._recordings, self._ticks.recordings[wanted])
        return list(map(lasting_ids.of_part, ids, self._parts[wanted].tolist()))

    def _check(self, episode: int) -> list[str]:
        if self._parts[episode]:
            return []
        recording = self._recording_of(episode)
        return [*self._recordings._check(recording), *self._timing_faults(recording)]

    def _timing_faults(self, recording: int) -> list[str]:
        """What costs a recording steps, in words for validation."""
        label = self._recordings._label_of_episode(recording)
        faults = []
        for gap in self._ticks.gaps.get(recording, []):
            faults.append(
                f"{label}: {gap.field!r} has a gap of {gap.seconds:.3f} s at "
                f"{max(gap.last_message, 0):.3f} s, which costs {gap.stop_tick - gap.first_tick} steps."
            )
        return faults
