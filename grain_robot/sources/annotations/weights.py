"""A source whose field of weights has been brought up to date from a folder of annotations."""

import numpy as np

from grain_robot.core.field import Field, is_float
from grain_robot.sources.annotations.folder import Annotations
from grain_robot.sources.annotations.layout import NO_ROW
from grain_robot.sources.annotations.source import AnnotatedSource, JoinedColumn
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.column import Column, RowFault
from grain_robot.sources.views import SourceView


class ReweightedSource(SourceView):
    """Episodes keep coming while others are scored, so a step that the folder has no row for keeps its own value."""

    def __init__(self, inner: EpisodeSource, annotations: Annotations, name: str) -> None:
        """Raises ValueError for a folder that does not fit. Whole numbers become float64."""
        super().__init__(inner)
        own = inner._readable_column(name).field
        scored = annotations.layout.fields[name]
        if scored.shape not in ((), (1,)) or scored.dtype.hasobject != own.dtype.hasobject:
            raise ValueError(f"its {name!r} is {scored}, and the dataset's is {own}")
        self._name = name
        self._annotated = AnnotatedSource(inner, annotations, None, np.zeros(len(inner.episode_lengths), bool))
        self._fields[name] = own if is_float(own.dtype) or own.dtype.hasobject else Field(own.shape, np.float64)

    def _make_column(self, name: str) -> Column:
        if name != self._name:
            return super()._make_column(name)
        return _Overlaid(self._fields[name], self._inner._column_of(name), JoinedColumn(self._annotated, name))


class _Overlaid(Column):
    def __init__(self, field: Field, own: Column, scored: JoinedColumn) -> None:
        self.field = field
        self._own = own
        self._scored = scored

    def read(self, rows: np.ndarray) -> np.ndarray:
        values = self._own.read(rows).astype(self.field.dtype)
        places = np.flatnonzero(self._scored.rows_in_folder(rows) != NO_ROW)
        if len(places):
            try:
                values[places] = self._scored.read(rows[places]).reshape(len(places), *self.field.shape)
            except RowFault as fault:
                raise fault.among(places) from None
        return values
