"""Which steps a key takes around its anchor, and what stands in past an episode's ends."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from grain_robot import arguments, limits
from grain_robot.errors import ConfigError


@dataclasses.dataclass(frozen=True, init=False)
class Window:
    """The steps that a key takes, as offsets from the anchor. One number gives no time axis.

    Args:
        offsets: In steps. A fractional one interpolates between the two steps around it.
        padding: Past the episode's ends, `edge` repeats its first or last step, `stride` repeats the nearest step that
            the window itself reaches (the edge, if it reaches none), and `zero` gives zeros.
        rotation: The field holds rotation vectors or (x, y, z, w) quaternions, and is interpolated along the arc.

    Example:
        gr.configs.chunks(path, {"action": gr.transforms.Window(range(16), padding="zero")})
    """

    offsets: float | tuple[float, ...]
    padding: str
    rotation: bool

    def __init__(self, offsets: Any, padding: str = "edge", rotation: bool = False) -> None:
        offsets = offsets.tolist() if isinstance(offsets, np.ndarray) else offsets
        listed = isinstance(offsets, Iterable) and not isinstance(offsets, str)
        items = list(itertools.islice(offsets, limits.WINDOW_STEPS + 1)) if listed else [offsets]
        if not 0 < len(items) <= limits.WINDOW_STEPS:
            raise ConfigError(f"A window needs at least one step, and at most the limit of {limits.WINDOW_STEPS}.")
        steps = [
            arguments.number("A window's offset", each, -limits.EPISODE_STEPS, limits.EPISODE_STEPS) for each in items
        ]
        steps = [int(step) if step.is_integer() else step for step in steps]
        object.__setattr__(self, "offsets", tuple(steps) if listed else steps[0])
        object.__setattr__(self, "padding", arguments.choice("padding", padding, ("edge", "stride", "zero")))
        object.__setattr__(self, "rotation", arguments.flag("rotation", rotation))
