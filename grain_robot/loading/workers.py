"""Builds batches in Grain's worker processes. Grain's own state is never used: it is tied to the number of workers."""

import multiprocessing
import os
import pickle
import shutil
import threading
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle
import grain
import jax
import numpy as np

from grain_robot import threads
from grain_robot.core.spec import Spec, sample_bytes
from grain_robot.errors import ConfigError, Error
from grain_robot.loading.prefetch import Prefetch
from grain_robot.loading.stream import Stream
from grain_robot.recipes.nodes.ahead import Ahead

_SHARED_MEMORY = "/dev/shm"
_BATCHES_A_WORKER = 4  # The most batches that one worker has in shared memory at once.


def check_shared_memory(spec: Spec, samples: int, workers: int) -> None:
    """A full /dev/shm kills workers with a bus error, and containers get only 64 MB."""
    if os.path.isdir(_SHARED_MEMORY):
        needed = sample_bytes(spec.values()) * samples * workers * _BATCHES_A_WORKER
        free = shutil.disk_usage(_SHARED_MEMORY).free
        if needed > free:
            raise ConfigError(
                f"num_workers={workers} needs about {needed >> 20} MB in {_SHARED_MEMORY}, which has {free >> 20} MB "
                "free. Enlarge it (docker run --shm-size), or use fewer workers."
            )


def _start_worker(*_: int) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # A transform that uses JAX must not take the accelerator's memory.
    jax.config.update("jax_platforms", "cpu")

    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        if parent is not None:
            parent.join()
            os._exit(1)  # multiprocessing's tracker then frees the shared memory.

    threading.Thread(target=end_with_parent, daemon=True).start()


class _Batches(grain.MapDataset):
    """Runs in the workers, of which Grain gives each every `workers`-th element.

    An element is a whole batch, or with `shares`, one of the shares of a batch's slots. An error is an element too, so
    that it arrives in its batch's turn.
    """

    def __init__(self, stream: Stream, starts: range, shares: list[np.ndarray], workers: int, size: int) -> None:
        super().__init__()
        try:
            self._pickled = cloudpickle.dumps(stream)  # A worker unpickles it only after _start_worker has run.
        except (TypeError, pickle.PicklingError) as error:
            raise ConfigError(f"num_workers needs sources and transforms that can be pickled: {error}.") from error
        self._starts, self._shares, self._workers, self._size = starts, shares, workers, size
        self._opened: tuple[Stream, threads.Pool] | None = None
        self._aheads: dict[int, Ahead] = {}

    def __len__(self) -> int:
        return len(self._starts) * len(self._shares)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        try:
            stream, pool = self._opened = self._opened or (pickle.loads(self._pickled), threads.Pool(self._size))
            number, worker = divmod(index, self._workers)
            if worker not in self._aheads:
                starts = self._starts if len(self._shares) > 1 else self._starts[worker :: self._workers]
                self._aheads[worker] = Ahead(starts, self._shares[worker % len(self._shares)], stream.total)
            return pool.submit(stream.in_turn, self._aheads[worker], number).result()
        except Exception as error:
            try:
                sent = pickle.loads(cloudpickle.dumps(error))
            except Exception:
                sent = Error(repr(error))
            sent.add_note(f"In a worker process:\n{traceback.format_exc()}")
            return cloudpickle.dumps(sent)


class WorkerPrefetch(Prefetch):
    """One thread here takes each batch out of shared memory and finishes it, beside the training step."""

    def __init__(
        self, stream: Stream, starts: range, slots: np.ndarray, workers: int, size: int, finish: Callable[[Any], Any]
    ) -> None:
        # The workers of a pooled order share each batch as hosts do. If they took turns, each would read every run.
        workers = min(workers, len(slots) if stream.is_pooled else len(starts))
        shares = np.array_split(slots, workers if stream.is_pooled else 1)
        self._finish, self._share_count = finish, len(shares)
        batches = _Batches(stream, starts, shares, workers, size).to_iter_dataset(grain.ReadOptions(0, 0))
        options = grain.multiprocessing.MultiprocessingOptions(workers, per_worker_buffer_size=1)
        self._batches = iter(batches.mp_prefetch(options, worker_init_fn=_start_worker))
        super().__init__(self._receive, range(len(starts)), size=1, depth=2)

    def _receive(self, _: int) -> Any:
        try:
            shares = [next(self._batches) for _ in range(self._share_count)]
        except (RuntimeError, StopIteration) as error:
            raise Error(
                f"A worker process died ({error}). The state is intact, and the next call starts new workers. A script "
                'that sets num_workers needs an `if __name__ == "__main__":` guard.'
            ) from error
        if errors := [share for share in shares if isinstance(share, bytes)]:
            raise pickle.loads(errors[0])
        batches, tallies = zip(*shares, strict=True)
        batch = {key: np.concatenate([np.asarray(each[key]) for each in batches]) for key in batches[0]}
        return self._finish((batch, *tallies))

    def close(self, wait: bool = True) -> None:
        def stop() -> None:
            Prefetch.close(self)
            getattr(self._batches, "close", lambda: None)()
            self._batches = None  # Older Grain stops its workers when the iterator is dropped.

        self._pool.close(wait=False)
        if wait:
            stop()
        else:
            threading.Thread(target=stop).start()
