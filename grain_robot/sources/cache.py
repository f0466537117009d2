"""Decoded data kept in memory, under one byte limit for the whole process."""

import collections
import dataclasses
import gc
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from grain_robot import arguments, threads
from grain_robot.core.field import Field, empty_rows, step_bytes
from grain_robot.sources.frames import FrameSink
from grain_robot.sources.rows import block_of, groups

T = TypeVar("T")
_DEFAULT_MEGABYTES = 1024


@dataclasses.dataclass(eq=False)
class _Whole:
    values: np.ndarray
    loaded: np.ndarray  # by block


class _Memory:
    """Least recently used values go first. Whole columns reserve their room, and are never dropped."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._values: collections.OrderedDict[Hashable, tuple[Any, int]] = collections.OrderedDict()
        self._loading: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._columns: weakref.WeakValueDictionary[Hashable, _Whole] = weakref.WeakValueDictionary()
        self._reserved = self._held = 0

    def _limit(self) -> int:
        return arguments.megabytes("GRAIN_ROBOT_MEMORY_CACHE_MB", _DEFAULT_MEGABYTES)

    def column(self, key: Callable[[], Hashable], field: Field, starts: np.ndarray) -> "_Whole | None":
        """Room for a whole column, if there is any. Sources that give the same key share it."""
        size, most = int(starts[-1]) * step_bytes(field), self._limit() * 7 // 8
        if size > most or field.kind not in ("array", "image"):
            return None
        name = key()
        if name not in self._columns and self._reserved + size > most:
            gc.collect()  # A source that was dropped may still be holding its room.
        with self._lock:
            whole = self._columns.get(name)
            if whole is None and self._reserved + size <= most:
                whole = _Whole(empty_rows(field, int(starts[-1])), np.zeros(len(starts) - 1, bool))
                self._columns[name] = whole
                self._reserved += size
                weakref.finalize(whole, self._release, size)
                self._trim()
            return whole

    def _release(self, size: int) -> None:
        with self._lock:
            self._reserved -= size

    def loading(self, key: Hashable) -> Any:
        """A lock for one key, so that threads that miss together decode once."""
        with self._lock:
            return self._loading.setdefault(key, threading.RLock())

    def get(self, key: Hashable, load: Callable[[], T]) -> T:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key][0]
        with self.loading(key):
            entry = self._values.get(key)
            if entry is None:
                value = load()
                entry = value, _size(value) + 256
                with self._lock:
                    # Or it would push out all the rest, and then go too.
                    if entry[1] <= self._limit() - self._reserved:
                        self._values[key] = entry
                        self._held += entry[1]
                        self._trim()
            return entry[0]

    def has(self, key: Hashable) -> bool:
        return key in self._values

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._held -= self._values.pop(key, (None, 0))[1]

    def _trim(self) -> None:
        room = self._limit() - self._reserved
        while self._values and self._held > room:
            self._held -= self._values.popitem(last=False)[1][1]


def _size(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return 112 + (sum(map(_size, value.flat)) if value.dtype.hasobject else value.nbytes)
    if isinstance(value, dict | list | tuple):
        return 64 + sum(map(_size, value.values() if isinstance(value, dict) else value))
    return 56 + (len(value) if isinstance(value, str | bytes) else 0)


memory = _Memory()


class BlockColumn:
    """One field that is stored in blocks of rows, each decoded when first needed.

    A column that fits the cache is filled in place, so that a warm read is one indexing operation. A larger one keeps
    the blocks used last. `load(block, row)` gets one of the rows asked for, to name in its errors.
    """

    def __init__(
        self,
        field: Field,
        starts: np.ndarray,
        load: Callable[[int, int], np.ndarray],
        content: Callable[[], Hashable] = object,
        waits: bool = False,
    ) -> None:
        """`content` identifies the stored bytes, so that a training and a validation loader decode them once.

        `waits` says that loading a block waits for a network.
        """
        self._waits = waits
        self._field, self._starts, self._load, self._content = field, starts, load, content
        self._key = object()
        self._whole: _Whole | None = None
        self._placed = False

    def _in_place(self, rows: np.ndarray) -> np.ndarray | None:
        if not self._placed:
            with memory.loading(self._key):
                self._whole = self._whole or memory.column(self._content, self._field, self._starts)
                self._placed = True
        if self._whole is None:
            return None
        whole, loaded = self._whole.values, self._whole.loaded
        if loaded.all():
            return whole

        def fill(task: tuple[int, np.ndarray]) -> None:
            block, where = task
            with memory.loading((self._whole, block)):
                if not loaded[block]:
                    whole[self._starts[block] : self._starts[block + 1]] = self._load(block, int(rows[where[0]]))
                    loaded[block] = True

        blocks = block_of(self._starts, rows)
        missing = ~loaded[blocks]
        rows = rows[missing]
        threads.for_each(fill, groups(blocks[missing]), self._waits)
        return whole

    def _by_block(self, rows: np.ndarray, use: Callable[[np.ndarray, np.ndarray, np.ndarray], None]) -> None:
        def work(task: tuple[int, np.ndarray]) -> None:
            block, where = task
            values = memory.get((self._key, block), lambda: self._load(block, int(rows[where[0]])))
            use(values, rows[where] - self._starts[block], where)

        threads.for_each(work, groups(block_of(self._starts, rows)), self._waits)

    def read(self, rows: np.ndarray) -> np.ndarray:
        whole = self._in_place(rows)
        if whole is not None:
            return whole.take(rows, axis=0)
        out = empty_rows(self._field, len(rows))
        self._by_block(rows, lambda values, inside, where: out.__setitem__(where, values[inside]))
        return out

    def frames(self, rows: np.ndarray, sink: FrameSink) -> None:
        def put(values: np.ndarray, inside: np.ndarray, where: np.ndarray) -> None:
            for i, row in zip(where.tolist(), inside.tolist(), strict=True):
                sink.put(i, values[row])
            if sink.keeper is not None:  # The block will probably be gone from memory before it is needed again.
                for row, frame in enumerate(values, int(rows[where[0]] - inside[0])):
                    if sink.keeper.wants(row):
                        sink.keeper.keep(row, frame)

        whole = self._in_place(rows)
        if whole is None:
            self._by_block(rows, put)
        else:
            sink.put_all(whole, rows)
