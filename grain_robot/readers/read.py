"""From planned rows to arrays: only the bytes needed, and each frame decoded once."""

import abc
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from grain_robot import limits, threads
from grain_robot.codecs.resize import Resize
from grain_robot.core.field import Field
from grain_robot.core.randomness import Keys
from grain_robot.errors import ConfigError
from grain_robot.sources import access
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.frames import FrameSink


@dataclasses.dataclass(frozen=True)
class Plan:
    """The anchors of a batch. Every array is `[B]`."""

    source: EpisodeSource
    episodes: np.ndarray
    steps: np.ndarray
    labels: np.ndarray
    keys: Keys
    blank_images: bool = False  # Images come as zeros, unread: for statistics, and for comparing layouts.

    @property
    def lengths(self) -> np.ndarray:
        return self.source.episode_lengths[self.episodes]

    @property
    def first_rows(self) -> np.ndarray:
        return access.episode_starts(self.source)[self.episodes]


class Reader(abc.ABC):
    """Gives some of a batch's keys."""

    @abc.abstractmethod
    def read(self, plan: Plan) -> dict[str, np.ndarray]: ...

    def fields(self) -> Sequence[str]:
        return ()

    def check(self, source: EpisodeSource) -> Sequence[str]:
        """Raises now whatever every batch would raise. Returns the keys that take a field's name."""
        for name in self.fields():
            if access.declared_field(source, name).kind == "ragged":
                raise ConfigError(
                    f"{access.name_of(source)}: {name!r} is {source.fields[name]}. Its size varies by step, so it "
                    "cannot be batched; read it with source.episode(), or derive a field of fixed size from it."
                )
        return ()


def allocate(shape: tuple[int, ...], dtype: np.dtype, zeros: bool = False) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    if size > limits.BATCH_BYTES:
        raise ConfigError(
            f"An array of {shape} is over the limit of {limits.BATCH_BYTES} bytes. Lower batch_size or the window."
        )
    return np.zeros(shape, dtype) if zeros else threads.empty(shape, dtype)


def read_rows(
    plan: Plan,
    names: Sequence[str],
    rows: np.ndarray,
    choices: np.ndarray | None = None,
    resize: Resize | None = None,
    fill: object = 0,
) -> np.ndarray:
    """A new array `[*rows.shape, ...]` from the field `names[choices]`, and `fill` where the choice is -1.

    Without choices, all rows come from the first field.
    """
    source, flat = plan.source, rows.ravel()
    field = access.declared_field(source, names[0])
    shape = resize.output_shape(field.shape) if resize and field.kind == "image" else field.shape
    if field.kind == "image" and plan.blank_images:
        return allocate((*rows.shape, *shape), field.dtype, zeros=True)
    out = allocate((len(flat), *shape), field.dtype)
    if field.kind != "image" and choices is None:
        return access.read(source, names[0], flat).reshape(*rows.shape, *shape)
    chosen = np.zeros_like(flat) if choices is None else choices.ravel()
    out[chosen < 0] = "" if field.kind == "text" else fill
    for number, name in enumerate(names):
        slots = np.flatnonzero(chosen == number)
        if field.kind != "image":
            out[slots] = access.read(source, name, flat[slots])
        elif len(slots):
            _read_frames(source, name, access.readable_field(source, name), flat[slots], out, slots, resize)
    return out.reshape(*rows.shape, *shape)


def _read_frames(
    source: EpisodeSource,
    name: str,
    field: Field,
    rows: np.ndarray,
    out: np.ndarray,
    slots: np.ndarray,
    resize: Resize | None,
) -> None:
    distinct, first, inverse = np.unique(rows, return_index=True, return_inverse=True)
    homes = slots[first]
    if resize:
        resize.clear_borders(field.shape, out, slice(None) if len(homes) == len(out) else homes)
    access.read_frames(source, name, distinct, FrameSink(field, out, homes, resize))
    repeats = homes[inverse] != slots
    for slot, home in zip(slots[repeats].tolist(), homes[inverse][repeats].tolist(), strict=True):
        out[slot] = out[home]
