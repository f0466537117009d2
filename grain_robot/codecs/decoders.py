"""Video decoders that serve every file of their format, so that a new file costs no new decoder."""

import collections
import math
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import av

from grain_robot.codecs import nal
from grain_robot.codecs.mp4 import Format, Packets

_MOST_IDLE = 32
_MOST_AT_ONCE = 16
_PIXELS_AT_ONCE = 1 << 20
# Where the configuration gives the size of a unit's length, and the first bytes of the units that are parameter sets.
_UNITS = {
    "h264": (4, frozenset(byte for byte in range(256) if byte & 31 in (7, 8))),
    "hevc": (21, frozenset(byte for byte in range(256) if byte >> 1 & 63 in (32, 33, 34))),
}
# FFmpeg imitates the bugs of x264 before build 151, from the moment that a packet names such a build.
_OLD_X264 = re.compile(rb"x264 - core 0*(\d\d?|1[0-4]\d|150)\b")
_H264_MESSAGE = 6


class Decoder:
    """One thread uses it at a time. It raises ValueError or one of FFmpeg's errors for what it cannot decode."""

    def __init__(self, of: Format) -> None:
        self.format = of
        self.converter = av.video.reformatter.VideoReformatter()
        self.is_reusable = True
        self._at_once = min(_MOST_AT_ONCE, 1 + _PIXELS_AT_ONCE // math.prod(of.size))
        self._context = context = av.CodecContext.create(of.decoder, "r")
        context.extradata = of.extradata or None
        context.thread_count = 1
        context.height, context.width = of.size
        context.color_primaries, context.color_trc, context.colorspace, context.color_range = of.colours
        # Fail on damage; never paint over it.
        context.options = {"err_detect": "explode", "has_b_frames": str(of.delay)}
        context.open()
        self._colours = context.color_primaries, context.color_trc, context.colorspace, context.color_range

    def frames(self, packets: Packets) -> Iterator[Any]:
        """The frames in these packets, by ascending time."""
        for run in packets.runs:
            # Frames shown before the key frame may refer to packets before it, which were not decoded.
            key_time, _ = run[0]
            for frame in self._run(run):
                if frame.pts is None or frame.is_corrupt or (frame.height, frame.width) != self.format.size:
                    raise ValueError("the video is damaged")
                if frame.pts >= key_time:
                    yield frame

    def _run(self, run: Sequence[tuple[int, bytes]]) -> Iterator[Any]:
        context = self._context
        # A stream that names no colours would otherwise get those of the last one that did.
        context.color_primaries, context.color_trc, context.colorspace, context.color_range = self._colours
        # Decoding pushes the interpreter out of the processor's caches, so the two take turns a few frames at a time.
        for start in range(0, len(run), self._at_once):
            packets = [self._packet(time, data) for time, data in run[start : start + self._at_once]]
            frames = []
            for packet in packets:
                frames += context.decode(packet)
            yield from frames
        yield from context.decode(None)
        context.flush_buffers()

    def _packet(self, time: int, data: bytes) -> Any:
        packet = av.Packet(len(data))
        packet.update(data)  # A packet made from the bytes would lack the padding that decoders read into.
        packet.pts = time
        self.is_reusable = self.is_reusable and not _leaves_traces(data, self.format)
        return packet


def _leaves_traces(packet: bytes, of: Format) -> bool:
    """Whether a packet tells the decoder something that outlasts a flush, and could change another file's pixels."""
    if of.decoder not in _UNITS:
        return False  # The AV1 decoder forgets its sequence header.
    place, parameter_sets = _UNITS[of.decoder]
    if nal.is_annex_b(of.extradata):
        return _annex_b_leaves_traces(packet, of.extradata, parameter_sets)
    if len(of.extradata) <= place or of.extradata[0] != 1:
        return True  # The units have no lengths to find them by.
    width = (of.extradata[place] & 3) + 1
    start = 0
    while start + width < len(packet):
        size = int.from_bytes(packet[start : start + width], "big")
        start += width
        if size < 2 or start + size > len(packet):
            return True
        # Many encoders repeat the configuration's own parameter sets before each key frame, which changes nothing.
        if packet[start] in parameter_sets and packet[start - 2 : start + size] not in of.extradata:
            return True
        if packet[start] == _H264_MESSAGE and _OLD_X264.search(packet, start, start + size):
            return True
        start += size
    return False


def _annex_b_leaves_traces(packet: bytes, extradata: bytes, parameter_sets: frozenset[int]) -> bool:
    if not nal.is_annex_b(packet):
        return True  # FFmpeg may guess that it has lengths, and expect them from then on.
    for unit in nal.units(packet):
        if unit[0] in parameter_sets and unit not in nal.units(extradata):
            return True
        if unit[0] == _H264_MESSAGE and _OLD_X264.search(unit):
            return True
    return False


_lock = threading.Lock()
_idle: collections.deque[Decoder] = collections.deque(maxlen=_MOST_IDLE)


def take(of: Format) -> Decoder:
    with _lock:
        for place, decoder in enumerate(_idle):
            if decoder.format == of:
                del _idle[place]
                return decoder
    return Decoder(of)


def give_back(decoder: Decoder) -> None:
    """Call this only for a decoder whose `frames` ran to the end without an error."""
    if decoder.is_reusable:
        with _lock:
            _idle.appendleft(decoder)
