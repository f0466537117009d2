"""`convert_to_store`: claims the destination, runs the unfinished shards, and publishes the store."""

import contextlib
import functools
import logging
import pathlib
from collections.abc import Sequence
from typing import Any

from grain_robot import arguments, threads
from grain_robot.conversion import claiming
from grain_robot.conversion.append import (
    appending,
    delete_leftovers,
    is_up_to_date,
    old_shards,
    require_none_added,
    write_old_part,
)
from grain_robot.conversion.beam import run_on_beam
from grain_robot.conversion.job import Job, plan_job
from grain_robot.conversion.shard import convert_shard, part_name, summary_name
from grain_robot.conversion.workers import write_in_workers
from grain_robot.errors import ConfigError, DatasetError, abridged
from grain_robot.formats.opening import DatasetPath, open_source
from grain_robot.formats.rlds.scan import RldsScan
from grain_robot.formats.scan import SourceScan
from grain_robot.formats.store import manifest
from grain_robot.formats.store.manifest import MANIFEST, TABLES
from grain_robot.formats.store.parts import merge_parts
from grain_robot.progress import progress_bar
from grain_robot.storage import documents
from grain_robot.storage.local import Local
from grain_robot.storage.location import PathLike
from grain_robot.storage.paths import locate

_log = logging.getLogger("grain_robot")


def convert_to_store(
    src: DatasetPath,
    dst: PathLike,
    image_size: tuple[int, int] | None = None,
    workers: int | None = None,
    *,
    image_format: str | None = None,
    fields: Sequence[str] | None = None,
    runner: str = "local",
    beam_options: Sequence[str] = (),
    append: bool = False,
) -> None:
    """Writes all splits of a dataset as a store. `gr.convert` describes the arguments."""
    workers = workers or threads.usable_cores()
    runner = arguments.choice("runner", runner, ("local", "beam"))
    if beam_options and runner != "beam":
        raise ConfigError(f"The options {abridged(beam_options)} are not convert's own, and need the runner 'beam'.")
    destination = locate(dst)
    claiming.require_outside(destination, src)
    job = plan_job(src, destination, image_size, image_format, fields)
    _advise(job)
    with claiming.writing(destination), claiming.locked(destination):
        if arguments.flag("append", append) and job.is_published:
            job = appending(job)
        elif append:
            _log.warning("%s holds no store to append to, so every episode is converted.", destination)
        if _claim_to_append(job) if job.base else _claim(job):
            _run(job, workers, runner, arguments.as_tuple(beam_options))
        job.work.delete()


def _advise(job: Job) -> None:
    if isinstance(job.scan, SourceScan):
        info = job.scan.source.source_info
        for name in info.absent.keys() - info.unsupported:  # Opening has warned of the others.
            _log.warning("%s It is left out.", info.absent[name][1])
    if job.scan.videos & job.columns.keys() and not job.jpeg and not job.resize:
        _log.warning("Video frames are stored losslessly, as PNG. image_format='jpeg' is much smaller and faster.")


def _claim(job: Job) -> bool:
    """Marks the destination as this job's, or refuses it. False if this very job has already finished there."""
    destination = job.destination
    if MANIFEST in destination.file_names():
        with contextlib.suppress(DatasetError):
            if manifest.read_manifest(destination).get("job") == job.signature:
                open_source(destination.path, "all")
                _log.warning("%s already holds this conversion.", destination)
                return False
        raise ConfigError(
            f"{destination} already holds a dataset. Choose an empty folder, delete that one, or add new episodes to "
            "it with append."
        )
    claiming.claim(destination, job.signature)
    return True


def _claim_to_append(job: Job) -> bool:
    """Returns False if there is nothing to change. The work of an unfinished append of other data is deleted."""
    if is_up_to_date(job):
        _log.warning("%s already holds every episode of %s.", job.destination, job.scan.name)
        return False
    require_none_added(job)
    claiming.take_over(job.destination, job.signature)
    return True


def _finished(job: Job) -> dict[int, dict[str, Any]]:
    """The summaries of the shards whose files are all there."""
    files, work = job.destination.files(), job.work.files()
    summaries = {}
    for shard in job.shards:
        if summary_name(shard) in work:
            with contextlib.suppress(DatasetError, KeyError):
                summary = documents.read_json(job.work / summary_name(shard))
                sizes = files[job.shard_file(shard)].size, work[part_name(shard)].size
                if sizes == (summary["size"], summary["part_size"]):
                    summaries[shard] = summary
    return summaries


def _run(job: Job, workers: int, runner: str, beam_options: Sequence[str]) -> None:
    shards = job.shards
    todo = sorted(set(shards) - _finished(job).keys())
    total, left = (sum(len(job.episodes_of(shard)) for shard in each) for each in (shards, todo))
    with claiming.locked(job.work):
        if runner == "local":
            with progress_bar("Converting", total, initial=total - left) as bar:
                write_in_workers(functools.partial(convert_shard, job), todo, workers, bar.update)
        elif todo:
            run_on_beam(job, todo, workers, beam_options)
    if isinstance(job.scan, RldsScan):
        job.scan.require_unchanged()
    summaries = _finished(job)
    if len(summaries) < len(shards):
        raise DatasetError(
            f"Only {len(summaries)} of {len(shards)} shards reached {job.destination}. Can all workers write there?"
        )
    _publish(job, summaries)


def _publish(job: Job, summaries: dict[int, dict[str, Any]]) -> None:
    with job.work.scratch() as scratch:
        tables = pathlib.Path(scratch, TABLES)
        parts = [(job.work / part_name(number), summary["lengths"]) for number, summary in summaries.items()]
        if job.base:
            parts.insert(0, (Local(f"{scratch}/old"), write_old_part(job, pathlib.Path(scratch, "old"))))
        layout = merge_parts(parts, job.columns, tables) | ({"file": job.tables_file} if job.base else {})
        (job.destination / job.tables_file).publish(tables)
    content: dict[str, Any] = {
        "container": "array_record",
        "job": job.signature,
        "fps": None if job.scan.fps is None else float(job.scan.fps),
        "videos": sorted(job.scan.videos & job.columns.keys()),
        "fields": {name: column.to_json() for name, column in job.columns.items()},
        "shards": (old_shards(job) if job.base else [])
        + [
            {
                "file": job.shard_file(shard),
                "split": job.scan.shards[shard].split,
                "episodes": len(job.episodes_of(shard)),
                "size": summary["size"],
            }
            for shard, summary in summaries.items()
        ],
        "tables": layout,
    }
    if sizes := job.rlds_sizes:
        content["rlds_sizes"] = sizes
    if job.base:
        require_none_added(job)  # On a mount that cannot lock a folder, a writer has not waited.
    manifest.write_manifest(job.destination, content | job.description)
    if job.base:
        delete_leftovers(job)
