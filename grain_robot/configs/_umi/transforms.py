"""The stages that only the UMI preset needs."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from grain_robot.batch.base import RandomTransform
from grain_robot.core.randomness import Keys
from grain_robot.core.tree import Flat, get


@dataclasses.dataclass(frozen=True)
class RepeatLastFrame(RandomTransform):
    """With some probability, where the key `when` is True, fills these histories with their last slot."""

    histories: Sequence[str]
    probability: float
    when: str

    def apply(self, batch: Flat, keys: Keys) -> Flat:
        chosen = get(batch, self.when) & (keys.uniform("repeat") < self.probability)
        repeated = {key: get(batch, key).copy() for key in self.histories}
        for value in repeated.values():
            value[chosen] = value[chosen, -1:]
        return batch | repeated


def never_below(widths: np.ndarray, threshold: float) -> np.ndarray:
    """For each step of an episode, whether the gripper has stayed at least this wide so far."""
    return np.logical_and.accumulate(~(widths.reshape(len(widths), -1)[:, 0] < threshold))
