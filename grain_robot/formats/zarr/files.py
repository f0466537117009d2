"""The files of a Zarr store, in a folder or a zip, as they were at opening. No file stays open."""

import errno
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from grain_robot import limits
from grain_robot.errors import DatasetError
from grain_robot.storage import documents
from grain_robot.storage.files import Files, OpenFile
from grain_robot.storage.location import Location
from grain_robot.storage.opening import files_at

ARRAY_DOCUMENTS = (".zarray", "zarr.json")
_FOREIGN = (".", "@", "__")  # The folders of other programs start like this.
_ZARR_FILE = re.compile(r"\.zarray|\.zgroup|zarr\.json|c|(c\.)?[\d.]+")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_LIKELY_EXTRA = 128  # The bytes that a member's header likely has for a folder before its name, and for dates.


class ZarrFiles(Protocol):
    """A store's files by their Zarr keys, such as `data/action/0.0`."""

    waits: bool  # A read waits for a network.

    def read(self, key: str, offset: int = 0, size: int | None = None) -> bytes | None:
        """None where there is no such file. A negative offset counts from the end."""

    def has(self, key: str) -> bool: ...

    def folders(self, key: str) -> list[str]: ...

    def stamp(self, key: str) -> str:
        """Identifies the files below `key` as they were at opening."""


def open_files(root: Location) -> ZarrFiles:
    snapshot = files_at(root)
    return (_Folder if any(snapshot.children(root.path)) else _Zip)(root, snapshot)


def _read(file: OpenFile, offset: int, size: int) -> bytes:
    if size > limits.RECORD_BYTES:
        raise ValueError(f"it has {size} bytes, over the limit of {limits.RECORD_BYTES}")
    return file.read(offset, size)


def _span(total: int, offset: int, size: int | None) -> tuple[int, int]:
    start = max(total + offset, 0) if offset < 0 else min(offset, total)
    return start, total - start if size is None else min(size, total - start)


class _Folder:
    def __init__(self, root: Location, snapshot: Files) -> None:
        self._root = root
        self._snapshot = snapshot
        self.waits = snapshot.waits
        self._folders: dict[str, list[str]] = {}
        self._snapshot.add([path for group in ("data", "meta") for path in self._walk(group, 0)])

    def _walk(self, key: str, depth: int) -> Iterator[str]:
        """The files that Zarr reads below a key. What other programs leave there is passed over."""
        if depth > 2 * limits.NESTING:  # A chunk's path may have a folder for each axis.
            raise DatasetError(f"{self._root / key} is nested over the limit of {limits.NESTING} levels.")
        files, folders = self._snapshot.children(f"{self._root}/{key}")
        self._folders[key] = [name for name in folders if not name.startswith(_FOREIGN)]
        yield from (f"{self._root}/{key}/{name}" for name in files if _ZARR_FILE.fullmatch(name))
        for name in self._folders[key]:
            yield from self._walk(f"{key}/{name}", depth + 1)

    def read(self, key: str, offset: int = 0, size: int | None = None) -> bytes | None:
        path = f"{self._root}/{key}"
        total = self._snapshot.size(path)
        if total is None:
            return None
        with self._snapshot.opened(path) as file:
            return _read(file, *_span(total, offset, size))

    def has(self, key: str) -> bool:
        return self._snapshot.size(f"{self._root}/{key}") is not None

    def folders(self, key: str) -> list[str]:
        return self._folders.get(key, [])

    def stamp(self, key: str) -> str:
        return self._snapshot.stamp(f"{self._root}/{key}/" if key else "")


class _Zip:
    def __init__(self, root: Location, snapshot: Files) -> None:
        self._path = root.path
        self._snapshot = snapshot
        self.waits = snapshot.waits
        self._snapshot.add([root.path])
        with documents.parsing(root), self._snapshot.opened(root.path) as file:
            try:
                with zipfile.ZipFile(file.for_library()) as archive:
                    members = [each for each in archive.infolist() if not each.filename.startswith("__MACOSX/")]
            except (zipfile.BadZipFile, NotImplementedError) as error:
                cause = error.__context__  # zipfile calls a file bad even if it only failed to read it.
                if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL):
                    raise cause from None
                raise ValueError(f"the zip is cut short or damaged ({error})") from error
        # Zipping a store's folder, as people do, puts everything one level down.
        marker = "meta/episode_ends/"
        prefixes = {each.filename.partition(marker)[0] for each in members if marker in each.filename}
        if len(prefixes) != 1:
            raise DatasetError(f"{root} must hold one replay buffer with meta/episode_ends; it holds {len(prefixes)}.")
        prefix = prefixes.pop()
        members = [each for each in members if each.filename.startswith(prefix)]
        self._numbers = {each.filename.removeprefix(prefix): number for number, each in enumerate(members)}
        rows = [(e.header_offset, e.compress_size, e.file_size, e.CRC, e.compress_type) for e in members]
        self._members = np.array(rows, np.float64).clip(0, 2**53).astype(np.int64)  # A damaged size may be anything.
        self._folders = {key.rpartition("/")[0] for key in self._numbers}

    def read(self, key: str, offset: int = 0, size: int | None = None) -> bytes | None:
        if key not in self._numbers:
            return None
        with self._snapshot.opened(self._path) as file:
            return self._member(file, key, offset, size)

    def _member(self, file: OpenFile, key: str, offset: int, size: int | None) -> bytes:
        header, stored, total, crc, method = self._members[self._numbers[key]].tolist()
        start, count = _span(total, offset, size)
        is_part = method == zipfile.ZIP_STORED and count < total
        # A member follows a header of unknown length. In a bucket, guessing that length saves a request.
        ahead = len(key) + _LIKELY_EXTRA + stored if self.waits and not is_part else 0
        first = _read(file, header, _LOCAL_HEADER.size + ahead)
        magic, name_size, extra_size = _LOCAL_HEADER.unpack_from(first.ljust(_LOCAL_HEADER.size))
        if magic != b"PK\x03\x04" or method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("the zip member is damaged, or compressed with something other than deflate")
        base = header + _LOCAL_HEADER.size + name_size + extra_size
        if is_part:
            return _read(file, base + start, count)
        with file.holding([(header, first)]):
            data = _read(file, base, stored)
        if method == zipfile.ZIP_DEFLATED:
            try:
                data = zlib.decompressobj(-15).decompress(data, min(total, limits.RECORD_BYTES) + 1)
            except zlib.error as error:
                raise ValueError(f"the zip member is damaged ({error})") from error
        if zlib.crc32(data) != crc:
            raise ValueError("checksum mismatch in the zip member")
        return data[start : start + count]

    def has(self, key: str) -> bool:
        return key in self._numbers

    def folders(self, key: str) -> list[str]:
        below = (each.removeprefix(f"{key}/") for each in self._folders if each.startswith(f"{key}/"))
        return sorted({each.partition("/")[0] for each in below if not each.startswith(_FOREIGN)})

    def stamp(self, key: str) -> str:
        return f"{self._snapshot.stamp()}/{key}"
