"""Gets the elements of a user's source, each once for all its fields."""

import collections
import os
import pickle
import sys
import threading
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np
from PIL import Image, UnidentifiedImageError

from grain_robot import limits
from grain_robot.caches.memory import budget_bytes

_MOST_KEPT = 1 << 13
_SHARE_OF_THE_BUDGET = 4


@runtime_checkable
class RandomAccess(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


class Elements:
    """A batch reads field by field, so the latest elements are kept. Threads may share it.

    Wrong bytes raise ValueError, and a failed read OSError. Any other error is a bug in the user's code.
    """

    def __init__(self, source: RandomAccess) -> None:
        self._source = _with_undecoded_pictures(source)
        self._room = budget_bytes() // _SHARE_OF_THE_BUDGET
        self._kept: collections.OrderedDict[int, tuple[dict[str, Any], int]] = collections.OrderedDict()
        self._kept_bytes = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Elements, (self._source,)

    def __getitem__(self, number: int) -> dict[str, Any]:
        """One element as a flat dict."""
        if (kept := self._kept.get(number)) is not None:
            return kept[0]
        element = self._fetched(number)
        size = sum(map(_bytes_of, element.values()))
        with self._lock:
            if number not in self._kept:
                self._kept[number] = element, size
                self._kept_bytes += size
            while self._kept and (self._kept_bytes > self._room or len(self._kept) > _MOST_KEPT):
                self._kept_bytes -= self._kept.popitem(last=False)[1][1]
        return element

    def _fetched(self, number: int) -> dict[str, Any]:
        try:
            element = self._source[number]
        except Exception as error:
            if _is_about_bytes(error):
                raise ValueError(f"{type(error).__name__}: {error}") from error
            error.add_note(f"This happened when element {number} of a {type(self._source).__name__} was read.")
            raise
        if element is None:
            raise ValueError(
                "it is None. Grain's filter leaves such gaps; use gr.transforms.Keep or `episodes` instead"
            )
        if not isinstance(element, Mapping):
            raise ValueError(
                f"it is a {type(element).__name__}, and not a dict. Give the function that parses it to "
                "grain.MapDataset.source(records).map(parse)"
            )
        return _flattened(element)


def _is_about_bytes(error: Exception) -> bool:
    """Whether it is what a parser raises. Pillow's errors are OSErrors, but unlike the system's they have no number."""
    if type(error) is OSError:
        return error.errno is None
    if type(error) is RuntimeError:  # ArrayRecord has no class for a wrong checksum.
        return "Corrupted Riegeli" in str(error)
    is_protobufs = type(error).__name__ == "DecodeError"
    return is_protobufs or isinstance(error, EOFError | pickle.UnpicklingError | UnidentifiedImageError)


def _flattened(element: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    if prefix.count("/") > limits.NESTING:
        raise ValueError(f"it is nested deeper than the limit of {limits.NESTING}")
    flat = {}
    for key, value in element.items():
        if isinstance(value, bytearray | memoryview):
            flat[f"{prefix}{key}"] = bytes(value)
        elif not isinstance(value, Mapping):
            flat[f"{prefix}{key}"] = value
        elif value.keys() == {"bytes", "path"}:  # A file, as Hugging Face's datasets hold one.
            flat[f"{prefix}{key}"] = value["bytes"] or value["path"]
        else:
            flat |= _flattened(value, f"{prefix}{key}/")
    return flat


def _with_undecoded_pictures(source: Any) -> Any:
    """A Hugging Face dataset would decode every picture of an element, even to give only its text."""
    datasets = sys.modules.get("datasets")
    if datasets is None or not isinstance(source, datasets.Dataset) or source.format["type"] == "custom":
        return source
    source = source.with_format("numpy" if source.format["type"] == "numpy" else None, source.format["columns"])
    for name, feature in source.features.items():
        if isinstance(feature, datasets.Image) and feature.decode:
            source = source.cast_column(name, datasets.Image(decode=False))
    return source


def _bytes_of(value: Any) -> int:
    if isinstance(value, Image.Image):
        return 4 * value.width * value.height
    if isinstance(value, np.ndarray):
        return value.nbytes
    return 64 if isinstance(value, os.PathLike) else sys.getsizeof(value)
