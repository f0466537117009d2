"""The image files inside parquet tables, of which parquet gives no less than a row group.

A row group is kept in the memory cache. One that the cache has lost, or has no room for, would have to be read again
for nearly every image. So at its second reading it is copied to a temporary file, which can give a single image.
"""

import contextlib
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable

import numpy as np

from grain_robot.errors import ConfigError
from grain_robot.sources.cache import memory
from grain_robot.sources.lerobot import parquet
from grain_robot.sources.lerobot.tables import Tables
from grain_robot.sources.rows import starts_of
from grain_robot.sources.store import disk_cache
from grain_robot.storage.paths import cache_folder

_lock = threading.Lock()
_copies: "weakref.WeakSet[_Copies]" = weakref.WeakSet()


class _Copies:
    """A file without a name in the cache folder, which therefore goes when its process does. All sources share it."""

    def __init__(self, folder: str) -> None:
        self.process, self.size = os.getpid(), 0
        self.descriptor, path = tempfile.mkstemp(dir=folder)
        weakref.finalize(self, os.close, self.descriptor).atexit = False  # Threads may still be reading at exit.
        os.unlink(path)


class Stills:
    """Its methods raise ValueError or OSError."""

    def __init__(self, tables: Tables) -> None:
        self._tables, self._token = tables, object()
        self._read_before: set[tuple[str, int, int]] = set()
        self._copied: dict[tuple[str, int, int], Callable[[int], bytes | None]] = {}
        self._copies: _Copies | None = None

    def group_starts(self, file: int) -> np.ndarray:
        def load() -> np.ndarray:
            with self._tables.opened(file) as table:
                return starts_of([table.metadata.row_group(i).num_rows for i in range(table.num_row_groups)])

        return memory.get((self._token, file), load)

    def group(self, name: str, file: int, group: int) -> Callable[[int], bytes | None]:
        """A function from a row of the group to its image file, or to None if the row holds none."""
        key = name, file, group

        def load() -> list[bytes | None]:
            with self._tables.opened(file) as table:
                cells = parquet.image_files(table, name, group)
            if key in self._read_before:
                with contextlib.suppress(OSError, ConfigError):  # Without a copy, reading is only slower.
                    self._copy(key, cells)
            self._read_before.add(key)
            return cells

        if key not in self._copied:
            with memory.loading((self._token, key)):
                if key not in self._copied:
                    cells = memory.get((self._token, key), load)
                    if key not in self._copied:
                        return cells.__getitem__
                    memory.forget((self._token, key))
        return self._copied[key]

    def _copy(self, key: tuple[str, int, int], cells: list[bytes | None]) -> None:
        starts, folder = starts_of([len(cell or b"") for cell in cells]), cache_folder().path
        missing, size = {row for row, cell in enumerate(cells) if cell is None}, int(starts[-1])
        os.makedirs(folder, exist_ok=True)
        with _lock:
            # As the free space shrinks while the copies grow, they take at most half of it.
            if sum(each.size for each in _copies) + size > min(disk_cache.cap(), shutil.disk_usage(folder).free):
                return
            if self._copies is None or self._copies.process != os.getpid():  # A fork must not write into its parent's.
                self._copies = next((each for each in _copies if each.process == os.getpid()), None) or _Copies(folder)
                _copies.add(self._copies)
            copies = self._copies
            starts += copies.size
            copies.size += size
        for cell, start in zip(cells, starts.tolist(), strict=False):
            if cell and os.pwrite(copies.descriptor, cell, start) < len(cell):
                return

        def cell_at(row: int) -> bytes | None:
            start, stop = starts[row : row + 2].tolist()
            return None if row in missing else os.pread(copies.descriptor, stop - start, start)

        self._copied[key] = cell_at
