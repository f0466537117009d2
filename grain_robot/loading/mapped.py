"""`loader.map(...)`: Grain's own operator, with the spec handed on from one of our transforms to the next."""

import functools
from collections.abc import Callable
from typing import Any

import grain

from grain_robot.batch.adapters import MapLike
from grain_robot.batch.base import BatchStage, declares_its_output
from grain_robot.core.spec import Spec
from grain_robot.errors import without_stopping


def map_batches(batches: grain.IterDataset, spec: Callable[[], Spec], transform: Any) -> grain.IterDataset:
    if not isinstance(transform, BatchStage):
        return grain.IterDataset.map(batches, _Guarded(transform))
    if not declares_its_output(transform):
        return grain.IterDataset.map(batches, transform)
    bound, described = transform.with_spec(spec())
    return _Described(grain.IterDataset.map(batches, bound), described)


class _Guarded(grain.transforms.Map):
    """A user's function or Grain `Map`, whose StopIteration does not end the run."""

    def __init__(self, transform: Any) -> None:
        self._transform = transform
        if (output_spec := getattr(transform, "output_spec", None)) is not None:
            self.output_spec = output_spec
        function = transform.map if isinstance(transform, MapLike) else transform
        self._function = functools.partial(without_stopping, function)

    def map(self, element: Any) -> Any:
        return self._function(element)

    def __repr__(self) -> str:
        return repr(self._transform)


class _Described(grain.IterDataset):
    def __init__(self, batches: grain.IterDataset, spec: Spec) -> None:
        super().__init__(batches)
        self._spec = spec

    def map(self, transform: Any) -> grain.IterDataset:
        return map_batches(self, lambda: self._spec, transform)

    def __iter__(self) -> grain.DatasetIterator:
        return iter(self._parent)

    @property
    def _element_spec(self) -> Any:
        return self._parent._element_spec

    def __str__(self) -> str:
        return str(self._parent)
