"""Random draws as a hash of (seed, position, purpose). Saved states depend on every constant here."""

import functools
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
    """Holds one random key for each sample of a batch. Random transforms, readers and samplers are given these.

    Every draw is named by a purpose. The same purpose gives the same numbers again, and another purpose gives
    independent ones. A sample's draws depend only on the seed and on its position in the stream.

    Args:
        values: One uint64 for each sample. The loader makes these, so you need them only to try a stage by itself.

    Example:
        ```python
        keys = T.Keys(np.arange(4, dtype=np.uint64))
        is_flipped = keys.uniform("flip") < 0.5
        assert is_flipped.shape == (4,)
        ```
    """

    def __init__(self, values: np.ndarray) -> None:
        self._values = values

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, samples: np.ndarray | slice) -> "Keys":
        return Keys(self._values[samples])

    def fold(self, purpose: str) -> "Keys":
        """Derives new keys, whose draws are independent of those of these keys.

        Args:
            purpose: A name for what the new keys are for.

        Returns:
            One new key for each sample.

        Example:
            ```python
            keys = T.Keys(np.arange(4, dtype=np.uint64))
            left, right = (keys.fold(arm).uniform("noise") for arm in ("left", "right"))
            ```
        """
        return Keys(scramble(self._values ^ hash_of(purpose)))

    def _fold_numbers(self, numbers: np.ndarray) -> "Keys":
        """As `fold`, with a number of its own for each sample."""
        return Keys(keyed(self._values, numbers))

    def uniform(self, purpose: str, shape: tuple[int, ...] = ()) -> np.ndarray:
        """Draws numbers uniformly from 0 up to, but not including, 1.

        Args:
            purpose: The name of this draw.
            shape: The shape to draw for each sample.

        Returns:
            A float64 array `[B, *shape]`.

        Example:
            ```python
            corners = T.Keys(np.arange(4, dtype=np.uint64)).uniform("corner", (2,))
            ```
        """
        return self._uniform_at(purpose, np.arange(math.prod(shape))).reshape(len(self), *shape)

    def _uniform_at(self, purpose: str, places: np.ndarray) -> np.ndarray:
        """`[B, N]`: only these places of each sample's flat draw."""
        bits = keyed(self.fold(purpose)._values[:, None], places)
        return (bits >> np.uint64(11)) * 2.0**-53

    def integers(self, purpose: str, stop: int | np.ndarray) -> np.ndarray:
        """Draws one integer for each sample, uniformly from 0 up to, but not including, `stop`.

        Args:
            purpose: The name of this draw.
            stop: One limit for all samples, or an array `[B]` with a limit for each.

        Returns:
            An int64 array `[B]`.

        Example:
            ```python
            cameras = T.Keys(np.arange(4, dtype=np.uint64)).integers("camera", 3)
            ```
        """
        return (self.uniform(purpose) * stop).astype(np.int64)

    def normal(self, purpose: str, shape: tuple[int, ...] = ()) -> np.ndarray:
        """Draws numbers from the standard normal distribution.

        Args:
            purpose: The name of this draw.
            shape: The shape to draw for each sample.

        Returns:
            A float64 array `[B, *shape]`.

        Example:
            ```python
            noise = 0.01 * T.Keys(np.arange(4, dtype=np.uint64)).normal("noise", (7,))
            ```
        """
        return self._normal_at(purpose, slice(0, math.prod(shape))).reshape(len(self), *shape)

    def _normal_at(self, purpose: str, span: slice) -> np.ndarray:
        """`[B, N]`: only this span of each sample's flat draw. A number is made of two neighbouring uniform ones."""
        even = np.arange(2 * span.start, 2 * span.stop, 2)
        radii = np.sqrt(-2 * np.log1p(-self._uniform_at(purpose, even)))
        return radii * np.cos(2 * np.pi * self._uniform_at(purpose, even + 1))


class _KeysAt(Keys):
    """Hashes its positions only once something draws, which most readers never do."""

    def __init__(self, seed: int, positions: np.ndarray) -> None:
        self._seed = seed
        self._positions = positions

    @functools.cached_property
    def _values(self) -> np.ndarray:  # type: ignore[override]
        return keyed(hash_of(self._seed, "position"), self._positions)


def keys_at(seed: int, positions: np.ndarray) -> Keys:
    return _KeysAt(seed, positions)
