"""Side labels: the columns of a user's table, or of a folder of annotations, as fields."""

import dataclasses
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot import arguments
from grain_robot.core.corrections import Correction
from grain_robot.episodes.derive import Derivation
from grain_robot.errors import ConfigError, DatasetError, describe
from grain_robot.sources.annotations.folder import Annotations
from grain_robot.sources.annotations.layout import LAYOUT
from grain_robot.sources.annotations.manifest import local_folder
from grain_robot.sources.annotations.source import AnnotatedSource
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.labels import joining, names
from grain_robot.sources.labels.csv_table import CsvTable
from grain_robot.sources.labels.frames import FRAME_INDEX, own_frames
from grain_robot.sources.labels.source import LabelledSource
from grain_robot.sources.labels.stored import join_file, open_table
from grain_robot.sources.labels.tables import DictTable, Table
from grain_robot.storage import documents
from grain_robot.storage.location import Location, PathLike
from grain_robot.storage.paths import locate

_BY_FRAME_INDEX = Correction(
    "join_by_frame_index",
    "T.Join matches a column frame_index with the dataset's own frame_index, and not with a row's place.",
    "that column's name to `step`",
)
_SEGMENTS = Correction(
    "join_segments",
    "T.Join takes the columns start and end for the steps that a row labels, and not for labels of a whole episode.",
    "other names for those columns",
)
_ZEROS_KEPT = Correction(
    "join_keeps_zeros",
    "T.Join reads a CSV column with cells such as 007 as text, and not as numbers.",
    "those cells to plain numbers, such as 7",
)


@dataclasses.dataclass(frozen=True, eq=False)
class Join(Derivation):
    """Adds the columns of a table as fields, such as scores or annotations. It goes in `derived`.

    If the table has a column `step`, which counts from 0, or `frame_index`, which is the dataset's own, each row labels
    one step. With the columns `start` and `end`, it labels the steps from `start` up to, but not including, `end`.
    Otherwise each row labels a whole episode. Two rows for the same place are an error, and so is a name that stands
    for several episodes, such as `demo_0` in several files. Rows for episodes that are not in the dataset, such as
    those of another split, are not used.

    A folder that `gr.annotate` has finished takes no `on`, as its rows name their episodes by lasting ids. Its columns
    are read from the disk as they are needed. One that was made from other data is refused.

    Args:
        table: A local parquet or CSV file, a dict of columns, or a folder of `gr.annotate`.
        on: The column that names each row's episode, or a list of such columns. It has the name of a key of the
            episodes' metadata, such as `file_path`. The column `lasting_id` holds the episode's lasting id instead, and
            the column `episode` its number.
        fill: The value for a missing row or an empty cell, or a dict of such values by column. With None, those are
            errors.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4), "score": 0})
        config.derived = (T.Join({"episode": [0, 3], "score": [0.9, 0.4]}, on="episode", fill=0.0),)
        assert gr.make_loader(config).batch(0)["score"].shape == (32,)
        ```
    """

    table: PathLike | Mapping[str, Any]
    on: str | Sequence[str] | None = None
    fill: Any = None

    def __post_init__(self) -> None:
        if isinstance(self.on, Mapping):
            raise ConfigError("Join's on takes names, not a dict. Give the table's column the name of the metadata.")
        object.__setattr__(self, "on", arguments.reusable(self.on))
        if not self._is_folder and not set(arguments.names("Join's on", self.on)).difference(joining.STEP_COLUMNS):
            raise ConfigError("Join's on must name the column of the episode, such as 'file_path' or 'episode'.")
        if not isinstance(self.table, str | os.PathLike):
            if not hasattr(self.table, "items") or not all(isinstance(name, str) for name, _ in self.table.items()):
                raise ConfigError(f"Join's table must be a file, or a dict of columns, not {self.table!r:.80}.")
            object.__setattr__(self, "table", dict(self.table.items()))
        for each in self.fill.values() if isinstance(self.fill, Mapping) else [self.fill]:
            if not isinstance(each, numbers.Real | np.bool_ | str | None):
                raise ConfigError(f"Join's fill must be a number or text, or a dict of those, not {each!r:.80}.")

    def __repr__(self) -> str:
        return f"Join({self._table_name}, on={self.on!r}, fill={self.fill!r})"

    @property
    def _is_folder(self) -> bool:
        """Whether it is meant to be a folder of annotations, which need not exist yet."""
        return self.on is None and isinstance(self.table, str | os.PathLike) and not os.path.isfile(self.table)

    @property
    def _table_name(self) -> str:
        return f"the columns {list(self.table)}" if isinstance(self.table, Mapping) else os.fspath(self.table)

    def _applied(self, source: EpisodeSource, is_needed: np.ndarray, examples: Sequence[int]) -> EpisodeSource:
        if self.on is None:
            return self._with_annotations(source, is_needed)
        keys = names.episode_keys(source, self._episode_columns)
        ambiguous = names.ambiguous_episodes(source, self._episode_columns, keys)
        file = None if isinstance(self.table, Mapping) else _local(self.table)
        try:
            table = self._opened()
            frames = own_frames(source, is_needed) if _goes_by_frame_index(table) else {}
            episodes = joining.Episodes(
                self._episode_columns, keys, source.episode_lengths, is_needed, ambiguous, frames
            )
            if file is None:
                return LabelledSource(source, joining.join(table, episodes, self.fill))
            return LabelledSource(source, join_file(file.path, episodes, self.fill))
        except DatasetError:
            raise
        except (ValueError, OSError) as error:
            reason = describe(error) if file is None else documents.explain(file, error)
            raise ConfigError(
                f"Cannot join {file or self._table_name} to {source.source_info.name}: {reason}."
            ) from error

    def _with_annotations(self, source: EpisodeSource, is_needed: np.ndarray) -> EpisodeSource:
        folder = local_folder(self._table_name)
        try:
            return AnnotatedSource(source, Annotations(folder), self.fill, is_needed)
        except ValueError as error:
            raise ConfigError(f"Cannot join {folder} to {source.source_info.name}: {describe(error)}.") from error

    @property
    def _episode_columns(self) -> list[str]:
        """A column of steps is joined on whether or not `on` lists it."""
        return [key for key in arguments.as_tuple(self.on) if key not in joining.STEP_COLUMNS]

    def _opened(self) -> Table:
        if isinstance(self.table, Mapping):
            return DictTable(self.table)
        return open_table(_local(self.table).path, self._episode_columns)

    def _corrections(self, source: EpisodeSource) -> list[Correction]:
        if self.on is None:
            return []
        table = self._opened()
        found = []
        if _goes_by_frame_index(table):
            frames = own_frames(source, np.ones(len(source.episode_lengths), bool))
            if any(own is not None for own in frames.values()):
                found.append(_BY_FRAME_INDEX)
        if joining.has_segments(table.names, self._episode_columns):
            found.append(_SEGMENTS)
        if isinstance(table, CsvTable):
            naming = {*map(str.casefold, self._episode_columns), *joining.STEP_COLUMNS}
            if any(name.strip().casefold() not in naming for name in table.zero_padded_columns()):
                found.append(_ZEROS_KEPT)
        return found


def _goes_by_frame_index(table: Table) -> bool:
    return (joining.step_column(table.names) or "").strip().casefold() == FRAME_INDEX


def _local(path: PathLike) -> Location:
    file = locate(path)
    if file.remote:
        raise ConfigError(f"Join reads only local files. Copy {file} to this machine first.")
    if (file / LAYOUT).size() is not None:
        raise ConfigError(f"{file} is a folder of gr.annotate, whose rows name their own episodes. Leave out `on`.")
    return file
