"""The frame cache's folder, and the cap on its size.

The folder has a subfolder for each table of frames. A table is cut into segments, which are sparse files that count
against the cap in full from the moment that they are made. The segments that were asked for first get the room and keep
it, so data that outgrows the cap has a fixed part cached. Dropping the frames used least recently would not work: in a
shuffled epoch, those are the ones that come next.
"""

import contextlib
import errno
import fcntl
import logging
import os
import pathlib
import shutil
import time
from collections.abc import Iterator

from grain_robot.errors import ConfigError, describe

_log = logging.getLogger("grain_robot")
# Raise this when the files' layout changes, or when our own code gives other pixels for the same data.
_VERSION = "frames-v1"
_LOCK_SECONDS = 2
_PAUSE_SECONDS = 30
_IDLE_SECONDS = 3600


class Folder:
    """Any number of threads and processes may use one folder. None of them keeps a file of it open."""

    def __init__(self, path: str, cap: int | None) -> None:
        """Without a cap, the cache takes up to half of what the disk would have free without it."""
        self.path, self._given_cap = pathlib.Path(path, _VERSION), cap
        self._cap: int | None = None  # Known once this process has counted the files.
        self._full_until = self._failing_until = 0.0
        self._warned: set[str] = set()

    def make(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise ConfigError(
                    f"frame_cache cannot be {self.path.parent}: {describe(error)}. Name a folder that you may write to."
                ) from error

    @property
    def is_writable(self) -> bool:
        return time.monotonic() >= self._failing_until

    @property
    def may_have_room(self) -> bool:
        return time.monotonic() >= max(self._full_until, self._failing_until)

    def write_failed(self, error: OSError) -> None:
        """Stops all writing for a while. Frames are then decoded, as they are without a cache."""
        self._failing_until = time.monotonic() + _PAUSE_SECONDS
        self.warn_once("Cannot add to the frame cache %s: %s. Loading goes on.", self.path.parent, describe(error))

    def warn_once(self, message: str, *values: object) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning(message, *values)

    def add_segment(self, file: str, size: int, may_evict: bool) -> bool:
        """Makes an empty segment, unless the cap leaves no room for it. Raises an OSError if the disk fails."""
        with self._locked() as counter:
            if os.path.exists(file):
                return True
            if not self.may_have_room:
                return False
            used = _read_count(counter)
            if used is None or self._cap is None or used + size > self._cap:
                used = self._count(size if may_evict else None)
            assert self._cap is not None
            has_room = used + size <= self._cap
            # The count goes first: after a kill it is then too high, which the next count of the files puts right.
            _write_count(counter, used + size if has_room else used)
            if not has_room:
                self._full_until = time.monotonic() + _PAUSE_SECONDS
                message = "The frame cache %s is full: it has %.3g GB of its cap of %.3g GB, and keeps what it has."
                self.warn_once(message, self.path.parent, used / 1e9, self._cap / 1e9)
                return False
            with (unnamed := self.path / "new").open("wb") as segment:
                segment.truncate(size)
            os.makedirs(os.path.dirname(file), exist_ok=True)
            unnamed.replace(file)
            return True

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        """The file that counts the segments' bytes. A process that was stopped with the lock must not hang others."""
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor, deadline = (
            os.open(self.path / "used", os.O_RDWR | os.O_CREAT, 0o666),
            time.monotonic() + _LOCK_SECONDS,
        )
        try:
            while not _try_lock(descriptor):
                if time.monotonic() > deadline:
                    raise TimeoutError("another process is holding its lock")
                time.sleep(0.001)
            yield descriptor
        finally:
            os.close(descriptor)

    def _count(self, wanted: int | None) -> int:
        """The bytes of all segments, and sets the cap. To make `wanted` bytes free, it deletes tables that lie idle."""
        tables, written = [], 0
        for table in self.path.iterdir():
            with contextlib.suppress(OSError):  # It is no table, or has just been deleted.
                stats = [entry.stat() for entry in os.scandir(table)]
                tables.append((table.stat().st_mtime, sum(each.st_size for each in stats), table))
                written += 512 * sum(each.st_blocks for each in stats)
        self._cap = (shutil.disk_usage(self.path).free + written) // 2 if self._given_cap is None else self._given_cap
        used = sum(size for _, size, _ in tables)
        for last_use, size, table in sorted(tables):
            if wanted is None or used + wanted <= self._cap or time.time() - last_use < _IDLE_SECONDS:
                break
            shutil.rmtree(table, ignore_errors=True)
            used -= 0 if table.exists() else size
        return used


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Some mounts have no locks. There the cap is less exact, and the frames are as safe.
    return True


def _write_count(descriptor: int, used: int) -> None:
    os.pwrite(descriptor, b"%020d %020d\n" % (used, used), 0)


def _read_count(descriptor: int) -> int | None:
    """None if the file is new or damaged, which its two copies of the number show."""
    first, _, second = os.pread(descriptor, 41, 0).partition(b" ")
    return int(first) if first == second and first.isdigit() else None
