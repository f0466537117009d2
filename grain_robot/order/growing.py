"""The order of a dataset that has gained episodes or weights in the middle of a run."""

import bisect
import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from grain_robot.core import lazy
from grain_robot.core.rows import block_of, groups
from grain_robot.order.base import Order, Wrapper
from grain_robot.order.edits import Edits
from grain_robot.order.picks import Ask, Picks


@dataclasses.dataclass(frozen=True, eq=False)
class Growing(Wrapper):
    """Hands each index to the order of the dataset as it was then. Its parent is that of the dataset as it is now.

    Attributes:
        earlier: The order before each growth. A run may have thousands, so each is made only when it is needed.
        earlier_sizes: The samples in an epoch of each of those.
    """

    earlier: Sequence[Order]
    earlier_sizes: Sequence[int]
    edits: Edits

    @functools.cached_property
    def positions(self) -> list[int]:
        """Where each growth takes effect, in the whole run."""
        return [position for position, _ in self.edits.growths]

    @functools.cached_property
    def sizes(self) -> list[int]:
        """The samples in an epoch of each era."""
        return [*self.earlier_sizes, self.parent.epoch_length or 0]

    @functools.cached_property
    def length(self) -> int:
        return self.parent.length if self.parent.is_endless else self.end_of_runs(1)

    def end_of_runs(self, count: int) -> int:
        """The samples in this many times a finite run's epochs. An epoch that growth cuts short does not count."""
        epochs = count * (self.parent.length // self.sizes[-1])
        start = 0
        for position, size in zip(self.positions, self.sizes, strict=False):
            if position >= start + epochs * size:
                return start + epochs * size
            epochs -= (position - start) // size
            start = position
        return start + epochs * self.sizes[-1]

    def era(self, number: int) -> Order:
        return self.earlier[number] if number < len(self.earlier) else self.parent

    def era_in_a_state(self, position: int) -> Order:
        return self.era(self.edits.era_in_a_state(position))

    def size_at(self, position: int) -> int:
        return self.sizes[bisect.bisect_right(self.positions, position)]

    def with_each_era(self, change: Callable[[Order], Order]) -> "Growing":
        return dataclasses.replace(self, parent=change(self.parent), earlier=lazy.mapped(change, self.earlier))

    def without_redraws(self) -> Order:
        return self.with_each_era(operator.methodcaller("without_redraws"))

    @functools.cached_property
    def _beginnings(self) -> dict[Callable[[int], int], tuple[np.ndarray, np.ndarray]]:
        """For each mixture that it is in, the first index and the number of the first epoch of each era."""
        return {}

    def pick(self, ask: Ask) -> list[Picks]:
        if ask.draws_before not in self._beginnings:
            starts = np.array([0, *map(ask.draws_before, self.positions)])
            # The epochs are numbered on after each growth, so that no shuffle comes twice.
            epochs_begun = -(-np.diff(starts) // self.sizes[:-1])
            self._beginnings[ask.draws_before] = starts, np.append(0, np.cumsum(epochs_begun))
        starts, first_epochs = self._beginnings[ask.draws_before]
        parts = []
        for era, where in groups(block_of(starts, ask.indices)):
            own = ask.at(where)
            if era:
                indices = own.indices - starts[era] + first_epochs[era] * self.sizes[era]
                own = own._replace(indices=indices, positions=own.own_positions())
            (picks,) = self.era(era).pick(own)
            parts.append(picks._replace(slots=where[picks.slots], era=era))
        return parts
