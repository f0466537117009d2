"""What a user's function returns, as columns."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from grain_robot.core.field import Field, is_float, named_dtype
from grain_robot.core.tree import Flat, as_array, flatten
from grain_robot.errors import ConfigError, DatasetError, describe

_ROUNDING = 1e-5  # Of the outputs' size: what another order of sums makes of float32.


def as_columns(result: Any, size: int) -> Flat:
    """An array `[size, ...]` for each flat key, in the order of the names."""
    flat = flatten(result) if isinstance(result, Mapping) else {}
    if not flat:
        raise ConfigError(f"annotate's function must return a dict such as {{'score': scores}}, not {result!r:.80}.")
    columns = {}
    for name in sorted(flat):
        try:
            values = _as_numpy(flat[name])
            field = Field(values.shape[1:], values.dtype)
        except (DatasetError, TypeError, ValueError) as error:
            raise ConfigError(f"annotate cannot store {name!r}: {describe(error)}.") from error
        if values.shape[:1] != (size,) or not values.size:
            raise ConfigError(
                f"annotate's function gave {name!r} the shape {values.shape} for a batch of {size}. It must give one "
                "value or array for each sample, also for those that only fill up a last batch."
            )
        if field.kind == "text" and not all(isinstance(value, str) for value in values.flat):
            raise ConfigError(f"annotate cannot store {name!r}: it must be text, or numbers of one shape.")
        columns[name] = values.astype(field.dtype, copy=False)
    return columns


def _as_numpy(value: Any) -> np.ndarray:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.dtype == torch.bfloat16:  # NumPy and PyTorch each have their own.
            return value.detach().view(torch.int16).numpy(force=True).view(named_dtype("bfloat16"))
        return value.numpy(force=True)
    array = np.asarray(value)
    return as_array(array) if array.dtype.kind == "U" else array


def fields_of(columns: Flat) -> dict[str, Field]:
    return {name: Field(values.shape[1:], values.dtype) for name, values in columns.items()}


def are_alike(stored: np.ndarray, computed: np.ndarray) -> bool:
    """Whether they are equal, but for the rounding in which two runs of one model may differ."""
    if not is_float(stored.dtype):
        return np.array_equal(stored, computed)
    import ml_dtypes

    tolerance = max(_ROUNDING, float(ml_dtypes.finfo(stored.dtype).eps) / 2)
    before = stored.astype(np.float64)
    after = computed.astype(np.float64)
    is_finite = np.isfinite(before)
    if not np.array_equal(before[~is_finite], after[~is_finite], equal_nan=True):
        return False
    return bool(np.linalg.norm(after[is_finite] - before[is_finite]) <= tolerance * np.linalg.norm(before[is_finite]))
