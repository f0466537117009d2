"""Epoch after epoch of keyed permutations, with no table.

Grain's own shuffle correlates neighbours at a million elements, and loses one at 65,537.
"""

import functools
import math

import numpy as np

from grain_robot.core.randomness import hash_of, keyed, scramble
from grain_robot.core.stage import ENDLESS, Stage

_ROUNDS = np.arange(8)[:, None]
_BLOCK = 1024


def permute(indices: np.ndarray, count: int, salts: np.ndarray) -> np.ndarray:
    """Maps each index through the permutation of `range(count)` that its uint64 salt selects.

    A Feistel network permutes the cells of a near-square grid. An index that lands on one of the few cells past `count`
    is permuted again, until it lands inside.
    """
    height = math.isqrt(count - 1) + 1
    sizes = np.uint64(height), np.uint64(-(-count // height))
    round_salts = keyed(np.broadcast_to(salts, indices.shape), _ROUNDS)
    result = indices.astype(np.uint64)
    todo = np.arange(len(indices))
    while len(todo):
        halves = list(np.divmod(result[todo], sizes[1]))
        for number, salt in enumerate(round_salts[:, todo]):
            side = number % 2
            halves[side] = (halves[side] + (scramble(halves[1 - side] ^ salt) >> np.uint64(1))) % sizes[side]
        result[todo] = halves[0] * sizes[1] + halves[1]
        todo = todo[result[todo] >= count]
    return result.astype(np.int64)


class Shuffle(Stage):
    """Maps a dataset's draw numbers to its anchor numbers. Each epoch visits every anchor once.

    Example:
        Shuffle(count=5, seed=0).take(np.arange(10))  # two permutations of range(5)
    """

    def __init__(self, count: int, seed: int, dataset: int | str = 0) -> None:
        super().__init__(ENDLESS)
        self.count = count
        self._salt = hash_of(seed, "shuffle", dataset)

    def take(self, indices: np.ndarray) -> np.ndarray:
        # A call costs about as much for a few draws as for a block of them, and the next batch asks for the next few.
        if 0 < len(indices) <= _BLOCK // 4 and (block := int(indices.min()) // _BLOCK) == indices.max() // _BLOCK:
            return _block(self.count, self._salt, block)[indices % _BLOCK]
        return _shuffled(self.count, self._salt, indices)


def _shuffled(count: int, salt: np.uint64, indices: np.ndarray) -> np.ndarray:
    epochs, inside = np.divmod(indices, count)
    return permute(inside, count, keyed(salt, epochs))


@functools.lru_cache(512)
def _block(count: int, salt: np.uint64, number: int) -> np.ndarray:
    return _shuffled(count, salt, number * _BLOCK + np.arange(_BLOCK))
