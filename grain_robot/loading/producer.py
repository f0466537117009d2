"""Makes one process's share of a pipeline's batches, on threads or in other processes."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.experimental
import numpy as np

from grain_robot import arguments, threads
from grain_robot.core.spec import check_size
from grain_robot.core.stage import LAST_POSITION
from grain_robot.core.tree import Flat, nest
from grain_robot.errors import abridged
from grain_robot.loading import machine
from grain_robot.loading.ahead.jobs import Schedule
from grain_robot.loading.ahead.maker import BatchMaker
from grain_robot.loading.build import batch_size_of
from grain_robot.loading.concurrency import batches_at_once, is_light, thread_count, waiting_batches
from grain_robot.loading.memory import check_pooled_memory
from grain_robot.loading.placement import DevicePlacement, HostPlacement
from grain_robot.loading.prefetch import Prefetch, Prepared
from grain_robot.loading.processes.spreading import Spreading, can_spread
from grain_robot.loading.processes.workers import InWorkers
from grain_robot.loading.run import Run
from grain_robot.order.counts import going_on
from grain_robot.pipeline.pipeline import Pipeline


def _callers_x64() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """JAX's `enable_x64` context belongs to one thread. This carries the caller's setting to the thread that runs."""
    enable_x64 = (jax if "enable_x64" in vars(jax) else jax.experimental).enable_x64  # Older JAX has it only there.
    return functools.partial(enable_x64, jax.config.jax_enable_x64)


class BatchProducer:
    """The run of one process.

    Attributes:
        end: The position at which the run ends, or None if it is endless.
        may_spread: Whether it is left to the loader to start helper processes.
    """

    def __init__(self, run: Run, placement: HostPlacement | DevicePlacement) -> None:
        config = run.config
        self.run = run
        self.pipeline = pipeline = run.pipeline
        self.batch_size = batch_size = batch_size_of(config)
        self.placement = placement
        self.end = pipeline.total
        self.accepted_corrections = arguments.names("accepted_corrections", config.accepted_corrections)
        self.workers = (
            0 if config.num_workers is None else arguments.integer("num_workers", config.num_workers, 0, 1024)
        )
        self.may_spread = config.num_workers is None and config.num_threads is None and can_spread()
        self.is_light = config.num_threads is None and is_light(pipeline, len(self.slots))
        self.threads = 1 if self.is_light else thread_count(config, self.workers)
        specs = [step.spec for step in pipeline.every_step if step.is_declared]
        for spec in specs if pipeline.meeting is None else [*specs, pipeline.merged_spec]:
            for key_spec in spec.values():
                check_size((len(self.slots), *key_spec.shape), key_spec.dtype)
        check_pooled_memory(pipeline, batch_size, len(self.slots), self.workers)

    @property
    def slots(self) -> np.ndarray:
        return self.placement.slots

    def starts(self, position: int) -> range:
        """The first position of each batch from here on."""
        return range(position, self.end or LAST_POSITION, self.batch_size)

    def until(self, end: int) -> "BatchProducer":
        """The same stream as a run that ends at another position, which may lie in a later lap."""
        if self.end is None:
            return self
        other = copy.copy(self)
        other.pipeline = dataclasses.replace(self.pipeline, order=going_on(self.pipeline.order))
        other.end = end
        return other

    def with_caches_of(self, cached: Pipeline) -> "BatchProducer":
        """The same run, whose datasets have the frame caches that they have in another pipeline of it."""
        branches = []
        for branch, other in zip(self.pipeline.branches, cached.branches, strict=True):
            has_none = branch.frame_cache is None and other.frame_cache is not None
            branches.append(dataclasses.replace(branch, frame_cache=other.frame_cache) if has_none else branch)
        producer = copy.copy(self)
        producer.pipeline = dataclasses.replace(self.pipeline, branches=tuple(branches))
        return producer

    def following(self, run: Run) -> "BatchProducer":
        """This process's share of the run, after it has taken in other episodes or weights."""
        if run.pipeline is not self.run.pipeline:
            return BatchProducer(run, self.placement).with_caches_of(self.pipeline)
        producer = copy.copy(self)
        producer.run = run
        return producer

    def finish(self, batch: Flat) -> dict[str, Any]:
        return nest(self.placement.place(batch))

    def batch_at(self, start: int) -> dict[str, Any]:
        x64 = _callers_x64()

        def make() -> dict[str, Any]:
            with x64():
                return self.finish(self.pipeline.batch(self.pipeline.pick(start + self.slots, self.end)).flat())

        with threads.Pool(self.threads) as pool:
            return pool.submit(make).result()

    def prefetch(self, position: int) -> Prefetch:
        schedule = Schedule(self.starts(position), self.slots, self.end)
        x64 = _callers_x64()

        pipeline = self.pipeline
        waiting = waiting_batches(pipeline, len(self.slots))
        size = self.threads + waiting
        depth = batches_at_once(self.threads) + waiting
        processes: InWorkers | Spreading | None = None
        if self.workers:
            processes = InWorkers(pipeline, schedule, self.workers, self.threads, jax.config.jax_enable_x64)
            size = 1  # This thread only takes each batch from a worker, and places it.
            depth = batches_at_once(size)
        elif self.may_spread:
            processes = Spreading(pipeline, schedule, machine.own_cores())
        maker = processes or BatchMaker(pipeline, schedule)

        def make(number: int) -> Prepared:
            with x64():
                batch, tallies = maker.batch(number)
                return Prepared(batch, self.finish(batch), tallies)

        return Prefetch(make, range(len(schedule.starts)), size, depth, processes)

    def __repr__(self) -> str:
        datasets = abridged(f"{dataset.name} ({len(dataset)} samples an epoch)" for dataset in self.pipeline.datasets)
        batches = "endless" if self.end is None else len(self.starts(0))
        return f"<Loader of {datasets}: {batches} batches of {self.batch_size}, seed {self.pipeline.seed}>"
