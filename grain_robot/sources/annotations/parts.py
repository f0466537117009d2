"""Reads parts through memory maps, so that their values take no memory of the process's own."""

import json
import mmap
import os
from collections.abc import Mapping, Sequence

import numpy as np

from grain_robot.core.field import Field, step_bytes
from grain_robot.core.rows import block_of, starts_of
from grain_robot.sources.annotations import records
from grain_robot.storage.location import Location
from grain_robot.storage.side_by_side import SideBySide


def file_of(stem: Location, kind: int | str) -> Location:
    """A part's file of the column with this number, or its log."""
    return stem.parent / f"{stem.name}.{kind}"


class Parts:
    """The rows of some parts, one part after another. An *offset* counts them, with gaps between the parts.

    Attributes:
        counts: The number of rows in each part, without any that a kill left unfinished.
        first_offsets: That of each part's first row.
        log: The record at each offset.
    """

    def __init__(self, stems: Sequence[Location], fields: Mapping[str, Field]) -> None:
        """Raises an OSError."""
        self._fields = list(fields.values())
        record = records.record_type(fields)
        row_sizes: dict[int | str, int] = {records.LOG: record.itemsize}
        for column, field in enumerate(self._fields):
            if field.kind != "text":
                row_sizes[column] = step_bytes(field)
        paths = {}
        sizes = {}
        for kind in records.kinds_of_files(fields):
            paths[kind] = [file_of(stem, kind).path for stem in stems]
            sizes[kind] = np.array([os.path.getsize(path) for path in paths[kind]])
        self.counts = np.min([sizes[kind] // size for kind, size in row_sizes.items()], axis=0)
        self.first_offsets = _page_starts(self.counts)  # So a part begins on a page, whatever the size of a row is.
        self._starts: dict[int | str, np.ndarray] = {}
        self._files: dict[int | str, SideBySide] = {}
        for kind in paths:
            if kind in row_sizes:
                sizes[kind] = self.counts * row_sizes[kind]
                self._starts[kind] = self.first_offsets * row_sizes[kind]
            else:
                self._starts[kind] = _page_starts(sizes[kind])
            self._files[kind] = SideBySide(paths[kind], self._starts[kind].tolist(), sizes[kind].tolist())
        self.log = self._files[records.LOG].bytes.view(record)

    def require_unchanged(self, kind: int | str, part: int) -> None:
        self._files[kind].require_unchanged(part)

    def numbers(self, column: int) -> np.ndarray:
        """All of a column of numbers, as `[offsets, bytes]`."""
        return self._files[column].bytes.reshape(-1, step_bytes(self._fields[column]))

    def stored(self, column: int, offsets: np.ndarray) -> np.ndarray | list[bytes]:
        """The bytes of some rows."""
        if self._fields[column].kind != "text":
            return self.numbers(column)[offsets]
        parts = block_of(self.first_offsets, offsets)
        ends = self.log[f"end {column}"]
        file_starts = self._starts[column][parts]
        starts = file_starts + np.where(offsets > self.first_offsets[parts], ends[offsets - 1], 0)
        spans = zip(starts.tolist(), (file_starts + ends[offsets]).tolist(), strict=True)
        return [self._files[column].bytes[start:end].tobytes() for start, end in spans]

    def values(self, column: int, stored: np.ndarray | list[bytes]) -> np.ndarray:
        """What sound bytes stand for."""
        field = self._fields[column]
        if isinstance(stored, list):
            return np.array([json.loads(row) for row in stored], object).reshape(len(stored), *field.shape)
        return stored.view(field.dtype).reshape(len(stored), *field.shape)


def _page_starts(counts: np.ndarray) -> np.ndarray:
    """Where each of some blocks begins, if each does so at a multiple of the page size."""
    return starts_of(counts + -counts % mmap.PAGESIZE)[:-1]
