"""Reads any rows of a finished folder of annotations."""

import math
from typing import Any

import numpy as np

from grain_robot import threads
from grain_robot.core.rows import block_of
from grain_robot.errors import DatasetError
from grain_robot.sources.annotations import records
from grain_robot.sources.annotations.layout import LAYOUT, Layout
from grain_robot.sources.annotations.manifest import MANIFEST, Manifest
from grain_robot.sources.annotations.parts import Parts, file_of
from grain_robot.sources.column import RowFault, reading
from grain_robot.storage import documents
from grain_robot.storage.location import Location
from grain_robot.storage.stamps import Stamp

_CACHED_BYTES = 1 << 20  # So many are still in a core's cache when they have been copied.
_ALWAYS_CHECKED_BYTES = 64 << 20
_CHANGED = "its checksum fails, so the file or its log was changed; copy the folder again, or annotate into a new one"


class Annotations:
    """Each row is compared with its checksum when it is first read. After that, its file only has to stay as it is.

    That comparison nearly doubles the cost of a read. So a large column is spared it, if its files are the very ones
    that were written, and nothing has touched them since.
    """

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
        self._manifest = manifest
        self._stems = [folder / stem for stem in manifest.parts]
        self._first_rows, self._part_of_run, first_offsets = np.array(manifest.runs, np.int64).T.copy()
        self._to_parts_own = first_offsets - self._first_rows  # From each run's rows to those of its part.
        self._parts: Parts | None = None
        self._is_checked: dict[int, np.ndarray] = {}  # For each column, a flag for each row.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_parts": None, "_is_checked": {}}

    def read(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values of some rows, and the places of the blank ones among them. Raises RowFault."""
        column = list(self.layout.fields).index(name)
        field = self.layout.fields[name]
        parts = self._mapped()
        runs = block_of(self._first_rows, rows)
        holders = self._part_of_run[runs]
        offsets = rows + self._to_parts_own[runs]
        if (is_cut_off := offsets >= parts.counts[holders]).any():
            raise self._fault(column, holders, int(np.argmax(is_cut_off)), OSError("its part was cut short"))
        offsets += parts.first_offsets[holders]
        self._require_unchanged(column, holders)
        if field.kind == "text":
            self._require_unchanged(records.LOG, holders)
            stored = parts.stored(column, offsets)
            is_blank = self._check(column, records.sums_of(stored), rows, offsets, holders)
            return parts.values(column, stored), np.flatnonzero(is_blank)

        if column not in self._is_checked:
            self._is_checked[column] = np.full(len(self.layout.steps), self._needs_no_check(column))
        is_checked = self._is_checked[column][rows]
        out = threads.empty((len(rows), *field.shape), field.dtype)
        sums = _gather(parts.numbers(column), offsets, records.bytes_of_numbers(out), is_checked)
        new = np.flatnonzero(~is_checked)
        if not len(new):
            return out, new
        try:
            self._require_unchanged(records.LOG, holders[new])
            is_blank = self._check(column, sums[new], rows[new], offsets[new], holders[new])
        except RowFault as fault:
            raise fault.among(new) from None
        self._is_checked[column][rows[new]] = ~is_blank
        return out, new[is_blank]

    def _needs_no_check(self, column: int) -> bool:
        manifest = self._manifest
        names = [f"{stem}.{column}" for stem in manifest.parts]
        if manifest.has_blanks or sum(manifest.sizes[name] for name in names) <= _ALWAYS_CHECKED_BYTES:
            return False
        with reading(self.folder):
            return all(Stamp.of((self.folder / name).path).changed == manifest.changed[name] for name in names)

    def _mapped(self) -> Parts:
        if self._parts is None:
            try:
                self._parts = Parts(self._stems, self.layout.fields)
            except OSError as error:
                raise RowFault(0, error.filename or str(self.folder), error) from error
        return self._parts

    def _require_unchanged(self, kind: int | str, holders: np.ndarray) -> None:
        """`holders` are the parts that hold some rows."""
        for part in np.flatnonzero(np.bincount(holders)).tolist():
            try:
                self._mapped().require_unchanged(kind, part)
            except OSError as error:
                raise self._fault(kind, holders, int(np.argmax(holders == part)), error) from error

    def _check(
        self, column: int, sums: np.ndarray, rows: np.ndarray, offsets: np.ndarray, holders: np.ndarray
    ) -> np.ndarray:
        """Compares the sums of some rows' bytes with their records. Returns whether each row is blank."""
        log = self._mapped().log.take(offsets)
        is_sound = records.are_sound(column, sums, log) & (log["row"] == rows)
        if not is_sound.all():
            raise self._fault(column, holders, int(np.argmin(is_sound)), ValueError(_CHANGED))
        return log["is_blank"] > 0

    def _fault(self, kind: int | str, holders: np.ndarray, place: int, cause: Exception) -> RowFault:
        return RowFault(place, file_of(self._stems[holders[place]], kind), cause)


def _gather(stored: np.ndarray, offsets: np.ndarray, out: np.ndarray, is_checked: np.ndarray) -> np.ndarray:
    """Copies some rows to `out`, and returns the sums of at least those that are not checked yet."""
    sums = np.empty(len(offsets), np.uint64)
    unchecked = np.flatnonzero(~is_checked)
    if len(unchecked) * out.shape[1] <= _CACHED_BYTES:
        stored.take(offsets, axis=0, out=out, mode="clip")  # With any other mode, NumPy copies twice.
        if len(unchecked):
            sums[unchecked] = records.sums_of(out[unchecked])
        return sums
    for piece in threads.pieces(len(offsets), math.ceil(_CACHED_BYTES / out.shape[1])):
        stored.take(offsets[piece], axis=0, out=out[piece], mode="clip")
        if not is_checked[piece].all():
            sums[piece] = records.sums_of(out[piece])
    return sums
