"""One dataset of a run: its source, and the anchors that its filters kept."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from grain_robot import arguments
from grain_robot.core.randomness import Keys, keys_at
from grain_robot.core.stage import LAST_POSITION
from grain_robot.episodes.base import Filter, kept_by
from grain_robot.episodes.derive import Derivation, derive
from grain_robot.episodes.filters import Episodes, listed_episodes
from grain_robot.errors import ConfigError
from grain_robot.order.anchors import Anchors
from grain_robot.order.samplers import Draws, EpisodeDraws, Sampler
from grain_robot.sources import access
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.identity import evenly_spaced, numeric_digests
from grain_robot.sources.opening import refuse_lost

_log = logging.getLogger("grain_robot")
_DRAWS_IN_A_DIGEST = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    stored: EpisodeSource
    source: EpisodeSource  # with derived fields
    example: int  # An episode in use, which shows a derived field's shape and type.
    anchors: Anchors
    report: str  # What each filter kept.
    draws: Draws | None = None
    batch_size: int = 32  # For trying a function that cannot take a batch of one.

    @classmethod
    def open(cls, stored: EpisodeSource, episodes: Any = None) -> "Dataset":
        """An anchor at every step of all episodes, or of those that the setting `episodes` lists."""
        name, lengths = access.name_of(stored), stored.episode_lengths
        listed = None if episodes is None else listed_episodes(episodes, stored)
        wanted = range(len(lengths)) if listed is None else sorted(listed)
        refuse_lost(stored, wanted)
        example = next((episode for episode in wanted if lengths[episode]), None)
        if example is None:
            raise ConfigError(f"No sample is left: the {len(wanted)} episodes chosen from {name} have no steps.")
        report = f"{name}: {len(lengths)} episodes and {len(stored)} steps"
        dataset = cls(stored, stored, example, Anchors.everywhere(lengths), report)
        return dataset if listed is None else dataset.filtered(Episodes(listed))

    @property
    def name(self) -> str:
        return access.name_of(self.source)

    def __len__(self) -> int:
        """Samples in an epoch."""
        return len(self.anchors if self.draws is None else self.draws)

    def derived(self, derivations: Sequence[Derivation]) -> "Dataset":
        return dataclasses.replace(self, source=derive(self.source, derivations, self.example))

    def filtered(self, filter_: Filter) -> "Dataset":
        kept = kept_by(filter_, self.anchors, self.source)
        report = (
            f"{self.report}; {filter_._label()} kept {len(kept.distinct_episodes())} episodes and {len(kept)} steps"
        )
        if not len(kept):
            raise ConfigError(f"No sample is left. {report}. Loosen that filter, or shorten the window.")
        return dataclasses.replace(self, anchors=kept, report=report)

    def sampled(self, sampler: Sampler) -> "Dataset":
        draws = sampler.bind(self.anchors, self.source)
        if not isinstance(draws, Draws) or isinstance(draws, np.ndarray):
            raise ConfigError(
                f"{sampler!r}: bind() must return an object with __len__ and take(numbers, keys), not {draws!r:.80}."
            )
        arguments.integer(f"The length of an epoch of {sampler!r}", len(draws), 1, LAST_POSITION)
        return dataclasses.replace(self, draws=draws)

    def drawn(self, numbers: np.ndarray, random_keys: Keys) -> np.ndarray:
        """The anchor numbers that the sampler draws for these samples of an epoch."""
        assert self.draws is not None
        drawn, count = np.asarray(self.draws.take(numbers, random_keys)), len(self.anchors)
        if drawn.shape != numbers.shape or drawn.dtype.kind not in "iu" or ((drawn < 0) | (drawn >= count)).any():
            raise ConfigError(
                f"{self.name}: the sampler's take() must return an anchor number from 0 to {count - 1} for each of "
                f"{len(numbers)} samples, not {drawn!r:.80}."
            )
        return drawn.astype(np.int64, copy=False)

    def log(self) -> None:
        _log.info("%s.", self.report)

    @functools.cached_property
    def fingerprint(self) -> dict[str, Any]:
        """Saved states hold this, so the method is fixed."""
        episodes, steps, _ = self.anchors.take(evenly_spaced(len(self.anchors)))
        last_steps = self.stored.episode_lengths[episodes] - 1
        rows = access.episode_starts(self.stored)[episodes] + np.minimum(steps, last_steps)
        found = {"samples": len(self), "anchors": len(self.anchors), "anchors_digest": self.anchors.digest()}
        found["fields"] = numeric_digests(self.stored, rows)
        # Version 1 knows the draws of `rewind` by their number alone. Any other sampler is known by what it draws.
        if self.draws is not None and not isinstance(self.draws, EpisodeDraws):
            probes = np.arange(_DRAWS_IN_A_DIGEST)
            numbers = np.array([probe * len(self) // len(probes) for probe in probes.tolist()])
            drawn = self.drawn(numbers, keys_at(0, probes)).astype("<i8")
            found["sampler"] = hashlib.sha256(drawn.tobytes()).hexdigest()[:16]
        return found
