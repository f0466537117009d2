"""Actions relative to the current state, and back."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from grain_robot.batch.base import Transform
from grain_robot.core.tree import Flat, get
from grain_robot.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class _ShiftActions(Transform):
    mask: Sequence[bool]
    actions: str = "actions"
    state: str = "state"
    slot: int = -1

    def _shifted(self, batch: Flat, sign: int) -> Flat:
        actions, state, width = get(batch, self.actions), get(batch, self.state), len(self.mask)
        state = state[:, self.slot] if state.ndim == 3 else state
        if width > min(actions.shape[-1], state.shape[-1]):
            raise ConfigError(f"{self} has a mask longer than the actions {actions.shape} or the state {state.shape}.")
        shift = sign * np.where(self.mask, state[..., :width], 0)
        shifted = actions.astype(actions.dtype if actions.dtype.kind == "f" else np.result_type(actions, shift))
        shifted[..., :width] += shift[..., None, :] if actions.ndim > state.ndim else shift
        return {**batch, self.actions: shifted}


class DeltaActions(_ShiftActions):
    """Subtracts the current state from every step of a chunk, where the mask is True. The mask may be short.

    If the state has a time axis, `slot` is its current step: the last of a history, `pad_before` in `diffusion_policy`.

    Example:
        DeltaActions([True] * 7, actions="actions", state="observation/joint_position")
    """

    def apply(self, batch: Flat) -> Flat:
        return self._shifted(batch, -1)


class AbsoluteActions(_ShiftActions):
    """Undoes `DeltaActions`.

    Example:
        AbsoluteActions([True] * 7).map({"actions": predicted, "state": state})["actions"]
    """

    def apply(self, batch: Flat) -> Flat:
        return self._shifted(batch, 1)
