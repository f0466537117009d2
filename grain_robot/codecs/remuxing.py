"""Copies frames from videos into an MP4 file of a steady rate, without decoding them. Damage raises ValueError."""

import io
import itertools
import pathlib
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import av

from grain_robot.codecs import mp4, video_files
from grain_robot.codecs.container import as_value_errors
from grain_robot.codecs.encoded import RGB, Clip, Encoded, StoredFile
from grain_robot.codecs.orientation import AS_STORED

_IN_MP4 = ("av1", "h264", "hevc", "mpeg4", "vp9")


class Piece(NamedTuple):
    """Frames that can be decoded without any others."""

    file: bytes | StoredFile
    setup: tuple[Any, ...]  # All that a decoder is told before its first packet.
    packets: list[Any]  # In the order of decoding.
    places: list[int]  # Each packet's place among the frames as they are shown.

    @property
    def codec(self) -> str:
        return self.setup[0]

    @property
    def delay(self) -> int:
        """The most frames by which one is decoded later than its place."""
        return max(number - place for number, place in enumerate(self.places))


def pieces_of(encoded: Encoded | None) -> list[Piece] | None:
    """These frames in their order, or None if they cannot be copied: they are changed, or are cut from others."""
    if encoded is None:
        return None
    clips = [unit for unit in encoded.units if isinstance(unit, Clip) and _is_shown_as_stored(unit)]
    places = list(itertools.chain.from_iterable(encoded.places))
    if len(clips) < len(encoded.units) or places != list(range(len(places))):
        return None
    if all(clip.file is None for clip in clips):
        file = _file_of_messages(clips)
        found = [None if file is None else whole(file)]
    else:
        found = []
        # A stored file may hold several episodes. Two files in memory may have the same bytes, and are still two.
        for _, group in itertools.groupby(clips, lambda clip: clip.file if _is_stored(clip) else object()):
            first, *others = group
            times = list(itertools.chain(first.wanted, *(clip.wanted for clip in others)))
            found.append(None if first.file is None else _cut(first.file, times))
    pieces = [piece for piece in found if piece is not None]
    if len(pieces) < len(found) or len({piece.setup for piece in pieces}) > 1:
        return None
    return pieces


def whole(file: bytes) -> Piece | None:
    return _cut(file, video_files.timing_of(file, mp4.index_in(file)).times.tolist())


def needs_earlier_frames(frame: Encoded | None) -> bool:
    """Whether this one frame is known to lie in a stored file at a place where no copy can begin."""
    clip = None if frame is None else frame.units[0]
    if not isinstance(clip, Clip) or clip.packets is None or not _is_stored(clip):
        return False
    time, packet = clip.packets.runs[0][0]
    decoder, extradata, *_ = clip.packets.format
    return time != clip.wanted[0] or not _starts_afresh(packet, decoder, extradata)


def _is_stored(clip: Clip) -> bool:
    return isinstance(clip.file, StoredFile)


def _is_shown_as_stored(clip: Clip) -> bool:
    return clip.orientation == AS_STORED and clip.pixel_format == RGB and not clip.is_bgr


def _cut(file: bytes | StoredFile, times: Sequence[int]) -> Piece | None:
    """None unless the packets from a key frame on hold exactly the frames at these times."""
    with video_files.opened(file) as container, as_value_errors():
        if container.codec not in _IN_MP4:
            return None
        context = container._stream.codec_context
        colours = (context.color_primaries, context.color_trc, context.colorspace, context.color_range)
        setup = (container.codec, context.extradata, container.size, colours)
        from_first = itertools.dropwhile(
            lambda packet: packet.pts is not None and packet.pts < times[0], container._packets_from(times[0])
        )
        packets = list(itertools.islice(from_first, len(times)))
    place_of_time = {time: place for place, time in enumerate(times)}
    places = [place_of_time.get(packet.pts, -1) for packet in packets]
    if sorted(places) != list(range(len(times))) or list(times) != sorted(times) or places[0]:
        return None
    if any(packet.is_corrupt for packet in packets) or not packets[0].is_keyframe:
        return None
    return Piece(file, setup, packets, places) if _starts_afresh(bytes(packets[0]), *setup[:2]) else None


def _starts_afresh(key_frame: bytes, codec: str, extradata: bytes | None) -> bool:
    """In H.264 and H.265, only an IDR frame makes a decoder forget those before it. Other key frames do not."""
    if codec not in ("h264", "hevc"):
        return True
    if not extradata or extradata[0] != 1 or len(extradata) < (5 if codec == "h264" else 22):
        return False
    if codec == "h264":
        return any(header & 0x1F == 5 for header in _unit_headers(key_frame, extradata[4] % 4 + 1))
    return any(header >> 1 in (19, 20) for header in _unit_headers(key_frame, extradata[21] % 4 + 1))


def _unit_headers(packet: bytes, length_bytes: int) -> Iterator[int]:
    """The first byte of each unit. In an MP4 file, a unit comes after its length."""
    start = 0
    while start + length_bytes < len(packet):
        yield packet[start + length_bytes]
        start += length_bytes + int.from_bytes(packet[start : start + length_bytes])


def _file_of_messages(clips: Sequence[Clip]) -> bytes | None:
    """An MP4 file of a recording's clips, each of which starts at a key frame. None if they skip or repeat a frame."""
    runs = []
    formats = set()
    wanted: list[int] = []
    for clip in clips:
        assert clip.packets is not None
        runs += clip.packets.runs
        formats.add(clip.packets.format)
        wanted += clip.wanted
    times = [time for time, _ in itertools.chain.from_iterable(runs)]
    if len(formats) > 1 or times != wanted or times != list(range(times[0], times[-1] + 1)):
        return None
    (format_,) = formats
    file = io.BytesIO()
    first_frame = io.BytesIO(format_.extradata + runs[0][0][1])
    with as_value_errors(), av.open(first_frame, "r", format=format_.decoder) as raw, av.open(file, "w", "mp4") as out:
        stream = out.add_stream_from_template(raw.streams.video[0], opaque=True)
        for run in runs:
            for time, data in run:
                packet = av.Packet(len(data))
                packet.update(data)
                packet.is_keyframe = time == run[0][0]
                _mux(out, stream, packet, time - times[0], time - times[0], Fraction(30))
    return file.getvalue()


def _mux(container: Any, stream: Any, packet: Any, shown: int, decoded: int, rate: Fraction) -> None:
    packet.stream = stream
    packet.time_base = 1 / rate
    packet.pts = shown
    packet.dts = decoded
    packet.duration = 1
    container.mux(packet)


class JoinedVideo:
    """An MP4 file that is being written, in which frame `i` is shown at `i / rate`."""

    def __init__(self, path: pathlib.Path, first: Sequence[Piece], rate: Fraction) -> None:
        """The file is set up for the pieces `first`, which are still to be added."""
        self.path = path
        self.frames = 0
        self._rate = rate
        self._setup = first[0].setup
        self._delay = max(piece.delay for piece in first)
        # FFmpeg takes a name with a colon for a URL.
        self._container = av.open(f"file:{path}", "w", format="mp4", options={"movflags": "faststart"})
        with video_files.opened(first[0].file) as model:
            self._stream = self._container.add_stream_from_template(model._stream, opaque=True)
        self._stream.time_base = 1 / rate

    def takes(self, pieces: Sequence[Piece]) -> bool:
        return all(piece.setup == self._setup and piece.delay <= self._delay for piece in pieces)

    def add(self, piece: Piece) -> None:
        with as_value_errors():
            for number, (packet, place) in enumerate(zip(piece.packets, piece.places, strict=True), self.frames):
                _mux(self._container, self._stream, packet, self.frames + place, number - self._delay, self._rate)
        self.frames += len(piece.packets)

    def close(self) -> None:
        self._container.close()
