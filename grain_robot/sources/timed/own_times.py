"""A stream whose rows have their times in another array, as `Stream(times=)` says."""

from collections.abc import Mapping

import numpy as np

from grain_robot.caches.memory import memory
from grain_robot.errors import ConfigError, DatasetError, describe
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.column import Column, ColumnsByName, RowFault
from grain_robot.sources.timed.dimensions import ChosenDimensions
from grain_robot.sources.timed.stream import Stream
from grain_robot.sources.timed.track import LATEST_TIME, ROUNDING, SECOND, Beat, Strand, beat_of, time_of

_NANOSECONDS = {"s": SECOND, "ms": 10**6, "us": 10**3, "ns": 1}
_LONGEST = 10  # times its episode
_SHORTEST = 0.01
_FEWEST_TO_JUDGE = 8  # messages


class OwnTimesStrand(Strand):
    def __init__(self, source: EpisodeSource, stream: Stream, order: np.ndarray | None, rate: float) -> None:
        """`order` chooses dimensions, and `rate` is that of the source's steps. It reads every episode's times."""
        assert stream.times is not None
        self._source = source
        self._stream = stream
        self._order = order
        self._rate = rate
        self._key = object()
        self._starts = source._stored_rows(stream.address).starts
        clock = source._stored_rows(stream.times)
        self._clock_starts = clock.starts
        self._clocks = ColumnsByName({stream.times: clock.column})
        self._is_indexed = stream.times == source._index_of(stream.address)
        field = clock.column.field
        if field.shape not in ((), (1,)) or field.dtype.kind not in "iuf":
            raise ConfigError(f"its times, {stream.times!r}, are {field}, and not one number for each row.")
        if field.dtype.kind != "f" and stream.time_unit is None:
            raise ConfigError(
                f"its times, {stream.times!r}, are integers. Give their time_unit: s, ms, us, ns or steps."
            )
        episodes = range(len(source.episode_lengths))
        beats = [beat_of(self._times_in(episode)) for episode in episodes]
        self.beat = Beat(*np.array(beats, np.int64).reshape(-1, len(Beat._fields)).T)
        precision = np.finfo(field.dtype).eps if field.dtype.kind == "f" else 0
        self.slack = ROUNDING + int(precision * np.abs([self.beat.first, self.beat.last]).max(initial=0))

    def make_column(self) -> Column:
        column = self._source._stored_rows(self._stream.address).column
        return column if self._order is None else ChosenDimensions(column, self._order)

    def messages(self, recording: int) -> tuple[np.ndarray, np.ndarray]:
        def load() -> tuple[np.ndarray, np.ndarray]:
            times = self._times_in(recording)
            return times, self._starts[recording] + np.arange(len(times))

        return memory.get((self._key, recording), load)

    def _clock(self) -> Column:
        """It is kept, since making it takes a time that grows with the number of episodes."""
        name = self._stream.times or ""
        return self._clocks.get(name) or self._clocks.setdefault(name, self._source._stored_rows(name).column)

    def _times_in(self, episode: int) -> np.ndarray:
        count = self._starts[episode + 1] - self._starts[episode]
        length = self._source.episode_lengths[episode]
        if reason := self._source.source_info.missing.get(self._stream.address, {}).get(episode):
            raise DatasetError(reason, episode=episode)
        if not length or not count:
            return np.zeros(0, np.int64)
        if self._is_indexed and count == length:
            return time_of(np.arange(length), self._rate)
        rows = np.arange(*self._clock_starts[episode : episode + 2])
        if len(rows) != count:
            raise self._refusal(episode, f"there are {len(rows)} of them for {count} rows")
        try:
            values = self._clock().read(rows).ravel()
        except RowFault as fault:
            raise self._refusal(episode, f"they cannot be read ({describe(fault.cause)})") from fault.cause
        unit = _NANOSECONDS.get(self._stream.time_unit or "s", SECOND / self._rate)
        if not (np.abs(values.astype(np.float64)) * unit < LATEST_TIME).all():
            raise self._refusal(episode, "they are NaN, or too large for their time_unit")
        if (values[1:] < values[:-1]).any() or (count >= _FEWEST_TO_JUDGE and values[0] == values[-1]):
            raise self._refusal(episode, "they do not ascend")
        if values.dtype.kind != "f" and isinstance(unit, int):
            return values.astype(np.int64) * unit
        return np.rint(values.astype(np.float64) * unit).astype(np.int64)

    def require_fit(self, other: Beat, what: str, must_overlap: bool) -> None:
        """Refuses times that are of another clock or unit than those of `other`, which `what` names."""
        own = self.beat
        span = (own.last - own.first).astype(np.float64)
        other_span = (other.last - other.first).astype(np.float64)
        is_apart = (own.first > other.last + SECOND) | (own.last < other.first - other_span - SECOND)
        is_too_short = (own.messages >= _FEWEST_TO_JUDGE) & (span < _SHORTEST * other_span) & (not self._is_indexed)
        misfits = (must_overlap & is_apart) | (span > _LONGEST * other_span + SECOND) | is_too_short
        for episode in np.flatnonzero(misfits & (own.messages > 0) & (other.messages > 1))[:1].tolist():
            spans = [
                f"{beat.first[episode] / SECOND:,.3f} to {beat.last[episode] / SECOND:,.3f} s" for beat in (own, other)
            ]
            raise self._refusal(
                episode,
                f"they run from {spans[0]}, and {what} from {spans[1]}. Check time_unit and stored_fps. If the times "
                "do not count from the episode's first step, give every stream its own times=",
            )

    def _refusal(self, episode: int, reason: str) -> DatasetError:
        return DatasetError(
            f"{self._source._label_of_episode(episode)}: the times {self._stream.times!r} do not fit "
            f"{self._stream.address!r}: {reason}.",
            episode=episode,
        )


def require_one_clock(strands: Mapping[str, Strand], steps: Beat | None) -> None:
    """`steps` is the beat of the source's own steps, if their rate is known."""
    timed = {name: strand for name, strand in strands.items() if isinstance(strand, OwnTimesStrand)}
    has_steps = len(timed) < len(strands)
    for strand in timed.values():
        if steps is not None:
            strand.require_fit(steps, "the episode's steps", must_overlap=has_steps)
        if not has_steps:
            steadiest = max(timed, key=lambda name: timed[name].beat.messages.sum())
            strand.require_fit(timed[steadiest].beat, f"those of {steadiest!r}", must_overlap=True)
