"""Appends batches to a new part."""

import contextlib
import zlib
from collections.abc import Mapping
from typing import BinaryIO

import numpy as np

from grain_robot.core.field import Field
from grain_robot.core.tree import Flat
from grain_robot.sources.annotations import records
from grain_robot.sources.annotations.parts import file_of
from grain_robot.storage.location import Location


class PartWriter:
    """A batch that was added outlives a kill. One that was cut off fails its checksums, and is computed again."""

    def __init__(self, stem: Location, fields: Mapping[str, Field]) -> None:
        self._stem = stem
        self._fields = fields
        self._record = records.record_type(fields)
        self._files: list[BinaryIO] = []  # One for each column, and then the log.

    def add(self, rows: np.ndarray, columns: Flat, is_blank: np.ndarray) -> None:
        """Raises an OSError."""
        if not self._files:
            for kind in records.kinds_of_files(self._fields):
                self._files.append(open(file_of(self._stem, kind).path, "xb"))  # noqa: SIM115
        stored: list[np.ndarray | list[bytes]] = []
        for name, field in self._fields.items():
            to_bytes = records.bytes_of_texts if field.kind == "text" else records.bytes_of_numbers
            stored.append(to_bytes(columns[name]))
        contents = [0] * len(rows)
        for column in stored:
            contents = list(map(zlib.crc32, column, contents))
        log = np.zeros(len(rows), self._record)
        log["row"] = rows
        log["content"] = np.where(is_blank, 0, contents)
        log["is_blank"] = is_blank
        for number, column in enumerate(stored):
            file = self._files[number]
            log[f"checksum {number}"] = records.checksums(records.sums_of(column), log)
            if isinstance(column, list):
                log[f"end {number}"] = file.tell() + np.cumsum([len(row) for row in column])
            file.write(b"".join(column) if isinstance(column, list) else column.data)
            file.flush()
        self._files[-1].write(log.tobytes())
        self._files[-1].flush()

    def close(self) -> None:
        for file in self._files:
            with contextlib.suppress(OSError):  # All that `add` accepted is flushed, and it has raised for the rest.
                file.close()
