"""A source with joined labels as fields."""

from collections.abc import Mapping

import numpy as np

from grain_robot.core.rows import block_of
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.column import Column
from grain_robot.sources.labels.values import Labels
from grain_robot.sources.views import SourceView


class LabelColumn(Column):
    def __init__(self, labels: Labels, starts: np.ndarray) -> None:
        """`starts` are the first rows of the episodes."""
        self.field = labels.field
        self._labels = labels
        self._starts = starts

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self._labels.read(self._starts, rows).astype(self.field.dtype, copy=False)

    def segment_marks(self, rows: np.ndarray) -> np.ndarray:
        """Neighbouring segments stay apart even if they have the same label."""
        return self.read(rows) if self._labels.edges is None else block_of(self._labels.edges, rows)


class LabelledSource(SourceView):
    """A label takes the place of a field of the same name."""

    def __init__(self, inner: EpisodeSource, labels: Mapping[str, Labels]) -> None:
        super().__init__(inner)
        self._labels = labels
        self._fields |= {name: column.field for name, column in labels.items()}
        info = self.source_info
        self._set_info(
            absent={name: entry for name, entry in info.absent.items() if name not in labels},
            missing={name: reasons for name, reasons in info.missing.items() if name not in labels},
            named_only=info.named_only.difference(labels),
        )

    def _make_column(self, name: str) -> Column:
        if name in self._labels:
            return LabelColumn(self._labels[name], self._starts)
        return super()._make_column(name)
