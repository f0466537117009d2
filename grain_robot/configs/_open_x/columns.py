"""The pieces that the table of datasets puts its actions, proprioception and instructions together from."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from grain_robot.core.field import objects
from grain_robot.errors import ConfigError
from grain_robot.transforms import Derive

_GIMBAL_LOCK = 1e-6


@dataclasses.dataclass(frozen=True)
class Columns:
    """The columns `start:stop` of a field, perhaps changed by a function. One number a step is one column."""

    field: str
    start: int | None = None
    stop: int | None = None
    then: Callable[[np.ndarray], np.ndarray] | None = None

    def of(self, values: np.ndarray) -> np.ndarray:
        table = values.reshape(len(values), -1)
        if table.dtype.hasobject or max(abs(self.start or 0), abs(self.stop or 0)) > table.shape[1]:
            raise ConfigError(
                f"{self.field!r} is {values.dtype}{list(values.shape[1:])}, which has no columns {self.start}:"
                f"{self.stop}. This is not the published version of the dataset; describe it with register_open_x."
            )
        taken = table[:, self.start : self.stop].astype(np.float32)
        return taken if self.then is None else self.then(taken)


def joined(name: str, *parts: str | Columns | Sequence[float]) -> Derive:
    """A float32 field of these parts side by side. Text names a whole field, and a list of numbers is a constant."""
    pieces = [Columns(part) if isinstance(part, str) else part for part in parts]
    # If all parts are constants, the action is read only for the episode's length.
    fields = [piece.field for piece in pieces if isinstance(piece, Columns)] or ["action"]
    return Derive(name, fields, functools.partial(_side_by_side, pieces))


def _side_by_side(pieces: Sequence[Columns | Sequence[float]], *fields: np.ndarray) -> np.ndarray:
    values = iter(fields)
    steps = len(fields[0])
    blocks = [
        piece.of(next(values)) if isinstance(piece, Columns) else np.broadcast_to(piece, (steps, len(piece)))
        for piece in pieces
    ]
    return np.concatenate(blocks, axis=1, dtype=np.float32)


def clipped(gripper: np.ndarray) -> np.ndarray:
    return np.clip(gripper, 0, 1)


def inverted(gripper: np.ndarray) -> np.ndarray:
    return 1 - gripper


def clipped_and_inverted(gripper: np.ndarray) -> np.ndarray:
    return inverted(clipped(gripper))


def open_or_closed(gripper: np.ndarray) -> np.ndarray:
    return (gripper > 0.5).astype(gripper.dtype)


def euler_angles(quaternions: np.ndarray) -> np.ndarray:
    """From (x, y, z, w), not normalised first, to the angles (x, y, z) of the rotation Rz Ry Rx."""
    x, y, z, w = quaternions.astype(np.float64).T
    sine = 2 * (y * w - x * z)  # of the pitch
    roll = np.arctan2(2 * (y * z + x * w), 1 - 2 * (x * x + y * y))
    yaw = np.arctan2(2 * (x * y + z * w), 1 - 2 * (y * y + z * z))
    free = np.stack([roll, np.arcsin(np.clip(sine, -1, 1)), yaw], axis=1)
    # At a pitch of a quarter turn, roll and yaw turn about one axis, and the roll is given all of it.
    sign = np.sign(sine)
    whole_roll = np.arctan2(sign * 2 * (x * y - z * w), sign * 2 * (x * z + y * w))
    locked = np.stack([whole_roll, sign * np.pi / 2, np.zeros_like(sine)], axis=1)
    return np.where((np.abs(np.abs(sine) - 1) < _GIMBAL_LOCK)[:, None], locked, free)


def wrapped(angles: np.ndarray) -> np.ndarray:
    """The same turns, between -pi and pi."""
    return angles - 2 * np.pi * np.round(angles / (2 * np.pi))


def no_text(actions: np.ndarray) -> np.ndarray:
    return np.full(len(actions), "", object)


def text_of_code_points(codes: np.ndarray) -> np.ndarray:
    """Each row up to its first zero."""
    lengths = np.logical_and.accumulate(codes != 0, axis=1).sum(axis=1)
    return objects(["".join(map(chr, row[:length].tolist())) for row, length in zip(codes, lengths, strict=True)])
