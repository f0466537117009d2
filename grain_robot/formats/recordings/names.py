"""Which files are recordings, and which belong together. This needs none of the ROS libraries."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from grain_robot.formats.trees import Children, Parts, in_numeric_order, numeric_key, walk
from grain_robot.storage.location import Location

METADATA = "metadata.yaml"
BAG_MARK = b"rosbag2_bagfile_information"
_RECORDING = re.compile(r"(?!\.)(.+?)(?<!\.orig)\.(mcap|db3|bag|bag\.active)(\.zstd?)?", re.IGNORECASE)


class Found(NamedTuple):
    """One recording."""

    path: str  # Its file, or a rosbag2 folder.
    files: Sequence[str]  # The whole paths of the files that hold its messages.
    metadata: str | None = None
    parts: Parts | None = None  # Those of the pattern that found it.
    part_of: str | None = None  # The folder, if its name says that it may be one of a split bag's files.


def ending_of(name: str) -> str | None:
    """`mcap`, `db3` or `bag`, if this is the name of a recording. `rosbag reindex` leaves a copy, `.orig.bag`."""
    match = _RECORDING.fullmatch(name)
    return match and match[2].lower().removesuffix(".active")


def is_recording(root: Location) -> bool:
    """Whether this is a recording, or a folder that has one directly in it."""
    return bool(ending_of(root.name) and root.size() is not None) or any(map(ending_of, root.file_names()))


def recordings_in(root: str, children: Children, is_bag_metadata: Callable[[str], bool]) -> list[Found]:
    """Every recording in a folder and below it. Files and folders take turns, in the order of their names."""
    found = []
    for folder, files, subfolders in walk(root, children):
        stored = in_numeric_order([name for name in files if ending_of(name)])
        paths = [f"{folder}/{name}" for name in stored]
        if stored and METADATA in files and is_bag_metadata(f"{folder}/{METADATA}"):
            found.append(Found(folder, paths, f"{folder}/{METADATA}"))
            subfolders.clear()
        elif _could_be_parts(folder, stored):
            if len(paths) == 1:
                found.append(Found(folder, paths))
            else:
                found += [Found(path, [path], part_of=folder) for path in paths]
            subfolders.clear()
        else:
            found += [Found(path, [path]) for path in paths]
    return sorted(found, key=lambda recording: list(map(numeric_key, recording.path.removeprefix(root).split("/"))))


def _could_be_parts(folder: str, stored: Sequence[str]) -> bool:
    """rosbag2 names its files for their folder, and a crash leaves them without `metadata.yaml`."""
    own_name = folder.rpartition("/")[2]
    for number, name in enumerate(stored):
        if not name.startswith(f"{own_name}_{number}.") or ending_of(name) == "bag":
            return False
    return bool(stored)
