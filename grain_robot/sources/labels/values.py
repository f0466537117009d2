"""The values of one joined column. Bad content raises ValueError."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from grain_robot.core.field import Field
from grain_robot.core.rows import block_of
from grain_robot.errors import unknown
from grain_robot.sources.labels.cells import Cells


def type_holding(dtype: np.dtype, fill: Any) -> np.dtype:
    """A type of whole numbers or flags, or a wider one if it cannot hold the fill."""
    with np.errstate(invalid="ignore"):
        if np.array(fill).astype(dtype) == fill:
            return dtype
    return np.dtype(np.float64 if isinstance(fill, float | np.floating) else np.int64)


def require_columns_of(fill: Any, columns: Collection[str]) -> None:
    if isinstance(fill, Mapping) and (strays := sorted(fill.keys() - set(columns))):
        raise ValueError(f"fill is for a column that it lacks. {unknown('column', strays[0], columns)}".rstrip("."))


@dataclasses.dataclass
class Labels:
    """One joined column, with a value for each row of a source, each episode, or each piece between `edges`."""

    values: np.ndarray
    texts: np.ndarray | None  # If there are any, `values` are numbers into them.
    is_by_step: bool
    edges: np.ndarray | None = None  # The first row of each segment, and of each gap between segments.

    @property
    def field(self) -> Field:
        return Field(self.values.shape[1:], self.values.dtype if self.texts is None else str)

    def read(self, starts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        firsts = starts if self.edges is None else self.edges
        values = self.values.take(rows if self.is_by_step else block_of(firsts, rows), axis=0)
        return values if self.texts is None else self.texts[values]


class Gathered:
    """One column, whose cells are put at their places as the pieces of its table come."""

    def __init__(self, size: int, first: Cells) -> None:
        self.values = np.zeros((size, *first.values.shape[1:]), first.values.dtype if first.texts is None else np.int32)
        self.texts: dict[str, int] | None = None if first.texts is None else {"": 0}
        self.is_empty: np.ndarray | None = None

    def put(self, name: str, places: np.ndarray, cells: Cells, used: np.ndarray) -> None:
        values = cells.values[used]
        if values.shape[1:] != self.values.shape[1:] or (cells.texts is None) != (self.texts is None):
            raise ValueError(f"the rows of {name!r} differ in shape or type")
        if self.texts is not None and cells.texts is not None:
            values = np.array([self.texts.setdefault(text, len(self.texts)) for text in cells.texts], np.int32)[values]
        self.values = self.values.astype(np.result_type(self.values, values), copy=False)
        self.values[places] = values
        if cells.is_empty is not None:
            self.is_empty = np.zeros(len(self.values), bool) if self.is_empty is None else self.is_empty
            self.is_empty[places] = cells.is_empty[used]

    def fill(self, name: str, lacking: np.ndarray, value: Any, is_own: bool) -> None:
        """Fills the cells that are lacking. A number that is not this column's own fill leaves text empty."""
        if self.texts is not None:
            if is_own and not isinstance(value, str):
                raise ValueError(f"{name!r} is text, so its fill cannot be {value!r}")
            self.values[lacking] = self.texts.setdefault(value, len(self.texts)) if isinstance(value, str) else 0
            return
        if isinstance(value, str):
            raise ValueError(f"{name!r} holds numbers, so its fill cannot be {value!r}; give fill as a dict by column")
        if self.values.dtype.kind != "f":  # The type is widened even if no cell is lacking, so it is predictable.
            self.values = self.values.astype(type_holding(self.values.dtype, value), copy=False)
        self.values[lacking] = value
