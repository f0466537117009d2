"""The base of the Grain datasets that work on many indices at once."""

import abc
import operator
import sys
from typing import Any

import grain
import numpy as np

ENDLESS = sys.maxsize


class Stage(grain.MapDataset):
    """A `grain.MapDataset` with one vectorised method. A single element is a batch of one."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def __len__(self) -> int:
        return self._length

    @abc.abstractmethod
    def take(self, indices: np.ndarray) -> Any:
        """The elements at int64 indices: an array, or a tuple or dict of them."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        # As Grain's own datasets do, this wraps: `repeat` asks for indices past the end.
        return row_of(self.take(np.array([operator.index(index) % self._length])), 0)


def row_of(tree: Any, row: int) -> Any:
    if isinstance(tree, dict):
        return {key: row_of(value, row) for key, value in tree.items()}
    return tuple(row_of(value, row) for value in tree) if isinstance(tree, tuple) else tree[row]
