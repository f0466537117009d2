"""The source over a store that a writer has opened: its converted episodes, if it has any, and then the added ones."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot import threads
from grain_robot.core.rows import starts_of
from grain_robot.formats.reopening import reopen
from grain_robot.formats.store import columns, log
from grain_robot.formats.store.added import Added, AddedContents
from grain_robot.formats.store.manifest import MANIFEST, has_added_files, is_converted, read_manifest
from grain_robot.formats.store.source import FORMAT, StoreSource, open_converted, why_lost
from grain_robot.sources import lasting_ids
from grain_robot.sources.base import without_hidden
from grain_robot.sources.column import Column
from grain_robot.sources.composed import StoredSource
from grain_robot.sources.many.source import ListColumn
from grain_robot.storage import documents
from grain_robot.storage.location import Entry, Location

_EPISODES_AT_ONCE = 4096


def open_store(
    root: Location, listing: Mapping[str, Entry] | None = None, count: int | None = None
) -> "StoreSource | GrownSource":
    """Opens a store. A worker passes its parent's listing and count of added episodes, and so gets the same ones."""
    manifest = read_manifest(root)
    entries = log.read_entries(root, count) if has_added_files(manifest) else np.zeros(0, log.ENTRY)
    if len(entries):  # Until a store has its first episode, a writer may still give it other fields.
        manifest = read_manifest(root)
    elif is_converted(manifest):
        return open_converted(root, listing, manifest)
    records = map(log.records_name, range(int(entries["records_file"][-1]) + 1 if len(entries) else 0))
    listing = listing or root.entries([*(shard["file"] for shard in manifest["shards"]), *records, MANIFEST])
    converted = open_converted(root, listing, manifest) if is_converted(manifest) else None
    added = Added(root, manifest, entries, listing) if len(entries) else None
    return GrownSource(root, manifest["fps"], listing, converted, added)


class _Stretches(ListColumn):
    def codec(self) -> str | None:
        """That of the first frame, as in any store. Asking every part would read from every file."""
        return self.parts[0].codec()


class GrownSource(StoredSource):
    def __init__(
        self,
        root: Location,
        fps: float | None,
        listing: Mapping[str, Entry],
        converted: StoreSource | None,
        added: Added | None,
    ) -> None:
        """With neither converted nor added episodes, the store is empty, and has no fields yet."""
        self._root = root
        self._listing = listing
        self._converted = converted
        self._added = added
        self._converted_keys = () if converted is None else converted._converted_keys
        old_lengths = np.zeros(0, np.int64) if converted is None else converted.episode_lengths
        self._first_added = len(old_lengths)
        if added is None:
            self._identity = documents.digest(fps)
            super().__init__({}, [], fps, str(root))
            self._set_info(format=FORMAT, remote=root.remote)
            return
        self._identity = added.digest_of(-1)
        fields = {name: column.field for name, column in added.columns.items()}
        super().__init__(fields, np.concatenate([old_lengths, added.lengths]), fps, str(root))
        if converted is None:
            self._set_info(format=FORMAT, remote=root.remote, splits={})
        else:
            self.source_info = converted.source_info
            self._identity += converted._identity
        shards = np.split(np.arange(self._first_added, len(self._lengths)), added.first_episodes[1:-1])
        self._set_info(
            splits=_splits_with(self.source_info.splits, shards),
            lost={**self.source_info.lost, **self._lost(added)},
        )

    def __reduce__(self) -> tuple[Any, ...]:
        count = len(self._lengths) - self._first_added
        return reopen, (str(self._root), self._identity, open_store, self._root, self._listing, count)

    def _lost(self, added: Added) -> dict[int, str]:
        """The episodes whose records are not all there."""
        lost = {}
        ends = added.entries["records_end"]
        for number, stop in enumerate(added.first_episodes[1:].tolist()):
            name = log.records_name(number)
            entry = self._listing.get(name)
            size = 0 if entry is None else entry.size
            if size < ends[stop - 1]:
                episodes = np.arange(added.first_episodes[number], stop)
                cut_off = episodes[ends[episodes] > size] + self._first_added
                reason = why_lost(self._root / name, int(ends[stop - 1]), entry)
                assert reason is not None
                lost.update(dict.fromkeys(cut_off.tolist(), reason))
        return lost

    @functools.cached_property
    def _all_added(self) -> AddedContents:
        assert self._added is not None
        return AddedContents(self._added, range(len(self._added.first_episodes) - 1))

    @functools.cached_property
    def _added_by_file(self) -> list[AddedContents]:
        assert self._added is not None
        files = range(len(self._added.first_episodes) - 1)
        return [AddedContents(self._added, range(number, number + 1)) for number in files]

    def _has_writers(self) -> bool:
        return True

    def _make_column(self, name: str) -> Column:
        field = self._fields[name]
        parts = [] if self._converted is None else [self._converted._plain_column(name)]
        # A full file of records never changes. As a column of its own, it keeps its cached frames as the store grows.
        for contents in self._added_by_file if field.kind == "image" else [self._all_added]:
            parts.append(columns.BY_ENCODING[contents.stored_fields[name].encoding](contents, name, field))
        if len(parts) == 1:
            return parts[0]
        return _Stretches(parts, starts_of([part.length for part in parts]), self._root.remote)

    def episode_metadata(self, episode: int) -> dict[str, Any]:
        return next(self._metadata_of_episodes(np.array([self._episode_number(episode)])))

    def _metadata_of_episodes(self, episodes: np.ndarray) -> Iterator[dict[str, Any]]:
        for piece in threads.pieces(len(episodes), _EPISODES_AT_ONCE):
            is_added = episodes[piece] >= self._first_added
            old: Iterator[dict[str, Any]] = iter(())
            if self._converted is not None:
                old = self._converted._metadata_of_episodes(episodes[piece][~is_added])
            new = self._added_metadata(episodes[piece][is_added])
            for was_added in is_added.tolist():
                yield without_hidden(next(new)) if was_added else next(old)

    def _added_metadata(self, episodes: np.ndarray) -> Iterator[dict[str, Any]]:
        for piece in threads.pieces(len(episodes), _EPISODES_AT_ONCE):
            assert self._added is not None
            yield from self._added.metadata(episodes[piece] - self._first_added)

    def _all_metadata(self, episode: int) -> dict[str, Any]:
        episode = self._episode_number(episode)
        if self._converted is not None and episode < self._first_added:
            return self._converted._all_metadata(episode)
        (lasting_id,) = self._lasting_ids([episode])
        return next(self._added_metadata(np.array([episode]))) | {lasting_ids.STORED_ID: lasting_id}

    def metadata_column(self, key: str) -> list[Any]:
        values = [] if self._converted is None else self._converted.metadata_column(key)
        episodes = np.arange(self._first_added, len(self._lengths))
        if key == lasting_ids.STORED_ID:
            return values + self._lasting_ids(episodes.tolist())
        return values + [metadata.get(key) for metadata in self._added_metadata(episodes)]

    def _lasting_ids(self, episodes: Sequence[int]) -> list[str]:
        wanted = np.array(episodes, np.int64)
        is_added = wanted >= self._first_added
        ids = np.empty(len(wanted), object)
        if self._converted is not None and not is_added.all():
            ids[~is_added] = lasting_ids.ids_of(self._converted, wanted[~is_added])
        if self._added is not None:
            ids[is_added] = self._added.lasting_ids(wanted[is_added] - self._first_added)
        return ids.tolist()

    def _recording_numbers(self) -> np.ndarray:
        numbers = super()._recording_numbers()
        if self._converted is not None:
            numbers[: self._first_added] = self._converted._recording_numbers()
        return numbers


def _splits_with(old: Mapping[str, Sequence[np.ndarray]], added: list[np.ndarray]) -> dict[str, Sequence[np.ndarray]]:
    """Added episodes come last in `all`, and in the split that is opened by default."""
    splits = dict(old)
    default = next(iter(old)) if len(old) == 1 else "train"
    splits[default] = [*old.get(default, []), *added]
    if "all" in old:
        splits["all"] = [*old["all"], *added]
    elif len(old) > 1:  # `all` would be one split after another, and so have the added episodes in its middle.
        whole = [shard for shards in old.values() for shard in shards]
        if (np.diff(np.concatenate(whole)) == 1).all():
            splits["all"] = [*whole, *added]
    return splits
