"""The steps at which samples are cut, kept as runs so that memory grows with episodes."""

import hashlib

import numpy as np

from grain_robot import limits
from grain_robot.core.randomness import Keys
from grain_robot.core.stage import Stage
from grain_robot.sources.rows import block_of, expand, starts_of

_SPAN = 4 * limits.EPISODE_STEPS  # episode * _SPAN + step puts all steps on one line, with room between episodes


class Anchors(Stage):
    """An anchor number to `(episode, step, label)`. Run `i` is `counts[i]` steps, `stride` apart, from `firsts[i]`.

    Example:
        Anchors.everywhere(np.array([2, 3]))[3]  # episode 1, step 1
    """

    def __init__(
        self,
        episodes: np.ndarray,
        firsts: np.ndarray,
        counts: np.ndarray,
        labels: np.ndarray | None = None,
        stride: int = 1,
    ) -> None:
        used = counts > 0
        self.episodes, self.firsts, self.counts, self.stride = episodes[used], firsts[used], counts[used], stride
        self.labels = np.zeros_like(self.episodes) if labels is None else labels[used]
        self.starts = starts_of(self.counts)
        super().__init__(int(self.starts[-1]))

    @classmethod
    def everywhere(cls, lengths: np.ndarray) -> "Anchors":
        return cls(np.arange(len(lengths)), np.zeros_like(lengths), lengths)

    def take(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        runs = block_of(self.starts, indices)
        return self.episodes[runs], self.firsts[runs] + (indices - self.starts[runs]) * self.stride, self.labels[runs]

    def draw_by_episode(self, keys: Keys) -> np.ndarray:
        """Anchor numbers: a uniform episode, whatever its length, then a uniform anchor in it."""
        edges = self.starts[np.flatnonzero(np.diff(self.episodes, prepend=-1, append=-1))]
        episodes = keys.integers("episode", len(edges) - 1)
        return edges[episodes] + keys.integers("anchor", edges[episodes + 1] - edges[episodes])

    def distinct_episodes(self) -> np.ndarray:
        return np.unique(self.episodes)

    def in_episodes(self, kept: np.ndarray | list[int]) -> "Anchors":
        return Anchors(self.episodes, self.firsts, self.counts * np.isin(self.episodes, kept), self.labels, self.stride)

    def within(self, episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> "Anchors":
        """Keeps the anchors that any half-open range of steps covers."""
        lows, highs = (episodes * _SPAN + np.clip(steps, 0, _SPAN - 1) for steps in (starts, stops))
        order = np.argsort(lows)[(lows < highs)[np.argsort(lows)]]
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

    def digest(self) -> str:
        """Saved states hold this, so the method is fixed."""
        runs = np.stack([self.episodes, self.firsts, self.counts]).astype("<i8")
        return hashlib.sha256(runs.tobytes() + str(self.stride).encode()).hexdigest()[:16]
