"""Reads values from an LMDB file."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import lmdb

from grain_robot.storage.location import Location
from grain_robot.storage.snapshot import Snapshot, path_of

# LMDB refuses to open one file twice in a process, so threads share an environment. It is closed when the last one is
# done, which costs a five-hundredth of a video chunk and bounds the open files with any number of parts.
_lock = threading.Lock()
_open: dict[tuple[int, int], tuple[Any, int, int]] = {}  # The environment, its descriptor, and its users.


@contextlib.contextmanager
def reading(file: Location, snapshot: Snapshot) -> Iterator[Callable[[str], bytes]]:
    """Gives a function from a key to a copy of its value. Damage and missing keys raise ValueError."""
    try:
        with snapshot.opened(file.path) as descriptor, _environment(descriptor) as environment:

            def get(key: str) -> bytes:
                # No name holds the transaction: py-lmdb 1.6 crashes if one outlives its environment.
                value = environment.begin().get(key.encode())
                if value is None:
                    raise LookupFailed(f"it has no key {key}")
                return value

            yield get
    except lmdb.Error as error:
        # py-lmdb has a class for each of LMDB's own errors. The system's, which may pass, get one of these.
        if type(error) in (lmdb.Error, lmdb.MemoryError, lmdb.LockError, lmdb.DiskError):
            raise OSError(str(error).rpartition(": ")[2]) from error
        raise ValueError(f"the database is damaged ({error})") from error


class LookupFailed(ValueError):
    pass


@contextlib.contextmanager
def _environment(descriptor: int) -> Iterator[Any]:
    stat = os.fstat(descriptor)
    file = stat.st_dev, stat.st_ino
    with _lock:
        environment, own, users = _open.get(file) or (*_connect(descriptor), 0)
        _open[file] = environment, own, users + 1
    try:
        yield environment
    finally:
        with _lock:
            users = _open.pop(file)[2] - 1
            if users:
                _open[file] = environment, own, users
            else:
                environment.close()
                os.close(own)


def _connect(descriptor: int) -> tuple[Any, int]:
    """The environment keeps a descriptor of its own, so that no other file is opened under the same path meanwhile."""
    own = os.dup(descriptor)
    try:
        return _connect_to(path_of(own)), own
    except BaseException:
        os.close(own)
        raise


def _connect_to(path: str) -> Any:
    size = os.path.getsize(path)
    if size < 8192:
        raise ValueError("the file is cut short")
    environment = lmdb.open(
        path, subdir=False, readonly=True, lock=False, readahead=False, create=False, max_spare_txns=0
    )
    needed = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    if size < needed:  # Touching a page past the end would kill the process.
        environment.close()
        raise ValueError(f"the file is cut short: it has {size} of {needed} bytes")
    return environment
