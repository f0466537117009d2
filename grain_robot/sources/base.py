"""The interface of every dataset format."""

import abc
import contextlib
import functools
import operator
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot import arguments, limits, threads
from grain_robot.codecs.encoded import ImageFile
from grain_robot.codecs.sink import FrameSink
from grain_robot.core.corrections import Correction
from grain_robot.core.field import Field, empty_rows
from grain_robot.core.rows import block_of, groups, starts_of
from grain_robot.errors import ConfigError, DatasetError, unknown
from grain_robot.sources import faults, lasting_ids
from grain_robot.sources.column import FRAMES_A_TASK, AbsentColumn, Column, ColumnsByName, StoredRows
from grain_robot.sources.info import SourceInfo
from grain_robot.sources.metadata import MetadataColumn
from grain_robot.sources.own import OwnColumn
from grain_robot.storage.location import Location


def without_hidden(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """What users see of an episode's `_all_metadata`."""
    return {key: value for key, value in metadata.items() if not key.startswith("_")}


class EpisodeSource(abc.ABC):
    """A dataset as episodes of steps. `gr.open_source` returns one, and a format of your own subclasses it.

    It is also a Grain `RandomAccessDataSource`: `len(source)` counts the steps of all episodes, and `source[row]` is
    one step as a flat dict. A *row* is a step's number among all steps, in storage order.

    A subclass passes its fields and episode lengths to this constructor, and implements `read`.

    Args:
        fields: The shape, type and kind of one step's value, for each field by name.
        episode_lengths: The number of steps in each episode.
        fps: The steps in a second, or None if that is not known. It becomes the attribute `fps`.
        name: The dataset's name in messages. None uses the name of the class.

    Example:
        ```python
        class Counting(gr.sources.EpisodeSource):
            def __init__(self):
                super().__init__({"row": gr.sources.Field((), np.int64)}, episode_lengths=[3, 5])

            def read(self, field, rows):
                return rows.copy()

        print(Counting().episode(1)["row"])  # [3 4 5 6 7]
        ```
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
        """The shape, type and kind of each field, by name. The mapping is read-only."""
        return types.MappingProxyType(self._fields)

    @property
    def episode_lengths(self) -> np.ndarray:
        """The number of steps in each episode, as a read-only int64 array."""
        return self._lengths

    @abc.abstractmethod
    def read(self, field: str, rows: np.ndarray) -> np.ndarray:
        """Reads one field at many rows. Every subclass implements this, and several threads may call it at once.

        Args:
            field: The name of the field.
            rows: An integer array of rows. They may repeat, and may come in any order.

        Returns:
            A new array `[len(rows), ...]`, in which images are decoded.

        Example:
            ```python
            actions = gr.open_source("data/lerobot").read("action", np.array([0, 7, 7]))
            ```
        """

    def episode_metadata(self, episode: int) -> dict[str, Any]:
        """Reads the values that are stored once for a whole episode. A subclass that has any overrides this.

        Args:
            episode: The number of the episode.

        Returns:
            A flat dict, which is empty if the format stores no metadata.

        Example:
            ```python
            print(gr.open_source("data/aloha").episode_metadata(0)["file"])
            ```
        """
        self._episode_number(episode)
        return {}

    def by_episode(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Groups rows by their episode, for a `read` that opens one file for each episode.

        Args:
            rows: An integer array of rows.

        Returns:
            An iterator of `(episode, where, steps)`, in which `rows[where]` are the `steps` of that episode.

        Example:
            ```python
            for episode, where, steps in gr.open_source("data/lerobot").by_episode(np.array([14, 2, 13])):
                print(episode, where, steps)
            ```
        """
        for episode, where in groups(block_of(self._starts, rows)):
            yield episode, where, rows[where] - self._starts[episode]

    def episode(self, episode: int, fields: Iterable[str] | None = None) -> dict[str, np.ndarray]:
        """Reads all steps of one episode.

        Args:
            episode: The number of the episode. A negative number counts from the end.
            fields: The names of the fields to read. None reads all but those in `source_info.named_only`.

        Returns:
            An array `[steps, ...]` for each field, by name.

        Example:
            ```python
            actions = gr.open_source("data/lerobot").episode(0, ["action"])["action"]
            ```
        """
        names = self._usual_fields if fields is None else arguments.as_tuple(fields)
        rows = self._rows_of_episode(self._episode_number(episode))
        return {name: self._read_by_column(name, rows) for name in names}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"Step {index} is outside {self.source_info.name}, which has {len(self)} steps.")
        return {name: self._read_by_column(name, np.array([index % len(self)]))[0] for name in self._usual_fields}

    def __repr__(self) -> str:
        counts = f"{len(self._lengths)} episodes, {len(self)} steps, {len(self._fields)} fields"
        return f"<EpisodeSource {self.source_info.name} ({self.source_info.format}): {counts}>"

    def metadata_column(self, key: str) -> list[Any]:
        """Reads one key of every episode's metadata. A subclass may override this with a faster way.

        Args:
            key: A key of `episode_metadata`.

        Returns:
            A list with one value for each episode, which is None where the episode lacks the key.

        Example:
            ```python
            print(gr.open_source("data/aloha").metadata_column("file"))
            ```
        """
        return [self._all_metadata(episode).get(key) for episode in range(len(self._lengths))]

    def read_frames(self, field: str, rows: np.ndarray, sink: FrameSink) -> None:
        """Puts the images of some rows straight into their places in a batch. Loaders call this for image fields.

        By default it calls `read`. A subclass may override it to save a copy of each image.

        Args:
            field: The name of an image field.
            rows: An integer array of rows.
            sink: Takes the image of `rows[i]` through `sink.put(i, pixels)` or `sink.decode(i, image_file_bytes)`.
                Call one of them for each `i`, in any order and on any thread.

        Example:
            ```python
            class Photos(gr.sources.EpisodeSource):
                ...

                def read_frames(self, field, rows, sink):
                    for i, row in enumerate(rows):
                        sink.decode(i, self.jpegs[row])
            ```
        """

        def work(piece: slice) -> None:
            for i, frame in enumerate(self._read_by_column(field, rows[piece]), piece.start):
                sink.put(i, frame)

        threads.for_each(work, threads.pieces(len(rows), FRAMES_A_TASK))

    def read_encoded(self, field: str, rows: np.ndarray) -> list[bytes] | None:
        """Reads the image files of some rows without decoding them, so that `gr.convert` can store them as they are.

        A subclass may override it. Its files must show what `read` gives, though they may have red and blue exchanged,
        as OpenCV writes them. Conversion compares a few files of each episode, and stores the frames from `read` if
        they differ.

        Args:
            field: The name of an image field.
            rows: An integer array of rows.

        Returns:
            The bytes of one file, such as a JPEG or PNG, for each row. None means that the frames are not files.

        Example:
            ```python
            (jpeg,) = gr.open_source("data/droid").read_encoded("observation/wrist_image_left", np.array([0]))
            ```
        """
        return None

    # The rest is for this package. A user's subclass has private names too, so these avoid the likely ones.

    _sources_shown: Sequence["EpisodeSource"] = ()  # A view's inner source, or a list's members.
    _opening: tuple[Any, ...] | None = None  # The arguments of `gr.open_source`, if that made it.
    # For some cameras, whether each episode's video ends a step early. Opening then ends those episodes there.
    _lacking_last_step: Mapping[str, np.ndarray] = types.MappingProxyType({})

    def _column_of(self, name: str) -> Column:
        """The column of a field, even one that has no data, or of a *side field*, which `fields` does not list."""
        if name in self.source_info.absent:
            return AbsentColumn(*self.source_info.absent[name])
        if name in self._fields:
            return self._column_of_field(name)
        column = self._side_columns.get(name)
        if column is None:
            column = self._make_side_column(name)
            if column is None:
                known = [*self._fields, *self.source_info.absent, *self._side_names()]
                raise ConfigError(f"{self.source_info.name}: {unknown('field', name, known)}")
            self._side_columns[name] = column
        return column

    def _readable_column(self, name: str) -> Column:
        """The column of this name, which must have data."""
        if name in self.source_info.absent:
            _, reason = self.source_info.absent[name]
            raise DatasetError(reason)
        return self._column_of(name)

    def _stored_rows(self, name: str) -> StoredRows:
        """For a stream that has times of its own."""
        return StoredRows(self._readable_column(name), self._starts)

    def _index_of(self, name: str) -> str | None:
        """For an array that has rows only for some steps, the array that lists those."""
        return None

    def _label_of_episode(self, episode: int) -> str:
        return f"{self.source_info.name}, episode {episode}"

    def _column_of_field(self, name: str) -> Column:
        return OwnColumn(self, name, self._fields[name])

    @functools.cached_property
    def _side_columns(self) -> ColumnsByName:
        return ColumnsByName()

    def _make_side_column(self, name: str) -> Column | None:
        if not isinstance(name, str) or name.startswith("_"):
            return None
        if name == lasting_ids.LASTING_ID:
            return lasting_ids.IdColumn(self)
        values = self.metadata_column(name)
        if all(value is None for value in values):
            return None
        return MetadataColumn(self.source_info.name, name, values, self._starts, self._metadata_corrections)

    def _side_names(self) -> list[str]:
        """The names of the side fields, which the message about an unknown field lists."""
        names = list(self.episode_metadata(0)) if len(self._lengths) else []
        for shown in self._sources_shown[:1]:
            names += shown._side_names()
        return list(dict.fromkeys(names))

    @property
    def _usual_fields(self) -> dict[str, Field]:
        """The fields that are read when none are named."""
        return {name: field for name, field in self.fields.items() if name not in self.source_info.named_only}

    def _read_by_column(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Reads any column. Unlike `read` it knows the side fields, and what a subclass returns has been checked."""
        column = self._readable_column(name)
        if not len(rows):
            return empty_rows(column.field, 0)
        with self._wording_faults(name, rows):
            return column.read(rows)

    def _image_files_of(self, name: str, rows: np.ndarray) -> list[ImageFile] | None:
        with self._wording_faults(name, rows):
            return self._readable_column(name).image_files(rows)

    def _file_of_row(self, name: str, row: int) -> str:
        """The file that holds one step of a field, or else its dataset's name."""
        (part,) = self._column_of(name).located(np.array([row]))
        return str(part.column.file_of(int(part.rows[0])) or self.source_info.name)

    def _wording_faults(self, name: str, rows: np.ndarray) -> contextlib.AbstractContextManager[None]:
        """Turns a RowFault among these rows of a field into the error that users see."""
        return faults.wording(self.source_info.name, self._starts, name, rows)

    def _dataset_roots(self) -> Sequence[Location]:
        """The places that hold the dataset's files, as far as they are known."""
        roots: list[Location] = []
        for shown in self._sources_shown:
            roots += shown._dataset_roots()
        return roots

    def _has_writers(self) -> bool:
        """Whether it shows a store that episodes may be added to at any moment."""
        return any(shown._has_writers() for shown in self._sources_shown)

    def _own_corrections(self) -> list[Correction]:
        """The mended defaults that change which episodes or steps there are."""
        found = []
        for shown in self._sources_shown:
            found += shown._own_corrections()
        return found

    def _metadata_corrections(self, key: str) -> list[Correction]:
        """The mended defaults that change a key of the metadata."""
        found = []
        for shown in self._sources_shown:
            found += shown._metadata_corrections(key)
        return found

    def _metadata_of_episodes(self, episodes: np.ndarray) -> Iterator[dict[str, Any]]:
        """`episode_metadata` of each of these in turn. A source that can read many at once does so."""
        for episode in episodes.tolist():
            yield self.episode_metadata(episode)

    def _all_metadata(self, episode: int) -> dict[str, Any]:
        """The metadata that conversion keeps. It includes the keys that start with `_`, which only recipes need."""
        return self.episode_metadata(episode)

    def _lasting_ids(self, episodes: Sequence[int]) -> list[str]:
        """A source that shows other sources asks those."""
        return self._own_ids.of(self, episodes)

    @functools.cached_property
    def _own_ids(self) -> lasting_ids.OwnIds:
        return lasting_ids.OwnIds(self)

    def _episode_facts(self) -> list[lasting_ids.Facts]:
        """What the lasting ids need of each episode's metadata."""
        return [lasting_ids.facts_in(self._all_metadata(episode)) for episode in range(len(self._lengths))]

    def _recording_numbers(self) -> np.ndarray:
        """A number for each episode, which the parts of one recording share. Splits keep those together."""
        return np.arange(len(self._lengths))

    def _check(self, episode: int) -> list[str]:
        """Faults that reading tolerates, but that validation should mention."""
        return []

    def _episode_number(self, episode: int) -> int:
        count = len(self._lengths)
        if not -count <= operator.index(episode) < count:
            raise IndexError(f"Episode {episode} is outside {self.source_info.name}, which has {count} episodes.")
        return int(episode) % count

    def _rows_of_episode(self, episode: int) -> np.ndarray:
        return np.arange(self._starts[episode], self._starts[episode + 1])

    def _checked_rows(self, rows: np.ndarray) -> np.ndarray:
        rows = np.asarray(rows, np.int64)
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(self):
            raise IndexError(
                f"Rows {rows.min()} to {rows.max()} are outside {self.source_info.name}, which has {len(self)}."
            )
        return rows
