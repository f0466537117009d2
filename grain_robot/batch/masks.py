"""How masks follow their keys. A mask that is named after a key goes where it goes; any other is shared, and stays."""

import dataclasses
from collections.abc import Collection

import numpy as np

from grain_robot.core.spec import MASK_GROUPS, KeySpec, Mask, Spec, spec_of
from grain_robot.core.tree import Flat

_GROUPS = tuple(f"{group}/" for group in MASK_GROUPS.values())
_SUFFIXES = ("_is_pad", "_mask")


def _is_in(key: str, name: str) -> bool:
    return key == name or key.startswith(f"{name}/")


def members(spec: Spec, name: str) -> list[str]:
    """The key of this name, or the keys in the group of this name."""
    found = [key for key in spec if _is_in(key, name)]
    if not found:
        spec_of(spec, name)  # This raises the error for an unknown key.
    return found


def masks_named_after(spec: Spec, name: str, new_name: str = "") -> dict[str, str]:
    """The masks that are named after a key or group, each with the key that it would have under a new name."""
    declared: set[str] = set()
    for key in members(spec, name):
        declared.update(mask.key for mask in spec[key].masks)
    moves = {name + suffix: new_name + suffix for suffix in _SUFFIXES if name + suffix in declared}
    for key in spec:
        if key.startswith(_GROUPS):
            for group in _GROUPS:
                if _is_in(key, group + name):
                    moves[key] = group + new_name + key.removeprefix(group + name)
    return moves


def without(batch: Flat, spec: Spec, names: Collection[str]) -> Flat:
    """Removes keys or groups, and the masks named after them that no other key needs."""
    keys = {key for name in names for key in members(spec, name)}
    needed = {mask.key for key, each in spec.items() if key not in keys for mask in each.masks}
    masks = {mask for name in names for mask in masks_named_after(spec, name)} - needed
    return {key: value for key, value in batch.items() if key not in keys and key not in masks}


def own_masks(spec: Spec, keys: Collection[str]) -> list[Mask]:
    """The masks of these keys that no other key has."""
    shared = {mask.key for key, other in spec.items() if key not in keys for mask in other.masks}
    declared = dict.fromkeys(mask for key in keys for mask in spec[key].masks)
    return [mask for mask in declared if mask.key not in shared]


def by_sample(flags: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Flags `[B]`, shaped to broadcast over an array `[B, ...]`."""
    return flags.reshape(len(flags), *[1] * (like.ndim - 1))


def absent_samples(batch: Flat, spec: Spec, key: str) -> np.ndarray | None:
    """Which samples lack a key, as it was dropped or their dataset has none. None if they all have it."""
    is_present = real_parts(batch, spec, key, "sample")
    return None if is_present is None or is_present.all() else ~is_present


def time_masks_for(spec: Spec, key: str, new_key: str) -> dict[str, Mask]:
    """For each time mask of a key, the mask that a new key over the same steps gets."""
    renamed = masks_named_after(spec, key, new_key)
    return {
        mask.key: dataclasses.replace(mask, key=renamed.get(mask.key, mask.key))
        for mask in spec[key].masks
        if mask.over == "time"
    }


def copied_masks(batch: Flat, masks: dict[str, Mask]) -> Flat:
    return {mask.key: batch[old].copy() for old, mask in masks.items() if mask.key != old}


def real_parts(batch: Flat, spec: Spec, key: str, over: str) -> np.ndarray | None:
    """Where a key is real, by its first mask of this kind."""
    for mask in spec[key].masks:
        if mask.over == over:
            return np.asarray(batch[mask.key], bool) ^ mask.true_is_pad
    return None


def real_steps(batch: Flat, spec: KeySpec, shape: tuple[int, ...]) -> np.ndarray | None:
    """Where an array `[B, ..., D]` is real by its key's masks of time and camera, as an array that broadcasts to it."""
    real = None
    for mask in spec.masks:
        if mask.over != "dimension":
            flags = batch[mask.key].astype(bool) ^ mask.true_is_pad
            if mask.over == "time" and spec.steps is None:
                flags = flags.reshape(len(flags), -1).any(axis=-1)
            flags = flags.reshape(*flags.shape, *[1] * (len(shape) - flags.ndim))
            real = flags if real is None else real & flags
    return real


def real_dimensions(batch: Flat, spec: KeySpec, shape: tuple[int, ...]) -> np.ndarray | None:
    """Where an array `[B, ..., D]` is real by its key's masks of dimensions, as an array that broadcasts to it.

    Such a mask has the array's last axis, and any number of its first ones. A prediction may have fewer steps than its
    mask, and a function may have cut a key and not its mask.
    """
    real = None
    for mask in spec.masks:
        if mask.over == "dimension" and mask.key in batch:
            flags = np.asarray(batch[mask.key], bool) ^ mask.true_is_pad
            if flags.ndim > len(shape) or flags.shape[-1] != shape[-1]:
                continue
            flags = flags.reshape(*flags.shape[:-1], *[1] * (len(shape) - flags.ndim), flags.shape[-1])
            other_lengths = tuple(axis for axis, length in enumerate(flags.shape) if length != shape[axis])
            flags = flags.any(axis=other_lengths, keepdims=True)
            real = flags if real is None else real & flags
    return real
