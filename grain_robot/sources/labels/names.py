"""How a user's table or file names episodes: by their metadata, or by their numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from grain_robot.errors import ConfigError, unknown
from grain_robot.sources import access
from grain_robot.sources.base import EpisodeSource

BY_NUMBER = "episode"


def as_name(value: Any) -> str:
    """One spelling for 7, 7.0 and "7", as tables and metadata differ in type."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def metadata_values(source: EpisodeSource, key: str) -> list[Any]:
    """One value for each episode; None for one that lacks it."""
    values = access.metadata_column(source, key)
    if all(value is None for value in values):
        known = [name for name in source.episode_metadata(0) if name != key]
        raise ConfigError(f"{access.name_of(source)}: {unknown('episode metadata', key, known)}")
    return values


def episode_keys(source: EpisodeSource, on: Sequence[str]) -> list[list[Any]]:
    """For each key in `on`, its value in each episode."""
    count = len(source.episode_lengths)
    try:
        return [list(range(count)) if key == BY_NUMBER else metadata_values(source, key) for key in on]
    except ConfigError as error:
        raise ConfigError(
            f"{error} Give `on` one of those, or {BY_NUMBER!r} to name episodes by their numbers. "
            "A table's column must have the same name."
        ) from error
