"""What each key of a batch is: its shape and type, whether it has a time axis, and which keys are its masks."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from grain_robot import arguments, limits
from grain_robot.core.field import Field, computed_field
from grain_robot.core.tree import Flat, nest
from grain_robot.errors import ConfigError, unknown


@dataclasses.dataclass(frozen=True)
class Mask:
    """Names the bool key of a batch that says which parts of another key are real, and which are padding.

    Args:
        key: The mask's own key in the batch.
        over: `time` for a mask `[B, T]`, `dimension` for a mask over the last axis, and `camera` for a mask `[B]`.
            `sample` is for `present/<key>`, a mask `[B]` that says which samples have the key at all.
        true_is_pad: Whether the mask is True on padding, as LeRobot's masks are, instead of on real data.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"observation/state": 0})
        config.readers = [R.Chunk("action", window=range(4), masks=[R.Mask("action_is_pad", true_is_pad=True)])]
        assert not gr.make_loader(config).batch(0)["action_is_pad"][:, 0].any()
        ```
    """

    key: str
    over: Literal["time", "dimension", "camera", "sample"] = "time"
    true_is_pad: bool = False

    def __post_init__(self) -> None:
        arguments.name("A mask's key", self.key)
        object.__setattr__(self, "over", arguments.choice("kind of mask", self.over, list(MASK_GROUPS)))
        arguments.flag("true_is_pad", self.true_is_pad)


@dataclasses.dataclass(frozen=True)
class KeySpec:
    """Describes one key of one sample. A spec is a dict that has one of these for each flat key.

    Args:
        field: The shape, type and kind of one step.
        steps: The length of the time axis, which comes first, or None if there is no time axis.
        masks: The keys that say which parts of this key are real.
        names: The dataset's names for the dimensions of the last axis, if it has any.
        offsets: How many steps after the anchor each step of the time axis lies. Without them, the axis counts as a
            history that ends with the present.

    Example:
        ```python
        actions = R.KeySpec(gr.sources.Field((7,), np.float32), steps=16, masks=(R.Mask("masks/actions"),))
        assert actions.shape == (16, 7)
        ```
    """

    field: Field
    steps: int | None = None
    masks: tuple[Mask, ...] = ()
    names: tuple[str, ...] = dataclasses.field(default=(), kw_only=True, compare=False, repr=False)
    # An offset is NaN where it is not the same in all samples, or cannot be told.
    offsets: tuple[float, ...] = dataclasses.field(default=(), kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", tuple(self.names))
        object.__setattr__(self, "masks", arguments.as_tuple(self.masks))
        if not isinstance(self.field, Field) or not all(isinstance(mask, Mask) for mask in self.masks):
            raise ConfigError(f"A KeySpec takes a gr.sources.Field and gr.recipes.Mask objects, unlike {self!r}.")
        if self.field.kind == "ragged":
            raise ConfigError(f"A key of a batch needs one size in every sample, unlike {self.field}.")
        if self.steps is not None:
            object.__setattr__(self, "steps", arguments.integer("A KeySpec's steps", self.steps))
        # `dataclasses.replace` may have given the key another time axis than its offsets describe.
        offsets = tuple(self.offsets)
        object.__setattr__(self, "offsets", offsets if len(offsets) == self.steps else ())

    @property
    def shape(self) -> tuple[int, ...]:
        """The key's shape in one sample, with the time axis and without the batch axis."""
        return self.field.shape if self.steps is None else (self.steps, *self.field.shape)

    @property
    def dtype(self) -> np.dtype:
        """The key's NumPy type."""
        return self.field.dtype

    def __str__(self) -> str:
        return show(self.shape, self.dtype)


Spec: TypeAlias = Mapping[str, KeySpec]

MASK_GROUPS = {"time": "masks", "dimension": "dimension_masks", "camera": "camera_masks", "sample": "present"}
FLAG = Field((), bool)
# Every batch has these, and no stage may change them.
OWN_KEYS: Spec = {
    **dict.fromkeys(["origin/dataset", "origin/episode", "origin/step"], KeySpec(Field((), np.int64))),
    "valid": KeySpec(FLAG),
}


def mask_for(key: str, over: Any) -> Mask:
    """The mask of this kind that is named after a key."""
    return Mask(f"{MASK_GROUPS[over]}/{key}", over)


def is_own_key(key: str) -> bool:
    """Whether a key is `valid` or is under `origin`, which belong to the loader."""
    return key == "valid" or key.startswith("origin/")


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """A shape and type as Grain's `get_element_spec` gives them. A size that varies is None."""

    shape: tuple[int | None, ...]
    dtype: np.dtype


def array_specs(spec: Spec, *leading: int | None) -> dict[str, Any]:
    return nest({key: ArraySpec((*leading, *each.shape), each.dtype) for key, each in spec.items()})


def sample_bytes(specs: Iterable[KeySpec]) -> int:
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in specs)


def check_size(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if math.prod(shape) * dtype.itemsize > limits.BATCH_BYTES:
        raise ConfigError(
            f"An array of {shape} is over the limit of {limits.BATCH_BYTES >> 30} GiB. Lower batch_size or the window, "
            "or pad to fewer dimensions."
        )


def show(shape: tuple[int, ...], dtype: np.dtype) -> str:
    return f"{'str' if dtype.hasobject else dtype}{list(shape)}"


def common_offsets(specs: Iterable[KeySpec]) -> tuple[float, ...]:
    """The offsets of a key that may have any of these time axes, which are of one length."""
    windows = [spec.offsets for spec in specs if spec.offsets]
    return tuple(found[0] if len(set(found)) == 1 else math.nan for found in zip(*windows, strict=False))


def spec_of(spec: Spec, key: str) -> KeySpec:
    if key not in spec:
        raise ConfigError(f"A transform cannot find its input. {unknown('key', key, spec)}")
    return spec[key]


def checked_spec(stage: object, spec: Any) -> Spec:
    """The spec that a reader or transform declared."""
    if not isinstance(spec, Mapping) or not all(isinstance(each, KeySpec) for each in spec.values()):
        raise ConfigError(f"{stage!r} must describe its keys with a dict of gr.recipes.KeySpec, not {spec!r:.200}.")
    nest(spec)  # Refuses a key that is also a group of keys.
    return without_lost_masks(spec)


def without_lost_masks(spec: Spec) -> Spec:
    kept = dict(spec)
    for key, key_spec in spec.items():
        masks = tuple(mask for mask in key_spec.masks if mask.key in spec)
        if len(masks) < len(key_spec.masks):
            kept[key] = dataclasses.replace(key_spec, masks=masks)
    return kept


def blank_batch(spec: Spec) -> Flat:
    """A read-only batch of one sample of zeros and empty text, which takes no memory."""
    return {
        key: np.broadcast_to(np.array("" if each.dtype.hasobject else 0, each.dtype), (1, *each.shape))
        for key, each in spec.items()
    }


def fitted(template: KeySpec | None, value: np.ndarray) -> KeySpec:
    """The spec of a batch's array, which has the template's time axis, masks and kind."""
    steps = None if template is None or template.steps is None or value.ndim < 2 else value.shape[1]
    shape = value.shape[1 if steps is None else 2 :]
    is_image = template is not None and template.field.kind == "image" and len(shape) == 3
    if value.dtype.kind in "OSU":
        field = computed_field(shape, object, "text")
    else:
        field = computed_field(shape, value.dtype, "image" if is_image else "array")
    if template is None:
        return KeySpec(field)
    names = template.names if (len(template.names),) == shape[-1:] else ()
    return dataclasses.replace(template, field=field, steps=steps, names=names)


def differences(spec: Spec, batch: Flat) -> list[str]:
    """How a batch departs from a spec."""
    found = [f"{key!r} is missing" for key in spec if key not in batch]
    for key, value in batch.items():
        if key not in spec:
            found.append(f"{key!r} is not declared")
        elif (value.shape[1:], value.dtype) != (spec[key].shape, spec[key].dtype):
            found.append(f"{key!r} is {show(value.shape[1:], value.dtype)}, not {spec[key]}")
    return found
