"""The base classes of batch transforms."""

import abc
import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import grain
import numpy as np

from grain_robot.batch.guess import guess_spec
from grain_robot.core.randomness import Keys, keys_at
from grain_robot.core.sample import TrackedSample
from grain_robot.core.spec import ArraySpec, KeySpec, Spec, blank_batch, fitted, without_lost_masks
from grain_robot.core.tree import Flat, as_array, batch_of_one, batch_size_of, flatten, nest, sample_at
from grain_robot.errors import without_stopping


class BatchStage:
    """What `Transform` and `RandomTransform` share. The package runs either one through `call`."""

    def with_spec(self, spec: Spec) -> tuple[Self, Spec]:
        """Takes the spec of the input, and returns the transform to run and the spec of its output.

        Overriding this is optional. It lets a transform refuse a wrong key when the loader is built, and say which of
        its keys are images, windows and masks. Otherwise that is inferred from what the transform does to one sample.
        """
        before = {key: as_array(value) for key, value in blank_batch(spec).items()}
        after = call(self, dict(before), keys_at(0, np.zeros(1, np.int64)))
        return self, guess_spec(flatten(after), spec, before)

    def output_spec(self, input_spec: Mapping[str, Any]) -> dict[str, Any]:
        """The shapes and types that Grain's `get_element_spec` asks of a transform."""
        given = flatten(input_spec)
        size = () if "valid" in given and not given["valid"].shape else next(iter(given.values())).shape[:1]
        blank = {key: np.broadcast_to(np.empty((), v.dtype), (1, *v.shape[len(size) :])) for key, v in given.items()}
        _, spec = self.with_spec(guess_spec(blank))
        return nest({key: ArraySpec((*size, *each.shape), each.dtype) for key, each in spec.items()})


def call(stage: Any, batch: Flat, random_keys: Any) -> Flat:
    return stage.apply(batch, random_keys) if isinstance(stage, RandomTransform) else stage.apply(batch)


def _on_element(
    stage: BatchStage, element: Mapping[str, Any], rng: np.random.Generator | Keys | None
) -> dict[str, Any]:
    flat = flatten(element)
    is_sample = "valid" in flat and not np.ndim(flat["valid"])
    batch = batch_of_one(flat) if is_sample else flat
    if isinstance(rng, np.random.Generator):
        rng = Keys(rng.integers(2**64, size=batch_size_of(batch), dtype="u8"))
    if not isinstance(element, TrackedSample):
        result = call(stage, batch, rng)
        return sample_at(flatten(result), 0) if is_sample else nest(result)
    spec = guess_spec(batch, element.provenance.spec)
    bound, declared = stage.with_spec(spec) if overrides_with_spec(stage) else (stage, spec)
    result = flatten(call(bound, batch, rng))
    provenance = dataclasses.replace(element.provenance, spec=guess_spec(result, declared, batch))
    return TrackedSample(sample_at(result, 0), provenance)


def is_built_in(stage: object) -> bool:
    return type(stage).__module__.startswith("grain_robot.")


def overrides_with_spec(stage: BatchStage) -> bool:
    return type(stage).with_spec is not BatchStage.with_spec


def declares_its_output(stage: BatchStage) -> bool:
    """False also for a subclass that changes `apply` and inherits `with_spec`, which then knows only part of it."""
    nearest = next(each for each in type(stage).__mro__ if vars(each).keys() & {"apply", "with_spec"})
    return overrides_with_spec(stage) and (
        "with_spec" in vars(nearest) or nearest.__module__.startswith("grain_robot.")
    )


class Transform(BatchStage, grain.transforms.Map):
    """A Grain transform of a whole batch, which treats each sample alone and leaves its input as it was.

    Example:
        class Halve(gr.transforms.Transform):
            def apply(self, batch):
                return {**batch, "observation/state": batch["observation/state"] / 2}
    """

    @abc.abstractmethod
    def apply(self, batch: Flat) -> Flat:
        """Maps a flat batch, whose nesting is joined by `/`."""

    def map(self, element: Mapping[str, Any]) -> dict[str, Any]:
        """Maps a nested batch, or one sample, which it knows by its scalar `valid`."""
        return without_stopping(_on_element, self, element, None)


class RandomTransform(BatchStage, grain.transforms.RandomMap):
    """A transform that makes all its random draws from one key for each sample.

    Example:
        class Mirror(gr.transforms.RandomTransform):
            def apply(self, batch, keys):
                signs = np.where(keys.uniform("mirror") < 0.5, -1, 1)
                return {**batch, "action": batch["action"] * signs[:, None]}
    """

    @abc.abstractmethod
    def apply(self, batch: Flat, keys: Keys) -> Flat:
        """Maps a flat batch, whose nesting is joined by `/`."""

    def random_map(self, element: Mapping[str, Any], rng: np.random.Generator | Keys) -> dict[str, Any]:
        """Maps a nested batch, or one sample, which it knows by its scalar `valid`."""
        return without_stopping(_on_element, self, element, rng)

    def draw_name(self) -> str:
        """The name that selects this transform's draws: by default its class's name and its attribute `key`, if any.

        Transforms of one name are numbered in their order, so putting one in front of another changes that one's
        draws. Override this to tell them apart, or to keep the draws when you rename the class.
        """
        return default_draw_name(self)


def default_draw_name(transform: object) -> str:
    """Saved states depend on this."""
    return f"{type(transform).__name__} {getattr(transform, 'key', '')}"


class SpecTransform(Transform):
    """A built-in transform. The shapes and types of its output are those that it gives a blank sample."""

    _spec: Spec | None = None

    @abc.abstractmethod
    def _apply(self, batch: Flat, spec: Spec) -> Flat: ...

    def _meanings(self, spec: Spec) -> Mapping[str, KeySpec]:
        """For each key that it adds or changes, a spec that has the right time axis, masks and kind."""
        return {}

    def _example(self, spec: Spec) -> Flat:
        return blank_batch(spec)

    def apply(self, batch: Flat) -> Flat:
        is_described = self._spec is not None and self._spec.keys() == batch.keys()
        return self._apply(batch, self._spec if self._spec and is_described else guess_spec(batch, self._spec))

    def with_spec(self, spec: Spec) -> tuple[Self, Spec]:
        example, bound = self._apply(self._example(spec), spec), copy.copy(self)
        object.__setattr__(bound, "_spec", spec)
        meanings = {**spec, **self._meanings(spec)}
        timed = {mask.key for each in meanings.values() if each.steps for mask in each.masks if mask.over == "time"}
        for key in (timed & example.keys()) - meanings.keys():
            meanings[key] = KeySpec(fitted(None, example[key]).field, steps=1)
        return bound, without_lost_masks({key: fitted(meanings.get(key), value) for key, value in example.items()})
