"""An element's lasting id. It has no name, and may have no numbers, so all its values count.

Nothing here may change its result. It does not go by the source's fields, which are learnt from other elements.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from grain_robot.codecs import photos
from grain_robot.sources import lasting_ids


def id_of(element: Mapping[str, Any]) -> str:
    """Raises ValueError for a Pillow image that is damaged."""
    values = {key: element[key] for key in sorted(element) if element[key] is not None}
    return lasting_ids.hashed(json.dumps(values, default=_plain, skipkeys=True).encode())


def _plain(value: Any) -> Any:
    """Stands for a value that JSON has no type for."""
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Image.Image):
        return photos.pixels_of(value)
    if not hasattr(value, "__array__"):
        return type(value).__name__  # Its text may hold an address.
    array = np.asarray(value)
    return [array.shape, array.tobytes()] if array.ndim > 1 and not array.dtype.hasobject else array.tolist()
