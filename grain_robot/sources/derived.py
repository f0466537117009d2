"""A source with one field that is computed from whole episodes."""

from typing import TYPE_CHECKING, Any

import numpy as np

from grain_robot.core.field import Field
from grain_robot.errors import ConfigError
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.cache import BlockColumn
from grain_robot.sources.frames import FrameSink

if TYPE_CHECKING:
    from grain_robot.episodes.derive import Derivation


class DerivedSource(EpisodeSource):
    """A source with one field added or replaced."""

    def __init__(self, inner: EpisodeSource, derivation: "Derivation", example: int) -> None:
        """The episode `example` shows the field's shape and type."""
        super().__init__(inner.fields, inner.episode_lengths, inner.fps, inner._name)
        self._inner, self._derivation, self._example = inner, derivation, example
        self._format, self._remote = inner._format, inner._remote
        self._absent, self._lost, self._videos = inner._absent, inner._lost, inner._videos
        self._output, self._inputs = derivation._signature()
        first = self._compute(example)
        self._fields[self._output] = Field(first.shape[1:], first.dtype)
        self._column = BlockColumn(self._fields[self._output], self._starts, self._checked)

    def __reduce__(self) -> tuple[Any, ...]:
        return DerivedSource, (self._inner, self._derivation, self._example)

    def _compute(self, episode: int) -> np.ndarray:
        rows = self._episode_rows(episode)
        values = np.asarray(self._derivation._compute(*(self._inner._read(name, rows) for name in self._inputs)))
        if values.shape[:1] != rows.shape:
            raise ConfigError(
                f"Deriving {self._output!r} gave {values.shape} for the {len(rows)} steps of episode {episode}."
            )
        return values

    def _checked(self, episode: int, _: int) -> np.ndarray:
        values, field = self._compute(episode), self._fields[self._output]
        if Field(values.shape[1:], values.dtype) != field:
            raise ConfigError(
                f"Deriving {self._output!r} gave {field}, then {values.dtype}{values.shape[1:]} in episode {episode}."
            )
        return values.astype(field.dtype, copy=False)

    def read(self, field: str, rows: np.ndarray) -> np.ndarray:
        return self._column.read(rows) if field == self._output else self._inner.read(field, rows)

    def _frames(self, name: str, rows: np.ndarray, sink: FrameSink) -> None:
        self._inner._frames(name, rows, sink)

    def episode_metadata(self, episode: int) -> dict[str, Any]:
        return self._inner.episode_metadata(episode)

    def _metadata_values(self, key: str) -> list[Any]:
        return self._inner._metadata_values(key)
