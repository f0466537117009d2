"""Checks the values that users pass. Each function returns the value in a normal form, or raises a ConfigError."""

import itertools
import math
import numbers
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from grain_robot import limits
from grain_robot.errors import ConfigError, unknown


def integer(name: str, value: Any, low: int | None = 0, high: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ConfigError(f"{name} must be an integer, not {value!r}.")
    if low is not None and int(value) < low:
        raise ConfigError(f"{name} must be at least {low}, not {value}.")
    if high is not None and int(value) > high:
        raise ConfigError(f"{name} is {value}, over the limit of {high}.")
    return int(value)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ConfigError(f"{name} must be a finite number, not {value!r}.")
    if not low <= float(value) <= high:
        raise ConfigError(f"{name} must lie between {low} and {high}, not {value}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ConfigError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def choice(name: str, value: Any, options: Sequence[str]) -> str:
    """Returns the option that the value names, in whichever letter case it was given."""
    if str(value).lower() not in options:
        raise ConfigError(unknown(name, value, options))
    return str(value).lower()


def image_size(value: Any) -> tuple[int, int]:
    if isinstance(value, str) or not isinstance(value, Collection) or len(value) != 2:
        raise ConfigError(f"image_size must be (height, width), such as (224, 224), not {value!r}.")
    height, width = (integer("image_size", side, 1) for side in value)
    if height * width * 3 > limits.STEP_BYTES:
        raise ConfigError(f"image_size {height}x{width} is over the limit of {limits.STEP_BYTES} bytes an image.")
    return height, width


def as_tuple(value: Any, most: int = limits.LIST_ITEMS, setting: str = "A list") -> tuple[Any, ...]:
    """Returns the items as a tuple. A single item gives a tuple of one, and None gives an empty tuple."""
    if value is None:
        return ()
    if not isinstance(value, Iterable) or isinstance(value, str):
        return (value,)
    is_too_long = isinstance(value, range) and bool(value[most:])
    items = () if is_too_long else tuple(itertools.islice(value, most + 1))
    if is_too_long or len(items) > most:
        raise ConfigError(f"{setting} has more items than the limit of {most}: {value!r:.80}.")
    return items


def name(setting: str, value: Any) -> str:
    """The name of one key or field."""
    if not isinstance(value, str) or not value:
        raise ConfigError(f"{setting} must be one name, as text, not {value!r:.80}.")
    return value


def reusable(value: Any) -> Any:
    """Returns a generator's items as a tuple, which can be read more than once, and any other value as it is."""
    return as_tuple(value) if isinstance(value, Iterator) else value


def names(setting: str, value: Any) -> tuple[str, ...]:
    """Returns a tuple of the names of keys or fields. A single name may be given without a list."""
    return tuple(name(f"Each of {setting}", each) for each in as_tuple(value))


def mapping(setting: str, value: Any) -> dict[Any, Any]:
    """A setting that maps names to values: a dict, a ConfigDict or pairs."""
    try:
        return dict(() if value is None else value)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{setting} must be a dict, not {value!r}.") from error


def function(setting: str, value: Any) -> Any:
    if not callable(value):
        raise ConfigError(f"{setting} must be a function, not {value!r:.80}.")
    return value


def megabytes(variable: str, default: int) -> int:
    """Reads a limit in megabytes from an environment variable, and returns it in bytes."""
    text = os.environ.get(variable, "").strip() or str(default)
    if not text.isdecimal():
        raise ConfigError(f"{variable} must be a whole number of megabytes, not {text!r}.")
    return int(text) << 20
