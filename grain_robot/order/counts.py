"""What an order gives over a whole run: each dataset's share and epochs, and the laps of a finite run."""

import dataclasses
import itertools
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from grain_robot.order.base import Order, unwrapped, wrapped
from grain_robot.order.combined import Combination
from grain_robot.order.growing import Growing
from grain_robot.order.picks import Ask
from grain_robot.order.sliced import Sliced


def shares_before(order: Order, position: int) -> list[tuple[int, list[float]]]:
    """The datasets' shares from the start, and from each change before a position."""
    combinations = [inner for inner in order.every_order() if isinstance(inner, Combination)]
    changes = {start for inner in combinations for start, _ in inner.weights_from()[1:] if start < position}
    # A change at position 0 comes after the first weights, which therefore stand at -1.
    return [(max(start, 0), list(map(float, _shares_at(order, start)))) for start in (-1, *sorted(changes))]


def _shares_at(order: Order, position: int) -> list[Fraction]:
    root = order.root
    if not isinstance(root, Combination):
        return [Fraction(1)]
    weights = root.weights_at(position)
    total = sum(weights)
    shares = []
    for member, weight in zip(root.members, weights, strict=True):
        shares += [share * Fraction(weight, total) for share in _shares_at(member, position)]
    return shares


def epochs_in(order: Order, count: int, seed: int) -> list[float]:
    """Each dataset's epochs in the first `count` samples."""
    return _epochs_in(order, count, Ask.of(np.zeros(0, np.int64), seed))


def _epochs_in(order: Order, count: float, ask: Ask) -> list[float]:
    root = order.root
    if isinstance(root, Combination):
        epochs = []
        for member, drawn in enumerate(root.drawn(count, ask)):
            epochs += _epochs_in(root.members[member], drawn, root.ask_of_member(ask, member))
        return epochs
    # If the dataset has grown, each sample counts by the dataset's size at its time.
    growing = order.find(Growing)
    earlier_epochs = 0.0
    start = 0.0
    for position, size in zip(growing.positions, growing.sizes, strict=False) if growing else ():
        stop = min(ask.draws_before(position), count)
        earlier_epochs += (stop - start) / size
        start = stop
    return [earlier_epochs + (count - start) / samples_in_a_pass(order)]


def is_cut(order: Order) -> bool:
    """Whether a slice of a mixture takes its samples from other positions than those that epochs are counted at."""
    return any(isinstance(inner, Sliced) and inner.root.members for inner in order.every_order())


def samples_in_a_pass(order: Order) -> int:
    """For a mixture, that is one pass of each member."""
    if order.epoch_length is None:
        return sum(map(samples_in_a_pass, order.root.members))
    return order.epoch_length


def size_at(order: Order, position: int) -> int:
    """The samples in a pass of what is in use at a position. A later growth or change of weights does not alter it."""
    root = order.root
    if order.epoch_length is None and isinstance(root, Combination):
        in_use = itertools.compress(root.members, root.weights_at(position))
        return sum(size_at(member, position) for member in in_use)
    growing = order.find(Growing)
    return samples_in_a_pass(order) if growing is None else growing.size_at(position)


def own_orders(order: Order) -> Sequence[Order]:
    """The order of each dataset, before any combination."""
    return list(itertools.chain.from_iterable(map(own_orders, order.root.members))) or [order]


def _ending(order: Order) -> Sliced | None:
    """The slice that makes a run finite or drops its last batch, if nothing after it moves or repeats samples."""
    _, last_move = unwrapped(order, lambda inner: inner.move() is not None)
    if isinstance(last_move, Sliced) and last_move.only_ends_the_run and last_move.length == order.length:
        return last_move
    return None


def lap_of(order: Order, number: int) -> range:
    """The positions of a finite run's lap. Lap 0 is the run itself, and each later one has as many epochs again."""
    ending = _ending(order)
    if ending is not None and ending.parent.is_endless:
        return range(number * order.length, (number + 1) * order.length)
    whole = order if ending is None else ending.parent
    lap = range(number * whole.length, (number + 1) * whole.length)
    if (growing := whole.find(Growing)) is not None:
        lap = range(growing.end_of_runs(number), growing.end_of_runs(number + 1))
    return lap if ending is None else lap[: ending.length]


def going_on(order: Order) -> Order:
    """The same order, in which the positions past a finite run's end are those of its later laps."""
    ending = _ending(order)
    if ending is None:
        return order
    wrappers, _ = unwrapped(order, lambda inner: inner is ending)
    return wrapped(wrappers, dataclasses.replace(ending, goes_on=True))
