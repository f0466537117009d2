"""What tells one dataset from another, wherever and however it is stored."""

import hashlib

import numpy as np

from grain_robot.core.field import step_bytes
from grain_robot.sources.base import EpisodeSource
from grain_robot.storage import documents

ELEMENTS_FORMAT = "random-access source"
_MOST_FIELDS = 64
_MOST_BYTES = 4096


def identifying_fields(source: EpisodeSource) -> list[str]:
    """The small numeric fields. Saved states hold digests of these, so the choice is fixed."""
    kinds = ("array", "text") if source.source_info.format == ELEMENTS_FORMAT else ("array",)  # Captions have none.
    fields = source._usual_fields.items()
    return [name for name, field in fields if field.kind in kinds and step_bytes(field) <= _MOST_BYTES][:_MOST_FIELDS]


def numeric_digest(source: EpisodeSource, name: str, rows: np.ndarray) -> str:
    values = source._read_by_column(name, rows)
    if values.dtype.hasobject:
        return documents.digest(values.tolist())[:8]
    values = values.astype("<f8")
    return hashlib.sha256(np.where(np.isnan(values), np.inf, values).tobytes()).hexdigest()[:8]


def evenly_spaced(count: int, most: int = 16) -> np.ndarray:
    """A few numbers spread over `range(count)`."""
    return np.unique((2 * np.arange(most) + 1) * count // (2 * most))[:count]
