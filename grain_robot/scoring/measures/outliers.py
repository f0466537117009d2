"""Which episodes stand out from their dataset, in words. What most episodes do is a habit, and no fault."""

from collections.abc import Iterator, Sequence

import numpy as np

from grain_robot.scoring.measures import comparing
from grain_robot.scoring.measures.meter import Measures

_FROZEN = 0.15  # Above the share of the camera's better episodes.
_ALL = 0.95
_IDLE = 0.4
_MORE_IDLE = 0.3  # Than the usual share.
_JUMP = 8  # usual steps
_JUMP_AMONG_FEW = 25
_FEW = 5
_LAG = 2  # steps


def outliers(measures: Sequence[Measures], usual_lag: int) -> Iterator[tuple[str, int | None]]:
    """Each finding, with its episode, or None if it is about all of them."""
    if not measures:
        return
    for name, shares in comparing.frozen_shares(measures).items():
        usual = np.quantile(shares, 0.25, method="lower")
        if usual > _ALL:
            yield f"{name!r} is frozen in most episodes: one picture repeats", None
        for episode in np.flatnonzero(shares > usual + _FROZEN).tolist():
            share = shares[episode]
            extent = ": one picture repeats" if share > _ALL else f" for {share:.0%} of the steps with motion"
            yield f"{name!r} is frozen{extent}", episode

    jumps = np.array([own.largest_jump for own in measures])
    for episode in np.flatnonzero(jumps > _largest_usual_jump(jumps)).tolist():
        yield f"an action jumps by {jumps[episode]:.0f} usual steps at step {measures[episode].step_of_jump}", episode

    lags = np.array([own.lag.steps for own in measures])
    for episode in np.flatnonzero(np.abs(lags - usual_lag) >= max(_LAG, 3 * _spread(lags))).tolist():
        if measures[episode].lag.is_sure:
            yield f"the state lags the action by {lags[episode]} steps, and by {usual_lag} in most episodes", episode

    idle = np.array([own.idle_share for own in measures])
    usual = np.quantile(idle, 0.5, method="lower")
    for episode in np.flatnonzero(idle > np.clip(usual + max(_MORE_IDLE, 4 * _spread(idle)), _IDLE, _ALL)).tolist():
        yield f"the robot is idle for {idle[episode]:.0%} of the steps, and for {usual:.0%} in most episodes", episode


def _largest_usual_jump(jumps: np.ndarray) -> float:
    """People who steer by hand differ more from episode to episode than a script does, and get more room."""
    jumps = jumps[jumps > 0]
    if len(jumps) < _FEW:
        return _JUMP_AMONG_FEW
    room = np.clip(np.exp(5 * _spread(np.log(jumps))), 3, 8)
    return max(_JUMP, float(np.median(jumps) * room))


def _spread(values: np.ndarray) -> float:
    """A standard deviation that outliers do not move."""
    return 1.4826 * float(np.median(np.abs(values - np.median(values))))
