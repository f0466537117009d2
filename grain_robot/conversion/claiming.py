"""Keeps what we write out of a dataset, and out of a folder that holds anything else.

A conversion marks its destination with its signature, in the folder of its unfinished work. Only the same call goes on
there.
"""

import contextlib
from collections.abc import Iterable, Iterator

from grain_robot.errors import ConfigError, DatasetError, abridged, describe
from grain_robot.formats.opening import DatasetPath, roots_of
from grain_robot.formats.store.manifest import UNFINISHED
from grain_robot.storage.local import SCRATCH_PREFIX, Local
from grain_robot.storage.location import Location

_STRAY_FILES = (".DS_Store", "Thumbs.db", "desktop.ini", "lost+found")
_MARK = "job-"


def require_outside(folder: Location, dataset: DatasetPath) -> None:
    for root in roots_of(dataset):
        if folder.is_within(root):
            raise ConfigError(f"{folder} lies in the dataset {root}. Choose a folder outside it.")


def require_empty(folder: Location, names: Iterable[str]) -> None:
    """`names` are what the folder holds, less what the caller knows to be its own."""
    if others := [name for name in names if name not in _STRAY_FILES and not name.startswith(SCRATCH_PREFIX)]:
        raise ConfigError(f"{folder} is not empty (it holds {abridged(others)}). Choose a new or empty folder.")


def locked(folder: Location) -> contextlib.AbstractContextManager[None]:
    """A bucket has no locks."""
    return folder.locked() if isinstance(folder, Local) else contextlib.nullcontext()


@contextlib.contextmanager
def writing(folder: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DatasetError(
            f"Cannot write to {folder}: {describe(error)}. Mend that and run this again; what is finished is kept.",
            file=str(folder),
        ) from error


def unfinished_job(destination: Location) -> str | None:
    """The signature of the conversion that has begun here, or None for an empty place. It refuses any other."""
    work = destination / UNFINISHED
    files = work.file_names()
    for name in files:
        if name.startswith(_MARK):
            return name.removeprefix(_MARK)
    folders = [name for name in destination.folders() if name != UNFINISHED]
    require_empty(destination, [*destination.file_names(), *folders, *files, *work.folders()])
    return None


def claim(destination: Location, signature: str) -> None:
    """Marks a place that holds no finished dataset as this conversion's, or refuses it."""
    earlier = unfinished_job(destination)
    if earlier is None:
        (destination / UNFINISHED).write(_MARK + signature, b"")
    elif earlier != signature:
        raise ConfigError(
            f"{destination} holds an unfinished conversion of other data or with other options. Finish that one, "
            "delete the folder, or choose another."
        )


def take_over(destination: Location, signature: str) -> None:
    """Marks a store as this conversion's, and deletes the unfinished work of any other."""
    work = destination / UNFINISHED
    if _MARK + signature not in work.file_names():
        work.delete()
        work.write(_MARK + signature, b"")
