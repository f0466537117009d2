"""Adds a dataset's new episodes to the store that was converted from it.

Nothing that the old manifest names is written to. The new shards and the new tables get new names, and the manifest is
replaced last, in one step. So the store is whole at every moment.
"""

import dataclasses
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from grain_robot.conversion.job import Job
from grain_robot.core.rows import block_of, groups, starts_of
from grain_robot.errors import ConfigError, DatasetError, abridged
from grain_robot.formats.scan import Episode, SourceScan
from grain_robot.formats.store import log, manifest
from grain_robot.formats.store.contents import Contents
from grain_robot.formats.store.manifest import RECORD_ENCODINGS, TABLES
from grain_robot.formats.store.parts import PartWriter
from grain_robot.formats.store.source import StoreSource
from grain_robot.formats.store.values import encode_values
from grain_robot.sources import lasting_ids
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.identity import evenly_spaced
from grain_robot.sources.many.dimensions import order_of
from grain_robot.storage import documents

_MOST_COMPARED = 64  # episodes of each split
_PLACE_KEYS = ("dataset", "dataset_index", "file")  # These say where an episode is, and not what it is.
_CUT_KEYS = ("first_step", "part", "truncated")  # All of a source's episodes gain these once any of them is cut.
_WAY_OUT = "Add the new episodes with gr.EpisodeWriter, or convert into a new folder and open a list of both."
_APPENDED_FILE = re.compile(r".+-\d{5}-[0-9a-f]{8}\.array_record|tables(-[0-9a-f]{8})?\.bin")


def appending(job: Job) -> Job:
    """The job that adds what the destination lacks. Refuses a source that does not begin with the store's episodes."""
    base = manifest.read_manifest(job.destination)
    if not manifest.is_converted(base):
        raise ConfigError(
            f"Cannot append {job.scan.name} to {job.destination}, which an EpisodeWriter made. {_WAY_OUT}"
        )
    store = StoreSource(Contents(job.destination, job.destination))
    # A later release may read more of a dataset than the one that wrote the store.
    columns = {
        name: column
        for name, column in job.columns.items()
        if name in base["fields"] or name not in job.scan.named_only
    }
    job = dataclasses.replace(job, columns=columns)
    _require_same_fields(job, base)
    failed = job.scan.subsets.get("failed", ())
    if "failed" not in base.get("subsets", {}) and min(failed, default=np.inf) < len(store.episode_lengths):
        raise ConfigError(
            f"Cannot append {job.scan.name} to {job.destination}: the store trains on episodes that are now in the "
            "split 'failed', and its saved runs could not go on without them. Convert into a new folder."
        )
    job = dataclasses.replace(job, base=base)
    in_store: dict[str, list[int]] = {}
    first = 0
    for entry in old_shards(job):
        in_store.setdefault(entry["split"], []).extend(range(first, first + entry["episodes"]))
        first += entry["episodes"]
    places: dict[int, dict[str, Any]] = {}
    for split, episodes in in_store.items():
        if (problem := next(_differences(job, split, store, np.array(episodes, np.int64), places), None)) is not None:
            raise ConfigError(
                f"Cannot append {job.scan.name} to {job.destination}: in the split {split!r}, {problem}. The source "
                "must have the store's episodes first, unchanged, and the new ones after them. Otherwise convert it "
                "into a new folder."
            )
    stored = []
    for shard in job.scan.shards:
        stored.append(min(max(len(in_store.get(shard.split, [])) - shard.first, 0), shard.episodes))
    signature = documents.digest([base, job.signature, encode_values(places)])
    return dataclasses.replace(job, stored=stored, places=places, signature=signature)


def require_none_added(job: Job) -> None:
    """Added episodes follow the converted ones, so more of those would give them other numbers."""
    if log.has_episodes(job.destination):
        raise ConfigError(
            f"Cannot append {job.scan.name} to {job.destination}: an EpisodeWriter has added episodes to it, which "
            f"must keep their places. {_WAY_OUT}"
        )


def old_shards(job: Job) -> list[dict[str, Any]]:
    """The store's shards. A source that gains its first masks, or loses its last, gives its one split another name."""
    assert job.base is not None
    old_splits = {shard["split"] for shard in job.base["shards"]}
    new_splits = {shard.split for shard in job.scan.shards}
    if len(old_splits) == len(new_splits) == 1 and "all" in old_splits | new_splits:
        return [shard | {"split": job.scan.shards[0].split} for shard in job.base["shards"]]
    return job.base["shards"]


def is_up_to_date(job: Job) -> bool:
    """Whether the store is what converting all of the source would give."""
    assert job.base is not None
    keys = ("subsets", "named_only", "dimension_names", "tick_rules")
    description = {key: job.base[key] for key in keys if key in job.base}
    is_described_alike = description == job.description and old_shards(job) == job.base["shards"]
    return is_described_alike and not job.shards and not job.places


def _require_same_fields(job: Job, base: dict[str, Any]) -> None:
    old = {name: manifest.StoredField.from_json(entry) for name, entry in base["fields"].items()}
    problems = [
        f"{name!r} is {old[name].field if name in old else 'absent'} there, and would be "
        f"{job.columns[name].field if name in job.columns else 'absent'}"
        for name in sorted({*old, *job.columns})
        if name not in old or name not in job.columns or old[name].field != job.columns[name].field
    ]
    if base["fps"] != job.scan.fps and (base["fps"] is not None or job.tick_rules):
        problems.append(f"the frame rate is {base['fps']} there, and would be {job.scan.fps}")
    rules = job.tick_rules
    for name in old:
        old_rules = base.get("tick_rules", {}).get(name, ["its stored steps"])
        new_rules = rules.get(name, ["its stored steps"])
        if name in job.columns and old_rules != new_rules:
            problems.append(f"{name!r} was taken by {abridged(old_rules)} there, and would be by {abridged(new_rules)}")
    if not problems and (other := [name for name in old if old[name] != job.columns[name]]):
        reason = "is stored in another way there, as it was converted from another format"
        if old[other[0]].is_bgr != job.columns[other[0]].is_bgr:
            reason = (
                "has red and blue the other way there. If the store's are wrong, convert again, or else give channels"
            )
        problems.append(f"{other[0]!r} {reason}")
    if problems:
        raise ConfigError(
            f"Cannot append {job.scan.name} to {job.destination}: {abridged(problems)}. Give the same image_size and "
            "fields as when it was converted."
        )
    for name, old_names in base.get("dimension_names", {}).items():
        names = job.scan.dimension_names.get(name, old_names)
        if order_of(names, old_names) != list(range(len(old_names))):
            raise ConfigError(
                f"Cannot append {job.scan.name} to {job.destination}: the dimensions of {name!r} are "
                f"{tuple(old_names)} there, and would be {tuple(names)}. Convert it into a new folder."
            )


def _differences(
    job: Job, split: str, store: StoreSource, episodes: np.ndarray, places: dict[int, dict[str, Any]]
) -> Iterator[str]:
    """Compares all that costs no read of steps, and the numbers and text of some episodes. Fills in `places`."""
    scan = job.scan
    shards = [number for number, shard in enumerate(scan.shards) if shard.split == split]
    count = sum(scan.shards[shard].episodes for shard in shards)
    if count < len(episodes):
        yield f"the store has {len(episodes)} episodes and the source {count}"
        return
    if isinstance(scan, SourceScan):
        in_source = [int(episode) for shard in shards for episode in scan.members(shard)]
        pairs = list(zip(episodes.tolist(), in_source, strict=False))
        yield from _changed_outlines(scan.source, store, pairs, places)
        yield from _changed_samples(job, shards, store, episodes)
        stored_ids = store.metadata_column(lasting_ids.STORED_ID)
        for number, (old, new) in enumerate(pairs):
            if stored_ids[old] and job.ids[new] and stored_ids[old] != job.ids[new]:
                yield f"episode {number} is another episode, or holds other actions"
    else:
        yield from _changed_samples(job, shards, store, episodes)


def _changed_outlines(
    source: EpisodeSource, store: StoreSource, pairs: list[tuple[int, int]], places: dict[int, dict[str, Any]]
) -> Iterator[str]:
    """`pairs` are each episode's numbers in the store and in the source."""
    for number, (old, new) in enumerate(pairs):
        if new in source.source_info.lost:  # An old episode that has since been damaged is not needed again.
            continue
        try:
            metadata = source.episode_metadata(new)
        except DatasetError:
            continue
        old_metadata = store.episode_metadata(old)
        for change in _changed_outline(store, old, old_metadata, int(source.episode_lengths[new]), metadata):
            yield f"episode {number} {change}"
        gained = _gained_by_a_cut(old_metadata, metadata)
        if gained or encode_values(_place_in(metadata)) != encode_values(_place_in(old_metadata)):
            places[old] = _place_in(metadata) | gained


def _changed_samples(job: Job, shards: list[int], store: StoreSource, episodes: np.ndarray) -> Iterator[str]:
    scan = job.scan
    firsts = starts_of([scan.shards[shard].episodes for shard in shards])
    numbers = np.union1d(evenly_spaced(len(episodes), _MOST_COMPARED), np.arange(len(episodes))[-1:])
    for place, where in groups(block_of(firsts, numbers)):
        found = scan.episodes(shards[place], (numbers[where] - firsts[place]).tolist())
        for number, episode in zip(numbers[where].tolist(), found, strict=True):
            try:
                if isinstance(episode, DatasetError):
                    raise episode
                yield from (
                    f"episode {number} {change}" for change in _changes(job, episode, store, int(episodes[number]))
                )
            except DatasetError:
                continue  # An old episode that has since been damaged is not needed again.


def _changes(job: Job, episode: Episode, store: StoreSource, number: int) -> Iterator[str]:
    yield from _changed_outline(store, number, store.episode_metadata(number), episode.length, episode.metadata())
    for name, column in job.columns.items():
        if episode.length and column.encoding in ("numbers", "text"):
            old = store.episode(number, [name])[name]
            if not np.array_equal(old, episode.values(name), equal_nan=old.dtype.kind == "f"):
                yield f"holds other values of {name!r}"


def _changed_outline(
    store: StoreSource, number: int, old_metadata: dict[str, Any], length: int, metadata: dict[str, Any]
) -> Iterator[str]:
    if length != store.episode_lengths[number]:
        yield f"had {store.episode_lengths[number]} steps and has {length}"
    for key in sorted({*old_metadata, *metadata}.difference(_PLACE_KEYS, _gained_by_a_cut(old_metadata, metadata))):
        if "/" in key and key not in old_metadata:  # Earlier releases did not store the attributes of inner groups.
            continue
        if not key.startswith("_") and encode_values(old_metadata.get(key)) != encode_values(metadata.get(key)):
            yield f"has another {key!r}"


def _gained_by_a_cut(old_metadata: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
    """The new keys that only say that this episode is whole."""
    new_keys = [key for key in _CUT_KEYS if key in metadata and key not in old_metadata]
    return {key: metadata[key] for key in new_keys if np.array_equal(metadata[key], 0)}


def _place_in(metadata: dict[str, Any]) -> dict[str, Any]:
    return {key: metadata[key] for key in _PLACE_KEYS if key in metadata}


def write_old_part(job: Job, file: pathlib.Path) -> list[int]:
    """Writes the store's tables as a part, to be merged with the new ones. Returns its episodes' lengths."""
    store = StoreSource(Contents(job.destination, job.destination))
    with file.open("wb") as stream:
        part = PartWriter(stream, job.columns)
        for episode, length in enumerate(store.episode_lengths.tolist()):
            rows = store._rows_of_episode(episode)
            values = {}
            for name, column in job.columns.items():
                if column.encoding in RECORD_ENCODINGS:
                    with store._wording_faults(name, rows):
                        values[name] = store._contents.cells(name, rows)
                else:
                    values[name] = store.read(name, rows)
            metadata = store._all_metadata(episode)
            if episode in job.places:
                metadata = {key: value for key, value in metadata.items() if key not in _PLACE_KEYS}
            part.add(length, metadata | job.places.get(episode, {}), values)
    return part.lengths


def delete_leftovers(job: Job) -> None:
    """Deletes what killed appends left, and all old tables but the last, which a run may still be reading."""
    assert job.base is not None
    content = manifest.read_manifest(job.destination)
    used = {version["tables"].get("file", TABLES) for version in (content, job.base)}
    used.update(shard["file"] for shard in content["shards"])
    for name in job.destination.files():
        if _APPENDED_FILE.fullmatch(name) and name not in used:
            (job.destination / name).delete()
