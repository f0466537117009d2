"""The bases of the sources that are made of columns: views, lists and all the built-in formats."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from grain_robot.codecs.sink import FrameSink
from grain_robot.core.field import empty_rows
from grain_robot.sources import frames, own
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.column import Column, ColumnsByName
from grain_robot.storage.location import Location


class ColumnSource(EpisodeSource):
    """Implements the public ways of reading over `_make_column`."""

    @abc.abstractmethod
    def _make_column(self, name: str) -> Column:
        """The column of one of `fields`. It is made when it is first needed, and then kept."""

    @functools.cached_property
    def _made_columns(self) -> ColumnsByName:
        return ColumnsByName()

    def _plain_column(self, name: str) -> Column:
        """A column without what a subclass overrides, so that an override can call `super()`."""
        if name not in self._fields or name in self.source_info.absent:
            return self._readable_column(name)
        return self._made_columns.get(name) or self._made_columns.setdefault(name, self._make_column(name))

    def _column_of_field(self, name: str) -> Column:
        return own.adapted(self, name, self._plain_column(name))

    def read(self, field: str, rows: np.ndarray) -> np.ndarray:
        column = self._plain_column(field)
        rows = self._checked_rows(rows)
        if not len(rows):
            return empty_rows(column.field, 0)
        with self._wording_faults(field, rows):
            return column.read(rows)

    def read_frames(self, field: str, rows: np.ndarray, sink: FrameSink) -> None:
        # A user may pass a sink of their own, which has only the public methods.
        if own.changes_values(self) or not isinstance(sink, FrameSink) or not len(rows):
            super().read_frames(field, rows, sink)
            return
        rows = self._checked_rows(rows)
        with self._wording_faults(field, rows):
            frames.fill(self._plain_column(field), rows, sink)

    def read_encoded(self, field: str, rows: np.ndarray) -> list[bytes] | None:
        if own.changes_values(self):
            return None
        column = self._plain_column(field)
        rows = self._checked_rows(rows)
        with self._wording_faults(field, rows):
            files = column.image_files(rows) if len(rows) else []
        return None if files is None else [file.data for file in files]

    def _set_info(self, **changes: Any) -> None:
        self.source_info = dataclasses.replace(self.source_info, **changes)


class StoredSource(ColumnSource):
    """A dataset in one of the built-in formats."""

    _identity: str  # A digest of the files. A copy of this source in another process must find the same one.
    _root: Location

    def _dataset_roots(self) -> Sequence[Location]:
        return [self._root]
