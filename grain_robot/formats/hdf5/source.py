"""The source over HDF5 files, and the videos beside them."""

import functools
import logging
from typing import Any, NamedTuple

from grain_robot.core.corrections import Correction
from grain_robot.core.rows import groups, starts_of
from grain_robot.errors import DatasetError, abridged
from grain_robot.formats import trees
from grain_robot.formats.hdf5 import columns, known, names, segments
from grain_robot.formats.hdf5.catalog import Catalog
from grain_robot.formats.hdf5.description import Description
from grain_robot.formats.hdf5.listing import Listing
from grain_robot.formats.hdf5.metadata import names_of, read_metadata
from grain_robot.formats.hdf5.names import ASK_INSPECT
from grain_robot.formats.hdf5.videos import Videos, paths_of_videos
from grain_robot.formats.reopening import reopen
from grain_robot.sources.column import Column, StoredRows
from grain_robot.sources.composed import StoredSource
from grain_robot.sources.info import AboutTheDataset, absent_fields
from grain_robot.sources.lasting_ids import Facts
from grain_robot.storage import documents
from grain_robot.storage.location import Location
from grain_robot.storage.snapshot import Snapshot

_log = logging.getLogger("grain_robot")


class _Findings(NamedTuple):
    """A copy of the source in another process is sent these, to save finding them again."""

    catalog: Catalog
    videos: dict[str, Videos]
    absent: dict[str, str]
    video_paths: dict[str, list[str]]  # Also of the cameras that cannot be read.
    video_fps: float | None


def open_hdf5(root: Location, description: Description, stored_fps: float | None, share: float) -> "Hdf5Source":
    """`share` is passed to `Snapshot`."""
    snapshot = Snapshot(share)
    files, videos = _files_of(root, description, snapshot)
    snapshot.add(files)
    listing = Listing(root, files, snapshot, description)
    catalog = Catalog(listing)
    found = _Findings(catalog, {}, dict(catalog.absent), paths_of_videos(listing), listing.fps or stored_fps)
    for name, paths in found.video_paths.items():
        _add_videos(found, name, paths, snapshot)
    if not description.has_streams:
        if not catalog.fields:
            reason = next(iter(found.absent.values()), f"{listing.paths[0]} has no array with steps.")
            raise DatasetError(
                f"No field can be read. {reason} {listing.advice_on_subfolders()}".rstrip(), file=listing.paths[0]
            )
        if unread := [name for name in found.absent if name not in catalog.empty]:
            _log.warning(
                "%s: these cannot be read as they are, and are left out: %s. %s",
                root,
                abridged(unread),
                found.absent[unread[0]],
            )
        if videos and all(kind.layout is known.UNKNOWN for kind in listing.kinds):
            _log.warning(
                "%s has videos, such as %s, which are read only if streams= names them. %s",
                root,
                videos[0],
                ASK_INSPECT,
            )
    return Hdf5Source(root, share, found, snapshot)


def _files_of(root: Location, description: Description, snapshot: Snapshot) -> tuple[dict[str, trees.Parts], list[str]]:
    """The episodes' files with their parts, and the videos that were passed on the way."""
    if description.files is not None:
        return description.files.files_in(root.path, snapshot.children, names.is_hdf5), []
    if root.size() is not None:
        return {root.path: {}}, []
    paths = list(
        trees.files_below(root.path, snapshot.children, lambda name: names.is_hdf5(name) or names.is_video(name))
    )
    return {path: {} for path in paths if not names.is_video(path)}, list(filter(names.is_video, paths))


def _add_videos(found: _Findings, name: str, paths: list[str], snapshot: Snapshot) -> None:
    """A layout's camera that has no video at all is no field."""
    listing = found.catalog.listing
    snapshot.add(filter(None, paths))
    if all(snapshot.size(paths[episode]) is None for episode in listing.lengths.nonzero()[0].tolist()):
        if listing.description.has_streams:
            found.absent[name] = f"There is no video for {name!r}, such as {paths[0] or 'beside ' + listing.where(0)}."
        return
    try:
        found.videos[name] = Videos(name, paths, listing, snapshot, found.video_fps)
    except DatasetError as error:
        if isinstance(error.__cause__, OSError):
            raise
        found.absent[name] = str(error)


class Hdf5Source(StoredSource):
    def __init__(self, root: Location, share: float, found: _Findings, snapshot: Snapshot | None = None) -> None:
        self._root = root
        self._share = share
        self._found = found
        self.catalog = found.catalog
        self._listing = listing = found.catalog.listing
        self._snapshot = snapshot or Snapshot(share)
        for paths in (listing.paths, *found.video_paths.values()) if snapshot is None else ():
            self._snapshot.add(filter(None, paths))
        fields = {name: segments.TEXT for kind in listing.kinds for name in kind.layout.segment_fields}
        fields |= self.catalog.fields | {name: videos.field for name, videos in found.videos.items()}
        super().__init__(fields, listing.lengths, listing.fps, str(root))
        self._lacking_last_step = {
            name: videos.lacks_last_step for name, videos in found.videos.items() if videos.lacks_last_step.any()
        }
        self._set_info(
            format=names.FORMAT,
            splits={name: [episodes] for name, episodes in listing.splits.items()},
            videos=frozenset(found.videos),
            lost=listing.lost,
            left_out=listing.left_out,
            absent=absent_fields(found.absent),
            unsupported=frozenset(found.absent),
            missing=self.catalog.missing | {name: videos.missing for name, videos in found.videos.items()},
            named_only=frozenset(self.catalog.missing),  # Lasting ids must not rest on these.
        )

    @functools.cached_property
    def _identity(self) -> str:  # type: ignore[override]
        return self._snapshot.digest()

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (str(self._root), self._identity, Hdf5Source, self._root, self._share, self._found)

    def _make_column(self, name: str) -> Column:
        if name in self._found.videos:
            return self._video_column(name, self._lengths, self._found.video_fps)
        if name in self.catalog.fields:
            return columns.column_of(self.catalog, self._snapshot, self._stamp, self._starts, name)
        return segments.SegmentColumn(self._listing, self._starts, name)

    def _video_column(self, name: str, lengths: Any, fps: float | None) -> Column:
        from grain_robot.formats.hdf5.video_column import BesideColumn  # PyAV is slow to import.

        return BesideColumn(self._snapshot, self._found.videos[name], lengths, fps)

    def _stored_rows(self, name: str) -> StoredRows:
        if name in self._found.videos:
            frames = self._found.videos[name].frames
            return StoredRows(self._video_column(name, frames, None), starts_of(frames))
        if name not in self.catalog.stored:
            return super()._stored_rows(name)
        starts = starts_of(self.catalog.stored[name].rows)
        return StoredRows(columns.column_of(self.catalog, self._snapshot, f"{self._stamp}/whole", starts, name), starts)

    def _index_of(self, name: str) -> str | None:
        is_sparse = name in self.catalog.stored and name not in self._fields
        return self.catalog.stored[name].index if is_sparse else None

    @functools.cached_property
    def _stamp(self) -> str:
        """Another description, or a file that could not be read at opening, moves the rows."""
        listing = self._listing
        parts = listing.parts if listing.description.array_patterns else []
        return documents.digest([self._snapshot.stamp_of(listing.paths), listing.paths, self._lengths.tolist(), parts])

    def _own_corrections(self) -> list[Correction]:
        listing = self._listing
        found = []
        if listing.adds_subfolders:
            setting = "the path to gr.open_source(path, files='*')"
            found.append(
                Correction("hdf5_subfolders", "HDF5 files in subfolders are read.", setting, moves_anchors=True)
            )
        if "failed" in listing.splits:
            change = "The episodes of an HDF5 file that is named `_failed` are not in the split `train`."
            found.append(Correction("hdf5_failures", change, "split='all'", moves_anchors=True))
        if self._lacking_last_step:
            change = "An HDF5 episode ends a step early if the video beside it does."
            setting = "the path to gr.open_source(path, streams=...), without the cameras"
            found.append(Correction("hdf5_videos", change, setting, moves_anchors=True))
        return found

    def _label_of_episode(self, episode: int) -> str:
        return self._listing.where(episode)

    def _check(self, episode: int) -> list[str]:
        return list(map(AboutTheDataset, self._listing.notes)) if episode == 0 else []

    def episode_metadata(self, episode: int) -> dict[str, Any]:
        return read_metadata(self.catalog, self._snapshot, [self._episode_number(episode)])[0]

    def _episode_facts(self) -> list[Facts]:
        return [names_of(self._listing, episode) for episode in range(len(self._lengths))]

    def metadata_column(self, key: str) -> list[Any]:
        if key in self._listing.parts[0]:  # No file need be opened for a part of its path.
            return [parts.get(key) for parts in self._listing.parts]
        values = []
        for _, episodes in groups(self._listing.file_of):
            values += [found.get(key) for found in read_metadata(self.catalog, self._snapshot, episodes.tolist())]
        return values
