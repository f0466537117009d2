"""The order that keeps excluded episodes out of batches, and the drawing of a sample in another's place."""

import dataclasses

import numpy as np

from grain_robot.core.randomness import Keys
from grain_robot.errors import ConfigError
from grain_robot.order.base import Order, Wrapper
from grain_robot.order.draws import WeightedDraws
from grain_robot.order.edits import Edits
from grain_robot.order.picks import Ask, DrawSite, KeySource, Picks
from grain_robot.order.remaining import Remaining
from grain_robot.order.sliced import Sliced
from grain_robot.order.stored import Stored

_MOST_DRAWS = 20_000  # for one sample, counting those from excluded episodes, which cost no read


class Redraws:
    """Draws one dataset's samples again. Only the seed and the position decide, so all hosts agree.

    Attributes:
        excluded_from: For each episode, the first position at which it is excluded.
        little_left_from: The positions from which exclusions leave only a small share, each with what they leave.
    """

    def __init__(self, order: Order, edits: Edits, episode_count: int, site: DrawSite) -> None:
        """`order` is the dataset's own. If it has a slice, new draws come from that."""
        stored = order.root
        assert isinstance(stored, Stored)
        self._stored = stored
        is_sliced = any(isinstance(inner, Sliced) and not inner.is_endless for inner in order.lineage())
        self._slice = order.one_epoch(0, keeps_slices=True) if is_sliced else None
        self.site = site
        self.has_exclusions = bool(edits.exclusions)
        self.excluded_from = edits.excluded_from(episode_count)
        self.little_left_from: list[tuple[int, Remaining]] = []
        if not is_sliced and (stored.draws is None or isinstance(stored.draws, WeightedDraws)):
            for position in sorted({position for position, _ in edits.exclusions}):
                remaining = Remaining(stored.anchors, stored.draws, self.excluded_from <= position)
                if remaining.is_small:
                    self.little_left_from.append((position, remaining))

    def require_weight_left(self) -> None:
        for position, remaining in self.little_left_from:
            if not remaining.weight:
                raise ConfigError(
                    f"{self._stored.name}: from position {position} on, edits exclude every anchor whose weight is "
                    "above 0. To stop using one dataset of a mixture, give it the weight 0 with `changes`."
                )

    def redraw(self, picks: Picks, where: np.ndarray) -> Picks:
        """Gives some samples their next draw that is not excluded. A later exclusion thus moves only its own."""
        assert picks.attempts is not None and picks.positions is not None
        attempts = picks.attempts.copy()
        episodes = picks.episodes.copy()
        steps = picks.steps.copy()
        labels = picks.labels.copy()
        own_keys = picks.key_sources[self.site]
        while len(where):
            attempts[where] += 1
            positions = picks.positions[where]
            if attempts[where].max() > _MOST_DRAWS:
                raise ConfigError(
                    f"{self._stored.name}: edits exclude nearly all of its samples at position {positions[0]}. To "
                    "stop using one dataset of a mixture, give it the weight 0 with `changes`."
                )
            keys = KeySource(own_keys.seed, own_keys.positions[where]).keys().fold("redraw")
            drawn = self._anchors(keys._fold_numbers(attempts[where]), positions, own_keys.seed)
            episodes[where], steps[where], labels[where] = drawn
            where = where[self.excluded_from[episodes[where]] <= positions]
        # In a pooled order, readers draw by the dataset's own index, but for a new draw by the run's position.
        key_sources = dict(picks.key_sources)
        for site in picks.runs.sites if picks.runs else ():
            seed, by_index = key_sources[site]
            key_sources[site] = KeySource(seed, np.where(attempts > 0, own_keys.positions, by_index))
        return picks._replace(episodes=episodes, steps=steps, labels=labels, attempts=attempts, key_sources=key_sources)

    def _anchors(self, keys: Keys, positions: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The episodes, steps and labels of new draws."""
        if self._slice is not None:
            (picks,) = self._slice.pick(Ask.of(keys.integers("number", self._slice.length), seed))
            return picks.episodes, picks.steps, picks.labels
        numbers = self._stored.anchor_numbers(keys.integers("number", self._stored.length), keys)
        for start, remaining in self.little_left_from:
            if remaining.weight:
                numbers = np.where(positions >= start, remaining.draw(keys), numbers)
        return self._stored.anchors.take(numbers)


@dataclasses.dataclass(frozen=True, eq=False)
class Excluding(Wrapper):
    """Draws the samples of excluded episodes again, and notes what is needed to draw a damaged one again later."""

    redraws: Redraws

    def pick(self, ask: Ask) -> list[Picks]:
        (picks,) = self.parent.pick(ask)
        positions = ask.positions_in_the_run()
        key_sources = {**picks.key_sources, self.redraws.site: KeySource(ask.seed, ask.key_positions())}
        picks = picks._replace(positions=positions, attempts=np.zeros(picks.size, np.int64), key_sources=key_sources)
        excluded = np.flatnonzero(self.redraws.excluded_from[picks.episodes] <= positions)
        return [self.redraws.redraw(picks, excluded) if len(excluded) else picks]

    def one_epoch(self, dataset: int, keeps_slices: bool) -> Order:
        return _MarkingExcluded(self.parent.one_epoch(dataset, keeps_slices), self.redraws)

    def without_redraws(self) -> Order:
        return _MarkingExcluded(self.parent, self.redraws)


@dataclasses.dataclass(frozen=True, eq=False)
class _MarkingExcluded(Wrapper):
    """An epoch in storage order has no positions to draw again from. It marks every episode that is ever excluded."""

    redraws: Redraws

    def pick(self, ask: Ask) -> list[Picks]:
        (picks,) = self.parent.pick(ask)
        is_excluded = self.redraws.excluded_from[picks.episodes] < np.iinfo(np.int64).max
        return [picks._replace(positions=ask.own_positions(), is_excluded=is_excluded)]
