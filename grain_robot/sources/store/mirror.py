"""The local copy of the blocks read so far from a bucket's tables, under the cache folder's cap."""

import os
import pathlib
import threading

from grain_robot.errors import DatasetError, describe
from grain_robot.sources.store import disk_cache
from grain_robot.storage.paths import cache_folder

_GRANT = 16 << 20  # Bytes written between two looks at the folder.


class Mirror:
    """A sparse file of the tables' size. Processes share it: any two that write one block write the same bytes."""

    def __init__(self, key: str, size: int) -> None:
        self._folder = pathlib.Path(cache_folder() / "tables")
        self._cap = disk_cache.cap()
        self._lock = threading.Lock()
        self._room = self._refused = 0
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self.descriptor = os.open(self._folder / key, os.O_RDWR | os.O_CREAT, 0o644)
            disk_cache.mark_in_use(self.descriptor, str(self._folder / key))
            os.ftruncate(self.descriptor, size)
        except OSError as error:
            raise DatasetError(
                f"Cannot use the cache folder {self._folder}: {describe(error)}. Set GRAIN_ROBOT_CACHE to another."
            ) from error

    def keep(self, offset: int, data: bytes) -> bool:
        """Writes a block, if the cap and the disk have room for it."""
        with self._lock:
            if self._room < len(data) and self._refused <= 0:
                self._room = min(disk_cache.make_room(min(_GRANT, self._cap // 2)), _GRANT)
                self._refused = _GRANT if self._room < len(data) else 0
            if self._room < len(data):
                self._refused -= len(data)
                return False
            self._room -= len(data)
        try:
            return os.pwrite(self.descriptor, data, offset) == len(data)
        except OSError:
            return False
