"""The local copy of the blocks read so far from a bucket's tables, under a cap shared by all such copies."""

import contextlib
import fcntl
import os
import pathlib
import threading

from grain_robot import arguments
from grain_robot.errors import DatasetError, describe
from grain_robot.storage.paths import cache_folder

_DEFAULT_MEGABYTES = 16 << 10
_GRANT = 16 << 20  # Bytes written between two looks at the folder.


class Mirror:
    """A sparse file of the tables' size. Processes share it: any two that write one block write the same bytes."""

    def __init__(self, key: str, size: int) -> None:
        self._folder = pathlib.Path(cache_folder() / "tables")
        self._cap = arguments.megabytes("GRAIN_ROBOT_DISK_CACHE_MB", _DEFAULT_MEGABYTES)
        self._lock = threading.Lock()
        self._room = self._refused = 0
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self.descriptor = os.open(self._folder / key, os.O_RDWR | os.O_CREAT, 0o644)
            fcntl.flock(self.descriptor, fcntl.LOCK_SH)  # Marks it as in use, against eviction.
            os.ftruncate(self.descriptor, size)
            os.utime(self.descriptor)
        except OSError as error:
            raise DatasetError(
                f"Cannot use the cache folder {self._folder}: {describe(error)}. Set GRAIN_ROBOT_CACHE to another."
            ) from error

    def keep(self, offset: int, data: bytes) -> bool:
        """Writes a block, if the cap and the disk have room for it."""
        with self._lock:
            if self._room < len(data) and self._refused <= 0:
                self._room = min(self._make_room(), _GRANT)
                self._refused = _GRANT if self._room < len(data) else 0
            if self._room < len(data):
                self._refused -= len(data)
                return False
            self._room -= len(data)
        try:
            return os.pwrite(self.descriptor, data, offset) == len(data)
        except OSError:
            return False

    def _make_room(self) -> int:
        """Evicts the copies opened longest ago that nobody is using. Returns the bytes free under the cap."""
        stats = {}
        for file in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                stats[file] = file.stat()
        free = self._cap - sum(stat.st_blocks * 512 for stat in stats.values())
        for file in sorted(stats, key=lambda file: stats[file].st_mtime):
            if free >= min(_GRANT, self._cap // 2):
                break
            with contextlib.suppress(OSError), file.open("rb") as opened:
                fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
                file.unlink()
                free += stats[file].st_blocks * 512
        return free
