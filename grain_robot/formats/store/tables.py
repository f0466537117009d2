"""Reads the tables file. Each block is checked, or fetched from a bucket, when it is first touched."""

import contextlib
import itertools
import math
import mmap
import pathlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import google_crc32c
import numpy as np

from grain_robot.caches import folder as cache_folder
from grain_robot.caches.memory import memory
from grain_robot.caches.mirror import Mirror
from grain_robot.core.rows import expand
from grain_robot.errors import DatasetError, describe
from grain_robot.formats.store.manifest import TABLES
from grain_robot.storage import documents
from grain_robot.storage.local import Local
from grain_robot.storage.location import Location
from grain_robot.storage.mapping import WatchedFile, map_file
from grain_robot.storage.stamps import FileChangedError

T = TypeVar("T")
BLOCK = 16 << 10
_GROUP = 4
_MOST_COPIED_BYTES = 16 << 20
_BLOCKS_A_REQUEST = 256


class BlockError(ValueError):
    """Part of the tables is unreadable. `index` is the first of the things asked for that needs it."""

    def __init__(self, cause: Exception, index: int) -> None:
        super().__init__(describe(cause))
        self.cause = cause
        self.index = index


class Tables:
    _may_copy = True
    _may_keep_open = True

    def __init__(self, folder: Location, layout: Mapping[str, Any]) -> None:
        self.file = folder / layout.get("file", TABLES)
        self._folder = folder
        self._layout = layout
        self._size = layout["size"]
        self._replacement: Tables | None = None
        with documents.parsing(self.file):
            self._checksums = np.frombuffer(self._read_checksums(), "<u4")
        self._marks = bytearray(len(self._checksums))  # One for each block that has been checked.
        self._ready = np.frombuffer(self._marks, bool)
        self._mirror = Mirror(documents.digest([self.file.path, layout]), self._size) if folder.remote else None
        # Cutting a mapped file during a read kills the process, so only one that is too large to copy is mapped.
        self._is_copy = self._may_copy and not self._mirror and self._size <= _MOST_COPIED_BYTES
        if self._mirror:
            self._map = self._mirror.map
            self._watched = self._mirror.file
        else:
            self._map, self._watched = self._open_local()

    def _read_checksums(self) -> bytes:
        """One for each block. Raises an OSError or a ValueError."""
        checksums = self.file.bytes_at(self._size, 4 * -(-self._size // BLOCK))
        if google_crc32c.value(checksums) != self._layout["checksums_crc"]:
            raise ValueError("the file is cut short or damaged")
        return checksums

    def _require_unwritten(self) -> None:
        self._watched.require_unwritten(self._size)

    def _open_local(self) -> tuple[mmap.mmap, WatchedFile]:
        with open(self.file.path, "rb", buffering=0) as file:
            descriptor = file.fileno()
            watched = WatchedFile(self.file.path, descriptor, self._may_keep_open and not self._is_copy)
            if self._folder.is_within(Local(str(cache_folder.path_of("index")))):
                cache_folder.mark_in_use(pathlib.Path(self._folder.path), descriptor)
                with contextlib.suppress(OSError):  # Some mounts cannot map files.
                    self._lock_keeper = map_file(descriptor, 1)
            if not self._is_copy:
                return map_file(descriptor, self._size), watched
            copy = mmap.mmap(-1, self._size, mmap.MAP_PRIVATE)
            file.readinto(copy)
            memory.reserve(copy, self._size)
            return copy, watched

    def take(self, offset: int, dtype: np.dtype, shape: tuple[int, ...], rows: np.ndarray) -> np.ndarray:
        """Rows of the table of this shape that begins at `offset`."""
        return self._from_good_copy(Tables._take, offset, dtype, shape, rows)

    def take_at(self, starts: np.ndarray, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        """The values of this type and shape that begin at these offsets."""
        return self._from_good_copy(Tables._take_at, starts, dtype, shape)

    def slices(self, starts: np.ndarray, stops: np.ndarray) -> list[bytes]:
        return self._from_good_copy(Tables._slices, starts, stops)

    def _from_good_copy(self, read: Callable[..., T], *given: Any) -> T:
        """Calls `read`. If the open file is damaged or was written to, it tries the file now at the same path."""
        try:
            return (self._replacement or self)._while_unchanged(read, *given)
        except BlockError:
            with contextlib.suppress(DatasetError, OSError, ValueError):
                if not self._mirror:
                    tables = type(self)(self._folder, self._layout)
                    result = tables._while_unchanged(read, *given)
                    self._replacement = tables
                    return result
            raise

    def _while_unchanged(self, read: Callable[..., T], *given: Any) -> T:
        """Calls `read`, and fails if the mapped file has been written to, as its checked blocks may have changed."""
        if self._is_copy:
            return read(self, *given)
        try:
            if self._mirror:  # It is written all the time, but only by us.
                self._mirror.require_size(self._size)
                return read(self, *given)
            self._require_unwritten()
            result = read(self, *given)
            self._require_unwritten()
            return result
        except OSError as error:
            raise BlockError(error, 0) from error

    def _take(self, offset: int, dtype: np.dtype, shape: tuple[int, ...], rows: np.ndarray) -> np.ndarray:
        table = np.ndarray(shape, dtype, self._map, offset)
        if self._is_ready(offset, offset + table.nbytes):  # In a shuffled run, this is soon the usual case.
            return table.take(rows, axis=0)
        return self._take_at(offset + rows * table[:1].nbytes, dtype, shape[1:])

    def _take_at(self, starts: np.ndarray, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        size = dtype.itemsize * math.prod(shape)
        if not size:
            return np.empty((len(starts), *shape), dtype)
        loose = {} if self._is_ready(0, self._size) else self._require(starts, starts + size)
        if loose:
            data = bytearray().join(self._patched(start, start + size, loose) for start in starts.tolist())
            return np.frombuffer(data, dtype).reshape(len(starts), *shape)
        from_each_byte = np.ndarray((self._size - size + 1,), f"V{size}", self._map, strides=(1,))
        return from_each_byte[starts].view(dtype).reshape(len(starts), *shape)

    def _is_ready(self, start: int, stop: int) -> bool:
        """Whether every block of a byte range has been checked. The search stops at the first that has not."""
        return self._marks.find(0, start // BLOCK, -(-stop // BLOCK)) < 0

    def _slices(self, starts: np.ndarray, stops: np.ndarray) -> list[bytes]:
        loose = self._require(starts, stops)
        spans = zip(starts.tolist(), stops.tolist(), strict=True)
        return [self._patched(start, stop, loose) if loose else self._map[start:stop] for start, stop in spans]

    def _patched(self, start: int, stop: int, loose: dict[int, bytes]) -> bytes:
        edges = [start, *range((start // BLOCK + 1) * BLOCK, stop, BLOCK), stop]
        return b"".join(
            loose[a // BLOCK][a % BLOCK : a % BLOCK + b - a] if a // BLOCK in loose else self._map[a:b]
            for a, b in itertools.pairwise(edges)
        )

    def _require(self, starts: np.ndarray, stops: np.ndarray) -> dict[int, bytes]:
        """Checks or fetches the blocks of these ranges. Returns those that are not in the map, for lack of room."""
        first = starts // BLOCK
        last = np.maximum(stops - 1, starts) // BLOCK
        if not len(first) or ((last - first).max() <= 1 and self._ready[first].all() and self._ready[last].all()):
            return {}
        blocks = expand(first, last - first + 1)
        self._check(blocks[~self._ready[blocks]])
        missing = np.unique(blocks[~self._ready[blocks]]).tolist()
        loose = {}
        fetched = self._fetch(missing) if self._mirror else dict.fromkeys(missing, b"")
        for block, data in fetched.items():
            if self._mirror and not isinstance(data, OSError) and not self._is_intact(block, data):
                data = self._fetch([block])[block]  # The bytes may have been changed on their way here.
            if isinstance(data, OSError) or not self._is_intact(block, data):
                cause = data if isinstance(data, OSError) else self._mismatch(block)
                raise BlockError(cause, int(np.argmax((first <= block) & (block <= last))))
            if self._mirror and self._mirror.keep(block * BLOCK, data):
                self._ready[block] = True
            else:
                loose[block] = data
        return loose

    def _mismatch(self, block: int) -> Exception:
        reason = f"checksum mismatch near byte {block * BLOCK}"
        is_same = False
        with contextlib.suppress(OSError, ValueError):
            if self._mirror:
                is_same = self._read_checksums() == self._checksums.tobytes()
            else:
                self._require_unwritten()
                is_same = True
        return ValueError(reason) if is_same else FileChangedError(f"{reason}, and ")

    def _check(self, blocks: np.ndarray) -> None:
        """Marks the blocks that match their checksums. That is also how a mirror knows which ones it holds."""
        if self._mirror:
            for block in np.unique(blocks).tolist():
                if self._is_intact(block, self._mirror.read(block * BLOCK, BLOCK)):
                    self._ready[block] = True
            return
        # The kernel reads and maps the blocks around one anyway, so they are checked now, at little cost.
        groups = np.unique(blocks // _GROUP)
        for group in groups.tolist():  # A cold disk then gets all its requests at once.
            self._map.madvise(mmap.MADV_WILLNEED, group * _GROUP * BLOCK, _GROUP * BLOCK)
        blocks = (groups[:, None] * _GROUP + np.arange(_GROUP)).clip(max=len(self._ready) - 1)
        blocks = np.unique(blocks)
        content = np.frombuffer(self._map, np.uint8)
        crc = google_crc32c.value
        found = np.array([crc(content[start : start + BLOCK]) for start in (blocks * BLOCK).tolist()], np.uint32)
        self._ready[blocks[found == self._checksums[blocks]]] = True

    def _block_size(self, block: int) -> int:
        return min(BLOCK, self._size - block * BLOCK)

    def _is_intact(self, block: int, data: bytes) -> bool:
        return len(data) == self._block_size(block) and google_crc32c.value(data) == self._checksums[block]

    def _fetch(self, blocks: list[int]) -> dict[int, bytes | OSError]:
        runs: list[list[int]] = []
        for block in blocks:
            if runs and runs[-1][-1] == block - 1 and len(runs[-1]) < _BLOCKS_A_REQUEST:
                runs[-1].append(block)
            else:
                runs.append([block])
        ranges = [(self.file.name, run[0] * BLOCK, sum(map(self._block_size, run))) for run in runs]
        results = self._folder.read_ranges(ranges) if runs else []
        fetched: dict[int, bytes | OSError] = {}
        for run, data in zip(runs, results, strict=True):
            for place, block in enumerate(run):
                fetched[block] = data if isinstance(data, OSError) else data[place * BLOCK : (place + 1) * BLOCK]
        return fetched
