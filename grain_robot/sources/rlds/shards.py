"""The records of one shard, in TFRecord framing or in TFDS's `array_record` file format."""

import contextlib
import struct
from collections.abc import Iterator
from typing import Any

import google_crc32c

from grain_robot import limits
from grain_robot.storage.location import Location

_HEADER = struct.Struct("<QI")


def masked_crc(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def tfrecords(file: Location) -> Iterator[tuple[int, bytes] | ValueError]:
    """Each record's offset and payload. A damaged payload gives an error in its place; lost framing raises it."""
    with file.stream() as stream:
        offset, end = 0, file.size() or 0
        while offset < end:
            header = stream.read(_HEADER.size)
            if len(header) < _HEADER.size:
                raise ValueError("the file is cut short")
            size, crc = _HEADER.unpack(header)
            if masked_crc(header[:8]) != crc:
                raise ValueError(f"checksum mismatch in the record header at byte {offset}")
            if size > limits.RECORD_BYTES:
                raise ValueError(f"the record declares {size} bytes, over the limit of {limits.RECORD_BYTES}")
            if offset + _HEADER.size + size + 4 > end:
                raise ValueError("the file is cut short")
            payload = stream.read(size)
            if masked_crc(payload).to_bytes(4, "little") == stream.read(4):
                yield offset + _HEADER.size, payload
            else:
                yield ValueError(f"checksum mismatch in the record at byte {offset}")
            del payload  # Or two episodes would be held while the next is read.
            offset += _HEADER.size + size + 4


@contextlib.contextmanager
def array_record_reader(file: Location) -> Iterator[Any]:
    from array_record.python.array_record_module import ArrayRecordReader

    if file.size() is None:
        raise FileNotFoundError(file.path)
    try:
        reader = ArrayRecordReader(
            file.path, "readahead_buffer_size:0,max_parallelism:0", file_reader_buffer_size=32768
        )
        if not reader.ok():
            raise ValueError("the file is cut short or damaged")
        yield reader
        reader.close()
    except (RuntimeError, IndexError) as error:
        raise ValueError(str(error)) from error


def array_records(file: Location) -> Iterator[tuple[int, bytes] | ValueError]:
    """As `tfrecords`. The records are compressed, so offsets count from each one's own start."""
    with array_record_reader(file) as reader:
        count = reader.num_records()
    for number in range(count):
        try:
            with array_record_reader(file) as reader:  # A reader that has met damage is of no further use.
                record = reader.read([number])[0]
        except ValueError as error:
            yield error
        else:
            yield 0, record
