"""The steps at which samples are cut, kept as runs so that memory grows with episodes."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from grain_robot import arguments, limits, threads
from grain_robot.core.rows import expand, starts_of
from grain_robot.core.stage import Stage
from grain_robot.errors import ConfigError
from grain_robot.order.search import Search

_SPAN = 4 * limits.EPISODE_STEPS  # `episode * _SPAN + step` sorts all steps, with gaps between episodes.
_AT_ONCE = 1 << 18


def _whole_numbers(method: str, values: Any) -> np.ndarray:
    array = values if isinstance(values, np.ndarray) and values.ndim else np.array(arguments.as_tuple(values))
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
        hint = " For an array of bools, pass np.flatnonzero of it." if array.dtype == bool else ""
        raise ConfigError(f"{method}() takes lists of whole numbers, not {array.dtype}{list(array.shape)}.{hint}")
    return array.astype(np.int64, copy=False)


class Anchors(Stage):
    """Holds the steps at which samples are cut, numbered from 0. Filters, samplers and readers are given these.

    `len(anchors)` is their number. They are kept as runs of evenly spaced steps, so that memory does not grow with the
    number of steps. The loader makes them, and a filter narrows them with `in_episodes` or `within`.

    Args:
        episodes: The episode of each run.
        firsts: The first step of each run.
        counts: The number of anchors in each run.
        labels: A number for each run, with which a preset marks its events. None is 0 for all.
        stride: The distance in steps between the anchors of a run.

    Example:
        ```python
        class FirstHalves(R.Filter):
            def keep(self, anchors, source):
                episodes = anchors.distinct_episodes()
                return anchors.within(episodes, np.zeros_like(episodes), source.episode_lengths[episodes] // 2)

        config = gr.configs.chunks("data/bridge", {"action": 0})
        config.filters = [FirstHalves()]
        batch = gr.make_loader(config).batch(0)
        ```
    """

    def __init__(
        self,
        episodes: np.ndarray,
        firsts: np.ndarray,
        counts: np.ndarray,
        labels: np.ndarray | None = None,
        stride: int = 1,
    ) -> None:
        # A filter by score can leave millions of runs, so nothing is copied or filled in without need.
        used = slice(None) if (counts > 0).all() else counts > 0
        self.episodes, self.firsts, self.counts, self.stride = episodes[used], firsts[used], counts[used], stride
        if labels is not None and labels.any():
            self.labels = labels[used]
        else:
            self.labels = np.broadcast_to(np.int64(0), len(self.counts))
        self.starts = starts_of(self.counts)
        self._search = Search(self.starts)
        super().__init__(int(self.starts[-1]))

    def take(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Looks anchors up by their numbers.

        Args:
            indices: An array of anchor numbers.

        Returns:
            Three arrays, which hold the episode, the step and the label of each of those anchors.

        Example:
            ```python
            anchors = R.Anchors(episodes=np.array([0, 2]), firsts=np.array([0, 0]), counts=np.array([5, 8]))
            episodes, steps, _ = anchors.take(np.arange(len(anchors)))
            ```
        """
        runs = self._search.count_up_to(np.asarray(indices)) - 1
        return self.episodes[runs], self.firsts[runs] + (indices - self.starts[runs]) * self.stride, self.labels[runs]

    def distinct_episodes(self) -> np.ndarray:
        """Finds the episodes that have at least one anchor.

        Returns:
            The numbers of those episodes, in ascending order.

        Example:
            ```python
            anchors = R.Anchors(episodes=np.array([0, 2]), firsts=np.array([0, 0]), counts=np.array([5, 8]))
            assert anchors.distinct_episodes().tolist() == [0, 2]
            ```
        """
        return np.flatnonzero(np.bincount(self.episodes))

    def _has(self, episode: int, step: int) -> bool:
        places, rests = np.divmod(step - self.firsts, self.stride)
        return bool(((self.episodes == episode) & (rests == 0) & (places >= 0) & (places < self.counts)).any())

    def in_episodes(self, kept: np.ndarray | list[int]) -> "Anchors":
        """Keeps the anchors of some episodes.

        Args:
            kept: The numbers of those episodes.

        Returns:
            The anchors that are kept, numbered from 0 again.

        Example:
            ```python
            anchors = R.Anchors(episodes=np.array([0, 2]), firsts=np.array([0, 0]), counts=np.array([5, 8]))
            assert len(anchors.in_episodes([2])) == 8
            ```
        """
        counts = np.where(np.isin(self.episodes, _whole_numbers("in_episodes", kept)), self.counts, 0)
        return Anchors(self.episodes, self.firsts, counts, self.labels, self.stride)

    def within(self, episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> "Anchors":
        """Keeps the anchors that lie in at least one of some ranges of steps.

        Args:
            episodes: The episode of each range.
            starts: The first step of each range.
            stops: The step after the last one of each range.

        Returns:
            The anchors that are kept, numbered from 0 again.

        Example:
            ```python
            anchors = R.Anchors(episodes=np.array([0, 2]), firsts=np.array([0, 0]), counts=np.array([5, 8]))
            assert len(anchors.within(np.array([2]), np.array([1]), np.array([4]))) == 3
            ```
        """
        given = [_whole_numbers("within", each) for each in (episodes, starts, stops)]
        if len({len(each) for each in given} - {1}) > 1:
            raise ConfigError(f"within() needs as many starts and stops as episodes, not {list(map(len, given))}.")
        episodes, starts, stops = np.broadcast_arrays(*given)
        lows, highs = (episodes * _SPAN + np.clip(steps, 0, _SPAN - 1) for steps in (starts, stops))
        order = np.argsort(lows)
        order = order[(lows < highs)[order]]  # Empty ranges are dropped.
        lows, highs = lows[order], np.maximum.accumulate(highs[order])
        gaps = lows[1:] > highs[:-1]  # Ranges that touch or overlap become one.
        lows, highs = np.append(lows[:1], lows[1:][gaps]), np.append(highs[:-1][gaps], highs[-1:])

        origins = self.episodes * _SPAN + self.firsts
        first_range = np.searchsorted(highs, origins, side="right")
        overlaps = np.maximum(np.searchsorted(lows, origins + self.counts * self.stride) - first_range, 0)
        runs, ranges = np.repeat(np.arange(len(origins)), overlaps), expand(first_range, overlaps)
        begin, end = (
            np.clip(-((origins[runs] - edges[ranges]) // self.stride), 0, self.counts[runs]) for edges in (lows, highs)
        )
        firsts = self.firsts[runs] + begin * self.stride
        return Anchors(self.episodes[runs], firsts, end - begin, self.labels[runs], self.stride)

    def _rows(self, episode_starts: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Yields slices of the anchors with their rows. An anchor past its episode's end gets the last row."""
        for piece in threads.pieces(len(self), _AT_ONCE):
            episodes, steps, _ = self.take(np.arange(piece.start, piece.stop))
            yield piece, np.minimum(episode_starts[episodes] + steps, episode_starts[episodes + 1] - 1)

    def _only(self, is_kept: np.ndarray) -> "Anchors":
        """Keeps the anchors whose numbers are marked."""
        # An anchor goes on with a run if the anchor before it is kept too, and was in the same run.
        goes_on = np.append(False, is_kept) & np.append(is_kept, False)
        goes_on[self.starts] = False
        firsts, counts = np.flatnonzero(is_kept & ~goes_on[:-1]), np.flatnonzero(is_kept & ~goes_on[1:])
        counts -= firsts - 1
        episodes, labels = np.empty_like(firsts), np.empty_like(firsts) if self.labels.any() else None
        for piece in threads.pieces(len(firsts), _AT_ONCE):
            episodes[piece], firsts[piece], found = self.take(firsts[piece])
            if labels is not None:
                labels[piece] = found
        return Anchors(episodes, firsts, counts, labels, self.stride)


def at_every_step(lengths: np.ndarray) -> Anchors:
    """An anchor at every step of episodes that have these lengths."""
    return Anchors(np.arange(len(lengths)), np.zeros_like(lengths), lengths)


def digest_of(anchors: Anchors) -> str:
    """Saved states hold this digest, so the way it is computed must not change."""
    digest = hashlib.sha256()
    for column in (anchors.episodes, anchors.firsts, anchors.counts):
        digest.update(np.ascontiguousarray(column, "<i8").data)
    digest.update(str(anchors.stride).encode())
    return digest.hexdigest()[:16]
