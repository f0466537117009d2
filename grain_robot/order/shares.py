"""How many samples each dataset of a mixture has given after some blocks. No count ever falls as the blocks go by."""

import itertools
from collections.abc import Sequence
from fractions import Fraction
from math import lcm
from typing import NamedTuple

USUAL_BLOCK = 1024


def whole_weights(weights: Sequence[float]) -> list[int]:
    """Integers in the same proportion as the weights were typed, so that 0.7 : 0.3 is the same stream as 7 : 3."""
    fractions = [Fraction(f"{weight:.13g}") for weight in weights]
    scale = lcm(*(fraction.denominator for fraction in fractions))
    return [int(fraction * scale) for fraction in fractions]


def _rounded(count: int, part: int, whole: int) -> int:
    return (2 * count * part + whole) // (2 * whole)


class UsualShares:
    """Splits the total down a balanced tree of the weights. Saved states fix this for blocks of the usual size.

    Each level of the tree rounds, so with many datasets a block's count may be a few samples from the exact share.
    """

    def __init__(self, weights: Sequence[int]) -> None:
        self._dataset_count = len(weights)
        self._active = [dataset for dataset, weight in enumerate(weights) if weight]
        self._sums = [0, *itertools.accumulate(weights[dataset] for dataset in self._active)]

    def after(self, blocks: int) -> list[int]:
        sums = self._sums
        counts = [0] * self._dataset_count
        nodes = [(0, len(self._active), blocks * USUAL_BLOCK)]
        while nodes:
            low, high, count = nodes.pop()
            if high - low == 1:
                counts[self._active[low]] = count
                continue
            middle = (low + high) // 2
            left = _rounded(count, sums[middle] - sums[low], sums[high] - sums[low])
            nodes += [(low, middle, left), (middle, high, count - left)]
        return counts


class _Group(NamedTuple):
    """Some datasets. Together they get one extra sample in `remainder / sum(weights)` of the blocks."""

    remainder: int
    first_dataset: int
    halves: "tuple[_Group, _Group] | None"


class TightShares:
    """In every block, a dataset gets its exact share rounded down or up.

    The extra samples are handed down a balanced tree, in which no group gets more than one in a block.
    """

    def __init__(self, weights: Sequence[int], block: int) -> None:
        self._total = sum(weights)
        self._fewest = [block * weight // self._total for weight in weights]
        remainders = [block * weight % self._total for weight in weights]
        uneven = [_Group(remainder, dataset, None) for dataset, remainder in enumerate(remainders) if remainder]
        self._root = self._joined(uneven) if uneven else None

    def _joined(self, groups: Sequence[_Group]) -> _Group:
        if len(groups) == 1:
            return groups[0]
        left = self._joined(groups[: len(groups) // 2])
        right = self._joined(groups[len(groups) // 2 :])
        return _Group((left.remainder + right.remainder) % self._total, left.first_dataset, (left, right))

    def after(self, blocks: int) -> list[int]:
        counts = [blocks * fewest for fewest in self._fewest]
        pending = [] if self._root is None else [(self._root, 0)]
        while pending:
            group, extras = pending.pop()
            if group.halves is None:
                counts[group.first_dataset] += extras
                continue
            left, right = group.halves
            both = left.remainder + right.remainder
            if both < self._total:  # The group's extra sample goes to one of its halves.
                to_left = _rounded(extras, left.remainder, both or 1)
                pending += [(left, to_left), (right, extras - to_left)]
            else:  # One half always gets a sample, and with the group's extra one both do.
                to_left_alone = _rounded(blocks - extras, self._total - right.remainder, 2 * self._total - both)
                pending += [(left, extras + to_left_alone), (right, blocks - to_left_alone)]
        return counts
