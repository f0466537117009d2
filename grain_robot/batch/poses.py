"""Poses against a base pose, with 6-D rotations, and back."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from grain_robot import arguments
from grain_robot.batch import masks, present
from grain_robot.batch.base import Keyed, Writes
from grain_robot.batch.builtin import SpecTransform
from grain_robot.core import rotations
from grain_robot.core.corrections import Correction
from grain_robot.core.spec import Spec
from grain_robot.core.tree import Flat, get
from grain_robot.errors import ConfigError

_REPRESENTATIONS = ("relative", "absolute", "abs", "rel", "delta")


def _inverse(rotation: np.ndarray) -> np.ndarray:
    return rotation.swapaxes(-1, -2)


@dataclasses.dataclass(frozen=True)
class _PoseTransform(SpecTransform):
    key: Keyed
    base: str | Sequence[str]
    representation: str = "relative"
    into: Keyed | None = None
    slot: int | None = dataclasses.field(default=None, kw_only=True)
    _LISTED = ("key", "into")

    def __post_init__(self) -> None:
        name = type(self).__name__
        object.__setattr__(self, "into", self.into or None)
        object.__setattr__(self, "base", arguments.reusable(self.base))
        self._check_lists()
        if not arguments.names(f"{name}' base", self.base):
            raise ConfigError(f"{self} needs at least one base.")
        if self.slot is not None:
            arguments.integer(f"{name}' slot", self.slot, None)
        representation = arguments.choice("pose representation", self.representation, _REPRESENTATIONS)
        object.__setattr__(self, "representation", representation)
        if sum(part._changes_its_reference() for part in self._parts()) > 1:
            raise ConfigError(f"{self} would overwrite several of its own bases. Give them other keys with `into`.")

    def _changes_its_reference(self) -> bool:
        return (self.into or self.key) in arguments.as_tuple(self.base)

    @property
    def _uses_base(self) -> bool:
        return self.representation not in ("absolute", "abs")

    def _corrections(self, spec: Spec) -> list[Correction]:
        return present.corrections(self, spec, arguments.as_tuple(self.base), self.slot) if self._uses_base else []

    def _undo(self, prediction: Flat, before: Flat) -> Flat:
        rest = dict(prediction)
        if (value := rest.pop(self.into or self.key, None)) is None:
            return prediction
        kind = AbsolutePoses if isinstance(self, RelativePoses) else RelativePoses
        inverse = kind(self.key, self.base, self.representation, slot=self.slot)
        poses = inverse._converted(value, before, self._input_spec(before))
        return {self.key: poses} | rest

    def _meanings(self, spec: Spec) -> Spec:
        into = self.into or self.key
        own = tuple(masks.time_masks_for(spec, self.key, into).values())
        own += tuple(mask for mask in spec[self.key].masks if mask.over == "sample")
        return {into: dataclasses.replace(spec[self.key], masks=own)}

    def _written(self, spec: Spec) -> Writes:
        into = self.into or self.key
        copied = {mask.key: [old] for old, mask in masks.time_masks_for(spec, self.key, into).items()}
        return copied | {into: [self.key, *self._references([into])]}

    def _references(self, predicted: Collection[str]) -> Collection[str]:
        is_needed = self._uses_base and (self.into or self.key) in predicted
        return arguments.as_tuple(self.base) if is_needed else ()

    def _apply(self, batch: Flat, spec: Spec) -> Flat:
        into = self.into or self.key
        poses = self._converted(get(batch, self.key), batch, spec)
        for base in self._references([into]):
            present.require_reference(self, batch, spec, self.key, base)
        if (is_absent := masks.absent_samples(batch, spec, self.key)) is not None:
            poses[is_absent] = 0
        return {**batch, into: poses, **masks.copied_masks(batch, masks.time_masks_for(spec, self.key, into))}

    def _converted(self, value: np.ndarray, batch: Flat, spec: Spec) -> np.ndarray:
        bases = [get(batch, key) for key in arguments.as_tuple(self.base)]
        widths = [spec[key].field.shape[-1:] for key in arguments.as_tuple(self.base)]
        if value.ndim != 3 or value.shape[-1] % len(bases) or min(widths) < (6,):
            raise ConfigError(
                f"{self} needs poses [B, T, columns] and bases [B, 6], not {value.shape}, {bases[0].shape}."
            )
        arms = []
        columns = np.split(value.astype(np.float64), len(bases), axis=-1)
        for arm, key in zip(columns, arguments.as_tuple(self.base), strict=True):
            base = batch[key].reshape(len(value), -1, batch[key].shape[-1])
            if self._uses_base and batch[key].ndim > 2:
                base = present.step_of(self, base, spec, key, self.slot)[:, None]
            base = base[:, -1:].astype(np.float64)
            arms.append(self._convert(arm, base[..., :3], rotations.matrix_of(base[..., 3:6]), self.representation))
        return np.concatenate(arms, axis=-1).astype(np.float32)

    def _convert(self, arm: np.ndarray, origin: np.ndarray, frame: np.ndarray, representation: str) -> np.ndarray:
        raise NotImplementedError


class RelativePoses(_PoseTransform):
    """Expresses poses relative to a base pose, with rotations in the 6-D form.

    A pose `[B, T, 6]`, which is a position and a rotation vector, becomes float32 `[B, T, 9]`, which is a position and
    the first two rows of a rotation matrix. Columns after the pose, such as a gripper's width, stay as they are.

    Args:
        key: The key of the poses, or a list of such keys.
        base: The key of the base pose. With a list of bases, the columns of the poses are shared equally among that
            many arms.
        representation: One of UMI's representations. `relative` gives each pose in the base's frame, and `absolute`
            ignores the base. `rel` subtracts the base in the world's axes, and `delta` does that from each step to the
            next.
        into: The key of the result, or a list with one key for each entry of `key`. None overwrites `key`.
        slot: The place of the current step, if the base has a time axis. None is the step at offset 0 of its window, or
            the last one of an array that comes from no window.

    Example:
        ```python
        batch = {"action": np.ones((2, 16, 7)), "pose": np.ones((2, 6))}
        assert T.RelativePoses("action", base="pose").map(batch)["action"].shape == (2, 16, 10)
        ```
    """

    def _convert(self, arm: np.ndarray, origin: np.ndarray, frame: np.ndarray, representation: str) -> np.ndarray:
        if arm.shape[-1] < 6:
            raise ConfigError(f"{self} needs 6 columns for each arm, not {arm.shape[-1]}.")
        position = arm[..., :3]
        rotation = rotations.matrix_of(arm[..., 3:6])
        if representation == "delta":
            origin = np.concatenate([origin, position[:, :-1]], axis=1)
            frame = np.concatenate([frame, rotation[:, :-1]], axis=1)
        if representation == "relative":
            position = (_inverse(frame) @ (position - origin)[..., None])[..., 0]
            rotation = _inverse(frame) @ rotation
        elif representation in ("rel", "delta"):
            position = position - origin
            rotation = rotation @ _inverse(frame)
        return np.concatenate([position, rotation[..., 0, :], rotation[..., 1, :], arm[..., 6:]], axis=-1)


class AbsolutePoses(_PoseTransform):
    """Undoes `RelativePoses`, so that a robot can execute a prediction.

    The two predicted rows of each rotation matrix need not be orthonormal.

    Args:
        key: The key of the relative poses `[B, T, 9]`, or a list of such keys. Further columns stay as they are.
        base: The key of the base pose, or a list with one key for each arm.
        representation: The representation that `RelativePoses` was given.
        into: The key of the result, or a list with one key for each entry of `key`. None overwrites `key`.
        slot: The `slot` that `RelativePoses` was given.

    Example:
        ```python
        prediction = {"action": np.array([[[0, 0, 0.1, 1, 0, 0, 0, 1, 0]]]), "pose": np.zeros((1, 6))}
        assert T.AbsolutePoses("action", base="pose").map(prediction)["action"].shape == (1, 1, 6)
        ```
    """

    def _convert(self, arm: np.ndarray, origin: np.ndarray, frame: np.ndarray, representation: str) -> np.ndarray:
        if arm.shape[-1] < 9:
            raise ConfigError(f"{self} needs 9 columns for each arm, not {arm.shape[-1]}.")
        position = arm[..., :3]
        rotation = rotations.matrix_of_rows(arm[..., 3:9])
        if representation == "delta":
            position = position.cumsum(axis=1)
            for step in range(1, arm.shape[1]):
                rotation[:, step] = rotation[:, step] @ rotation[:, step - 1]
        if representation == "relative":
            position = origin + (frame @ position[..., None])[..., 0]
            rotation = frame @ rotation
        elif representation in ("rel", "delta"):
            position = origin + position
            rotation = rotation @ frame
        return np.concatenate([position, rotations.vector_of_matrix(rotation), arm[..., 9:]], axis=-1)
