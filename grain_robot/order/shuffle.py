"""Epoch after epoch of keyed permutations, with no table.

Grain's own shuffle correlates neighbours at a million elements, and loses one at 65,537.
"""

import math

import numpy as np

from grain_robot.core.chance import hash_of, keyed, scramble
from grain_robot.core.stage import ENDLESS, Stage

_ROUNDS = np.arange(8)[:, None]


def permute(indices: np.ndarray, count: int, keys: np.ndarray) -> np.ndarray:
    """Maps each index through the permutation of `range(count)` that its uint64 key selects.

    A Feistel network permutes the cells of a near-square grid. The few cells past `count` are walked on from.
    """
    rows = math.isqrt(count - 1) + 1
    sizes = np.uint64(rows), np.uint64(-(-count // rows))
    round_keys = keyed(np.broadcast_to(keys, indices.shape), _ROUNDS)
    result = indices.astype(np.uint64)
    todo = np.arange(len(indices))
    while len(todo):
        halves = list(np.divmod(result[todo], sizes[1]))
        for number, key in enumerate(round_keys[:, todo]):
            side = number % 2
            halves[side] = (halves[side] + (scramble(halves[1 - side] ^ key) >> np.uint64(1))) % sizes[side]
        result[todo] = halves[0] * sizes[1] + halves[1]
        todo = todo[result[todo] >= count]
    return result.astype(np.int64)


class Shuffle(Stage):
    """A dataset's draw number to its anchor number. Each epoch visits every anchor once.

    Example:
        Shuffle(count=5, seed=0).take(np.arange(10))  # two permutations of range(5)
    """

    def __init__(self, count: int, seed: int, dataset: int = 0, enabled: bool = True) -> None:
        super().__init__(ENDLESS)
        self.count, self.enabled = count, enabled
        self._key = hash_of(seed, "shuffle", dataset)

    def take(self, indices: np.ndarray) -> np.ndarray:
        epochs, inside = np.divmod(indices, self.count)
        return permute(inside, self.count, keyed(self._key, epochs)) if self.enabled else inside
