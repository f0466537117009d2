"""The interface of every dataset format."""

import abc
import operator
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot import arguments, limits, threads
from grain_robot.core.field import Field, empty_rows
from grain_robot.errors import ConfigError, DamagedRowError, DatasetError, describe, unknown
from grain_robot.sources.frames import FrameSink
from grain_robot.sources.rows import block_of, groups, starts_of


class EpisodeSource(abc.ABC):
    """Episodes of steps, and a Grain `RandomAccessDataSource` of those steps in storage order.

    A format supplies its fields, its episode lengths and `read`. A *row* is a step's number among all steps.

    Example:
        class Counting(EpisodeSource):
            def __init__(self):
                super().__init__({"row": Field((), np.int64)}, episode_lengths=[3, 5])

            def read(self, field, rows):
                return rows.copy()
    """

    _format = "custom"
    _remote = False

    def __init__(
        self,
        fields: Mapping[str, Field],
        episode_lengths: Sequence[int] | np.ndarray,
        fps: float | None = None,
        name: str | None = None,
    ) -> None:
        self._fields = dict(sorted(fields.items()))
        self._name = name or type(self).__name__
        self._lengths = np.array(episode_lengths, np.int64)
        if self._lengths.ndim != 1 or ((self._lengths < 0) | (self._lengths > limits.EPISODE_STEPS)).any():
            raise DatasetError(f"{self._name}: episode lengths must be a list of 0 to {limits.EPISODE_STEPS} steps.")
        self._lengths.flags.writeable = False
        self._starts = starts_of(self._lengths)
        self.fps = fps
        # Split name to the episodes of each of its shards.
        self._splits: dict[str, list[np.ndarray]] = {"train": [np.arange(len(self._lengths))]}
        self._absent: dict[str, tuple[Field, str]] = {}  # Declared fields that have no data, and why.
        self._videos: set[str] = set()  # The image fields that were recorded as video.
        self._lost: dict[int, str] = {}  # Episodes known at opening to be unreadable, and why.
        self._left_out: dict[str, str] = {}  # Stored episodes that are not numbered, and why.

    @property
    def fields(self) -> Mapping[str, Field]:
        return types.MappingProxyType(self._fields)

    @property
    def episode_lengths(self) -> np.ndarray:
        return self._lengths

    @abc.abstractmethod
    def read(self, field: str, rows: np.ndarray) -> np.ndarray:
        """Returns a new array `[len(rows), ...]` of one field. Rows may repeat; threads call this at once."""

    def episode_metadata(self, episode: int) -> dict[str, Any]:
        """What is stored once for the episode, as a flat dict."""
        self._episode_number(episode)
        return {}

    def by_episode(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yields `(episode, where, steps)`, such that `rows[where]` are those steps of that episode."""
        for episode, where in groups(block_of(self._starts, rows)):
            yield episode, where, rows[where] - self._starts[episode]

    def episode(self, episode: int, fields: Iterable[str] | None = None) -> dict[str, np.ndarray]:
        """Whole fields of one episode, each `[T, ...]`."""
        names = self._fields if fields is None else arguments.as_tuple(fields)
        rows = self._episode_rows(self._episode_number(episode))
        return {name: self._read(name, rows) for name in names}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"Step {index} is outside {self._name}, which has {len(self)} steps.")
        return {name: self._read(name, np.array([index % len(self)]))[0] for name in self._fields}

    def __repr__(self) -> str:
        counts = f"{len(self._lengths)} episodes, {len(self)} steps, {len(self._fields)} fields"
        return f"<EpisodeSource {self._name} ({self._format}): {counts}>"

    # The rest is for the package. Built-in formats override what they can do faster.

    def _field(self, name: str) -> Field:
        if name in self._absent:
            return self._absent[name][0]
        if name not in self._fields:
            raise ConfigError(f"{self._name}: {unknown('field', name, self._fields)}")
        return self._fields[name]

    def _require(self, name: str) -> Field:
        if name in self._absent:
            raise DatasetError(self._absent[name][1])
        return self._field(name)

    def _read(self, name: str, rows: np.ndarray) -> np.ndarray:
        """`read`, checked against what the field declares."""
        field = self._require(name)
        if not len(rows):
            return empty_rows(field, 0)
        values = self.read(name, rows)
        if field.kind == "ragged":
            return values
        values = np.asarray(values)
        if values.shape != (len(rows), *field.shape):
            raise DatasetError(f"{self._name}: {len(rows)} rows of {name!r}, {field}, came back as {values.shape}.")
        return values.astype(field.dtype, copy=not values.flags.writeable)

    def _frames(self, name: str, rows: np.ndarray, sink: FrameSink) -> None:
        def work(piece: slice) -> None:
            for i, frame in enumerate(self._read(name, rows[piece]), piece.start):
                sink.put(i, frame)

        threads.for_each(work, threads.pieces(len(rows), 32))

    def _encoded(self, name: str, rows: np.ndarray) -> list[bytes] | None:
        """The image files as stored, if each frame is one."""
        return None

    def _codec(self, name: str) -> str | None:
        return None

    def _metadata_values(self, key: str) -> list[Any]:
        """One metadata value for each episode, or None."""
        return [self._all_metadata(episode).get(key) for episode in range(len(self._lengths))]

    def _all_metadata(self, episode: int) -> dict[str, Any]:
        """What conversion keeps: the metadata, and keys starting with `_` that only recipes need."""
        return self.episode_metadata(episode)

    def _check(self, episode: int) -> list[str]:
        """Faults that reading tolerates, but that validation should mention."""
        return []

    def _episode_number(self, episode: int) -> int:
        count = len(self._lengths)
        if not -count <= operator.index(episode) < count:
            raise IndexError(f"Episode {episode} is outside {self._name}, which has {count} episodes.")
        return int(episode) % count

    def _check_rows(self, rows: np.ndarray) -> None:
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"Rows {rows.min()} to {rows.max()} are outside {self._name}, which has {len(self)}.")

    def _episode_rows(self, episode: int) -> np.ndarray:
        return np.arange(self._starts[episode], self._starts[episode + 1])

    def _damaged(self, file: object, reason: BaseException | str, field: str, row: int) -> DamagedRowError:
        episode = int(block_of(self._starts, np.array(row)))
        words = reason if isinstance(reason, str) else describe(reason)
        return DamagedRowError(str(file), words, field, int(row), episode, int(row - self._starts[episode]))


class DecodingSource(EpisodeSource):
    """A built-in format: images go through `_frames`, all else through `_values`."""

    def read(self, field: str, rows: np.ndarray) -> np.ndarray:
        spec = self._require(field)
        rows = np.asarray(rows, np.int64)
        self._check_rows(rows)
        if spec.kind != "image" and len(rows):
            return self._values(field, rows)
        out = empty_rows(spec, len(rows))
        if len(rows):
            self._frames(field, rows, FrameSink(spec, out, np.arange(len(rows))))
        return out

    @abc.abstractmethod
    def _values(self, name: str, rows: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def _frames(self, name: str, rows: np.ndarray, sink: FrameSink) -> None: ...
