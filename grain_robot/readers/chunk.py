"""The one window mechanism: a field at some steps around each anchor."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np

from grain_robot import arguments
from grain_robot.codecs.resize import Resize
from grain_robot.core import rotations
from grain_robot.core.corrections import Correction
from grain_robot.core.field import Field, is_float
from grain_robot.core.ids import resize_for
from grain_robot.core.spec import FLAG, KeySpec, Mask, Spec, check_size
from grain_robot.core.tree import Flat
from grain_robot.errors import ConfigError
from grain_robot.order.anchors import Anchors
from grain_robot.readers.base import Reader
from grain_robot.readers.gather import Wanted, batchable_field, resize_corrections
from grain_robot.readers.plan import Plan
from grain_robot.readers.seconds import Seconds
from grain_robot.readers.segments import require_segments, segment_around
from grain_robot.readers.window import Window
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.timed import rules
from grain_robot.sources.timed.moments import Moments


@dataclasses.dataclass(frozen=True)
class Chunk(Reader):
    """Reads one key from a field, at a window of steps around each anchor.

    Args:
        key: The key's name in the batch.
        field: The field to read. None is the field that has the key's name. From a list of fields, one is drawn for
            each sample.
        window: A list of offsets from the anchor, in steps, or a `gr.transforms.Window` or `Seconds`. Past the ends of
            the episode, its first or last step repeats. A single offset gives no time axis.
        at: A function that moves the window. It takes a `Plan`, and returns for each sample the step that the offsets
            count from.
        image_size: The (height, width) to resize images to, keeping their aspect and padding with black.
        same_choice_as: The key of another chunk. From its list of fields, this chunk then draws the same entry as that
            one does.
        stretch: With True, images are stretched to `image_size` instead of padded, by plain bilinear sampling. With
            `lanczos`, they are stretched with Octo's antialiased filter.
        fill: The value that a window with `zero` padding gives outside the episode.
        masks: The keys, or `Mask` objects, under which to give the mask of the real steps. None is `masks/<key>` if
            there is a time axis.

    Example:
        ```python
        readers = [
            R.Chunk("next_image", "observation/image_0", window=1, image_size=(64, 64)),
            R.Chunk("actions", "action", window=range(16)),
        ]
        config = gr.configs.chunks("data/bridge", {"action": 0})
        config.readers = readers
        batch = gr.make_loader(config).batch(0)
        assert batch["next_image"].shape == (32, 64, 64, 3) and batch["actions"].shape == (32, 16, 7)
        ```
    """

    key: str
    field: str | Sequence[str] | None = None
    window: Any = 0
    _: dataclasses.KW_ONLY
    at: Callable[[Plan], np.ndarray] | None = None
    image_size: tuple[int, int] | None = None
    same_choice_as: str | None = None
    stretch: bool | Literal["lanczos"] = False
    fill: float = 0
    masks: Sequence[str | Mask] | None = None

    def __post_init__(self) -> None:
        arguments.name("Chunk's key", self.key)
        if isinstance(self.field, numbers.Number | range | Window | Seconds):
            raise ConfigError(
                f"Chunk's second argument is the field. Write Chunk({self.key!r}, window={self.field!r})."
            )
        if self.field is not None and not isinstance(self.field, str):
            object.__setattr__(self, "field", arguments.names(f"the fields of {self.key!r}", self.field))
        if self.masks is not None:
            listed = arguments.as_tuple(self.masks)
            object.__setattr__(self, "masks", tuple(each if isinstance(each, Mask) else Mask(each) for each in listed))
        try:
            if not isinstance(self.window, Window | Seconds):
                object.__setattr__(self, "window", Window(self.window))
            if self.image_size is not None:
                object.__setattr__(self, "image_size", arguments.image_size(self.image_size))
            self._check_settings()
        except ConfigError as error:
            raise ConfigError(f"The chunk {self.key!r}: {error}") from error

    def _check_settings(self) -> None:
        if not self._fields_read():
            raise ConfigError("its list of fields is empty.")
        if self.at is not None:
            arguments.function("at", self.at)
        if self.stretch not in (True, False, "lanczos"):
            raise ConfigError(f"stretch must be True, False or 'lanczos', not {self.stretch!r}.")
        if self.stretch and self.image_size is None:
            raise ConfigError("stretch needs an image_size.")
        if not isinstance(self.fill, numbers.Real):
            raise ConfigError(f"fill must be a number, not {self.fill!r}.")
        if self.fill != 0 and self.window.padding != "zero":
            raise ConfigError("fill needs window=gr.transforms.Window(offsets, padding='zero').")
        if self.same_choice_as is not None:
            arguments.name("same_choice_as", self.same_choice_as)
        if any(mask.over != "time" or mask.key == self.key for mask in self._masks):
            raise ConfigError("its masks must be over time, and have keys of their own.")

    def _fields_read(self) -> Sequence[str]:
        return arguments.as_tuple(self.key if self.field is None else self.field)

    @functools.cached_property
    def _steps(self) -> int | None:
        return len(self.window.offsets) if isinstance(self.window.offsets, tuple) else None

    @functools.cached_property
    def _offsets(self) -> np.ndarray:
        return np.array(self.window.offsets)

    def _offsets_in(self, source: EpisodeSource) -> tuple[float, ...]:
        """The offsets in this source's steps."""
        if isinstance(self.window, Seconds):
            return tuple(self.window._in_steps(source).tolist())
        return arguments.as_tuple(self.window.offsets)

    @functools.cached_property
    def _masks(self) -> tuple[Any, ...]:
        if self.masks is None:
            return (Mask(f"masks/{self.key}"),) if self._steps else ()
        return tuple(self.masks)

    @functools.cached_property
    def _resize(self) -> Resize | None:
        if self.stretch == "lanczos":
            return self.image_size and Resize(self.image_size, "lanczos")
        return self.image_size and Resize(self.image_size, "stretch" if self.stretch else "pad")

    def _resize_asked(self) -> Resize | None:
        return self._resize

    def _resize_in(self, source: EpisodeSource) -> Resize | None:
        """How this source's images are resized, which a served policy's must be too."""
        name = self._fields_read()[0]
        return self._resize and resize_for(name, source._column_of(name).field, self._resize)

    def _corrections(self, source: EpisodeSource) -> list[Correction]:
        found = super()._corrections(source)
        if self._resize:
            found += resize_corrections(source, self._fields_read(), self._resize)
        return found

    def bind(self, anchors: Anchors, source: EpisodeSource) -> tuple[Self, Spec]:
        field, *others = (batchable_field(source, name, self._resize) for name in self._fields_read())
        if any(other != field for other in others):
            raise ConfigError(
                f"{source.source_info.name}: {self.key!r} is drawn from {self.field}, which differ in shape or type."
            )
        if self.window.within is not None:
            require_segments(source, self.window.within)
        name = self._fields_read()[0]
        offsets = self._offsets_in(source)
        if isinstance(self.window, Seconds):
            stored = field
            for choice in self._fields_read():
                field = self.window._field_of(source, choice, stored)
        elif self._offsets.dtype.kind == "f":
            if field.kind != "array" or not is_float(field.dtype):
                raise ConfigError(f"{name!r} is {field}, and cannot be interpolated. Give it whole offsets.")
            if self.window.rotation and field.shape[-1:] not in ((3,), (4,)):
                raise ConfigError(f"{name!r} is {field}, which is no rotation vector or quaternion.")
        with np.errstate(invalid="ignore"):
            if field.dtype.kind in "biu" and np.array(self.fill).astype(field.dtype) != self.fill:
                raise ConfigError(f"{name!r} is {field}, which cannot hold fill={self.fill}.")
        names = tuple(source.source_info.dimension_names.get(name, ()))
        names = names if (len(names),) == field.shape[-1:] else ()
        own = KeySpec(field, self._steps, self._masks, names=names, offsets=offsets if self._steps else ())
        mask = KeySpec(FLAG, self._steps) if self._steps else KeySpec(Field((1,), bool))
        return self, {self.key: own} | {each.key: mask for each in self._masks}

    def read(self, plan: Plan) -> Flat:
        return plan._arrays(self._planned(plan))

    def _wanted(self, plan: Plan, spec: Spec) -> Mapping[str, np.ndarray | Wanted]:
        if type(self).read is not Chunk.read:
            return super()._wanted(plan, spec)
        # This comes first, as the array of steps alone may be too large.
        check_size((len(plan.steps), *spec[self.key].shape), spec[self.key].dtype)
        return self._planned(plan)

    def _centres(self, plan: Plan) -> np.ndarray:
        if self.at is None:
            return plan.steps
        steps = np.asarray(self.at(plan))
        if steps.shape != plan.steps.shape or steps.dtype.kind not in "iu":
            raise ConfigError(
                f"The chunk {self.key!r}: at must return one whole step for each of {len(plan.steps)} samples, not "
                f"{steps.dtype}{list(steps.shape)}."
            )
        return steps.astype(np.int64, copy=False)

    def _planned(self, plan: Plan) -> Mapping[str, np.ndarray | Wanted]:
        centres = self._centres(plan)
        first, last = self._bounds(plan, centres)
        if isinstance(self.window, Seconds):
            steps, moments, real = self.window._moments(plan._source, centres, first, last)
            values = self._values(plan, steps, real, moments)
        else:
            times, real = self._times(centres, first, last)
            values = self._values(plan, times, real)
        masks = {mask.key: real ^ mask.true_is_pad for mask in self._masks}
        return {self.key: values if self._steps else values[:, 0], **masks}

    def _bounds(self, plan: Plan, centres: np.ndarray) -> tuple[Any, np.ndarray]:
        """The first and the last step that each sample's window may show, shaped to broadcast over its offsets."""
        if self.window.within is None:
            return 0, plan.lengths[:, None] - 1
        reached = np.array(self._offsets_in(plan._source))
        if isinstance(self.window, Seconds):
            reached = np.append(reached, reached + self.window._spans(plan._source))
        return segment_around(plan, self.window.within, centres, reached)

    def _times(self, centres: np.ndarray, first: Any, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each sample and offset, the step to read, and whether it is the real one and not padding."""
        times = centres[:, None] + self._offsets
        inside = np.minimum(np.maximum(times, first), last)
        real = inside == times
        if self.window.padding == "stride":
            earliest = np.where(real, times, last).min(axis=1, keepdims=True)
            latest = np.where(real, times, 0).max(axis=1, keepdims=True)
            nearest = np.where(times < first, earliest, np.where(times > last, latest, times))
            inside = np.where(real.any(axis=1, keepdims=True), nearest, inside)
        return inside, real

    def _values(
        self, plan: Plan, times: np.ndarray, real: np.ndarray, moments: Moments | None = None
    ) -> np.ndarray | Wanted:
        names = self._fields_read()
        field = plan._source._column_of(names[0]).field
        if moments is not None:
            field = rules.field_under(moments.rule, field)
        choices = None
        if len(names) > 1 or self.window.padding == "zero":
            drawn = np.broadcast_to(
                plan.keys.integers(f"choose {self.same_choice_as or self.key}", len(names))[:, None], times.shape
            )
            choices = np.where(real, drawn, -1) if self.window.padding == "zero" else drawn

        def at_steps(whole: np.ndarray) -> Wanted:
            rows = plan._first_rows[:, None] + whole.astype(np.int64, copy=False)
            return Wanted(plan._source, field, names, rows, choices, self._resize, self.fill, moments)

        if times.dtype.kind != "f":
            return at_steps(times)
        before = at_steps(np.floor(times)).read()
        after = at_steps(np.ceil(times)).read()
        share = (times % 1).reshape(*times.shape, *[1] * (before.ndim - 2))
        if self.window.rotation:
            between = rotations.slerp(before.astype(np.float64), after.astype(np.float64), share)
        else:
            between = before + share * (after.astype(np.float64) - before)
        return np.where(share == 0, before, between).astype(before.dtype)
