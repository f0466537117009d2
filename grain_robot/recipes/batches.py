"""The Grain dataset that `chain.batch(n)` returns."""

import operator
from typing import Any

import grain
import numpy as np

from grain_robot import threads
from grain_robot.batch.base import BatchStage, is_built_in, overrides_with_spec
from grain_robot.core.spec import OWN_KEYS, array_specs
from grain_robot.core.stage import ENDLESS, Stage, checked_indices
from grain_robot.readers.base import Reader

_MOST_BATCHES_AHEAD = 4


class Batches(Stage):
    """A chain in batches. As in Grain, the last one of a finite chain is short unless it is dropped."""

    def __init__(self, chain: Any, size: int, drop_remainder: bool) -> None:
        """`chain` is a `Chain`, whose file imports this one."""
        whole, rest = divmod(len(chain), size)
        self._chain = chain
        self._size = size
        self._drop_remainder = drop_remainder
        self._is_even = drop_remainder or not rest or len(chain) == ENDLESS
        super().__init__(whole if drop_remainder or not rest else whole + 1, [chain])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        epoch, number = divmod(int(checked_indices([operator.index(index)], len(self))[0]), len(self))
        start = number * self._size
        stop = min((number + 1) * self._size, len(self._chain))
        return self._chain.take(np.arange(start, stop) + epoch * len(self._chain))

    def take(self, positions: Any) -> Any:
        """The batches with these numbers, stacked."""
        import jax  # A helper process imports this file, and has no JAX.

        batches = [self[number] for number in checked_indices(positions, len(self)).tolist()]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *batches)

    def _before_batching(self, transform: Any) -> bool:
        """Whether a stage can move in front of the batching, where it knows the spec, and still give the same."""
        if not isinstance(transform, BatchStage) or not is_built_in(transform) or not overrides_with_spec(transform):
            return isinstance(transform, Reader)
        return OWN_KEYS.keys() <= transform.with_spec(self._chain._pipeline.spec)[1].keys()

    def map(self, transform: Any) -> grain.MapDataset:
        if self._before_batching(transform):
            return self._chain.map(transform).batch(self._size, drop_remainder=self._drop_remainder)
        return super().map(transform)

    def random_map(self, transform: Any, *, seed: int | None = None) -> grain.MapDataset:
        if self._before_batching(transform):
            return self._chain.random_map(transform, seed=seed).batch(self._size, drop_remainder=self._drop_remainder)
        return super().random_map(transform, seed=seed)

    def to_iter_dataset(self, read_options: Any = None, *, allow_nones: bool = False) -> grain.IterDataset:
        """By default only a few batches are built ahead, where Grain would build 500."""
        count = min(threads.usable_cores(), _MOST_BATCHES_AHEAD)
        return super().to_iter_dataset(read_options or grain.ReadOptions(count, count + 1), allow_nones=allow_nones)

    @property
    def _element_spec(self) -> Any:
        return array_specs(self._chain._pipeline.spec, self._size if self._is_even else None)

    def __str__(self) -> str:
        return f"batch({self._size}{', drop_remainder=True' if self._drop_remainder else ''})"

    def __repr__(self) -> str:
        return f"{self._chain!r}.{self}"
