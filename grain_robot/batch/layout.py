"""Transforms that bring different robots' keys and shapes to one layout. A key's masks go where it goes."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt

from grain_robot import arguments
from grain_robot.batch.base import Transform, mask_of
from grain_robot.core.tree import Flat, get
from grain_robot.errors import ConfigError

_MASK_GROUPS = ("masks/", "dimension_masks/", "camera_masks/")


def _family(batch: Flat, key: str) -> dict[str, tuple[str, str]]:
    """The key or the group of keys with this name, and their masks. Each comes with what stands around the name."""
    if not any(each == key or each.startswith(f"{key}/") for each in batch):
        get(batch, key)
    family = {
        each: (prefix, each.removeprefix(prefix + key))
        for each in batch
        for prefix in ("", *_MASK_GROUPS)
        if each == prefix + key or each.startswith(f"{prefix}{key}/")
    }
    return family | {key + suffix: ("", suffix) for suffix in ("_is_pad", "_mask") if key + suffix in batch}


@dataclasses.dataclass(frozen=True)
class Rename(Transform):
    """Renames keys, or groups of keys.

    Example:
        Rename({"observation/image_0": "image", "language_instruction": "prompt"})
    """

    names: Mapping[str, str]

    def apply(self, batch: Flat) -> Flat:
        moves = {
            key: before + new + after
            for old, new in self.names.items()
            for key, (before, after) in _family(batch, old).items()
        }
        renamed = {moves.get(key, key): value for key, value in batch.items()}
        if len(renamed) < len(batch):
            raise ConfigError(f"{self} would put two arrays under one key. Drop one of them first.")
        return renamed


@dataclasses.dataclass(frozen=True)
class Select(Transform):
    """Keeps only these keys or groups, with `origin/*` and `valid`.

    Example:
        Select(["image", "action"])
    """

    keys: Sequence[str]

    def apply(self, batch: Flat) -> Flat:
        kept = {each for key in arguments.as_tuple(self.keys) for each in _family(batch, key)}
        return {
            key: value for key, value in batch.items() if key in kept or key == "valid" or key.startswith("origin/")
        }


@dataclasses.dataclass(frozen=True)
class Drop(Transform):
    """Removes these keys or groups.

    Example:
        Drop(["step_id"])
    """

    keys: Sequence[str]

    def apply(self, batch: Flat) -> Flat:
        dropped = {each for key in arguments.as_tuple(self.keys) for each in _family(batch, key)}
        return {key: value for key, value in batch.items() if key not in dropped}


@dataclasses.dataclass(frozen=True)
class Concatenate(Transform):
    """Replaces keys by one that joins them on the last axis. A key with one axis fewer is one column.

    Example:
        Concatenate(["observation/joint_position", "observation/gripper_position"], into="state")
    """

    keys: Sequence[str]
    into: str

    def apply(self, batch: Flat) -> Flat:
        parts = [get(batch, key) for key in self.keys]
        masks = [mask for key in self.keys if (mask := mask_of(batch, key)) is not None]
        rank = max(3 if masks else 2, *(part.ndim for part in parts))
        parts = [part[..., None] if part.ndim == rank - 1 else part for part in parts]
        if len({part.shape[:-1] for part in parts}) > 1:
            raise ConfigError(f"{self} cannot join the shapes {[part.shape for part in parts]}.")
        used = {name for key in self.keys for name in (key, f"{key}_is_pad", *(each + key for each in _MASK_GROUPS))}
        rest = {key: value for key, value in batch.items() if key not in used}
        joined = {f"masks/{self.into}": np.logical_and.reduce(masks)} if masks else {}
        return {**rest, self.into: np.concatenate(parts, axis=-1), **joined}


@dataclasses.dataclass(frozen=True)
class Columns(Transform):
    """Replaces a key by parts of its last axis, each with the key's mask."""

    key: str
    parts: Mapping[str, slice]

    def apply(self, batch: Flat) -> Flat:
        parts = {name: get(batch, self.key)[..., columns].copy() for name, columns in self.parts.items()}
        masks = {f"masks/{name}": batch[f"masks/{self.key}"].copy() for name in parts if f"masks/{self.key}" in batch}
        return Drop([self.key]).apply(batch) | parts | masks


@dataclasses.dataclass(frozen=True)
class PadDimensions(Transform):
    """Pads the last axis with zeros. `dimension_masks/<key>`, bool `[B, size]`, is True on the real dimensions.

    Example:
        PadDimensions("action", 32)
    """

    key: str
    size: int

    def apply(self, batch: Flat) -> Flat:
        value = get(batch, self.key)
        if value.ndim < 2 or value.shape[-1] > arguments.integer("PadDimensions' size", self.size, 1):
            raise ConfigError(f"{self} cannot pad the shape {value.shape}; it never cuts.")
        padded = np.zeros((*value.shape[:-1], self.size), value.dtype)
        padded[..., : value.shape[-1]] = value
        mask = np.zeros((len(value), self.size), bool)
        mask[:, : value.shape[-1]] = batch.get(f"dimension_masks/{self.key}", True)
        return {**batch, self.key: padded, f"dimension_masks/{self.key}": mask}


@dataclasses.dataclass(frozen=True)
class FillCamera(Transform):
    """Adds a black camera shaped like another, if the key is missing. `camera_masks/<key>`, bool `[B]`, says if not.

    Give it to every dataset of a mixture, so that all have the mask.

    Example:
        FillCamera("wrist_image", like="image")
    """

    key: str
    like: str

    def apply(self, batch: Flat) -> Flat:
        model = get(batch, self.like)
        added = {f"camera_masks/{self.key}": np.full(len(model), self.key in batch)}
        if self.key not in batch:
            added[self.key] = np.zeros(model.shape, model.dtype)
            if f"masks/{self.like}" in batch:
                added[f"masks/{self.key}"] = np.zeros_like(batch[f"masks/{self.like}"])
        return added | batch


@dataclasses.dataclass(frozen=True)
class Cast(Transform):
    """Changes the type of these keys.

    Example:
        Cast(["actions", "state"], np.float32)
    """

    keys: Sequence[str]
    dtype: npt.DTypeLike

    def apply(self, batch: Flat) -> Flat:
        return batch | {key: get(batch, key).astype(self.dtype) for key in arguments.as_tuple(self.keys)}
