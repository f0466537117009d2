"""Moments and quantiles of weighted rows `[N, D]`, in float64 and in memory that does not grow with `N`."""

import numpy as np

from grain_robot.batch.stats import Stats

BINS = 8192
_REACH = 10  # By Cantelli's inequality, the 1% and 99% quantiles lie within this many std of the mean.


class Moments:
    """Each dimension has its own count, as masks may leave out a value and keep its neighbours."""

    def __init__(self, dimensions: int) -> None:
        self.count = 0  # of rows
        self.counts = np.zeros(dimensions, np.int64)
        self.weights = np.zeros(dimensions)
        self.mean = np.zeros(dimensions)
        self._squares = np.zeros(dimensions)
        self.min = np.full(dimensions, np.inf)
        self.max = np.full(dimensions, -np.inf)

    def add(self, rows: np.ndarray, weight: float, is_real: np.ndarray | None = None) -> None:
        """Merges each batch's own mean and spread, so that a large offset cannot swallow a small spread.

        `is_real` has the shape of `rows`, and says which values count. With None, all do.
        """
        columns = np.ascontiguousarray(rows.T)
        where = True if is_real is None else np.ascontiguousarray(is_real.T)
        counts = np.full(len(columns), len(rows)) if is_real is None else is_real.sum(axis=0)
        mean = columns.sum(axis=1, where=where) / np.maximum(counts, 1)
        centred = np.subtract(columns, mean[:, None], out=np.zeros_like(columns), where=where)
        added = weight * counts
        total = _or_one(self.weights + added)
        shift = mean - self.mean
        self._squares += weight * np.einsum("dn,dn->d", centred, centred) + shift**2 * self.weights * added / total
        self.mean = self.mean + shift * (added / total)
        self.min = np.minimum(self.min, columns.min(axis=1, where=where, initial=np.inf))
        self.max = np.maximum(self.max, columns.max(axis=1, where=where, initial=-np.inf))
        self.count += len(rows)
        self.counts += counts
        self.weights += added

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self._squares / _or_one(self.weights))


def _or_one(divisors: np.ndarray) -> np.ndarray:
    return np.where(divisors > 0, divisors, 1)


class Histogram:
    """Finds quantiles in a second pass. Each is off by at most one bin: `min(max - min, 20 std) / 8192`.

    A dimension in which no value counts gets the statistics of zeros.
    """

    def __init__(self, moments: Moments) -> None:
        self._moments = moments
        self._min = np.where(moments.counts > 0, moments.min, 0)
        self._max = np.where(moments.counts > 0, moments.max, 0)
        self._low = np.maximum(self._min, moments.mean - _REACH * moments.std)
        span = np.minimum(self._max, moments.mean + _REACH * moments.std) - self._low
        self._scale = BINS / _or_one(span)
        # An extra bin at each end takes the outliers. A bin's value is its mean, so discrete values come out exact.
        self._weights, self._sums = np.zeros((2, len(span), BINS + 2))

    def add(self, rows: np.ndarray, weight: float, is_real: np.ndarray | None = None) -> None:
        offsets = rows - self._low if is_real is None else np.where(is_real, rows - self._low, 0)
        bins = np.clip(offsets * self._scale + 1, 0, BINS + 1).astype(np.intp) + np.arange(rows.shape[1]) * (BINS + 2)
        if is_real is not None:
            bins = bins[is_real]
            offsets = offsets[is_real]
        size = self._weights.size
        shape = self._weights.shape
        self._weights += weight * np.bincount(bins.ravel(), minlength=size).reshape(shape)
        self._sums += weight * np.bincount(bins.ravel(), offsets.ravel(), size).reshape(shape)

    def stats(self, rule: str) -> Stats:
        return Stats(
            count=self._moments.count,
            mean=self._moments.mean,
            std=self._moments.std,
            min=self._min,
            max=self._max,
            q01=self._quantile(0.01),
            q99=self._quantile(0.99),
            rule=rule,
        )

    def _quantile(self, share: float) -> np.ndarray:
        """Interpolates between the two values around the rank, as `np.quantile` does."""
        counts = self._moments.counts
        ranks = self._weights.cumsum(axis=1) * (counts / _or_one(self._moments.weights))[:, None]
        rank, between = np.divmod(share * (counts - 1), 1)

        def value(rank: np.ndarray) -> np.ndarray:
            at = np.arange(len(ranks)), np.argmax(ranks > np.minimum(rank, counts - 1)[:, None] + 0.5, axis=1)
            return self._low + self._sums[at] / _or_one(self._weights[at])

        return np.clip(value(rank) + between * (value(rank + 1) - value(rank)), self._min, self._max)
