"""The one place that guesses what a key is from its name and shape.

It serves two cases in which nothing declares a spec: a key that a user's function made, and a dict that is handed
straight to a transform, such as a model's prediction.
"""

import dataclasses
from typing import Any

import numpy as np

from grain_robot.core.field import computed_field
from grain_robot.core.spec import KeySpec, Mask, Spec, common_offsets, fitted, mask_for, without_lost_masks
from grain_robot.core.tree import Flat


class GuessedKeySpec(KeySpec):
    """A spec that was guessed, not declared. Its `steps` may be None even though the key has a time axis."""


def guess_spec(batch: Flat, known: Spec | None = None, before: Flat | None = None) -> Spec:
    """The spec of a batch that a function made from the batch `before`, whose spec is `known`.

    A key that kept its name and shape keeps its spec.
    """
    known = known or {}
    earlier_keys = {id(value): key for key, value in (before or {}).items() if key in known}
    time_masks = {mask.key for each in known.values() for mask in each.masks if mask.over == "time"}
    spec = {}
    for key, given in batch.items():
        value = _outline(given)
        if key in known and known[key].shape == value.shape[1:]:
            spec[key] = fitted(known[key], value)
            if (presence := mask_for(key, "sample")).key in batch and presence not in known[key].masks:
                spec[key] = dataclasses.replace(spec[key], masks=(presence, *known[key].masks))
            continue
        masks = _masks(batch, key, known, time_masks)
        if id(given) in earlier_keys:  # The same array under another name.
            spec[key] = dataclasses.replace(fitted(known[earlier_keys[id(given)]], value), masks=masks)
            continue
        is_image = _looks_like_images(value)
        has_time = any(mask.over == "time" for mask in masks) or value.ndim > (4 if is_image else 2)
        step = computed_field((), bool, "image" if is_image else "array")
        spec[key] = fitted(GuessedKeySpec(step, 1 if has_time else None, masks), value)
        spec[key] = dataclasses.replace(spec[key], offsets=_offsets(key, spec[key].steps, known))
    return without_lost_masks(spec)


def _offsets(key: str, steps: int | None, known: Spec) -> tuple[float, ...]:
    """A new window has the steps of the key that it replaces, or else those that all windows like it agree on."""
    if key in known and known[key].steps == steps:
        return known[key].offsets
    as_long = {name: spec for name, spec in known.items() if spec.steps == steps}
    return common_offsets(spec for name, spec in as_long.items() if ("action" in name) == ("action" in key))


def _outline(value: Any) -> np.ndarray:
    """An array of the value's shape and type. A JAX array or tracer is not copied to the host for it."""
    dtype = getattr(value, "dtype", None)
    return np.broadcast_to(np.empty((), dtype), np.shape(value)) if isinstance(dtype, np.dtype) else np.asarray(value)


def _looks_like_images(value: np.ndarray) -> bool:
    """Whether `[B, ..., H, W, C]` is images. Small grids of floats, such as chunks of keypoints, are not."""
    return (
        value.ndim >= 4 and value.shape[-1] in (1, 3, 4) and (value.dtype.kind == "u" or min(value.shape[-3:-1]) >= 64)
    )


def _masks(batch: Flat, key: str, known: Spec, time_masks: set[str]) -> tuple[Mask, ...]:
    """Finds a key's masks by our own names for them, and by LeRobot's and MineStudio's."""
    shape = np.shape(batch[key])
    group = key.partition("/")[0]
    names = [f"masks/{key}", f"{key}_is_pad"]
    # For a plain vector `state`, a `state_mask` or `mask` could also be data or a mask of dimensions, so it is skipped.
    for name in (f"{'action' if group.endswith('_action') else group}_mask", "mask"):
        if name in time_masks or len(shape) > 2 or group != key:
            names.append(name)
    fitting = []
    for name in names:
        has_its_steps = name in batch and len(shape) > 1 and np.shape(batch[name]) == shape[:2]
        is_something_else = name == key or (name in known and name not in time_masks)
        if has_its_steps and not is_something_else:
            fitting.append(name)
    found = [Mask(name, true_is_pad=name.endswith("_is_pad")) for name in fitting[:1]]
    others = [mask_for(key, over) for over in ("dimension", "camera", "sample")]
    return (*found, *(mask for mask in others if mask.key in batch))
