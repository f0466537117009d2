"""Splits and slices: some of a source's episodes, numbered from 0."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from grain_robot.core.rows import expand, starts_of
from grain_robot.errors import ConfigError, abridged, describe, unknown
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.many.source import ManySource
from grain_robot.sources.views import SourceView


def split_names(split: str | None, known: list[str], dataset: object) -> list[str]:
    """The splits that an expression such as `train[:90%]+val` draws on."""
    if split is None:
        if "train" not in known and len(known) != 1:
            raise ConfigError(f"{dataset} has no split 'train'. Pass split= one of {known}.")
        return ["train"] if "train" in known else known
    if not isinstance(split, str):
        raise ConfigError(f"split must be text such as 'train[:90%]', not {split!r}.")
    names = []
    for part in split.split("+"):
        name = part.partition("[")[0].strip()
        if name != "all" and name not in known:
            raise ConfigError(f"{dataset}: {unknown('split', name, known)}")
        names += known if name == "all" and name not in known else [name]
    return names


def stored_splits(source: EpisodeSource) -> Mapping[str, Sequence[np.ndarray]]:
    """The splits that hold each episode once. If a source has a split `all`, its others only choose from that one."""
    splits = source.source_info.splits
    is_whole = "all" in splits and np.array_equal(np.concatenate(splits["all"]), np.arange(len(source.episode_lengths)))
    return {"all": splits["all"]} if is_whole else splits


def episodes_of_split(source: EpisodeSource, split: str | None) -> np.ndarray:
    names = split_names(split, list(source.source_info.splits), source.source_info.name)
    if split is None and isinstance(source, ManySource) and (left_out := source.without_split(names[0])):
        raise ConfigError(
            f"{abridged(left_out)} has no split {names[0]!r}, unlike the others in the list. Pass split='all' to use "
            f"every episode, or split={names[0]!r} to leave it out."
        )
    if split is not None and "[" in split:
        shards = _sliced_by_recording(source, split)
    else:
        shards = [shard for name in names for shard in source.source_info.splits[name]]
    episodes = np.concatenate([np.zeros(0, np.int64), *shards])
    if not len(episodes) and len(source.episode_lengths):  # A store that is still empty has empty splits.
        raise ConfigError(f"{source.source_info.name}: the split {split or names[0]!r} holds no episodes.")
    return episodes


def select_split(source: EpisodeSource, split: str | None) -> EpisodeSource:
    episodes = episodes_of_split(source, split)
    if np.array_equal(episodes, np.arange(len(source.episode_lengths))) and len(source.source_info.splits) == 1:
        return source
    return SourceView(source, episodes)


def first_parts(source: EpisodeSource) -> np.ndarray:
    """For each episode, the first that is a part of the same recording. Most episodes are their own."""
    _, firsts, inverse = np.unique(source._recording_numbers(), return_index=True, return_inverse=True)
    return firsts[inverse]


def _sliced_by_recording(source: EpisodeSource, split: str) -> list[np.ndarray]:
    """A slice counts recordings, and takes all the parts of each."""
    firsts = first_parts(source)
    splits = {}
    for name, shards in source.source_info.splits.items():
        splits[name] = [shard[firsts[shard] == shard] for shard in shards]
    by_recording = np.argsort(firsts, kind="stable")
    counts = np.bincount(firsts, minlength=len(firsts))
    starts = starts_of(counts)
    return [by_recording[expand(starts[shard], counts[shard])] for shard in _sliced(source, splits, split)]


def _sliced(source: EpisodeSource, shards_of: Mapping[str, Sequence[np.ndarray]], split: str) -> list[np.ndarray]:
    # TFDS defines this syntax and its rounding. It takes a second to import, so only slices do.
    try:
        from tensorflow_datasets.core import naming, splits
    except ImportError as error:
        raise ConfigError(
            f"The slice {split!r} needs tensorflow_datasets, which cannot be imported ({error}). With protobuf 4, as "
            "openpi has it, install tensorflow-metadata==1.17.1."
        ) from error

    # TFDS is strict about names, and keeps `all` for itself, so some splits get another name there.
    known = dict(shards_of)
    if "all" not in known:
        known["all"] = [shard for shards in known.values() for shard in shards]
    aliases = {name: f"{name}_" if name == "all" else re.sub(r"\W", "_", name, flags=re.ASCII) for name in known}
    parts = [part.partition("[") for part in split.split("+")]
    renamed = "+".join(aliases.get(name.strip(), name) + bracket + rest for name, bracket, rest in parts)
    infos = []
    shards: dict[str, np.ndarray] = {}
    for name, episodes in known.items():
        alias = aliases[name]
        template = naming.ShardedFileTemplate(data_dir=".", dataset_name="data", split=alias, filetype_suffix="shard")
        infos.append(splits.SplitInfo(alias, [len(shard) for shard in episodes], 0, filename_template=template))
        shards.update(zip(infos[-1].filenames, episodes, strict=True))
    try:
        reads = splits.SplitDict(infos)[re.sub(r"\s", "", renamed)].file_instructions
    except (ValueError, AssertionError, KeyError) as error:
        raise ConfigError(f"{source.source_info.name}: cannot use the split {split!r}: {describe(error)}.") from error
    return [shards[read.basename()][read.skip :][: None if read.take < 0 else read.take] for read in reads]
