"""The validation split of Diffusion Policy and UMI."""

import dataclasses

import numpy as np

from grain_robot import arguments
from grain_robot.episodes.splits import Split


@dataclasses.dataclass(frozen=True)
class DiffusionPolicySplit(Split):
    """The same episodes as Diffusion Policy and UMI choose, which takes NumPy's generator."""

    max_train_episodes: int | None = None

    def _validation(self, count: int) -> np.ndarray:
        return np.random.default_rng(self.seed).choice(count, self._held_out(count), replace=False)

    def _training(self, episodes: np.ndarray) -> np.ndarray:
        most = self.max_train_episodes
        if most is None or len(episodes) <= arguments.integer("max_train_episodes", most, 1):
            return episodes
        return episodes[np.random.default_rng(self.seed).choice(len(episodes), most, replace=False)]
