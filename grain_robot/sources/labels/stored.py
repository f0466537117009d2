"""Joins a table in a file, and keeps the result of a large one in the cache folder, by the file's content."""

import contextlib
import hashlib
import json
import os
import pathlib
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from grain_robot.caches import folder as cache_folder
from grain_robot.core.field import objects
from grain_robot.sources.labels.csv_table import CsvTable
from grain_robot.sources.labels.joining import Episodes, join
from grain_robot.sources.labels.tables import ParquetTable, Table
from grain_robot.sources.labels.values import Labels
from grain_robot.sources.lasting_ids import as_name
from grain_robot.storage import documents
from grain_robot.storage.stamps import Stamp

_VERSION = "labels-v3"  # Raise this when the same table would be joined or stored in another way.
_SMALLEST_CACHED = 16 << 20  # bytes; a smaller file is joined in about a second


def open_table(path: str, on: Sequence[str]) -> Table:
    return ParquetTable(path) if path.lower().endswith((".parquet", ".pq")) else CsvTable(path, on)


def join_file(path: str, episodes: Episodes, fill: Any) -> dict[str, Labels]:
    """Raises a ValueError or an OSError."""
    before = Stamp.of(path)
    cached = _cached_file(path, episodes, fill) if before.size >= _SMALLEST_CACHED else None
    if cached and (found := _load(cached)):
        return found
    labels = join(open_table(path, episodes.on), episodes, fill)
    before.require_current(path)
    if cached:
        with contextlib.suppress(OSError):  # The cache only saves time.
            _save(cached, labels)
    return labels


def _cached_file(path: str, episodes: Episodes, fill: Any) -> pathlib.Path:
    with open(path, "rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()
    keys = [[type(key[0]).__name__, *map(as_name, key)] for key in episodes.keys]
    target = [list(episodes.on), keys, episodes.lengths.tolist(), episodes.is_needed.tolist()]
    frames = [[episode, None if own is None else own.tolist()] for episode, own in episodes.frames.items()]
    target += [frames, sorted(episodes.ambiguous)]
    return cache_folder.path_of("tables") / f"{_VERSION}-{documents.digest([content, target, repr(fill)])}"


def _load(file: pathlib.Path) -> dict[str, Labels] | None:
    """None if the file is not there or is damaged, which the zip's checksums show."""
    try:
        with file.open("rb") as stream, np.load(stream) as arrays:
            cache_folder.mark_in_use(file, stream.fileno())
            edges = arrays["edges"] if len(arrays["edges"]) else None
            return {
                name: Labels(arrays[f"arr_{number}"], None if texts is None else objects(texts), is_by_step, edges)
                for number, (name, texts, is_by_step) in enumerate(json.loads(arrays["columns"].tobytes()))
            }
    except (OSError, ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile):
        return None


def _save(file: pathlib.Path, labels: dict[str, Labels]) -> None:
    size = sum(column.values.nbytes for column in labels.values())
    if not cache_folder.has_room(size):
        return
    columns = []
    for name, column in labels.items():
        texts = None if column.texts is None else column.texts.tolist()
        columns.append([name, texts, column.is_by_step])
    file.parent.mkdir(parents=True, exist_ok=True)
    unfinished = file.with_name(f"{file.name}.{os.getpid()}")  # One that a kill leaves behind is evicted in its turn.
    with unfinished.open("wb") as stream:
        described = np.frombuffer(json.dumps(columns).encode(), np.uint8)
        edges = next(iter(labels.values())).edges
        values = [column.values for column in labels.values()]
        np.savez(stream, *values, columns=described, edges=() if edges is None else edges)
    unfinished.replace(file)
