"""The formats: how each is recognised, and how it is opened. A format's libraries are imported when it is opened."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from grain_robot.errors import import_extra
from grain_robot.formats.hdf5 import names as hdf5
from grain_robot.formats.minestudio import union
from grain_robot.formats.minestudio.folders import find_parts
from grain_robot.formats.recordings import names as recordings
from grain_robot.formats.scan import Scan, SourceScan
from grain_robot.formats.store.manifest import MANIFEST, is_foreign
from grain_robot.formats.trees import Pattern
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.timed.stream import Timing
from grain_robot.storage.bucket import Bucket
from grain_robot.storage.location import Location

if TYPE_CHECKING:
    from grain_robot.formats.recordings.catalog import Catalog


@dataclasses.dataclass(frozen=True)
class Options:
    """What an opening asks for. Each format heeds those that mean something to it."""

    split: str | None = "all"  # Whose shards must be there before RLDS is indexed.
    modalities: Sequence[str] | None = None
    allow_lost: bool = False
    wanted_episode: int = 0  # Whose file to fetch from the Hub, to learn the fields' types.
    share: float = 1  # Of the limits on what is checksummed, for one dataset of a list.
    timing: Timing = dataclasses.field(default_factory=Timing)
    files: Pattern | None = None
    # For a scan: the fields or groups to read, and whether to give the episodes that lack a modality too.
    fields: Sequence[str] | None = None
    keep_all: bool = False


@dataclasses.dataclass(frozen=True)
class Format:
    name: str
    sign: str  # What a folder of this format has, in words for the user.
    open: Callable[[Sequence[Location], Options], EpisodeSource]  # It gets one root, unless it `joins_roots`.
    scan: Callable[[Sequence[Location], Options], Scan | None] = lambda roots, options: None  # None scans the source.
    joins_roots: bool = False  # A list of its roots is one dataset.
    has_clocks: bool = False  # It has no steps of its own, and `open` aligns its streams.
    fetches_as_needed: bool = False  # From the Hub. Any other format is downloaded at opening.
    only_local: str | None = None  # What keeps it from being read in a bucket.


def _open_rlds(roots: Sequence[Location], options: Options) -> EpisodeSource:
    from grain_robot.formats.rlds.source import open_rlds

    return open_rlds(roots[0], options.split, options.allow_lost)


def _scan_rlds(roots: Sequence[Location], options: Options) -> Scan:
    from grain_robot.formats.rlds.scan import RldsScan

    return RldsScan(roots[0])  # This needs no index.


def _open_zarr(roots: Sequence[Location], options: Options) -> EpisodeSource:
    from grain_robot.formats.zarr.source import ZarrSource

    return ZarrSource(roots[0])


def _open_lerobot(roots: Sequence[Location], options: Options) -> EpisodeSource:
    from grain_robot.formats.lerobot.source import LeRobotSource

    return LeRobotSource(roots[0], share=options.share, wanted_episode=options.wanted_episode)


def _open_hdf5(roots: Sequence[Location], options: Options) -> EpisodeSource:
    from grain_robot.formats.hdf5.description import Description
    from grain_robot.formats.hdf5.source import open_hdf5

    description = Description(options.files, options.timing.streams)
    return open_hdf5(roots[0], description, options.timing.stored_fps, options.share)


def _open_minestudio(roots: Sequence[Location], options: Options) -> EpisodeSource:
    from grain_robot.formats.minestudio.source import MineStudioSource

    return MineStudioSource(roots, options.modalities)


def _scan_minestudio(roots: Sequence[Location], options: Options) -> Scan | None:
    from grain_robot.formats.minestudio.source import open_all_episodes

    modalities = sorted({name.partition("/")[0] for name in options.fields or ()})
    return SourceScan(open_all_episodes(roots, modalities)) if options.keep_all else None


def _open_store(roots: Sequence[Location], options: Options) -> EpisodeSource:
    from grain_robot.formats.store.grown import open_store

    store = open_store(roots[0])
    has_modalities = union.MODALITIES_KEY in store._converted_keys
    return union.join(store, options.modalities) if has_modalities and not options.keep_all else store


def open_catalog(
    roots: Sequence[Location], share: float = 1, shared_index: Location | None = None, files: Pattern | None = None
) -> "Catalog":
    for library in ("mcap", "rosbags"):
        import_extra(library, "ros")
    from grain_robot.formats.recordings.catalog import Catalog

    return Catalog(roots, share, shared_index, files)


def _open_recordings(roots: Sequence[Location], options: Options) -> EpisodeSource:
    catalog = open_catalog(roots, options.share, files=options.files)
    from grain_robot.formats.recordings.source import RecordingsSource

    return RecordingsSource(catalog, options.timing)


RLDS = Format("rlds", "dataset_info.json (RLDS)", _open_rlds, _scan_rlds)
ZARR = Format("zarr", ".zgroup or zarr.json (Zarr)", _open_zarr)
LEROBOT = Format("lerobot", "meta/info.json (LeRobot)", _open_lerobot, fetches_as_needed=True)
HDF5 = Format("hdf5", ".hdf5 or .h5 file", _open_hdf5, only_local="HDF5")
MINESTUDIO = Format(
    "minestudio",
    "<modality>/<part>/data.mdb (MineStudio)",
    _open_minestudio,
    _scan_minestudio,
    joins_roots=True,
    only_local="MineStudio's LMDB",
)
STORE = Format("store", f"{MANIFEST} (converted)", _open_store, fetches_as_needed=True)
RECORDINGS = Format("recordings", ".mcap, .db3 or .bag file", _open_recordings, joins_roots=True, has_clocks=True)
FORMATS = (RLDS, ZARR, LEROBOT, HDF5, MINESTUDIO, RECORDINGS, STORE)


class _Place:
    """Looks at a location only as far as is needed, since every look may be a request."""

    def __init__(self, root: Location) -> None:
        self.root = root
        self.markers = root.entries(("dataset_info.json", "features.json", ".zgroup", "zarr.json", MANIFEST))

    @functools.cached_property
    def folders(self) -> list[str]:
        return self.root.folders()

    @property
    def is_bucket(self) -> bool:
        return isinstance(self.root, Bucket)


def _is_zarr_group(place: _Place) -> bool:
    is_group = ".zgroup" in place.markers or "zarr.json" in place.markers
    return is_group and (place.root.name not in ("data", "meta") or "meta" in place.folders)


def _is_zip(place: _Place) -> bool:
    return place.root.name.lower().endswith(".zip") and not place.folders and place.root.size() is not None


# The first that holds decides. Our own manifest comes before any listing, which a store's bucket need not allow.
_SIGNS: Sequence[tuple[Format, Callable[[_Place], object]]] = (
    (RLDS, lambda place: "dataset_info.json" in place.markers or "features.json" in place.markers),
    (ZARR, _is_zarr_group),
    (STORE, lambda place: MANIFEST in place.markers and not is_foreign(place.root)),
    (LEROBOT, lambda place: "meta" in place.folders and (place.root / "meta/info.json").size() is not None),
    (ZARR, lambda place: "meta" in place.folders and "episode_ends" in (place.root / "meta").folders()),
    (MINESTUDIO, lambda place: not place.is_bucket and find_parts(place.root)),
    (ZARR, _is_zip),
    (HDF5, lambda place: hdf5.has_files(place.root)),
    (RECORDINGS, lambda place: recordings.is_recording(place.root)),
    (STORE, lambda place: MANIFEST in place.markers),  # It may be ours and damaged, which opening it will say.
    # In a bucket this only chooses a message, which is not worth a request for each part.
    (MINESTUDIO, lambda place: place.is_bucket and {"image", "video", "action"}.intersection(place.folders)),
)


def format_of(root: Location) -> Format | None:
    place = _Place(root)
    return next((format_ for format_, holds in _SIGNS if holds(place)), None)
