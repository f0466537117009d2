"""Finds a dataset's format, and opens it."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from grain_robot.errors import ConfigError, DatasetError, abridged, describe
from grain_robot.sources import access
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.minestudio import union
from grain_robot.sources.minestudio.modalities import find_parts
from grain_robot.sources.scan import Scan, SourceScan
from grain_robot.sources.splits import select_split
from grain_robot.sources.store.manifest import MANIFEST, UNFINISHED
from grain_robot.storage.local import Local
from grain_robot.storage.location import Location, PathLike
from grain_robot.storage.paths import locate

DatasetPath: TypeAlias = PathLike | Sequence[PathLike] | EpisodeSource
_MARKERS = ("dataset_info.json", "features.json", ".zgroup", "zarr.json", MANIFEST)


def open_source(
    path: DatasetPath, split: str | None = None, *, modalities: Sequence[str] | None = None
) -> EpisodeSource:
    """Opens an RLDS, Zarr, MineStudio, LeRobot or converted dataset in place.

    Args:
        path: A folder, a Zarr zip, a `gs://` or `s3://` URL, a list of MineStudio roots, or a source.
        split: A name or a TFDS slice such as `train[:95%]`. None is `train` where there are splits, else everything.
        modalities: For MineStudio, the modalities to join. None is all that are there.

    Example:
        source = gr.open_source("~/data/bridge/1.0.0", split="val")
        actions = source.episode(0, ["action"])["action"]
    """
    source = open_whole(path, split, modalities)
    if modalities is not None and access.info_of(source).format not in ("MineStudio", "ArrayRecord store"):
        raise ConfigError(
            f"modalities= is for MineStudio stores; {access.name_of(source)} is {access.info_of(source).format}."
        )
    source = select_split(source, split)
    refuse_lost(source, range(len(source.episode_lengths)))
    return source


def open_whole(
    path: DatasetPath, split: str | None = "all", modalities: Sequence[str] | None = None, allow_lost: bool = False
) -> EpisodeSource:
    """Opens all splits as one source. `split` only says which shards must be there before RLDS is indexed."""
    if isinstance(path, EpisodeSource):
        return path
    roots = locate_all(path)
    with _naming(roots[0]):
        # A format's libraries are imported when it is opened.
        match detect(roots):
            case "rlds":
                from grain_robot.sources.rlds.source import open_rlds

                return open_rlds(roots[0], split, allow_lost)
            case "zarr":
                from grain_robot.sources.zarr.source import ZarrSource

                return ZarrSource(roots[0])
            case "lerobot":
                from grain_robot.sources.lerobot.source import LeRobotSource

                return LeRobotSource(roots[0])
            case "minestudio":
                from grain_robot.sources.minestudio.source import MineStudioSource

                return MineStudioSource(roots, modalities)
        from grain_robot.sources.store.source import open_store

        store = open_store(roots[0])
        return union.join(store, modalities) if union.MODALITIES_KEY in store._layout["metadata"] else store


def open_scan(path: DatasetPath, fields: Sequence[str] | None = None, keep_all: bool = False) -> Scan:
    """Opens a dataset for one pass over these fields or groups. RLDS needs no index for that.

    With `keep_all`, a MineStudio store also gives the episodes that lack a modality.
    """
    if not isinstance(path, EpisodeSource):
        roots = locate_all(path)
        with _naming(roots[0]):
            format_ = detect(roots)
            if format_ == "rlds":
                from grain_robot.sources.rlds.scan import RldsScan

                return RldsScan(roots[0])
            if format_ == "store" and keep_all:
                from grain_robot.sources.store.source import open_store

                return SourceScan(open_store(roots[0]))
            if format_ == "minestudio" and keep_all:
                from grain_robot.sources.minestudio.source import open_all_episodes

                return SourceScan(open_all_episodes(roots, sorted({name.partition("/")[0] for name in fields or ()})))
    return SourceScan(open_whole(path))


def is_damage(reason: str) -> bool:
    """Whether an episode was lost to wrong bytes. Indexes store only the reason's text."""
    return " is missing" not in reason and " was replaced" not in reason


def refuse_lost(source: EpisodeSource, episodes: Sequence[int] | range) -> None:
    lost = (
        [episode for episode in episodes if episode in access.info_of(source).lost]
        if access.info_of(source).lost
        else []
    )
    if lost:
        raise DatasetError(
            f"{access.info_of(source).lost[lost[0]]} Unreadable episodes: {abridged(lost)}. Fetch the file again, or "
            "train without them: `grain-robot validate PATH --good-episodes good.json` writes the list for "
            "`config.episodes`. A run that has begun takes R.Exclude in `config.edits` instead, or on_damage if the "
            "file is damaged.",
            file=access.name_of(source),
            episode=lost[0],
        )


def locate_all(path: PathLike | Sequence[PathLike]) -> list[Location]:
    return [locate(each) for each in path] if isinstance(path, list | tuple) and path else [locate(path)]  # type: ignore[arg-type]


def detect(roots: list[Location]) -> str:
    formats = [_format_of(root) or _refuse(root) for root in roots]
    if len(roots) > 1 and set(formats) != {"minestudio"}:
        raise ConfigError("Only MineStudio stores open from several paths. Join others with gr.configs.concat or mix.")
    if roots[0].remote and formats[0] not in ("store", "rlds"):
        raise DatasetError(
            f"{roots[0]} is a {formats[0]} dataset, which needs a local path or a mount. Only RLDS and converted "
            "datasets are read from buckets: mount it, or `grain-robot convert` a local copy into the bucket."
        )
    return formats[0]


@contextlib.contextmanager
def _naming(root: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DatasetError(f"Cannot open {root}: {error.filename or root.name}: {describe(error)}.") from error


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
    return "zarr" if root.name.lower().endswith(".zip") and not folders and root.size() is not None else None


def _refuse(root: Location) -> str:
    if UNFINISHED in root.folders():
        raise DatasetError(f"{root} is an unfinished conversion. Run the same convert again to finish it.")
    if isinstance(root, Local) and not os.path.exists(root):
        raise DatasetError(f"{root} does not exist.")
    if root.name.lower().endswith((".h5", ".hdf5")):
        raise DatasetError(
            f"{root} is HDF5, which has no one layout. See examples/hdf5_source.py for a source to adapt."
        )
    nearby = [str(each) for each in _neighbours(root) if is_dataset(each)]
    raise DatasetError(
        f"{root} is not a dataset: it has no dataset_info.json (RLDS), .zgroup or zarr.json (Zarr), meta/info.json "
        f"(LeRobot), <modality>/<part>/data.mdb (MineStudio) or {MANIFEST} (converted)."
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
    found = [type(root)("/".join(parts[:-up])) for up in range(1, min(4, len(parts) - (2 if root.remote else 1)))]
    found += [root / name for name in root.files() if name.lower().endswith(".zip")][:10]
    level = [root]
    for _ in range(3):
        with contextlib.suppress(OSError):
            level = [each / name for each in level if not is_dataset(each) for name in each.folders()][:20]
            found += level
    return found
