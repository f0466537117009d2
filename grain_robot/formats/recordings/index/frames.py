"""Notes where a camera's frames are while its recording is indexed, and which of them can be shown."""

from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from grain_robot.codecs import annex_b, ros_images
from grain_robot.formats.recordings.cameras import Camera
from grain_robot.formats.recordings.chunks import COMPRESSIONS, Chunk
from grain_robot.formats.recordings.index import clocks
from grain_robot.sources.timed.track import SECOND


class MessagePlace(NamedTuple):
    """A range of a file, which unpacks to bytes that have a message. A damaged one has the size 0."""

    file: int = 0
    offset: int = 0
    stored: int = 0
    compression: int = 0
    start: int = 0
    size: int = 0
    crc: int = 0
    channel: int = 0


PLACE = np.dtype(list(zip(MessagePlace._fields, ["<u4", "<i8", "<u4", "u1", "<u4", "<u4", "<u4", "<u2"], strict=True)))
NO_KEY = -1
# Stored indexes tell this problem from others by these words alone, so they must not change.
NO_KEY_FRAME = "it has no key frame that can be decoded"
_SHORTEST_COUNT = 16  # H.264 may number its frames with only four bits, so losing this many leaves no trace.


class Frames(NamedTuple):
    picture: ros_images.Picture
    shown: np.ndarray  # The messages that give a frame.
    arrays: dict[str, np.ndarray]
    formats: list[Any]  # Those of a video, as JSON.


class StillsIndex:
    def __init__(self, camera: Camera) -> None:
        self._camera = camera
        self._places: list[MessagePlace] = []
        self._picture: ros_images.Picture | None = None
        self._failure = ValueError("it has no picture")

    def add(self, message: Any, payload: bytes, chunk: Chunk, start: int, file: int, channel: int) -> None:
        offset, stored, start = chunk.range_of(start, len(payload))
        compression = COMPRESSIONS.index(chunk.compression)
        crc = google_crc32c.value(payload)
        self._places.append(MessagePlace(file, offset, stored, compression, start, len(payload), crc, channel))
        self._look_at(message)

    def add_damaged(self) -> None:
        self._places.append(MessagePlace())

    def _look_at(self, message: Any) -> None:
        if self._picture is None:
            try:
                self._picture = ros_images.picture_of(self._camera.still(message))
            except ValueError as error:  # The first frame alone may be damaged.
                self._failure = error

    def finish(self, times: np.ndarray) -> Frames:
        """Raises ValueError if no frame can be read."""
        if self._picture is None:
            raise self._failure
        return Frames(self._picture, np.arange(len(self._places)), {"places": np.array(self._places, PLACE)}, [])


class VideoIndex(StillsIndex):
    """A frame can be shown if its key frame and all the packets since are there.

    A damaged packet stands in for a key frame. So the frames that need it keep their steps, and reading them is damage.
    """

    def __init__(self, camera: Camera) -> None:
        super().__init__(camera)
        self._survey: annex_b.Survey | None = None
        self._decoder = ""
        self._facts: list[annex_b.Facts] = []
        self._formats: dict[bytes, Any] = {}  # By parameter sets.
        self._refusal: ValueError | None = None

    def add_damaged(self) -> None:
        super().add_damaged()
        self._facts.append(annex_b.Facts(has_picture=True, is_key=False, follows=False, parameter_sets=b""))

    def _look_at(self, message: Any) -> None:
        if self._refusal is not None:
            return
        try:
            if self._survey is None:
                self._decoder = annex_b.decoder_of(self._camera.format(message))
                self._survey = annex_b.Survey(self._decoder)
            packet = bytes(self._camera.data(message))
            facts = self._survey.add(packet)
        except ValueError as error:
            self._refusal = error
            return
        if facts.is_key and facts.parameter_sets not in self._formats and not self._learn_format(facts, packet):
            facts = facts._replace(is_key=False, follows=False)
        self._facts.append(facts)

    def _learn_format(self, facts: annex_b.Facts, packet: bytes) -> bool:
        from grain_robot.codecs import video_files  # PyAV is slow to import, and most recordings have no video.

        try:
            format_ = video_files.format_of_key_frame(self._decoder, facts.parameter_sets, packet)
        except ValueError as error:
            self._failure = error
            return False
        self._formats[facts.parameter_sets] = format_._asdict() | {"extradata": format_.extradata.hex()}
        self._picture = self._picture or ros_images.Picture(
            (*format_.size, 3), np.dtype(np.uint8), f"{self._decoder} video"
        )
        return True

    def finish(self, times: np.ndarray) -> Frames:
        if self._refusal is not None:
            raise self._refusal
        if self._picture is None:
            raise ValueError(f"{NO_KEY_FRAME} ({self._failure})")
        pictures = np.flatnonzero([facts.has_picture for facts in self._facts])
        is_after_loss = self._may_follow_a_loss(pictures, times)
        keys = np.full(len(self._facts), NO_KEY, np.int32)  # For each message, the one at which decoding must start.
        formats = np.zeros(len(self._facts), np.uint32)
        format_numbers = {parameter_sets: number for number, parameter_sets in enumerate(self._formats)}
        key = NO_KEY
        for message, is_late in zip(pictures.tolist(), is_after_loss.tolist(), strict=True):
            facts = self._facts[message]
            if facts.is_key:
                key = message
                formats[message] = format_numbers[facts.parameter_sets]
            elif not self._places[message].size:
                key = message
            elif key != NO_KEY and self._places[key].size and (is_late or not facts.follows):
                key = NO_KEY
            keys[message] = key
        arrays = {"places": np.array(self._places, PLACE), "keys": keys, "formats": formats}
        return Frames(self._picture, np.flatnonzero(keys != NO_KEY), arrays, list(self._formats.values()))

    def _may_follow_a_loss(self, pictures: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Finds by the clock the losses after which the frames' own numbers go on as if nothing were missing.

        The numbers wrap around, and start again at a key frame. So such a loss is a whole round of them, or it has a
        key frame and as many frames after that as the numbers had come to. With a key frame every 7, if frames 3 to 9
        are lost, frame 10 has the number 3, which follows the 2 of frame 2.
        """
        if len(pictures) < 2:
            return np.zeros(len(pictures), bool)
        periods = np.diff(times[pictures])
        lost = np.append(0, np.floor(periods * clocks.rate_of(np.sort(times[pictures])) / SECOND - 0.5))
        places = np.arange(len(pictures))
        is_key = np.array([self._facts[message].is_key for message in pictures.tolist()])
        since_key = places - np.maximum.accumulate(np.where(is_key, places, 0))
        shortest_group = np.diff(places[is_key]).min(initial=_SHORTEST_COUNT)
        may_have_a_key = (since_key + lost > shortest_group) & (lost > (since_key - 1) % _SHORTEST_COUNT)
        return may_have_a_key | (lost >= _SHORTEST_COUNT)
