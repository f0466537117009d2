"""Writes the tables: each shard leaves a part, and the parts are merged into one file."""

import array
import hashlib
import json
import os
import pathlib
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import google_crc32c
import numpy as np

from grain_robot.errors import DatasetError
from grain_robot.formats.store.manifest import NO_STRING, STRING_ID, StoredField
from grain_robot.formats.store.tables import BLOCK
from grain_robot.formats.store.values import encode_values
from grain_robot.storage.location import Location

_FRAME = struct.Struct("<QQI")  # the sizes of an episode's header and cells, and their checksum
_MOST_REMEMBERED = 1 << 21  # Distinct strings. This bounds memory where each step has a text of its own.


def packed(columns: Mapping[str, StoredField], values: Mapping[str, np.ndarray]) -> tuple[list[bytes], list[str]]:
    """One episode's cells of each column, and the distinct strings that its cells of text count from 0."""
    strings: dict[str, int] = {}
    cells = []
    for name, column in columns.items():
        value = values[name]
        if column.encoding in ("text", "json"):
            texts = value.ravel().tolist() if column.encoding == "text" else list(map(encode_values, value))
            ids = {text: strings.setdefault(text, len(strings)) for text in dict.fromkeys(texts)}
            value = np.fromiter(map(ids.__getitem__, texts), STRING_ID, len(texts))
        cells.append(value.astype(column.cell[0], copy=False).tobytes())
    return cells, list(strings)


class PartWriter:
    """Appends episodes to a part, holding none of them."""

    def __init__(self, file: BinaryIO, columns: Mapping[str, StoredField]) -> None:
        self._file, self._columns = file, columns
        self.lengths: list[int] = []

    def add(self, length: int, metadata: Mapping[str, Any], values: Mapping[str, np.ndarray]) -> None:
        """`values` holds each field's steps; for a field stored as records, their ranges."""
        cells, strings = packed(self._columns if length else {}, values)  # An episode without steps has no values.
        encoded = {key: encode_values(value) for key, value in metadata.items()}
        header = json.dumps({"length": length, "metadata": encoded, "strings": strings}).encode()
        body = b"".join([header, *cells])
        self._file.write(_FRAME.pack(len(header), len(body) - len(header), google_crc32c.value(body)))
        self._file.write(body)
        self.lengths.append(length)


def _episodes(part: Location, count: int) -> Iterator[tuple[dict[str, Any], memoryview]]:
    with part.stream() as file:
        left = part.size() or 0
        for _ in range(count):
            header, cells, crc = _FRAME.unpack(file.read(_FRAME.size).ljust(_FRAME.size, b"\xff"))
            body = file.read(min(header + cells, left))
            if not body or google_crc32c.value(body) != crc:
                raise DatasetError(f"{part} is damaged. Delete it and run this again.")
            yield json.loads(body[:header]), memoryview(body)[header:]


class _Section:
    """A stretch of the tables file, written from its start onwards."""

    def __init__(self, file: BinaryIO, offset: int) -> None:
        self._file, self.offset, self.end = file, offset, offset
        self._pending = bytearray()

    def write(self, data: bytes | memoryview) -> None:
        self._pending += data
        self.end += len(data)
        if len(self._pending) > 1 << 20:
            self.flush()

    def flush(self) -> None:
        self._file.seek(self.end - len(self._pending))
        self._file.write(self._pending)
        self._pending.clear()


def merge_parts(
    parts: Iterable[tuple[Location, list[int]]], columns: Mapping[str, StoredField], out: pathlib.Path
) -> dict[str, Any]:
    """Writes the tables from each part and its episode lengths. Returns what the manifest says of them."""
    parts = list(parts)
    lengths = np.array([length for _, part_lengths in parts for length in part_lengths], "<i8")
    with out.open("w+b") as file:
        sections, end = {}, 0
        for name, column in columns.items():
            sections[name] = _Section(file, end)
            end = _aligned(end + int(lengths.sum()) * column.cell_bytes)
        heap = _Section(file, end)
        string_ids: dict[bytes, int] = {}
        string_starts = array.array("q", [heap.offset])

        def intern(text: str) -> int:
            data = text.encode(errors="surrogatepass")
            if len(string_ids) >= _MOST_REMEMBERED:
                string_ids.clear()
            string_id = string_ids.setdefault(hashlib.blake2b(data, digest_size=16).digest(), len(string_starts) - 1)
            if string_id == len(string_starts) - 1:
                heap.write(data)
                string_starts.append(heap.end)
            return string_id

        metadata: dict[str, np.ndarray] = {}
        episodes = (episode for part, part_lengths in parts for episode in _episodes(part, len(part_lengths)))
        for number, (header, cells) in enumerate(episodes):
            ids = np.array([intern(text) for text in header["strings"]], STRING_ID)
            for name, column in columns.items():
                size = header["length"] * column.cell_bytes
                data, cells = cells[:size], cells[size:]
                is_text = column.encoding in ("text", "json")
                sections[name].write(ids[np.frombuffer(data, STRING_ID)].tobytes() if is_text else data)
            for key, text in header["metadata"].items():
                if key not in metadata:
                    metadata[key] = np.full(len(lengths), NO_STRING, STRING_ID)
                metadata[key][number] = intern(text)
        for section in [*sections.values(), heap]:
            section.flush()

        def append(table: np.ndarray) -> int:
            offset = file.seek(_aligned(max(file.seek(0, os.SEEK_END), heap.end)))
            file.write(table.tobytes())
            return offset

        layout = {
            "episodes": len(lengths),
            "columns": {name: section.offset for name, section in sections.items()},
            "metadata": {key: append(ids) for key, ids in sorted(metadata.items())},
            "lengths": append(lengths),
            "strings": len(string_starts) - 1,
            "string_starts": append(np.array(string_starts, "<i8")),
            "size": file.tell(),
        }
        file.seek(0)
        checksums = np.array([google_crc32c.value(block) for block in iter(lambda: file.read(BLOCK), b"")], "<u4")
        file.write(checksums.tobytes())
    return {**layout, "checksums_crc": google_crc32c.value(checksums.tobytes())}


def _aligned(offset: int) -> int:
    return -(-offset // 64) * 64
