"""Writes `meta/`, once every shard is finished. `info.json` comes last, and makes the folder a dataset."""

import functools
import json
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot.core.field import step_bytes
from grain_robot.core.rows import groups
from grain_robot.exporting.lerobot import stats
from grain_robot.exporting.lerobot.episode_list import episode_columns, splits_of
from grain_robot.exporting.lerobot.features import Feature, counters
from grain_robot.exporting.lerobot.plan import DATA_PATH, FILES_A_CHUNK, VERSION, VIDEO_PATH, Plan, Shard
from grain_robot.exporting.lerobot.records import records_of, summary_of
from grain_robot.exporting.lerobot.tables import numbers_of
from grain_robot.formats.lerobot.source import LeRobotSource
from grain_robot.sources import parquet
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.parquet import pa, pq

INFO = "meta/info.json"
NOTE = "meta/grain_robot.json"  # Says which export this is.
_BYTES_AT_ONCE = 8 << 20


def write_meta(plan: Plan, shards: Sequence[Shard]) -> None:
    columns = episode_columns(plan)
    for camera in (None, *plan.cameras):
        records = pa.concat_tables([records_of(plan, shard) for shard in shards if shard.camera == camera])
        columns.update(zip(records.column_names, records.columns, strict=True))
    episodes = pa.table(columns)
    described = {}
    for feature in (*plan.features, *counters()):
        if feature.form != "text":
            found = _stats_of(plan, feature, episodes)
            described[feature.name] = {kind: found[kind].tolist() for kind in stats.KINDS}
    _publish(plan, "meta/episodes/chunk-000/file-000.parquet", episodes)
    _publish(plan, "meta/tasks.parquet", _task_table(plan.tasks.table))
    _publish(plan, "meta/stats.json", described)
    _publish(plan, NOTE, {"version": VERSION, "job": plan.signature})
    _publish(plan, INFO, _info(plan, shards))


def _task_table(texts: Sequence[str]) -> Any:
    """lerobot reads it with pandas, and takes the text from the index, which the metadata declares."""
    columns = []
    for name, in_pandas, in_numpy in (("task_index", "int64", "int64"), ("task", "unicode", "object")):
        types = {"pandas_type": in_pandas, "numpy_type": in_numpy, "metadata": None}
        columns.append({"name": name, "field_name": name} | types)
    pandas = json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": columns})
    values = {"task_index": np.arange(len(texts)), "task": pa.array(texts, pa.string())}
    return pa.table(values, metadata={"pandas": pandas})


def _publish(plan: Plan, path: str, content: Any) -> None:
    """`content` is a value for JSON, or an Arrow table."""
    with plan.work.scratch() as scratch:
        file = pathlib.Path(scratch, "meta")
        with file.open("wb") as stream:
            if isinstance(content, Mapping):
                stream.write(json.dumps(content, indent=4).encode())
            else:
                pq.write_table(content, stream, write_page_checksum=True)
        (plan.destination / path).publish(file)


def _stats_of(plan: Plan, feature: Feature, episodes: Any) -> stats.Stats:
    dimensions = (1, *feature.field.shape)[-1]
    if feature.form == "numbers" and dimensions <= stats.MOST_DIMENSIONS:
        return stats.of_all_numbers(functools.partial(_all_numbers, plan, feature), dimensions)
    by_kind = {}
    for kind in stats.KINDS:
        column = episodes.column(f"stats/{feature.name}/{kind}")
        by_kind[kind] = parquet.to_numpy(column, parquet.field_of(column, []))
    return stats.merged(by_kind)


def _all_numbers(plan: Plan, feature: Feature) -> Iterator[np.ndarray]:
    for _, episodes in groups(plan.starts[:-1] * step_bytes(feature.field) // _BYTES_AT_ONCE):
        yield np.concatenate([numbers_of(plan, feature, episode) for episode in episodes.tolist()])


def _info(plan: Plan, shards: Sequence[Shard]) -> dict[str, Any]:
    assert plan.source.fps is not None
    fps = int(plan.rate) if plan.rate.denominator == 1 else float(plan.source.fps)
    features = {feature.name: feature.description() for feature in (*plan.features, *counters())}
    for shard in shards:
        if shard.camera is not None and shard.number == 0:
            summary = summary_of(plan, shard)
            assert summary is not None
            height, width, channels = shard.camera.field.shape
            sizes = {"video.height": height, "video.width": width, "video.channels": channels}
            features[shard.camera.name]["info"] |= sizes | summary.facts | {"video.fps": fps, "has_audio": False}
    robots = _robot_types(plan.source)
    return {
        "codebase_version": "v3.0",
        "robot_type": robots[0] if robots and robots.count(robots[0]) == len(robots) else None,
        "total_episodes": len(plan.episodes),
        "total_frames": int(plan.starts[-1]),
        "total_tasks": len(plan.tasks.table),
        "chunks_size": FILES_A_CHUNK,
        "data_files_size_in_mb": 100,
        "video_files_size_in_mb": 200,
        "fps": fps,
        "splits": splits_of(plan),
        "data_path": DATA_PATH,
        "video_path": VIDEO_PATH if plan.cameras else None,
        "features": features,
    }


def _robot_types(source: EpisodeSource) -> list[Any]:
    """What each of the LeRobot datasets behind a source says."""
    if isinstance(source, LeRobotSource):
        return [source._meta.info.get("robot_type")]
    found = []
    for shown in source._sources_shown:
        found += _robot_types(shown)
    return found
