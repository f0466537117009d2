"""Samplers draw anchors in place of a visit to each one."""

import abc
import dataclasses
from typing import Protocol, runtime_checkable

import numpy as np

from grain_robot.core.randomness import Keys
from grain_robot.order.anchors import Anchors
from grain_robot.sources.base import EpisodeSource


@runtime_checkable
class Draws(Protocol):
    """What a sampler gives for one dataset: any object with these two methods."""

    def __len__(self) -> int:
        """The number of samples in an epoch."""

    def take(self, numbers: np.ndarray, keys: Keys) -> np.ndarray:
        """An anchor's number for each sample, from the sample's number in its epoch and from its random key."""


class Sampler(abc.ABC):
    """Chooses which anchors are drawn, and how often.

    Example:
        class Early(R.Sampler):
            def bind(self, anchors, source):
                return EarlyDraws(len(anchors))  # It has __len__() and take(numbers, keys).
    """

    @abc.abstractmethod
    def bind(self, anchors: Anchors, source: EpisodeSource) -> Draws:
        """Returns the draws from the anchors that the filters kept. It is called once, before any batch."""


@dataclasses.dataclass(frozen=True)
class ByEpisode(Sampler):
    """`count` times an epoch, draws a uniform episode, whatever its length, and then a uniform anchor in it."""

    count: int

    def bind(self, anchors: Anchors, source: EpisodeSource) -> Draws:
        edges = anchors.starts[np.flatnonzero(np.diff(anchors.episodes, prepend=-1, append=-1))]
        return EpisodeDraws(self.count, edges)


@dataclasses.dataclass(frozen=True)
class EpisodeDraws:
    count: int
    edges: np.ndarray  # The number of each episode's first anchor, and then the number of anchors.

    def __len__(self) -> int:
        return self.count

    def take(self, numbers: np.ndarray, keys: Keys) -> np.ndarray:
        episodes = keys.integers("episode", len(self.edges) - 1)
        return self.edges[episodes] + keys.integers("anchor", self.edges[episodes + 1] - self.edges[episodes])
