"""Writes the shards of a store or of an export in other processes."""

from collections.abc import Callable, Sequence
from typing import Any

from grain_robot import subprocesses
from grain_robot.errors import Error


def write_in_workers(
    write: Callable[..., Any], shards: Sequence[Any], workers: int, episode_done: Callable[[], object]
) -> None:
    try:
        subprocesses.results_of(write, shards, workers, episode_done)
    except subprocesses.WorkerDiedError as error:
        raise Error(
            f"{error} Run this again, with fewer workers if memory ran out; finished shards are kept."
        ) from error
