"""`make_loader` and `make_dataset`."""

import operator
from typing import Any

import grain
from ml_collections import ConfigDict

from grain_robot import arguments, threads
from grain_robot.core.tree import Flat, nest
from grain_robot.errors import ConfigError, abridged
from grain_robot.loading.build import LAST_POSITION, batch_size_of, build_stream
from grain_robot.loading.iterator import LoaderIterator
from grain_robot.loading.placement import DevicePlacement, HostPlacement
from grain_robot.loading.prefetch import Prefetch
from grain_robot.loading.stream import Stream
from grain_robot.loading.workers import WorkerPrefetch, check_shared_memory
from grain_robot.sources import access

_MOST_BATCHES_AT_ONCE = 4  # Further threads help with these, so memory does not grow with the cores.
_WAITING_THREADS = 3  # Added for a bucket, where a batch spends much of its time waiting for requests.


def make_loader(config: ConfigDict, sharding: Any = None, host_index: int = 0, host_count: int = 1) -> "Loader":
    """Batches of a config's stream, as a `grain.IterDataset`.

    Args:
        config: From a preset in `gr.configs`. Changing it afterwards does not change this loader.
        sharding: Makes every leaf a global `jax.Array`. Each process reads only the rows that its devices hold.
        host_index, host_count: Without a sharding, batches are NumPy, and this host gets its run of the rows.

    Example:
        mesh = jax.sharding.Mesh(jax.devices(), ("data",))
        for batch in gr.make_loader(config, jax.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))):
            state = train_step(state, batch)
    """
    return Loader(config, sharding, host_index, host_count)


def make_dataset(config: ConfigDict) -> grain.MapDataset:
    """The same stream as single samples, for Grain's own operations. Loaders are faster, as they read whole batches.

    Example:
        sample = gr.make_dataset(config)[1_000_000]
    """
    return _readable(build_stream(config))


def _readable(stream: Stream) -> Stream:
    for dataset in stream.datasets:
        dataset.require_data()
    return stream


class Loader(grain.IterDataset):
    def __init__(self, config: ConfigDict, sharding: Any, host_index: int, host_count: int) -> None:
        super().__init__()
        if sharding is not None and (host_index, host_count) != (0, 1):
            raise ConfigError("Give a sharding or host_index and host_count, not both: the sharding decides the rows.")
        self._stream = _readable(build_stream(config))
        self._batch_size = size = batch_size_of(config)
        self._placement = (
            HostPlacement(size, host_index, host_count) if sharding is None else DevicePlacement(size, sharding)
        )
        self._workers = arguments.integer("num_workers", config.num_workers, 0, 1024)
        default = max(1, threads.usable_cores() // max(1, self._workers))
        self._threads = (
            default if config.num_threads is None else arguments.integer("num_threads", config.num_threads, 1, 4096)
        )
        if self._workers:
            check_shared_memory(self._stream, len(self._placement.slots), self._workers)

    @property
    def num_batches(self) -> int | None:
        """The batches in a finite run, the same on all hosts. None for an endless one."""
        return None if self._stream.total is None else len(self._starts(0))

    def batch(self, n: int) -> dict[str, Any]:
        """Batch `n`, directly: positions `n * batch_size` onwards."""
        starts = self._starts(0)
        if not 0 <= operator.index(n) < len(starts):
            raise _NoSuchBatchError(f"There is no batch {n}: this run has batches 0 to {len(starts) - 1}.")
        with threads.Pool(self._threads) as pool:
            return pool.submit(self._make, starts[n]).result()

    def __iter__(self) -> LoaderIterator:
        return LoaderIterator(self)

    def __repr__(self) -> str:
        datasets = abridged(f"{each.name} ({len(each)} samples an epoch)" for each in self._stream.datasets)
        batches = "endless" if self.num_batches is None else self.num_batches
        return f"<Loader of {datasets}: {batches} batches of {self._batch_size}, seed {self._stream.seed}>"

    __str__ = __repr__

    def _starts(self, position: int) -> range:
        return range(position, self._stream.total or LAST_POSITION, self._batch_size)

    def _make(self, start: int) -> dict[str, Any]:
        return self._finish(self._stream.flat(start + self._placement.slots))

    def _finish(self, batch: Flat) -> dict[str, Any]:
        return nest(self._placement.place(batch))

    def _prefetch(self, position: int) -> Prefetch:
        starts, rows = self._starts(position), self._placement.slots
        if self._workers:
            return WorkerPrefetch(self._stream, starts, rows, self._workers, self._threads, self._finish)
        waiting = _WAITING_THREADS * any(access.info_of(dataset.source).remote for dataset in self._stream.datasets)
        depth = min(self._threads, _MOST_BATCHES_AT_ONCE) + 1 + waiting
        return Prefetch(self._make, starts, self._threads + waiting, depth)


class _NoSuchBatchError(ConfigError, IndexError):
    pass
