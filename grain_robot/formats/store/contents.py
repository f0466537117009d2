"""Reads what a store holds: cells and strings from its tables, and checked records from its shards."""

import abc
import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import google_crc32c
import numpy as np

from grain_robot.core.field import objects
from grain_robot.core.rows import block_of, starts_of
from grain_robot.errors import DatasetError, describe
from grain_robot.formats.store import records
from grain_robot.formats.store.manifest import NO_STRING, STRING_ID, StoredField, content_of, read_manifest
from grain_robot.formats.store.tables import BlockError, Tables
from grain_robot.formats.store.values import decode_values
from grain_robot.sources.column import RowFault
from grain_robot.storage import documents
from grain_robot.storage.location import Entry, Location, Range
from grain_robot.storage.snapshot import Snapshot
from grain_robot.storage.stamps import FileChangedError

_INT64 = np.dtype("<i8")


class Readable(abc.ABC):
    """What the columns of a store read from. The methods that take rows raise RowFault."""

    root: Location
    manifest: dict[str, Any]
    listing: Mapping[str, Entry]  # The files of records as they were at opening.
    stored_fields: Mapping[str, StoredField]
    rlds_sizes: Mapping[str, Sequence[int]]
    tables: Tables
    identity: str
    episode_starts: np.ndarray
    length: int
    _has_block_headers: bool
    _files: np.ndarray  # The names of the files of records, and the first row of each.
    _first_rows: np.ndarray

    @property
    @abc.abstractmethod
    def stamp(self) -> str: ...

    @abc.abstractmethod
    def cells(self, name: str, rows: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def strings(self, ids: np.ndarray) -> list[str]:
        """Raises BlockError."""

    def file_of(self, row: int) -> Location:
        return self.root / self._files[block_of(self._first_rows, np.array(row))]

    def records(self, name: str, rows: np.ndarray) -> list[bytes]:
        """Each row's record, which matches its checksum."""
        cells = self.cells(name, rows)
        offsets = cells["offset"].astype(np.int64)
        sizes = cells["size"].astype(np.int64)
        if self._has_block_headers:
            offsets, sizes = records.file_ranges(offsets, sizes)
        files = self._files[block_of(self._first_rows, rows)]
        ranges = list(zip(files.tolist(), offsets.tolist(), sizes.tolist(), strict=True))
        checksums = cells["crc"].tolist()
        found = []
        for place, data in enumerate(self._fetch(ranges, rows)):
            record = self._checked(data, ranges[place], checksums[place])
            if isinstance(record, ValueError):  # The bytes may have been changed on their way here.
                self._forget(rows[place])
                (data,) = self._fetch(ranges[place : place + 1], rows[place : place + 1])
                record = self._checked(data, ranges[place], checksums[place])
            if isinstance(record, Exception):
                self._forget(rows[place])
                raise RowFault(place, self.root / files[place], self._cause(files[place], record))
            found.append(record)
        return found

    def _checked(self, data: bytes | Exception, where: Range, checksum: int) -> bytes | Exception:
        if isinstance(data, Exception):
            return data
        _, offset, size = where
        record = records.without_headers(data, offset) if self._has_block_headers else data
        if google_crc32c.value(record) != checksum:
            return ValueError("the file is cut short" if len(data) < size else "checksum mismatch")
        return record

    def _cause(self, file: str, error: Exception) -> Exception:
        """Returns the error, or a FileChangedError if the shard is no longer the one that was opened."""
        if not isinstance(error, FileNotFoundError | ValueError):
            return error
        try:
            is_same = self._is_as_opened(file, self.root.entries([file]).get(file))
        except OSError as failure:
            return failure
        return error if is_same else FileChangedError(f"{describe(error)}, and ")

    def _is_as_opened(self, file: str, now: Entry | None) -> bool:
        return now == self.listing.get(file)

    def _fetch(self, ranges: list[Range], rows: np.ndarray) -> Sequence[bytes | Exception]:
        return self.root.read_ranges(ranges)

    def _forget(self, row: int) -> None:
        """Drops whatever `_fetch` has cached for a row."""
        return


class Contents(Readable):
    """The episodes in a manifest's shards and tables."""

    def __init__(self, root: Location, tables: Location, manifest: dict[str, Any] | None = None) -> None:
        """`root` holds the shards, and `tables` the manifest and tables."""
        manifest = manifest or read_manifest(tables)
        self._has_block_headers = manifest["container"] == "array_record"
        if root is tables and not self._has_block_headers:
            raise DatasetError(f"{root} is the index of an RLDS dataset. Open the dataset itself.")
        self.root = root
        self.manifest = manifest
        self.identity = documents.digest(content_of(manifest))
        self.listing = {}
        self.shards = manifest["shards"]
        self.stored_fields = {name: StoredField.from_json(entry) for name, entry in manifest["fields"].items()}
        self.rlds_sizes = manifest.get("rlds_sizes", {})
        self._layout = manifest["tables"]
        self.metadata_keys = list(self._layout["metadata"])
        self.tables = Tables(tables, self._layout)
        count = self._layout["episodes"]
        with documents.parsing(self.tables.file):
            self.episode_lengths = self.tables.take(self._layout["lengths"], _INT64, (count,), np.arange(count))
        self.episode_starts = starts_of(self.episode_lengths)
        self.length = int(self.episode_starts[-1])
        self.first_episodes = starts_of([shard["episodes"] for shard in self.shards])  # of the shards
        self._first_rows = self.episode_starts[self.first_episodes]
        self._files = objects([shard["file"] for shard in self.shards])

    @functools.cached_property
    def stamp(self) -> str:
        """The identity says what the records should be. This also tells a damaged copy from an intact one."""
        shards = self._files.tolist()
        if self.root.remote:
            return documents.digest([self.identity, self.root.path, [self.listing.get(shard) for shard in shards]])
        paths = [f"{self.root.path}/{shard}" for shard in shards]
        snapshot = Snapshot(share=0)
        with contextlib.suppress(OSError):  # Reading a record reports it.
            snapshot.add(paths)
        return documents.digest([self.identity, snapshot.stamp()])

    def cells(self, name: str, rows: np.ndarray) -> np.ndarray:
        dtype, shape = self.stored_fields[name].cell
        try:
            return self.tables.take(self._layout["columns"][name], dtype, (self.length, *shape), rows)
        except BlockError as error:
            raise RowFault(error.index, self.tables.file, error.cause) from error

    def strings(self, ids: np.ndarray) -> list[str]:
        # A string ends where the next one starts, so one read of each pair of neighbours gives both.
        pairs = (ids.astype(np.int64)[:, None] + (0, 1)).ravel()
        try:
            edges = self.tables.take(self._layout["string_starts"], _INT64, (self._layout["strings"] + 1,), pairs)
        except BlockError as error:
            raise BlockError(error.cause, error.index // 2) from error
        return [data.decode(errors="surrogatepass") for data in self.tables.slices(edges[::2], edges[1::2])]

    def metadata(self, key: str, episodes: np.ndarray) -> dict[int, Any]:
        """The value of each of these episodes that has the key."""
        try:
            ids = self.tables.take(self._layout["metadata"][key], STRING_ID, self.episode_lengths.shape, episodes)
            is_there = ids != NO_STRING
            return dict(zip(episodes[is_there].tolist(), decode_values(self.strings(ids[is_there])), strict=True))
        except BlockError as error:
            raise DatasetError(f"Cannot read the metadata {key!r} in {self.tables.file}: {describe(error)}.") from error
