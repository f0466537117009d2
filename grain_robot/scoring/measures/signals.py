"""An episode's actions and states as plain tables of numbers, and how those change from step to step."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from grain_robot import arguments
from grain_robot.core.field import Field, is_float
from grain_robot.errors import ConfigError, unknown
from grain_robot.formats.scan import Scan

_MOST_DIMENSIONS = 256
_ACTION = re.compile(r"actions?(_dict)?($|[/._])")
_WHOLE_STATE = re.compile(r"(observations?[/.]|obs/)?(state|proprio|qpos)")
_PART_OF_STATE = re.compile(r"state|pos|proprio|joint|eef")
_NO_POSITION = re.compile(r"(^|[/._])(next|goal|target|action)|vel|effort|torque|force|demo_|^states$")
_NEAR_THE_SEAM = 0.08  # Of a turn. An angle that wraps lies so near to where it does, before and after.


class Signals(NamedTuple):
    """Each is `[steps, dimensions]`, and may have no dimensions."""

    action: np.ndarray
    state: np.ndarray


class Roles(NamedTuple):
    """The fields that hold the actions, and those that hold the robot's state."""

    action: Sequence[str]
    state: Sequence[str]

    @classmethod
    def of(cls, scan: Scan, action: str | Sequence[str] | None, state: str | Sequence[str] | None) -> "Roles":
        """What is None is told from the names of the fields."""
        numbers = {name: field for name, field in scan.fields.items() if _is_small(field)}
        usual = {name: field for name, field in numbers.items() if name not in scan.named_only}
        actions = _actions_among(usual) if action is None else arguments.names("action", action)
        others = {name: field for name, field in usual.items() if name not in actions}
        states = _states_among(others) if state is None else arguments.names("state", state)
        for name in (*actions, *states):
            if name not in numbers:
                kind = f"field of up to {_MOST_DIMENSIONS} numbers"
                raise ConfigError(f"{scan.name}: {unknown(kind, name, numbers)}")
        return cls(actions, states)

    @property
    def names(self) -> list[str]:
        return [*self.action, *self.state]

    def signals(self, values: Mapping[str, np.ndarray], length: int) -> Signals:
        """From all the steps of each of `names`."""
        tables = []
        for names in self:
            columns = [values[name].reshape(length, -1).astype(np.float64) for name in names]
            table = np.hstack([np.zeros((length, 0)), *columns])
            tables.append(np.where(np.isfinite(table), table, np.nan))
        return Signals(*tables)


def _is_small(field: Field) -> bool:
    return field.kind == "array" and 0 < math.prod(field.shape) <= _MOST_DIMENSIONS


def _actions_among(fields: Mapping[str, Field]) -> list[str]:
    whole = [name for name in fields if name in ("action", "actions")]
    return whole[:1] or [name for name in fields if _ACTION.match(name)]


def _states_among(fields: Mapping[str, Field]) -> list[str]:
    floats = [name for name, field in fields.items() if is_float(field.dtype)]
    whole = [name for name in floats if _WHOLE_STATE.fullmatch(name)]
    parts = [name for name in floats if _PART_OF_STATE.search(name) and not _NO_POSITION.search(name)]
    arm = [name for name in parts if "gripper" not in name]  # A camera may well not see the fingers move.
    return whole[:1] or arm or parts or [name for name in floats if name == "states"]


def changes_of(values: np.ndarray) -> np.ndarray:
    """From each step to the next. A rotation that is only written in another way, or a NaN, changes nothing."""
    before = values[:-1]
    after = values[1:]
    changes = after - before
    for turn in (2 * math.pi, 360):
        for lowest in (-turn / 2, 0):
            above_lowest = (np.minimum(before, after) - lowest) / turn
            below_highest = (lowest + turn - np.maximum(before, after)) / turn
            wraps = (np.minimum(above_lowest, below_highest) > -1e-3) & (above_lowest + below_highest < _NEAR_THE_SEAM)
            changes[wraps] -= turn * np.sign(changes[wraps])
    for width, size in ((4, 1), (3, math.pi)):  # Any quaternion, and a rotation vector of half a turn, may be negated.
        if values.shape[1] < width:
            continue
        is_of_size = np.abs(np.sqrt(_sums_of_neighbours(values**2, width)) / size - 1) < _NEAR_THE_SEAM
        is_opposite = _sums_of_neighbours(before * after, width) < -0.8 * size**2
        steps, firsts = np.nonzero(is_of_size[:-1] & is_of_size[1:] & is_opposite)
        negated = steps[:, None], firsts[:, None] + np.arange(width)
        undone = -after[negated] - before[negated]
        is_nearer = np.abs(undone).sum(axis=1) < np.abs(changes[negated]).sum(axis=1)
        changes[negated[0][is_nearer], negated[1][is_nearer]] = undone[is_nearer]
    return np.nan_to_num(changes)


def _sums_of_neighbours(values: np.ndarray, width: int) -> np.ndarray:
    return np.einsum("tdw->td", sliding_window_view(values, width, axis=1))


def sums_over(values: np.ndarray, span: int) -> np.ndarray:
    """The sum of each `span` steps in a row."""
    totals = np.cumsum(np.vstack([np.zeros((1, values.shape[1])), values]), axis=0)
    return totals[span:] - totals[:-span]
