"""Statistics as LeRobot keeps them: of each episode, and of the whole dataset. Values that are not finite do not count.

As in lerobot, numbers are described along their last axis, and pictures by channel, from a sample of their pixels.
"""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

from grain_robot.batch.accumulators import Histogram, Moments

Stats: TypeAlias = dict[str, np.ndarray]
_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SHARES = np.array(list(_QUANTILES.values()))
KINDS = ("min", "max", "mean", "std", "count", *_QUANTILES)
MOST_DIMENSIONS = 1024  # A histogram takes 128 KB for each.
# lerobot's sample: at least this many frames of an episode, each thinned to about this many pixels a side.
_FEWEST_FRAMES = 100
_SAMPLED_SIDE = 150


def _as_rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1).astype(np.float64)


def of_numbers(values: np.ndarray) -> Stats:
    """The statistics of one episode's steps."""
    rows = _as_rows(values)
    is_finite = np.isfinite(rows)
    counts = np.maximum(is_finite.sum(axis=0), 1)
    mean = rows.sum(axis=0, where=is_finite) / counts
    std = np.sqrt(np.square(rows - mean).sum(axis=0, where=is_finite) / counts)
    ordered = np.nan_to_num(np.sort(np.where(is_finite, rows, np.nan), axis=0))  # Sorting puts NaN last.
    ranks = np.array([0, 1, *_SHARES])[:, None] * (counts - 1)
    below = np.take_along_axis(ordered, np.floor(ranks).astype(np.intp), axis=0)
    above = np.take_along_axis(ordered, np.ceil(ranks).astype(np.intp), axis=0)
    lowest, highest, *quantiles = below + ranks % 1 * (above - below)
    return dict(zip(KINDS, [lowest, highest, mean, std, np.array([len(values)]), *quantiles], strict=True))


class PixelSample:
    """Collects the statistics of one episode's pictures."""

    def __init__(self, length: int, most_frames: int | None = None) -> None:
        count = min(most_frames or length, length, max(_FEWEST_FRAMES, int(length**0.75)))
        self.steps = np.round(np.linspace(0, length - 1, count)).astype(np.int64)  # The frames that count.
        self._length = length
        self._counts: np.ndarray | int = 0  # For pictures of bytes, how often each channel has each value.
        self._deep_pixels: list[np.ndarray] = []

    def add(self, steps: np.ndarray, frames: np.ndarray) -> None:
        side = max(frames.shape[1:3])
        stride = side // _SAMPLED_SIDE if side >= 2 * _SAMPLED_SIDE else 1
        pixels = frames[:, ::stride, ::stride][np.isin(steps, self.steps)].reshape(-1, frames.shape[-1])
        if frames.dtype == np.uint8:
            self._counts += np.stack([np.bincount(channel, minlength=256) for channel in pixels.T])
        else:
            self._deep_pixels.append(pixels)

    def stats(self) -> Stats:
        """Bytes are described from 0 to 1, as lerobot gives them, and depth in its own unit."""
        if self._deep_pixels:
            found = of_numbers(np.concatenate(self._deep_pixels))
        else:
            found = _of_counts(np.asarray(self._counts))
        return {kind: values.reshape(-1, 1, 1) for kind, values in found.items()} | {"count": np.array([self._length])}


def _of_counts(counts: np.ndarray) -> Stats:
    levels = np.arange(256) / 255
    shares = counts / counts.sum(axis=1, keepdims=True)
    mean = shares @ levels
    found = {
        "min": np.where(counts, levels, 1).min(axis=1),
        "max": np.where(counts, levels, 0).max(axis=1),
        "mean": mean,
        "std": np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(axis=1)),
    }
    for kind, share in _QUANTILES.items():
        found[kind] = levels[np.argmax(shares.cumsum(axis=1) >= share, axis=1)]
    return found


def merged(stacked: Stats) -> Stats:
    """Merges statistics that have a row for each episode. Each quantile is the episodes' outermost, as in lerobot."""
    counts = stacked["count"].ravel()
    mean = np.average(stacked["mean"], axis=0, weights=counts)
    variance = np.average(stacked["std"] ** 2 + (stacked["mean"] - mean) ** 2, axis=0, weights=counts)
    found = {
        "min": stacked["min"].min(axis=0),
        "max": stacked["max"].max(axis=0),
        "mean": mean,
        "std": np.sqrt(variance),
        "count": counts.sum(keepdims=True),
    }
    for kind, share in _QUANTILES.items():
        found[kind] = stacked[kind].min(axis=0) if share <= 0.5 else stacked[kind].max(axis=0)
    return found


def of_all_numbers(read: Callable[[], Iterable[np.ndarray]], dimensions: int) -> Stats:
    """The statistics that `gr.compute_stats` gives, in two passes over all steps. `read()` gives those in pieces."""

    def feed(accumulator: Moments | Histogram) -> int:
        steps = 0
        for values in read():
            rows = _as_rows(values)
            is_finite = np.isfinite(rows)
            accumulator.add(rows, 1, None if is_finite.all() else is_finite)
            steps += len(values)
        return steps

    moments = Moments(dimensions)
    steps = feed(moments)
    histogram = Histogram(moments)
    feed(histogram)
    found = {"min": histogram._min, "max": histogram._max, "mean": moments.mean, "std": moments.std}
    return found | {"count": np.array([steps])} | {kind: histogram._quantile(at) for kind, at in _QUANTILES.items()}
