"""How far a dataset's numbers usually move in a step, and so what counts as a jump and as standing still."""

from collections.abc import Sequence

import numpy as np

from grain_robot.scoring.measures.signals import changes_of, sums_over

_FEWEST_EPISODES = 3  # With fewer, a habit cannot be told from a fault.
_HABITUAL_JUMP = 3  # usual steps
_SMALLEST_SCALE = 0.1  # Of that of the larger dimensions.
_STILL = 0.05  # Of the usual speed.
_SPAN = 4  # Over so many steps, motion adds up and a sensor's noise does not.


def usual_steps(episodes: Sequence[np.ndarray]) -> np.ndarray:
    """For each dimension, from some episodes. It is infinite if nothing is known."""
    width = episodes[0].shape[1]
    sizes = [np.abs(changes_of(values)) for values in episodes]
    scales = np.zeros(width)
    is_switch = np.zeros(width, bool)
    for dimension in range(width):
        moves = [own[own[:, dimension] > 0, dimension] for own in sizes if own[:, dimension].any()]
        if not moves:
            continue
        scales[dimension] = np.median([own.mean() for own in moves])
        if len(moves) >= _FEWEST_EPISODES:  # What most episodes do is no fault.
            scales[dimension] = max(scales[dimension], np.median([own.max() for own in moves]) / _HABITUAL_JUMP)
        if travel := _travel_of_a_switch([values[:, dimension] for values in episodes]):
            scales[dimension] = travel
            is_switch[dimension] = True
    # A joint that rests in most episodes shows only its noise there, and must still be free to move in the others.
    smooth = scales[(scales > 0) & ~is_switch]
    least = _SMALLEST_SCALE * np.quantile(smooth, 0.75, method="lower") if len(smooth) else 0
    scales = np.maximum(scales, least)
    return np.where(scales > 0, scales, np.inf)


def _travel_of_a_switch(episodes: Sequence[np.ndarray]) -> float:
    """The distance between the two levels of a dimension that snaps from one to the other, as a gripper does, or 0."""
    values = np.concatenate(episodes)
    values = values[~np.isnan(values)]
    travel = float(np.ptp(values))
    heights = (values - values.min()) / travel
    is_at_a_level = np.abs(heights - 0.5) > 0.4
    snaps = sum(bool((np.abs(np.diff(own)) > travel / 4).any()) for own in episodes)
    is_exact = bool(np.isin(heights, (0, 1)).all())
    rests_at_both = min((heights < 0.1).sum(), (heights > 0.9).sum()) > 2 * snaps
    return travel if is_exact or (snaps >= 2 and rests_at_both and is_at_a_level.mean() > 0.8) else 0


def largest_jump(action: np.ndarray, scales: np.ndarray) -> tuple[float, int]:
    """In usual steps, and the step that it leads to."""
    sizes = np.max(np.abs(changes_of(action)) / scales, axis=1, initial=0)
    return (float(sizes.max()), int(sizes.argmax()) + 1) if len(sizes) else (0.0, 0)


class Stillness:
    """Tells at which steps a robot moves, from its states, or else its actions, in some episodes."""

    def __init__(self, episodes: Sequence[np.ndarray]) -> None:
        self._scales = usual_steps(episodes)
        changes = np.concatenate([changes_of(values) for values in episodes])
        # Noise takes back half of each change in the next step.
        is_noise = (changes[1:] * changes[:-1]).sum(axis=0) < -0.4 * (changes**2).sum(axis=0)
        if np.isfinite(self._scales[~is_noise]).any():
            self._scales[is_noise] = np.inf
        speeds = self._speeds(changes)
        self._is_known = bool(speeds.any())
        self._usual_speed = np.quantile(speeds[speeds > 0], 0.75) if self._is_known else 0

    def _speeds(self, changes: np.ndarray) -> np.ndarray:
        return np.asarray(np.linalg.norm(changes / self._scales, axis=1))

    def travel(self, values: np.ndarray) -> np.ndarray:
        """From each step to the next, in usual steps, and 0 where it stands still. If that cannot be known, it is 1."""
        if not self._is_known:
            return np.ones(len(values) - 1)
        changes = changes_of(values)
        speeds = self._speeds(changes)
        if len(changes) > _SPAN:
            steady = self._speeds(sums_over(changes, _SPAN)) / _SPAN
            speeds = np.minimum(speeds, np.pad(steady, (_SPAN // 2, _SPAN - 1 - _SPAN // 2), "edge"))
        speeds /= self._usual_speed
        return np.where(speeds > _STILL, np.minimum(speeds, _HABITUAL_JUMP), 0)
