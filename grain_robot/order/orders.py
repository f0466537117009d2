"""Which anchor of which dataset stands at each position. Integers only."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from grain_robot.order.anchors import Anchors
from grain_robot.order.contiguous import Contiguous
from grain_robot.order.mix import Mix
from grain_robot.order.shuffle import Shuffle
from grain_robot.sources.rows import block_of, groups, starts_of

_log = logging.getLogger("grain_robot")


class Picks(NamedTuple):
    datasets: np.ndarray
    numbers: np.ndarray
    flags: dict[str, np.ndarray]  # Keys that this order adds to the batch.


class Order(Protocol):
    @property
    def epoch_length(self) -> int | None:
        """None where the stream has no epochs of its own."""

    def take(self, positions: np.ndarray) -> Picks: ...

    def epochs(self, position: int) -> list[float]:
        """Each dataset's epochs before a position."""

    def shares(self, position: int) -> list[tuple[int, list[float]]]:
        """The datasets' shares from the start, and from each change before a position."""

    def describe(self) -> dict[str, Any]:
        """What else a saved state must agree on."""


class Mixed:
    """Each dataset runs through its own epochs. One dataset alone is a mixture of one, so a run can gain others."""

    def __init__(
        self, shuffles: Sequence[Shuffle], weights: Sequence[int], seed: int, changes: Mapping[int, Sequence[int]]
    ) -> None:
        self._shuffles, self._mix = shuffles, Mix(weights, seed, changes)
        self.epoch_length = shuffles[0].count if len(shuffles) == 1 else None

    def take(self, positions: np.ndarray) -> Picks:
        if len(self._shuffles) == 1:
            return Picks(np.zeros_like(positions), self._shuffles[0].take(positions), {})
        datasets, numbers = self._mix.take(positions)
        for dataset, where in groups(datasets):
            numbers[where] = self._shuffles[dataset].take(numbers[where])
        return Picks(datasets, numbers, {})

    def epochs(self, position: int) -> list[float]:
        return [
            draws / each.count for draws, each in zip(self._mix.drawn(position).tolist(), self._shuffles, strict=True)
        ]

    def shares(self, position: int) -> list[tuple[int, list[float]]]:
        segments = [self._mix.segments[0], *(each for each in self._mix.segments[1:] if each[0] < position)]
        return [(start, [weight / sum(weights) for weight in weights]) for start, weights in segments]

    def describe(self) -> dict[str, Any]:
        return {"order": "epochs", "shuffle": [each.enabled for each in self._shuffles]}

    def log(self, names: Sequence[str]) -> None:
        lines = []
        for start, weights in self._mix.segments:
            lines += [
                f"Mixture from position {start}:",
                f"{'':>3} {'anchors':>12} {'share':>8} {'epochs/million':>15}  dataset",
            ]
            for number, (name, weight, each) in enumerate(zip(names, weights, self._shuffles, strict=True)):
                share = weight / sum(weights)
                lines.append(f"{number:>3} {each.count:>12} {share:>8.2%} {1e6 * share / each.count:>15.4g}  {name}")
        _log.info("\n".join(lines))


class Joined:
    """Several datasets end to end, shuffled as one."""

    def __init__(self, sizes: list[int], seed: int, shuffle: bool) -> None:
        self._sizes, self._starts, self.epoch_length = sizes, starts_of(sizes), sum(sizes)
        self._shuffle = Shuffle(self.epoch_length, seed, enabled=shuffle)

    def take(self, positions: np.ndarray) -> Picks:
        numbers = self._shuffle.take(positions)
        datasets = block_of(self._starts, numbers)
        return Picks(datasets, numbers - self._starts[datasets], {})

    def epochs(self, position: int) -> list[float]:
        whole, rest = divmod(position, self.epoch_length)
        if self._shuffle.enabled:  # On average: the exact count would take a pass over the epoch.
            return [position / self.epoch_length] * len(self._sizes)
        return (whole + np.clip((rest - self._starts[:-1]) / self._sizes, 0, 1)).tolist()

    def shares(self, position: int) -> list[tuple[int, list[float]]]:
        return [(0, [size / self.epoch_length for size in self._sizes])]

    def describe(self) -> dict[str, Any]:
        return {"order": "concat", "shuffle": [self._shuffle.enabled] * len(self._sizes)}


class Following:
    """Each row of the batch follows an episode."""

    def __init__(self, anchors: Anchors, batch_size: int, seed: int, shuffle: bool) -> None:
        self._stage = Contiguous(anchors, batch_size, seed, shuffle)
        self._description = {"order": "contiguous", "shuffle": [shuffle], "batch_size": batch_size}
        self.epoch_length = self._stage.epoch_length

    def take(self, positions: np.ndarray) -> Picks:
        numbers, is_first, is_new = self._stage.take(positions)
        return Picks(np.zeros_like(positions), numbers, {"is_first": is_first, "valid": is_new})

    def epochs(self, position: int) -> list[float]:
        return [position / self.epoch_length]

    def shares(self, position: int) -> list[tuple[int, list[float]]]:
        return [(0, [1.0])]

    def describe(self) -> dict[str, Any]:
        return self._description
