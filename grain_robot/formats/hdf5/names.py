"""What the names of HDF5 files, and of the videos beside them, mean. This needs no h5py."""

import itertools
import re
from typing import Any

from grain_robot.errors import DatasetError
from grain_robot.storage.location import Location

FORMAT = "HDF5"
_ENDINGS = (".hdf5", ".h5", ".hdf")
_VIDEO_ENDINGS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
_HELD_OUT = re.compile(r"(?:^|/)(val|valid|validation|test)/")
_FAILED = re.compile(r"(^|/)fail(ed|ures?)?(_episodes)?/|_failed\.\w+$")


ASK_INSPECT = "`grain-robot inspect` prints a description of the layout to start from."


class NoEpisodes(DatasetError):
    """The files are sound, but nothing says what their episodes are. Inspection can still suggest a description."""

    fault: str = ""  # The message without its advice.
    listing: Any = None


def is_hdf5(name: str) -> bool:
    return name.lower().endswith(_ENDINGS) and not name.startswith(".")


def is_video(name: str) -> bool:
    return name.lower().endswith(_VIDEO_ENDINGS)


def has_files(root: Location) -> bool:
    """Whether this is an HDF5 file, or a folder that has one directly in it."""
    return (is_hdf5(root.name) and root.size() is not None) or any(map(is_hdf5, root.file_names()))


def split_of(file: str) -> str:
    """The split that a file's path from the dataset's folder puts it in."""
    if _FAILED.search(file.lower()):
        return "failed"
    match = _HELD_OUT.search(file.lower())
    return match[1] if match else "train"


def shows_splits(file: str) -> bool:
    """Whether this path shows that the dataset's names are those of splits, so that `test` is no task's."""
    return bool(re.search(r"(^|/)(train|success)|_failed\.\w+$", file.lower()))


def gaps_in(names: list[str]) -> list[str]:
    """For each gap among files such as `episode_3.hdf5`, which are in order, the first file that is not there."""
    found = [match for name in names if (match := re.fullmatch(r"((?:.*/)?[^\d/]*)([0-9]{1,6})(\.\w+)", name))]
    pairs = ((one, other) for one, other in itertools.pairwise(found) if one[1] == other[1])
    return [f"{a[1]}{int(a[2]) + 1:0{len(a[2])}}{a[3]}" for a, b in pairs if int(b[2]) > int(a[2]) + 1]
