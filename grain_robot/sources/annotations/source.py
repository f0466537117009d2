"""A source with the columns of a folder of annotations as fields."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from grain_robot.core.field import Field, is_float
from grain_robot.core.rows import block_of
from grain_robot.errors import ConfigError
from grain_robot.sources.annotations.folder import Annotations
from grain_robot.sources.annotations.layout import NO_ROW
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.column import Column, RowFault
from grain_robot.sources.labels.values import require_columns_of, type_holding
from grain_robot.sources.lasting_ids import ids_of
from grain_robot.sources.views import SourceView

_REMEDY = "Annotate with a config that has an anchor at every step that is read, or give Join a `fill`."


class AnnotatedSource(SourceView):
    """A column takes the place of a field of the same name."""

    def __init__(self, inner: EpisodeSource, annotations: Annotations, fill: Any, is_needed: np.ndarray) -> None:
        """Raises ValueError for other data.

        `fill` is None, one value, or a value for each of some columns. `is_needed` marks the episodes that samples may
        come from. A filter or sampler may still look at the others, and finds zeros where they have no rows.
        """
        super().__init__(inner)
        steps = annotations.layout.steps
        numbers = steps.find(ids_of(inner), inner.episode_lengths, inner.fps)
        if len(numbers) and (numbers < 0).all() and not _is_cut_from(inner, set(steps.ids)):
            raise ValueError("it was made from other data, and has none of these episodes")
        self._annotations = annotations
        self._is_needed = is_needed
        # From each episode's rows to the folder's places. One that the folder lacks gets places after all of those.
        self._to_places = steps.episode_starts[numbers] - self._starts[:-1]
        stored = annotations.layout.fields
        self._fills = _fills(stored, fill)
        self._fields |= {name: _holding(field, self._fills[name]) for name, field in stored.items()}

        is_left_out = (numbers < 0) | (steps.rows_an_episode()[numbers] == 0)
        reasons = {}
        for episode in np.flatnonzero(is_left_out & is_needed & (self._lengths > 0)).tolist():
            reasons[episode] = f"{annotations.folder} has no rows for {self._label_of_episode(episode)}. {_REMEDY}"
        info = self.source_info
        self._set_info(
            absent={name: entry for name, entry in info.absent.items() if name not in stored},
            missing={**info.missing, **{name: reasons if self._fills[name] is None else {} for name in stored}},
            named_only=info.named_only.difference(stored),
            videos=info.videos.difference(stored),
            dimension_names={name: names for name, names in info.dimension_names.items() if name not in stored},
        )

    def _make_column(self, name: str) -> Column:
        return JoinedColumn(self, name) if name in self._fills else super()._make_column(name)


class JoinedColumn(Column):
    def __init__(self, source: AnnotatedSource, name: str) -> None:
        self.field = source.fields[name]
        self._name = name
        self._dataset = source.source_info.name
        self._annotations = source._annotations
        self._starts = source._starts
        self._to_places = source._to_places
        self._is_needed = source._is_needed
        self._fill = source._fills[name]

    def read(self, rows: np.ndarray) -> np.ndarray:
        own_rows = self.rows_in_folder(rows)
        present = np.flatnonzero(own_rows != NO_ROW)
        if len(present) == len(rows):
            return self._read_stored(own_rows)
        nothing = "" if self.field.kind == "text" else 0
        out = np.full((len(rows), *self.field.shape), nothing if self._fill is None else self._fill, self.field.dtype)
        if len(present):
            try:
                out[present] = self._read_stored(own_rows[present])
            except RowFault as fault:
                raise fault.among(present) from None
        return out

    def rows_in_folder(self, rows: np.ndarray) -> np.ndarray:
        episodes = block_of(self._starts, rows)
        own_rows = self._annotations.layout.steps.rows_at(rows + self._to_places[episodes])
        if self._fill is None and (is_lacking := (own_rows == NO_ROW) & self._is_needed[episodes]).any():
            first = np.argmax(is_lacking)
            step = rows[first] - self._starts[episodes[first]]
            raise ConfigError(
                f"{self._annotations.folder} has no {self._name!r} for episode {episodes[first]}, step {step} of "
                f"{self._dataset}. {_REMEDY}"
            )
        return own_rows

    def _read_stored(self, own_rows: np.ndarray) -> np.ndarray:
        values, blanks = self._annotations.read(self._name, own_rows)
        values = values.astype(self.field.dtype, copy=False)
        if len(blanks):
            if self._fill is None:
                cause = ValueError("the sample was damaged when it was annotated; give Join a `fill`")
                raise RowFault(int(blanks[0]), str(self._annotations.folder), cause)
            values[blanks] = self._fill
        return values


def _is_cut_from(source: EpisodeSource, ids: set[str]) -> bool:
    """Whether a source shows a part of a dataset that has some of these episodes, such as another split."""
    return any(ids.intersection(ids_of(shown)) or _is_cut_from(shown, ids) for shown in source._sources_shown)


def _fills(fields: Mapping[str, Field], fill: Any) -> dict[str, Any]:
    """Each column's fill, or None. As in a table, a number that is not a column's own fill leaves text empty."""
    require_columns_of(fill, fields)
    is_by_column = isinstance(fill, Mapping)
    fills = {}
    for name, field in fields.items():
        value = fill.get(name) if is_by_column else fill
        if value is not None and (field.kind == "text") != isinstance(value, str):
            if is_by_column or field.kind != "text":
                raise ValueError(f"{name!r} is {field}, so its fill cannot be {value!r}; give fill as a dict by column")
            value = ""
        fills[name] = value
    return fills


def _holding(field: Field, fill: Any) -> Field:
    """The field, with a wider type if its own cannot hold the fill."""
    if fill is None or field.kind == "text" or is_float(field.dtype):
        return field
    return Field(field.shape, type_holding(field.dtype, fill))
