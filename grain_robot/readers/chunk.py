"""The one window mechanism: which steps a key takes around its anchor, and what stands in past an episode's ends."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from grain_robot import arguments, limits
from grain_robot.codecs.resize import Resize
from grain_robot.core import rotations
from grain_robot.errors import ConfigError
from grain_robot.readers.read import Plan, Reader, read_rows
from grain_robot.sources import access
from grain_robot.sources.base import EpisodeSource


@dataclasses.dataclass(frozen=True, init=False)
class Window:
    """The steps that a key takes, as offsets from the anchor. One number gives no time axis.

    Args:
        offsets: In steps. A fractional one interpolates between the two steps around it.
        padding: Past the episode's ends, `edge` repeats its first or last step, `stride` repeats the nearest step that
            the window itself reaches (the edge, if it reaches none), and `zero` gives zeros.
        rotation: The field holds rotation vectors or (x, y, z, w) quaternions, and is interpolated along the arc.

    Example:
        gr.configs.chunks(path, {"action": gr.transforms.Window(range(16), padding="zero")})
    """

    offsets: float | tuple[float, ...]
    padding: str
    rotation: bool

    def __init__(self, offsets: Any, padding: str = "edge", rotation: bool = False) -> None:
        offsets = offsets.tolist() if isinstance(offsets, np.ndarray) else offsets
        listed = isinstance(offsets, Iterable) and not isinstance(offsets, str)
        items = list(itertools.islice(offsets, limits.WINDOW_STEPS + 1)) if listed else [offsets]
        if not 0 < len(items) <= limits.WINDOW_STEPS:
            raise ConfigError(f"A window needs at least one step, and at most the limit of {limits.WINDOW_STEPS}.")
        steps = [
            arguments.number("A window's offset", each, -limits.EPISODE_STEPS, limits.EPISODE_STEPS) for each in items
        ]
        steps = [int(step) if step.is_integer() else step for step in steps]
        object.__setattr__(self, "offsets", tuple(steps) if listed else steps[0])
        object.__setattr__(self, "padding", arguments.choice("padding", padding, ("edge", "stride", "zero")))
        object.__setattr__(self, "rotation", arguments.flag("rotation", rotation))


@dataclasses.dataclass(frozen=True)
class Chunk(Reader):
    """Reads one key. Of several fields, one is drawn for each sample, and only that one is read."""

    key: str
    field: str | tuple[str, ...]
    window: Window = Window(0)
    masks: tuple[str, ...] | None = None  # The keys of its mask. None is `masks/<key>`, if there is a time axis.
    mask_is_pad: bool = False  # LeRobot's masks are True where ours are False.
    resize: Resize | None = None
    fill: float = 0

    def fields(self) -> Sequence[str]:
        return arguments.as_tuple(self.field)

    def check(self, source: EpisodeSource) -> Sequence[str]:
        super().check(source)
        fields = [access.declared_field(source, name) for name in self.fields()]
        if len({(each.kind, each.dtype, each.shape[2:] if self.resize else each.shape) for each in fields}) > 1:
            raise ConfigError(
                f"{access.name_of(source)}: {self.key!r} is drawn from {self.field}, which differ in shape or type."
            )
        if np.array(self.window.offsets).dtype.kind == "f":
            if fields[0].kind != "array" or fields[0].dtype.kind != "f":
                raise ConfigError(f"{self.field!r} is {fields[0]}, and cannot be interpolated. Give it whole offsets.")
            if self.window.rotation and fields[0].shape[-1:] not in ((3,), (4,)):
                raise ConfigError(f"{self.field!r} is {fields[0]}, which is no rotation vector or quaternion.")
        return [self.key]

    def read(self, plan: Plan) -> dict[str, np.ndarray]:
        times = plan.steps[:, None] + np.array(self.window.offsets)  # [B, T]
        last = plan.lengths[:, None] - 1
        real = (times >= 0) & (times <= last)
        if self.window.padding == "stride":
            earliest = np.where(real, times, last).min(axis=1, keepdims=True)
            latest = np.where(real, times, 0).max(axis=1, keepdims=True)
            nearest = np.where(times < 0, earliest, np.where(times > last, latest, times))
            times = np.where(real.any(axis=1, keepdims=True), nearest, times)
        values = self._at(plan, np.minimum(np.maximum(times, 0), last), real)
        has_time = isinstance(self.window.offsets, tuple)
        masks = (f"masks/{self.key}",) * has_time if self.masks is None else self.masks
        return {self.key: values if has_time else values[:, 0]} | {
            key: np.logical_xor(real, self.mask_is_pad) for key in masks
        }

    def _at(self, plan: Plan, times: np.ndarray, real: np.ndarray) -> np.ndarray:
        names, choices = self.fields(), None
        if len(names) > 1 or self.window.padding == "zero":
            drawn = np.broadcast_to(plan.keys.integers(f"choose {self.key}", len(names))[:, None], times.shape)
            choices = np.where(real, drawn, -1) if self.window.padding == "zero" else drawn

        def steps(whole: np.ndarray) -> np.ndarray:
            rows = plan.first_rows[:, None] + whole.astype(np.int64, copy=False)
            return read_rows(plan, names, rows, choices, self.resize, self.fill)

        if times.dtype.kind != "f":
            return steps(times)
        before, after = steps(np.floor(times)), steps(np.ceil(times))
        share = (times % 1).reshape(*times.shape, *[1] * (before.ndim - 2))
        if self.window.rotation:
            between = rotations.slerp(before.astype(np.float64), after.astype(np.float64), share)
        else:
            between = before + share * (after.astype(np.float64) - before)
        return np.where(share == 0, before, between).astype(before.dtype)
