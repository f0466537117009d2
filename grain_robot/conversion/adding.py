"""Makes a store for writers, and puts one encoded episode at its end. All of it costs the same in a store of any size.

Writers take turns through a lock on the index. Whoever changes the manifest also holds the folder, as `convert` does.
"""

import contextlib
import dataclasses
import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot.conversion.claiming import require_empty
from grain_robot.errors import DatasetError
from grain_robot.formats.store import log, manifest
from grain_robot.formats.store.manifest import MANIFEST, StoredField
from grain_robot.formats.store.tables import BLOCK
from grain_robot.storage import appending, documents
from grain_robot.storage.local import Local
from grain_robot.storage.stamps import Stamp


@dataclasses.dataclass(frozen=True)
class Encoded:
    """An episode's bytes, which are the same wherever in the store they come to lie."""

    columns: Mapping[str, StoredField]
    length: int
    tables: bytes
    records: Sequence[bytes]


class Destination:
    """Threads, forks and pickles may share one, as it holds no file between calls. Its methods may raise OSError."""

    def __init__(self, root: Local, fps: float | None) -> None:
        """`fps` is for a store that has to be made."""
        self.root = root
        self._known: tuple[Stamp, dict[str, Any]] | None = None
        if not self._is_made():
            self._make(fps)
        if self.manifest()["container"] != "array_record":
            raise DatasetError(f"{root} is the index of an RLDS dataset. Choose a new or empty folder.")

    def manifest(self) -> dict[str, Any]:
        """Once an episode has been added, nobody changes it. It is then read again only if the store is replaced."""
        stamp = Stamp.of((self.root / MANIFEST).path)
        if self._known is not None and self._known[0] == stamp:
            return self._known[1]
        is_final = log.has_episodes(self.root)
        content = manifest.read_manifest(self.root)
        if is_final:
            self._known = stamp, content
        return content

    def columns(self) -> dict[str, StoredField] | None:
        """None while the next episode may choose them: one that was killed before its entry has no say."""
        has_episodes = log.has_episodes(self.root)
        content = self.manifest()
        return log.columns_of(content) if has_episodes or manifest.is_converted(content) else None

    def add(self, episode: Encoded) -> bool:
        """Returns False, and writes nothing, if another writer has meanwhile given the store other columns."""
        may_create = not manifest.has_added_files(self.manifest())
        with appending.holding((self.root / log.INDEX).path, may_create) as index:
            count, last = self._end_of(index)
            with contextlib.nullcontext() if count else appending.holding_folder(self.root):
                if self.columns() not in (None, episode.columns):
                    return False
                if last is None:
                    last = log.entry_before_any(self._declare(episode.columns))
                self._require_whole(last)
                entry, checksums = log.following(last, episode.length, episode.tables, episode.records)
                self._write(last, episode, checksums)
                # An entry is never taken back, since a reader may have seen it.
                appending.write_at(index, count * log.ENTRY.itemsize, [entry])
        return True

    def _is_made(self) -> bool:
        """Refuses a folder that holds anything but a store, or what a writer has begun of one."""
        if (self.root / MANIFEST).size() is not None:
            return True
        names = {*self.root.file_names(), *self.root.folders()}
        if not (self.root / log.INDEX).size():
            names.discard(log.INDEX)
        if (self.root / MANIFEST).size() is not None:  # Another writer has made it during the listing.
            return True
        require_empty(self.root, sorted(names))
        return False

    def _make(self, fps: float | None) -> None:
        path = pathlib.Path(self.root)
        new_folders = [folder for folder in (path, *path.parents) if not folder.exists()]
        os.makedirs(self.root, exist_ok=True)
        for folder in new_folders:
            appending.sync_folder(str(folder.parent))
        with appending.holding((self.root / log.INDEX).path, may_create=True):
            if (self.root / MANIFEST).size() is None:
                with appending.holding_folder(self.root):
                    if not self._is_made():
                        self._publish({"container": "array_record", "fps": fps, "fields": {}, "shards": []})

    def _publish(self, content: dict[str, Any]) -> None:
        appending.sync_folder(self.root.path)  # The manifest promises the index.
        manifest.write_manifest(self.root, content | {manifest.ADDED: True})
        appending.sync_folder(self.root.path)

    def _declare(self, columns: Mapping[str, StoredField]) -> str:
        """Readies the manifest for the first added episode. Returns the store's identity."""
        content = manifest.content_of(self.manifest())
        if not manifest.is_converted(content):
            content["fields"] = {name: column.to_json() for name, column in columns.items()}
        self._publish(content)
        return documents.digest(content)

    def _end_of(self, index: int) -> tuple[int, np.void | None]:
        """The number of added episodes, and the last one's entry."""
        size = log.ENTRY.itemsize
        skipped = max(os.fstat(index).st_size // size - 2, 0)
        with documents.decoding(self.root / log.INDEX):
            entries = log.entries_in(os.pread(index, 2 * size, skipped * size))
        return skipped + len(entries), entries[-1] if len(entries) else None

    def _require_whole(self, last: np.void) -> None:
        """Writing past the end of a file that was cut would hide the loss."""
        number, offset = log.place_of_records(last)
        tables_end = int(last["tables_end"])
        sizes = {log.TABLES: tables_end, log.CHECKSUMS: 4 * (tables_end // BLOCK), log.records_name(number): offset}
        damaged = [name for name, size in sizes.items() if ((self.root / name).size() or 0) < size]
        if not manifest.has_added_files(self.manifest()):
            damaged.append(MANIFEST)
        if damaged:
            raise DatasetError(
                f"Cannot add to {self.root}: {damaged[0]} is missing, cut short or older than {log.INDEX}. Copy the "
                "store again, or begin another."
            )

    def _write(self, last: np.void, episode: Encoded, checksums: bytes) -> None:
        number, offset = log.place_of_records(last)
        tables_end = int(last["tables_end"])
        if episode.records:
            appending.replace_tail((self.root / log.records_name(number)).path, offset, episode.records)
        appending.replace_tail((self.root / log.TABLES).path, tables_end, [episode.tables])
        if checksums:
            appending.replace_tail((self.root / log.CHECKSUMS).path, 4 * (tables_end // BLOCK), [checksums])
