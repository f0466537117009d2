"""Random draws as a hash of (seed, position, purpose). Saved states depend on every constant here."""

import hashlib
import math

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_SHIFTS = np.uint64(30), np.uint64(27), np.uint64(31)


def hash_of(*parts: object) -> np.uint64:
    return np.frombuffer(hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest(), "<u8")[0]


def scramble(x: np.ndarray) -> np.ndarray:
    """SplitMix64's bijection of uint64 arrays, after which every bit depends on every other."""
    x = x ^ (x >> _SHIFTS[0])
    x *= _MULTIPLIERS[0]
    x ^= x >> _SHIFTS[1]
    x *= _MULTIPLIERS[1]
    x ^= x >> _SHIFTS[2]
    return x


def keyed(salt: np.uint64 | np.ndarray, counters: np.ndarray) -> np.ndarray:
    """An independent uint64 for each counter."""
    return scramble(scramble(counters.astype(np.uint64) * _GOLDEN + salt) ^ salt)


class Keys:
    """One random key for each sample of a batch. The same purpose gives the same draw; another, an independent one.

    Example:
        flip = keys.uniform("flip") < 0.5  # [B]
    """

    def __init__(self, values: np.ndarray) -> None:
        self._values = values

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, samples: np.ndarray | slice) -> "Keys":
        return Keys(self._values[samples])

    def fold(self, purpose: str) -> "Keys":
        """Keys whose draws are independent of these."""
        return Keys(scramble(self._values ^ hash_of(purpose)))

    def _fold_numbers(self, numbers: np.ndarray) -> "Keys":
        """As `fold`, with a number of its own for each sample."""
        return Keys(keyed(self._values, numbers))

    def uniform(self, purpose: str, shape: tuple[int, ...] = ()) -> np.ndarray:
        """float64 `[B, *shape]` in [0, 1)."""
        bits = keyed(self.fold(purpose)._values[:, None], np.arange(math.prod(shape)))
        return ((bits >> np.uint64(11)) * 2.0**-53).reshape(len(self), *shape)

    def integers(self, purpose: str, stop: int | np.ndarray) -> np.ndarray:
        """int64 `[B]` in [0, stop). `stop` may differ by sample."""
        return (self.uniform(purpose) * stop).astype(np.int64)

    def normal(self, purpose: str, shape: tuple[int, ...] = ()) -> np.ndarray:
        """Standard normal float64 `[B, *shape]`."""
        pair = self.uniform(purpose, (*shape, 2))
        return np.sqrt(-2 * np.log1p(-pair[..., 0])) * np.cos(2 * np.pi * pair[..., 1])


def keys_at(seed: int, positions: np.ndarray) -> Keys:
    return Keys(keyed(hash_of(seed, "position"), positions))
