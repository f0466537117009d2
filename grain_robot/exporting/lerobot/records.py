"""What a shard leaves behind: its files, and its columns of the list of episodes."""

import json
import pathlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from grain_robot.exporting.lerobot.plan import Plan, Shard
from grain_robot.exporting.lerobot.stats import KINDS, Stats
from grain_robot.sources.parquet import pa, pq
from grain_robot.storage import documents
from grain_robot.storage.location import Location


class Written(NamedTuple):
    files: dict[str, pathlib.Path]  # For each path in the dataset, the scratch file that is to go there.
    records: list[dict[str, Any]]  # One for each episode.
    facts: Mapping[str, Any] = {}  # For a camera's entry in `meta/info.json`.


class Summary(NamedTuple):
    sizes: dict[str, int]  # Of the shard's files, by their paths in the dataset.
    facts: dict[str, Any]


def stats_columns(feature: str, stats: Stats) -> dict[str, Any]:
    return {f"stats/{feature}/{kind}": stats[kind].tolist() for kind in KINDS}


def name_of(plan: Plan, shard: Shard) -> str:
    kind = "table" if shard.camera is None else f"camera{plan.cameras.index(shard.camera)}"
    return f"{kind}-{shard.number:06d}"


def publish(plan: Plan, shard: Shard, written: Written, scratch: str) -> None:
    """Moves a shard's files into place. Its summary comes last, and marks it as finished."""
    name = name_of(plan, shard)
    records = pathlib.Path(scratch, "records")
    with records.open("wb") as file:
        pq.write_table(pa.Table.from_pylist(written.records), file, write_page_checksum=True)
    sizes = {}
    for path, finished in (written.files | {f"{plan.work.name}/{name}.records": records}).items():
        sizes[path] = finished.stat().st_size
        (plan.destination / path).publish(finished)
    plan.work.write(f"{name}.json", json.dumps({"sizes": sizes, "facts": written.facts}).encode())


def summary_of(plan: Plan, shard: Shard) -> Summary | None:
    """None unless the shard is finished, and its files are all there."""
    file = plan.work / f"{name_of(plan, shard)}.json"
    if file.size() is None:
        return None
    summary = Summary(**documents.read_json(file))
    is_whole = all((plan.destination / path).size() == size for path, size in summary.sizes.items())
    return summary if is_whole else None


def records_of(plan: Plan, shard: Shard) -> Any:
    """A finished shard's records, as an Arrow table."""
    return _read_table(plan.work / f"{name_of(plan, shard)}.records")


def _read_table(file: Location) -> Any:
    with file.stream() as stream:
        return pq.ParquetFile(pa.BufferReader(stream.read())).read(use_threads=False)
