"""Reads single messages from the places that an index gives. Those of one chunk are read together."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import google_crc32c

from grain_robot.formats.recordings import chunks, sqlite_bag
from grain_robot.formats.recordings.index.frames import MessagePlace
from grain_robot.formats.recordings.recording import Recording
from grain_robot.sources.column import RowFault
from grain_robot.storage.files import Files
from grain_robot.storage.location import Range

_ChunkKey: TypeAlias = tuple[Recording, int, int]  # With the number of the file, and the offset in it.


class Wanted(NamedTuple):
    recording: Recording
    place: MessagePlace

    @property
    def chunk(self) -> _ChunkKey:
        return self.recording, self.place.file, self.place.offset


class Expected:
    """Messages that will soon be wanted. Whoever unpacks their chunk sets them aside."""

    def __init__(self, messages: Iterable[Wanted]) -> None:
        self.by_chunk: dict[_ChunkKey, list[Wanted]] = {}
        self.set_aside: dict[Wanted, bytes] = {}
        for message in messages:
            self.by_chunk.setdefault(message.chunk, []).append(message)


class _Read(NamedTuple):
    files: Files
    range: Range
    compression: str
    messages: set[Wanted]


def payloads(wanted: Sequence[Wanted], expected: Expected) -> list[bytes]:
    """Each message's bytes, which match their checksum. Raises RowFault."""
    try:
        return _checked_payloads(wanted, expected)
    except RowFault as fault:
        if isinstance(fault.cause, OSError):
            raise
    return _checked_payloads(wanted, Expected(()))  # The bytes may have been changed on their way here.


def _checked_payloads(wanted: Sequence[Wanted], expected: Expected) -> list[bytes]:
    found = {message: expected.set_aside.pop(message, None) for message in wanted}
    reads = _reads_for([message for message, payload in found.items() if payload is None], expected)
    for read, data in zip(reads, _fetched(reads), strict=True):
        try:
            content = _unpacked(read, data)
        except (OSError, ValueError) as error:
            number = next(number for number, message in enumerate(wanted) if message in read.messages)
            raise RowFault(number, read.range[0], error) from error
        for message in read.messages:
            payload = bytes(content[message.place.start : message.place.start + message.place.size])
            if message in found:
                found[message] = payload
            else:
                expected.set_aside[message] = payload
    checked = [found[message] or b"" for message in wanted]
    for number, (recording, place) in enumerate(wanted):
        if google_crc32c.value(checked[number]) != place.crc:
            cause = ValueError("the message is not the one that was indexed")
            raise RowFault(number, recording.path_of_file(place.file), cause)
    return checked


def _reads_for(wanted: Sequence[Wanted], expected: Expected) -> list[_Read]:
    reads = []
    for chunk, own in Expected(wanted).by_chunk.items():
        recording, file, offset = chunk
        messages = {*own, *expected.by_chunk.pop(chunk, ())}
        stored = max(message.place.stored for message in messages)
        compression = chunks.COMPRESSIONS[own[0].place.compression]
        reads.append(_Read(recording.job.files, (recording.path_of_file(file), offset, stored), compression, messages))
    return reads


def _unpacked(read: _Read, data: bytes | Exception) -> bytes | memoryview:
    if isinstance(data, Exception):
        raise data
    if read.compression in ("", "row"):
        return data
    return chunks.start_of(data, read.compression, max(place.start + place.size for _, place in read.messages))


def _fetched(reads: Sequence[_Read]) -> Iterator[bytes | Exception]:
    """A bucket gets all its requests at once. A disk is read just before each use, while the bytes stay in cache."""
    fetched: dict[int, bytes | Exception] = {}
    for files in dict.fromkeys(read.files for read in reads if read.files.is_ranged):
        numbers = [number for number, read in enumerate(reads) if read.files is files]
        fetched.update(zip(numbers, files.fetch([reads[number].range for number in numbers]), strict=True))
    for number, read in enumerate(reads):
        if number in fetched:
            yield fetched.pop(number)
        elif read.compression == "row":
            yield _row(read)
        else:
            yield from read.files.fetch([read.range])


def _row(read: _Read) -> bytes | Exception:
    path, row, _ = read.range
    try:
        with read.files.opened(path), read.files.on_disk(path) as local_path:
            return sqlite_bag.payload(local_path, row)
    except (OSError, ValueError) as error:
        return error
