"""Training and validation episodes. A split depends on the number of episodes alone, whatever other filters do."""

import dataclasses

import numpy as np

from grain_robot import arguments
from grain_robot.core.randomness import hash_of, keyed
from grain_robot.episodes.base import Filter
from grain_robot.order.anchors import Anchors
from grain_robot.sources.base import EpisodeSource

PARTS = ("train", "val")


@dataclasses.dataclass(frozen=True)
class Split(Filter):
    """Keeps the `train` or `val` part of a seeded split. A fraction above 0 gives each part at least one episode.

    Example:
        config.filters = (gr.transforms.Split("val", val_fraction=0.05),)
    """

    part: str
    val_fraction: float
    seed: int = 0

    def __post_init__(self) -> None:
        arguments.choice("split", self.part, PARTS)
        arguments.number("The validation fraction", self.val_fraction, 0, 1)
        arguments.integer("The split's seed", self.seed)

    def keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        count = len(source.episode_lengths)
        val = self._validation(count)
        is_val = self.part.lower() == "val"
        return anchors.in_episodes(val if is_val else self._training(np.setdiff1d(np.arange(count), val)))

    def _held_out(self, count: int) -> int:
        return min(max(1, round(count * self.val_fraction)), count - 1) if self.val_fraction else 0

    def _validation(self, count: int) -> np.ndarray:
        return np.argsort(keyed(hash_of(self.seed, "split"), np.arange(count)))[: self._held_out(count)]

    def _training(self, episodes: np.ndarray) -> np.ndarray:
        return episodes

    def _label(self) -> str:
        return f"the {self.part} split"
