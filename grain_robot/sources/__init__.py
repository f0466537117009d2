"""Storage to fields. Knows nothing of training."""

from grain_robot.core.field import Field
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.minestudio.modalities import register_modality

__all__ = ["EpisodeSource", "Field", "register_modality"]
