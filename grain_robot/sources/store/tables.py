"""Reads the tables file: memory-mapped, with each block checked, or fetched from a bucket, when first touched."""

import itertools
import mmap
import os
import weakref
from collections.abc import Mapping
from typing import Any

import google_crc32c
import numpy as np

from grain_robot.sources.rows import expand
from grain_robot.sources.store.manifest import TABLES
from grain_robot.sources.store.mirror import Mirror
from grain_robot.storage import documents
from grain_robot.storage.location import Location

BLOCK = 1 << 14
_GROUP = 4
_BLOCKS_A_REQUEST = 256


class BlockError(ValueError):
    """Part of the tables is unreadable. `index` is the first of the things asked for that needs it."""

    def __init__(self, reason: str, index: int) -> None:
        super().__init__(reason)
        self.index = index


class Tables:
    def __init__(self, folder: Location, layout: Mapping[str, Any]) -> None:
        self.file = folder / TABLES
        self._folder, self._size = folder, layout["size"]
        blocks = -(-self._size // BLOCK)
        with documents.parsing(self.file):
            (checksums,) = folder.read_ranges([(TABLES, self._size, 4 * blocks)])
            if isinstance(checksums, OSError):
                raise checksums
            if google_crc32c.value(checksums) != layout["checksums_crc"]:
                raise ValueError("the file is cut short or damaged")
        self._checksums = np.frombuffer(checksums, "<u4")
        self._ready = np.zeros(blocks, bool)
        self._mirror = Mirror(documents.digest([self.file.path, layout]), self._size) if folder.remote else None
        descriptor = self._mirror.descriptor if self._mirror else os.open(self.file.path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        self._map = mmap.mmap(descriptor, self._size, access=mmap.ACCESS_READ)

    def take(self, offset: int, dtype: np.dtype, shape: tuple[int, ...], rows: np.ndarray) -> np.ndarray:
        """Rows of the table of this shape that begins at `offset`."""
        table = np.ndarray(shape, dtype, self._map, offset)
        size = table[:1].nbytes
        starts = offset + rows * size
        loose = self._require(starts, starts + size)
        if not loose:
            return table.take(rows, axis=0)
        data = bytearray().join(self._patched(start, start + size, loose) for start in starts.tolist())
        return np.frombuffer(data, dtype).reshape(len(rows), *shape[1:])

    def slices(self, starts: np.ndarray, stops: np.ndarray) -> list[bytes]:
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
        """Makes these byte ranges safe to read from the map, but for the blocks returned: the cache had no room."""
        if self._map.size() < self._size:  # Touching the lost pages would kill the process.
            raise BlockError("the file was cut short while in use", 0)
        first, last = starts // BLOCK, np.maximum(stops - 1, starts) // BLOCK
        if not len(first) or ((last - first).max() <= 1 and self._ready[first].all() and self._ready[last].all()):
            return {}
        blocks = expand(first, last - first + 1)
        self._check(blocks[~self._ready[blocks]])
        missing = np.unique(blocks[~self._ready[blocks]]).tolist()
        loose = {}
        for block, data in self._fetch(missing).items() if self._mirror else ((block, b"") for block in missing):
            if isinstance(data, OSError) or not self._is_intact(block, data):
                reason = str(data) if isinstance(data, OSError) else f"checksum mismatch near byte {block * BLOCK}"
                raise BlockError(reason, int(np.argmax((first <= block) & (block <= last))))
            if self._mirror and self._mirror.keep(block * BLOCK, data):
                self._ready[block] = True
            else:
                loose[block] = data
        return loose

    def _check(self, blocks: np.ndarray) -> None:
        """Marks the blocks that match their checksums. That is also how a mirror knows which ones it holds."""
        if self._mirror:  # Not through the map: reading a hole there could fill it, and so use up the disk.
            for block in np.unique(blocks).tolist():
                if self._is_intact(block, os.pread(self._mirror.descriptor, BLOCK, block * BLOCK)):
                    self._ready[block] = True
            return
        # The kernel reads and maps the blocks around one anyway, so they are checked now, at little cost.
        groups = np.unique(blocks // _GROUP)
        for group in groups.tolist():  # A cold disk then gets all its requests at once.
            self._map.madvise(mmap.MADV_WILLNEED, group * _GROUP * BLOCK, _GROUP * BLOCK)
        blocks = (groups[:, None] * _GROUP + np.arange(_GROUP)).clip(max=len(self._ready) - 1)
        blocks, content, crc = np.unique(blocks), np.frombuffer(self._map, np.uint8), google_crc32c.value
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
        ranges = [(TABLES, run[0] * BLOCK, sum(map(self._block_size, run))) for run in runs]
        return {
            block: data if isinstance(data, OSError) else data[i * BLOCK : (i + 1) * BLOCK]
            for run, data in zip(runs, self._folder.read_ranges(ranges) if runs else [], strict=True)
            for i, block in enumerate(run)
        }
