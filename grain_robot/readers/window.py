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
    """Says which steps a key takes around its anchor, and what stands in for steps outside the episode.

    Args:
        offsets: A list of offsets from the anchor, in steps. A fractional offset interpolates between the two steps
            around it. A single number gives no time axis.
        padding: `edge` repeats the episode's first or last step, and `zero` gives zeros. `stride` repeats the nearest
            step that the window itself reaches, or the edge if it reaches none.
        rotation: Whether the field holds rotation vectors or (x, y, z, w) quaternions, which are interpolated along the
            shortest arc.
        within: The name of a field, such as a joined `subtask`. The window then keeps to the anchor's segment of it, as
            it otherwise does to the episode. A segment is a row of the joined table, or else a run of equal values.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": T.Window(range(16), padding="zero")})
        batch = gr.make_loader(config).batch(0)
        assert not batch["action"][~batch["masks"]["action"]].any()
        ```
    """

    offsets: float | tuple[float, ...]
    padding: str
    rotation: bool
    within: str | None = dataclasses.field(default=None, repr=False)

    def __init__(
        self, offsets: Any, padding: str = "edge", rotation: bool = False, *, within: str | None = None
    ) -> None:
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
        object.__setattr__(self, "within", None if within is None else arguments.name("within", within))
