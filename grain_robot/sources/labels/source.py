"""A source with joined labels as fields."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from grain_robot.sources import access
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.labels.joining import Labels
from grain_robot.sources.views import SourceView


class LabelledSource(SourceView):
    """A label takes the place of a field of the same name."""

    def __init__(self, inner: EpisodeSource, labels: Mapping[str, Labels]) -> None:
        super().__init__(inner)
        self._labels, info = labels, self.source_info
        self._fields |= {name: each.field for name, each in labels.items()}
        self.source_info = dataclasses.replace(
            info,
            absent={name: each for name, each in info.absent.items() if name not in labels},
            missing={name: each for name, each in info.missing.items() if name not in labels},
            named_only=info.named_only.difference(labels),
        )

    def _is_unchanged(self, field: str) -> bool:
        return field not in self._labels

    def read(self, field: str, rows: np.ndarray) -> np.ndarray:
        if field in self._labels:
            return self._labels[field].read(self._starts, rows)
        return access.read_unchecked(self._inner, field, rows)
