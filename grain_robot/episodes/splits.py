"""Training and validation episodes. A split does not depend on what other filters do."""

import collections
import dataclasses
from typing import Literal

import numpy as np

from grain_robot import arguments
from grain_robot.core.corrections import Correction
from grain_robot.core.randomness import hash_of, keyed
from grain_robot.core.rows import without
from grain_robot.episodes.base import Filter
from grain_robot.errors import ConfigError
from grain_robot.order.anchors import Anchors
from grain_robot.sources import lasting_ids
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.splits import first_parts

_LIKELY_TO_HAVE_BOTH = 1024  # episodes
PARTS = ("train", "val")
_V1_NAMING_KEYS = ("file_path", "episode_id", "episode_index", "name")
_CORRECTIONS = [
    Correction(
        "stable_split",
        "T.Split goes by each episode's lasting id, so that none moves as data is added. The run had another split if "
        "it left `stable` out.",
        "stable=False",
        moves_anchors=True,
    ),
    Correction(
        "split_by_lasting_id",
        "The run also had another split if it gave stable=True, which went by names that episodes may share.",
        'stable="v1"',
        moves_anchors=True,
    ),
]


@dataclasses.dataclass(frozen=True)
class Split(Filter):
    """Keeps the training or the validation episodes of a seeded split. It goes in `filters`.

    The split does not depend on what other filters keep. A split with an empty part is an error, unless the fraction
    is exactly 0 or 1. The episodes that gaps have made of one recording stay together.

    Args:
        part: `train` or `val`.
        val_fraction: The share of the episodes that are held out for validation.
        seed: Chooses the episodes. It is independent of the config's seed.
        stable: With True, each episode goes by a hash of its lasting id, so it stays in its part when data is added,
            moved, listed or converted. The fraction is then approximate. With False, the fraction is exact, and adding
            episodes moves old ones between the parts. `v1` goes by names alone, for a run that was saved with it.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        config.filters = (T.Split("val", val_fraction=0.25),)
        batch = gr.make_loader(config).batch(0)
        ```
    """

    part: str
    val_fraction: float
    seed: int = 0
    stable: bool | Literal["v1"] = dataclasses.field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        arguments.choice("split", self.part, PARTS)
        arguments.number("The validation fraction", self.val_fraction, 0, 1)
        arguments.integer("The split's seed", self.seed)
        if not isinstance(self.stable, bool | np.bool_) and self.stable != "v1":
            raise ConfigError(f"stable must be True, False or 'v1', not {self.stable!r:.80}.")

    def keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        episodes = anchors.distinct_episodes()
        self._require_both_parts(source, episodes)
        return anchors.in_episodes(self._in_part(source, episodes))

    def _in_part(self, source: EpisodeSource, episodes: np.ndarray) -> np.ndarray:
        """Those of these episodes that are in the part."""
        is_val = self._is_validation(source, episodes)
        return episodes[is_val if self.part.lower() == "val" else ~is_val]

    def _is_validation(self, source: EpisodeSource, episodes: np.ndarray) -> np.ndarray:
        if self.stable == "v1":
            return np.isin(first_parts(source)[episodes], self._v1_validation(source))
        if not self.stable:
            firsts = first_parts(source)
            recordings = np.unique(firsts)
            return np.isin(firsts[episodes], recordings[self._validation(len(recordings))])
        is_val = np.zeros(len(episodes), bool)
        if self.val_fraction:
            for place, lasting_id in enumerate(lasting_ids.ids_of(source, episodes)):
                # A training run must be able to go on after it has met a damaged episode, so that one stays with it.
                is_known = lasting_id != lasting_ids.UNKNOWN
                is_val[place] = is_known and self._is_held_out("lasting split", lasting_ids.of_recording(lasting_id))
        return is_val

    def _is_held_out(self, *name: object) -> bool:
        return (int(hash_of(self.seed, *name)) >> 11) * 2.0**-53 < self.val_fraction

    def _require_both_parts(self, source: EpisodeSource, anchored: np.ndarray) -> None:
        """Looks beyond the episodes that have anchors only as far as it must, as their files may need fetching."""
        if self.val_fraction in (0, 1) or (self.stable and source._has_writers()):  # The other part may yet come.
            return
        if len(set(self._is_validation(source, anchored[:_LIKELY_TO_HAVE_BOTH]).tolist())) == len(PARTS):
            return
        with_steps = np.flatnonzero(source.episode_lengths)
        others = without(with_steps, anchored)
        found = set(self._is_validation(source, anchored).tolist())
        looked_at = 0
        while len(found) < len(PARTS) and looked_at < len(others):
            looked_at = 2 * looked_at + 1
            found.update(self._is_validation(source, others[:looked_at]).tolist())
        if len(found) < len(PARTS):
            empty = "training" if True in found else "validation"
            remedy = "Change its fraction or seed"
            if self.stable and len(with_steps) > 1:
                remedy += ", or set stable=False for an exact share of data that will not grow"
            raise ConfigError(
                f"No sample is left for {empty}: a split of {self.val_fraction:g} puts none of the {len(with_steps)} "
                f"episodes of {source.source_info.name} there. {remedy}. A fraction of 0 trains on every episode."
            )

    def _held_out(self, count: int) -> int:
        return min(max(1, round(count * self.val_fraction)), count - 1) if self.val_fraction else 0

    def _validation(self, count: int) -> np.ndarray:
        return np.argsort(keyed(hash_of(self.seed, "split"), np.arange(count)))[: self._held_out(count)]

    def _v1_validation(self, source: EpisodeSource) -> np.ndarray:
        """Episodes that share a name, or have none, are told apart by their order. Saved states depend on this."""
        earlier: collections.Counter[str] = collections.Counter()
        is_val = []
        for values in zip(*(source.metadata_column(key) for key in _V1_NAMING_KEYS), strict=True):
            name = "/".join(lasting_ids.as_name(value) for value in values if value is not None)
            is_val.append(self._is_held_out("stable split", name, earlier[name]))
            earlier[name] += 1
        return np.flatnonzero(is_val)

    def _corrections(self, source: EpisodeSource) -> list[Correction]:
        return _CORRECTIONS if self.stable and self.stable != "v1" and self.val_fraction else []

    def _label(self) -> str:
        return f"the {self.part} split"
