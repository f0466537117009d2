"""Finds a stream in every recording of a catalog, and checks that they agree on it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from grain_robot.core.field import Field
from grain_robot.errors import ConfigError, DatasetError, abridged
from grain_robot.formats.recordings.catalog import Catalog
from grain_robot.formats.recordings.frames import CameraStrand
from grain_robot.formats.recordings.index.topic import Topic
from grain_robot.formats.recordings.recording import Recording
from grain_robot.formats.recordings.strands import ValueStrand, beat_and_starts, message_numbers
from grain_robot.formats.recordings.values.paths import split_address, steps_of
from grain_robot.formats.recordings.values.selecting import Query, Selection, select
from grain_robot.sources.timed.stream import Stream
from grain_robot.sources.timed.track import Track, beat_of


class NeverSet(ConfigError):
    """A type has a field that its messages leave empty, as many robots do with a JointState's `effort`."""


def track_of(catalog: Catalog, topic_names: Sequence[str], stream: Stream) -> Track:
    """`topic_names` are those of all the recordings. Raises ConfigError or DatasetError."""
    if stream.times is not None:
        raise ConfigError("times= is for arrays. A recording's messages have their own times; see clock=.")
    name, path = split_address(stream.address, topic_names)
    topics = _topics_of(catalog, name, stream.clock)
    finding = _Finding(catalog.recordings, name, topics, stream)
    is_camera = next(iter(topics.values())).picture is not None
    if is_camera and path in ("", ".data"):
        return finding.camera()
    return finding.values(Query(steps_of(path), stream.names))


def _topics_of(catalog: Catalog, name: str, clock: str) -> dict[int, Topic]:
    """By recording. One that is lost has none, nor has one that ended before the topic or its first key frame."""
    topics = {}
    lacking = []
    refusal = None
    for number, recording in enumerate(catalog.recordings):
        if name in recording.topic_names:
            topic = recording.topic(name)
            if topic.problem:
                refusal = DatasetError(f"Cannot read {name} in {recording.path}: {topic.problem}.", file=recording.path)
                if topic.lacks_a_key_frame:
                    continue
                raise refusal
            topics[number] = topic
            if clock == "header" and topic.header_beat is None:
                raise ConfigError(
                    f"clock='header' does not suit {name} in {recording.path}: "
                    f"{topic.clock_fault or 'its messages have no stamps'}. Use clock='log', with delay= for a known "
                    "latency."
                )
        elif recording.topic_names and not recording.cuts:
            lacking.append(recording.path)
    if refusal and not topics:
        raise refusal
    if lacking:
        raise DatasetError(
            f"{name} has no message in {abridged(lacking, 3)}, unlike in the other recordings. Leave it "
            "out of streams=, or open a list of the recordings that have it.",
            file=lacking[0],
        )
    return topics


class _Survey(NamedTuple):
    first: Selection  # That of the first recording.
    field: Field
    beats: dict[int, Sequence[int]]  # By recording.
    takes_turns: bool  # Whether its joints do so in any recording.


class _Finding:
    def __init__(self, recordings: Sequence[Recording], name: str, topics: Mapping[int, Topic], stream: Stream) -> None:
        self._recordings = recordings
        self._name = name
        self._topics = topics
        self._stream = stream
        self._first = next(iter(topics))

    def _whole_beat(self, number: int) -> Sequence[int]:
        topic = self._topics[number]
        return topic.header_beat or () if self._stream.clock == "header" else topic.log_beat

    def _disagreement(self, number: int, first: object, other: object) -> DatasetError:
        path = self._recordings[number].path
        return DatasetError(
            f"{self._stream.address} is {first} in {self._recordings[self._first].path}, but {other} in {path}. Open "
            "the recordings of each kind as a dataset of their own, and join those with gr.configs.mix.",
            file=path,
        )

    def camera(self) -> Track:
        if self._stream.names is not None:
            raise ConfigError(f"names= is for joints, and {self._name} is a camera.")
        kinds = {}
        for number, topic in self._topics.items():
            shape, dtype, codec = topic.picture or [[], "", ""]
            kinds[number] = (
                f"{'video' if codec.endswith('video') else 'image'} {dtype}{shape}" if codec else "no camera"
            )
            if kinds[number] != kinds[self._first]:
                raise self._disagreement(number, kinds[self._first], kinds[number])
        shape, dtype, codec = self._topics[self._first].picture or []
        if self._stream.channels and codec.startswith("raw"):
            raise ConfigError(f"channels= is for image files and video. {self._name} is {codec}, which says its order.")
        field = Field(shape, dtype, "image")
        beats = {number: self._whole_beat(number) for number in self._topics}
        rows = {number: topic.messages for number, topic in self._topics.items()}
        beat, starts = beat_and_starts(beats, rows, len(self._recordings))
        names = dict.fromkeys(self._topics, self._name)
        strand = CameraStrand(self._recordings, names, self._stream.clock, field, beat, starts, codec)
        return Track(self._stream, field, [strand], is_video=codec.endswith("video"))

    def values(self, query: Query) -> Track:
        survey = self._survey(query, may_take_turns=True)
        first = survey.first
        field = survey.field
        if not survey.takes_turns:
            strands = [self._strand(query, field, survey.beats)]
        else:  # An arm and a gripper that share a topic each have times of their own.
            joint_field = Field((1, *field.shape[1:]), field.dtype)
            strands = [self._strand(own, joint_field, self._survey(own).beats) for own in query.for_each_joint()]
        return Track(self._stream, field, strands, first.dimension_names, first.quaternions)

    def _strand(self, query: Query, field: Field, beats: Mapping[int, Sequence[int]]) -> ValueStrand:
        beat, starts = beat_and_starts(beats, {number: own[0] for number, own in beats.items()}, len(self._recordings))
        names = dict.fromkeys(self._topics, self._name)
        return ValueStrand(self._recordings, names, self._stream.clock, field, beat, starts, query)

    def _survey(self, query: Query, may_take_turns: bool = False) -> _Survey:
        first: Selection | None = None
        dtypes = set()
        beats: dict[int, Sequence[int]] = {}
        whole_forms = set()  # Those in which the path finds a value in every message.
        takes_turns = False
        for number, topic in self._topics.items():
            if topic.form in whole_forms:
                beats[number] = self._whole_beat(number)
                continue
            selection = self._selected(number, query)
            if not len(selection.messages) and not (selection.takes_turns and may_take_turns):
                if self._recordings[number].cuts and len(self._topics) > 1:
                    continue
                raise self._nothing_in(number)
            if first is None:
                first = selection
                self._first = number
            if _kind_of(selection) != _kind_of(first):
                raise self._disagreement(number, _kind_of(first), _kind_of(selection))
            dtypes.add(selection.values.dtype)
            takes_turns |= selection.takes_turns
            if len(selection.messages) + topic.damaged == topic.messages and topic.picture is None:
                beats[number] = self._whole_beat(number)
                if topic.form is not None and not query.has_filters:
                    whole_forms.add(topic.form)
            else:
                recording = self._recordings[number]
                numbers, _ = message_numbers(recording, self._name, selection)
                beats[number] = beat_of(np.sort(recording.array(self._name, self._stream.clock)[numbers]))
        if first is None:
            raise self._nothing_in(self._first)
        return _Survey(first, Field(first.values.shape[1:], np.result_type(*dtypes)), beats, takes_turns)

    def _selected(self, number: int, query: Query) -> Selection:
        recording = self._recordings[number]
        try:
            return select(recording.table(self._name), query)
        except ConfigError as error:
            raise ConfigError(f"{self._name} in {recording.path}: {error}") from error

    def _nothing_in(self, number: int) -> ConfigError:
        kind = NeverSet if number == next(iter(self._topics)) else ConfigError
        return kind(
            f"{self._stream.address} finds nothing in any message of {self._recordings[number].path}: its list is "
            "empty or too short, its filter never holds, or its field is never set. `grain-robot inspect` lists what "
            "is there."
        )


def _kind_of(selection: Selection) -> str:
    names = f" of {', '.join(selection.dimension_names)}" if selection.dimension_names else ""
    return f"{'text' if selection.values.dtype.hasobject else 'numbers'} {list(selection.values.shape[1:])}{names}"
