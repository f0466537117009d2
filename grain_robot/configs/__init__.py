"""The presets. Each returns a locked `ml_collections.ConfigDict` for `gr.make_loader`.

A config holds its preset's arguments, and settings that all presets share, such as `batch_size`, `seed` and
`transforms`. A change to any of them takes effect at the next `gr.make_loader`, or is refused there.

Example:
    ```python
    config = gr.configs.droid("data/droid")
    config.batch_size, config.action_horizon = 8, 4
    assert gr.make_loader(config).batch(0)["actions"].shape == (8, 4, 8)
    ```
"""

from grain_robot.configs._chunks import chunks
from grain_robot.configs._combine import concat, from_dataset, mix
from grain_robot.configs._custom import custom
from grain_robot.configs._diffusion_policy.preset import diffusion_policy
from grain_robot.configs._droid.preset import droid
from grain_robot.configs._lerobot import lerobot
from grain_robot.configs._minestudio.preset import minestudio, minestudio_events
from grain_robot.configs._open_x.mixture import open_x_mix
from grain_robot.configs._open_x.preset import open_x
from grain_robot.configs._open_x.table import register_open_x
from grain_robot.configs._rewind.preset import rewind
from grain_robot.configs._umi.preset import umi
from grain_robot.configs._umi.steps import umi_steps

__all__ = [
    "chunks",
    "concat",
    "custom",
    "diffusion_policy",
    "droid",
    "from_dataset",
    "lerobot",
    "minestudio",
    "minestudio_events",
    "mix",
    "open_x",
    "open_x_mix",
    "register_open_x",
    "rewind",
    "umi",
    "umi_steps",
]
