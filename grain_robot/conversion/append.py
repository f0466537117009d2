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
from grain_robot.errors import ConfigError, DatasetError, abridged
from grain_robot.sources import access
from grain_robot.sources.identity import evenly_spaced
from grain_robot.sources.rows import block_of, groups, starts_of
from grain_robot.sources.scan import Episode, SourceScan
from grain_robot.sources.splits import stored_splits
from grain_robot.sources.store import manifest
from grain_robot.sources.store.manifest import RECORD_ENCODINGS, TABLES
from grain_robot.sources.store.parts import PartWriter
from grain_robot.sources.store.source import StoreSource
from grain_robot.sources.store.values import encode_values
from grain_robot.storage import documents

_MOST_COMPARED = 64  # episodes of each split
_APPENDED_FILE = re.compile(r".+-\d{5}-[0-9a-f]{8}\.array_record|tables(-[0-9a-f]{8})?\.bin")


def appending(job: Job) -> Job:
    """The job that adds what the destination lacks. Refuses a source that does not begin with the store's episodes."""
    base = manifest.read_manifest(job.destination)
    store = StoreSource(job.destination, job.destination)
    _require_same_fields(job, base)
    splits = stored_splits(store)
    counts = {split: sum(map(len, shards)) for split, shards in splits.items()}
    for split, shards in splits.items():
        if (problem := next(_differences(job, split, store, np.concatenate(shards)), None)) is not None:
            raise ConfigError(
                f"Cannot append {job.scan.name} to {job.destination}: in the split {split!r}, {problem}. The source "
                "must have the store's episodes first, unchanged, and the new ones after them. Otherwise convert it "
                "into a new folder."
            )
    stored = [min(max(counts.get(each.split, 0) - each.first, 0), each.episodes) for each in job.scan.shards]
    return dataclasses.replace(job, base=base, stored=stored, signature=documents.digest([base, job.signature]))


def _require_same_fields(job: Job, base: dict[str, Any]) -> None:
    old = {name: manifest.Column.from_json(each) for name, each in base["fields"].items()}
    problems = [
        f"{name!r} is {old[name].field if name in old else 'absent'} there, and would be "
        f"{job.columns[name].field if name in job.columns else 'absent'}"
        for name in sorted({*old, *job.columns})
        if name not in old or name not in job.columns or old[name].field != job.columns[name].field
    ]
    if base["fps"] != job.scan.fps:
        problems.append(f"the frame rate is {base['fps']} there, and would be {job.scan.fps}")
    if not problems and (other := [name for name in old if old[name] != job.columns[name]]):
        problems.append(f"{other[0]!r} is stored in another way there, as it was converted from another format")
    if problems:
        raise ConfigError(
            f"Cannot append {job.scan.name} to {job.destination}: {abridged(problems)}. Give the same image_size and "
            "fields as when it was converted."
        )


def _differences(job: Job, split: str, store: StoreSource, episodes: np.ndarray) -> Iterator[str]:
    """Compares all lengths if that costs no read, and the numbers, text and metadata of some episodes."""
    scan = job.scan
    shards = [number for number, shard in enumerate(scan.shards) if shard.split == split]
    firsts = starts_of([scan.shards[shard].episodes for shard in shards])
    if firsts[-1] < len(episodes):
        yield f"the store has {len(episodes)} episodes and the source {firsts[-1]}"
        return
    numbers = np.union1d(evenly_spaced(len(episodes), _MOST_COMPARED), np.arange(len(episodes))[-1:])
    if isinstance(scan, SourceScan) and len(episodes):
        lengths = scan.source.episode_lengths[np.concatenate(access.info_of(scan.source).splits[split])]
        numbers = np.union1d(numbers, np.flatnonzero(lengths[: len(episodes)] != store.episode_lengths[episodes])[:1])
    for place, where in groups(block_of(firsts, numbers)):
        found = scan.episodes(shards[place], (numbers[where] - firsts[place]).tolist())
        for number, episode in zip(numbers[where].tolist(), found, strict=True):
            try:
                if isinstance(episode, DatasetError):
                    raise episode
                yield from (f"episode {number} {each}" for each in _changes(job, episode, store, int(episodes[number])))
            except DatasetError:
                continue  # An old episode that has since been damaged is not needed again.


def _changes(job: Job, episode: Episode, store: StoreSource, number: int) -> Iterator[str]:
    if episode.length != store.episode_lengths[number]:
        yield f"had {store.episode_lengths[number]} steps and has {episode.length}"
    metadata = episode.metadata()
    for key, value in store.episode_metadata(number).items():
        if encode_values(value) != encode_values(metadata.get(key)):
            yield f"has another {key!r}"
    for name, column in job.columns.items():
        if episode.length and column.encoding in ("numbers", "text"):
            old = store.episode(number, [name])[name]
            if not np.array_equal(old, episode.values(name), equal_nan=old.dtype.kind == "f"):
                yield f"holds other values of {name!r}"


def write_old_part(job: Job, file: pathlib.Path) -> list[int]:
    """Writes the store's tables as a part, to be merged with the new ones. Returns its episodes' lengths."""
    store = StoreSource(job.destination, job.destination)
    with file.open("wb") as stream:
        part = PartWriter(stream, job.columns)
        for episode, length in enumerate(store.episode_lengths.tolist()):
            rows = access.episode_rows(store, episode)
            values = {
                name: store._cells(name, rows) if column.encoding in RECORD_ENCODINGS else store.read(name, rows)
                for name, column in job.columns.items()
            }
            part.add(length, store._all_metadata(episode), values)
    return part.lengths


def delete_leftovers(job: Job) -> None:
    """Deletes what killed appends left, and all old tables but the last, which a run may still be reading."""
    assert job.base is not None
    content = manifest.read_manifest(job.destination)
    used = {each["tables"].get("file", TABLES) for each in (content, job.base)} | {e["file"] for e in content["shards"]}
    for name in job.destination.files():
        if _APPENDED_FILE.fullmatch(name) and name not in used:
            (job.destination / name).delete()
