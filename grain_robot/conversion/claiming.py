"""Keeps a new store out of a folder that holds anything else."""

from collections.abc import Iterable

from grain_robot.errors import ConfigError, abridged
from grain_robot.storage.local import SCRATCH_PREFIX
from grain_robot.storage.location import Location

_STRAY_FILES = (".DS_Store", "Thumbs.db", "desktop.ini", "lost+found")


def require_empty(folder: Location, names: Iterable[str]) -> None:
    """`names` are what the folder holds, less what the caller knows to be its own."""
    if others := [name for name in names if name not in _STRAY_FILES and not name.startswith(SCRATCH_PREFIX)]:
        raise ConfigError(f"{folder} is not empty (it holds {abridged(others)}). Choose a new or empty folder.")
