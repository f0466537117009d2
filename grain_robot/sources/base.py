"""The interface of every dataset format."""

import abc
import dataclasses
import functools
import operator
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot import arguments, limits, threads
from grain_robot.core.field import Field, empty_rows
from grain_robot.errors import DatasetError
from grain_robot.sources import access, side_fields
from grain_robot.sources.frames import FrameSink
from grain_robot.sources.info import SourceInfo
from grain_robot.sources.rows import block_of, groups, starts_of
from grain_robot.storage.location import Location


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

    def __init__(
        self,
        fields: Mapping[str, Field],
        episode_lengths: Sequence[int] | np.ndarray,
        fps: float | None = None,
        name: str | None = None,
    ) -> None:
        self._fields = dict(sorted(fields.items()))
        name = name or type(self).__name__
        self._lengths = np.array(episode_lengths, np.int64)
        if self._lengths.ndim != 1 or ((self._lengths < 0) | (self._lengths > limits.EPISODE_STEPS)).any():
            raise DatasetError(f"{name}: episode lengths must be a list of 0 to {limits.EPISODE_STEPS} steps.")
        self._lengths.flags.writeable = False
        self._starts = starts_of(self._lengths)
        self._starts.flags.writeable = False
        self.fps = fps
        self._default_source_info = SourceInfo(name, splits={"train": [np.arange(len(self._lengths))]})

    # These two are cached properties, which a subclass can set, even before it calls this class's constructor.

    @functools.cached_property
    def source_info(self) -> SourceInfo:
        """The dataset's name, format and splits, and what is missing from it. A subclass may replace it."""
        return self._default_source_info

    @functools.cached_property
    def episode_starts(self) -> np.ndarray:
        """The first row of each episode, followed by the number of rows."""
        return self._starts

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
        names = access.usual_fields(self) if fields is None else arguments.as_tuple(fields)
        rows = access.episode_rows(self, self._episode_number(episode))
        return {name: access.read(self, name, rows) for name in names}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"Step {index} is outside {access.name_of(self)}, which has {len(self)} steps.")
        return {name: access.read(self, name, np.array([index % len(self)]))[0] for name in access.usual_fields(self)}

    def __repr__(self) -> str:
        counts = f"{len(self._lengths)} episodes, {len(self)} steps, {len(self._fields)} fields"
        return f"<EpisodeSource {access.name_of(self)} ({access.info_of(self).format}): {counts}>"

    def metadata_column(self, key: str) -> list[Any]:
        """One metadata value for each episode, or None for an episode that lacks it."""
        return [self._all_metadata(episode).get(key) for episode in range(len(self._lengths))]

    def read_frames(self, field: str, rows: np.ndarray, sink: FrameSink) -> None:
        """An optional fast path, which hands the images of these rows straight to their places in a batch.

        For each `i`, call `sink.put(i, pixels)` or `sink.decode(i, image_file_bytes)`, in any order and on any thread.
        """

        def work(piece: slice) -> None:
            for i, frame in enumerate(access.read(self, field, rows[piece]), piece.start):
                sink.put(i, frame)

        threads.for_each(work, threads.pieces(len(rows), 32))

    def read_encoded(self, field: str, rows: np.ndarray) -> list[bytes] | None:
        """An optional fast path: the image files of these rows as they are stored, or None if frames are not files."""
        return None

    # The rest is for the formats in this folder. Other folders use the functions in `access`.

    @functools.cached_property
    def _side_fields(self) -> dict[str, side_fields.SideField]:
        """Those that have been asked for."""
        return {}

    def _side_field(self, name: str) -> side_fields.SideField | None:
        if not isinstance(name, str) or name.startswith("_"):
            return None
        return side_fields.from_metadata(access.name_of(self), name, access.metadata_column(self, name), self._starts)

    def _side_names(self) -> list[str]:
        """For the message about an unknown field."""
        return list(self.episode_metadata(0)) if len(self._lengths) else []

    def _is_derived(self, name: str) -> bool:
        return False

    def _as_stored(self, field: str, rows: np.ndarray) -> "tuple[DecodingSource, np.ndarray] | None":
        """The built-in source that this field comes from unchanged, and these rows' numbers there."""
        return None

    def _codec(self, name: str) -> str | None:
        return None

    def _all_metadata(self, episode: int) -> dict[str, Any]:
        """What conversion keeps: the metadata, and keys starting with `_` that only recipes need."""
        return self.episode_metadata(episode)

    def _check(self, episode: int) -> list[str]:
        """Faults that reading tolerates, but that validation should mention."""
        return []

    def _episode_number(self, episode: int) -> int:
        count = len(self._lengths)
        if not -count <= operator.index(episode) < count:
            raise IndexError(f"Episode {episode} is outside {access.name_of(self)}, which has {count} episodes.")
        return int(episode) % count

    def _check_rows(self, rows: np.ndarray) -> None:
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(self):
            raise IndexError(
                f"Rows {rows.min()} to {rows.max()} are outside {access.name_of(self)}, which has {len(self)}."
            )


class DecodingSource(EpisodeSource):
    """A built-in format: images go through `read_frames`, all else through `_values`."""

    _identity: str  # What a copy of this source in another process must find at the same path.
    _root: Location

    def _locations(self) -> Sequence[Location]:
        return [self._root]

    def _as_stored(self, field: str, rows: np.ndarray) -> tuple["DecodingSource", np.ndarray]:
        return self, rows

    def _frame_stamp(self, field: str) -> str:
        """Changes whenever the files change that decide a field's pixels."""
        return self._identity

    def _file_of(self, field: str, row: int) -> str:
        """The file that holds one step of a field, or else the dataset's own path."""
        return str(self._root)

    def _set_info(self, **changes: Any) -> None:
        self.source_info = dataclasses.replace(self.source_info, **changes)

    def read(self, field: str, rows: np.ndarray) -> np.ndarray:
        spec = access.readable_field(self, field)
        rows = np.asarray(rows, np.int64)
        self._check_rows(rows)
        if field not in self._fields:
            return access.read(self, field, rows)
        if spec.kind != "image" and len(rows):
            return self._values(field, rows)
        out = empty_rows(spec, len(rows))
        if len(rows):
            self.read_frames(field, rows, FrameSink(spec, out))
        return out

    @abc.abstractmethod
    def _values(self, name: str, rows: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def read_frames(self, field: str, rows: np.ndarray, sink: FrameSink) -> None: ...
