"""Maps shards over an Apache Beam pipeline."""

import functools
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle

from grain_robot.conversion.job import Job
from grain_robot.conversion.shard import convert_shard
from grain_robot.errors import ConfigError, Error, import_extra


@functools.lru_cache(1)
def _unpickled(job: bytes) -> Job:
    return pickle.loads(job)


def _convert(shard: int, job: bytes) -> None:
    convert_shard(_unpickled(job), shard)


def run_on_beam(job: Job, shards: Sequence[int], workers: int, flags: Sequence[str]) -> None:
    beam = import_extra("apache_beam", "beam")
    options = beam.options.pipeline_options
    runner: Any = options.PipelineOptions(list(flags)).view_as(options.StandardOptions).runner
    if runner is None or runner.lower() in ("direct", "directrunner"):
        # Beam's default would first try to download Prism. The user's own flags come later, and so win.
        runner = import_extra("apache_beam.runners.portability.fn_api_runner", "beam").FnApiRunner()
        flags = ["--direct_running_mode=multi_processing", f"--direct_num_workers={min(workers, len(shards))}", *flags]
    try:
        pipeline = beam.Pipeline(runner, options.PipelineOptions(list(flags)))
    except ValueError as error:
        raise ConfigError(f"Beam refuses its options: {error}") from error
    _ = pipeline | beam.Create(shards) | "Convert shards" >> beam.Map(_convert, cloudpickle.dumps(job))
    try:
        pipeline.run().wait_until_finish()
    except Error:
        raise
    except Exception as error:  # Runners wrap a task's error in their own, with the whole traceback as its text.
        last_line = str(error).strip().rpartition("\n")[2]
        raise Error(f"The Beam pipeline failed: {last_line} Finished shards are kept.") from error
