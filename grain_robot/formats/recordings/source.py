"""The source over MCAP files and ROS bags."""

import collections
import logging
from collections.abc import Iterator, Mapping

import numpy as np

from grain_robot.errors import ConfigError, DatasetError, abridged
from grain_robot.formats.recordings import defaults
from grain_robot.formats.recordings.catalog import Catalog
from grain_robot.formats.recordings.strands import TopicStrand
from grain_robot.formats.recordings.tracks import NeverSet, track_of
from grain_robot.sources.column import Column
from grain_robot.sources.info import absent_fields
from grain_robot.sources.timed.columns import TimeColumn
from grain_robot.sources.timed.source import AlignedSource, NothingToAlign
from grain_robot.sources.timed.stream import TIME_FIELD, Stream, Timing
from grain_robot.sources.timed.ticks import ticks_of
from grain_robot.sources.timed.track import NO_LIMIT, SECOND, Track, usual_max_age

_log = logging.getLogger("grain_robot")
_LONGEST_TOLERATED = SECOND // 2  # A stream may start this late, or end this early, without a word.
_LARGEST_SILENT_LOSS = 0.25
_ON_CHANGE = "If it is sent only when it changes, give it gr.sources.Stream(..., max_age=math.inf)."


class RecordingsSource(AlignedSource):
    _is_of_topics = True

    def __init__(self, catalog: Catalog, timing: Timing) -> None:
        name = catalog.source_info.name
        if timing.stored_fps is not None:
            raise ConfigError(f"{name} is a recording, whose messages have their own times. Give fps, not stored_fps.")
        self.catalog = catalog
        tracks, unreadable = _tracks_of(catalog, timing.streams)
        if unreadable and not timing.is_for_a_look:
            _log.warning("%s: %d fields are left out. %s", name, len(unreadable), _first_reasons(unreadable))
        fps = timing.fps or defaults.rate_of(catalog, tracks, timing.is_for_a_look)
        is_lost = np.isin(np.arange(len(catalog.recordings)), list(catalog.source_info.lost))
        super().__init__(catalog, tracks, ticks_of(tracks, fps, is_kept_empty=is_lost))
        self._fields = dict(sorted((self._fields | {TIME_FIELD: TimeColumn.field}).items()))
        stepless = np.setdiff1d(np.arange(len(catalog.recordings)), self._ticks.recordings).tolist()
        left_out = {catalog.recordings[number].name: self._why_no_steps(number) for number in stepless}
        self._set_info(absent=absent_fields(unreadable), unsupported=frozenset(unreadable), left_out=left_out)
        reasons = abridged((f"{recording}, as {why}" for recording, why in left_out.items()), 3)
        if not len(self._lengths) and not timing.is_for_a_look:
            raise DatasetError(
                f"{name} has no steps: {reasons}. Choose other streams, or check their max_age and delay."
            )
        if left_out:
            _log.warning("%s: %d recordings have no steps, and are left out: %s.", name, len(left_out), reasons)
        if not timing.is_for_a_look:
            self._warn_of_large_losses()
            if self._ticks.gaps:
                _log.info("%s: gaps cut its recordings into parts. `grain-robot validate` lists them.", name)

    @property
    def addresses(self) -> dict[str, str]:
        return {field: track.stream.address for field, track in self._tracks.items()}

    def _make_column(self, name: str) -> Column:
        return TimeColumn(self._ticks) if name == TIME_FIELD else super()._make_column(name)

    def _spans(self, recording: int) -> Iterator[tuple[str, Track, TopicStrand, int, int]]:
        """Each strand that a recording has, with its field, and the times of its first and last message."""
        for field, track in self._tracks.items():
            for strand in track.strands:
                assert isinstance(strand, TopicStrand)
                if strand.beat.messages[recording]:
                    first = int(strand.beat.first[recording]) - track.delay
                    yield field, track, strand, first, int(strand.beat.last[recording]) - track.delay

    def _why_no_steps(self, recording: int) -> str:
        spans = list(self._spans(recording))
        if silent := sorted(self._tracks.keys() - {field for field, *_ in spans}):
            return f"it ends before {silent[0]!r} has a message that can be used"
        if recording in self._ticks.gaps:
            return f"{self._ticks.gaps[recording][0].field!r} has a gap wherever the other streams have none"
        origin = self._ticks.origins[recording]
        latest = next(field for field, _, _, first, _ in spans if first == origin)
        ended = next((field for field, _, _, _, last in spans if last == self._ticks.ends[recording]), "a joint")
        return f"{ended!r} ends before {latest!r} begins"

    def _timing_faults(self, recording: int) -> list[str]:
        faults = super()._timing_faults(recording)
        label = self.catalog._label_of_episode(recording)
        spans = list(self._spans(recording))
        faults += [f"{label}: {loss}" for _, loss in self._losses_at_the_ends(recording)]
        for _, track, strand, _, _ in spans:
            name = strand.topics[recording]
            topic = self.catalog.recordings[recording].topic(name)
            if topic.clock_fault:
                faults.append(
                    f"{label}: {name} has stamps from another clock: {topic.clock_fault}. It is aligned by log time, "
                    "so that costs 0 steps, but clock='header' refuses it."
                )
            if track.is_video and (hidden := topic.messages - topic.log_beat[0]):
                faults.append(
                    f"{label}: {hidden} packets of {name} give no frame, as they follow no key frame or a lost packet."
                )
        return list(dict.fromkeys(faults))

    def _losses_at_the_ends(self, recording: int) -> Iterator[tuple[int, str]]:
        """Each stream that starts late or ends early, with the steps that this costs."""
        spans = list(self._spans(recording))
        steady = [span for span in spans if span[2].beat.messages[recording] > 1 and span[1].field.kind != "text"]
        if not steady:
            return
        begin = min(first for *_, first, _ in steady)
        end = max(last for *_, last in steady)
        for field, track, strand, first, last in spans:
            tolerated = min(int(usual_max_age(strand.beat.median_period[recording])), _LONGEST_TOLERATED)
            if first - begin > tolerated:
                yield self._cost(first - begin, f"{field!r} starts", "late")
            if end - last > tolerated and track.max_ages(strand)[recording] != NO_LIMIT:
                steps, words = self._cost(end - last, f"{field!r} ends", "early")
                yield steps, words if track.field.kind == "image" else f"{words} {_ON_CHANGE}"

    def _cost(self, duration: int, what: str, how: str) -> tuple[int, str]:
        steps = int(duration * self._ticks.fps / SECOND)
        return steps, f"{what} {duration / SECOND:.3f} s {how}, which costs {steps} steps."

    def _warn_of_large_losses(self) -> None:
        beats = [
            strand.beat for track in self._tracks.values() if track.field.kind != "text" for strand in track.strands
        ]
        seconds = np.max([beat.last - beat.first for beat in beats] or [0], axis=0) / SECOND
        kept = np.bincount(self._ticks.recordings, self._lengths, len(self.catalog.recordings))
        lost = np.where(kept > 0, seconds * self._ticks.fps - kept, 0)
        if lost.sum() <= _LARGEST_SILENT_LOSS * (kept.sum() + lost.sum()):
            return
        worst = int(lost.argmax())
        gaps = collections.Counter[str]()
        for gap in self._ticks.gaps.get(worst, ()):
            gaps[gap.field] += gap.stop_tick - gap.first_tick
        losses = [
            (steps, f"{field!r} has gaps, which cost {steps} steps. {_ON_CHANGE}") for field, steps in gaps.items()
        ]
        _, cause = max([*losses, *self._losses_at_the_ends(worst)], default=(0, "the streams overlap little."))
        label = self.catalog._label_of_episode(worst)
        share = lost.sum() / (kept.sum() + lost.sum())
        _log.warning("Aligning the streams leaves out %.0f%% of the time. In %s, %s", 100 * share, label, cause)


def _first_reasons(unreadable: Mapping[str, str]) -> str:
    return " ".join(list(dict.fromkeys(unreadable.values()))[:3])


def _tracks_of(catalog: Catalog, streams: Mapping[str, Stream] | None) -> tuple[dict[str, Track], dict[str, str]]:
    """Without `streams`, this also gives the reason for each field that cannot be read."""
    name = catalog.source_info.name
    first_with = {}
    for recording in reversed(catalog.recordings):
        first_with.update(dict.fromkeys(recording.topic_names, recording))
    if not first_with:
        lost = next(iter(catalog.source_info.lost.values()), f"{name} has no messages, or no complete chunk of them.")
        raise DatasetError(lost, file=catalog.recordings[0].path)
    tracks = {}
    unreadable = {}
    for field, stream in (streams or {}).items():
        if field == TIME_FIELD:
            raise ConfigError(f"{name}: a recording has the field {field!r} itself. Give the stream another name.")
        try:
            tracks[field] = track_of(catalog, list(first_with), stream)
        except ConfigError as error:
            raise ConfigError(f"{name}: the stream {field!r}: {error}") from error
    for topic, recording in sorted(first_with.items()) if streams is None else ():
        for address in defaults.addresses_in(recording, topic):
            try:
                tracks[defaults.field_name(address)] = track_of(catalog, [topic], Stream(address))
            except NeverSet:
                continue
            except (ConfigError, DatasetError) as error:
                unreadable[defaults.field_name(address)] = str(error)
    if not tracks:
        reasons = _first_reasons(unreadable) or f"Name one in streams=: {abridged(sorted(first_with), 40)}."
        refusal = NothingToAlign(
            f"{name} has no topic that is read by default, and that all its recordings have. {reasons}"
        )
        refusal.recordings = catalog
        raise refusal
    return tracks, unreadable
