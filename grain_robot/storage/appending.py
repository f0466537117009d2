"""Local files that several processes add to, so that neither a kill nor a power cut undoes what was finished."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterable, Iterator

from grain_robot.storage.local import Local

_held: set[int] = set()  # The descriptors of this process that hold a lock, or wait for one.
_changing_held = threading.Lock()
_forking = threading.Lock()


def _let_go_in_child() -> None:
    """A forked child shares its parent's locks, and would keep them in force after the parent was killed."""
    while _held:
        os.close(_held.pop())
    _changing_held.release()


os.register_at_fork(
    before=_changing_held.acquire, after_in_parent=_changing_held.release, after_in_child=_let_go_in_child
)
os.register_at_fork(before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_forking.release)


@contextlib.contextmanager
def holding_folder(folder: Local) -> Iterator[None]:
    """`Local.locked`, during which no other thread forks: its child would keep the lock, and then wait for it."""
    with _forking, folder.locked():
        yield


@contextlib.contextmanager
def holding(path: str, may_create: bool) -> Iterator[int]:
    """Opens a file for reading and writing, and holds it against other threads and processes.

    Unlike `Local.locked` it fails on a mount without locks. The lock ends with the process, however it ends.
    """
    with _changing_held:
        descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if may_create else 0), 0o666)
        _held.add(descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        with _changing_held:
            _held.remove(descriptor)
            os.close(descriptor)


def write_at(descriptor: int, offset: int, pieces: Iterable[bytes]) -> None:
    """Writes the pieces one after another, and returns when they are on the disk."""
    for piece in pieces:
        left = memoryview(piece)
        while left:
            written = os.pwrite(descriptor, left, offset)
            offset += written
            left = left[written:]
    os.fsync(descriptor)


def replace_tail(path: str, offset: int, pieces: Iterable[bytes]) -> None:
    """Puts the pieces in place of all that a file has from `offset` on, and returns when they are on the disk."""
    descriptor = os.open(path, os.O_WRONLY | (0 if offset else os.O_CREAT), 0o666)
    try:
        if os.fstat(descriptor).st_size > offset:
            os.ftruncate(descriptor, offset)
        try:
            write_at(descriptor, offset, pieces)
        except OSError:
            os.ftruncate(descriptor, offset)  # A full disk gets its room back.
            raise
    finally:
        os.close(descriptor)
    if not offset:
        sync_folder(os.path.dirname(path))


def sync_folder(path: str) -> None:
    """Returns when the names in a folder are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
