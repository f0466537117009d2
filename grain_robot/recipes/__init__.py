"""The stages for a config's `readers`, `sampler` and `edits`; also `Recipe`, and the chain of Grain operators.

Example:
    ```python
    config = gr.configs.chunks("data/bridge", {"observation/state": 0})
    config.readers = [R.Chunk("actions", "action", range(4))]
    batch = gr.make_loader(config).batch(0)
    ```
"""

from grain_robot.core.spec import KeySpec, Mask
from grain_robot.episodes.base import Filter
from grain_robot.order.anchors import Anchors
from grain_robot.order.edits import Exclude, Grow
from grain_robot.order.samplers import Balanced, Sampler, Weighted
from grain_robot.readers.base import Reader
from grain_robot.readers.chunk import Chunk
from grain_robot.readers.computed import Computed, StepsToEnd
from grain_robot.readers.plan import Plan, future_step
from grain_robot.recipes.recipe import Recipe
from grain_robot.recipes.starting import anchors, mix

__all__ = [
    "Anchors",
    "Balanced",
    "Chunk",
    "Computed",
    "Exclude",
    "Filter",
    "Grow",
    "KeySpec",
    "Mask",
    "Plan",
    "Reader",
    "Recipe",
    "Sampler",
    "StepsToEnd",
    "Weighted",
    "anchors",
    "future_step",
    "mix",
]
