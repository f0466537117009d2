"""Training and validation episodes. A split does not depend on what other filters do."""

import collections
import dataclasses

import numpy as np

from grain_robot import arguments
from grain_robot.core.randomness import hash_of, keyed
from grain_robot.episodes.base import Filter
from grain_robot.order.anchors import Anchors
from grain_robot.sources import access
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.labels.names import as_name

PARTS = ("train", "val")
_NAMING_KEYS = ("file_path", "episode_id", "episode_index", "name")


@dataclasses.dataclass(frozen=True)
class Split(Filter):
    """Keeps the training or the validation episodes of a seeded split. It goes in `filters`.

    The split does not depend on what other filters keep.

    Args:
        part: `train` or `val`.
        val_fraction: The share of the episodes that are held out for validation.
        seed: Chooses the episodes. It is independent of the config's seed.
        stable: By default, a fraction above 0 gives each part at least one episode, and adding episodes to the dataset
            moves old ones between the parts. With True, each episode goes by a hash of its own name, so none ever
            moves, but the fraction is only approximate.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        config.filters = (T.Split("val", val_fraction=0.1),)
        batch = gr.make_loader(config).batch(0)
        ```
    """

    part: str
    val_fraction: float
    seed: int = 0
    stable: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        arguments.choice("split", self.part, PARTS)
        arguments.number("The validation fraction", self.val_fraction, 0, 1)
        arguments.integer("The split's seed", self.seed)
        arguments.flag("stable", self.stable)

    def keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        count = len(source.episode_lengths)
        val = self._stable_validation(source) if self.stable else self._validation(count)
        is_val = self.part.lower() == "val"
        return anchors.in_episodes(val if is_val else self._training(np.setdiff1d(np.arange(count), val)))

    def _held_out(self, count: int) -> int:
        return min(max(1, round(count * self.val_fraction)), count - 1) if self.val_fraction else 0

    def _validation(self, count: int) -> np.ndarray:
        return np.argsort(keyed(hash_of(self.seed, "split"), np.arange(count)))[: self._held_out(count)]

    def _stable_validation(self, source: EpisodeSource) -> np.ndarray:
        """Episodes that share a name, or have none, are told apart by their order. Saved states depend on this."""
        earlier: collections.Counter[str] = collections.Counter()
        hashes = []
        for values in zip(*(access.metadata_column(source, key) for key in _NAMING_KEYS), strict=True):
            name = "/".join(as_name(value) for value in values if value is not None)
            hashes.append(int(hash_of(self.seed, "stable split", name, earlier[name])) >> 11)
            earlier[name] += 1
        return np.flatnonzero(np.array(hashes) * 2.0**-53 < self.val_fraction)

    def _training(self, episodes: np.ndarray) -> np.ndarray:
        return episodes

    def _label(self) -> str:
        return f"the {self.part} split"
