"""The files of a Zarr store, in a folder or a zip. Any thread may read, and no file stays open."""

import os
import struct
import zipfile
import zlib
from typing import Protocol

import numpy as np

from grain_robot import limits
from grain_robot.errors import DatasetError
from grain_robot.storage import documents
from grain_robot.storage.local import Local
from grain_robot.storage.location import Location

ARRAY_DOCUMENTS = (".zarray", "zarr.json")
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class Files(Protocol):
    def read(self, key: str, offset: int = 0, size: int | None = None) -> bytes | None:
        """None where there is no such file. A negative offset counts from the end."""

    def has(self, key: str) -> bool: ...

    def folders(self, key: str) -> list[str]: ...

    def stamp(self, key: str) -> str:
        """Identifies the files below `key` as they are now."""


def open_files(root: Location) -> Files:
    return _Folder(root) if os.path.isdir(root.path) else _Zip(root)


def _read(path: str, offset: int, size: int) -> bytes:
    if size > limits.RECORD_BYTES:
        raise ValueError(f"it has {size} bytes, over the limit of {limits.RECORD_BYTES}")
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, size, offset)
    finally:
        os.close(descriptor)


def _span(total: int, offset: int, size: int | None) -> tuple[int, int]:
    start = max(total + offset, 0) if offset < 0 else min(offset, total)
    return start, total - start if size is None else min(size, total - start)


class _Folder:
    def __init__(self, root: Location) -> None:
        self._root = root

    def read(self, key: str, offset: int = 0, size: int | None = None) -> bytes | None:
        path = f"{self._root}/{key}"
        try:
            return _read(path, *_span(os.path.getsize(path), offset, size))
        except FileNotFoundError:
            return None

    def has(self, key: str) -> bool:
        return os.path.isfile(f"{self._root}/{key}")

    def folders(self, key: str) -> list[str]:
        return (self._root / key).folders()

    def stamp(self, key: str) -> str:
        return Local(f"{self._root}/{key}").stamp()


class _Zip:
    def __init__(self, root: Location) -> None:
        self._path = root.path
        with documents.parsing(root):
            try:
                with zipfile.ZipFile(root.path) as archive:
                    members = [each for each in archive.infolist() if not each.filename.startswith("__MACOSX/")]
            except (zipfile.BadZipFile, NotImplementedError) as error:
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
        header, stored, total, crc, method = self._members[self._numbers[key]].tolist()
        fields = _read(self._path, header, _LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size)
        magic, name_size, extra_size = _LOCAL_HEADER.unpack(fields)
        if magic != b"PK\x03\x04" or method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("the zip member is damaged, or compressed with something other than deflate")
        base = header + _LOCAL_HEADER.size + name_size + extra_size
        start, count = _span(total, offset, size)
        if method == zipfile.ZIP_STORED and count < total:
            return _read(self._path, base + start, count)
        data = _read(self._path, base, stored)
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
        return sorted({each.partition("/")[0] for each in below})

    def stamp(self, key: str) -> str:
        return f"{Local(self._path).stamp()}/{key}"
