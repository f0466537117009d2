"""Reads an array's rows from the file's bytes, because h5py decodes under one lock for the whole process."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from grain_robot import limits
from grain_robot.codecs import hdf5_filters
from grain_robot.formats.hdf5.objects import h5py
from grain_robot.storage.files import OpenFile

_MOST_CHUNKS = 1 << 24


class UnwrittenError(ValueError):
    """HDF5 itself would give the fill value, such as zeros or a black frame."""

    def __init__(self) -> None:
        super().__init__(
            "it was never written, so the recording was probably cut off. Leave the episode out, or write the values "
            "if zeros are meant"
        )


def filters_of(array: Any) -> list[int]:
    settings = array.get_create_plist()
    return [settings.get_filter(number)[0] for number in range(settings.get_nfilters())]


def chunk_shape(array: Any) -> tuple[int, ...] | None:
    settings = array.get_create_plist()
    return settings.get_chunk() if settings.get_layout() == h5py.h5d.CHUNKED else None


class Extents(NamedTuple):
    """Where an array's bytes are. Its method raises ValueError on damage."""

    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int = 0  # Of an array that is stored in one piece.
    chunk: tuple[int, ...] = ()
    chunks: np.ndarray | None = None  # For each chunk: its offset, its size, and a bit for each filter that it skips.
    filters: tuple[int, ...] = ()

    def rows(self, file: OpenFile, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        """Reads the rows from `start` to `stop`. The result is `out` if that saves a copy, and may be read-only."""
        shape = (stop - start, *self.shape[1:])
        if self.chunks is None:
            row = math.prod(shape[1:]) * self.dtype.itemsize
            offset = self.offset + start * row
            size = shape[0] * row
            if out is None or out.dtype != self.dtype or not 0 <= offset <= file.size - size:
                return np.frombuffer(_read(file, offset, size), self.dtype).reshape(shape)
            if file.read_into(offset, out.data.cast("B")) != size:
                raise ValueError("the file is cut short")
            return out
        if shape == self.chunk and not start % shape[0]:
            return self._decoded(file, *self.chunks[start // shape[0]].ravel().tolist())
        out = np.empty(shape, self.dtype)
        height = self.chunk[0]
        sides = zip(self.shape[1:], self.chunk[1:], strict=True)
        tiles = list(
            itertools.product(*([slice(at, at + side) for at in range(0, size, side)] for size, side in sides))
        )
        for block in range(start // height, -(-stop // height)):
            first = max(start, block * height)
            band = out[first - start : (block + 1) * height - start]
            for tile, place in zip(tiles, self.chunks[block].reshape(-1, 3).tolist(), strict=True):
                part = band[:, *tile]
                part[...] = self._decoded(file, *place)[first - block * height :][tuple(map(slice, part.shape))]
        return out

    def _decoded(self, file: OpenFile, offset: int, size: int, skipped: int) -> np.ndarray:
        if not size:
            raise UnwrittenError
        data = _read(file, offset, size)
        whole = math.prod(self.chunk) * self.dtype.itemsize
        try:
            data = hdf5_filters.undo(data, self.filters, skipped, self.dtype.itemsize, whole)
            return np.frombuffer(data, self.dtype).reshape(self.chunk)
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"a chunk is damaged ({error})") from error


def _read(file: OpenFile, offset: int, size: int) -> bytes:
    if not 0 <= offset <= file.size - size:
        raise ValueError("the file is cut short or damaged")
    return file.read(offset, size)


def _chunk_counts(shape: tuple[int, ...], chunk: tuple[int, ...]) -> list[int]:
    return [-(-size // side) for size, side in zip(shape, chunk, strict=True)]


def is_all_written(array: Any) -> bool:
    """Whether the file has room for all of an array. HDF5 sets that aside when a part is first written."""
    if array.shape is None or 0 in array.shape:
        return True
    chunk = chunk_shape(array)
    if chunk is None:
        return bool(array.get_storage_size())
    return bool(array.get_num_chunks() >= math.prod(_chunk_counts(array.shape, chunk)))


def require_written(array: Any, start: int, stop: int) -> None:
    """Raises if these rows are among those that an array lacks. It reads them, so ask `is_all_written` first."""
    chunk = chunk_shape(array)
    if chunk is None:
        raise UnwrittenError
    rows = range(start - start % chunk[0], stop, chunk[0])
    others = [range(0, size, side) for size, side in zip(array.shape[1:], chunk[1:], strict=True)]
    for corner in itertools.product(rows, *others):
        try:
            array.read_direct_chunk(corner)  # Unlike the list of chunks, this is right for every kind of array.
        except (RuntimeError, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise UnwrittenError from error


def is_as_numpy_has_it(array: Any) -> bool:
    """Whether an array's bytes, at the offsets that HDF5 gives, are its values once the filters are undone."""
    dtype = array.dtype
    is_plain = dtype.kind in "SV" or (not dtype.hasobject and array.get_type() == h5py.h5t.py_create(dtype))
    # Versions of HDF5 disagree on whether a chunk's offset includes the "user block" at the start of a file.
    return is_plain and not h5py.h5i.get_file_id(array).get_create_plist().get_userblock()


def extents_of(array: Any) -> Extents | None:
    """Finds where an array's bytes are. Returns None for an array that only HDF5 itself can read."""
    dtype = array.dtype
    filters = filters_of(array)
    chunk = chunk_shape(array)
    if not is_as_numpy_has_it(array) or not hdf5_filters.SUPPORTED.issuperset(filters):
        return None
    if chunk is None:
        if not is_all_written(array):
            raise UnwrittenError
        return None if array.get_offset() is None else Extents(array.shape, dtype, array.get_offset())
    most = array.get_space().get_simple_extent_dims(maxdims=True)
    if h5py.h5s.UNLIMITED in most[1:]:  # HDF5 2.0 lists wrong places for the chunks of some such arrays.
        return None
    counts = _chunk_counts(array.shape, chunk)
    if math.prod(counts) > _MOST_CHUNKS or math.prod(chunk) * dtype.itemsize > limits.RECORD_BYTES:
        raise ValueError(f"it is over the limit of {_MOST_CHUNKS} chunks, or of {limits.RECORD_BYTES} bytes in one")
    stored: list[Any] = []
    array.chunk_iter(stored.append)
    chunks = np.zeros((*counts, 3), np.int64)
    if stored:
        places = np.array([each.chunk_offset for each in stored], np.int64) // chunk
        if ((places < 0) | (places >= counts)).any():
            raise ValueError("its list of chunks is damaged")
        chunks[tuple(places.T)] = [(each.byte_offset, each.size, each.filter_mask) for each in stored]
    return Extents(array.shape, dtype, 0, chunk, chunks, tuple(filters))


def rows_through_h5py(array: Any, start: int, stop: int) -> np.ndarray:
    return h5py.Dataset(array, readonly=True)[start:stop]
