"""Fields computed from whole episodes, before filtering and chunking, for what a window cannot see far enough for."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from grain_robot import arguments
from grain_robot.core.corrections import Correction
from grain_robot.errors import ConfigError, DamagedRowError
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.derived import DerivedSource, Formula


class Derivation(abc.ABC):
    @abc.abstractmethod
    def _applied(self, source: EpisodeSource, is_needed: np.ndarray, examples: Sequence[int]) -> EpisodeSource:
        """The source with more fields. `is_needed` marks the episodes that samples may come from.

        `examples` are a few of those, any of which shows a new field's shape and type.
        """

    def _corrections(self, source: EpisodeSource) -> list[Correction]:
        """The mended defaults that change what this adds to a source. Only the restore of an older state asks."""
        return []


class ByFormula(Derivation):
    @abc.abstractmethod
    def _formula(self) -> Formula: ...

    def _applied(self, source: EpisodeSource, is_needed: np.ndarray, examples: Sequence[int]) -> EpisodeSource:
        for example in examples[:-1]:
            with contextlib.suppress(DamagedRowError):  # One damaged record does not keep a run from starting.
                return DerivedSource(source, self._formula(), example)
        return DerivedSource(source, self._formula(), examples[-1])


@dataclasses.dataclass(frozen=True)
class Derive(ByFormula):
    """Adds or replaces a field, by calling a function on each whole episode. It goes in `derived`.

    Args:
        name: The name of the field.
        inputs: The names of the fields that the function takes.
        function: Takes one episode's array `[T, ...]` of each input, and returns an array `[T, ...]`.
        is_image: Whether the result is an image, which `image_size` resizes. With None, a result `[T, H, W, C]` with 1,
            3 or 4 channels is an image if it is uint8 or uint16, or if it is floats computed from an image.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"return": 0})
        config.derived = (T.Derive("return", ["reward"], lambda reward: np.cumsum(reward[::-1])[::-1]),)
        assert gr.make_loader(config).batch(0)["return"].shape == (32,)
        ```
    """

    name: str
    inputs: Sequence[str]
    function: Callable[..., np.ndarray]
    is_image: bool | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        arguments.name("Derive's name", self.name)
        object.__setattr__(self, "inputs", arguments.names("Derive's inputs", self.inputs))
        arguments.function("Derive's function", self.function)
        if self.is_image is not None:
            arguments.flag("is_image", self.is_image)

    def _formula(self) -> Formula:
        return Formula(self.name, self.inputs, self.function, self.is_image)


@dataclasses.dataclass(frozen=True)
class _Gripper(ByFormula):
    field: str
    column: int = -1

    def __post_init__(self) -> None:
        arguments.name(f"{type(self).__name__}'s field", self.field)
        arguments.integer(f"{type(self).__name__}'s column", self.column, None)

    def _formula(self) -> Formula:
        return Formula(self.field, [self.field], self._compute)

    def _compute(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.hasobject or (values.ndim > 1 and not -values.shape[-1] <= self.column < values.shape[-1]):
            raise ConfigError(f"{self} finds no such column of numbers in {values.dtype}{list(values.shape[1:])}.")
        gripper = values[..., self.column] if values.ndim > 1 else values
        gripper[...] = self._rewrite(gripper)
        return values

    @abc.abstractmethod
    def _rewrite(self, gripper: np.ndarray) -> np.ndarray: ...


class BinarizeGripper(_Gripper):
    """Makes a gripper's values 0 or 1, as Octo does. It goes in `derived`.

    A value above 0.95 becomes 1, and a value below 0.05 becomes 0. Any other takes the result of the next step that has
    such a value, or the episode's last value if there is no such step.

    Args:
        field: The field that holds the gripper's values.
        column: The gripper's column in that field.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        config.derived = (T.BinarizeGripper("action", column=-1),)
        batch = gr.make_loader(config).batch(0)
        ```
    """

    def _rewrite(self, gripper: np.ndarray) -> np.ndarray:
        opened = gripper > 0.95
        closed = gripper < 0.05
        decided = np.flatnonzero(opened | closed)
        return np.append(opened[decided], gripper[-1])[np.searchsorted(decided, np.arange(len(gripper)))]


class GripperFromCommands(_Gripper):
    """Turns a gripper's commands into its state, 1 for open and 0 for closed, as Octo does. It goes in `derived`.

    A command below -0.1 opens the gripper, and one above 0.1 closes it. Any other leaves it as it is.

    Args:
        field: The field that holds the commands.
        column: The gripper's column in that field.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        config.derived = (T.GripperFromCommands("action", column=-1),)
        assert np.isin(gr.make_loader(config).batch(0)["action"][..., -1], [0, 1]).all()
        ```
    """

    def _rewrite(self, gripper: np.ndarray) -> np.ndarray:
        commands = np.flatnonzero(np.abs(gripper) > 0.1)
        opens = gripper[commands] < 0
        states = np.append(not opens[:1].any(), opens)  # It starts as the opposite of the first command.
        return states[np.searchsorted(commands, np.arange(len(gripper)), side="right")]


@dataclasses.dataclass(frozen=True)
class ActionsFromStates(ByFormula):
    """Replaces an action's first dimensions by the change to the next state, as Octo does. It goes in `derived`.

    The last step has no next state, so it repeats the action before it. With `Trim(end=1)`, no sample is cut there.

    Args:
        action: The field of the actions.
        state: The field of the states.
        dimensions: The number of dimensions to replace.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        config.derived = (T.ActionsFromStates("action", "observation/state", 6),)
        config.filters = (T.Trim(end=1),)
        batch = gr.make_loader(config).batch(0)
        ```
    """

    action: str
    state: str
    dimensions: int

    def __post_init__(self) -> None:
        arguments.names("ActionsFromStates' action and state", [self.action, self.state])
        arguments.integer("ActionsFromStates' dimensions", self.dimensions)

    def _formula(self) -> Formula:
        return Formula(self.action, [self.action, self.state], self._compute)

    def _compute(self, action: np.ndarray, state: np.ndarray) -> np.ndarray:
        if any(each.ndim < 2 or each.shape[1] < self.dimensions for each in (action, state)):
            raise ConfigError(f"{self} needs that many dimensions, not {action.shape[1:]} and {state.shape[1:]}.")
        action[:-1, : self.dimensions] = np.diff(state[:, : self.dimensions], axis=0)
        action[-1] = action[max(len(action) - 2, 0)]
        return action
