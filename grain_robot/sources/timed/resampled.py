"""Data with one row a step, under other names or at another rate. Row `i` of an episode is at `i / stored_fps`."""

import dataclasses
import logging
import math
from collections.abc import Mapping

import numpy as np

from grain_robot.errors import ConfigError, abridged, unknown
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.channels import with_channels
from grain_robot.sources.column import Column
from grain_robot.sources.timed import columns, rules
from grain_robot.sources.timed.dimensions import ChosenDimensions
from grain_robot.sources.timed.own_times import OwnTimesStrand, require_one_clock
from grain_robot.sources.timed.rules import Neighbours
from grain_robot.sources.timed.source import AlignedSource
from grain_robot.sources.timed.stream import Stream, Timing
from grain_robot.sources.timed.ticks import ticks_of
from grain_robot.sources.timed.track import ROUNDING, SECOND, Beat, Strand, Track, snapped, time_of

_log = logging.getLogger("grain_robot")


def resampled(source: EpisodeSource, timing: Timing) -> EpisodeSource:
    name = source.source_info.name
    if source.fps and timing.stored_fps and not math.isclose(source.fps, timing.stored_fps, rel_tol=1e-6):
        raise ConfigError(
            f"{name} says that it has {source.fps:g} steps a second, not stored_fps={timing.stored_fps:g}. Leave "
            "stored_fps out. To read it at another rate, give fps."
        )
    stored_fps = source.fps or timing.stored_fps
    fps = timing.fps or stored_fps
    if not source.fields and not len(source.episode_lengths):  # A store before its first episode.
        return source
    if timing.streams is None and fps == source.fps and not source._lacking_last_step:
        return source
    given = timing.streams or {field: Stream(field) for field in source.fields}
    streams = {field: _with_its_index(source, stream) for field, stream in given.items()}
    counts_steps = any(stream.times is None or stream.time_unit == "steps" for stream in streams.values())
    has_seconds = any(map(_has_seconds, streams.values()))
    if stored_fps is None and counts_steps and (fps or has_seconds):
        untimed = [field for field, stream in streams.items() if stream.times is None]
        other_way = (
            f", or give {abridged(untimed)} times= as the others have" if 0 < len(untimed) < len(streams) else ""
        )
        raise ConfigError(f"{name} does not say how many steps it has in a second. Give that as stored_fps{other_way}.")
    if fps is None and has_seconds:
        raise ConfigError(f"{name}: its streams have times of their own. Give the steps in a second as fps.")
    resampled_source = _Resampled(source, streams, stored_fps, fps)
    if timing.streams is not None:
        resampled_source._set_info(absent={}, unsupported=frozenset(), named_only=frozenset())
    return resampled_source


def _has_seconds(stream: Stream) -> bool:
    has_a_clock = stream.times is not None and stream.time_unit != "steps"
    return has_a_clock or bool(stream.delay) or stream.max_age not in (None, math.inf)


def _with_its_index(source: EpisodeSource, stream: Stream) -> Stream:
    """A format may know at which steps a stream's rows were sent. Each then holds until the next."""
    index = source._index_of(stream.address)
    if index is None or stream.times not in (None, index):
        return stream
    max_age = math.inf if stream.max_age is None else stream.max_age
    return dataclasses.replace(stream, times=index, time_unit="steps", max_age=max_age)


class _StepStrand(Strand):
    slack = ROUNDING

    def __init__(self, source: EpisodeSource, address: str, order: np.ndarray | None, rate: float) -> None:
        self.beat = _beat_of_steps(source.episode_lengths - source._lacking_last_step.get(address, 0), rate)
        self._source = source
        self._address = address
        self._order = order
        self._rate = rate

    def make_column(self) -> Column:
        column = self._source._readable_column(self._address)
        return column if self._order is None else ChosenDimensions(column, self._order)

    def messages(self, recording: int) -> tuple[np.ndarray, np.ndarray]:
        steps = np.arange(self.beat.messages[recording])
        return time_of(steps, self._rate), self._source.episode_starts[recording] + steps

    def neighbours(
        self, recordings: np.ndarray, times: np.ndarray, until: np.ndarray | None, max_ages: np.ndarray
    ) -> Neighbours:
        lengths = self.beat.messages[recordings]
        steps = snapped(times / SECOND, self._rate)
        stops = None
        if until is not None:  # A time after the last row must not add that row again.
            stops = np.where(steps > lengths - 1, 0, np.minimum(snapped(until / SECOND, self._rate), lengths))
        return rules.among_steps(self._source.episode_starts[recordings], np.minimum(steps, lengths - 1), stops)


def _beat_of_steps(lengths: np.ndarray, rate: float) -> Beat:
    period = np.broadcast_to(round(SECOND / rate), lengths.shape)
    return Beat(lengths, np.broadcast_to(0, lengths.shape), time_of(np.maximum(lengths - 1, 0), rate), period, period)


class _Resampled(AlignedSource):
    def __init__(
        self, source: EpisodeSource, streams: Mapping[str, Stream], stored_fps: float | None, fps: float | None
    ) -> None:
        """Without rates, the fields are only chosen and renamed."""
        self._stored_rate = stored_fps or 1
        tracks = {name: _track(source, name, stream, self._stored_rate) for name, stream in streams.items()}
        steps = _beat_of_steps(source.episode_lengths, self._stored_rate) if stored_fps or not fps else None
        require_one_clock({name: track.strands[0] for name, track in tracks.items()}, steps)
        ticks = ticks_of(tracks, fps or 1, is_kept_empty=np.ones(len(source.episode_lengths), bool))
        super().__init__(source, tracks, ticks)
        self.fps = fps
        is_shifted = any(stream.delay or stream.times for stream in streams.values())
        self._ticks_are_rows = fps == stored_fps and not is_shifted and np.array_equal(self._starts, source._starts)
        emptied = np.setdiff1d(np.flatnonzero(source.episode_lengths), ticks.recordings[self._lengths > 0])
        if len(emptied):
            labels = abridged(map(source._label_of_episode, emptied.tolist()), 3)
            _log.warning("The streams have no time in common in %s, which therefore give no steps.", labels)

    def _make_column(self, name: str) -> Column:
        track = self._tracks[name]
        if self._ticks_are_rows and self._fields[name] == track.field:
            return with_channels(track.strands[0].make_column(), track.stream.channels)
        return super()._make_column(name)

    def _make_side_column(self, name: str) -> Column | None:
        """Metadata, or what the data has beside its fields, such as LeRobot's scores."""
        column = super()._make_side_column(name)
        inner = self._recordings
        if column is None and name not in inner.fields and name in inner._side_names():
            return columns.column_of(_track(inner, name, Stream(name), self._stored_rate), self._ticks)
        return column


def _track(source: EpisodeSource, name: str, stream: Stream, rate: float) -> Track:
    info = source.source_info
    where = f"{info.name}: the stream {name!r}"
    if stream.clock != "log":
        raise ConfigError(f"{where} has clock={stream.clock!r}, but only the messages of a recording have stamps.")
    if stream.times is not None:
        field = source._stored_rows(stream.address).column.field
    else:
        field = source.fields.get(stream.address) or source._readable_column(stream.address).field
    names = tuple(info.dimension_names.get(stream.address, ()))
    order = None
    if stream.names is not None:
        if field.shape[-1:] != (len(names),):
            raise ConfigError(f"{where} has names=, but the dataset gives no names to the dimensions of {field}.")
        order = np.array([_place_of(wanted, names, where) for wanted in stream.names])
        names = tuple(names[place] for place in order)
    strand: Strand
    if stream.times is None:
        strand = _StepStrand(source, stream.address, order, rate)
    else:
        try:
            strand = OwnTimesStrand(source, stream, order, rate)
        except ConfigError as error:
            raise ConfigError(f"{where}: {error}") from error
    if order is not None:
        field = strand.make_column().field
    return Track(stream, field, [strand], names, is_video=stream.address in info.videos)


def _place_of(wanted: str, names: tuple[str, ...], where: str) -> int:
    """A dimension that is named `<group>/<name>` is also found by its own name, if no other has that."""
    if wanted in names:
        return names.index(wanted)
    places = [place for place, name in enumerate(names) if name.rpartition("/")[2] == wanted]
    if len(places) != 1:
        raise ConfigError(f"{where}: {unknown('dimension', wanted, names)}")
    return places[0]
