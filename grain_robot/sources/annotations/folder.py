"""Reads any rows of a finished folder of annotations."""

import math
from typing import Any

import numpy as np

from grain_robot import threads
from grain_robot.core.rows import block_of, groups
from grain_robot.errors import DatasetError
from grain_robot.sources.annotations import records
from grain_robot.sources.annotations.layout import LAYOUT, Layout
from grain_robot.sources.annotations.manifest import MANIFEST, Manifest
from grain_robot.sources.annotations.part import Part, file_of
from grain_robot.sources.column import RowFault, reading
from grain_robot.storage import documents
from grain_robot.storage.location import Location

_CACHED_BYTES = 256 << 10  # So many are copied twice within a core's cache.
_CHANGED = "its checksum fails, so the file was changed; copy the folder again, or annotate into a new one"


class Annotations:
    """Each row is compared with its checksum when it is first read. After that, its file only has to stay as it is."""

    def __init__(self, folder: Location) -> None:
        manifest = Manifest.load(folder)
        self.folder = folder
        self.layout = Layout.load(folder)
        if self.layout.digest != manifest.layout:
            raise DatasetError(f"{folder / LAYOUT} does not belong to {folder / MANIFEST}.", file=str(folder))
        for name, size in manifest.sizes.items():
            file = folder / name
            with documents.parsing(file):
                if (found := file.size()) is None:
                    raise FileNotFoundError(file.path)
                if found < size:
                    raise ValueError(f"it was cut short, from {size} bytes to {found}; copy the folder again")
        self._stems = [folder / stem for stem in manifest.parts]
        self._first_rows, self._part_of_run, first_offsets = np.array(manifest.runs, np.int64).T.copy()
        self._shifts = first_offsets - self._first_rows
        self._parts: dict[int, Part] = {}
        self._is_checked: dict[int, np.ndarray] = {}  # For each column, a flag for each row.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_parts": {}, "_is_checked": {}}

    def read(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values of some rows, and which of them are blank. Raises RowFault."""
        column = list(self.layout.fields).index(name)
        field = self.layout.fields[name]
        if column not in self._is_checked:
            self._is_checked[column] = np.zeros(len(self.layout.steps), bool)
        is_unchecked = ~self._is_checked[column][rows]
        runs = block_of(self._first_rows, rows)
        offsets = rows + self._shifts[runs]
        out = threads.empty((len(rows), *field.shape), field.dtype)
        is_blank = np.zeros(len(rows), bool)
        by_part = [(0, np.arange(len(rows)))] if len(self._stems) == 1 else groups(self._part_of_run[runs])
        for number, places in by_part:
            try:
                part = self._opened(number, column, offsets[places])
            except RowFault as fault:
                raise fault.among(places) from fault.cause
            is_text = field.kind == "text"
            if not is_text:
                _gather(part.numbers(column), offsets, places, records.bytes_of_numbers(out))
            unchecked = places if is_text else places[is_unchecked[places]]
            if not len(unchecked):
                continue
            with reading(file_of(self._stems[number], records.LOG), int(unchecked[0])):
                part.require_unchanged(None)
            stored = part.stored(column, offsets[unchecked]) if is_text else _rows_of(out, unchecked)
            is_sound = part.are_sound(column, offsets[unchecked], stored, rows[unchecked])
            if not is_sound.all():
                place = int(unchecked[np.argmin(is_sound)])
                raise RowFault(place, file_of(self._stems[number], column), ValueError(_CHANGED))
            if is_text:
                out[unchecked] = part.values(column, stored)
            is_blank[unchecked] = part.log["is_blank"][offsets[unchecked]]
            self._is_checked[column][rows[unchecked]] = ~is_blank[unchecked]
        return out, is_blank

    def _opened(self, number: int, column: int, offsets: np.ndarray) -> Part:
        """A part whose column can be read at these offsets."""
        stem = self._stems[number]
        try:
            if number not in self._parts:
                self._parts[number] = Part(stem, self.layout.fields)
            part = self._parts[number]
            part.require_unchanged(column)
            if offsets.max() >= len(part.log):
                raise OSError("a file of this name was cut short; copy the folder again")
        except OSError as error:
            raise RowFault(0, error.filename or file_of(stem, column), error) from error
        return part


def _gather(stored: np.ndarray, offsets: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    """Copies `stored[offsets[places]]` to `out[places]`."""
    if len(places) == len(out):
        np.take(stored, offsets, axis=0, out=out, mode="clip")  # With any other mode, NumPy copies twice.
        return
    for piece in threads.pieces(len(places), math.ceil(_CACHED_BYTES / out.shape[1])):
        out[places[piece]] = stored[offsets[places[piece]]]


def _rows_of(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    return records.bytes_of_numbers(values if len(places) == len(values) else values[places])
