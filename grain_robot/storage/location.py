"""A file or folder, on a disk or in a bucket. Failures are `OSError`s, which callers word for the user."""

import abc
import os
import pathlib
import tempfile
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple, Self, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]
Range: TypeAlias = tuple[str, int, int]  # file name, offset, size


class Entry(NamedTuple):
    size: int
    tag: str  # Changes when the file is written again: a bucket's ETag, the Hub's hash, or a part of a local `Stamp`.


class Location(abc.ABC):
    remote: bool
    earlier_url: str | None = None  # For a dataset from the Hub: what its URL stood for in states before version 3.

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self.path.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return type(self)(self.path.rpartition("/")[0] or "/")

    def is_within(self, other: "Location") -> bool:
        inner, outer = (each.path if each.remote else os.path.realpath(each.path) for each in (self, other))
        return f"{inner}/".startswith(f"{outer}/")

    @abc.abstractmethod
    def size(self) -> int | None:
        """The size of this file, or None if there is no such file."""

    @abc.abstractmethod
    def files(self) -> dict[str, Entry]:
        """The files directly in this folder; none where there is no such folder."""

    def file_names(self) -> list[str]:
        return list(self.files())

    def entries(self, names: Sequence[str]) -> dict[str, Entry]:
        """Those of these files that are directly in this folder."""
        files = self.files()
        return {name: files[name] for name in names if name in files}

    @abc.abstractmethod
    def folders(self) -> list[str]:
        """The folders directly in this folder."""

    @abc.abstractmethod
    def stream(self) -> BinaryIO:
        """Opens this file to be read from start to end."""

    @abc.abstractmethod
    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes | OSError]:
        """Reads parts of this folder's files. A range that fails gives its error; one past the end is cut short."""

    def bytes_at(self, offset: int, size: int) -> bytes:
        """Reads one part of this file, which is cut short at the file's end."""
        (data,) = self.parent.read_ranges([(self.name, offset, size)])
        if isinstance(data, OSError):
            raise data
        return data

    @abc.abstractmethod
    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        """A local folder in which to write files that `publish` will move into this folder."""

    @abc.abstractmethod
    def publish(self, finished: pathlib.Path) -> None:
        """Moves or uploads a finished local file to this location. Readers see all of it or none."""

    @abc.abstractmethod
    def delete(self) -> None:
        """Removes this file, or this folder with the files in it, if it is there."""

    def write(self, name: str, data: bytes) -> None:
        """Writes a file in this folder, all of it or none."""
        with self.scratch() as scratch:
            file = pathlib.Path(scratch, name)
            file.write_bytes(data)
            (self / name).publish(file)
