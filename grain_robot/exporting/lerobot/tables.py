"""Writes the parquet table of some episodes: their numbers, text and still images."""

import contextlib
import pathlib
from collections.abc import Callable
from typing import Any

import imagecodecs
import numpy as np

from grain_robot.codecs import images
from grain_robot.exporting.lerobot import stats
from grain_robot.exporting.lerobot.copying import copied_files
from grain_robot.exporting.lerobot.features import Feature, counters
from grain_robot.exporting.lerobot.frames import frames_of
from grain_robot.exporting.lerobot.plan import DATA_PATH, Plan, Shard, place_of_file
from grain_robot.exporting.lerobot.records import Written, stats_columns
from grain_robot.exporting.lerobot.tasks import as_text
from grain_robot.sources.parquet import pa, pq

_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_ROW_GROUP_BYTES = 128 << 20  # An episode is one row group, as in lerobot, unless it is larger than this.


def write_table(plan: Plan, shard: Shard, scratch: str, episode_done: Callable[[], object]) -> Written:
    place = place_of_file(shard.number)
    file = pathlib.Path(scratch, "table")
    records = []
    writer = None
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(file.open("wb"))
        for episode in shard.episodes:
            table, record = _episode(plan, episode)
            if writer is None:
                writer = stack.enter_context(pq.ParquetWriter(stream, table.schema, write_page_checksum=True))
            writer.write_table(table, max(1, len(table) * _ROW_GROUP_BYTES // table.nbytes))
            records.append({f"data/{key}": value for key, value in place.items()} | record)
            episode_done()
    return Written({DATA_PATH.format(**place): file}, records)


def numbers_of(plan: Plan, feature: Feature, episode: int) -> np.ndarray:
    """An episode's values of a feature of numbers, as they are written."""
    rows = plan.rows_of(episode)
    if feature.name == "task_index":
        values = plan.tasks.numbers(plan.tasks.of_episode(int(plan.episodes[episode])))
    elif feature.name == "timestamp":
        values = np.arange(len(rows)) / float(plan.rate)
    elif feature.name == "frame_index":
        values = np.arange(len(rows))
    elif feature.name == "episode_index":
        values = np.full(len(rows), episode)
    elif feature.name == "index":
        values = plan.starts[episode] + np.arange(len(rows))
    elif feature.field_name in plan.tasks.codes:
        values = plan.tasks.numbers(plan.source._read_by_column(plan.tasks.codes[feature.field_name], rows))
    else:
        values = plan.source._read_by_column(feature.field_name, rows)
    return values.astype(feature.field.dtype, copy=False)


def _episode(plan: Plan, episode: int) -> tuple[Any, dict[str, Any]]:
    """Its table, and its entries in the list of episodes."""
    rows = plan.rows_of(episode)
    own = int(plan.episodes[episode])
    columns = {}
    record: dict[str, Any] = {"tasks": list(dict.fromkeys(plan.tasks.of_episode(own).tolist()))}
    for feature in (*plan.columns, *counters()):
        if feature.form == "text":
            texts = plan.source._read_by_column(feature.field_name, rows).ravel()
            columns[feature.name] = pa.array(as_text(texts, feature.field_name), pa.string())
        elif feature.form == "image":
            sample = stats.PixelSample(len(rows))
            columns[feature.name] = _stills(plan, feature, episode, sample)
            record |= stats_columns(feature.name, sample.stats())
        else:
            values = numbers_of(plan, feature, episode)
            columns[feature.name] = _nested(values)
            record |= stats_columns(feature.name, stats.of_numbers(values))
    return pa.table(columns), record


def _nested(values: np.ndarray) -> Any:
    """lerobot reads a single number as a scalar, a vector as a list of fixed size, and more axes as lists of lists."""
    array = pa.array(values.ravel())
    if values.shape[1:] in ((), (1,)):
        return array
    if values.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(array, values.shape[1])
    for size in reversed(values.shape[1:]):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size), array)
    return array


def _stills(plan: Plan, feature: Feature, episode: int, sample: stats.PixelSample) -> Any:
    may_copy = feature.field.shape[2] == 3 and not feature.is_resized
    chunks = []
    for rows, frames in frames_of(plan, feature, episode, np.arange(len(plan.rows_of(episode))), sample):
        stored = copied_files(plan.source, feature.field_name, rows, feature.codec) if may_copy else [None] * len(rows)
        cells = [{"bytes": file or _encoded(frame, feature)} for file, frame in zip(stored, frames, strict=True)]
        chunks.append(pa.array(cells, _IMAGE))
    return pa.chunked_array(chunks)


def _encoded(frame: np.ndarray, feature: Feature) -> bytes:
    if feature.codec == "tiff":
        return bytes(imagecodecs.tiff_encode(frame[..., 0], compression="deflate", level=1, predictor=False))
    return images.encode(frame, str(feature.codec))
