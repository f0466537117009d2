"""The source over a store: a converted dataset, or RLDS shards with their index."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot import threads
from grain_robot.formats.reopening import reopen
from grain_robot.formats.store import columns
from grain_robot.formats.store.contents import Contents
from grain_robot.formats.store.manifest import MANIFEST
from grain_robot.sources import lasting_ids
from grain_robot.sources.column import Column
from grain_robot.sources.composed import StoredSource
from grain_robot.sources.info import NotThere
from grain_robot.storage import documents
from grain_robot.storage.location import Entry, Location

_EPISODES_AT_ONCE = 1024
FORMAT = "ArrayRecord store"


def open_converted(
    root: Location, listing: Mapping[str, Entry] | None = None, manifest: dict[str, Any] | None = None
) -> "StoreSource":
    """Opens a store without its added episodes.

    A worker passes its parent's listing, so that a shard changed since is not called damaged.
    """
    contents = Contents(root, root, manifest)
    source = StoreSource(contents)
    contents.listing = listing or root.entries([*(shard["file"] for shard in contents.shards), MANIFEST])
    lost = dict(source.source_info.lost)
    for number, shard in enumerate(contents.shards):
        if reason := why_lost(root / shard["file"], shard["size"], contents.listing.get(shard["file"])):
            lost.update(dict.fromkeys(range(*contents.first_episodes[number : number + 2]), reason))
    source._set_info(lost=lost)
    return source


def why_lost(file: Location, size: int, entry: Entry | None) -> str | None:
    def message(reason: str) -> str:
        return f"Cannot read {file}: {documents.explain(file, ValueError(reason))}."

    if entry is None:
        return NotThere(message("the file is missing"))
    if entry.size > size:
        return NotThere(message(f"it has {entry.size} bytes, not {size}, so it was replaced"))
    return message(f"it has {entry.size} bytes, not {size}") if entry.size < size else None


class StoreSource(StoredSource):
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._root = contents.root
        self._identity = contents.identity
        self._converted_keys: Sequence[str] = contents.metadata_keys
        manifest = contents.manifest
        fields = {name: stored.field for name, stored in contents.stored_fields.items()}
        super().__init__(fields, contents.episode_lengths, manifest["fps"], str(contents.root))
        splits: dict[str, list[np.ndarray]] = {}
        for number, shard in enumerate(contents.shards):
            splits.setdefault(shard["split"], []).append(np.arange(*contents.first_episodes[number : number + 2]))
        subsets = {name: [np.array(episodes, np.int64)] for name, episodes in manifest.get("subsets", {}).items()}
        self._set_info(
            format=FORMAT,
            remote=contents.root.remote,
            splits=subsets | splits,
            named_only=frozenset(manifest.get("named_only", [])),
            dimension_names={name: tuple(names) for name, names in manifest.get("dimension_names", {}).items()},
            videos=frozenset(manifest.get("videos", [])),
            lost={int(episode): reason for episode, reason in manifest.get("lost", {}).items()},
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (str(self._root), self._identity, open_converted, self._root, self._contents.listing)

    def _make_column(self, name: str) -> Column:
        encoding = self._contents.stored_fields[name].encoding
        return columns.BY_ENCODING[encoding](self._contents, name, self._fields[name])

    def episode_metadata(self, episode: int) -> dict[str, Any]:
        return next(self._metadata_of_episodes(np.array([self._episode_number(episode)])))

    def _metadata_of_episodes(self, episodes: np.ndarray) -> Iterator[dict[str, Any]]:
        keys = [key for key in self._contents.metadata_keys if not key.startswith("_")]
        for piece in threads.pieces(len(episodes), _EPISODES_AT_ONCE):
            yield from self._metadata(episodes[piece], keys)

    def _all_metadata(self, episode: int) -> dict[str, Any]:
        return self._metadata(np.array([self._episode_number(episode)]), self._contents.metadata_keys)[0]

    def _metadata(self, episodes: np.ndarray, keys: Iterable[str]) -> list[dict[str, Any]]:
        found: dict[int, dict[str, Any]] = {episode: {} for episode in episodes.tolist()}
        for key in keys:
            for episode, value in self._contents.metadata(key, episodes).items():
                found[episode][key] = value
        return [found[episode] for episode in episodes.tolist()]

    def metadata_column(self, key: str) -> list[Any]:
        count = len(self._lengths)
        found = self._contents.metadata(key, np.arange(count)) if key in self._contents.metadata_keys else {}
        return [found.get(episode) for episode in range(count)]

    def _recording_numbers(self) -> np.ndarray:
        if lasting_ids.PART not in self._contents.metadata_keys:
            return super()._recording_numbers()
        recordings = [lasting_ids.of_recording(lasting_id) for lasting_id in lasting_ids.ids_of(self)]
        return np.unique(recordings, return_inverse=True)[1]

    def _episode_facts(self) -> list[lasting_ids.Facts]:
        episodes = np.arange(len(self._lengths))
        found: list[dict[str, Any]] = [{} for _ in episodes]
        for key in set(self._contents.metadata_keys).intersection(lasting_ids.FACT_KEYS):
            for episode, value in self._contents.metadata(key, episodes).items():
                found[episode][key] = value
        return [lasting_ids.facts_in(metadata) for metadata in found]
