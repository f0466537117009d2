"""Tells damage in a file from bytes that were changed on their way here."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_READINGS = 3


def confirmed(read: Callable[[], T]) -> T:
    """Calls `read`, and tries again if it finds wrong bytes, for which it raises ValueError."""
    for _ in range(_READINGS - 1):
        with contextlib.suppress(ValueError):
            return read()
    return read()
