"""Keys that are a function of the anchors."""

import dataclasses
from collections.abc import Callable
from typing import Self

import numpy as np

from grain_robot import arguments
from grain_robot.core.field import Field
from grain_robot.core.spec import KeySpec, Spec, show
from grain_robot.core.tree import Flat
from grain_robot.errors import ConfigError
from grain_robot.order.anchors import Anchors
from grain_robot.readers.base import Reader
from grain_robot.readers.plan import Plan
from grain_robot.sources.base import EpisodeSource


@dataclasses.dataclass(frozen=True)
class Computed(Reader):
    """Gives one key that a function computes from the anchors of a batch.

    Args:
        key: The key's name in the batch.
        function: Takes a `Plan`, and returns an array `[B, ...]`.
        field: The shape and type of the value in one sample, or at one step if `steps` is given.
        steps: The length of the key's time axis, or None if it has none.

    Example:
        ```python
        done = R.Computed("done", lambda plan: plan.steps == plan.lengths - 1, gr.sources.Field((), bool))
        config = gr.configs.chunks("data/bridge", {"action": 0})
        config.readers = [done]
        assert gr.make_loader(config).batch(0)["done"].shape == (32,)
        ```
    """

    key: str
    function: Callable[[Plan], np.ndarray]
    field: Field
    steps: int | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        arguments.name("Computed's key", self.key)
        arguments.function("Computed's function", self.function)
        if not isinstance(self.field, Field):
            raise ConfigError(f"Computed's field must be such as gr.sources.Field((), bool), not {self.field!r:.80}.")
        KeySpec(self.field, self.steps)

    def bind(self, anchors: Anchors, source: EpisodeSource) -> tuple[Self, Spec]:
        return self, {self.key: KeySpec(self.field, self.steps)}

    def read(self, plan: Plan) -> Flat:
        values = np.asarray(self.function(plan))
        dtype = self.field.dtype
        is_text = values.dtype.kind in "OU"
        if is_text == dtype.hasobject:
            with np.errstate(invalid="ignore"):
                converted = values.astype(dtype)
            if dtype.kind in "fO" or np.array_equal(converted, values):
                return {self.key: converted}
        raise ConfigError(
            f"The function of {self.key!r} gave {show(values.shape, values.dtype)}, which {self.field} cannot hold."
        )


@dataclasses.dataclass(frozen=True)
class StepsToEnd(Reader):
    """Gives an int64 key that counts the steps from the anchor to the episode's last step, where it is 0.

    Args:
        key: The key's name in the batch.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        config.readers = [R.StepsToEnd()]
        is_last = gr.make_loader(config).batch(0)["steps_to_end"] == 0
        ```
    """

    key: str = "steps_to_end"

    def __post_init__(self) -> None:
        arguments.name("StepsToEnd's key", self.key)

    def bind(self, anchors: Anchors, source: EpisodeSource) -> tuple[Self, Spec]:
        return self, {self.key: KeySpec(Field((), np.int64))}

    def read(self, plan: Plan) -> Flat:
        return {self.key: np.maximum(plan.lengths - 1 - plan.steps, 0)}  # A preset may take anchors past the end.
