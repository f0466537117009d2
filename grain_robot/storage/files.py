"""What a format needs of a dataset's files, wherever they are: on a disk, in a bucket or on the Hub."""

import abc
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, TypeAlias

from grain_robot.storage.location import Location, Range

Piece: TypeAlias = tuple[int, bytes]  # An offset in a file, and the bytes from there on.


class OpenFile(abc.ABC):
    """One thread uses it at a time."""

    size: int

    @abc.abstractmethod
    def read(self, offset: int, size: int) -> bytes:
        """Fewer bytes only where the file ends."""

    @abc.abstractmethod
    def for_library(self) -> str | BinaryIO:
        """A path to this very file, or else a stream that can seek."""

    def check(self) -> object:
        """Raises FileChangedError unless this is the file that was recorded. The result changes when the file does."""
        return None

    def unchanged(self) -> contextlib.AbstractContextManager[object]:
        """Raises FileChangedError if the file has changed, or changes during the block."""
        return contextlib.nullcontext()

    def holding(self, pieces: Iterable[Piece]) -> contextlib.AbstractContextManager[object]:
        """During the block, reads take these bytes, which were fetched earlier."""
        return contextlib.nullcontext()

    def close(self) -> None:
        return None


class Files(abc.ABC):
    """A dataset's files as they were when it was opened. A read gives those bytes, or says that the file has changed.

    Any thread may read through it, and it keeps no file open. Paths are whole, as in `Location.path`.
    """

    waits = False  # A read may wait for a network.
    is_ranged = False  # Every read is a request, so it pays to plan them.

    @abc.abstractmethod
    def add(self, paths: Iterable[str]) -> None:
        """Records those of these files that exist. Add a file before reading anything from it."""

    @abc.abstractmethod
    def size(self, path: str) -> int | None:
        """None for a file that was not there."""

    @abc.abstractmethod
    def glob(self, root: Location, pattern: str) -> list[str]:
        """The sorted paths from `root` that fit a pattern."""

    @abc.abstractmethod
    def children(self, folder: str) -> tuple[list[str], list[str]]:
        """The sorted names of the files, and of the folders, that are directly in a folder."""

    @abc.abstractmethod
    def digest(self, prefix: str = "") -> str:
        """Identifies the added files whose paths start like this."""

    @abc.abstractmethod
    def digest_of(self, paths: Iterable[str]) -> str: ...

    @abc.abstractmethod
    def open(self, path: str) -> OpenFile:
        """For the caller to close. Read from it only inside its `unchanged`."""

    @abc.abstractmethod
    def on_disk(self, path: str) -> contextlib.AbstractContextManager[str]:
        """A local path that has the file's bytes during the block."""

    def needs_download(self, path: str) -> bool:
        """Whether reading any of this file would first fetch all of it."""
        return False

    def fetch(self, ranges: Sequence[Range], exactly: bool = False) -> list[bytes | OSError]:
        """Requests all these ranges at once, if `is_ranged`. With `exactly`, no bytes between them are fetched."""
        raise NotImplementedError

    def check_all(self) -> None:
        """For files that were read by their paths: raises an OSError that names the first one that has changed."""
        return

    @contextlib.contextmanager
    def opened(self, path: str) -> Iterator[OpenFile]:
        with contextlib.closing(self.open(path)) as file, file.unchanged():
            yield file
