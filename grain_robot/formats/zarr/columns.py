"""The columns of a replay buffer."""

import numpy as np

from grain_robot import threads
from grain_robot.codecs.encoded import Encoded, ImageFile, Unit
from grain_robot.core.corrections import Correction
from grain_robot.core.field import Field
from grain_robot.formats.zarr.array import Array, ChunkError, missing_chunk
from grain_robot.formats.zarr.files import ZarrFiles
from grain_robot.sources import corrections
from grain_robot.sources.blocks import BlockColumn
from grain_robot.sources.column import Column, EncodedColumn, RowFault
from grain_robot.storage.confirming import confirmed
from grain_robot.storage.location import Location

_SMALLEST_PICTURE = 32


def column_of(root: Location, files: ZarrFiles, array: Array, field: Field, fills: bool) -> Column:
    """`fills` says whether a missing chunk reads as the fill value."""
    kind = _FrameFiles if field.kind == "image" and array.has_frame_files else _Chunks
    return kind(root, files, array, field, fills)


def as_bytes(values: np.ndarray) -> np.ndarray | None:
    """The values as uint8, if that loses nothing."""
    with np.errstate(invalid="ignore"):
        narrow = values.astype(np.uint8)
    return narrow if np.array_equal(narrow, values) else None


def missing_chunk_corrections(array: Array, fills: bool) -> list[Correction]:
    if fills or not array.shape or not array.may_omit_chunks:
        return []
    return [corrections.MISSING_CHUNKS] if array.lacks_files() else []


class _ArrayColumn(Column):
    def __init__(self, root: Location, files: ZarrFiles, array: Array, field: Field, fills: bool) -> None:
        self.field = field
        self.length = array.shape[0]
        self._root = root
        self._files = files
        self._array = array
        self._fills = fills

    def is_remote(self) -> bool:
        return self._files.waits

    def stamp(self) -> str:
        return repr((self._files.stamp(self._array.key), self._fills))

    def file_of(self, row: int) -> Location:
        return self._root

    def codec(self) -> str | None:
        names = list(self._array.decoder.names)
        if self.field.dtype == np.uint8 != self._array.dtype:
            names.append(f"stored as {self._array.dtype}")
        return ", ".join(names) or None

    def corrections(self) -> list[Correction]:
        shape = self.field.shape
        if self.field.kind == "image" or (len(shape) > 1 and min(shape[-2:]) >= _SMALLEST_PICTURE):
            return []  # A missing picture has always been an error.
        return missing_chunk_corrections(self._array, self._fills)


class _Chunks(_ArrayColumn, BlockColumn):
    """Each block is one row of chunks."""

    def __init__(self, root: Location, files: ZarrFiles, array: Array, field: Field, fills: bool) -> None:
        _ArrayColumn.__init__(self, root, files, array, field, fills)
        height = array.chunks[0]
        starts = np.minimum(np.arange(0, self.length + height, height), self.length)
        BlockColumn.__init__(self, field, starts, files.waits)

    def load(self, block: int) -> np.ndarray:
        try:
            values = self._array.block(block, must_exist=not self._fills)
        except ChunkError as error:
            raise RowFault(0, self._root / error.key, error.cause) from error
        if self.field.dtype != np.uint8 or values.dtype == np.uint8:
            return values.astype(self.field.dtype, copy=False)
        narrow = as_bytes(values)
        if narrow is None:
            reason = "its first frames hold whole values from 0 to 255, but these do not"
            raise RowFault(0, self._root / self._array.key, ValueError(reason))
        return narrow


class _FrameFiles(_ArrayColumn, EncodedColumn):
    """Each chunk is an image file of one row."""

    files_a_task = 8  # These are mostly JPEG XL, which is slow to decode.

    def file_of(self, row: int) -> Location:
        return self._root / self._array.file_of((row, 0, 0, 0))

    def fetch(self, rows: np.ndarray) -> Encoded:
        def fetch_one(place: int) -> Unit:
            try:
                return self._unit(rows.item(place))
            except (OSError, ValueError) as error:
                raise RowFault(place, self.file_of(rows.item(place)), error) from error

        if self.is_remote():
            return Encoded.of_stills(threads.results_of(fetch_one, range(len(rows)), waits=True))
        return Encoded.of_stills([fetch_one(place) for place in range(len(rows))])

    def _unit(self, row: int) -> Unit:
        tile = row, 0, 0, 0
        is_there = self._files.has(self._array.file_of(tile))
        if not is_there and not self._fills:
            raise missing_chunk()
        data = confirmed(lambda: self._array.chunk_bytes(tile)) if is_there else None
        return np.full(self.field.shape, self._array.fill, self.field.dtype) if data is None else ImageFile(data)
