"""Mapping and watching files without a descriptor for each, so that thousands of sources can be open at once."""

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Iterator

import numpy as np

from grain_robot.storage.stamps import FileChangedError, Stamp

_MOST_DESCRIPTORS = 32
_MAP_FIXED = 0x10  # The same on Linux and macOS. Python's mmap module does not name it.
_ARGUMENTS = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc_mmap = ctypes.CFUNCTYPE(ctypes.c_void_p, *_ARGUMENTS, use_errno=True)(("mmap", ctypes.CDLL(None)))
_holders: weakref.WeakSet["WatchedFile"] = weakref.WeakSet()


def map_file(descriptor: int, size: int) -> mmap.mmap:
    """A read-only map that outlives the descriptor. On Linux, it also keeps the descriptor's `flock` in force.

    Python's own map of a file holds a duplicate descriptor. So Python maps blank memory, which it will unmap as usual,
    and the file is mapped over that.
    """
    region = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
    map_at(np.frombuffer(region, np.uint8).ctypes.data, descriptor, size)
    return region


def map_at(address: int, descriptor: int, size: int, path: str | None = None) -> None:
    """Maps the start of a file over memory that the caller has mapped already. `path` is for an error."""
    if _libc_mmap(address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)


class WatchedFile:
    """Reaches the very file that was opened, or raises FileChangedError.

    The first few keep a descriptor, which follows a file that is moved or deleted. The others go by the path.
    """

    def __init__(self, path: str, descriptor: int, may_keep_open: bool = True) -> None:
        self._first = Stamp.of(descriptor)
        self._target: str | int = path
        if may_keep_open and len(_holders) < _MOST_DESCRIPTORS:
            self._target = os.dup(descriptor)
            weakref.finalize(self, os.close, self._target)
            _holders.add(self)

    def stamp(self) -> Stamp | None:
        """None if the file is no longer at its path, and has no descriptor."""
        try:
            now = Stamp.of(self._target)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return now if now.is_of_same_file(self._first) else None

    def require_unwritten(self, size: int) -> None:
        now = self.stamp()
        if now is None:
            raise FileChangedError("it is missing or replaced now, so ")
        if now.size < size:  # Touching mapped pages past its end would kill the process.
            raise FileChangedError("it was cut short, so ")
        if now.is_written_since(self._first):
            raise FileChangedError

    @contextlib.contextmanager
    def opened(self, flags: int) -> Iterator[int]:
        descriptor = os.dup(self._target) if isinstance(self._target, int) else os.open(self._target, flags)
        try:
            if not Stamp.of(descriptor).is_of_same_file(self._first):
                raise FileChangedError
            yield descriptor
        finally:
            os.close(descriptor)
