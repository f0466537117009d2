"""What all orders share. An order says which sample stands at each index, and reads nothing."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

from grain_robot.core.stage import LAST_POSITION
from grain_robot.order.picks import Ask, DrawSite, KeySource, Picks

OrderT = TypeVar("OrderT", bound="Order")
_DEPTH_STRIDE = 1 << 55  # No run gets this far.


class Order(abc.ABC):
    """Orders wrap one another, down to one dataset's anchors or to a combination of several orders."""

    members: Sequence["Order"] = ()  # The orders that this very one joins.
    shuffles = False  # Whether this very one shuffles.

    @property
    @abc.abstractmethod
    def length(self) -> int: ...

    @property
    @abc.abstractmethod
    def epoch_length(self) -> int | None:
        """The samples in one pass, or None for a mixture, which has no passes of its own."""

    @abc.abstractmethod
    def pick(self, ask: Ask) -> list[Picks]:
        """The samples at some indices, by dataset. Their `slots` are places in `ask.indices`."""

    @abc.abstractmethod
    def one_epoch(self, dataset: int, keeps_slices: bool) -> "Order":
        """An order of one dataset's samples as they are stored, for statistics and previews.

        With `keeps_slices`, it has only those that a slice of that dataset's chain keeps.
        """

    def without_redraws(self) -> "Order":
        """The same order of one dataset, but it marks excluded samples, and draws none again."""
        return self

    def move(self) -> dict[str, Any] | None:
        """What a saved state must agree on about this very order, or None if it leaves every index where it is."""
        return None

    @property
    def is_endless(self) -> bool:
        return self.length > LAST_POSITION

    def lineage(self) -> Iterator["Order"]:
        """This order and those that it wraps, down to the anchors or to a combination."""
        yield self

    @property
    def root(self) -> "Order":
        return list(self.lineage())[-1]

    def find(self, kind: type[OrderT]) -> OrderT | None:
        """The nearest order of a kind in the lineage, if there is one."""
        return next((order for order in self.lineage() if isinstance(order, kind)), None)

    def every_order(self) -> Iterator["Order"]:
        for order in self.lineage():
            yield order
            for member in order.members:
                yield from member.every_order()

    @property
    def is_shuffled(self) -> bool:
        return any(order.shuffles for order in self.every_order())

    @functools.cached_property
    def dataset_count(self) -> int:
        return sum(member.dataset_count for member in self.root.members) or 1


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapper(Order):
    """An order around another. This base class changes nothing, and a subclass overrides what it changes."""

    parent: Order

    @functools.cached_property
    def length(self) -> int:
        return self.parent.length

    @functools.cached_property
    def epoch_length(self) -> int | None:
        return self.parent.epoch_length

    def pick(self, ask: Ask) -> list[Picks]:
        return self.parent.pick(ask)

    def one_epoch(self, dataset: int, keeps_slices: bool) -> Order:
        return self.parent.one_epoch(dataset, keeps_slices)

    def without_redraws(self) -> Order:
        return self.around(self.parent.without_redraws())

    def lineage(self) -> Iterator[Order]:
        order: Order = self
        while isinstance(order, Wrapper):
            yield order
            order = order.parent
        yield order

    def around(self, parent: Order) -> Self:
        return dataclasses.replace(self, parent=parent)


@dataclasses.dataclass(frozen=True, eq=False)
class Keyed(Wrapper):
    """Gives one stage its random keys, from the indices as they are at its place in the chain."""

    site: DrawSite

    def pick(self, ask: Ask) -> list[Picks]:
        positions = ask.key_positions()
        if self.site.is_joined:  # The transforms of an inner mixture draw apart from those of the mixtures around it.
            positions = positions + ask.depth * _DEPTH_STRIDE
        parts = []
        for picks in self.parent.pick(ask):
            source = KeySource(ask.seed, positions[picks.slots])
            parts.append(picks._replace(key_sources={**picks.key_sources, self.site: source}))
        return parts

    def one_epoch(self, dataset: int, keeps_slices: bool) -> Order:
        return self.around(self.parent.one_epoch(dataset, keeps_slices))


def unwrapped(order: Order, stops_at: Callable[[Order], bool] = lambda _: False) -> tuple[list[Wrapper], Order]:
    """Takes wrappers off an order until one is to stop at. Returns those, the outermost first, and what is left."""
    wrappers = []
    while isinstance(order, Wrapper) and not stops_at(order):
        wrappers.append(order)
        order = order.parent
    return wrappers, order


def wrapped(wrappers: Sequence[Wrapper], order: Order) -> Order:
    """Puts the wrappers that `unwrapped` took off around another order."""
    for wrapper in reversed(wrappers):
        order = wrapper.around(order)
    return order


def with_root(order: Order, root: Order) -> Order:
    """Puts all of an order's wrappers around another order."""
    wrappers, _ = unwrapped(order)
    return wrapped(wrappers, root)
