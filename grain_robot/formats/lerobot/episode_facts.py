"""What `meta/` says that tells episodes apart, so that their lasting ids need no table to be read or fetched."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from grain_robot.core.field import Field
from grain_robot.errors import MALFORMED, DatasetError
from grain_robot.formats.lerobot.meta import Meta
from grain_robot.sources import lasting_ids, parquet
from grain_robot.storage import documents

_STATISTICS = ("min", "max", "count")


def episode_facts(meta: Meta, fields: Mapping[str, Field]) -> list[lasting_ids.Facts]:
    telling = {name: fields[name] for name in lasting_ids.telling_fields(fields)}
    # v2.0 has no statistics of episodes. If its pictures are in its tables, fetching those would fetch all of it.
    has_stills = any(feature["dtype"] == "image" for feature in meta.features.values())
    is_name_only = has_stills and meta.version.endswith("2.0")
    statistics = {}
    with contextlib.suppress(DatasetError, OSError, *MALFORMED):  # The tables give the same ids, only more slowly.
        statistics = _v3_statistics(meta, telling) if meta.v3 else _v2_statistics(meta)
    found: list[lasting_ids.Facts] = []
    for record, index, length in zip(meta.episodes, meta.indices.tolist(), meta.lengths.tolist(), strict=True):
        facts: dict[str, Any] = {"episode_index": index, "length": length}
        if isinstance(noted := record.get(lasting_ids.STORED_ID), str):  # An export keeps its source's ids.
            facts[lasting_ids.STORED_ID] = noted
        elif is_name_only:
            facts[lasting_ids.NAME_ONLY] = True
        elif bounds := _bounds(statistics.get(index, {}), telling, length):
            facts[lasting_ids.BOUNDS] = bounds
        found.append(facts)
    return found


def _v2_statistics(meta: Meta) -> dict[int, Any]:
    records = documents.read_json_lines(meta.root / "meta/episodes_stats.jsonl")
    return {int(record["episode_index"]): record["stats"] for record in records}


def _v3_statistics(meta: Meta, telling: Mapping[str, Field]) -> dict[int, Any]:
    columns = ["episode_index"]
    for name in telling:
        columns += [f"stats/{name}/{kind}" for kind in _STATISTICS]
    found: dict[int, Any] = {}
    for file in meta.snapshot.glob(meta.episodes_file, "*/*.parquet"):
        with parquet.opened(meta.snapshot, (meta.episodes_file / file).path) as table:
            records = parquet.columns(table, columns).to_pylist()
        for record in records:
            by_field = {}
            for name in telling:
                by_field[name] = {kind: record[f"stats/{name}/{kind}"] for kind in _STATISTICS}
            found[int(record["episode_index"])] = by_field
    return found


def _bounds(statistics: Any, telling: Mapping[str, Field], length: int) -> list[np.ndarray]:
    """Empty if the statistics are absent, are of other steps than the episode has, or do not tell episodes apart."""
    bounds = []
    try:
        for name, field in telling.items():
            if np.ravel(statistics[name]["count"]).tolist() != [length]:
                return []
            both = np.array([statistics[name]["min"], statistics[name]["max"]], np.float64)
            bounds.append(both.reshape(2, math.prod(field.shape)))
    except MALFORMED:
        return []
    are_placeholders = all((lowest == highest).all() for lowest, highest in bounds)
    return [] if are_placeholders or lasting_ids.are_limits(bounds) else bounds
