"""Which frame of a video file each step shows.

A step gets the frame nearest to `from_timestamp + timestamp`, if that is within half a frame, at any ratio of rates.
Frames are counted instead only if the file has one frame for each row and the times do not fit it: an episode's first
time is past the file's end, or a time inside the file is over a quarter of a frame from every frame.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from grain_robot.sources.rows import starts_of

NO_FRAME = -1
_SLACK = 1e-4  # seconds, as in lerobot
_FLOAT32 = 2.0**-22  # Timestamps are stored as float32, so they may be off by this share of their value.


class Clip(NamedTuple):
    """One episode's part of a video file. A time that its record lacks is NaN."""

    start: float
    stop: float
    length: int
    timestamps: np.ndarray | None  # None if the episode's rows cannot be read.


def frame_numbers(frames: np.ndarray, clips: Sequence[Clip], fps: float) -> tuple[list[np.ndarray], bool]:
    """Each clip's frame for each of its steps, or NO_FRAME, and whether they were counted. `frames` are in seconds."""
    period = float(np.median(np.diff(frames))) if len(frames) > 1 else 1 / fps
    starts = np.array([clip.start for clip in clips])
    starts = np.nan_to_num(starts) if len(clips) == 1 else starts
    if not len(frames):
        return [np.full(clip.length, NO_FRAME) for clip in clips], False
    found, fits = [], not np.isnan(starts).any()
    ordered = np.sort(starts)
    for clip, start in zip(clips, starts.tolist(), strict=True):
        if clip.timestamps is None or not clip.length:
            found.append(np.full(clip.length, NO_FRAME))
            continue
        times = start + clip.timestamps
        slack = _SLACK + _FLOAT32 * np.minimum(np.abs(clip.timestamps), frames[-1])
        numbers = _nearest(frames, times - slack)  # Of two that are equally near, the earlier.
        distances, is_past = np.abs(frames[numbers] - times) - slack, times - slack > frames[-1] + period / 2
        fits = fits and not is_past[0] and bool((is_past | (distances <= period / 4)).all())
        is_own = frames[numbers] < _start_of_next(ordered, start, clip.stop, period) - period / 2
        found.append(np.where((distances <= period / 2) & is_own, numbers, NO_FRAME))
    if fits or sum(clip.length for clip in clips) != len(frames):
        return found, False
    order = np.argsort(starts, kind="stable")
    firsts = starts_of([clips[each].length for each in order])[np.argsort(order)]
    return [first + np.arange(clip.length) for first, clip in zip(firsts.tolist(), clips, strict=True)], True


def _nearest(frames: np.ndarray, times: np.ndarray) -> np.ndarray:
    after = np.minimum(np.searchsorted(frames, times), len(frames) - 1)
    before = np.maximum(after - 1, 0)
    return np.where(times - frames[before] <= frames[after] - times, before, after)


def _start_of_next(starts: np.ndarray, start: float, stop: float, period: float) -> float:
    """Where the next episode's frames begin, which a short clip must not run into, unless the two share frames."""
    place = int(np.searchsorted(starts, start, side="right"))
    following = starts[place] if place < len(starts) else np.nan
    return np.inf if np.isnan(following) or stop > following + period / 2 else float(following)
