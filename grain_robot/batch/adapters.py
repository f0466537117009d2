"""Turns whatever a user lists in `transforms` into one of our transforms, so that the rest calls them all alike."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np

from grain_robot.batch.base import BatchStage, RandomTransform, Transform, default_draw_name
from grain_robot.core.randomness import Keys
from grain_robot.core.tree import Flat, batch_size_of, checked_batch, nest
from grain_robot.errors import ConfigError, abridged

_log = logging.getLogger("grain_robot")


@runtime_checkable
class MapLike(Protocol):
    def map(self, element: Any) -> Any: ...


@runtime_checkable
class RandomMapLike(Protocol):
    def random_map(self, element: Any, rng: np.random.Generator) -> Any: ...


def as_batch_stage(transform: Any) -> BatchStage:
    if isinstance(transform, BatchStage):
        return transform
    if isinstance(transform, type):
        raise ConfigError(f"{transform!r} in `transforms` is a class. List an instance: {transform.__name__}(...).")
    if isinstance(transform, RandomMapLike):
        return GrainRandomMap(transform)
    if isinstance(transform, MapLike):
        return GrainMap(transform)
    if callable(transform):
        return BatchFunction(transform)
    raise ConfigError(
        f"{transform!r} in `transforms` is not a transform or function. Filters go in `filters`, and derived fields in "
        "`derived`: nothing is dropped from a batch."
    )


def label_of(stage: object) -> str:
    """A stage's name, without any memory address, so that it is the same in every process."""
    stage = stage.wrapped if isinstance(stage, _Adapter) else stage
    key = getattr(stage, "key", None)
    name = getattr(stage, "__name__", type(stage).__name__)
    return f"{name}({key!r})" if isinstance(key, str) else name


def generators(random_keys: Keys) -> list[np.random.Generator]:
    """A generator for each sample. With one for the whole batch, a sample's draws would depend on its neighbours."""
    return [np.random.Generator(np.random.Philox(value)) for value in random_keys._values.tolist()]


@dataclasses.dataclass(frozen=True, repr=False)
class _Adapter:
    wrapped: Any

    def __repr__(self) -> str:
        return repr(self.wrapped)


class BatchFunction(_Adapter, Transform):
    """A function of a nested batch."""

    def apply(self, batch: Flat) -> Flat:
        return self.wrapped(nest(batch))


class GrainMap(_Adapter, Transform):
    """A plain Grain `Map`. In `transforms` it gets a whole batch, though it may have been written for one sample."""

    def apply(self, batch: Flat) -> Flat:
        return self.wrapped.map(nest(batch))

    def refuse_if_samples_interact(self, batch: Flat) -> None:
        def run(part: slice) -> Flat:
            own = {key: value[part].copy() for key, value in batch.items()}
            return checked_batch(self, self.apply(dict(own)), batch_size_of(own))

        def tried(*parts: slice) -> list[tuple[slice, Flat]]:
            results = []
            for part in parts:
                try:
                    results.append((part, run(part)))
                except Exception as error:  # It may need a larger batch. If it fails at any size, the loader says so.
                    failures.append(error)
            return results

        failures: list[Exception] = []
        size = batch_size_of(batch)
        wholes = tried(slice(None), slice(None))
        if failures and isinstance(failures[0], ConfigError):
            raise failures[0]
        parts = tried(*(slice(index, index + 1) for index in range(size))) or tried(
            slice(size // 2), slice(size // 2, None)
        )
        if len(wholes) < 2 or not parts:
            _log.warning(
                "%r failed on a small batch (%r), so it is not checked for treating each sample alone.",
                self,
                failures[0],
            )
            return
        (_, together), (_, again) = wholes
        if _differing_keys(together, again):
            _log.warning("%r gives other results each time, so a run cannot resume exactly. Use a RandomMap.", self)
            return
        for part, found in parts:
            if keys := _differing_keys({key: value[part] for key, value in together.items()}, found):
                raise ConfigError(
                    f"{self!r} gives a sample other values of {abridged(keys)} alone than in a batch, so its results "
                    "would depend on the number of hosts. A Map in `transforms` gets whole batches; to call it on each "
                    "sample, list gr.transforms.PerSample(transform.map) instead."
                )


class GrainRandomMap(_Adapter, RandomTransform):
    """A plain Grain `RandomMap`, which gets batches of one sample, each with its own generator."""

    def apply(self, batch: Flat, keys: Keys) -> Flat:
        results = []
        for index, generator in enumerate(generators(keys)):
            one = nest({key: value[index : index + 1] for key, value in batch.items()})
            results.append(checked_batch(self, self.wrapped.random_map(one, generator), 1))
        return {key: np.concatenate([each[key] for each in results]) for key in results[0]}

    def draw_name(self) -> str:
        return draw_name_of(self.wrapped)


def draw_name_of(transform: object) -> str:
    """A plain Grain `RandomMap` may name its draws with the same method as a `RandomTransform`."""
    own: Callable[[], str] | None = getattr(transform, "draw_name", None)
    return own() if callable(own) else default_draw_name(transform)


def _differing_keys(one: Flat, other: Flat) -> list[str]:
    def agree(first: np.ndarray, second: np.ndarray) -> bool:
        if first.shape != second.shape or first.dtype.kind != "f" or second.dtype.kind != "f":
            return np.array_equal(first, second)
        # A matrix product rounds differently for another number of samples.
        tolerance = max(1e-5, 4 * float(np.finfo(first.dtype).eps))
        largest = np.abs(first[np.isfinite(first)]).max(initial=0)
        return np.allclose(first, second, rtol=0, atol=tolerance * largest, equal_nan=True)

    return sorted(
        key for key in {*one, *other} if key not in one or key not in other or not agree(one[key], other[key])
    )
