"""Makes one process's share of a stream's batches, on threads or in workers."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.experimental
import numpy as np
from ml_collections import ConfigDict

from grain_robot import arguments, threads
from grain_robot.core.field import step_bytes
from grain_robot.core.spec import Spec
from grain_robot.core.stage import LAST_POSITION
from grain_robot.core.tree import Flat, nest
from grain_robot.errors import abridged
from grain_robot.loading.memory import check_pooled_memory
from grain_robot.loading.placement import DevicePlacement, HostPlacement
from grain_robot.loading.prefetch import Prefetch, Prepared
from grain_robot.loading.stream import Stream
from grain_robot.loading.workers import WorkerPrefetch, check_shared_memory
from grain_robot.readers.gather import check_size
from grain_robot.recipes.nodes.ahead import Ahead
from grain_robot.recipes.nodes.read import ReadNode
from grain_robot.recipes.nodes.transform import ChangeNode
from grain_robot.sources import access

T = TypeVar("T")
_MOST_BATCHES_AT_ONCE = 4  # Further threads help with these, so memory does not grow with the cores.
_WAITING_BYTES = 384 << 20
_LIGHT_BATCH_BYTES, _LIGHT_DATASET_BYTES = 1 << 20, 256 << 20


def thread_count(config: ConfigDict, workers: int = 0) -> int:
    """The threads in each process."""
    if config.num_threads is None:
        return max(1, threads.usable_cores() // max(1, workers))
    return arguments.integer("num_threads", config.num_threads, 1, 4096)


def _waiting_threads(slots: int, spec: Spec) -> int:
    """Added for a bucket, where a batch waits for requests much of the time, and a small one nearly always."""
    return max(3, min(16, 768 // slots, _WAITING_BYTES // (slots * _sample_bytes(spec))))


def _sample_bytes(spec: Spec) -> int:
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in spec.values())


def _is_light(stream: Stream, slots: int) -> bool:
    """Whether a batch is only a few numbers from memory. Threads would then do nothing but wait for each other."""
    for node in stream.node.every_node():
        if isinstance(node, ChangeNode) and node.runs_user_code:
            return False
        if isinstance(node, ReadNode):
            source = node.datasets[0].source
            fields = [access.declared_field(source, name) for name in node.fields_read()]
            if (
                any(each.field.kind == "image" for each in node.spec.values())
                or slots * _sample_bytes(node.spec) > _LIGHT_BATCH_BYTES
                or len(source) * sum(map(step_bytes, fields)) > _LIGHT_DATASET_BYTES
                or access.info_of(source).format == "custom"
            ):
                return False
    return not stream.is_remote


def _with_callers_x64(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """JAX's `enable_x64` context belongs to one thread. This carries the caller's setting to the thread that runs."""
    enable_x64 = (jax if "enable_x64" in vars(jax) else jax.experimental).enable_x64  # Older JAX has it only there.
    has_x64 = jax.config.jax_enable_x64

    def run(argument: Any) -> T:
        with enable_x64(has_x64):
            return function(argument)

    return run


class BatchProducer:
    def __init__(
        self, config: ConfigDict, stream: Stream, batch_size: int, placement: HostPlacement | DevicePlacement
    ) -> None:
        self.stream, self.batch_size, self.placement = stream, batch_size, placement
        self.workers = arguments.integer("num_workers", config.num_workers, 0, 1024)
        self.is_light = config.num_threads is None and _is_light(stream, len(self.slots))
        self.threads = 1 if self.is_light else thread_count(config, self.workers)
        for node in stream.node.every_node():
            for each in node.spec.values() if isinstance(node, ReadNode) else ():
                check_size((len(self.slots), *each.shape), each.dtype)
        check_pooled_memory(stream, batch_size, len(self.slots), self.workers)
        if self.workers:
            check_shared_memory(stream.spec, len(self.slots), self.workers)

    @property
    def slots(self) -> np.ndarray:
        return self.placement.slots

    def starts(self, position: int) -> range:
        """The first position of each batch from here on."""
        return range(position, self.stream.total or LAST_POSITION, self.batch_size)

    def finish(self, batch: Flat) -> dict[str, Any]:
        return nest(self.placement.place(batch))

    def _prepared(self, made: tuple[Any, ...]) -> Prepared:
        batch, *tallies = made
        return Prepared(batch, self.finish(batch), tallies)

    def batch_at(self, start: int) -> dict[str, Any]:
        make = _with_callers_x64(lambda positions: self.finish(self.stream.batch(positions)))
        with threads.Pool(self.threads) as pool:
            return pool.submit(make, start + self.slots).result()

    def prefetch(self, position: int) -> Prefetch:
        starts = self.starts(position)
        if self.workers:
            finish = _with_callers_x64(self._prepared)
            return WorkerPrefetch(self.stream, starts, self.slots, self.workers, self.threads, finish)
        ahead = Ahead(starts, self.slots, self.stream.total)
        make = _with_callers_x64(lambda number: self._prepared(self.stream.in_turn(ahead, number)))
        waiting = _waiting_threads(len(self.slots), self.stream.spec) if self.stream.is_remote else 0
        depth = min(self.threads, _MOST_BATCHES_AT_ONCE) + 1 + waiting
        return Prefetch(make, range(len(starts)), self.threads + waiting, depth)

    def __repr__(self) -> str:
        datasets = abridged(f"{each.name} ({len(each)} samples an epoch)" for each in self.stream.datasets)
        batches = "endless" if self.stream.total is None else len(self.starts(0))
        return f"<Loader of {datasets}: {batches} batches of {self.batch_size}, seed {self.stream.seed}>"
