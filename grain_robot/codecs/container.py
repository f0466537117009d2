"""A video read through FFmpeg's own demuxer, which takes any file but is slow to open."""

import bisect
import contextlib
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import av
import numpy as np

from grain_robot import limits
from grain_robot.codecs import pyav
from grain_robot.codecs.orientation import AS_STORED, Orientation, orientation_of

# Codecs whose frames are stored in the order shown, so that the container's index already lists their times.
_IN_ORDER = ("av1", "vp9")
_MOST_REORDERED = 16  # An encoder makes up the decoding times of a video that has no more frames than it holds back.


@contextlib.contextmanager
def as_value_errors() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise
        raise ValueError(f"the video is damaged ({error.strerror})") from error


class Container:
    """One open video. One thread uses it at a time. Damage raises ValueError."""

    def __init__(self, file: str | bytes | BinaryIO) -> None:
        with as_value_errors():
            # Only plain containers: a playlist under a video's name could make FFmpeg open other files or URLs.
            options = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "file"}
            source = io.BytesIO(file) if isinstance(file, bytes) else file
            # Left alone, FFmpeg decodes several frames to learn what the header already says: six times the cost.
            self._container = av.open(
                source,
                options={"skip_frame": "all"},
                container_options={**options, "probesize": "32"},
                **pyav.ANY_METADATA,
            )
        if not self._container.streams.video or self._container.streams.video[0].codec_context is None:
            raise ValueError("the file holds no video that can be decoded")
        self._stream = self._container.streams.video[0]
        context = self._stream.codec_context
        context.thread_count = 1
        context.options = {"err_detect": "explode"}  # Fail on damage; never paint over it.
        self.size = (context.height, context.width)
        self.codec = context.codec.canonical_name
        if not 0 < context.height * context.width * 3 <= limits.STEP_BYTES:
            raise ValueError(f"the video declares frames of {self.size}; the limit is {limits.STEP_BYTES} bytes")
        if not self._stream.time_base:
            raise ValueError("the video is damaged")
        self.tick = float(self._stream.time_base)  # seconds
        self.converter = av.video.reformatter.VideoReformatter()

    def close(self) -> None:
        self._container.close()

    def times(self) -> np.ndarray:
        """Each frame's time in ticks, ascending."""
        listed = self._listed_times()
        return self._scanned_times() if listed is None else listed

    def _listed_times(self) -> np.ndarray | None:
        """The times from the container's index, where that gives them, which saves a pass over the file."""
        entries = pyav.index_entries(self._stream)
        if not 1 < len(entries) == self._stream.frames or entries[0].is_discard or entries[len(entries) - 1].is_discard:
            return None
        times = np.array([entries[number].timestamp for number in range(len(entries))], np.int64)
        if self.codec in _IN_ORDER:
            return times
        # Otherwise it lists when frames are decoded. If those times are evenly spaced, so are the times shown.
        steps = np.diff(times)
        if len(times) <= _MOST_REORDERED or steps[0] <= 0 or (steps != steps[0]).any():
            return None
        shown = times - times[0] + (self._stream.start_time or 0)
        if shown[0] == times[0]:
            return shown
        # Decoding times lag behind, so they say nothing of the gaps between the last few frames.
        last = self._scanned_times(int(shown[-_MOST_REORDERED]))
        return shown if np.array_equal(last[-_MOST_REORDERED:], shown[-_MOST_REORDERED:]) else None

    def _scanned_times(self, since: int | None = None) -> np.ndarray:
        with as_value_errors():
            self._container.seek((self._stream.start_time or 0) if since is None else since, stream=self._stream)
            packets = self._container.demux(self._stream)
            return np.sort(
                np.array([each.pts for each in packets if each.pts is not None and not each.is_discard], int)
            )

    def pixel_format(self) -> str:
        """The pixel format of the first frame. The header does not always give it."""
        with as_value_errors():
            frame = next(self._decode_from(self._stream.start_time or 0), None)
        if frame is None:
            raise ValueError("the video is damaged")
        return str(frame.format.name)

    def orientation(self) -> Orientation:
        """PyAV shows a display matrix only on frames, so this decodes the first one that is intact."""
        with as_value_errors():
            for packet in self._packets_from(self._stream.start_time or 0):
                with contextlib.suppress(av.InvalidDataError):
                    for frame in packet.decode():
                        matrix = frame.side_data.get("DISPLAYMATRIX")
                        if matrix is None:
                            return AS_STORED
                        return orientation_of(np.frombuffer(bytes(matrix), np.int32).reshape(3, 3))
        raise ValueError("the video is damaged")

    def frames(self, times: Sequence[int]) -> Iterator[Any]:
        """The frames at ascending times, among the others that are decoded from the key frame before each."""
        frames: Iterator[Any] = iter(())
        reached = None
        with as_value_errors():
            for time, key in zip(times, self._key_times(times), strict=True):
                goes_on = reached is not None and key is not None and key <= reached
                frames = frames if goes_on else self._decode_from(time)
                try:
                    yield from self._up_to(time, frames, is_sound=goes_on)
                except av.InvalidDataError:
                    if self.codec != "h264":
                        raise
                    frames = self._decode_with_lead_in(time)
                    yield from self._up_to(time, frames, is_sound=False)
                reached = time

    def _key_times(self, times: Sequence[int]) -> list[int | None]:
        """The time of the key frame before each of these, or None if it is not known."""
        if len(times) < 2:
            return [None] * len(times)
        entries: Any = pyav.index_entries(self._stream)
        if len(entries):
            places = [entries.search_timestamp(time, backward=True) for time in times]
            return [entries[place].timestamp if place >= 0 else None for place in places]
        keys = []
        for packet in self._packets_from(times[0]):
            if packet.is_keyframe and packet.pts is not None:
                keys.append(packet.pts)
            if packet.dts is not None and packet.dts > times[-1]:
                break
        places = [bisect.bisect_right(keys, time) - 1 for time in times]
        return [keys[place] if place >= 0 else None for place in places]

    def _up_to(self, time: int, frames: Iterator[Any], is_sound: bool) -> Iterator[Any]:
        for frame in frames:
            if frame.pts == time:
                yield frame
                return
            if frame.pts is None or frame.pts > time:
                break
            # Frames before the key frame, and those after a damaged one, may be wrong without saying so.
            is_sound = (is_sound or frame.key_frame) and not frame.is_corrupt
            if is_sound:
                yield frame
        raise ValueError(f"the video has no frame at {time * self.tick:.3f} s; it is cut short or damaged")

    def _decode_with_lead_in(self, time: int) -> Iterator[Any]:
        """Starts one key frame earlier, and forgives errors until the right one.

        In H.264 with open GOPs, the packets after a key frame name frames before it, only to drop them. FFmpeg calls
        that damage unless it has seen those frames.
        """
        key = next(self._packets_from(time)).pts
        is_past_key = False
        for packet in self._packets_from(key - 1):
            is_past_key = is_past_key or packet.pts == key
            with contextlib.suppress(*([] if is_past_key else [av.InvalidDataError])):
                yield from [frame for frame in packet.decode() if is_past_key and (frame.pts or 0) >= key]

    def _packets_from(self, time: int) -> Iterator[Any]:
        """From a key frame that is shown no later than this time, or else from the start."""
        start = self._stream.start_time or 0
        for target in (time, time - round(1 / self.tick), start):
            self._container.seek(max(target, start), stream=self._stream)
            packets = self._container.demux(self._stream)
            first = next(packets, None)
            if first is not None and first.pts is not None and first.pts <= max(time, start):
                return itertools.chain([first], packets)
        raise ValueError("the video is damaged")

    def _decode_from(self, time: int) -> Iterator[Any]:
        start = self._stream.start_time or 0
        for target in (time, time - round(1 / self.tick), start):  # Reordered frames can make a seek land late.
            self._container.seek(max(target, start), stream=self._stream)
            frames = self._container.decode(self._stream)
            first = next(frames, None)
            if first is not None and first.pts is not None and first.pts <= time:
                yield first
                yield from frames
                return
