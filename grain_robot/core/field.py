"""What one step of one field is."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import numpy.typing as npt

from grain_robot import limits
from grain_robot.errors import DatasetError

_KINDS = ("array", "image", "text", "ragged")


@dataclasses.dataclass(frozen=True, init=False)
class Field:
    """Describes the value that a field has at one step.

    Args:
        shape: The shape of one step's value. That of an image is (height, width, channels). A ragged field has None for
            each size that varies.
        dtype: The NumPy type, or JAX's bfloat16. Text is `str`, and is held in object arrays.
        kind: `array`, `image`, `text` or `ragged`. A ragged field can be read from its source, but not put in a batch.

    Example:
        ```python
        state = gr.sources.Field((7,), np.float32)
        camera = gr.sources.Field((96, 96, 3), np.uint8, "image")
        instruction = gr.sources.Field((), str, "text")
        ```
    """

    shape: tuple[Any, ...]
    dtype: np.dtype
    kind: str

    def __init__(self, shape: Sequence[int | None], dtype: npt.DTypeLike, kind: str = "array") -> None:
        sizes = tuple(None if size is None else int(size) for size in shape)
        type_ = np.dtype(object) if kind == "text" or np.dtype(dtype).kind in "OSU" else np.dtype(dtype)
        kind = "text" if kind == "array" and type_.hasobject else kind
        native = type_ if type_.isnative else type_.newbyteorder("=")
        for name, value in {"shape": sizes, "dtype": native, "kind": kind}.items():
            object.__setattr__(self, name, value)
        if kind not in _KINDS or not (type_.kind in "biuO" or is_float(type_)):
            raise DatasetError(f"A field holds numbers or text and is of a kind in {_KINDS}, unlike {self}.")
        if (None in sizes and kind != "ragged") or any(size is not None and size < 0 for size in sizes):
            raise DatasetError(f"Only a ragged field may have unknown sizes, unlike {self}.")
        if kind == "image" and (len(sizes) != 3 or sizes[2] not in (1, 3, 4) or 0 in sizes):
            raise DatasetError(f"An image is [height, width, 1, 3 or 4 channels], unlike {self}.")
        if kind == "image" and type_.name not in ("uint8", "uint16", "float32"):
            raise DatasetError(f"An image is uint8, uint16 or float32, unlike {self}.")
        if len(sizes) > limits.NESTING - 2 or step_bytes(self) > limits.STEP_BYTES:
            raise DatasetError(f"{self} is over the limit of {limits.STEP_BYTES} bytes a step.")

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.kind} {'str' if self.dtype.hasobject else self.dtype}[{sizes}]"


def computed_field(shape: Sequence[int], dtype: npt.DTypeLike, kind: str) -> Field:
    """A field without the limits of a stored one: a transform may give any type or size, such as float8."""
    field = object.__new__(Field)
    vars(field).update(shape=tuple(shape), dtype=np.dtype(dtype), kind=kind)
    return field


def holds_pictures(field: Field) -> bool:
    """Whether it is an image, or a ragged field of pictures, which an `image_size` brings to one size."""
    if field.kind != "ragged":
        return field.kind == "image"
    return len(field.shape) == 3 and field.shape[2] in (1, 3, 4) and field.dtype == np.uint8


def is_float(dtype: np.dtype) -> bool:
    """NumPy does not count bfloat16 among its floats."""
    return dtype.kind == "f" or dtype.name == "bfloat16"


def named_dtype(name: str) -> np.dtype:
    """The type with this `name`. NumPy knows that of bfloat16 only once its library is imported."""
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def step_bytes(field: Field) -> int:
    return math.prod(size for size in field.shape if size is not None) * field.dtype.itemsize


def empty_rows(field: Field, count: int) -> np.ndarray:
    """Room for `count` steps. A ragged field gets an object array, to hold one array for each step."""
    return np.empty(count, object) if field.kind == "ragged" else np.empty((count, *field.shape), field.dtype)


def objects(items: Sequence[Any]) -> np.ndarray:
    """A one-axis object array, whatever the items are."""
    return cast(np.ndarray, np.fromiter(items, object, len(items)))
