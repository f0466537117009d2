"""The pooled order, in which neighbouring anchors are read together, and how it takes the place of a shuffle."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from grain_robot.errors import ConfigError
from grain_robot.order.base import Keyed, Order, Wrapper, unwrapped, wrapped
from grain_robot.order.combined import Concatenated, Mixed
from grain_robot.order.growing import Growing
from grain_robot.order.lanes import InLanes
from grain_robot.order.picks import Ask, DrawSite, Picks
from grain_robot.order.pooled import Pooled
from grain_robot.order.shuffled import Shuffled
from grain_robot.order.sliced import Sliced

_LAPS_A_DATASET = 1 << 40
_layout_of = functools.lru_cache(1024)(Pooled)


@dataclasses.dataclass(frozen=True, eq=False)
class InRuns(Wrapper):
    """Shuffles runs of neighbouring anchors. `seed` is its own, or None for the chain's."""

    run: int
    lanes: int
    seed: int | None = None
    shuffles = True

    def layout(self, ask: Ask) -> Pooled:
        seed = ask.seed if self.seed is None else self.seed
        return _layout_of(self.length, self.run, self.lanes, seed, ask.shuffle_number)

    def pick(self, ask: Ask) -> list[Picks]:
        epoch_starts = ask.indices - ask.indices % self.length
        return self.parent.pick(ask._replace(indices=epoch_starts + self.layout(ask).take(ask.indices)))

    def move(self) -> dict[str, Any]:
        move = {"pooled": self.length, "run": self.run, "lanes": self.lanes}
        return move if self.seed is None else move | {"seed": self.seed}


class KeyedByIndex(Wrapper):
    """Lies around a pooled order and its readers, and lets a run's samples be picked before their turns.

    A mixture's position for a later sample of a run is not known, so the readers draw by the dataset's own indices.
    """

    @functools.cached_property
    def in_runs(self) -> InRuns:
        found = self.find(InRuns)
        assert found is not None
        return found

    def pick(self, ask: Ask) -> list[Picks]:
        laps = np.full(len(ask.indices), ask.dataset * _LAPS_A_DATASET)
        if ask.laps is not None:
            laps += ask.laps
        own = ask._replace(positions=None, laps=laps, run_positions=ask.positions_in_the_run())
        parts = []
        for picks in self.parent.pick(own):
            runs = _Runs(self, own, frozenset(picks.key_sources))
            # Without its indices, a sample is read by itself.
            indices = ask.indices[picks.slots] if ask.is_in_turn else None
            parts.append(picks._replace(runs=runs, pool_indices=indices))
        return parts


class _Runs(NamedTuple):
    order: KeyedByIndex
    ask: Ask
    sites: frozenset[DrawSite]

    @property
    def pool(self) -> object:
        return self.order, self.ask.dataset

    @property
    def lanes(self) -> int:
        return self.order.in_runs.lanes

    def ends(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        runs = self.order.in_runs.layout(self.ask).runs(indices)
        return runs.first, runs.first + (runs.size - 1) * self.lanes

    def pick(self, indices: np.ndarray) -> list[Picks]:
        assert self.ask.laps is not None
        laps = np.full(len(indices), self.ask.laps[0])
        valid = np.ones(len(indices), bool)
        return self.order.parent.pick(self.ask._replace(indices=indices, valid=valid, laps=laps, run_positions=None))


def pooled(order: Order, run: int, lanes: int) -> Order:
    """The same order, with runs in place of each dataset's shuffle. What does not shuffle stays as it is."""
    wrappers, inner = unwrapped(order, lambda found: found.shuffles or isinstance(found, Growing | InLanes))
    if isinstance(inner, InLanes):
        raise ConfigError("A contiguous order cannot be pooled: it reads each episode's anchors in a row already.")
    if isinstance(inner, Growing):
        return wrapped(wrappers, inner.with_each_era(functools.partial(pooled, run=run, lanes=lanes)))
    if isinstance(inner, InRuns) or not inner.is_shuffled:
        return order
    if any(wrapper.move() and not (isinstance(wrapper, Sliced) and wrapper.only_ends_the_run) for wrapper in wrappers):
        raise ConfigError(
            "This chain cannot be pooled: a slice or a repeat after its shuffle goes by that very shuffle, which "
            "pooling would replace. Slice before the shuffle, or choose the episodes with gr.transforms.Split."
        )
    if isinstance(inner, Mixed):
        members = [pooled(member, run, lanes) for member in inner.members]
        return wrapped(wrappers, dataclasses.replace(inner, members=members))
    in_runs = _in_place_of(inner, run, lanes)
    is_readers = [isinstance(wrapper, Keyed) and wrapper.site.is_readers for wrapper in wrappers]
    last_readers = is_readers.index(True) if any(is_readers) else len(wrappers)
    return wrapped(wrappers[:last_readers], KeyedByIndex(wrapped(wrappers[last_readers:], in_runs)))


def _in_place_of(shuffle: Order, run: int, lanes: int) -> InRuns:
    if isinstance(shuffle, Shuffled):
        in_runs = InRuns(shuffle.parent, run, lanes, shuffle.seed)
    elif isinstance(shuffle, Concatenated):
        in_runs = InRuns(dataclasses.replace(shuffle, shuffles=False, is_pooled=True), run, lanes)
    else:
        raise ConfigError(f"Pooling cannot take the place of the order {type(shuffle).__name__}.")
    if in_runs.parent.is_shuffled or isinstance(in_runs.root, Mixed) or in_runs.is_endless:
        raise ConfigError(
            "This cannot be pooled: it shuffles samples that are mixed, endless or shuffled already, so neighbours in "
            "it are no neighbours in storage. Shuffle each dataset's anchors once, before any repeat."
        )
    return in_runs


def pools_by_dataset(order: Order, first_dataset: int = 0) -> list[tuple[InRuns, range]]:
    """Each pooled order in a run, and the numbers of its datasets."""
    if (in_runs := order.find(InRuns)) is not None:
        return [(in_runs, range(first_dataset, first_dataset + order.dataset_count))]
    found = []
    for member in order.root.members:
        found += pools_by_dataset(member, first_dataset)
        first_dataset += member.dataset_count
    return found


def is_pooled(order: Order) -> bool:
    return bool(pools_by_dataset(order))
