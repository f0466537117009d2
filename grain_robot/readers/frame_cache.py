"""Reads frames from the cache, and has their column fetch and decode only those that are not there."""

import contextlib
import dataclasses
import functools
import math
import platform
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot import codecs, threads
from grain_robot.caches.frame_cache.folder import PIXELS_VERSION, Folder
from grain_robot.caches.frame_cache.table import Layout, Slots, Table
from grain_robot.codecs.resize import Resize
from grain_robot.codecs.sink import FrameSink
from grain_robot.core.field import Field
from grain_robot.core.tally import Lookup, Tally
from grain_robot.core.tree import Flat
from grain_robot.readers.frames import Camera, decoded
from grain_robot.readers.gather import Wanted
from grain_robot.sources import frames
from grain_robot.sources.column import Column, RowFault
from grain_robot.storage import documents
from grain_robot.version import VERSION

_BYTES_A_TASK = 4 << 20  # For less, waking another thread costs more than it saves.


def kept_shape(field: Field, resize: Resize | None) -> tuple[int, ...]:
    """That of a frame in the cache, which has no padding."""
    if resize is None:
        return field.shape
    rows, columns = resize.content(field.shape)
    return rows.stop - rows.start, columns.stop - columns.start, field.shape[2]


def layout_of(column: Column, resize: Resize | None) -> Layout:
    return Layout(column.length, math.prod(kept_shape(column.field, resize)) * column.field.dtype.itemsize)


def table_name(column: Column, name: str, resize: Resize | None, versions: Mapping[str, object]) -> str | None:
    """Covers all that decides the pixels. None if that cannot be known. `versions` are those of the codecs."""
    stamp = column.stamp()
    if stamp is None or column.field.kind == "ragged":
        return None
    data = [stamp, name, str(column.field), column.length, resize and repr(dataclasses.astuple(resize))]
    return documents.digest([*data, PIXELS_VERSION, VERSION, versions, platform.machine()])


class FrameCache:
    """Any number of sources and threads may share one.

    Frames are kept under the rows of the column that stores them, so splits, views and lists share them.
    """

    def __init__(self, folder: Folder, only: frozenset[str] | None = None) -> None:
        """`only` names the tables that it may use. It then passes over all other frames, and does not count them."""
        self.folder = folder
        self._only = only
        self._tables: dict[tuple[Column, Resize | None], Table | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return FrameCache, (self.folder, self._only)

    def pixels(self, pending: Mapping[str, Wanted], tally: Tally) -> Flat:
        """Does what `readers.frames.decoded` does, through the cache. The look-ups are added to `tally`."""
        return decoded(pending, lambda camera: functools.partial(self._fill, tally, camera))

    def _fill(self, tally: Tally, camera: Camera, column: Column, rows: np.ndarray, sink: FrameSink) -> None:
        """Fetches only the frames that are not cached. The rows are distinct."""
        source, name, _ = camera
        missing: list[int] = []
        passed_over: list[int] = []
        tasks: list[tuple[Table, list[int], list[int]]] = []
        frame_bytes = sink.content(0).nbytes
        frames_a_task = max(1, _BYTES_A_TASK // frame_bytes)
        # A shuffled batch of a list has a frame or two of each dataset, so little may be done for each part.
        for part in column.located(rows):
            table = self._table(part.column, name, sink.resize)
            places = part.places.tolist()
            if table is None:
                passed_over += places
                continue
            own_rows = part.rows.tolist()
            for start in range(0, len(places), frames_a_task):
                tasks.append((table, own_rows[start : start + frames_a_task], places[start : start + frames_a_task]))

        def load(some_tasks: Sequence[tuple[Table, list[int], list[int]]]) -> None:
            for table, own_rows, places in some_tasks:
                missing.extend(table.load(own_rows, places, sink.content))

        shares = min(len(tasks), -(-len(rows) // frames_a_task))
        threads.for_each(load, [tasks[first::shares] for first in range(shares)])
        looked_for = len(rows) - len(passed_over)
        self.folder.count_lookups(looked_for)
        tally.lookups.append(Lookup(looked_for, looked_for - len(missing)))
        if passed_over and self._only is None:
            message = "frame_cache does not hold %r of %s: they vary in size, or your own code makes them."
            self.folder.report(message, name, source.source_info.name)
            tally.lookups.append(Lookup(len(passed_over), 0))
        lacking = sorted(missing + passed_over)
        if not lacking:
            return
        try:
            part_sink = sink if len(lacking) == len(rows) else sink.part(lacking)
            frames.fill(column, rows[lacking], part_sink, functools.partial(self._decode_and_keep, name))
        except RowFault as fault:
            raise fault.among(lacking) from None

    def _decode_and_keep(self, name: str, column: Column, rows: np.ndarray, sink: FrameSink) -> None:
        table = self._table(column, name, sink.resize)
        with contextlib.nullcontext() if table is None else table.opened_to_write() as slots:
            if slots is None:
                column.fill(rows, sink)
                return
            try:
                # A group of video frames is decoded to its end, or a later sample would decode its start again.
                ends = set(column.ends_of_groups(rows)).difference(rows.tolist())
                _fill_and_keep(column, rows, sink, slots, sorted(filter(slots.is_vacant, ends)))
            except RowFault as fault:
                if not isinstance(fault.cause, ValueError) and fault.index < len(rows):
                    raise
                _fill_and_keep(column, rows, sink, slots, [])  # Only the frames that were asked for may fail a read.

    @functools.cached_property
    def _versions(self) -> Mapping[str, object]:
        return codecs.versions()

    def _table(self, column: Column, name: str, resize: Resize | None) -> Table | None:
        key = column, resize
        try:
            return self._tables[key]
        except KeyError:
            digest = table_name(column, name, resize, self._versions)
        table = None
        if digest is not None and (self._only is None or digest in self._only):
            table = Table(self.folder, digest, layout_of(column, resize))
        return self._tables.setdefault(key, table)


def _fill_and_keep(column: Column, rows: np.ndarray, sink: FrameSink, slots: Slots, more_rows: list[int]) -> None:
    """`more_rows` are decoded for the cache alone."""
    asked = [*rows.tolist(), *more_rows]
    places = [*sink.places, *(np.empty_like(sink.places[0]) for _ in more_rows)]
    with_spares = _SinkWithSpares(FrameSink(sink.shape, sink.dtype, places, sink.resize), slots, asked)
    column.fill(np.array(asked), with_spares)
    # A file may be found to have changed only at the end of a read, so no frame is valid before now.
    threads.for_each(lambda i: slots.keep(asked[i], with_spares.content(i)), range(len(asked)))
    with_spares.confirm()


class _SinkWithSpares(FrameSink):
    """Also writes to the cache the frames that are decoded on the way to those that were asked for."""

    takes_spares = True

    def __init__(self, sink: FrameSink, slots: Slots, asked: list[int]) -> None:
        super().__init__(sink.shape, sink.dtype, sink.places, sink.resize)
        self._slots = slots
        self._headers: dict[int, bytes | None] = dict.fromkeys(asked)

    def wants_spare(self, row: int) -> bool:
        return row not in self._headers and self._slots.is_vacant(row)

    def put_spare(self, row: int, frame: np.ndarray) -> None:
        pixels = np.empty(self.content(0).shape, self.dtype)
        self.fill(pixels, frame)
        self._headers[row] = self._slots.keep_unconfirmed(row, pixels)

    def confirm(self) -> None:
        for row, header in self._headers.items():
            if header is not None:
                self._slots.confirm(row, header)
