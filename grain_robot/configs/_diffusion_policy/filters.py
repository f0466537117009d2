"""Diffusion Policy's validation split, which UMI shares, and its anchors past an episode's end."""

import dataclasses

import numpy as np

from grain_robot import arguments
from grain_robot.episodes.splits import Split
from grain_robot.recipes import Anchors, Filter
from grain_robot.sources.base import EpisodeSource


@dataclasses.dataclass(frozen=True)
class DiffusionPolicySplit(Split):
    """Chooses the same episodes as Diffusion Policy and UMI do, and so has to use NumPy's generator."""

    max_train_episodes: int | None = None

    def _validation(self, count: int) -> np.ndarray:
        return np.random.default_rng(self.seed).choice(count, self._held_out(count), replace=False)

    def _training(self, episodes: np.ndarray) -> np.ndarray:
        most = self.max_train_episodes
        if most is None or len(episodes) <= arguments.integer("max_train_episodes", most, 1):
            return episodes
        return episodes[np.random.default_rng(self.seed).choice(len(episodes), most, replace=False)]


@dataclasses.dataclass(frozen=True)
class Overhang(Filter):
    """Goes on taking anchors for some steps past each episode's end. It comes before any filter of steps."""

    steps: int

    def keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        return Anchors(anchors.episodes, anchors.firsts, anchors.counts + self.steps)
