"""The records of one shard, in TFRecord framing or in TFDS's `array_record` file format.

Wrong bytes raise ValueError, but only after a second and third reading has found them wrong too.
"""

import contextlib
import functools
import os
import pathlib
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import google_crc32c

from grain_robot import limits
from grain_robot.storage.confirming import confirmed
from grain_robot.storage.local import Local
from grain_robot.storage.location import Location

T = TypeVar("T")
_HEADER = struct.Struct("<QI")
# ArrayRecord's files are Riegeli's: chunks that start with this header, under a block header at every 64 KiB.
_CHUNK_HEADER = struct.Struct("<8xQ8xQ8x")
_BLOCK = 1 << 16
_BLOCK_HEADER = 24
_FIRST_CHUNK = 64


class Record(NamedTuple):
    offset: int  # Of the payload in its shard. 0 in an `array_record` file, whose records are compressed.
    payload: bytes
    checksum_at: int  # Where in the shard a checksum of the payload is stored.


class ChecksumError(ValueError):
    def __init__(self, message: str, record: Record) -> None:
        super().__init__(message)
        self.record = record


def masked_crc(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _record_size(header: bytes, offset: int, end: int) -> int:
    if len(header) < _HEADER.size:
        raise ValueError("the file is cut short")
    size, crc = _HEADER.unpack(header)
    if masked_crc(header[:8]) != crc:
        raise ValueError(f"checksum mismatch in the record header at byte {offset}")
    if size > limits.RECORD_BYTES:
        raise ValueError(f"the record declares {size} bytes, over the limit of {limits.RECORD_BYTES}")
    if offset + _HEADER.size + size + 4 > end:
        raise ValueError("the file is cut short")
    return size


def _record(payload: bytes, checksum: bytes, offset: int) -> Record:
    record = Record(offset + _HEADER.size, payload, offset + _HEADER.size + len(payload))
    if masked_crc(payload).to_bytes(4, "little") != checksum:
        raise ChecksumError(f"checksum mismatch in the record at byte {offset}", record)
    return record


def _size_at(file: Location, offset: int, end: int) -> int:
    return confirmed(lambda: _record_size(file.bytes_at(offset, _HEADER.size), offset, end))


def _record_at(file: Location, offset: int, size: int) -> Record | ValueError:
    def read() -> Record:
        data = file.bytes_at(offset + _HEADER.size, size + 4)
        return _record(data[:size], data[size:], offset)

    try:
        return confirmed(read)
    except ValueError as error:
        return error


def tfrecords(file: Location, end: int) -> Iterator[Record | ValueError]:
    """The records of a file of `end` bytes. A damaged payload gives an error in its place; lost framing raises it."""
    with file.stream() as stream:
        offset = 0
        while offset < end:
            try:
                size = _record_size(stream.read(_HEADER.size), offset, end)
            except ValueError:
                size = _size_at(file, offset, end)
            try:
                item: Record | ValueError = _record(stream.read(size), stream.read(4), offset)
            except ValueError:
                item = _record_at(file, offset, size)
            yield item
            del item  # Or two episodes would be held while the next is read.
            offset += _HEADER.size + size + 4


def chosen_tfrecords(file: Location, end: int, numbers: Sequence[int]) -> Iterator[Record | ValueError]:
    """As `tfrecords`, for ascending record numbers. Of the other records, it reads only the headers."""
    offset = 0
    wanted = set(numbers)
    for number in range(numbers[-1] + 1):
        size = _size_at(file, offset, end)
        if number in wanted:
            yield _record_at(file, offset, size)
        offset += _HEADER.size + size + 4


@contextlib.contextmanager
def _reader(path: str) -> Iterator[Any]:
    from array_record.python.array_record_module import ArrayRecordReader

    try:
        reader = ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0", file_reader_buffer_size=32768)
        if not reader.ok():
            raise ValueError("the file is cut short or damaged")
        yield reader
        reader.close()
    except (RuntimeError, IndexError) as error:
        _raise_if_unreadable(path)
        raise ValueError(str(error)) from error


def _raise_if_unreadable(path: str) -> None:
    """ArrayRecord reports a file that it cannot open in the same way as a damaged one."""
    with open(path, "rb") as file:
        file.read(1)


def local_array_record(path: str, number: int) -> bytes:
    _raise_if_unreadable(path)
    with _reader(path) as reader:  # A reader that has met damage is of no further use.
        return reader.read([number])[0]


def chunk_table(file: Location, end: int) -> list[tuple[int, int]]:
    """The first record and the offset of each chunk of an `array_record` file, and then those of its footer."""
    table = []
    first = 0
    offset = _FIRST_CHUNK
    while offset < end:
        table.append((first, offset))
        inside = offset % _BLOCK
        data = file.bytes_at(offset, _CHUNK_HEADER.size + _BLOCK_HEADER)
        cut = (_BLOCK - inside) % _BLOCK  # The bytes before the next block header.
        header = (data[:cut] + data[cut + _BLOCK_HEADER :])[: _CHUNK_HEADER.size]
        if len(header) < _CHUNK_HEADER.size:
            break
        size, kind_and_count = _CHUNK_HEADER.unpack(header)
        size = size + _CHUNK_HEADER.size
        count = kind_and_count >> 8
        headers = (size + (offset + _BLOCK - _BLOCK_HEADER - 1) % _BLOCK) // (_BLOCK - _BLOCK_HEADER)
        first = first + count
        offset = offset + size + _BLOCK_HEADER * headers
    return table


def remote_array_record(file: Location, end: int, chunks: Sequence[Sequence[int]], count: int, number: int) -> bytes:
    """One record of a file in a bucket. ArrayRecord reads it from a local file with only the parts that it needs."""
    start = max(offset for first, offset in chunks if first <= number)
    stop = min(offset for first, offset in chunks if first > number)
    footer = min(offset for first, offset in chunks if first >= count)
    spans = [(0, _FIRST_CHUNK), (start, stop - start), (footer, end - footer)]
    with tempfile.NamedTemporaryFile(prefix="grain_robot-") as sparse:
        found = file.parent.read_ranges([(file.name, *span) for span in spans])
        for (offset, _), data in zip(spans, found, strict=True):
            if isinstance(data, OSError):
                raise data
            os.pwrite(sparse.fileno(), data, offset)
        return local_array_record(sparse.name, number)


def array_records(
    file: Location, end: int, chunks: list[tuple[int, int]], numbers: Sequence[int] | None = None
) -> Iterator[Record | ValueError]:
    """Does for an `array_record` file what `tfrecords` does, for all records or some, and fills in `chunks`.

    A file in a bucket is first copied whole to a temporary folder.
    """
    with tempfile.TemporaryDirectory(prefix="grain_robot-") as folder:
        local = _local_copy(file, pathlib.Path(folder, "shard"))

        def refetched(read: Callable[[], T]) -> T:
            def again() -> T:
                _local_copy(file, pathlib.Path(local.path))
                return read()

            try:
                return read()
            except ValueError:
                return confirmed(again)

        def count_records() -> int:
            _raise_if_unreadable(local.path)
            with _reader(local.path) as reader:
                return reader.num_records()

        count = refetched(count_records)
        for number in range(count) if numbers is None else numbers:
            try:
                payload = refetched(functools.partial(local_array_record, local.path, number))
            except ValueError as error:
                yield error
                continue
            chunks[:] = chunks or chunk_table(local, end)
            offset = max((offset for first, offset in chunks if first <= number), default=0)
            yield Record(0, payload, offset)  # A chunk starts with a hash of its header, which has its data's hash.


def _local_copy(file: Location, target: pathlib.Path) -> Location:
    if not file.remote:
        return file
    with file.stream() as stream, target.open("wb") as copy:
        shutil.copyfileobj(stream, copy)
    return Local(str(target))
