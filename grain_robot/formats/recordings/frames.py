"""A camera's messages across all the recordings of a catalog. A frame costs one read."""

import dataclasses
import functools
from typing import Any

import numpy as np

from grain_robot.caches.memory import memory
from grain_robot.codecs import images
from grain_robot.codecs.encoded import Clip, Encoded, ImageFile, Unit
from grain_robot.codecs.mp4 import Format, Packets
from grain_robot.codecs.orientation import AS_STORED
from grain_robot.core.rows import block_of, groups
from grain_robot.formats.recordings.cameras import Camera, camera_of
from grain_robot.formats.recordings.definitions import decoders
from grain_robot.formats.recordings.definitions.tree import Decoder
from grain_robot.formats.recordings.fetching import Expected, Wanted, payloads
from grain_robot.formats.recordings.index.frames import NO_KEY, MessagePlace
from grain_robot.formats.recordings.messages import Channel
from grain_robot.formats.recordings.strands import DAMAGED, TopicStrand
from grain_robot.sources import together
from grain_robot.sources.column import Column, EncodedColumn, RowFault
from grain_robot.storage import documents


@dataclasses.dataclass(eq=False)
class CameraStrand(TopicStrand):
    """It has a row for each message of the topic, also for those of a video that cannot be shown."""

    codec: str

    def make_column(self) -> Column:
        return _VideoColumn(self) if self.codec.endswith("video") else _StillsColumn(self)

    def _rows_and_numbers(self, recording: int) -> tuple[np.ndarray, np.ndarray]:
        shown = self.recordings[recording].array(self.topics[recording], "shown")
        return shown, shown


class _StillsColumn(EncodedColumn):
    def __init__(self, strand: CameraStrand) -> None:
        self.field = strand.field
        self.length = int(strand.starts[-1])
        self._strand = strand
        self._is_remote = any(recording.job.files.is_ranged for recording in strand.recordings)
        self._decoders: dict[tuple[int, int], tuple[Channel, Decoder]] = {}

    def is_remote(self) -> bool:
        return self._is_remote

    def codec(self) -> str:
        return self._strand.codec

    @functools.cached_property
    def _stamp(self) -> str:
        recordings = self._strand.recordings
        stamps = dict.fromkeys(
            files.stamp() for files in dict.fromkeys(recording.job.files for recording in recordings)
        )
        topics = [[recordings[number].job.index.name, topic] for number, topic in self._strand.topics.items()]
        return documents.digest([list(stamps), topics])

    def stamp(self) -> str:
        return self._stamp

    def file_of(self, row: int) -> str:
        return self._strand.file_of(row)

    def fetch(self, rows: np.ndarray) -> Encoded:
        units: list[Unit] = []
        for place, (camera, message) in enumerate(self._messages(rows)):
            try:
                units.append(camera.still(message))
            except ValueError as error:
                raise RowFault(place, self.file_of(int(rows[place])), error) from error
        return Encoded.of_stills(units)

    def image_files(self, rows: np.ndarray) -> list[ImageFile] | None:
        is_files = self._strand.codec.removesuffix(images.IN_BGR) in ("jpeg", "png")
        return super().image_files(rows) if is_files else None

    def _array(self, recording: int, key: str) -> np.ndarray:
        strand = self._strand
        load = functools.partial(strand.recordings[recording].array, strand.topics[recording], key)
        return memory.get((strand.key, key, recording), load)

    def wanted_for(self, rows: np.ndarray) -> list[Wanted]:
        numbers = block_of(self._strand.starts, rows).tolist()
        own_rows = (rows - self._strand.starts[numbers]).tolist()
        places = {number: self._array(number, "places") for number in set(numbers)}
        wanted = []
        for number, row in zip(numbers, own_rows, strict=True):
            wanted.append(Wanted(self._strand.recordings[number], MessagePlace(*places[number].item(row))))
        return wanted

    def _messages(self, rows: np.ndarray) -> list[tuple[Camera, Any]]:
        """Each row's decoded message. Raises RowFault."""
        wanted = self.wanted_for(rows)
        for index, (recording, place) in enumerate(wanted):
            if not place.size:
                raise RowFault(index, recording.path, ValueError(DAMAGED))
        numbers = block_of(self._strand.starts, rows).tolist()
        messages = []
        for index, payload in enumerate(payloads(wanted, together.shared(_expected_of))):
            try:
                messages.append(self._decoded(numbers[index], wanted[index].place.channel, payload))
            except ValueError as error:
                raise RowFault(index, wanted[index].recording.path, error) from error
        return messages

    def _decoded(self, number: int, channel_number: int, payload: bytes) -> tuple[Camera, Any]:
        if (number, channel_number) not in self._decoders:
            recording = self._strand.recordings[number]
            described = recording.details(self._strand.topics[number])["channels"][channel_number]
            channel = Channel(**described | {"definition": bytes.fromhex(described["definition"])})
            decoder = decoders.decoder_of(channel, recording.job.own_definitions)
            self._decoders[number, channel_number] = channel._replace(definition=b""), decoder
        channel, decoder = self._decoders[number, channel_number]
        message = decoder.decode(decoders.plain(channel, payload))
        camera = camera_of(channel.type_name, decoder, message)
        if camera is None:
            raise ValueError("the message holds no picture")
        return camera, message


def _expected_of(asked: together.Asked) -> Expected:
    """The messages of all the cameras of a batch."""
    wanted = []
    for column, rows in asked:
        for part in column.located(rows):
            if isinstance(part.column, _StillsColumn):
                wanted += part.column.wanted_for(part.rows)
    return Expected(wanted)


class _VideoColumn(_StillsColumn):
    """A packet's time is its message's number."""

    def pieces(self, rows: np.ndarray) -> list[np.ndarray]:
        """The frames that follow one key frame are decoded together."""
        return [places for _, places in groups(self._key_rows(rows))]

    def _key_rows(self, rows: np.ndarray) -> np.ndarray:
        key_rows = np.empty(len(rows), np.int64)
        for recording, places in groups(block_of(self._strand.starts, rows)):
            first = self._strand.starts[recording]
            key_rows[places] = first + self._array(recording, "keys")[rows[places] - first]
        return key_rows

    def _group_from(self, key_row: int, most: int | None = None) -> np.ndarray:
        """The rows that can be shown from a key frame on, up to the row `most`."""
        recording = int(block_of(self._strand.starts, np.array(key_row)))
        first = int(self._strand.starts[recording])
        keys = self._array(recording, "keys")[key_row - first : None if most is None else most + 1 - first]
        assert keys[0] != NO_KEY
        return key_row + np.flatnonzero(keys == key_row - first)

    def ends_of_groups(self, rows: np.ndarray) -> list[int]:
        return [int(self._group_from(key_row)[-1]) for key_row in np.unique(self._key_rows(rows)).tolist()]

    def fetch(self, rows: np.ndarray) -> Encoded:
        wanted = list(groups(self._key_rows(rows)))
        runs = [self._group_from(key_row, int(rows[places].max())) for key_row, places in wanted]
        try:
            messages = iter(self._messages(np.concatenate(runs)))
        except RowFault as fault:
            last_places = [places[np.argmax(rows[places])] for _, places in wanted]
            raise fault.among(np.repeat(last_places, list(map(len, runs)))) from None
        clips: list[Unit] = []
        for (key_row, places), run in zip(wanted, runs, strict=True):
            packets = [
                (row, bytes(camera.data(message)))
                for row, (camera, message) in zip(run.tolist(), messages, strict=False)
            ]
            times = np.arange(key_row, run[-1] + 1)
            clips.append(
                Clip(
                    rows[places].tolist(), Packets(self._format_at(key_row), [packets]), None, AS_STORED, key_row, times
                )
            )
        return Encoded(clips, [places.tolist() for _, places in wanted])

    def _format_at(self, key_row: int) -> Format:
        recording = int(block_of(self._strand.starts, np.array(key_row)))
        number = self._array(recording, "formats")[key_row - self._strand.starts[recording]]
        details = self._strand.recordings[recording].details(self._strand.topics[recording])
        stored = details["formats"][number]
        extradata = bytes.fromhex(stored["extradata"])
        return Format(stored["decoder"], extradata, tuple(stored["size"]), tuple(stored["colours"]), stored["delay"])
