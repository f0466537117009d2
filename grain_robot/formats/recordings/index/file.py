"""The index of one recording, as a file: a header for opening, and checksummed arrays that are read as needed."""

import json
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import google_crc32c
import numpy as np

from grain_robot.formats.recordings.index.frames import PLACE
from grain_robot.formats.recordings.index.topic import Indexed
from grain_robot.storage.location import Location

VERSION = 1
_MAGIC = b"grain_robot.recording"
_START = struct.Struct(f"<{len(_MAGIC)}sIII")  # The magic, the version, and the header's size and checksum.
_FIRST_READ = 8192


def packed(header: dict[str, Any], topics: Mapping[str, Indexed]) -> bytes:
    body: list[bytes] = []
    size = 0

    def put(data: bytes) -> list[int]:
        nonlocal size
        body.append(data)
        size += len(data)
        return [size - len(data), len(data), google_crc32c.value(data)]

    summaries = {}
    for name, (topic, details, arrays) in topics.items():
        places = {}
        for key, values in arrays.items():
            dtype = "place" if values.dtype == PLACE else values.dtype.str
            places[key] = [dtype, put(values.tobytes())]
        where = put(json.dumps(details | {"arrays": places}).encode())
        # Each stays text until it is needed, as a recording may have hundreds of topics.
        summaries[name] = json.dumps(topic._replace(details=where), separators=(",", ":"))
    text = json.dumps(header | {"topics": summaries}, separators=(",", ":")).encode()
    return b"".join([_START.pack(_MAGIC, VERSION, len(text), google_crc32c.value(text)), text, *body])


def read_header(file: Location) -> dict[str, Any]:
    """Raises an OSError, or a ValueError if the file is damaged. `body` is where the arrays begin."""
    start = file.bytes_at(0, _FIRST_READ)
    magic, version, size, checksum = _START.unpack(start[: _START.size].ljust(_START.size, b"\0"))
    if (magic, version) != (_MAGIC, VERSION) or (size > _FIRST_READ and size > (file.size() or 0)):
        raise ValueError("it is not the index of a recording")
    text = start[_START.size : _START.size + size]
    if len(text) < size:
        text = file.bytes_at(_START.size, size)
    if google_crc32c.value(text) != checksum:
        raise ValueError("it does not match its checksum")
    return json.loads(text) | {"body": _START.size + size}


def read_part(file: Location, body: int, where: Sequence[int]) -> bytes:
    offset, size, checksum = where
    data = file.bytes_at(body + offset, size) if size else b""
    if len(data) != size or google_crc32c.value(data) != checksum:
        raise ValueError("it does not match its checksum")
    return data


def as_array(data: bytes, dtype: str) -> np.ndarray:
    return np.frombuffer(data, PLACE if dtype == "place" else dtype)
