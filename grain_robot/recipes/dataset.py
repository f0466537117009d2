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
from grain_robot.errors import ConfigError, DatasetError, may_pass
from grain_robot.order.anchors import Anchors
from grain_robot.order.samplers import Draws, EpisodeDraws, Sampler
from grain_robot.sources import access
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.identity import evenly_spaced, identifying_fields, numeric_digest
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

    def fingerprint(self) -> tuple[dict[str, Any], dict[str, DatasetError]]:
        """What a saved state holds, and the fields that it lacks for now. The method is fixed.

        A field that cannot be read must not keep a run from saving its state, so it is left out, and tried again the
        next time.
        """
        episodes, steps, _ = self.anchors.take(evenly_spaced(len(self.anchors)))
        last_steps = self.stored.episode_lengths[episodes] - 1
        rows = access.episode_starts(self.stored)[episodes] + np.minimum(steps, last_steps)
        names, failures = identifying_fields(self.stored), {}
        for name in [name for name in names if name not in self._digests]:
            try:
                self._digests[name] = numeric_digest(self.stored, name, rows)
            except DatasetError as error:
                failures[name] = error
                if access.info_of(self.stored).remote and may_pass(error):  # Each further field would wait as long.
                    failures |= {each: error for each in names if each not in self._digests}
                    break
        found = {"samples": len(self), "anchors": len(self.anchors), "anchors_digest": self._anchors_digest}
        fields = {name: self._digests[name] for name in names if name in self._digests}
        return found | {"fields": fields} | self._sampler_digest, failures

    @functools.cached_property
    def _digests(self) -> dict[str, str]:
        return {}

    @functools.cached_property
    def _anchors_digest(self) -> str:
        return self.anchors.digest()

    @functools.cached_property
    def _sampler_digest(self) -> dict[str, str]:
        # Version 1 knows the draws of `rewind` by their number alone. Any other sampler is known by what it draws.
        if self.draws is None or isinstance(self.draws, EpisodeDraws):
            return {}
        probes = np.arange(_DRAWS_IN_A_DIGEST)
        numbers = np.array([probe * len(self) // len(probes) for probe in probes.tolist()])
        return {
            "sampler": hashlib.sha256(self.drawn(numbers, keys_at(0, probes)).astype("<i8").tobytes()).hexdigest()[:16]
        }
