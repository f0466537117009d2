"""What each of the readers' keys is on a robot, and how a raw value becomes what the reader would have given."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from grain_robot.codecs.resize import Resize
from grain_robot.core.ids import resize_for
from grain_robot.core.randomness import keys_at
from grain_robot.core.spec import KeySpec, show
from grain_robot.core.tree import Flat, as_array
from grain_robot.errors import ConfigError, abridged
from grain_robot.pipeline.dataset import Dataset
from grain_robot.readers.base import BoundReader, read_together
from grain_robot.readers.chunk import Chunk
from grain_robot.readers.computed import Computed
from grain_robot.readers.frames import painted
from grain_robot.readers.gather import Wanted
from grain_robot.readers.plan import Plan


@dataclasses.dataclass(frozen=True)
class Observed:
    """One key of an observation.

    Attributes:
        real: For a mask, the value that marks a real step. None for any other key.
        is_action: Its name, or its field's, says that it is an action.
        is_later: It has steps after the anchor, or is read at another step altogether, like a goal.
        is_sensed: It is a camera or a vector with steps up to the anchor, which a model cannot do without.
        has_any_size: A transform resizes it.
        is_moved: Its window is read at another step than the anchor.
    """

    key: str
    spec: KeySpec
    resize: Resize | None = None
    real: bool | None = None
    is_action: bool = False
    is_later: bool = False
    is_sensed: bool = False
    has_any_size: bool = False
    is_moved: bool = False

    def prepared(self, given: Any) -> np.ndarray:
        """Checks and resizes a raw value, and returns it as a new batch of one sample."""
        value = named_array(self.key, given)
        spec = self.spec
        if spec.dtype.hasobject:
            value = np.vectorize(self._text, [object])(value)
        elif value.dtype.hasobject or not self._can_hold(value):
            raise self._refusal(value)
        if not self._has_shape(value):
            if value.size != 1 or math.prod(spec.shape) != 1:
                raise self._refusal(value)
            value = value.reshape(spec.shape)  # One number, with or without an axis.
        value = value.astype(spec.dtype)
        return (value if self.resize is None else _resized(value, self.resize))[None]

    def _text(self, item: Any) -> str:
        if not isinstance(item, str | bytes):
            raise ConfigError(f"{self.key!r} must be text, not {item!r:.80}.")
        return item.decode() if isinstance(item, bytes) else item

    def _can_hold(self, value: np.ndarray) -> bool:
        if self.spec.field.kind == "image":  # Pixels of another type are on another scale.
            return value.dtype == self.spec.dtype or value.dtype.kind == self.spec.dtype.kind == "f"
        with np.errstate(invalid="ignore"):
            return self.spec.dtype.kind == "f" or np.array_equal(value.astype(self.spec.dtype), value)

    def _has_shape(self, value: np.ndarray) -> bool:
        if value.ndim != len(self.spec.shape) or 0 in value.shape:
            return value.shape == self.spec.shape
        wanted = list(self.spec.shape)
        if self.resize is not None or self.has_any_size:
            first = len(wanted) - len(self.spec.field.shape)
            wanted[first : first + 2] = value.shape[first : first + 2]
        if self.spec.steps is not None and self.is_later:  # A robot has only the steps up to now.
            wanted[0] = min(wanted[0], max(len(value), self._steps_needed))
        return value.shape == tuple(wanted)

    @property
    def _steps_needed(self) -> int:
        """A window may lack only the future steps at its end. Any other gap would move steps to the wrong place."""
        past = [place for place, offset in enumerate(self.spec.offsets) if offset <= 0]
        return past[-1] + 1 if past and not self.is_moved else 1

    def _refusal(self, value: np.ndarray) -> ConfigError:
        sizes = ", at any height and width" if self.resize else ""
        order = f"at the offsets {abridged(self.spec.offsets, 8)}" if self.spec.offsets else "the oldest first"
        steps = f" Its first axis is the steps of its window, {order}." if self.spec.steps else ""
        found = show(value.shape, value.dtype)
        return ConfigError(f"The observation's {self.key!r} is {found}, and must be {self.spec}{sizes}.{steps}")


def named_array(key: str, given: Any) -> np.ndarray:
    try:
        return as_array(given)
    except ValueError as error:
        raise ConfigError(f"{key!r} is not an array: its rows differ in length.") from error


def _resized(images: np.ndarray, resize: Resize) -> np.ndarray:
    shape = images.shape[-3:]
    out = np.zeros((*images.shape[:-3], *resize.output_shape(shape)), images.dtype)
    for index in np.ndindex(images.shape[:-3]):
        resize.scale(np.ascontiguousarray(images[index]), out[index][resize.content(shape)])
    return out


def names_an_action(name: str) -> bool:
    """Whether a name is that of an action to predict. A previous action is not, because the robot knows it."""
    return bool(re.search(r"(?<![a-z])action", name.lower())) and not re.search(
        r"(?<![a-z])(prev|last|past)", name.lower()
    )


def observed_keys(bound: BoundReader, dataset: Dataset, episodes: np.ndarray, steps: np.ndarray) -> list[Observed]:
    """The keys of one reader. `episodes` and `steps` are an anchor that it can read."""
    reader = bound.reader
    chunk = bound.reader if isinstance(bound.reader, Chunk) else None
    offsets = np.ravel(chunk.window.offsets if chunk else 0)
    is_moved = chunk is not None and chunk.at is not None
    is_later = is_moved or offsets.max() > 0
    has_begun = not is_moved and offsets.min() <= 0
    is_past = not is_moved and offsets.max() < 0
    masks = {mask.key: not mask.true_is_pad for each in bound.spec.values() for mask in each.masks}
    has_images = any(each.field.kind == "image" for each in bound.spec.values())
    if chunk:
        resizes = [chunk._resize_in(dataset.source)]
    else:
        resizes = _resizes_asked_for(bound, dataset, episodes, steps) if has_images else []
    found = []
    for key, spec in bound.spec.items():
        if key in masks:
            found.append(Observed(key, spec, real=masks[key], is_later=bool(is_later)))
            continue
        is_image = spec.field.kind == "image"
        names = [key, *(chunk._fields_read() if chunk else ())]
        is_named = any(map(names_an_action, names)) and names_an_action(f"{key} action")
        is_action = is_named and spec.field.kind == "array" and not is_past and not isinstance(reader, Computed)
        holds_numbers = spec.field.kind == "array" and spec.dtype != bool
        is_vector = chunk is not None and holds_numbers and math.prod(spec.field.shape) > 1
        fitting = [each for each in resizes if each and is_image and each.size == spec.field.shape[:2]]
        is_sensed = bool(has_begun) and (is_image or is_vector)
        resize = next(iter(fitting), None)
        found.append(Observed(key, spec, resize, None, is_action, bool(is_later), is_sensed, is_moved=is_moved))
    return found


def _resizes_asked_for(bound: BoundReader, dataset: Dataset, episodes: np.ndarray, steps: np.ndarray) -> list[Any]:
    """Only running a reader shows the `image_size` that it passes to `plan.read`. No frame is decoded for it."""
    asked: list[Resize | None] = []

    def note(pending: Mapping[str, Wanted]) -> Flat:
        for wanted in pending.values():
            asked.append(wanted.resize and resize_for(wanted.names[0], wanted.field, wanted.resize))
        return painted(pending)

    labels = np.zeros_like(steps)
    read_together([bound], Plan(dataset.source, episodes, steps, labels, keys_at(0, labels), note))
    return asked
