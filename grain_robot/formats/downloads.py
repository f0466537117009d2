"""Checks that what is read of a Hub dataset is what was meant: all of it, and the revision of a saved run."""

import os
from collections.abc import Callable, Collection

from grain_robot.core.corrections import Correction
from grain_robot.errors import DatasetError, abridged
from grain_robot.formats.hdf5.names import is_hdf5
from grain_robot.formats.recordings.names import ending_of
from grain_robot.formats.table import HDF5, LEROBOT, RECORDINGS, RLDS, STORE, Format
from grain_robot.sources.base import EpisodeSource
from grain_robot.storage.local import Local


def require_finished(copy: Local, format_: Format | None, url: str, listed: Collection[str] | None) -> None:
    """Refuses a copy that would pass for a smaller dataset.

    `listed` has the Hub's files by their paths from the copy, or is None if nothing on this machine says.
    """
    if format_ in (RLDS, STORE) or copy.size() is not None:
        return  # These name their own shards, so a missing one is an error in any case. One file is whole or absent.
    if format_ is LEROBOT:
        missing = _missing_from_lerobot(copy, listed)
    elif listed is None:
        raise DatasetError(
            f"The download of {url} in {copy} may be unfinished: nothing on this machine lists its files. Open {url} "
            "once with the network, which checks it. If you know that it is whole, open that folder by its path."
        )
    elif format_ is HDF5:
        missing = _missing(copy, listed, lambda name: is_hdf5(name.rpartition("/")[2]))
    elif format_ is RECORDINGS:
        missing = _missing(copy, listed, lambda name: "/" in name or bool(ending_of(name)))
    else:
        missing = _missing(copy, listed, lambda name: "/" in name)  # Files such as a README are not needed.
    if missing:
        raise DatasetError(
            f"The copy in {copy} lacks {abridged(missing)}. Open {url} with the network, which fetches the rest. "
            "To read only what is there, open that folder by its path."
        )


def _missing(copy: Local, names: Collection[str], is_needed: Callable[[str], bool]) -> list[str]:
    return [name for name in sorted(names) if is_needed(name) and not os.path.isfile(copy / name)]


def _missing_from_lerobot(copy: Local, listed: Collection[str] | None) -> list[str]:
    """Copies of only some episodes are usual, and reading another is an error. This finds what would not be noticed."""
    from grain_robot.formats.lerobot.meta import Meta

    if listed is not None:
        if missing := _missing(copy, listed, lambda name: name.startswith(("meta/episodes/", "meta/tasks."))):
            return missing
        if not _missing(copy, listed, lambda name: name.endswith(".mp4")):
            return []
    meta = Meta(copy, share=0)
    total = meta.info.get("total_episodes")
    if listed is None and meta.v3 and isinstance(total, int) and len(meta.indices) < total:
        return [f"{total - len(meta.indices)} of the {total} episodes in meta/episodes"]
    missing = []
    for camera, feature in meta.features.items():
        if feature["dtype"] == "video" and meta.info.get("video_path"):
            videos = set(meta.paths(camera))
            if listed is not None:
                videos.intersection_update(listed)
            if videos and not any(os.path.isfile(copy / video) for video in videos):
                missing.append(f"every video of {camera}")
    return missing


def corrections_of_urls(source: EpisodeSource) -> list[Correction]:
    roots = source._dataset_roots()
    change = "A Hub repository that is not a LeRobot dataset is read at `main`, and not at a tag such as `v2.0`."
    return [Correction("hub_main", change, f"the path {root.earlier_url!r}") for root in roots if root.earlier_url]
