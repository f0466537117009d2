"""Batch transforms, and how a list of them is run."""

import abc
import collections
from collections.abc import Mapping, Sequence
from typing import Any

import grain
import numpy as np

from grain_robot.core.randomness import Keys
from grain_robot.core.tree import Flat, flatten, nest
from grain_robot.errors import ConfigError


def mask_of(batch: Flat, key: str) -> np.ndarray | None:
    """Where a key's window is real, `[B, T]`: under our name for its mask, or LeRobot's, or MineStudio's."""
    group = key.partition("/")[0]
    for name in (f"masks/{key}", f"{key}_is_pad", f"{'action' if group.endswith('_action') else group}_mask", "mask"):
        if name in batch and name != key and batch[name].ndim == 2 and batch[name].shape == batch[key].shape[:2]:
            return batch[name].astype(bool) ^ name.endswith("_is_pad")
    return None


def is_scalar(batch: Flat, key: str) -> bool:
    """Whether a key is one number a step, so that its last axis is not dimensions."""
    return batch[key].ndim == 1 or (batch[key].ndim == 2 and mask_of(batch, key) is not None)


def is_pictures(value: np.ndarray) -> bool:
    """Whether `[B, ..., H, W, C]` is images. Small grids of floats, such as chunks of keypoints, are not."""
    return (
        value.ndim >= 4 and value.shape[-1] in (1, 3, 4) and (value.dtype.kind == "u" or min(value.shape[-3:-1]) >= 64)
    )


class Transform(grain.transforms.Map):
    """A Grain transform of a whole batch, which treats each row alone and leaves its input as it was.

    Example:
        class Halve(gr.transforms.Transform):
            def apply(self, batch):
                return {**batch, "observation/state": batch["observation/state"] / 2}
    """

    _images_only = False  # Changes no shape, and nothing but pixels, so statistics can leave it out.

    @abc.abstractmethod
    def apply(self, batch: Flat) -> Flat:
        """Maps a flat batch, whose nesting is joined by `/`."""

    def map(self, element: Mapping[str, Any]) -> dict[str, Any]:
        return nest(self.apply(flatten(element)))


class RandomTransform(grain.transforms.RandomMap):
    """A `Transform` that takes all its chance from one key for each row.

    Example:
        class Mirror(gr.transforms.RandomTransform):
            def apply(self, batch, keys):
                signs = np.where(keys.uniform("mirror") < 0.5, -1, 1)
                return {**batch, "action": batch["action"] * signs[:, None]}
    """

    _images_only = False

    @abc.abstractmethod
    def apply(self, batch: Flat, keys: Keys) -> Flat:
        """Maps a flat batch, whose nesting is joined by `/`."""

    def random_map(self, element: Mapping[str, Any], rng: np.random.Generator | Keys) -> dict[str, Any]:
        batch = flatten(element)
        rows = len(next(iter(batch.values())))
        return nest(
            self.apply(batch, rng if isinstance(rng, Keys) else Keys(rng.integers(2**64, size=rows, dtype="u8")))
        )


def check_transforms(transforms: Sequence[Any]) -> tuple[Any, ...]:
    for transform in transforms:
        if isinstance(transform, type) or not (
            callable(transform) or hasattr(transform, "map") or hasattr(transform, "random_map")
        ):
            raise ConfigError(
                f"{transform!r} in `transforms` is not a transform or function. Filters go in `filters`, and derived "
                "fields in `derived`: nothing is dropped from a batch."
            )
    return tuple(transforms)


def run_transforms(transforms: Sequence[Any], batch: Flat, keys: Keys, skip_images: bool = False) -> Flat:
    """Runs our transforms, Grain's, and plain functions of a nested batch. `origin/*` and `valid` always survive."""
    kept = {key: value for key, value in batch.items() if key == "valid" or key.startswith("origin/")}
    seen: collections.Counter[str] = collections.Counter()
    for transform in transforms:
        if hasattr(transform, "random_map"):
            # Named for what it is and acts on, not its place in the list, so that adding one changes no other.
            name = f"{type(transform).__name__} {getattr(transform, 'key', '')}"
            seen[name] += 1
            own_keys = keys.fold(f"{name} {seen[name]}")
        if isinstance(transform, Transform | RandomTransform):
            if not (skip_images and transform._images_only):
                result = (
                    transform.apply(batch) if isinstance(transform, Transform) else transform.apply(batch, own_keys)
                )
                batch = (
                    result
                    if type(transform).__module__.startswith("grain_robot.")
                    else _checked(transform, result, len(keys))
                )
        elif hasattr(transform, "random_map"):
            batch = _row_by_row(transform, batch, own_keys)
        else:
            batch = _checked(transform, getattr(transform, "map", transform)(nest(batch)), len(keys))
        batch = kept | batch
    return batch


def _row_by_row(transform: Any, batch: Flat, keys: Keys) -> Flat:
    """A Grain `RandomMap` wants a generator. One for the whole batch would tie a row's draws to its neighbours."""
    rows = []
    for i, key in enumerate(keys._values.tolist()):
        row = nest({name: value[i : i + 1] for name, value in batch.items()})
        rows.append(_checked(transform, transform.random_map(row, np.random.Generator(np.random.Philox(key))), 1))
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def _checked(transform: Any, result: Any, rows: int) -> Flat:
    if not isinstance(result, Mapping):
        raise ConfigError(f"The transform {transform!r} must return the batch as a dict, not {type(result).__name__}.")
    batch = {key: as_array(value) for key, value in flatten(result).items()}
    for key, value in batch.items():
        if value.shape[:1] != (rows,):
            raise ConfigError(
                f"The transform {transform!r} gave {key!r} the shape {value.shape} in a batch of {rows}. Transforms "
                "get whole batches; wrap a function of one sample in gr.transforms.PerSample."
            )
    return batch


def as_array(value: Any) -> np.ndarray:
    """A writable array, with text as `str` objects."""
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind in "SU" else array if array.flags.writeable else array.copy()
