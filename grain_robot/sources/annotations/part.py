"""Reads a part through memory maps, so that its values take no memory of the process's own."""

import json
import os
from collections.abc import Mapping

import numpy as np

from grain_robot.core.field import Field, step_bytes
from grain_robot.sources.annotations import records
from grain_robot.storage.location import Location
from grain_robot.storage.mapping import WatchedFile, map_file


class _MappedFile:
    def __init__(self, file: Location) -> None:
        with file.stream() as stream:
            self._watched = WatchedFile(file.path, stream.fileno())
            size = os.fstat(stream.fileno()).st_size
            self.bytes = np.frombuffer(map_file(stream.fileno(), size) if size else b"", np.uint8)

    def require_unchanged(self) -> None:
        self._watched.require_unwritten(len(self.bytes))


class Part:
    """Its files are `<stem>.log` and `<stem>.<number of a column>`. An *offset* counts its rows."""

    def __init__(self, stem: Location, fields: Mapping[str, Field]) -> None:
        """Raises an OSError."""
        self._fields = list(fields.values())
        self._log_file = _MappedFile(file_of(stem, records.LOG))
        self._files = [_MappedFile(file_of(stem, number)) for number in range(len(fields))]
        record = records.record_type(fields)
        log = _whole_rows(self._log_file.bytes, record.itemsize).reshape(-1).view(record)
        self._numbers: dict[int, np.ndarray] = {}
        count = len(log)
        for number, field in enumerate(self._fields):
            if field.kind != "text":
                self._numbers[number] = _whole_rows(self._files[number].bytes, step_bytes(field))
                count = min(count, len(self._numbers[number]))
        self.log = log[:count]  # A kill may have left a row unfinished.

    def require_unchanged(self, column: int | None) -> None:
        """Checks a column's file, or the log. Reading one that was cut short would kill the process."""
        (self._log_file if column is None else self._files[column]).require_unchanged()

    def numbers(self, column: int) -> np.ndarray:
        """All of a column of numbers, as `[rows, bytes]`."""
        return self._numbers[column]

    def stored(self, column: int, offsets: np.ndarray) -> np.ndarray | list[bytes]:
        """The bytes of some rows."""
        if column in self._numbers:
            return self._numbers[column][offsets]
        ends = self.log[f"end {column}"]
        starts = np.where(offsets > 0, ends[offsets - 1], 0)
        text = self._files[column].bytes
        return [text[start:end].tobytes() for start, end in zip(starts.tolist(), ends[offsets].tolist(), strict=True)]

    def are_sound(
        self, column: int, offsets: np.ndarray, stored: np.ndarray | list[bytes], rows: np.ndarray
    ) -> np.ndarray:
        """Whether the bytes from these offsets are what was written for these rows of the folder."""
        own = self.log[offsets]
        return (own["row"] == rows) & (records.checksums(stored, rows, own) == own[f"checksum {column}"])

    def values(self, column: int, stored: np.ndarray | list[bytes]) -> np.ndarray:
        """What sound bytes stand for."""
        field = self._fields[column]
        if isinstance(stored, list):
            return np.array([json.loads(row) for row in stored], object).reshape(len(stored), *field.shape)
        return stored.view(field.dtype).reshape(len(stored), *field.shape)


def file_of(stem: Location, kind: int | str) -> Location:
    """The file of the column with this number, or the log."""
    return stem.parent / f"{stem.name}.{kind}"


def _whole_rows(data: np.ndarray, size: int) -> np.ndarray:
    return data[: len(data) - len(data) % size].reshape(-1, size)
