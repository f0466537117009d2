"""Where the segment that holds a step begins and ends, for a window that keeps to it."""

import math

import numpy as np

from grain_robot.core.spec import check_size
from grain_robot.errors import ConfigError
from grain_robot.readers.plan import Plan
from grain_robot.sources.base import EpisodeSource


def require_segments(source: EpisodeSource, name: str) -> None:
    field = source._readable_column(name).field
    if field.kind not in ("array", "text") or math.prod(field.shape) != 1:
        raise ConfigError(
            f"{source.source_info.name}: within={name!r} needs one label a step, such as a subtask, not {field}."
        )


def segment_around(plan: Plan, name: str, centres: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and last step `[B, 1]` of each centre's segment, looking only as far as the offsets reach."""
    last_steps = plan.lengths[:, None] - 1
    longest = int(plan.lengths.max())
    before = min(max(-math.floor(offsets.min()), 0), longest)
    after = min(max(math.ceil(offsets.max()), 0), longest)
    check_size((len(centres), before + after + 1), np.dtype(np.int64))
    centres = np.clip(centres[:, None], 0, last_steps)
    steps = np.clip(centres + np.arange(-before, after + 1), 0, last_steps)
    goes_on = _has_no_edge(plan._source, name, plan._first_rows[:, None] + steps)
    back = np.logical_and.accumulate(goes_on[:, :before][:, ::-1], axis=1).sum(axis=1, keepdims=True)
    ahead = np.logical_and.accumulate(goes_on[:, before:], axis=1).sum(axis=1, keepdims=True)
    return np.maximum(centres - back, 0), np.minimum(centres + ahead, last_steps)


def _has_no_edge(source: EpisodeSource, name: str, rows: np.ndarray) -> np.ndarray:
    """Whether each of the rows `[B, N]` is in one segment with the next, as `[B, N - 1]`."""
    flat = rows.ravel()
    equals_next = np.zeros(len(flat), bool)
    with source._wording_faults(name, flat):
        for part in source._readable_column(name).located(flat):  # An episode lies in one part.
            order = np.argsort(part.places, kind="stable")
            marks = part.ask(part.column.segment_marks).ravel()[order]
            are_both_nan = (marks[:-1] != marks[:-1]) & (marks[1:] != marks[1:])
            equals_next[part.places[order][:-1]] = (marks[:-1] == marks[1:]) | are_both_nan
    return equals_next.reshape(rows.shape)[:, :-1]
