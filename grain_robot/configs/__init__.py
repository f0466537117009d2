"""One preset for each recipe. Each returns a locked `ml_collections.ConfigDict` for `gr.make_loader`."""

from grain_robot.configs._chunks import chunks
from grain_robot.configs._combine import concat, mix
from grain_robot.configs._diffusion_policy.preset import diffusion_policy
from grain_robot.configs._droid.preset import droid
from grain_robot.configs._lerobot import lerobot
from grain_robot.configs._minestudio.preset import minestudio, minestudio_events
from grain_robot.configs._rewind.preset import rewind
from grain_robot.configs._umi.preset import umi, umi_steps

__all__ = [
    "chunks",
    "concat",
    "diffusion_policy",
    "droid",
    "lerobot",
    "minestudio",
    "minestudio_events",
    "mix",
    "rewind",
    "umi",
    "umi_steps",
]
