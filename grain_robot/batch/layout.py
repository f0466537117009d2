"""Transforms that rename, keep, drop and join keys. A key's masks go where it goes."""

import dataclasses
import itertools
from collections.abc import Mapping

import numpy as np

from grain_robot import arguments
from grain_robot.batch import masks
from grain_robot.batch.base import Writes
from grain_robot.batch.builtin import KeysTransform, SpecTransform
from grain_robot.batch.guess import GuessedKeySpec
from grain_robot.core.spec import MASK_GROUPS, KeySpec, Mask, Spec, common_offsets, is_own_key, mask_for
from grain_robot.core.tree import Flat, get
from grain_robot.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Rename(SpecTransform):
    """Renames keys, or whole groups of keys. A mask that is named after a key is renamed with it.

    Args:
        names: The new name for each old name.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"observation/image_0": 0, "language_instruction": 0})
        config.transforms = (T.Rename({"observation/image_0": "image", "language_instruction": "prompt"}),)
        assert "prompt" in gr.make_loader(config).batch(0)
        ```
    """

    names: Mapping[str, str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", arguments.mapping("Rename's names", self.names))
        arguments.names("Rename's names", [*self.names, *self.names.values()])

    def _moves(self, spec: Spec) -> dict[str, str]:
        moves: dict[str, str] = {}
        for old, new in self.names.items():
            moves |= {key: new + key.removeprefix(old) for key in masks.members(spec, old)}
            moves |= masks.masks_named_after(spec, old, new)
        return moves

    def _written(self, spec: Spec) -> Writes:
        return {new: [old] for old, new in self._moves(spec).items()}

    def _apply(self, batch: Flat, spec: Spec) -> Flat:
        moves = self._moves(spec)
        renamed = {moves.get(key, key): value for key, value in batch.items()}
        if len(renamed) < len(batch):
            raise ConfigError(f"{self} would put two arrays under one key. Drop one of them first.")
        return renamed

    def _old_keys(self, spec: Spec) -> dict[str, str]:
        return {new: old for old, new in self._moves(spec).items()}

    def _undo(self, prediction: Flat, before: Flat) -> Flat:
        old_keys = self._old_keys(self._input_spec(before))
        return {old_keys.get(key, key): value for key, value in prediction.items()}

    def _meanings(self, spec: Spec) -> Spec:
        moves = self._moves(spec)
        renamed = {}
        for key, key_spec in spec.items():
            moved = tuple(dataclasses.replace(mask, key=moves.get(mask.key, mask.key)) for mask in key_spec.masks)
            renamed[moves.get(key, key)] = dataclasses.replace(key_spec, masks=moved)
        return renamed


class Select(KeysTransform):
    """Keeps only some keys, together with their masks, `origin/*` and `valid`.

    Args:
        keys: The keys to keep. The name of a group, such as `observation`, stands for all the keys in it.

    Example:
        ```python
        config = gr.configs.droid("data/droid")
        config.transforms = (T.Select(["observation/image", "actions"]),)
        assert "prompt" not in gr.make_loader(config).batch(0)
        ```
    """

    def _written(self, spec: Spec) -> Writes:
        return {}

    def _apply(self, batch: Flat, spec: Spec) -> Flat:
        kept: set[str] = set()
        for name in self.keys:
            kept.update(masks.masks_named_after(spec, name))
            for member in masks.members(spec, name):
                kept.add(member)
                kept.update(mask.key for mask in spec[member].masks)
        return {key: value for key, value in batch.items() if key in kept or is_own_key(key)}


class Drop(KeysTransform):
    """Removes some keys, and the masks that are named after them.

    Args:
        keys: The keys to remove. The name of a group, such as `observation`, stands for all the keys in it.

    Example:
        ```python
        config = gr.configs.droid("data/droid")
        config.transforms = (T.Drop(["step_id"]),)
        assert "step_id" not in gr.make_loader(config).batch(0)
        ```
    """

    def _written(self, spec: Spec) -> Writes:
        return {}

    def _apply(self, batch: Flat, spec: Spec) -> Flat:
        return masks.without(batch, spec, self.keys)


@dataclasses.dataclass(frozen=True)
class Concatenate(KeysTransform):
    """Replaces several keys by one key that joins them along the last axis.

    A step is real in `masks/<into>` if it is real in all the keys that the sample has. Masks of dimensions are joined
    as the keys are.

    Args:
        keys: The keys to join, in order. A key that has one axis fewer than the others counts as one column.
        into: The key of the result.

    Example:
        ```python
        config = gr.configs.droid("data/droid")
        config.transforms = (T.Concatenate(["observation/joint_position", "observation/gripper_position"], "state"),)
        assert gr.make_loader(config).batch(0)["state"].shape == (32, 8)
        ```
    """

    into: str

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.name("Concatenate's into", self.into)
        if not self.keys:
            raise ConfigError(f"{self} needs at least one key.")

    def _written(self, spec: Spec) -> Writes:
        writes = {self.into: self.keys}
        parts_masks = list(itertools.chain.from_iterable(spec[key].masks for key in self.keys))
        for joined in self._masks(spec):
            writes[joined.key] = [mask.key for mask in parts_masks if mask.over in (joined.over, "sample")]
        return writes

    def _apply(self, batch: Flat, spec: Spec) -> Flat:
        parts = [get(batch, key) for key in self.keys]
        timed = [key for key in self.keys if spec[key].steps is not None]
        rank = self._rank(batch, spec)
        for key in self.keys:
            is_timeless = key not in timed and not isinstance(spec[key], GuessedKeySpec)
            if is_timeless and batch[key].ndim < rank and any(type(spec[each]) is KeySpec for each in timed):
                raise ConfigError(
                    f"{self} cannot join {timed[0]!r}, which has a time axis, and {key!r}, which has none."
                )
        parts = [part[..., None] if part.ndim == rank - 1 else part for part in parts]
        if len({(part.shape[:-1], part.dtype.hasobject) for part in parts}) > 1:
            raise ConfigError(f"{self} cannot join {', '.join(str(spec[key]) for key in self.keys)}.")
        joined = {self.into: np.concatenate(parts, axis=-1)}
        for mask in self._masks(spec):
            if mask.over == "dimension":
                columns = [
                    _real_columns(batch, spec, key, part.shape[-1]) for key, part in zip(self.keys, parts, strict=True)
                ]
                joined[mask.key] = np.concatenate(columns, axis=-1)
            else:
                joined[mask.key] = self._real_in_all(batch, spec, mask.over)
        return masks.without(batch, spec, self.keys) | joined

    def _real_in_all(self, batch: Flat, spec: Spec, over: str) -> np.ndarray:
        """Goes by the keys that each sample has. Nothing is real in a sample that has none."""
        found = []
        has_any = np.zeros(len(batch[self.keys[0]]), bool)
        for key in self.keys:
            is_absent = masks.absent_samples(batch, spec, key)
            has_any |= True if is_absent is None else ~is_absent
            if (is_real := masks.real_parts(batch, spec, key, over)) is not None:
                found.append(is_real if is_absent is None else is_real | masks.by_sample(is_absent, is_real))
        return np.logical_and.reduce(found) & masks.by_sample(has_any, found[0])

    def _undo(self, prediction: Flat, before: Flat) -> Flat:
        rest = dict(prediction)
        if (joined := rest.pop(self.into, None)) is None:
            return prediction
        rank = self._rank(before, self._input_spec(before))
        widths = [before[key].shape[-1] if before[key].ndim == rank else 1 for key in self.keys]
        parts = zip(self.keys, np.split(joined, np.cumsum(widths[:-1], dtype=int), axis=-1), strict=True)
        return rest | {key: part if before[key].ndim == rank else part[..., 0] for key, part in parts}

    def _rank(self, batch: Flat, spec: Spec) -> int:
        """The number of axes of the joined key, which has at least those of the batch, any time axis and columns."""
        has_time = any(spec[key].steps is not None for key in self.keys)
        return max(3 if has_time else 2, *(batch[key].ndim for key in self.keys))

    def _masks(self, spec: Spec) -> tuple[Mask, ...]:
        kinds: set[str] = set()
        for key in self.keys:
            kinds.update(mask.over for mask in spec[key].masks if mask.over != "time" or spec[key].steps)
        if "sample" in kinds:  # A sample may lack only some of the keys, whose dimensions then count as padding.
            kinds.add("dimension")
        if not all(any(mask.over == "sample" for mask in spec[key].masks) for key in self.keys):
            kinds.discard("sample")
        return tuple(mask_for(self.into, over) for over in MASK_GROUPS if over in kinds)

    def _meanings(self, spec: Spec) -> Spec:
        model = next((spec[key] for key in self.keys if spec[key].steps is not None), spec[self.keys[0]])
        names: list[str] = []
        for key in self.keys:
            width = (spec[key].field.shape or (1,))[-1]
            names += spec[key].names or [""] * width
        offsets = common_offsets(spec[key] for key in self.keys)
        known_names = tuple(names) if any(names) else ()
        return {self.into: dataclasses.replace(model, masks=self._masks(spec), names=known_names, offsets=offsets)}


def _real_columns(batch: Flat, spec: Spec, key: str, width: int) -> np.ndarray:
    """Which of a key's dimensions are real in each sample."""
    is_real = masks.real_parts(batch, spec, key, "dimension")
    if is_real is None or is_real.ndim > 2:
        is_real = np.ones((len(batch[key]), width), bool)
    is_absent = masks.absent_samples(batch, spec, key)
    return is_real if is_absent is None else is_real & ~is_absent[:, None]


class JoinParts(Concatenate):
    """Joins the stored parts of a preset's action. The robot takes the joined action, so serving does not split it."""

    def _undo(self, prediction: Flat, before: Flat) -> Flat:
        return prediction
