"""Gathers one topic's times, numbers and frames while its recording is read."""

import array
import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from grain_robot.formats.recordings.cameras import camera_of
from grain_robot.formats.recordings.chunks import Chunk
from grain_robot.formats.recordings.definitions import decoders
from grain_robot.formats.recordings.definitions.tree import Decoder, to_json
from grain_robot.formats.recordings.index import clocks
from grain_robot.formats.recordings.index.frames import NO_KEY_FRAME, StillsIndex, VideoIndex
from grain_robot.formats.recordings.messages import Channel
from grain_robot.formats.recordings.values.json_table import JsonTableBuilder
from grain_robot.formats.recordings.values.table import Table, TableBuilder, form_of
from grain_robot.sources.timed.track import beat_of

_MESSAGES_AT_ONCE = 4096
_BYTES_AT_ONCE = 8 << 20
_MOST_CHANNELS = 1 << 16


class Topic(NamedTuple):
    """What opening needs to know of a topic. For a camera, the beats are those of the frames that can be shown."""

    type_name: str
    messages: int
    log_beat: list[int]
    rate: float
    gaps: int
    problem: str | None = None  # Why it cannot be read.
    header_beat: list[int] | None = None
    clock_fault: str | None = None  # Why its stamps cannot be used, if it has any.
    damaged: int = 0
    form: str | None = None
    picture: list[Any] | None = None  # A camera's shape, type and codec.
    details: list[Any] | None = None  # Where the rest is in the index file.

    @property
    def lacks_a_key_frame(self) -> bool:
        """Whether its problem is only that the recording ended before the video could be shown."""
        return self.problem is not None and self.problem.startswith(NO_KEY_FRAME)


class Indexed(NamedTuple):
    topic: Topic
    details: dict[str, Any]
    arrays: dict[str, np.ndarray]


class TopicIndex:
    def __init__(self, first: Channel, own_definitions: Mapping[str, str]) -> None:
        self.checksum = 0  # Of all its messages.
        self._type_name = first.type_name
        self._own_definitions = own_definitions
        self._channels: dict[Channel, tuple[int, Decoder]] = {}
        self._times = array.array("q")
        self._damaged: list[int] = []
        self._problem: str | None = None
        self._last_damage = ""
        self._table: TableBuilder | JsonTableBuilder = JsonTableBuilder()
        self._frames: StillsIndex | None = None
        self._waiting: list[Any] = []
        self._waiting_bytes = 0
        self._has_decoded = False

    @property
    def times(self) -> np.ndarray:
        return np.array(self._times, np.int64)

    def add(
        self, channel: Channel, time: int, payload: bytes | memoryview, chunk: Chunk, start: int, file: int
    ) -> None:
        payload = bytes(payload)  # A view would keep its whole chunk in memory.
        self.checksum = google_crc32c.extend(self.checksum, payload)
        known = None if self._problem else self._channels.get(channel) or self._add_channel(channel)
        if known is None:
            self._times.append(time)
            return
        number, decoder = known
        try:
            message = decoder.decode(decoders.plain(channel, payload))
        except ValueError as error:
            self._last_damage = str(error)
            self.add_damaged(time)
            return
        self._times.append(time)
        if not self._has_decoded:
            self._begin(decoder, message)
        if self._frames is not None:
            self._frames.add(message, payload, chunk, start, file, number)
            if isinstance(message, dict):
                message.pop("data", None)
        self._waiting.append(message)
        self._waiting_bytes += len(payload)
        if len(self._waiting) >= _MESSAGES_AT_ONCE or self._waiting_bytes >= _BYTES_AT_ONCE:
            self._table.add(self._waiting)
            self._waiting = []
            self._waiting_bytes = 0

    def add_damaged(self, time: int) -> None:
        self._damaged.append(len(self._times))
        self._times.append(time)
        if self._frames is not None:
            self._frames.add_damaged()

    def _add_channel(self, channel: Channel) -> tuple[int, Decoder] | None:
        try:
            decoder = decoders.decoder_of(channel, self._own_definitions)
            for other, (_, other_decoder) in list(self._channels.items())[:1]:
                if (other.encoding, other_decoder.tree) != (channel.encoding, decoder.tree):
                    raise ValueError(f"it has messages of two types, {other.type_name} and {channel.type_name}")
            if len(self._channels) >= _MOST_CHANNELS:
                raise ValueError(f"it has more definitions than the limit of {_MOST_CHANNELS}")
        except ValueError as error:
            self._problem = str(error)
            return None
        return self._channels.setdefault(channel, (len(self._channels), decoder))

    def _begin(self, decoder: Decoder, message: Any) -> None:
        self._has_decoded = True
        tree = decoder.tree
        if camera := camera_of(self._type_name, decoder, message):
            self._frames = VideoIndex(camera) if camera.kind == "video" else StillsIndex(camera)
            for _ in self._damaged:
                self._frames.add_damaged()
            if tree is not None:
                tree = dataclasses.replace(
                    tree, fields={name: node for name, node in tree.fields.items() if name != "data"}
                )
        if tree is not None:
            self._table = TableBuilder(tree)

    def finish(self) -> Indexed:
        times = self.times
        try:
            if self._problem or not self._has_decoded:
                raise ValueError(
                    self._problem or f"none of its messages can be read: {self._last_damage or 'they are damaged'}"
                )
            return self._finish(times)
        except ValueError as error:
            return Indexed(_topic(self._type_name, len(times), times, times)._replace(problem=str(error)), {}, {})

    def _finish(self, times: np.ndarray) -> Indexed:
        self._table.add(self._waiting)
        table, arrays = self._table.finish()
        damaged = np.array(self._damaged, np.int64)
        arrays |= {
            "log": times,
            "damaged": damaged,
            "texts": np.frombuffer(json.dumps(table.texts()).encode(), np.uint8),
        }
        details = _details_of(table)
        stamps = clocks.stamps_of(table, times, damaged)
        fault = None if stamps is None else clocks.fault_of(stamps, times)
        if stamps is not None and fault is None:
            arrays["header"] = stamps
        steadiest = arrays.get("header", times)
        shown = np.arange(len(times))
        picture = None
        if self._frames is not None:
            # Stamps of another clock still tell a lost packet from a late one.
            is_steady = stamps is not None and bool((np.diff(stamps) > 0).all())
            frames = self._frames.finish(stamps if stamps is not None and is_steady else steadiest)
            shown = frames.shown
            arrays |= frames.arrays | {"shown": shown}
            picture = [list(frames.picture.shape), frames.picture.dtype.name, frames.picture.codec]
            details["formats"] = frames.formats
            details["channels"] = [own._asdict() | {"definition": own.definition.hex()} for own in self._channels]
        topic = _topic(self._type_name, len(times), times[shown], steadiest[shown])._replace(
            header_beat=beat_of(np.sort(steadiest[shown])) if "header" in arrays else None,
            clock_fault=fault,
            damaged=len(damaged),
            form=form_of(table),
            picture=picture,
        )
        return Indexed(topic, details, arrays)


def _details_of(table: Table) -> dict[str, Any]:
    return {"tree": to_json(table.tree), "length": table.length, "too_large": table.too_large}


def _topic(type_name: str, messages: int, times: np.ndarray, steadiest: np.ndarray) -> Topic:
    times = np.sort(times)
    return Topic(type_name, messages, beat_of(times), clocks.rate_of(np.sort(steadiest)), clocks.count_gaps(times))
