"""A dataset's files in a bucket, read by ranged requests. Each reply is checked against the listing."""

import bisect
import contextlib
import errno
import io
import operator
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, cast

from grain_robot.storage.bucket import Bucket
from grain_robot.storage.files import OpenFile, Piece
from grain_robot.storage.listed import ListedFiles
from grain_robot.storage.location import Entry, Range
from grain_robot.storage.ranges import coalesced, touching
from grain_robot.storage.stamps import FileChangedError

_offset_of = operator.itemgetter(0)


class BucketFiles(ListedFiles):
    is_ranged = True

    def __init__(self, root: Bucket) -> None:
        """`root` is a folder, or one file."""
        self._folder = root
        listing = root.tree()
        if not listing:
            self._folder = root.parent
            listing = root.parent.entries([root.name])
        super().__init__({f"{self._folder.path}/{name}": entry for name, entry in listing.items()})
        self._also_listed: set[tuple[str, Entry]] = set()

    def open(self, path: str) -> OpenFile:
        if path not in self._listing:
            raise FileNotFoundError(path)
        return _RemoteFile(self, path, self._listing[path].size)

    @contextlib.contextmanager
    def on_disk(self, path: str) -> Iterator[str]:
        with tempfile.NamedTemporaryFile(suffix=f"-{Bucket(path).name}") as copy:
            shutil.copyfileobj(cast(BinaryIO, self.open(path).for_library()), copy, 16 << 20)
            copy.flush()
            yield copy.name

    def fetch(self, ranges: Sequence[Range], exactly: bool = False) -> list[bytes | OSError]:
        start = len(self._folder.path) + 1
        seen = dict[str, set[Entry]]()
        named = [(path[start:], offset, size) for path, offset, size in ranges]
        results = self._folder.read_ranges(named, touching if exactly else coalesced, seen)
        changed = {name for name, versions in seen.items() if not all(self._is_listed(name, e) for e in versions)}
        for number, ((name, offset, size), data) in enumerate(zip(named, results, strict=True)):
            if isinstance(data, FileNotFoundError):
                results[number] = FileChangedError("it is missing now, so ")
            elif isinstance(data, bytes):
                expected = min(size, self._listing[ranges[number][0]].size - offset)
                results[number] = FileChangedError() if name in changed or len(data) < expected else data
        # Parsers raise OSErrors without an errno for wrong bytes. A failed read gets one, to be told from those.
        for failure in results:
            if isinstance(failure, OSError):
                failure.errno = failure.errno or errno.EIO
        return results

    def _is_listed(self, name: str, version: Entry) -> bool:
        file = self._folder / name
        if version == self._listing[file.path] or (name, version) in self._also_listed:
            return True
        # Some servers spell an object's tag in one way in a listing, and in another in a reply.
        if file.parent.entries([file.name]).get(file.name) != self._listing[file.path]:
            return False
        self._also_listed.add((name, version))
        return True


class _RemoteFile(OpenFile):
    def __init__(self, files: BucketFiles, path: str, size: int) -> None:
        self._files = files
        self._path = path
        self.size = size
        self._held: list[Piece] = []  # by offset

    def read(self, offset: int, size: int) -> bytes:
        stop = min(offset + size, self.size)
        parts = []
        while offset < stop:
            place = bisect.bisect_right(self._held, offset, key=_offset_of)
            start, held = self._held[place - 1] if place else (offset, b"")
            part = held[offset - start : stop - start]
            if not part:
                end = min(stop, self._held[place][0]) if place < len(self._held) else stop
                (fetched,) = self._files.fetch([(self._path, offset, end - offset)])
                if isinstance(fetched, OSError):
                    raise fetched
                part = fetched
            parts.append(part)
            offset += len(part)
        return b"".join(parts)

    @contextlib.contextmanager
    def holding(self, pieces: Iterable[Piece]) -> Iterator[None]:
        before, self._held, end = self._held, [], 0
        for offset, data in sorted([*before, *pieces], key=_offset_of):
            if offset + len(data) > end:  # A piece inside another is dropped, as it would hide the rest of that one.
                self._held.append((offset, data))
                end = offset + len(data)
        try:
            yield
        finally:
            self._held = before

    def for_library(self) -> BinaryIO:
        return cast(BinaryIO, _Stream(self))


class _Stream(io.RawIOBase):
    def __init__(self, file: OpenFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("cannot seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(self._file.size - self._position, 0))
