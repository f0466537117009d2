"""The base of the Grain datasets that work on many indices at once."""

import abc
import operator
import sys
from collections.abc import Sequence
from typing import Any

import grain
import numpy as np

from grain_robot.errors import ConfigError

ENDLESS = sys.maxsize
LAST_POSITION = 1 << 62  # A stream that is longer than this counts as endless.


def checked_indices(positions: Any, length: int) -> np.ndarray:
    """A user's positions. Negative ones count from the end, and those past it go on into later epochs, as in Grain."""
    indices = np.asarray(positions)
    if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu":
        raise ConfigError(f"positions must be a list of one or more integers, not {positions!r:.80}.")
    if not length:
        raise IndexError("This dataset is empty.")
    indices = indices.astype(np.int64)
    return np.where(indices < 0, indices % length, indices)


class Stage(grain.MapDataset):
    """A `grain.MapDataset` with one vectorised method. A single element is a batch of one."""

    def __init__(self, length: int, parents: Sequence[grain.MapDataset] = ()) -> None:
        super().__init__(parents)
        self._length = length

    def __len__(self) -> int:
        return self._length

    @abc.abstractmethod
    def take(self, indices: np.ndarray) -> Any:
        """The elements at int64 indices: an array, or a tuple or dict of them."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        found = self.take(np.array([operator.index(index) % self._length]))
        return tuple(each[0] for each in found) if isinstance(found, tuple) else found[0]
