"""The source over a replay buffer: `data/<key>` arrays and `meta/episode_ends`."""

import functools
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from grain_robot import limits
from grain_robot.codecs.zarr_chunks import UnsupportedError
from grain_robot.core.corrections import Correction
from grain_robot.core.field import Field
from grain_robot.errors import MALFORMED, DatasetError, abridged, describe, lacks_code
from grain_robot.formats.reopening import reopen
from grain_robot.formats.zarr import columns
from grain_robot.formats.zarr.array import Array, ChunkError, fills_missing_chunks, read_document
from grain_robot.formats.zarr.files import open_files
from grain_robot.sources.column import Column
from grain_robot.sources.composed import StoredSource
from grain_robot.sources.info import AboutTheDataset, absent_fields
from grain_robot.storage import documents
from grain_robot.storage.location import Location

_log = logging.getLogger("grain_robot")
_SMALLEST_IMAGE = 8
_MOST_BLOCKS_SEARCHED = 1024
_MOST_BLOCKS_TRIED = 16


class ZarrSource(StoredSource):
    def __init__(self, root: Location, fills: bool | None = None) -> None:
        """`fills` says whether missing chunks are filled. Only a worker's copy is given it, and that logs nothing."""
        self._root = root
        self._files = open_files(root)
        self._fills = fills_missing_chunks() if fills is None else fills
        self._unsupported: dict[str, str] = {}
        self._arrays, self._meta = dict(self._find("data")), dict(self._find("meta"))
        if self._unsupported and not self._arrays:
            raise DatasetError(f"No field can be read. {next(iter(self._unsupported.values()))}")
        if fills is None:
            for reason in self._unsupported.values():
                _log.warning("%s It is left out.", reason)
        if "episode_ends" not in self._meta or not self._arrays:
            raise DatasetError(f"{root} is not a replay buffer: it needs meta/episode_ends and arrays under data/.")
        ends = self._read_meta("episode_ends", must_exist=True)
        del self._meta["episode_ends"]
        lengths = self._episode_lengths(ends)
        super().__init__(
            {name: self._field_of(array) for name, array in self._arrays.items()}, lengths, None, str(root)
        )
        absent = absent_fields(self._unsupported)
        self._set_info(format="Zarr", remote=self._files.waits, absent=absent, unsupported=frozenset(absent))

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (str(self._root), self._identity, ZarrSource, self._root, self._fills)

    @functools.cached_property
    def _identity(self) -> str:  # type: ignore[override]
        return self._files.stamp("")

    def _make_column(self, name: str) -> Column:
        return columns.column_of(self._root, self._files, self._arrays[name], self._fields[name], self._fills)

    def _find(self, key: str, depth: int = 0) -> Iterator[tuple[str, Array]]:
        if depth > limits.NESTING:
            raise DatasetError(f"{self._root / key} is nested over the limit of {limits.NESTING} levels.")
        for name in self._files.folders(key):
            child = f"{key}/{name}"
            try:
                yield from self._arrays_at(child, depth)
            except DatasetError as error:
                if child.startswith("data/") or child == "meta/episode_ends" or isinstance(error.__cause__, OSError):
                    raise
                _log.warning("%s It is left out of the episodes' metadata.", error)

    def _arrays_at(self, key: str, depth: int) -> list[tuple[str, Array]]:
        try:
            document = read_document(self._files, key)
            if document is not None:
                return [(key.partition("/")[2], Array(self._files, key, document))]
        except (OSError, ArithmeticError, *MALFORMED) as error:
            if lacks_code(error):
                raise
            file = self._root / key / (".zarray" if self._files.has(f"{key}/.zarray") else "zarr.json")
            reason = f"Cannot read {file}: {documents.explain(file, error)}."
            if not isinstance(error, UnsupportedError) or not key.startswith("data/"):
                raise DatasetError(reason) from error
            self._unsupported[key.partition("/")[2]] = reason
            return []
        below = list(self._find(key, depth + 1))
        if not below and not any(self._files.has(f"{key}/{marker}") for marker in (".zgroup", "zarr.json")):
            raise DatasetError(
                f"{self._root / key} has no .zarray or zarr.json. Were files starting with a dot not copied?"
            )
        return below

    def _read_meta(self, name: str, must_exist: bool = False) -> np.ndarray:
        try:
            return self._meta[name].whole(must_exist or not self._fills)
        except (ValueError, IndexError) as error:
            file = self._root / getattr(error, "key", self._meta[name].key)
            raise DatasetError(f"Cannot read {file}: {documents.explain(file, error)}.") from error

    def _episode_lengths(self, ends: np.ndarray) -> np.ndarray:
        rows = {name: array.shape[0] if array.shape else 0 for name, array in self._arrays.items()}
        if len(set(rows.values())) > 1:
            counts = abridged((f"data/{name} has {count}" for name, count in rows.items()), 20)
            raise DatasetError(f"{self._root}: the arrays differ in their number of rows: {counts}.")
        where = self._root / "meta/episode_ends"
        if ends.ndim != 1 or ends.dtype.kind not in "iu":
            raise DatasetError(f"{where} must be a list of integers, not {ends.dtype}{ends.shape}.")
        lengths = np.diff(ends.astype(np.int64), prepend=0)
        if (lengths < 0).any():
            raise DatasetError(f"{where} goes backwards at episode {np.argmax(lengths < 0)}.")
        if lengths.sum() != max(rows.values()):
            raise DatasetError(f"{where} ends at {lengths.sum()}, but data/{min(rows)} has {max(rows.values())} rows.")
        return lengths

    def _field_of(self, array: Array) -> Field:
        shape = array.shape[1:]
        dtype = array.dtype
        is_image = len(shape) == 3 and shape[2] in (1, 3, 4) and dtype.name in ("uint8", "uint16", "float32")
        is_image = is_image and (min(shape[:2]) >= _SMALLEST_IMAGE or array.decoder.is_image_file or dtype == np.uint8)
        if is_image and dtype == np.float32 and shape[2] == 3 and array.shape[0]:
            # Push-T keeps 8-bit pictures as floats. As bytes, all of it fits the cache.
            try:
                first = self._first_sound_block(array)
            except ChunkError as error:
                raise DatasetError(f"Cannot read {self._root / error.key}: {describe(error)}.") from error
            dtype = np.dtype(np.uint8) if first.max() > 1 and columns.as_bytes(first) is not None else dtype
        try:
            return Field(shape, dtype, "image" if is_image else "array")
        except DatasetError as error:
            raise DatasetError(f"{self._root / array.key}: {error}") from error

    def _first_sound_block(self, array: Array) -> np.ndarray:
        """A run may leave out the episodes of a chunk that is missing or damaged. Raises ChunkError if all are."""
        blocks = range(min(-(-array.shape[0] // array.chunks[0]), _MOST_BLOCKS_SEARCHED))
        stored = (block for block in blocks if not array.missing_files(block))
        for block in itertools.islice(stored, _MOST_BLOCKS_TRIED):
            try:
                return array.block(block, must_exist=True)
            except ChunkError as error:
                if isinstance(error.cause, OSError):
                    raise
        return array.block(0, must_exist=not self._fills)

    def _metadata_corrections(self, key: str) -> list[Correction]:
        return columns.missing_chunk_corrections(self._meta[key], self._fills) if key in self._meta else []

    def _check(self, episode: int) -> list[str]:
        notes = []
        first, stop = self._starts[episode : episode + 2].tolist()
        if self._fills and first < stop:
            for array in self._arrays.values():
                for block in range(first // array.chunks[0], (stop - 1) // array.chunks[0] + 1):
                    for key in array.missing_files(block):
                        notes.append(f"{self._root / key} is missing, so it reads as the fill value.")
        for name, array in self._arrays.items():
            if episode == 0 and self._fields[name].dtype == np.uint8 != array.dtype:
                note = f"{self._root}: {name!r} is stored as float32 with whole values, and is given as uint8."
                notes.append(AboutTheDataset(note))
        return notes

    @functools.cached_property
    def _episode_arrays(self) -> dict[str, np.ndarray]:
        names = (name for name, array in self._meta.items() if array.shape[:1] == self._lengths.shape)
        return {name: self._read_meta(name) for name in names}

    def episode_metadata(self, episode: int) -> dict[str, Any]:
        episode = self._episode_number(episode)
        return {name: values[episode : episode + 1].copy()[0] for name, values in self._episode_arrays.items()}
