"""Reads the tables file. Each block is checked, or fetched from a bucket, when it is first touched."""

import contextlib
import itertools
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import google_crc32c
import numpy as np

from grain_robot.errors import DatasetError, describe
from grain_robot.sources.rows import expand
from grain_robot.sources.store import disk_cache
from grain_robot.sources.store.manifest import TABLES
from grain_robot.sources.store.mirror import Mirror
from grain_robot.storage import documents
from grain_robot.storage.location import Location
from grain_robot.storage.paths import cache_folder
from grain_robot.storage.snapshot import FileChangedError

T = TypeVar("T")
_BLOCK_BITS = 14
BLOCK = 1 << _BLOCK_BITS
_MOST_READINGS = 3
_GROUP = 4
_MOST_COPIED_BYTES = 16 << 20
_BLOCKS_A_REQUEST = 256


class BlockError(ValueError):
    """Part of the tables is unreadable. `index` is the first of the things asked for that needs it."""

    def __init__(self, cause: Exception, index: int) -> None:
        super().__init__(describe(cause))
        self.cause, self.index = cause, index


class Tables:
    def __init__(self, folder: Location, layout: Mapping[str, Any]) -> None:
        self.file = folder / TABLES
        self._folder, self._layout, self._size = folder, layout, layout["size"]
        self._replacement: Tables | None = None
        blocks = -(-self._size // BLOCK)
        with documents.parsing(self.file):
            (checksums,) = folder.read_ranges([(TABLES, self._size, 4 * blocks)])
            if isinstance(checksums, OSError):
                raise checksums
            if google_crc32c.value(checksums) != layout["checksums_crc"]:
                raise ValueError("the file is cut short or damaged")
        self._checksums = np.frombuffer(checksums, "<u4")
        self._forget_checks(blocks)
        self._mirror = Mirror(documents.digest([self.file.path, layout]), self._size) if folder.remote else None
        descriptor = self._mirror.descriptor if self._mirror else os.open(self.file.path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        # Cutting a mapped file during a read kills the process, so only one that is too large to copy is mapped.
        self._is_copy = not self._mirror and self._size <= _MOST_COPIED_BYTES
        if self._is_copy:
            self._map = mmap.mmap(-1, self._size, mmap.MAP_PRIVATE)
            os.readv(descriptor, [self._map])
        else:
            self._map = mmap.mmap(descriptor, self._size, access=mmap.ACCESS_READ)
        self._descriptor, self._lock = descriptor, threading.Lock()
        if not folder.remote and folder.is_within(cache_folder() / "index"):
            disk_cache.mark_in_use(descriptor, self.file.path)
        self._opened = self._checked_at = self._stamp()

    def _stamp(self) -> tuple[int, int]:
        """Changes when the file is written. A copy of a bucket's tables is written all the time, but only by us."""
        stat = os.fstat(self._descriptor)
        return stat.st_size, 0 if self._mirror else stat.st_ctime_ns

    def _unchanged(self, read: Callable[[], T]) -> T:
        """`read()`, from blocks that were checked since the file was last written."""
        if self._is_copy:
            return read()
        for _ in range(_MOST_READINGS):
            before = self._stamp()
            if before[0] < self._size:  # Touching the lost pages would kill the process.
                raise BlockError(FileChangedError("it was cut short, so "), 0)
            if before != self._checked_at:
                with self._lock:
                    self._forget_checks(len(self._marks))
                    self._checked_at = before
            result = read()
            if self._mirror or self._stamp() == before:
                return result
        raise BlockError(FileChangedError(), 0)

    def take(self, offset: int, dtype: np.dtype, shape: tuple[int, ...], rows: np.ndarray) -> np.ndarray:
        """Rows of the table of this shape that begins at `offset`."""
        return self._from_good_copy(Tables._take, offset, dtype, shape, rows)

    def slices(self, starts: np.ndarray, stops: np.ndarray) -> list[bytes]:
        return self._from_good_copy(Tables._slices, starts, stops)

    def _from_good_copy(self, read: Callable[..., T], *given: Any) -> T:
        """If what was opened is spoilt, the file at its path may be good again, and reads go on from that."""
        try:
            return read(self._replacement or self, *given)
        except BlockError:
            with contextlib.suppress(DatasetError, OSError, ValueError):
                if not self._mirror:
                    tables = Tables(self._folder, self._layout)
                    result, self._replacement = read(tables, *given), tables
                    return result
            raise

    def _take(self, offset: int, dtype: np.dtype, shape: tuple[int, ...], rows: np.ndarray) -> np.ndarray:
        table = np.ndarray(shape, dtype, self._map, offset)
        size = table[:1].nbytes

        def read() -> np.ndarray:
            if self._is_ready(offset, offset + table.nbytes):  # As it soon is, in a run that shuffles.
                return table.take(rows, axis=0)
            starts = offset + rows * size
            loose = self._require(starts, starts + size)
            if not loose:
                return table.take(rows, axis=0)
            data = bytearray().join(self._patched(start, start + size, loose) for start in starts.tolist())
            return np.frombuffer(data, dtype).reshape(len(rows), *shape[1:])

        return self._unchanged(read)

    def _is_ready(self, start: int, stop: int) -> bool:
        """Whether every block of a byte range has been checked. The search stops at the first that has not."""
        return self._marks.find(0, start // BLOCK, -(-stop // BLOCK)) < 0

    def _forget_checks(self, blocks: int) -> None:
        """Makes new marks, so that a check that began before a change of the file marks nothing in them."""
        self._marks = bytearray(blocks)
        self._ready = np.frombuffer(self._marks, bool)

    def _slices(self, starts: np.ndarray, stops: np.ndarray) -> list[bytes]:
        def read() -> list[bytes]:
            loose = self._require(starts, stops)
            spans = zip(starts.tolist(), stops.tolist(), strict=True)
            return [self._patched(start, stop, loose) if loose else self._map[start:stop] for start, stop in spans]

        return self._unchanged(read)

    def _patched(self, start: int, stop: int, loose: dict[int, bytes]) -> bytes:
        edges = [start, *range((start // BLOCK + 1) * BLOCK, stop, BLOCK), stop]
        return b"".join(
            loose[a // BLOCK][a % BLOCK : a % BLOCK + b - a] if a // BLOCK in loose else self._map[a:b]
            for a, b in itertools.pairwise(edges)
        )

    def _require(self, starts: np.ndarray, stops: np.ndarray) -> dict[int, bytes]:
        """Makes these byte ranges safe to read from the map, but for the blocks returned: the cache had no room."""
        first, last = starts >> _BLOCK_BITS, np.maximum(stops - 1, starts) >> _BLOCK_BITS
        if not len(first) or ((last - first).max() <= 1 and self._ready[first].all() and self._ready[last].all()):
            return {}
        blocks = expand(first, last - first + 1)
        self._check(blocks[~self._ready[blocks]])
        missing = np.unique(blocks[~self._ready[blocks]]).tolist()
        loose = {}
        for block, data in self._fetch(missing).items() if self._mirror else ((block, b"") for block in missing):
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
        if self._mirror:
            (checksums,) = self._folder.read_ranges([(TABLES, self._size, self._checksums.nbytes)])
            is_same = checksums == self._checksums.tobytes()
        else:
            is_same = self._stamp() == self._opened
        return ValueError(reason) if is_same else FileChangedError(f"{reason}, and ")

    def _check(self, blocks: np.ndarray) -> None:
        """Marks the blocks that match their checksums. That is also how a mirror knows which ones it holds."""
        if self._mirror:  # Not through the map: reading a hole there could fill it, and so use up the disk.
            for block in np.unique(blocks).tolist():
                if self._is_intact(block, os.pread(self._mirror.descriptor, BLOCK, block * BLOCK)):
                    self._ready[block] = True
            return
        # The kernel reads and maps the blocks around one anyway, so they are checked now, at little cost.
        ready, groups = self._ready, np.unique(blocks // _GROUP)
        for group in groups.tolist():  # A cold disk then gets all its requests at once.
            self._map.madvise(mmap.MADV_WILLNEED, group * _GROUP * BLOCK, _GROUP * BLOCK)
        blocks = (groups[:, None] * _GROUP + np.arange(_GROUP)).clip(max=len(self._ready) - 1)
        blocks, content, crc = np.unique(blocks), np.frombuffer(self._map, np.uint8), google_crc32c.value
        found = np.array([crc(content[start : start + BLOCK]) for start in (blocks * BLOCK).tolist()], np.uint32)
        ready[blocks[found == self._checksums[blocks]]] = True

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
        ranges = [(TABLES, run[0] * BLOCK, sum(map(self._block_size, run))) for run in runs]
        return {
            block: data if isinstance(data, OSError) else data[i * BLOCK : (i + 1) * BLOCK]
            for run, data in zip(runs, self._folder.read_ranges(ranges) if runs else [], strict=True)
            for i, block in enumerate(run)
        }
