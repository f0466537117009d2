"""Actions relative to the current state, and back."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import ClassVar

import numpy as np

from grain_robot import arguments
from grain_robot.batch import masks, present
from grain_robot.batch.base import Keyed, Writes
from grain_robot.batch.builtin import SpecTransform
from grain_robot.batch.dimensions import with_dimensions
from grain_robot.core.corrections import Correction
from grain_robot.core.spec import Spec
from grain_robot.core.tree import Flat
from grain_robot.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class _ShiftActions(SpecTransform):
    mask: Sequence[bool]
    actions: Keyed = "actions"
    state: str = "state"
    slot: int | None = None
    _LISTED = ("actions",)
    _SIGN: ClassVar[int]

    def __post_init__(self) -> None:
        name = type(self).__name__
        flags = tuple(arguments.flag(f"Each entry of {name}' mask", each) for each in arguments.as_tuple(self.mask))
        object.__setattr__(self, "mask", flags)
        self._check_lists()
        arguments.name(f"{name}' state", self.state)
        if self.slot is not None:
            arguments.integer(f"{name}' slot", self.slot, None)

    def _corrections(self, spec: Spec) -> list[Correction]:
        return present.corrections(self, spec, [self.state], self.slot)

    def _changes_its_reference(self) -> bool:
        return self.actions == self.state

    def _written(self, spec: Spec) -> Writes:
        return {self.actions: [self.actions, *self._references([self.actions])]}

    def _references(self, predicted: Collection[str]) -> Collection[str]:
        return [self.state] if self.actions in predicted and any(self.mask) else []

    def _apply(self, batch: Flat, spec: Spec) -> Flat:
        shifted = self._shifted(batch, spec, self._SIGN)
        for state in self._references([self.actions]):
            present.require_reference(self, batch, spec, self.actions, state)
        if (is_absent := masks.absent_samples(batch, spec, self.actions)) is not None:
            shifted[self.actions][is_absent] = 0
        return shifted

    def _undo(self, prediction: Flat, before: Flat) -> Flat:
        if self.actions not in prediction:
            return prediction
        both = {self.state: before[self.state], self.actions: prediction[self.actions]}
        return prediction | {self.actions: self._shifted(both, self._input_spec(before), -self._SIGN)[self.actions]}

    def _current_state(self, batch: Flat, spec: Spec, actions: np.ndarray) -> np.ndarray:
        """The state without a time axis, shaped to broadcast over the actions."""
        state = with_dimensions(batch, spec, self.state)
        # A state `[B, N, D]` without a time axis counts as a history too, unless the actions have more axes than that.
        if spec[self.state].steps is not None or (state.ndim == 3 and actions.ndim <= 3):
            state = present.step_of(self, state, spec, self.state, self.slot)
        if state.ndim > actions.ndim or state.shape[1:-1] != actions.shape[actions.ndim - state.ndim + 1 : -1]:
            raise ConfigError(f"{self} cannot match the actions {spec[self.actions]} and the state {spec[self.state]}.")
        return state.reshape(len(state), *[1] * (actions.ndim - state.ndim), *state.shape[1:])

    def _shifted(self, batch: Flat, spec: Spec, sign: int) -> Flat:
        actions = with_dimensions(batch, spec, self.actions)
        width = len(self.mask)
        state = self._current_state(batch, spec, actions)
        if actions.dtype.hasobject or state.dtype.hasobject:
            raise ConfigError(f"{self} needs numbers, not text.")
        if width > min(actions.shape[-1], state.shape[-1]):
            raise ConfigError(
                f"{self} has a mask longer than the actions {spec[self.actions]} or the state {spec[self.state]}."
            )
        shift = sign * np.where(self.mask, state[..., :width], 0)
        shifted = actions.astype(actions.dtype if actions.dtype.kind == "f" else np.result_type(actions, shift))
        shifted[..., :width] += shift
        return {**batch, self.actions: shifted.reshape(batch[self.actions].shape)}


class DeltaActions(_ShiftActions):
    """Makes actions relative, by subtracting the current state from every step of an action chunk.

    Args:
        mask: For each dimension, whether to subtract the state. Dimensions past the end of the mask stay as they are.
        actions: The key of the actions, or a list of such keys.
        state: The key of the state.
        slot: The place of the current step, if the state has a time axis. None is the step at offset 0 of its window,
            or the last one of an array that comes from no window.

    Example:
        ```python
        config = gr.configs.droid("data/droid")
        config.transforms = (T.DeltaActions([True] * 7, state="observation/joint_position"),)
        batch = gr.make_loader(config).batch(0)
        ```
    """

    _SIGN = -1


class AbsoluteActions(_ShiftActions):
    """Undoes `DeltaActions`, by adding the current state to every step of an action chunk.

    Args:
        mask: For each dimension, whether to add the state. Dimensions past the end of the mask stay as they are.
        actions: The key of the actions, or a list of such keys.
        state: The key of the state.
        slot: The `slot` that `DeltaActions` was given.

    Example:
        ```python
        prediction = {"actions": np.zeros((1, 16, 8)), "state": np.ones((1, 8))}
        actions = T.AbsoluteActions([True] * 7).map(prediction)["actions"]
        assert actions[0, 0].tolist() == [1] * 7 + [0]
        ```
    """

    _SIGN = 1
