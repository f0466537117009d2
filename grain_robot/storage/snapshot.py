"""The files of a local dataset as they were when it was opened. A read gives their bytes, or says that they changed.

A file counts as unchanged while its size and modification time are. The smallest files are also checksummed at opening,
so for those the content alone decides: one that is written again with the same bytes is still the same file.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import google_crc32c

from grain_robot.errors import DatasetError, describe

_MOST_CHECKSUMMED_FILES = 1024
_MOST_CHECKSUMMED_BYTES = 32 << 20
CHANGED = "has changed since the dataset was opened; put it back, or open the dataset again"


class FileChangedError(OSError):
    def __init__(self, how: str = "") -> None:
        super().__init__(f"{how}the file {CHANGED}")

    def __reduce__(self) -> tuple[object, ...]:
        return OSError, self.args


class Stamp(NamedTuple):
    """Changes whenever a file is written, replaced or renamed."""

    size: int
    modified: int
    changed: int
    inode: int


def stamp_of(file: int | str) -> Stamp:
    stat = os.stat(file)
    return Stamp(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)


def path_of(descriptor: int) -> str:
    """A path to the very file that a descriptor holds, for a library that takes only paths."""
    return f"/dev/fd/{descriptor}"


class Snapshot:
    """Any thread may read through it. It keeps no file open."""

    def __init__(self) -> None:
        self._stamps: dict[str, Stamp] = {}
        self._checksums: dict[str, int] = {}
        self._bytes_left = _MOST_CHECKSUMMED_BYTES

    def add(self, paths: Iterable[str]) -> None:
        """Records those of these files that exist. Add a file before reading anything from it."""
        added = []
        for path in set(paths) - self._stamps.keys():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                self._stamps[path] = stamp = stamp_of(path)
                added.append((stamp.size, path))
        for size, path in sorted(added)[: _MOST_CHECKSUMMED_FILES - len(self._checksums)]:
            if size > self._bytes_left:
                break
            self._bytes_left -= size
            try:
                with self.opened(path) as descriptor:
                    self._checksums[path] = google_crc32c.value(os.pread(descriptor, size, 0))
            except (PermissionError, IsADirectoryError):
                pass  # These last, so every process skips the same files, and their readers report them.
            except OSError as error:
                raise DatasetError(f"Cannot read {path}: {describe(error)}.") from error

    def size(self, path: str) -> int | None:
        """None for a file that was not there."""
        return self._stamps[path].size if path in self._stamps else None

    def digest(self, prefix: str = "") -> str:
        """Identifies the files whose paths start like this."""
        return self.digest_of(path for path in self._stamps if path.startswith(prefix))

    def digest_of(self, paths: Iterable[str]) -> str:
        digest = hashlib.sha256()
        for path in sorted(self._stamps.keys() & paths):
            stamp = self._stamps[path]
            digest.update(repr((path, stamp.size, self._checksums.get(path, stamp.modified))).encode())
        return digest.hexdigest()[:16]

    def check(self, path: str, descriptor: int) -> Stamp:
        """Raises FileChangedError unless the open file is the one that was recorded. Returns its stamp now."""
        then, now = self._stamps[path], stamp_of(descriptor)
        if now == then:
            return now
        if now.size != then.size:
            raise FileChangedError(f"it had {then.size} bytes and has {now.size}, so ")
        if path not in self._checksums:
            if now.modified != then.modified:
                raise FileChangedError
        elif google_crc32c.value(os.pread(descriptor, now.size, 0)) != self._checksums[path]:
            raise FileChangedError
        self._stamps[path] = now
        return now

    def open(self, path: str) -> int:
        """A descriptor for the caller to close. Read from it only inside `unchanged`."""
        if path not in self._stamps:
            raise FileNotFoundError(path)
        try:
            return os.open(path, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise FileChangedError("it is missing now, so ") from error

    @contextlib.contextmanager
    def unchanged(self, path: str, descriptor: int) -> Iterator[None]:
        """Raises FileChangedError if the file has changed, or changes during the block, even one that fails."""
        before = self.check(path, descriptor)
        try:
            yield
        finally:
            if stamp_of(descriptor) != before:
                raise FileChangedError

    @contextlib.contextmanager
    def opened(self, path: str) -> Iterator[int]:
        descriptor = self.open(path)
        try:
            with self.unchanged(path, descriptor):
                yield descriptor
        finally:
            os.close(descriptor)

    def check_all(self) -> None:
        """For files that were read by their paths: raises an OSError that names the first one that has changed."""
        for path, then in list(self._stamps.items()):
            try:
                if stamp_of(path) != then:
                    raise FileChangedError
            except OSError as error:
                raise OSError(None, f"it {CHANGED}", path) from error
