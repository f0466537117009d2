"""The orders that join several others: a mixture, and a concatenation."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot.core.randomness import hash_of
from grain_robot.core.rows import block_of, groups, starts_of
from grain_robot.core.stage import ENDLESS
from grain_robot.order.base import Order, Wrapper, unwrapped, wrapped
from grain_robot.order.mix import Mix
from grain_robot.order.picks import Ask, Picks
from grain_robot.order.shares import USUAL_BLOCK
from grain_robot.order.shuffle import Shuffle


@dataclasses.dataclass(frozen=True, eq=False)
class Combination(Order):
    """Its members use its seed, and their random keys come from its positions."""

    members: Sequence[Order] = ()

    @abc.abstractmethod
    def choose(self, ask: Ask) -> tuple[np.ndarray, np.ndarray]:
        """For each index, a member and an index into that member."""

    @abc.abstractmethod
    def drawn(self, count: float, ask: Ask) -> list[float]:
        """How many of the first samples each member gives."""

    @abc.abstractmethod
    def weights_from(self) -> list[tuple[int, Sequence[int]]]:
        """The members' weights from the start, and from each change, whose positions are those of the whole run."""

    def weights_at(self, position: int) -> Sequence[int]:
        (_, weights), *changes = self.weights_from()
        for start, later_weights in changes:
            if start <= position:
                weights = later_weights
        return weights

    @functools.cached_property
    def first_datasets(self) -> list[int]:
        """The number of each member's first dataset, and then the number of datasets."""
        return starts_of([member.dataset_count for member in self.members]).tolist()

    def ask_of_member(self, ask: Ask, member: int) -> Ask:
        """What this combination settles for a member, whatever the indices are."""
        first = ask.dataset + self.first_datasets[member]
        return ask._replace(dataset=first, shuffle_number=first, depth=ask.depth + 1, laps=None)

    def pick(self, ask: Ask) -> list[Picks]:
        members, indices = self.choose(ask)
        whole = ask._replace(indices=indices, positions=ask.key_positions(), laps=None)
        parts = []
        for member, where in groups(members):
            for picks in self.members[member].pick(self.ask_of_member(whole.at(where), member)):
                parts.append(picks._replace(slots=where[picks.slots]))
        return parts

    def one_epoch(self, dataset: int, keeps_slices: bool) -> Order:
        member = int(block_of(np.array(self.first_datasets), np.array(dataset)))
        first = self.first_datasets[member]
        return _OneMember(self.members[member].one_epoch(dataset - first, keeps_slices), first)


@dataclasses.dataclass(frozen=True, eq=False)
class _OneMember(Wrapper):
    first_dataset: int

    def pick(self, ask: Ask) -> list[Picks]:
        first = ask.dataset + self.first_dataset
        own = ask._replace(dataset=first, shuffle_number=first, depth=ask.depth + 1, positions=ask.key_positions())
        return self.parent.pick(own)


@functools.lru_cache(64)
def _shared_mix(weights: tuple[int, ...], seed: int, changes: tuple[Any, ...], block: int) -> Mix:
    """A refresh builds the run's order anew, and need not work out again what was drawn before all earlier ones."""
    return Mix(weights, seed, dict(changes), block)


@dataclasses.dataclass(frozen=True)
class _DrawsOfMember:
    """How many samples one member of a mixture gives before a position of the whole run."""

    mix: Mix
    member: int
    of_the_mixture: Callable[[int], int]

    def __call__(self, position: int) -> int:
        return self.mix.drawn_before_edit(self.of_the_mixture(position))[self.member]


@dataclasses.dataclass(frozen=True, eq=False)
class Mixed(Combination):
    """Each member runs through its own epochs. One dataset alone is the same stream as a mixture of one."""

    weights: Sequence[int] = ()
    changes: Mapping[int, Sequence[int]] = dataclasses.field(default_factory=dict)
    block: int = USUAL_BLOCK
    length = ENDLESS
    epoch_length = None

    @functools.cached_property
    def _mixes(self) -> dict[tuple[int, ...], Mix]:
        """By seed, which a later stage may be the first to give, and by the starts of the changes."""
        return {}

    def _mix(self, ask: Ask) -> Mix:
        # A mixture inside another has a pattern of its own, and counts only the samples that it gives.
        seed = int(hash_of(ask.seed, "inner mix", ask.depth, ask.dataset)) >> 1 if ask.depth else ask.seed
        changes = {ask.draws_before(position): self.changes[position] for position in sorted(self.changes)}
        key = (seed, *changes)
        if key not in self._mixes:
            self._mixes[key] = _shared_mix(
                tuple(self.weights), seed, tuple((at, tuple(own)) for at, own in changes.items()), self.block
            )
        return self._mixes[key]

    def choose(self, ask: Ask) -> tuple[np.ndarray, np.ndarray]:
        if len(self.members) == 1:
            return np.zeros_like(ask.indices), ask.indices
        return self._mix(ask).take(ask.indices)

    def ask_of_member(self, ask: Ask, member: int) -> Ask:
        draws_before = _DrawsOfMember(self._mix(ask), member, ask.draws_before)
        return super().ask_of_member(ask, member)._replace(draws_before=draws_before)

    def drawn(self, count: float, ask: Ask) -> list[float]:
        return self._mix(ask).drawn(int(count)).tolist()

    def weights_from(self) -> list[tuple[int, Sequence[int]]]:
        return [(0, self.weights), *sorted(self.changes.items())]


@dataclasses.dataclass(frozen=True, eq=False)
class Concatenated(Combination):
    """One pass of each member, end to end, and shuffled as one."""

    shuffles: bool = False
    is_pooled: bool = False  # An order around it shuffles in its place.

    @functools.cached_property
    def _sizes(self) -> list[int]:
        return [member.epoch_length or 0 for member in self.members]

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return starts_of(self._sizes)

    @property
    def length(self) -> int:
        return int(self._starts[-1])

    @property
    def epoch_length(self) -> int:
        return self.length

    def choose(self, ask: Ask) -> tuple[np.ndarray, np.ndarray]:
        if self.shuffles:
            numbers = Shuffle(self.length, ask.seed, ask.shuffle_number).take(ask.indices)
        else:
            numbers = ask.indices % self.length
        members = block_of(self._starts, numbers)
        return members, numbers - self._starts[members]

    def ask_of_member(self, ask: Ask, member: int) -> Ask:
        return super().ask_of_member(ask, member)._replace(is_in_turn=False)

    def drawn(self, count: float, ask: Ask) -> list[float]:
        if self.shuffles or self.is_pooled:  # On average: the exact count would take a pass over the epoch.
            return [count / self.length * size for size in self._sizes]
        passes, rest = divmod(count, self.length)
        return (passes * np.array(self._sizes) + np.clip(rest - self._starts[:-1], 0, self._sizes)).tolist()

    def weights_from(self) -> list[tuple[int, Sequence[int]]]:
        return [(0, self._sizes)]


def with_each_dataset(order: Order, change: Callable[[int, Order], Order], first: int = 0) -> Order:
    """The same order, in which `change(number, own_order)` takes the place of each dataset's own order."""
    wrappers, root = unwrapped(order)
    if not isinstance(root, Combination):
        return change(first, order)
    members = []
    for member, offset in zip(root.members, root.first_datasets, strict=False):
        members.append(with_each_dataset(member, change, first + offset))
    return wrapped(wrappers, dataclasses.replace(root, members=members))
