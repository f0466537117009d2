"""Where a dataset is, and which format it has."""

import contextlib
import os
import pathlib

from grain_robot.errors import DatasetError, abridged
from grain_robot.sources.hdf5 import names as hdf5
from grain_robot.sources.minestudio.modalities import find_parts
from grain_robot.sources.store.manifest import MANIFEST, UNFINISHED
from grain_robot.storage.bucket import Bucket
from grain_robot.storage.hub import copies
from grain_robot.storage.hub.location import Hub
from grain_robot.storage.local import Local
from grain_robot.storage.location import Location, PathLike
from grain_robot.storage.paths import locate

_MARKERS = ("dataset_info.json", "features.json", ".zgroup", "zarr.json", MANIFEST)
_ONLY_LOCAL = {"hdf5": "HDF5", "minestudio": "MineStudio's LMDB"}


def locate_dataset(path: PathLike | Location) -> Location:
    """An `owner/name` that is no folder is looked for among what was fetched from the Hub."""
    root = locate(path)
    repo_id = str(path).rstrip("/")
    if not copies.REPO_ID.fullmatch(repo_id) or os.path.lexists(root.path):
        return root
    commit = copies.cached_commit(repo_id, None)
    fetched = [each for each in copies.snapshots(repo_id, commit) if each.is_dir()] if commit else []
    for folder in [copies.lerobot_home() / repo_id, *sorted(fetched, key=_file_count, reverse=True)]:
        if is_dataset(Local(str(folder))):
            return Local(str(folder))
    raise DatasetError(
        f"{root} does not exist. If it is a dataset on the Hub, open hf://datasets/{repo_id}, which fetches it."
    )


def _file_count(folder: pathlib.Path) -> int:
    return sum(len(files) for _, _, files in os.walk(folder))


def readable(root: Location) -> tuple[Location, str]:
    """The place to open, and its format. From the Hub, that is one commit, or a copy of a format that is read whole."""
    root = root.pinned() if isinstance(root, Hub) else root
    format_ = _format_of(root) or _refuse(root)
    if isinstance(root, Bucket) and format_ in _ONLY_LOCAL:
        raise DatasetError(
            f"{root} is {_ONLY_LOCAL[format_]}, which needs a local path or a mount. Copy or mount it, or "
            "`grain-robot convert` a local copy into the bucket."
        )
    if isinstance(root, Hub) and format_ not in ("lerobot", "store"):
        if root.size() is not None:
            return root.parent.fetched_with([root.name]) / root.name, format_
        names = [file.name for file in hdf5.files_in(root)] if format_ == "hdf5" else list(root.tree())
        return root.fetched_with(names), format_
    return root, format_


def _format_of(root: Location) -> str | None:
    files = root.entries(_MARKERS)
    if "dataset_info.json" in files or "features.json" in files:
        return "rlds"
    if ".zgroup" in files or "zarr.json" in files:
        return "zarr" if root.name not in ("data", "meta") or "meta" in root.folders() else None
    if MANIFEST in files and root.remote:  # Opening it needs no right to list the bucket.
        return "store"
    folders = root.folders()
    if "meta" in folders and (root / "meta/info.json").size() is not None:
        return "lerobot"
    if "meta" in folders and "episode_ends" in (root / "meta").folders():
        return "zarr"
    if MANIFEST in files:
        return "store"
    if isinstance(root, Local):
        if find_parts(root):
            return "minestudio"
    elif {"image", "video", "action"}.intersection(folders):
        return "minestudio"
    if root.name.lower().endswith(".zip") and not folders and root.size() is not None:
        return "zarr"
    return "hdf5" if hdf5.files_in(root) else None


def _refuse(root: Location) -> str:
    if UNFINISHED in root.folders():
        raise DatasetError(f"{root} is an unfinished conversion. Run the same convert again to finish it.")
    if isinstance(root, Local) and not os.path.exists(root):
        raise DatasetError(f"{root} does not exist.")
    nearby = [str(each) for each in _neighbours(root) if is_dataset(each)]
    raise DatasetError(
        f"{root} is not a dataset: it has no dataset_info.json (RLDS), .zgroup or zarr.json (Zarr), meta/info.json "
        f"(LeRobot), .hdf5 file, <modality>/<part>/data.mdb (MineStudio) or {MANIFEST} (converted)."
        + (f" Did you mean {abridged(nearby)}?" if nearby else "")
    )


def is_dataset(root: Location) -> bool:
    try:
        return _format_of(root) is not None
    except OSError:
        return False


def _neighbours(root: Location) -> list[Location]:
    """A few folders above and below a mistyped path."""
    parts = root.path.split("/")
    found = [
        type(root)("/".join(parts[:-up]))
        for up in range(1, min(4, len(parts) - (4 if isinstance(root, Hub) else 2 if root.remote else 1)))
    ]
    found += [root / name for name in root.files() if name.lower().endswith(".zip")][:10]
    level = [root]
    for _ in range(3):
        with contextlib.suppress(OSError):
            level = [each / name for each in level if not is_dataset(each) for name in each.folders()][:20]
            found += level
    return found
