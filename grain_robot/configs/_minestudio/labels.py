"""The keys of a MineStudio sample that describe its window and read no field."""

import functools
import hashlib
from collections.abc import Sequence

import numpy as np

from grain_robot.core.field import Field, objects
from grain_robot.recipes import Computed, Plan

_TEXT = Field((), str)


def episode_name(names: np.ndarray, is_short: bool) -> Computed:
    if is_short:
        names = objects([hashlib.md5(name.encode(), usedforsecurity=False).hexdigest()[:8] for name in names])
    return Computed("episode", functools.partial(_by_episode, names), _TEXT)


def timestamp(offsets: Sequence[int]) -> Computed:
    """The step of each slot. Steps past the episode's end are counted on, not held at its last."""
    return Computed("timestamp", functools.partial(_steps, np.array(offsets)), Field((), np.int64), steps=len(offsets))


def text(by_label: Sequence[str]) -> Computed:
    return Computed("text", functools.partial(_by_label, objects(by_label)), _TEXT)


def progress(stride: int) -> Computed:
    """`<the window's number in its episode>/<the windows in that episode>`."""
    return Computed("progress", functools.partial(_window_count, stride), _TEXT)


def _by_episode(values: np.ndarray, plan: Plan) -> np.ndarray:
    return values[plan.episodes]


def _by_label(values: np.ndarray, plan: Plan) -> np.ndarray:
    return values[plan._labels]


def _steps(offsets: np.ndarray, plan: Plan) -> np.ndarray:
    return plan.steps[:, None] + offsets


def _window_count(stride: int, plan: Plan) -> np.ndarray:
    pairs = zip((plan.steps // stride).tolist(), (-(-plan.lengths // stride)).tolist(), strict=True)
    return objects([f"{number}/{count}" for number, count in pairs])
