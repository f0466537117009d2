"""Transforms that bring different robots' keys and shapes to one layout. A key's masks go where it goes."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt

from grain_robot import arguments
from grain_robot.batch import masks
from grain_robot.batch.base import Keyed, Writes
from grain_robot.batch.builtin import SpecTransform
from grain_robot.batch.guess import GuessedKeySpec
from grain_robot.core.spec import MASK_GROUPS, KeySpec, Mask, Spec, common_offsets, is_own_key, mask_for, spec_of
from grain_robot.core.tree import Flat, get
from grain_robot.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class _OfKeys(SpecTransform):
    keys: Sequence[str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "keys", arguments.names(f"{type(self).__name__}'s keys", self.keys))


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
        return {
            moves.get(key, key): dataclasses.replace(
                each, masks=tuple(dataclasses.replace(mask, key=moves.get(mask.key, mask.key)) for mask in each.masks)
            )
            for key, each in spec.items()
        }


class Select(_OfKeys):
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
        kept = {key for name in self.keys for key in masks.members(spec, name)}
        kept |= {mask.key for key in kept for mask in spec[key].masks}
        kept |= {mask for name in self.keys for mask in masks.masks_named_after(spec, name)}
        return {key: value for key, value in batch.items() if key in kept or is_own_key(key)}


class Drop(_OfKeys):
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
class Concatenate(_OfKeys):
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
        kinds = {mask.over for key in self.keys for mask in spec[key].masks if mask.over != "time" or spec[key].steps}
        if "sample" in kinds:  # A sample may lack only some of the keys, whose dimensions then count as padding.
            kinds.add("dimension")
        if not all(any(mask.over == "sample" for mask in spec[key].masks) for key in self.keys):
            kinds.discard("sample")
        return tuple(mask_for(self.into, over) for over in MASK_GROUPS if over in kinds)

    def _meanings(self, spec: Spec) -> Spec:
        model = next((spec[key] for key in self.keys if spec[key].steps is not None), spec[self.keys[0]])
        unnamed = [("",) * (spec[key].field.shape or (1,))[-1] for key in self.keys]
        names = tuple(name for key, blank in zip(self.keys, unnamed, strict=True) for name in spec[key].names or blank)
        offsets = common_offsets(spec[key] for key in self.keys)
        names = names if any(names) else ()
        return {self.into: dataclasses.replace(model, masks=self._masks(spec), names=names, offsets=offsets)}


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


@dataclasses.dataclass(frozen=True)
class FillCamera(SpecTransform):
    """Adds a black camera if a dataset lacks it, so that datasets with different cameras fit one batch.

    It also adds `camera_masks/<key>`, a bool array `[B]` that is True where the camera is real. Give this transform to
    every dataset of a mixture, so that all have the mask. Every step of an added window counts as padding.

    Args:
        key: The key of the camera, or a list of such keys.
        like: The key of the camera whose shape and type a missing one gets.
        present: A key with one flag for each sample, or a list with one such key for each camera. The mask takes its
            place, and the camera is made black where the flag is False.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"observation/image_0": 0})
        config.transforms = (T.FillCamera("wrist_image", like="observation/image_0"),)
        assert not gr.make_loader(config).batch(0)["camera_masks"]["wrist_image"].any()
        ```
    """

    key: Keyed
    like: str
    present: Keyed | None = dataclasses.field(default=None, kw_only=True)
    _LISTED = ("key", "present")

    def __post_init__(self) -> None:
        arguments.name("FillCamera's like", self.like)
        self._check_lists()

    def _written(self, spec: Spec) -> Writes:
        if self.present is None:
            return {}  # It adds only constants, and only under keys that are not there.
        changed = [self.key, *self._own_time_masks(spec)]
        return {key: [key, self.present] for key in changed} | {f"camera_masks/{self.key}": [self.present]}

    def _apply(self, batch: Flat, spec: Spec) -> Flat:
        model = get(batch, self.like)
        if self.present is not None:
            return self._masked_by(self.present, batch, spec)
        added: Flat = {f"camera_masks/{self.key}": np.full(len(model), self.key in batch)}
        if self.key in batch and (is_absent := masks.absent_samples(batch, spec, self.key)) is not None:
            added[f"camera_masks/{self.key}"] = ~is_absent
        if self.key not in batch:
            added[self.key] = np.zeros(model.shape, model.dtype)
            for old, mask in masks.time_masks_for(spec, self.like, self.key).items():
                added[mask.key] = np.full(batch[old].shape, mask.true_is_pad)
        return added | batch

    def _undo(self, prediction: Flat, before: Flat) -> Flat:
        return prediction

    def _masked_by(self, present: str, batch: Flat, spec: Spec) -> Flat:
        flags, images = get(batch, present), get(batch, self.key).copy()
        if flags.size != len(flags) or flags.dtype.hasobject:
            raise ConfigError(f"{self} needs one number or bool a sample in {present!r}, not {spec[present]}.")
        is_there = flags.reshape(len(flags)).astype(bool)
        images[~is_there] = 0
        changed = {self.key: images, f"camera_masks/{self.key}": is_there}
        for key, mask in self._own_time_masks(spec).items():
            changed[key] = np.where(is_there[:, None], batch[key], mask.true_is_pad)
        return masks.without(batch, spec, [present]) | changed

    def _own_time_masks(self, spec: Spec) -> dict[str, Mask]:
        own = masks.masks_named_after(spec, self.key)
        return {mask.key: mask for mask in spec[self.key].masks if mask.over == "time" and mask.key in own}

    def _meanings(self, spec: Spec) -> Spec:
        own = spec[self.key].masks if self.key in spec else masks.time_masks_for(spec, self.like, self.key).values()
        every = tuple(dict.fromkeys([*own, Mask(f"camera_masks/{self.key}", "camera")]))
        return {self.key: dataclasses.replace(spec.get(self.key, spec[self.like]), masks=every)}


@dataclasses.dataclass(frozen=True)
class Cast(_OfKeys):
    """Changes the type of some keys.

    Args:
        keys: The keys to convert.
        dtype: Their new NumPy type.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        config.transforms = (T.Cast(["action"], np.float16),)
        assert gr.make_loader(config).batch(0)["action"].dtype == np.float16
        ```
    """

    dtype: npt.DTypeLike

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            np.dtype(self.dtype)
        except TypeError as error:
            raise ConfigError(f"Cast's dtype must be a NumPy type, such as np.float32, not {self.dtype!r}.") from error

    def _written(self, spec: Spec) -> Writes:
        return {key: [key] for key in self.keys}

    def _apply(self, batch: Flat, spec: Spec) -> Flat:
        try:
            return batch | {key: get(batch, key).astype(self.dtype) for key in self.keys}
        except ValueError as error:
            raise ConfigError(f"{self} cannot convert text that is not a number: {error}.") from error

    def _undo(self, prediction: Flat, before: Flat) -> Flat:
        restored = dict(prediction)
        for key in prediction.keys() & self.keys:
            is_rounded = before[key].dtype.kind in "biu" and prediction[key].dtype.kind not in "biu"
            value = np.rint(prediction[key].astype(np.float64)) if is_rounded else prediction[key]
            restored[key] = value.astype(before[key].dtype)
        return restored

    def _example(self, spec: Spec) -> Flat:
        blank = super()._example(spec)  # Text may hold numbers, which the empty text of a blank sample does not.
        return blank | {
            key: np.full(blank[key].shape, "0", object) for key in self.keys if spec_of(spec, key).dtype.hasobject
        }
