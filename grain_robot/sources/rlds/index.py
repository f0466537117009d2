"""RLDS read in place, through an index: our store's tables, with byte ranges that point into the shards."""

import logging
import os
import pathlib
import shutil
from typing import Any

import numpy as np

from grain_robot import threads
from grain_robot.core.field import step_bytes
from grain_robot.errors import DatasetError, describe
from grain_robot.progress import progress_bar
from grain_robot.sources.cache import memory
from grain_robot.sources.rlds.features import Leaf
from grain_robot.sources.rlds.scan import RldsScan
from grain_robot.sources.rlds.shards import array_record_reader
from grain_robot.sources.rows import block_of, groups
from grain_robot.sources.splits import split_names
from grain_robot.sources.store import manifest
from grain_robot.sources.store.manifest import MANIFEST, RECORD_ENCODINGS, TABLES, Column
from grain_robot.sources.store.parts import PartWriter, merge_parts
from grain_robot.sources.store.source import StoreSource
from grain_robot.storage import documents
from grain_robot.storage.local import Local
from grain_robot.storage.location import Location, Range
from grain_robot.storage.paths import cache_folder, locate

_log = logging.getLogger("grain_robot")
_ORIGIN = "origin.txt"


class RldsSource(StoreSource):
    def __init__(self, root: Location, index: Location) -> None:
        super().__init__(root, index)
        self._index = index
        self._set_info(format="RLDS")

    def __reduce__(self) -> tuple[Any, ...]:
        return open_rlds, (self._root, "all", True)


class _CompressedRldsSource(RldsSource):
    """TFDS's `array_record` files compress each episode, so a step costs its whole episode, which is then cached."""

    def _fetch(self, ranges: list[Range], rows: np.ndarray) -> list[bytes | OSError]:
        found: list[bytes | OSError] = [b""] * len(rows)
        for episode, where in groups(block_of(self._starts, rows)):
            try:
                record = memory.get((self._index.path, episode), lambda: self._record(episode))  # noqa: B023
            except (OSError, ValueError) as error:
                record = OSError(describe(error))
            for i in where.tolist():
                _, offset, size = ranges[i]
                found[i] = record if isinstance(record, OSError) else record[offset : offset + size]
        return found

    def _record(self, episode: int) -> Any:
        shard = int(block_of(self._shard_starts, np.array(episode)))
        with array_record_reader(self._root / self._files[shard]) as reader:
            return reader.read([episode - int(self._shard_starts[shard])])[0]


def open_rlds(root: Location, split: str | None = "all", allow_lost: bool = False) -> RldsSource:
    scan = RldsScan(root)
    needed = split_names(split, list(dict.fromkeys(shard.split for shard in scan.shards)), root)
    for shard, file in zip(scan.shards, scan.files, strict=True):
        if not allow_lost and shard.split in needed and file not in scan.listing:  # Say so before hours of indexing.
            raise DatasetError(f"The shard {root / file} is missing. Finish the download.")
    kind = RldsSource if scan.container == "tfrecord" else _CompressedRldsSource
    shared = os.environ.get("GRAIN_ROBOT_INDEX")
    index = ensure_index(scan, locate(shared) if shared else None)
    try:
        return kind(root, index)
    except DatasetError as error:
        raise DatasetError(f"{error} To rebuild this index, delete {index}.") from error


def ensure_index(scan: RldsScan, shared: Location | None = None) -> Location:
    """The dataset's index, in `shared` or else in the cache folder, built if it is not there."""
    # Named for the shards' content, not their path, so that hosts that mount them in different places agree.
    name = f"v1-{scan.signature()}"
    if shared is not None and (shared / name / MANIFEST).size() is not None:
        return shared / name
    local = cache_folder() / "index" / name
    for folder in filter(None, (local, shared)):
        if folder.is_within(scan.root):
            raise DatasetError(f"The index would be written into the dataset, at {folder}. Choose another folder.")
    try:
        if (local / MANIFEST).size() is None:
            with local.locked():
                if (local / MANIFEST).size() is None:
                    _build(scan, local)
        if shared is None:
            return local
        with (shared / name).scratch() as scratch:
            for file in (TABLES, MANIFEST):  # Hosts that race here write the same bytes.
                (shared / name / file).publish(pathlib.Path(shutil.copy(local / file, scratch)))
        return shared / name
    except OSError as error:
        raise DatasetError(
            f"Cannot write the index of {scan.root} to {shared or local}: {describe(error)}. "
            f"Set {'GRAIN_ROBOT_INDEX' if shared else 'GRAIN_ROBOT_CACHE'} to a writable folder with room."
        ) from error


def _column(leaf: Leaf, stored: np.dtype) -> Column:
    """Images and large arrays stay in the shards; the rest is copied into the tables."""
    field = leaf.field
    if len(leaf.sequences) == 1 and leaf.encoding == "image":
        return Column(field, "image", field.dtype)
    if len(leaf.sequences) == 1 and field.kind == "array" and step_bytes(field) >= manifest.RECORD_STEP_BYTES:
        if leaf.encoding != "none":
            return Column(field, "zlib" if leaf.encoding == "zlib" else "raw", field.dtype)
        if field.dtype.kind == "f":
            return Column(field, "raw", np.dtype(np.float32))
    return manifest.table_column(field, stored)


def _build(scan: RldsScan, index: Local) -> None:
    columns = {leaf.name: _column(leaf, scan.stored_dtype(leaf.name)) for leaf in scan.leaves if leaf.in_steps}
    firsts = np.cumsum([0, *(shard.episodes for shard in scan.shards)]).tolist()
    lost: dict[int, str] = {}
    _log.info("Indexing %s once, into %s.", scan.root, index)

    def index_shard(number: int) -> tuple[Location, list[int]]:
        part = Local(f"{scratch}/{number}")
        with open(part, "wb") as file:
            writer = PartWriter(file, columns)
            for episode in scan.episodes(number):
                try:
                    if isinstance(episode, DatasetError):
                        raise episode
                    values = {
                        name: episode.ranges(name) if column.encoding in RECORD_ENCODINGS else episode.values(name)
                        for name, column in columns.items()
                    }
                    writer.add(episode.length, episode.metadata(), values)
                except DatasetError as error:
                    # Kept as an empty episode, so that the numbers of the others hold and a run can leave it out.
                    lost[firsts[number] + len(writer.lengths)] = str(error)
                    writer.add(0, {}, {})
                bar.update()
                if pool.closed:
                    break
        return part, writer.lengths

    # Reading bounds this pass, so threads do; a bucket needs several to fill the link.
    workers = min(max(threads.usable_cores(), 8 * scan.root.remote), 16)
    with index.scratch() as scratch:
        with progress_bar("Indexing", firsts[-1]) as bar, threads.Pool(workers) as pool:
            jobs = [pool.submit(index_shard, number) for number in range(len(scan.shards))]
            parts = [job.result() for job in jobs]
        tables = pathlib.Path(scratch, TABLES)
        layout = merge_parts(parts, columns, tables)
        (index / TABLES).publish(tables)
    shards = zip(scan.files, scan.shards, strict=True)
    content = {
        "container": "tfrecord" if scan.container == "tfrecord" else "tfds_array_record",
        "fps": None,
        "fields": {name: column.to_json() for name, column in columns.items()},
        "shards": [{"file": file, "split": shard.split, "episodes": shard.episodes} for file, shard in shards],
        "tables": layout,
        "lost": {str(episode): lost[episode] for episode in sorted(lost)},
    }
    _replace_older(scan.root, index)
    manifest.write_manifest(index, content)


def _replace_older(root: Location, index: Local) -> None:
    """Deletes the cached indexes of what used to be at this path."""
    mark = documents.digest(root.path).encode()
    for origin in pathlib.Path(index).parent.glob(f"*/{_ORIGIN}"):
        if origin.parent.name != index.name and origin.read_bytes() == mark:
            Local(str(origin.parent)).delete()
    index.write(_ORIGIN, mark)
