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
    """The base class of samplers, which choose how often each anchor is drawn. A subclass implements `bind`.

    Without a sampler, an epoch visits every anchor once.

    Example:
        ```python
        class UniformDraws:
            def __init__(self, count):
                self.count = count

            def __len__(self):
                return self.count

            def take(self, numbers, keys):
                return keys.integers("anchor", self.count)

        class WithReplacement(R.Sampler):
            def bind(self, anchors, source):
                return UniformDraws(len(anchors))

        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        config.recipe = R.Recipe(sampler=WithReplacement())
        batch = gr.make_loader(config).batch(0)
        ```
    """

    @abc.abstractmethod
    def bind(self, anchors: Anchors, source: EpisodeSource) -> Draws:
        """Prepares the draws for one dataset, before any batch is read. The example of the class shows how.

        Args:
            anchors: The anchors that the filters kept.
            source: The dataset, with its derived fields.

        Returns:
            An object with two methods. `__len__()` gives the number of samples in an epoch. `take(numbers, keys)` gets
                each sample's number in its epoch and its random key, and returns an anchor's number for each.
        """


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
