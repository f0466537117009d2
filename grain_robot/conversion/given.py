"""Checks the episode that a user gives to a writer, and brings it into the form that the encoder takes."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from grain_robot import limits
from grain_robot.core.field import Field, is_float, objects
from grain_robot.errors import DatasetError, abridged, describe
from grain_robot.formats.store.values import encode_values
from grain_robot.sources.lasting_ids import LASTING_ID

_SMALLEST_IMAGE = 8  # pixels on a side, unless it is of bytes


class GivenEpisode:
    """Raises a ValueError that ends a sentence about the episode, if it cannot be stored."""

    def __init__(self, episode: Any, expected: Mapping[str, Field]) -> None:
        """`expected` are the store's fields. There are none if this episode is to set them."""
        if not isinstance(episode, Mapping):
            raise ValueError(f"it must be a dict with all the steps of each field, not a {type(episode).__name__}")
        given = _flattened(episode)
        if expected:
            _require_same_names(given, expected)
        arrays = {}
        for name, value in sorted(given.items()):
            try:
                arrays[name] = _as_array(value, expected.get(name))
            except (ValueError, TypeError, OverflowError, RuntimeError) as error:
                raise ValueError(f"{name!r} cannot be stored: {describe(error)}") from error
        self.length = _common_length(arrays)
        self._steps = {}
        self.fields = {}
        for name, array in arrays.items():
            self._steps[name] = array if array.ndim else np.broadcast_to(array, (self.length,))
            self.fields[name] = _field_of(name, self._steps[name], expected.get(name))

    def values(self, name: str) -> np.ndarray:
        return self._steps[name]

    def images(self, name: str) -> Iterator[np.ndarray]:
        return iter(self._steps[name])


def checked_metadata(metadata: Any) -> dict[str, Any]:
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise ValueError(f"its metadata must be a dict, not a {type(metadata).__name__}")
    checked = {}
    for key, value in metadata.items():
        if not isinstance(key, str) or key.startswith("_"):
            raise ValueError(f"the keys of its metadata must be text that does not start with '_', unlike {key!r}")
        try:
            checked[key] = _with_numpy_arrays(value)
            encode_values(checked[key])
        except TypeError as error:
            raise ValueError(f"in its metadata {key!r}, {describe(error)}") from error
    return checked


def _with_numpy_arrays(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_numpy_arrays(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_numpy_arrays(item) for item in value]
    if isinstance(value, str | bytes) or not hasattr(value, "__array__"):
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "biufOSU" or array.dtype.isbuiltin == 2:
        raise TypeError(f"{array.dtype} cannot be stored; cast it, such as to float32")
    return array


def _flattened(episode: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Unlike `tree.flatten`, it lets no value take another's place."""
    flat: dict[str, Any] = {}
    for key, value in episode.items():
        if not isinstance(key, str) or "" in key.split("/") or prefix + key == LASTING_ID:
            raise ValueError(f"{key!r} cannot be the name of a field")
        found = _flattened(value, f"{prefix}{key}/") if isinstance(value, Mapping) else {prefix + key: value}
        if twice := flat.keys() & found.keys():
            raise ValueError(f"it has {min(twice)!r} twice")
        flat |= found
    return flat


def _require_same_names(given: Mapping[str, Any], expected: Mapping[str, Field]) -> None:
    problems = []
    if lacking := sorted(expected.keys() - given.keys()):
        problems.append(f"lacks the store's {abridged(map(repr, lacking))}")
    if extra := sorted(given.keys() - expected.keys()):
        problems.append(f"has {abridged(map(repr, extra))}, unlike the store")
    if problems:
        raise ValueError(
            f"it {' and '.join(problems)}. All episodes of a store have the same fields, so put what only some have "
            "into metadata, or begin another store"
        )


def _as_array(value: Any, expected: Field | None) -> np.ndarray:
    """Text comes back as `str` objects, and numbers in this machine's byte order."""
    if expected and expected.kind == "ragged":
        return objects([_ragged_step(step, expected) for step in value])
    if isinstance(value, list | tuple) and len({np.shape(step) for step in value}) > 1:
        raise ValueError("its steps differ in shape. Pad them, or put them into metadata")
    if isinstance(value, str | bytes):
        return _as_text(objects([value]).reshape(()))
    array = np.asarray(value)
    if array.dtype.kind in "OSU":  # NumPy makes text of the numbers in a list that has some, so this starts again.
        return _as_text(np.array(value, object))
    if array.dtype.name == "bfloat16":
        return array
    if array.dtype.kind not in "biuf" or array.dtype.isbuiltin == 2:
        raise ValueError(f"it is {array.dtype}. Cast it, such as to float32")
    if expected and _is_of_python_numbers(value):
        return _in_type(array, expected.dtype)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _ragged_step(step: Any, field: Field) -> np.ndarray:
    array = _as_array(step, Field((), field.dtype))
    sizes = zip(field.shape, array.shape, strict=False)
    if array.ndim != len(field.shape) or array.dtype != field.dtype or any(a not in (None, b) for a, b in sizes):
        raise ValueError(f"a step is {array.dtype}{list(array.shape)}, and the store has {field}")
    return array


def _as_text(items: np.ndarray) -> np.ndarray:
    texts = []
    for item in items.ravel().tolist():
        if not isinstance(item, str | bytes):
            raise ValueError(f"a field is all numbers or all text, and this one holds {item!r:.60}")
        texts.append(item.decode() if isinstance(item, bytes) else str.__str__(item))
    return objects(texts).reshape(items.shape)


def _is_of_python_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_of_python_numbers, value))
    return isinstance(value, range) or type(value) in (bool, int, float)


def _in_type(numbers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Python's numbers declare no type, so they take the store's if it can hold them. Floats may be rounded."""
    if dtype.hasobject:
        return numbers if numbers.size else numbers.astype(object)
    with np.errstate(all="ignore"):
        cast = numbers.astype(dtype)
    fits = np.array_equal(np.isfinite(cast), np.isfinite(numbers)) if is_float(dtype) else (cast == numbers).all()
    return cast if fits else numbers


def _common_length(arrays: Mapping[str, np.ndarray]) -> int:
    names_by_length: dict[int, list[str]] = {}
    for name, array in arrays.items():
        if array.ndim:
            names_by_length.setdefault(len(array), []).append(name)
    if len(names_by_length) > 1:
        lengths = [f"{length} in {abridged(map(repr, names))}" for length, names in sorted(names_by_length.items())]
        raise ValueError(
            f"its arrays have unequal lengths: {'; '.join(lengths)}. Each needs one row a step. An array that holds "
            "for the whole episode goes into metadata"
        )
    length = next(iter(names_by_length), 0)
    if not 0 < length <= limits.EPISODE_STEPS:
        raise ValueError(f"it has {length} steps, and needs an array of 1 to {limits.EPISODE_STEPS}")
    return length


def _field_of(name: str, steps: np.ndarray, expected: Field | None) -> Field:
    shape = steps.shape[1:]
    if expected and (expected.kind == "ragged" or (expected.shape, expected.dtype) == (shape, steps.dtype)):
        return expected
    is_image = len(shape) == 3 and shape[2] in (1, 3, 4) and steps.dtype.name in ("uint8", "uint16", "float32")
    is_image = is_image and min(shape[:2]) >= (1 if steps.dtype == np.uint8 else _SMALLEST_IMAGE)
    try:
        field = Field(shape, steps.dtype, "image" if is_image else "array")
    except DatasetError as error:
        raise ValueError(f"{name!r} cannot be stored: {describe(error)}") from error
    if expected:
        is_of_other_type = shape == expected.shape and "text" not in (field.kind, expected.kind)
        remedy = f"Cast it to {expected.dtype}, or begin" if is_of_other_type else "Begin"
        raise ValueError(f"{name!r} is {field}, and {expected} in the store. {remedy} another store")
    return field
