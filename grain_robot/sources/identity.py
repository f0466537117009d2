"""What tells one dataset from another, wherever and however it is stored."""

import contextlib
import hashlib
import itertools

import numpy as np

from grain_robot.core.field import step_bytes
from grain_robot.errors import DatasetError
from grain_robot.sources import access
from grain_robot.sources.base import EpisodeSource

_MOST_FIELDS = 64
_MOST_BYTES = 4096


def numeric_digests(source: EpisodeSource, rows: np.ndarray) -> dict[str, str]:
    """A digest of these rows for each small numeric field. Saved states hold these, so the method is fixed."""
    names = (
        name for name, field in source.fields.items() if field.kind == "array" and step_bytes(field) <= _MOST_BYTES
    )
    digests = {}
    for name in itertools.islice(names, _MOST_FIELDS):
        with contextlib.suppress(DatasetError):  # One damaged row must not keep a run from saving its state.
            values = access.read(source, name, rows).astype("<f8")
            digests[name] = hashlib.sha256(np.where(np.isnan(values), np.inf, values).tobytes()).hexdigest()[:8]
    return digests


def evenly_spaced(count: int, most: int = 16) -> np.ndarray:
    """A few numbers spread over `range(count)`."""
    return np.unique((2 * np.arange(most) + 1) * count // (2 * most))[:count]
