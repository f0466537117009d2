"""Which frame of a video file each step shows.

A step gets the frame nearest to `from_timestamp + timestamp`, if that is within half a frame, at any ratio of rates,
and is not the next episode's.
Frames are counted instead if the file has one frame for each row, and the times either belong to another clock or would
leave a step without a frame. They belong to another clock if an episode's first time is past the file's end, or a time
inside the file is over a quarter of a frame from every frame.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from grain_robot.core.rows import starts_of

NO_FRAME = -1
_SLACK = 1e-4  # seconds, as in lerobot
_FLOAT32 = 2.0**-22  # Timestamps are stored as float32, so they may be off by this share of their value.


class Stretch(NamedTuple):
    """One episode's part of a video file. A time that its record lacks is NaN."""

    start: float
    stop: float
    length: int
    timestamps: np.ndarray | None  # None if the episode's rows cannot be read.


class Matching(enum.Enum):
    """How a file's frames were matched to steps."""

    BY_TIME = enum.auto()
    COUNTED_FOR_ANOTHER_CLOCK = enum.auto()
    COUNTED_FOR_A_STEP_WITHOUT_FRAME = enum.auto()


def frame_numbers(frames: np.ndarray, stretches: Sequence[Stretch], fps: float) -> tuple[list[np.ndarray], Matching]:
    """Each stretch's frame for each of its steps, or NO_FRAME, and how they were found. `frames` are in seconds."""
    period = _period(frames, fps)
    starts = np.array([stretch.start for stretch in stretches])
    starts = np.nan_to_num(starts) if len(stretches) == 1 else starts
    if not len(frames):
        return [np.full(stretch.length, NO_FRAME) for stretch in stretches], Matching.BY_TIME
    found = []
    fits = not np.isnan(starts).any()
    ordered = np.sort(starts)
    for stretch, start in zip(stretches, starts.tolist(), strict=True):
        if stretch.timestamps is None or not stretch.length:
            found.append(np.full(stretch.length, NO_FRAME))
            continue
        times = start + stretch.timestamps
        slack = _SLACK + _FLOAT32 * np.minimum(np.abs(stretch.timestamps), frames[-1])
        numbers = _nearest(frames, times - slack)  # Of two that are equally near, the earlier.
        distances = np.abs(frames[numbers] - times) - slack
        is_past = times - slack > frames[-1] + period / 2
        fits = fits and not is_past[0] and bool((is_past | (distances <= period / 4)).all())
        end = _end_of_own(stretch._replace(start=start), ordered, frames[-1] + period, period, fps)
        is_own = frames[numbers] < end - min(period, 1 / fps) / 2
        found.append(np.where((distances <= period / 2) & is_own, numbers, NO_FRAME))
    lengths = np.array([stretch.length for stretch in stretches])
    if lengths.sum() != len(frames):
        return found, Matching.BY_TIME
    order = np.argsort(starts, kind="stable")
    firsts = starts_of(lengths[order])[np.argsort(order)]
    counted = [first + np.arange(length) for first, length in zip(firsts.tolist(), lengths.tolist(), strict=True)]
    if not fits:
        return counted, Matching.COUNTED_FOR_ANOTHER_CLOCK
    timed = [numbers for numbers, stretch in zip(found, stretches, strict=True) if stretch.timestamps is not None]
    if any(NO_FRAME in numbers for numbers in timed):
        # If one episode lacks a frame and the next has one to spare, counting would give a step the other's frame.
        shifts = (_nearest(frames, starts) - firsts)[lengths > 0]
        if (shifts == shifts[0]).all():
            return counted, Matching.COUNTED_FOR_A_STEP_WITHOUT_FRAME
    return found, Matching.BY_TIME


def _nearest(frames: np.ndarray, times: np.ndarray) -> np.ndarray:
    after = np.minimum(np.searchsorted(frames, times), len(frames) - 1)
    before = np.maximum(after - 1, 0)
    return np.where(times - frames[before] <= frames[after] - times, before, after)


def _period(frames: np.ndarray, fps: float) -> float:
    """How long one frame lasts. The gaps that dropped frames leave must not lengthen it."""
    gaps = np.diff(np.unique(frames))
    if not len(gaps):
        return 1 / fps
    steps = gaps * fps
    if np.round(steps.min()) == 1 and (np.abs(steps - np.round(steps)) < 0.05).all():
        return 1 / fps
    return float(np.quantile(gaps, 0.5, method="lower"))


def _end_of_own(stretch: Stretch, starts: np.ndarray, file_end: float, period: float, fps: float) -> float:
    """The time at which an episode's own frames end and the next one's begin. It is infinite if they share frames."""
    place = int(np.searchsorted(starts, stretch.start, side="right"))
    following = float(starts[place]) if place < len(starts) and not np.isnan(starts[place]) else np.inf
    # A deleted episode leaves its frames in the file, so the next start may lie beyond this one's end. Editors leave
    # `stop` stale, so it is used only if it makes the stretch shorter than its rows. A `stop` just before the next
    # start is ignored too, because some writers store the time of the last frame there.
    is_short = 0 < (stretch.stop - stretch.start) * fps < stretch.length - 0.5
    if is_short and stretch.stop + 1.5 * period < min(following, file_end):
        return stretch.stop
    return np.inf if stretch.stop > following + period / 2 else following
