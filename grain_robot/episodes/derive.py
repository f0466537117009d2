"""Fields computed from whole episodes, before filtering and chunking, for what a window cannot see far enough for."""

import abc
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from grain_robot import arguments


class Derivation(abc.ABC):
    @abc.abstractmethod
    def _signature(self) -> tuple[str, Sequence[str]]:
        """The field that it adds or replaces, and those that it reads."""

    @abc.abstractmethod
    def _compute(self, *columns: np.ndarray) -> np.ndarray:
        """From one episode's inputs, which are its own to change."""


@dataclasses.dataclass(frozen=True)
class Derive(Derivation):
    """Adds or replaces the field `name` with `function(*inputs)` of each episode's arrays `[T, ...]`.

    Example:
        config.derived = (gr.transforms.Derive("return", ["reward"], lambda r: np.cumsum(r[::-1])[::-1]),)
    """

    name: str
    inputs: Sequence[str]
    function: Callable[..., np.ndarray]

    def _signature(self) -> tuple[str, Sequence[str]]:
        return self.name, arguments.as_tuple(self.inputs)

    def _compute(self, *columns: np.ndarray) -> np.ndarray:
        return self.function(*columns)


@dataclasses.dataclass(frozen=True)
class _Gripper(Derivation):
    field: str
    column: int = -1

    def _signature(self) -> tuple[str, Sequence[str]]:
        return self.field, [self.field]

    def _compute(self, *columns: np.ndarray) -> np.ndarray:
        (values,) = columns
        gripper = values[..., self.column] if values.ndim > 1 else values
        gripper[...] = self._rewrite(gripper)
        return values

    @abc.abstractmethod
    def _rewrite(self, gripper: np.ndarray) -> np.ndarray: ...


class BinarizeGripper(_Gripper):
    """Makes one column 1 above 0.95 and 0 below 0.05. A value between takes the next decided one, as in Octo.

    Example:
        config.derived = (gr.transforms.BinarizeGripper("action", column=-1),)
    """

    def _rewrite(self, gripper: np.ndarray) -> np.ndarray:
        opened, closed = gripper > 0.95, gripper < 0.05
        decided = np.flatnonzero(opened | closed)
        return np.append(opened[decided], gripper[-1])[np.searchsorted(decided, np.arange(len(gripper)))]


class GripperFromCommands(_Gripper):
    """Turns relative commands (below -0.1 opens, above 0.1 closes) into 1 for open and 0 for closed, as in Octo.

    Example:
        config.derived = (gr.transforms.GripperFromCommands("action/gripper_closedness_action"),)
    """

    def _rewrite(self, gripper: np.ndarray) -> np.ndarray:
        commands = np.flatnonzero(np.abs(gripper) > 0.1)
        opens = gripper[commands] < 0
        states = np.append(not opens[:1].any(), opens)  # It starts as the opposite of the first command.
        return states[np.searchsorted(commands, np.arange(len(gripper)), side="right")]


@dataclasses.dataclass(frozen=True)
class ActionsFromStates(Derivation):
    """Replaces an action's first dimensions by the next change of state, as Octo does for Bridge.

    The last step has no next state and repeats the action before it; `Trim(end=1)` takes no sample there.

    Example:
        config.derived = (gr.transforms.ActionsFromStates("action", "observation/state", 6),)
    """

    action: str
    state: str
    dimensions: int

    def _signature(self) -> tuple[str, Sequence[str]]:
        return self.action, [self.action, self.state]

    def _compute(self, *columns: np.ndarray) -> np.ndarray:
        action, state = columns
        action[:-1, : self.dimensions] = np.diff(state[:, : self.dimensions], axis=0)
        action[-1] = action[max(len(action) - 2, 0)]
        return action
