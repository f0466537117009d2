"""The columns of `meta/episodes` that no shard writes: each episode's place, lasting id, splits and metadata."""

import logging
from typing import Any

import numpy as np

from grain_robot.errors import abridged
from grain_robot.exporting.lerobot.plan import Plan, as_json
from grain_robot.sources import lasting_ids
from grain_robot.sources.parquet import pa

_log = logging.getLogger("grain_robot")
_LEROBOTS_KEYS = ("episode_index", "length", "tasks", "dataset_from_index", "dataset_to_index")


def episode_columns(plan: Plan) -> dict[str, Any]:
    count = len(plan.episodes)
    columns = {
        "episode_index": pa.array(np.arange(count)),
        "length": pa.array(np.diff(plan.starts)),
        "dataset_from_index": pa.array(plan.starts[:-1]),
        "dataset_to_index": pa.array(plan.starts[1:]),
        "meta/episodes/chunk_index": pa.array(np.zeros(count, np.int64)),
        "meta/episodes/file_index": pa.array(np.zeros(count, np.int64)),
        lasting_ids.STORED_ID: pa.array(lasting_ids.ids_of(plan.source, plan.episodes), pa.string()),
    }
    metadata = list(plan.source._metadata_of_episodes(plan.episodes))
    keys: dict[str, object] = {}
    for entries in metadata:
        keys.update(entries)
    for key in keys:
        if key.startswith("_") or (plan.is_lerobot and key in _LEROBOTS_KEYS):
            continue
        name = key.replace("/", ".")
        while name in columns or name in _LEROBOTS_KEYS:
            name = f"source.{name}"
        columns[name] = _column([entries.get(key) for entries in metadata])
    members = _members_of_splits(plan)
    if _ranges(members) is None:
        names: list[list[str]] = [[] for _ in range(count)]
        for split, episodes in members.items():
            for episode in episodes.tolist():
                names[episode].append(split)
        columns.setdefault("splits", pa.array(names, pa.list_(pa.string())))
    return columns


def splits_of(plan: Plan) -> dict[str, str]:
    """The entry `splits` of `meta/info.json`."""
    members = _members_of_splits(plan)
    ranges = _ranges(members)
    if len(members) > 1:
        where = "meta/info.json" if ranges else "each episode's metadata `splits`"
        _log.warning(
            "The splits %s are noted in %s, but lerobot trains on all episodes. To give it one split, convert "
            "gr.open_source(path, split).",
            abridged(members),
            where,
        )
    return ranges if ranges and len(ranges) > 1 else {"train": f"0:{len(plan.episodes)}"}


def _members_of_splits(plan: Plan) -> dict[str, np.ndarray]:
    """Each split's episodes, by their numbers in the export."""
    members = {}
    for split, shards in plan.source.source_info.splits.items():
        episodes = np.flatnonzero(np.isin(plan.episodes, np.concatenate([np.zeros(0, np.int64), *shards])))
        if split != "all" and len(episodes):
            members[split] = episodes
    return members


def _ranges(members: dict[str, np.ndarray]) -> dict[str, str] | None:
    """None if a split is no range of episodes, or shares one with another."""
    if any(episodes[-1] - episodes[0] >= len(episodes) for episodes in members.values()):
        return None
    listed = np.concatenate([np.zeros(0, np.int64), *members.values()])
    if len(np.unique(listed)) < len(listed):
        return None
    return {split: f"{episodes[0]}:{episodes[-1] + 1}" for split, episodes in members.items()}


def _column(values: list[Any]) -> Any:
    """Values that have no one type in parquet, such as dicts, become JSON text."""
    plain = [value.tolist() if isinstance(value, np.ndarray | np.generic) else value for value in values]
    try:
        array = pa.array(plain)
        if "struct" not in str(array.type):
            return array
    except (pa.ArrowException, OverflowError, UnicodeError):
        pass
    return pa.array([None if value is None else as_json(value) for value in plain], pa.string())
