"""Where a dataset is, and which format it has."""

import contextlib
import logging
import os
import pathlib
from typing import NoReturn

from grain_robot.errors import DatasetError, abridged
from grain_robot.sources.hdf5 import names as hdf5
from grain_robot.sources.minestudio.modalities import find_parts
from grain_robot.sources.store.manifest import MANIFEST, UNFINISHED, is_foreign
from grain_robot.storage.bucket import Bucket
from grain_robot.storage.hub import copies
from grain_robot.storage.hub.location import Hub
from grain_robot.storage.hub.repository import kept_listing
from grain_robot.storage.local import Local
from grain_robot.storage.location import Location, PathLike
from grain_robot.storage.paths import locate

_log = logging.getLogger("grain_robot")
_MARKERS = ("dataset_info.json", "features.json", ".zgroup", "zarr.json", MANIFEST)
_ONLY_LOCAL = {"hdf5": "HDF5", "minestudio": "MineStudio's LMDB"}


def locate_dataset(path: PathLike | Location) -> Location:
    """Locates a dataset. An `owner/name` that is not a folder is looked for among those fetched from the Hub."""
    root = locate(path)
    repo_id = str(path).rstrip("/")
    if not copies.REPO_ID.fullmatch(repo_id) or os.path.lexists(root.path):
        return root
    if is_dataset(recorded := Local(str(copies.lerobot_home() / repo_id))):
        return recorded
    if commit := copies.cached_commit(repo_id, None):
        for folder in sorted(copies.snapshots(repo_id, commit), key=_file_count, reverse=True):
            if is_dataset(Local(str(folder))):
                _require_all_hdf5_files(folder, repo_id, commit)
                return Local(str(folder))
    raise DatasetError(
        f"{root} does not exist. If it is a dataset on the Hub, open hf://datasets/{repo_id}, which fetches it."
    )


def _require_all_hdf5_files(folder: pathlib.Path, repo_id: str, commit: str) -> None:
    """A folder of HDF5 files has no list of its episodes, so an unfinished download would pass for a small dataset."""
    if _format_of(Local(str(folder))) != "hdf5":
        return
    if (listing := kept_listing(repo_id, commit)) is None:
        _log.warning(
            "%s is read from the files in %s. If their download was not finished, episodes are missing. Opening "
            "hf://datasets/%s checks that.",
            repo_id,
            folder,
            repo_id,
        )
    listed = [name for name in listing or () if "/" not in name and hdf5.is_hdf5(name)]
    if missing := [name for name in listed if not (folder / name).is_file()]:
        raise DatasetError(
            f"The copy of {repo_id} in {folder} lacks {abridged(missing)}. Open hf://datasets/{repo_id}, which "
            "fetches the rest."
        )


def _file_count(folder: pathlib.Path) -> int:
    return sum(len(files) for _, _, files in os.walk(folder))


def readable(root: Location) -> tuple[Location, str]:
    """Returns the location to open, and its format.

    A dataset on the Hub is pinned to one commit. Unless its format can fetch files as it needs them, it is downloaded
    here, and the location is that of the copy.
    """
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
    if MANIFEST in files and not is_foreign(root):  # This comes first, as a store needs no right to list its bucket.
        return "store"
    folders = root.folders()
    if "meta" in folders and (root / "meta/info.json").size() is not None:
        return "lerobot"
    if "meta" in folders and "episode_ends" in (root / "meta").folders():
        return "zarr"
    if not isinstance(root, Bucket) and find_parts(root):
        return "minestudio"
    if root.name.lower().endswith(".zip") and not folders and root.size() is not None:
        return "zarr"
    if hdf5.files_in(root):
        return "hdf5"
    if MANIFEST in files:  # It may be ours and damaged, which opening it will say.
        return "store"
    # In a bucket this only chooses a message, which is not worth a request for each part.
    return "minestudio" if isinstance(root, Bucket) and {"image", "video", "action"}.intersection(folders) else None


def _refuse(root: Location) -> NoReturn:
    if UNFINISHED in root.folders():
        raise DatasetError(f"{root} is an unfinished conversion. Run the same convert again to finish it.")
    if isinstance(root, Local) and not os.path.exists(root):
        raise DatasetError(f"{root} does not exist.")
    nearby = [str(each) for each in _neighbours(root) if is_dataset(each)]
    raise DatasetError(
        f"{root} is not a dataset: it has no dataset_info.json (RLDS), .zgroup or zarr.json (Zarr), meta/info.json "
        f"(LeRobot), .hdf5 or .h5 file, <modality>/<part>/data.mdb (MineStudio) or {MANIFEST} (converted)."
        + (f" Did you mean {abridged(nearby)}?" if nearby else "")
        + (" A list of paths opens several datasets as one." if len(nearby) > 1 else "")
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
