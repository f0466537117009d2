"""Reads the episodes that were added to a store, as many as there were when it was opened."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from grain_robot.core.field import objects
from grain_robot.core.rows import block_of, starts_of
from grain_robot.errors import DatasetError, describe
from grain_robot.formats.store import log
from grain_robot.formats.store.contents import Readable
from grain_robot.formats.store.manifest import RECORD_ENCODINGS
from grain_robot.formats.store.tables import BLOCK, BlockError, Tables
from grain_robot.formats.store.values import decode_values
from grain_robot.sources.column import RowFault
from grain_robot.storage import documents
from grain_robot.storage.location import Entry, Location
from grain_robot.storage.stamps import FileChangedError, Stamp

_INT64 = np.dtype("<i8")


class _GrowingTables(Tables):
    """The start of a file that others add to. It holds no descriptor, as a run opens the store again and again."""

    _may_copy = False
    _may_keep_open = False
    _seen: Stamp | None = None

    def _read_checksums(self) -> bytes:
        size = 4 * (self._size // BLOCK)
        (checksums,) = self._folder.read_ranges([(log.CHECKSUMS, 0, size)]) if size else [b""]
        if isinstance(checksums, OSError):
            raise OSError(f"{log.CHECKSUMS}: {describe(checksums)}") from checksums
        if len(checksums) < size:
            raise ValueError(f"{log.CHECKSUMS} is cut short")
        if (self.file.size() or 0) < self._size:
            raise ValueError("the file is missing or cut short")
        return checksums + (self._layout["tail_crc"].to_bytes(4, "little") if self._size % BLOCK else b"")

    def _require_unwritten(self) -> None:
        """Every added episode moves the file's times, so the index must tell whether it is still the same store."""
        now = self._watched.stamp()
        if now is None or now.size < self._size:
            raise FileChangedError("it is missing, replaced or cut short now, so ")
        if now != self._seen:
            offset = (self._layout["episodes"] - 1) * log.ENTRY.itemsize
            entry = (self._folder / log.INDEX).bytes_at(offset, log.ENTRY.itemsize)
            if entry.hex() != self._layout["last_entry"]:
                raise FileChangedError
            self._seen = now


class Added:
    """Where each added episode is. Making this reads no episode."""

    def __init__(
        self, root: Location, manifest: dict[str, Any], entries: np.ndarray, listing: Mapping[str, Entry]
    ) -> None:
        self.root = root
        self.manifest = manifest
        self.entries = entries
        self.listing = listing
        self.columns = log.columns_of(manifest)
        self.lengths = entries["length"].astype(np.int64)
        self.table_starts = np.concatenate([[0], entries["tables_end"][:-1]])
        # Of the episodes in each file of records, the first.
        self.first_episodes = starts_of(np.bincount(entries["records_file"]))
        self.record_starts = np.concatenate([[0], entries["records_end"][:-1]])
        self.record_starts[self.first_episodes[:-1]] = 0
        # For each column, and at the end for the strings, what the columns before it take for one step.
        before = starts_of([column.cell_bytes for column in self.columns.values()]).tolist()
        self.bytes_before = dict(zip(self.columns, before, strict=False))
        self.strings_starts = self.table_starts + self.lengths * before[-1]
        last = entries[-1]
        layout = {"file": log.TABLES, "size": int(last["tables_end"]), "tail_crc": int(last["tail_crc"])}
        self.tables = _GrowingTables(root, layout | {"episodes": len(entries), "last_entry": last.tobytes().hex()})

    def digest_of(self, episode: int) -> str:
        """It covers that episode and all before it."""
        return self.entries["digest"][episode].tobytes().hex()

    def strings(self, places: np.ndarray) -> list[str]:
        """A string goes by the offset at which its distance and size are written. Raises BlockError."""
        distances, sizes = self.tables.take_at(places, _INT64, (2,)).T
        found = self.tables.slices(places + distances, places + distances + sizes)
        return [data.decode(errors="surrogatepass") for data in found]

    def metadata(self, episodes: np.ndarray) -> list[dict[str, Any]]:
        try:
            return decode_values(self.strings(self.strings_starts[episodes]))
        except BlockError as error:
            raise DatasetError(f"Cannot read the metadata in {self.tables.file}: {describe(error)}.") from error

    def lasting_ids(self, episodes: np.ndarray) -> list[str]:
        return [f"ep{digest[:10].hex()}" for digest in self.entries["digest"][episodes].tolist()]


class AddedContents(Readable):
    """The added episodes whose records are in some of the files, with rows that count from the first of them."""

    _has_block_headers = False

    def __init__(self, added: Added, files: range) -> None:
        self.root = added.root
        self.manifest = added.manifest
        self.listing = added.listing
        self.stored_fields = added.columns
        self.rlds_sizes = added.manifest.get("rlds_sizes", {})
        self.tables = added.tables
        self._added = added
        first_episodes = added.first_episodes[files.start : files.stop + 1]
        self._episodes = slice(int(first_episodes[0]), int(first_episodes[-1]))
        self.identity = added.digest_of(self._episodes.stop - 1)
        self.episode_starts = starts_of(added.lengths[self._episodes])
        self.length = int(self.episode_starts[-1])
        self._first_rows = self.episode_starts[first_episodes - first_episodes[0]]
        self._files = objects([log.records_name(number) for number in files])

    @functools.cached_property
    def stamp(self) -> str:
        """It goes by the files as they were at opening, so every copy of one source finds the same."""
        files = [(file, self.listing.get(file)) for file in self._files]
        return documents.digest([self.identity, self.root.path, files])

    def cells(self, name: str, rows: np.ndarray) -> np.ndarray:
        added = self._added
        column = self.stored_fields[name]
        episodes = block_of(self.episode_starts, rows)
        steps = rows - self.episode_starts[episodes]
        episodes += self._episodes.start
        column_starts = added.table_starts[episodes] + added.lengths[episodes] * added.bytes_before[name]
        try:
            cells = self.tables.take_at(column_starts + steps * column.cell_bytes, *column.cell)
        except BlockError as error:
            raise RowFault(error.index, self.tables.file, error.cause) from error
        if column.encoding in RECORD_ENCODINGS:
            cells["offset"] += added.record_starts[episodes].astype(np.uint64)
        elif column.encoding != "numbers":
            return (added.strings_starts[episodes] + log.STRING_PLACE * (cells.T.astype(np.int64) + 1)).T
        return cells

    def strings(self, ids: np.ndarray) -> list[str]:
        return self._added.strings(ids)

    def _is_as_opened(self, file: str, now: Entry | None) -> bool:
        """The last file grows. The tables, which were read first, have shown that the store is the same."""
        return (now is None) == (file not in self.listing)
