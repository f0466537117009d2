"""Undoes the filters that HDF5 applies to a chunk, for those that need no HDF5 library."""

from collections.abc import Sequence
from typing import Any

import imagecodecs
import numpy as np

_DEFLATE = 1
_SHUFFLE = 2
_LZF = 32000
SUPPORTED = frozenset({_DEFLATE, _SHUFFLE, _LZF})


def undo(data: Any, filters: Sequence[int], skipped: int, itemsize: int, size: int) -> Any:
    """Returns a chunk's `size` bytes. `skipped` has a bit for each filter that was not applied to this chunk."""
    for number, kind in reversed(list(enumerate(filters))):
        if skipped >> number & 1:
            continue
        if kind == _SHUFFLE:
            data = np.frombuffer(data, np.uint8).reshape(itemsize, -1).T.tobytes()
        else:
            data = (imagecodecs.deflate_decode if kind == _DEFLATE else imagecodecs.lzf_decode)(data, out=size)
    return data
