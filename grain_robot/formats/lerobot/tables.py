"""Where each episode's rows are in the data files, which is not always where the episode list says."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from grain_robot.caches.memory import memory
from grain_robot.core.field import Field
from grain_robot.core.rows import block_of, expand, groups, starts_of
from grain_robot.formats.lerobot.meta import Meta
from grain_robot.sources import parquet
from grain_robot.sources.info import NotThere

_NOWHERE = -1
_MOST_ROWS_READ_AHEAD = 1 << 13  # In a longer file, opening costs little beside reading a column.
_LONGEST_UNCHECKED = 1 << 16  # A longer episode is looked for at opening, before memory is set aside for it.


class _Request(NamedTuple):
    name: str
    field: Field
    is_for_search: bool = False  # The search for an episode's rows takes its own copy of a column.


_EPISODE_INDEX = _Request("episode_index", Field((), np.int64), is_for_search=True)


class _Runs(NamedTuple):
    """Run `i` is the block's rows from `starts[i]` on, which lie in `files[i]` from its row `places[i]` on."""

    starts: np.ndarray
    files: np.ndarray
    places: np.ndarray


class Tables:
    """A *block* is a run of episodes for which the list names one file. Its methods raise ValueError or OSError."""

    def __init__(self, meta: Meta) -> None:
        self._meta = meta
        self._token = object()
        named = np.array(meta.paths())
        # The name of a file of one episode is what ties it to its videos, so its rows are not looked for elsewhere.
        others = [] if meta.has_a_file_for_each_episode else meta.data_files()
        paths, numbers = np.unique([*named.tolist(), *others], return_inverse=True)
        self.files = [meta.root / path for path in paths.tolist()]
        meta.snapshot.add(file.path for file in self.files)
        self.block_episodes = np.flatnonzero(np.concatenate([[True], named[1:] != named[:-1], [True]]))
        self.named_files = numbers[self.block_episodes[:-1]]
        self.miscounted: dict[int, str] = {}  # by episode, once its block has been looked at
        self._was_read: dict[_Request, np.ndarray] = {}  # by file

    def named_file_of(self, episode: int) -> int:
        return int(self.named_files[block_of(self.block_episodes[:-1], np.array(episode))])

    def exists(self, file: int) -> bool:
        return self._meta.snapshot.size(self.files[file].path) is not None

    def opened(self, file: int) -> contextlib.AbstractContextManager[Any]:
        return parquet.opened(self._meta.snapshot, self.files[file].path)

    def values(self, file: int, name: str, field: Field) -> np.ndarray:
        """A whole column of a file."""
        return self._values(file, _Request(name, field))

    def _values(self, file: int, request: _Request) -> np.ndarray:
        """Reads a column. Opening a short file costs more than that, so the columns used so far are read with it."""
        if request not in self._was_read:
            self._was_read.setdefault(request, np.zeros(len(self.files), bool))
        key = self._token, "ahead", file
        ahead = memory.get(key, functools.partial(self._read_ahead, file, request))
        values = ahead.pop(request, None)
        if not ahead:
            memory.forget(key)
        if values is None:
            values = self._read(file, request, [])[request]
        return values

    def _read_ahead(self, file: int, request: _Request) -> dict[_Request, np.ndarray]:
        others = [each for each, was_read in self._was_read.copy().items() if not was_read[file] and each != request]
        try:
            return self._read(file, request, others)
        except ValueError:  # Each column is then read alone, so that only the one at fault fails.
            return {}

    def _read(self, file: int, request: _Request, others: list[_Request]) -> dict[_Request, np.ndarray]:
        with self.opened(file) as table:
            requests = [request, *others] if table.metadata.num_rows <= _MOST_ROWS_READ_AHEAD else [request]
            for each in requests:
                self._was_read[each][file] = True
            columns = parquet.columns(table, list({each.name for each in requests}))
            return {each: parquet.to_numpy(columns.column(each.name), each.field) for each in requests}

    def lost_episodes(self) -> dict[int, str]:
        """Finds the episodes whose rows are missing. If one claims to be very long, its length is set to 0."""
        lost: dict[int, str] = {}
        for block, file in enumerate(self.named_files.tolist()):
            episodes = np.arange(*self.block_episodes[block : block + 2])
            long = episodes[self._meta.lengths[episodes] > _LONGEST_UNCHECKED]
            if self.exists(file) and not len(long):
                continue
            try:
                self._find(block)
            except ValueError as error:
                lost |= dict.fromkeys(long.tolist(), f"Cannot read {self.files[file]}: {error}.")
            for episode in set((long if self.exists(file) else episodes).tolist()) & self.miscounted.keys():
                if self.exists(file):
                    lost[episode] = f"{self.files[file]}: {self.miscounted[episode]}."
                else:
                    lost[episode] = NotThere(f"{self.files[file]} is missing.")
        for episode in lost:
            if self._meta.lengths[episode] > _LONGEST_UNCHECKED:
                self._meta.lengths[episode] = 0
        return lost

    def _rows_by_episode(self, file: int, only: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """A file's rows, sorted by their `episode_index`, and those indices. `only` is its one episode's, if known."""
        if not self.exists(file):
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        try:
            stored = self._values(file, _EPISODE_INDEX)
        except ValueError:
            with self.opened(file) as table:
                if only is None or _EPISODE_INDEX.name in table.schema_arrow.names:
                    raise
                stored = np.full(table.metadata.num_rows, only)
        order = np.argsort(stored, kind="stable")
        return order, stored[order]

    def _counts_everywhere(self) -> dict[int, dict[int, int]]:
        """For each `episode_index`, its number of rows in each file that has any."""
        counts: dict[int, dict[int, int]] = {}
        if self._meta.has_a_file_for_each_episode:
            return counts
        for file in range(len(self.files)):
            with contextlib.suppress(ValueError):  # A damaged file is reported to those whose rows it should have.
                for index, count in zip(*np.unique(self._rows_by_episode(file)[1], return_counts=True), strict=True):
                    counts.setdefault(int(index), {})[file] = int(count)
        return counts

    def _files_with(self, index: int, length: int) -> list[int]:
        """The one file that has all of an episode's rows, or the files that share them. Empty if that is unclear."""
        counts = memory.get((self._token, "everywhere"), self._counts_everywhere).get(index, {})
        whole = [file for file, count in counts.items() if count == length]
        return whole if len(whole) == 1 else list(counts) if sum(counts.values()) == length else []

    def _find(self, block: int) -> _Runs:
        episodes = np.arange(*self.block_episodes[block : block + 2])
        named = int(self.named_files[block])
        indices = self._meta.indices[episodes]
        lengths = self._meta.lengths[episodes]
        rows_of = functools.cache(
            lambda file: self._rows_by_episode(file, indices[0] if len(indices) == 1 and file == named else None)
        )
        order, stored = rows_of(named)
        firsts, stops = (np.searchsorted(stored, indices, side) for side in ("left", "right"))
        if (stops - firsts == lengths).all():  # Nearly always.
            return _Runs(*_runs(0, named, order[expand(firsts, lengths)]))
        runs = []
        for number, (index, length, start) in enumerate(zip(indices, lengths, starts_of(lengths), strict=False)):
            count = stops[number] - firsts[number]
            files = [named] if count == length else self._files_with(int(index), int(length))
            if not files and length:
                reason = f"it has {count} rows with episode_index {index}, but meta/ lists {length}"
                self.miscounted[int(episodes[number])] = reason
                runs.append(np.array([[start], [_NOWHERE], [0]]))
            for file in files:
                order, stored = rows_of(file)
                places = order[np.searchsorted(stored, index) : np.searchsorted(stored, index, "right")]
                runs.append(_runs(start, file, places))
                start += len(places)
        return _Runs(*np.concatenate([np.zeros((3, 0), np.int64), *runs], axis=1))

    def locate(self, block: int, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yields `(file, where, places)`: the block's `rows[where]` are those rows of that file.

        The rows of a miscounted episode are left out. Rows of a file that no episode record covers are passed over.
        """
        runs = memory.get((self._token, block), functools.partial(self._find, block))
        if len(runs.files) == 1 and runs.files[0] != _NOWHERE and len(rows):  # Nearly always.
            yield int(runs.files[0]), np.arange(len(rows)), rows + (runs.places[0] - runs.starts[0])
            return
        numbers = block_of(runs.starts, rows)
        for file, where in groups(runs.files[numbers]):
            if file != _NOWHERE:
                yield file, where, runs.places[numbers[where]] + rows[where] - runs.starts[numbers[where]]


def _runs(start: int, file: int, places: np.ndarray) -> np.ndarray:
    breaks = np.flatnonzero(np.diff(places, prepend=-2) != 1)
    return np.stack([start + breaks, np.full(len(breaks), file), places[breaks]])
