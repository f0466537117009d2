"""The centre and the scale of each dimension of a key, by the rule that its statistics carry."""

from typing import Any, NamedTuple

import numpy as np

from grain_robot.batch.stats import Stats

METHODS = {"z_score": ("mean", "std"), "quantile": ("q01", "q99"), "min_max": ("min", "max")}
TINY = 1e-4
# A spread under this is only a sensor's noise, if the values also reach over a hundred times as far.
_NOISE = 1e-2
_FAR = 100
_OFTEN = 0.04  # The deviation's share of the range, if about one step in 600 crosses all of it.
_PADDING = 1e-8  # openpi's quantiles of a dimension of zeros are only nearly 0.


class Scales(NamedTuple):
    """A value `x` is normalised to `(x - centre) / scale`."""

    centre: np.ndarray
    scale: np.ndarray
    is_constant: np.ndarray
    is_scaled: np.ndarray = np.array(True)  # False where a value stays as it is.

    def where(self, is_kept: np.ndarray, other: "Scales") -> "Scales":
        return Scales(*(np.where(is_kept, own, theirs) for own, theirs in zip(self, other, strict=True)))

    def resized(self, width: int) -> "Scales":
        """Cuts the last axis, or extends it by dimensions that stay as they are."""
        added = [(0, 0)] * (self.scale.ndim - 1) + [(0, max(width - self.scale.shape[-1], 0))]
        pairs = zip(self, UNCHANGED, strict=True)
        return Scales(*(np.pad(own, added, constant_values=fill)[..., :width] for own, fill in pairs))

    def at(self, index: Any) -> "Scales":
        return Scales(*(own[index] for own in self))


UNCHANGED = Scales(np.array(0.0), np.array(1.0), np.array(False), np.array(False))


def has_method(stats: Stats, method: str) -> bool:
    return all(getattr(stats, name, None) is not None for name in METHODS[method])


def _array(stats: Stats, name: str) -> np.ndarray:
    return np.array(getattr(stats, name), np.float64, ndmin=1)


def plain_scales(stats: Stats, method: str, epsilon: float) -> Scales:
    """The rule `openpi`, which divides by the spread however small that is."""
    first, second = (_array(stats, name) for name in METHODS[method])
    if method == "z_score":
        scale = second + epsilon
        return Scales(first, scale, scale < TINY)
    scale = (second - first + epsilon) / 2
    return Scales(first + scale, scale, scale < TINY)


def guarded_scales(stats: Stats, method: str, epsilon: float) -> Scales:
    """Where the spread is tiny, this takes the range, and where that is tiny too, a scale of 1."""
    plain = plain_scales(stats, method, epsilon)
    # Statistics that lack the extremes may still show, in their other spread, that a dimension moves.
    others = [name for name in ("min_max", "z_score", "quantile") if name != method and has_method(stats, name)]
    widest = plain_scales(stats, others[0], epsilon) if others and method != "min_max" else plain
    if method == "z_score":
        widest = widest._replace(centre=plain.centre)
    is_tiny = plain.is_constant | _is_rarely_used(stats, plain, widest)
    chosen = widest.where(is_tiny, plain)
    middle = plain.centre if method == "z_score" else plain.centre - epsilon / 2
    return chosen.where(~chosen.is_constant, Scales(middle, np.array(1.0), np.array(True)))


def _is_rarely_used(stats: Stats, plain: Scales, widest: Scales) -> np.ndarray:
    """Which dimensions rest with a little noise, apart from under 1% of the steps, in which they go far.

    Those steps must make up most of the variance, so that a lone glitch does not flatten a joint that moves finely.
    """
    goes_far = 2 * widest.scale > _FAR * plain.scale
    is_noise = plain.scale < _NOISE
    if not has_method(stats, "quantile") or not has_method(stats, "z_score"):
        return goes_far & is_noise
    std = _array(stats, "std")
    # In large units, such as a gripper's 0 to 100, the rest shows as noise only by how often the values leave it.
    is_noise |= std > _OFTEN * 2 * widest.scale
    return goes_far & is_noise & (std > _array(stats, "q99") - _array(stats, "q01"))


def describes_padding(stats: Stats) -> np.ndarray:
    """For each dimension, whether it held nothing but zeros."""
    names = [name for method in METHODS if has_method(stats, method) for name in METHODS[method]]
    return np.all([np.abs(_array(stats, name)) <= _PADDING for name in names], axis=0)
