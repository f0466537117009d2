"""Maps several files into one array, so that one gather reads from all of them."""

import mmap
from collections.abc import Sequence

import numpy as np

from grain_robot.storage.mapping import WatchedFile, map_at

_HUGE_PAGE = 2 << 20  # Linux maps a file in pages of this size only at addresses that are multiples of it.


class SideBySide:
    """The first `sizes` bytes of each file, from `starts` on in `bytes`. What lies between them is zeros."""

    def __init__(self, paths: Sequence[str], starts: Sequence[int], sizes: Sequence[int]) -> None:
        """The starts ascend, and are multiples of the page size. Raises an OSError."""
        end = starts[-1] + sizes[-1]
        room = np.frombuffer(mmap.mmap(-1, end + _HUGE_PAGE, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)
        self.bytes = room[-room.ctypes.data % _HUGE_PAGE :][:end]
        self._sizes = sizes
        self._files = []
        for path, start, size in zip(paths, starts, sizes, strict=True):
            with open(path, "rb") as file:
                self._files.append(WatchedFile(path, file.fileno()))
                if size:
                    map_at(self.bytes.ctypes.data + start, file.fileno(), size, path)

    def require_unchanged(self, number: int) -> None:
        """Checks one file. Reading one that was cut short would kill the process."""
        self._files[number].require_unwritten(self._sizes[number])
