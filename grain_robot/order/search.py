"""Searching a sorted array that is far larger than the processor's caches."""

import numpy as np

_BLOCK = 16
_SMALLEST = 1 << 17  # A shorter array stays in the caches.
_MOST_VALUES = 1 << 14  # So many come only from a pass over all anchors, in order, where the plain search is fast.


class Search:
    """A plain binary search misses the caches at each of its last dozen steps. This reads a few short blocks."""

    def __init__(self, ascending: np.ndarray) -> None:
        self._values = ascending
        self._coarser = Search(ascending[_BLOCK - 1 :: _BLOCK].copy()) if len(ascending) > _SMALLEST else None

    def count_up_to(self, values: np.ndarray) -> np.ndarray:
        """For each value, the number of entries that are no greater."""
        if self._coarser is None or values.size > _MOST_VALUES:
            return np.searchsorted(self._values, values, side="right")
        firsts = self._coarser.count_up_to(values) * _BLOCK
        blocks = self._values.take(firsts[..., None] + np.arange(_BLOCK), mode="clip")
        return np.minimum(firsts + (blocks <= values[..., None]).sum(axis=-1), len(self._values))
