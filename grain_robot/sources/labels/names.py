"""How a user's table or file names episodes: by their metadata, or by their numbers."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from grain_robot.errors import ConfigError, DatasetError, abridged, unknown
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.labels.cells import tidied
from grain_robot.sources.lasting_ids import LASTING_ID, as_name, facts_in, ids_of, is_lerobots

BY_NUMBER = "episode"
TELLING_APART = (
    "Give `on` a list of keys that together tell the episodes apart, such as ['dataset_index', 'episode_index'] or "
    f"['file', 'name'], or name them by {LASTING_ID!r}"
)
_EPISODE_KEYS = frozenset(["name", "episode_index", "episode_id"])
_FILE_KEYS = frozenset(["file", "file_path"])


def metadata_values(source: EpisodeSource, key: str) -> list[Any]:
    """One value for each episode; None for one that lacks it."""
    values = source.metadata_column(key)
    if all(value is None for value in values):
        known = [name for name in source.episode_metadata(0) if name != key]
        raise ConfigError(f"{source.source_info.name}: {unknown('episode metadata', key, known)}")
    return values


def episode_keys(source: EpisodeSource, on: Sequence[str]) -> list[list[Any]]:
    """For each key in `on`, its value in each episode."""
    columns: list[list[Any]] = []
    for key in on:
        if key == BY_NUMBER:
            columns.append(_episode_column(source, stands_alone=len(on) == 1))
        elif key == LASTING_ID:
            columns.append([lasting_id or None for lasting_id in ids_of(source)])
        else:
            try:
                columns.append(metadata_values(source, key))
            except ConfigError as error:
                raise ConfigError(
                    f"{error} Give `on` one of those, {LASTING_ID!r}, or {BY_NUMBER!r} to name episodes by their "
                    "numbers. A table's column must have the same name."
                ) from error
    return columns


def _episode_column(source: EpisodeSource, stands_alone: bool) -> list[Any]:
    """The episodes' places. Their metadata may have a key of that name too, as `take_{episode}.h5` gives it.

    Beside other keys, that one is meant, since a place needs no other. Alone, either could be.
    """
    places = list(range(len(source.episode_lengths)))
    if BY_NUMBER not in _first_metadata(source):
        return places
    texts = [as_name(value) for value in source.metadata_column(BY_NUMBER)]
    own = [int(text) if text.isdecimal() else text for text in texts]  # A table's 007 is read as 7.
    if stands_alone and own != places:
        place = next(place for place in places if own[place] != place)
        raise ConfigError(
            f"on={BY_NUMBER!r} could mean two things in {source.source_info.name}: the episode with the number {place} "
            f"has the metadata {BY_NUMBER}={texts[place]!r}. Name episodes by another key, such as 'file' or "
            f"{LASTING_ID!r}. If the metadata is a part of `files`, you can call that part and the column {{take}}."
        )
    return own


def _first_metadata(source: EpisodeSource) -> dict[str, Any]:
    """Empty if it cannot be read, as the run may leave that episode out."""
    try:
        return source.episode_metadata(0) if len(source.episode_lengths) else {}
    except DatasetError:
        return {}


def own_numbers(source: EpisodeSource) -> list[int]:
    """The numbers by which a user chooses episodes: LeRobot's `episode_index`, or else their places.

    A list of datasets has no numbers of its own, so its episodes are numbered through.
    """
    places = list(range(len(source.episode_lengths)))
    if not places or not _has_own_numbers(source):
        return places
    numbers = source.metadata_column("episode_index")
    are_whole = all(isinstance(number, int | np.integer) for number in numbers)
    return [int(number) for number in numbers] if are_whole and len(set(numbers)) == len(places) else places


def numbering(own: Sequence[int]) -> str:
    """Says which numbers a dataset has, for a message that begins with its name."""
    if list(own) == list(range(len(own))):
        return f"has episodes 0 to {len(own) - 1}"
    return (
        f"has no such episode_index. It has {abridged(own)}; the one at the place p is "
        "source.metadata_column('episode_index')[p]"
    )


def _has_own_numbers(source: EpisodeSource) -> bool:
    facts = facts_in(_first_metadata(source))
    return is_lerobots(facts) and "dataset_index" not in facts


def ambiguous_episodes(source: EpisodeSource, on: Sequence[str], keys: Sequence[Sequence[Any]]) -> set[int]:
    """The episodes whose name is meant for one episode or one file, but which share it with another.

    A value that describes a group, such as an operator or a task, may be shared.
    """
    having: dict[tuple[str, ...], list[int]] = collections.defaultdict(list)
    for episode, values in enumerate(zip(*keys, strict=True)):
        if all(value is not None for value in values):
            having[tuple(tidied(as_name(value)) for value in values)].append(episode)
    shared = [episodes for episodes in having.values() if len(episodes) > 1]
    if not shared or LASTING_ID in on:
        return set()
    datasets = source.metadata_column("dataset_index")
    is_of_episodes = not _EPISODE_KEYS.isdisjoint(on)
    if not is_of_episodes and _FILE_KEYS.isdisjoint(on) and not _counts_in_each_dataset(shared, datasets):
        return set()
    paths = source.metadata_column("dataset")
    found = set()
    for episodes in shared:
        # A dataset that is listed twice has the same episodes twice, and one row serves both.
        is_in_several = len({paths[episode] for episode in episodes}) > 1
        is_repeated_inside = len({datasets[episode] for episode in episodes}) < len(episodes)
        if is_repeated_inside:
            is_ambiguous = is_in_several or is_of_episodes
        else:
            is_ambiguous = is_in_several or len(set(ids_of(source, episodes))) > 1
        if is_ambiguous:
            found.update(episodes)
    return found


def _counts_in_each_dataset(shared: Sequence[Sequence[int]], datasets: Sequence[Any]) -> bool:
    """Whether each dataset of a list has several episodes, and gives each of them another value."""
    if min(collections.Counter(datasets).values()) < 2:
        return False
    return all(len({datasets[episode] for episode in episodes}) == len(episodes) for episodes in shared)
