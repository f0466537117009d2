"""Where each `for` loop over a loader begins and ends, if loops are to behave as those over a PyTorch `DataLoader`.

A finite run is the first *lap* of a stream that goes on, and a whole loop gives the samples of one lap.
"""

import bisect
from typing import NamedTuple

from grain_robot.core.stage import LAST_POSITION
from grain_robot.order.base import Order
from grain_robot.order.counts import lap_of
from grain_robot.order.lanes import lanes_of


class Place(NamedTuple):
    """How far a loop has got. One that started inside its lap runs to the lap's end, and then from the lap's start."""

    loop_start: int
    position: int


class Loops:
    def __init__(self, order: Order, batch_size: int) -> None:
        self._batch_size = batch_size
        self._order = order
        self._goes_on = order.is_shuffled

    def lap_at(self, position: int) -> range:
        """The first lap that ends after a position."""
        if self._order.is_endless:
            return range(LAST_POSITION)
        if not self._goes_on:
            return lap_of(self._order, 0)
        number = bisect.bisect_right(range(position + 1), position, key=lambda number: lap_of(self._order, number).stop)
        return lap_of(self._order, number)

    def start_of_loop(self, number: int) -> Place:
        """Where a loop starts that follows this many whole ones."""
        start = lap_of(self._order, number).start if self._goes_on and not self._order.is_endless else 0
        return Place(start, start)

    def resumed_at(self, position: int) -> Place:
        """The place of a loop that began at the start of its lap."""
        lap = self.lap_at(position)
        return Place(lap.start, position) if position in lap else Place(lap.start, lap.start)

    def stretch_from(self, place: Place) -> range:
        """The positions that a loop gives next without a jump. It is empty at the end of the loop."""
        lap = self.lap_at(place.loop_start)
        if place.position < place.loop_start:
            return range(place.position, place.loop_start)
        if place.position < lap.stop:
            return range(place.position, lap.stop)
        return range(lap.start, place.loop_start)

    def furthest(self, place: Place) -> int:
        """The position from which no sample has been given. A loop that has come round has been to its lap's end."""
        return self.lap_at(place.loop_start).stop if place.position < place.loop_start else place.position

    def moved(self, place: Place, position: int) -> Place:
        """The place of a loop that has gone on from `place` to a position in its next stretch."""
        stretch = self.stretch_from(place)
        if position == stretch.start:
            return place
        lap = self.lap_at(place.loop_start)
        if position == place.loop_start:  # It has come round, and is over.
            return Place(lap.start, lap.stop)
        return Place(place.loop_start, position)

    def next_loop(self, place: Place, taken: int) -> Place:
        """Where a loop starts, if the one before it has ended or was broken off at this place, `taken` samples in."""
        if not self._goes_on:
            return Place(0, 0)
        if self._order.is_endless:
            return Place(0, place.position)
        lap = self.lap_at(place.loop_start)
        # Loops that are all broken off after as many batches see no sample twice before they have seen nearly all.
        has_wrapped = place.position < place.loop_start
        batches_left = len(range(place.position, lap.stop, self._batch_size))
        has_room_for_as_many = not has_wrapped and batches_left >= max(taken / self._batch_size, 1)
        # A recurrent policy cannot join its lanes in the middle of their episodes.
        if has_room_for_as_many and not (place.position > lap.start and lanes_of(self._order)):
            return Place(place.position, place.position)
        return self.resumed_at(lap.stop)
