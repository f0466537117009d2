"""Finds the position of a batch that the loop hands back."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from grain_robot.core.tree import Flat
from grain_robot.errors import StateError

_REMEMBERED = 64
_ORIGIN = ("dataset", "episode", "step")


class _Delivered(NamedTuple):
    start: int
    valid: Any  # The very array that the loop got.
    origin: np.ndarray  # `[3, slots]`


class RecentBatches:
    """A batch is known by its `valid` array or, once it has been copied, by the anchors in its `origin`."""

    def __init__(self, slots: np.ndarray, batch_size: int) -> None:
        self._slots, self._batch_size = slots, batch_size
        self._delivered: collections.deque[_Delivered] = collections.deque(maxlen=_REMEMBERED)

    def add(self, start: int, read: Flat, batch: Mapping[str, Any]) -> None:
        origin = np.array([read[f"origin/{name}"] for name in _ORIGIN])
        self._delivered.append(_Delivered(start, batch["valid"], origin))

    def start_of(self, batch: Any) -> int:
        given = batch if isinstance(batch, Mapping) else {}
        for each in reversed(self._delivered):
            if given.get("valid") is each.valid:
                return each.start
        origin = given.get("origin")
        starts = set()
        if isinstance(origin, Mapping) and all(name in origin for name in _ORIGIN):
            local = [self._local(origin[name]) for name in _ORIGIN]
            starts = {each.start for each in self._delivered if all(map(np.array_equal, local, each.origin))}
        if not starts:
            raise StateError(
                f"That is not one of the last {_REMEMBERED} batches that this iterator returned, or it has lost its "
                "`origin`."
            )
        if len(starts) > 1:
            raise StateError(
                f"This copy of a batch fits the positions {sorted(starts)}, which have the same anchors. Pass the "
                "batch as the iterator returned it, or call get_state() right after each next()."
            )
        return starts.pop()

    def _local(self, values: Any) -> np.ndarray:
        """This process's slots of one key."""
        if isinstance(values, jax.Array) and not values.is_fully_addressable:
            shards = {shard.index[0].start or 0: shard.data for shard in values.addressable_shards}
            values = np.concatenate([shards[start] for start in sorted(shards)])
        flat = np.asarray(values).ravel()  # A loop may have folded it, as for pmap.
        return flat[self._slots] if len(flat) == self._batch_size else flat
