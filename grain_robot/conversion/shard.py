"""Converts one shard: the pure function that every runner maps.

Its output depends on nothing but the job, and each file appears whole or not at all. So a task may be retried, or run
twice at once. The shard's summary is written last, and marks it as finished.
"""

import json
import pathlib
from collections.abc import Callable
from typing import Any

from grain_robot.conversion.job import Job
from grain_robot.conversion.metadata import stored_metadata
from grain_robot.errors import DatasetError, describe
from grain_robot.formats.scan import Episode
from grain_robot.formats.store.parts import PartWriter
from grain_robot.formats.store.records import RecordWriter


def summary_name(shard: int) -> str:
    return f"{shard:05d}.json"


def part_name(shard: int) -> str:
    return f"{shard:05d}.part"


def convert_shard(job: Job, shard: int, episode_done: Callable[[], object] = lambda: None) -> None:
    target, info = job.destination / job.shard_file(shard), job.scan.shards[shard]
    try:
        if job.is_published:  # A late copy of a task that has long succeeded.
            return
        with job.work.scratch() as scratch:
            shard_file, part_file = pathlib.Path(scratch, "shard"), pathlib.Path(scratch, "part")
            records = RecordWriter(shard_file)
            with part_file.open("wb") as file:
                part = PartWriter(file, job.columns)
                numbers = job.episodes_of(shard)
                for episode in job.scan.episodes(shard, numbers if numbers.start else None):
                    if isinstance(episode, DatasetError):
                        raise episode
                    try:
                        metadata = stored_metadata(job, episode, shard, numbers[len(part.lengths)])
                        _add_episode(job, episode, metadata, records, part)
                    except (ValueError, TypeError) as error:
                        number = info.first + numbers[len(part.lengths)]
                        where = f"{job.scan.name}, episode {number} of split {info.split!r}"
                        raise DatasetError(f"Cannot convert {where}: {describe(error)}.") from error
                    del episode
                    episode_done()
            records.close()
            summary = {
                "lengths": part.lengths,
                "size": shard_file.stat().st_size,
                "part_size": part_file.stat().st_size,
            }
            target.publish(shard_file)
            (job.work / part_name(shard)).publish(part_file)
        job.work.write(summary_name(shard), json.dumps(summary).encode())
    except OSError as error:
        if not job.is_published:
            raise DatasetError(
                f"Cannot write {target}: {describe(error)}. Make room and run this again; finished shards are kept."
            ) from error


def _add_episode(job: Job, episode: Episode, metadata: dict[str, Any], records: RecordWriter, part: PartWriter) -> None:
    part.add(episode.length, metadata, job.encoder.encode(episode, records.write))
