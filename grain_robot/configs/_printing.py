"""A config as short text: each setting and stage as its user would write it, with long values cut."""

import dataclasses
import functools
import os
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np

from grain_robot.batch.stats import Stats
from grain_robot.readers.seconds import Seconds
from grain_robot.readers.window import Window

_WIDTH = 100
_MOST_ITEMS = 8  # This limits a list of numbers or names. Any other list, and a dict, has the next limit.
_MOST_ENTRIES = 64
_MOST_CHARACTERS = 200


def call(name: str, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> str:
    shown = {key: _text(value) for key, value in values.items()}
    parts = [f"{key}={text}" for key, text in shown.items() if key not in defaults or text != _text(defaults[key])]
    return _enclosed(f"{name}(", parts, ")")


def _enclosed(opening: str, parts: list[str], closing: str) -> str:
    line = f"{opening}{', '.join(parts)}{closing}"
    if len(line) <= _WIDTH and "\n" not in line:
        return line
    return "\n".join([opening, *(textwrap.indent(f"{part},", "    ") for part in parts), closing])


def _text(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, np.ndarray):
        return _text(value.tolist()) if value.size <= _MOST_ITEMS else f"<{value.dtype}{list(value.shape)}>"
    if isinstance(value, Stats):
        return f"<Stats of {' x '.join(map(str, np.shape(value.mean))) or 1} dimensions>"
    if isinstance(value, Window):
        return _window(value)
    if isinstance(value, Seconds):
        return call("Seconds", vars(value), {"rule": "latest", "padding": "edge", "within": None})
    if isinstance(value, list | tuple):
        most = _MOST_ITEMS if value and np.isscalar(value[0]) else _MOST_ENTRIES
        if len(value) <= most:
            opening, closing = "()" if isinstance(value, tuple) and len(value) > 1 else "[]"
            return _enclosed(opening, [_text(each) for each in value], closing)
        return _enclosed(
            "[", [*map(_text, value[: most // 2]), f"<{len(value) - most // 2 - 1} more>", _text(value[-1])], "]"
        )
    if isinstance(value, dict):
        entries = [f"{key!r}: {_text(each)}" for key, each in list(value.items())[:_MOST_ENTRIES]]
        if len(value) > _MOST_ENTRIES:
            entries.append(f"<{len(value) - _MOST_ENTRIES} more>")
        return _enclosed("{", entries, "}")
    if isinstance(value, functools.partial):
        return f"partial({_text(value.func)})"
    if hasattr(value, "__name__"):
        return str(value.__name__)
    if dataclasses.is_dataclass(value) and hasattr(type(value).__repr__, "__wrapped__"):  # A generated repr.
        fields = [each for each in dataclasses.fields(value) if each.repr]
        defaults = {each.name: each.default for each in fields}
        return call(type(value).__name__, {each.name: getattr(value, each.name) for each in fields}, defaults)
    if type(value).__repr__ is object.__repr__:
        return f"<{type(value).__name__}>"
    text = repr(value)
    return text if hasattr(value, "preset") else textwrap.shorten(text, _MOST_CHARACTERS, placeholder=" ...")


def _window(window: Window) -> str:
    offsets: Any = window.offsets
    if isinstance(offsets, tuple):
        offsets = list(offsets)
        if len(offsets) > 2 and all(isinstance(each, int) for each in offsets) and (step := offsets[1] - offsets[0]):
            evenly = range(offsets[0], offsets[0] + step * len(offsets), step)
            offsets = evenly if list(evenly) == offsets else offsets
    if window == Window(offsets):
        return _text(offsets)
    return call("Window", vars(window) | {"offsets": offsets}, {"padding": "edge", "rotation": False, "within": None})
