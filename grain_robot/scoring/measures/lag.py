"""By how many steps the state follows the action.

An action is a target, whose changes the state repeats, or a delta or a velocity, which the state's changes repeat. A
sample of the dataset shows which dimension drives which, and in which way. If a step's action shows in the next step's
state, the lag is 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from grain_robot.scoring.measures.signals import Signals, changes_of, sums_over

_LONGEST = 30  # steps
_FEWEST_STEPS = 6
_FEWEST_TO_BE_SURE = 16
_PAIRED = 0.4  # The least correlation of a pair of dimensions.
_CHANCE = 5  # Among so many pairs and lags, one may fit by so many standard errors.
_SURE = 0.6
_STEPS_TO_PAIR = 8192


class Lag(NamedTuple):
    steps: int
    is_sure: bool  # Whether it fits well, and clearly better than the dataset's usual lag.


def _drives_and_motions(signals: Signals) -> tuple[np.ndarray, np.ndarray]:
    """From the second step on: the changes of each action and then the actions themselves, and the state's changes."""
    drives = np.hstack([changes_of(signals.action), np.nan_to_num(signals.action[1:])])
    return _tamed(drives), _tamed(changes_of(signals.state))


def _tamed(values: np.ndarray) -> np.ndarray:
    """A single spike must not decide."""
    lowest, highest = np.quantile(values, [0.03, 0.97], axis=0)
    room = np.where(highest > lowest, highest - lowest, np.inf)
    return np.clip(values, lowest - room, highest + room)


def _lags_within(steps: int) -> range:
    longest = min(steps // 3, _LONGEST)
    return range(-longest, longest + 1)


def _aligned(drives: np.ndarray, motions: np.ndarray, lag: int) -> tuple[np.ndarray, np.ndarray]:
    count = len(drives) - abs(lag)
    return drives[max(-lag, 0) :][:count], motions[max(lag, 0) :][:count]


def _ratio(products: np.ndarray, squares: np.ndarray) -> np.ndarray:
    return np.divide(products, np.sqrt(squares), out=np.zeros_like(products), where=squares > 0)


class Following:
    """How a dataset's states follow its actions.

    Attributes:
        usual: The lag of most episodes, or 0 if no state follows any action.
    """

    def __init__(self, episodes: Sequence[Signals]) -> None:
        usable = [signals for signals in episodes if len(signals.action) >= _FEWEST_STEPS]
        self._drives = self._motions = self._signs = np.zeros(0, np.int64)
        self.usual = 0
        if usable and usable[0].action.size and usable[0].state.size:
            self._pair(usable)
        if len(self._drives):
            self.usual = 1
            self.usual = int(np.quantile([self.lag_of(signals).steps for signals in usable], 0.5, method="lower"))

    def _pair(self, episodes: Sequence[Signals]) -> None:
        """Finds for each action the state that it drives, if there is one."""
        most_steps = _STEPS_TO_PAIR // len(episodes)
        tables = []
        for signals in episodes:
            start = max(0, (len(signals.action) - most_steps) // 2)
            middle = Signals(*(values[start : start + most_steps] for values in signals))
            tables.append(_drives_and_motions(middle))
        lags = _lags_within(int(np.median([len(drives) for drives, _ in tables])))
        fits = []
        for lag in lags:
            aligned = [_aligned(*both, lag) for both in tables if len(both[0]) > abs(lag)]
            drives, motions = (np.concatenate(parts) for parts in zip(*aligned, strict=True))
            drives -= drives.mean(axis=0)
            motions -= motions.mean(axis=0)
            fits.append(_ratio(drives.T @ motions, np.outer((drives**2).sum(axis=0), (motions**2).sum(axis=0))))
        # A wave also fits its own slope, or its negation, at another lag. So small lags and equal signs come first.
        signed = np.array(fits) * (1 - 0.005 * np.abs(np.array(lags) - 1))[:, None, None]
        merits = np.maximum(signed, -0.7 * signed)
        width = episodes[0].action.shape[1]
        by_chance = _CHANCE / np.sqrt(sum(len(drives) for drives, _ in tables))
        pairs = []
        for dimension in range(width):
            own = merits[:, dimension::width]
            place, way, state = np.unravel_index(own.argmax(), own.shape)
            drive = dimension + way * width
            if own.max() > max(_PAIRED, by_chance):
                pairs.append((drive, state, np.sign(signed[place, drive, state])))
        self._drives, self._motions, self._signs = np.array(pairs, np.int64).reshape(-1, 3).T

    def lag_of(self, signals: Signals) -> Lag:
        """An episode that does not show its lag gets the usual one."""
        steps = len(signals.action)
        if not len(self._drives) or steps < _FEWEST_STEPS:
            return Lag(self.usual, False)
        span = int(np.clip(steps // 20, 1, 4))  # Sums over a few steps have less of a sensor's noise.
        drives, motions = _drives_and_motions(signals)
        drives = sums_over(drives[:, self._drives] * self._signs, span)
        motions = sums_over(motions[:, self._motions], span)
        lags = np.array(_lags_within(steps))
        fits = np.array([_correlations(*_aligned(drives, motions, lag)) for lag in lags.tolist()])
        weights = np.maximum(fits.max(axis=0), 0) ** 4  # A joint that rests in this episode fits at no lag.
        if not weights.any():
            return Lag(self.usual, False)
        misfits = 1 - fits @ weights / weights.sum()
        distances = np.abs(lags - self.usual)
        best = int(np.argmin((misfits + 1e-6) * (1 + 0.03 * distances)))  # Motion that repeats fits at several.
        if misfits[best] > 1 - _PAIRED:
            return Lag(self.usual, False)
        at_usual = misfits[distances.argmin()]
        is_better = misfits[best] + 1e-3 < 0.6 * at_usual
        return Lag(int(lags[best]), bool(is_better and misfits[best] < 1 - _SURE and steps >= _FEWEST_TO_BE_SURE))


def _correlations(drives: np.ndarray, motions: np.ndarray) -> np.ndarray:
    """Of each pair of dimensions."""
    drives = drives - drives.mean(axis=0)
    motions = motions - motions.mean(axis=0)
    squares = np.einsum("td,td->d", drives, drives) * np.einsum("td,td->d", motions, motions)
    return _ratio(np.einsum("td,td->d", drives, motions), squares)
