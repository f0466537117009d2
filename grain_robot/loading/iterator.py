"""The iterator of batches, whose whole state is one position."""

import contextlib
import json
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

import grain
import jax
import numpy as np

from grain_robot import arguments
from grain_robot.core.stage import LAST_POSITION
from grain_robot.core.tree import Flat
from grain_robot.errors import ConfigError, DatasetError, may_pass, with_advice
from grain_robot.loading import refreshing
from grain_robot.loading.damage import DamageCount
from grain_robot.loading.prefetch import Prefetch, Prepared
from grain_robot.loading.recent import RecentBatches
from grain_robot.loading.run import Run
from grain_robot.order.counts import epochs_in
from grain_robot.pipeline.pipeline import Pipeline
from grain_robot.storage.location import PathLike

_STATE_FILE = "state.json"


class Producer(Protocol):
    """What an iterator needs of its loader."""

    run: Run
    pipeline: Pipeline
    batch_size: int
    end: int | None
    threads: int
    accepted_corrections: tuple[str, ...]

    @property
    def slots(self) -> np.ndarray:
        """The slots of a global batch that this process reads."""

    def prefetch(self, position: int) -> Prefetch:
        """Builds the batches from a position on, each as a `Prepared`."""

    def following(self, run: Run) -> "Producer":
        """The producer of the run after it has taken in other episodes or weights."""

    def finish(self, batch: Flat) -> dict[str, Any]:
        """The batch as the loop gets it."""


class _ClosedError(ConfigError, ValueError):
    """It is a ValueError too, because Grain's own iterators raise that once they are closed."""


class LoaderIterator(grain.DatasetIterator):
    """A `grain.DatasetIterator` of batches, as `iter(loader)` returns it.

    It reads ahead, but its state counts only the batches that it has delivered. If a read fails, the state does not
    move, and `next` tries the same batch again. Leaving a `with` block closes the iterator.

    Example:
        ```python
        loader = gr.make_loader(gr.configs.chunks("data/bridge", {"action": range(4)}))
        with iter(loader) as it:
            state = it.get_state()
            batch = next(it)
            it.set_state(state)
            assert (next(it)["action"] == batch["action"]).all()
        ```
    """

    def __init__(self, producer: Producer, on_refresh: Callable[[Run], None] | None = None) -> None:
        super().__init__()
        self._producer = producer
        self._on_refresh = on_refresh
        self._size = producer.batch_size
        self._position = 0
        self._prefetch: Prefetch | None = None
        self._prefetch_start = 0  # The position at which the prefetch began.
        self._has_x64 = False  # JAX's setting when the prefetch began.
        self._peeked: dict[str, Any] | None = None
        self._ended = False
        self._recent = RecentBatches(producer.slots, self._size)
        self._began: float | None = None
        self._waited, self._delivered = 0.0, 0
        self._frames, self._hits = 0, 0
        self._process_count = 0  # When the last batch was delivered.
        self._damage = DamageCount(self._pipeline.datasets)

    @property
    def _pipeline(self) -> Pipeline:
        return self._producer.pipeline

    def __next__(self) -> dict[str, Any]:
        read, batch, tallies = self._upcoming()
        self._damage.add(read, [case for tally in tallies for case in tally.damage])
        assert self._prefetch is not None
        end = self._end_of(self._position)
        self._recent.add(self._position, read, batch)
        self._peeked = None
        self._delivered += end - self._position
        self._frames += sum(lookup.frames for tally in tallies for lookup in tally.lookups)
        self._hits += sum(lookup.hits for tally in tallies for lookup in tally.lookups)
        if self._prefetch.processes is not None:
            self._process_count = self._prefetch.processes.process_count
        self._prefetch.advance()
        self._position = end  # This comes last, so that a batch that Ctrl-C keeps from the loop is not counted.
        return batch

    def _end_of(self, start: int) -> int:
        # The samples that fill up a last batch are not consumed, so a longer run can go on from the true end.
        return min(start + self._size, self._producer.end or LAST_POSITION)

    def peek(self) -> dict[str, Any]:
        """Looks at the next batch without moving on, such as to initialise a model.

        Returns:
            A copy of the batch that `next` will return.

        Example:
            ```python
            it = iter(gr.make_loader(gr.configs.droid("data/droid")))
            assert (it.peek()["actions"] == next(it)["actions"]).all()
            ```
        """
        read = self._upcoming().read
        if self._peeked is None:
            self._peeked = self._producer.finish({key: value.copy() for key, value in read.items()})
        return self._peeked

    def _upcoming(self) -> Prepared:
        began = time.perf_counter()
        self._began = self._began or began
        try:
            # A prefetched batch was begun some time ago, and a fault that it met then may have passed, so it gets a
            # second try. One that is still waiting for a bucket does not, as its requests retry by themselves.
            if self._prefetch is not None and (self._prefetch.is_done() or not self._pipeline.is_remote):
                with contextlib.suppress(DatasetError):
                    return self._awaited()
            return self._awaited()
        except DatasetError as error:
            raise with_advice(error, self._advice(error)) from error
        finally:
            self._waited += time.perf_counter() - began

    def _awaited(self) -> Prepared:
        self.start_prefetch()
        if self._prefetch is None:
            raise StopIteration
        try:
            return self._prefetch.peek()
        except Exception:
            self._stop()  # The batches after this one may have met the same fault.
            raise

    def _advice(self, error: DatasetError) -> str:
        number, rest = divmod(self._position, self._size)
        # After a change of batch size, a run's batches need not start at multiples of it.
        batch, call = (f"batch {number}", number + 1) if not rest else ("it", f"position={self._position + self._size}")
        way_past = "To go on past damage, set config.on_damage = 'redraw', or exclude the episode with `config.edits`."
        if may_pass(error):  # That is no damage.
            way_past = "To go on without the episode, exclude it with `config.edits`."
        return (
            f"The state has not moved, so next() tries {batch} again. To step over it, call seek({call}) on every "
            f"host; `grain-robot validate PATH` lists all damage. {way_past}"
        )

    def start_prefetch(self) -> None:
        """Starts to read the next batches now, such as while the model is being restored.

        Example:
            ```python
            it = iter(gr.make_loader(gr.configs.droid("data/droid")))
            it.start_prefetch()
            ```
        """
        if self._ended:
            raise _ClosedError("This iterator is closed. iter(loader) makes another.")
        is_over = self._position >= (self._producer.end or LAST_POSITION)
        if is_over or self._has_x64 != jax.config.jax_enable_x64 or not self._is_prefetch_in_step():
            self._stop()
        if not is_over and self._prefetch is None:
            self._has_x64 = jax.config.jax_enable_x64
            self._prefetch_start = self._position
            self._prefetch = self._producer.prefetch(self._position)

    def _is_prefetch_in_step(self) -> bool:
        """False if Ctrl-C came after the prefetch had moved on, and before the position did."""
        return self._prefetch is None or self._prefetch_start + self._prefetch.taken * self._size == self._position

    def get_state(
        self, *, after: Mapping[str, Any] | None = None, before: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Takes the state from which the first batch that has not been delivered comes next.

        A loop that has fetched ahead names one of its recent batches instead. A copy of that batch will do, even on
        devices, if it still has its `origin`.

        Args:
            after: The last batch that the loop has trained on.
            before: The first batch that the loop has not trained on.

        Returns:
            A small dict of plain JSON, which is equal on all hosts.

        Example:
            ```python
            it = iter(gr.make_loader(gr.configs.droid("data/droid")))
            trained_on, fetched = next(it), next(it)
            assert it.get_state(after=trained_on) == it.get_state(before=fetched)
            ```
        """
        if after is not None and before is not None:
            raise ConfigError("Give either after= or before=, not both.")
        position = self._position
        if after is not None:
            position = self._end_of(self._recent.start_of(after))
        elif before is not None:
            position = self._recent.start_of(before)
        return self._producer.run.state_at(position)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Continues from a saved state at once, with any batch size and any number of hosts.

        Args:
            state: A state from `get_state`.

        Raises:
            StateError: The state belongs to another stream. The message says what differs.

        Example:
            ```python
            loader = gr.make_loader(gr.configs.droid("data/droid"))
            first, resumed = iter(loader), iter(loader)
            next(first)
            resumed.set_state(first.get_state())
            ```
        """
        run, position = self._producer.run.restored(state, self._producer.accepted_corrections)
        self._follow(run)
        self._move(position)

    def refresh(self, weights: PathLike | None = None, *, dataset: str | int | None = None) -> dict[str, Any] | None:
        """Looks for new episodes, and takes them in from the next batch on, where their dataset begins a new epoch.

        Every later state holds that, so the same config goes on from it. With several hosts, one of them looks, and the
        others `apply` what it returns.

        Args:
            weights: A finished folder of `gr.annotate` that has the field of a dataset's sampler. A step that it has no
                row for keeps the value that the config gives it.
            dataset: In a mixture, the name or number of the one dataset to look at. None looks at all.

        Returns:
            The edit, as plain JSON, or None if nothing is new.

        Example:
            ```python
            with gr.EpisodeWriter("rollouts") as writer:
                writer.add({"action": np.zeros((40, 7))})
                it = iter(gr.make_loader(gr.configs.chunks("rollouts", {"action": 0})))
                writer.add({"action": np.ones((40, 7))})
            assert it.refresh() is not None and next(it)["action"].any()
            ```
        """
        run, edit = refreshing.refreshed(self._producer.run, self._position, weights, dataset)
        self._follow(run)
        return edit

    def apply(self, edit: Mapping[str, Any] | None) -> None:
        """Takes in exactly what another host's `refresh` did, even if there are more episodes by now.

        Args:
            edit: What `refresh` returned. None does nothing, nor does an edit that this iterator has already.

        Raises:
            StateError: This iterator has gone past the edit's position, or has missed an earlier edit.

        Example:
            ```python
            config = gr.configs.chunks("data/bridge", {"action": 0})
            first, second = (iter(gr.make_loader(config, None, host, 2)) for host in range(2))
            second.apply(first.refresh())
            ```
        """
        if edit is not None:
            self._follow(refreshing.applied(self._producer.run, edit, self._position if self._delivered else None))

    def _follow(self, run: Run) -> None:
        producer = self._producer.following(run)
        if producer.pipeline is not self._pipeline:
            self._stop(wait=False)
            self._damage.follow(producer.pipeline.datasets)
        self._producer = producer
        if self._on_refresh is not None:
            self._on_refresh(run)

    def seek(self, n: int | None = None, *, position: int | None = None) -> None:
        """Moves to any batch. Unlike `set_state`, it does not check that the data and the settings are unchanged.

        Args:
            n: The number of the batch that is to come next, counted from 0.
            position: Instead of `n`, the position in the stream at which the next batch is to start.

        Example:
            ```python
            it = iter(gr.make_loader(gr.configs.droid("data/droid")))
            it.seek(1000)
            assert it.get_state()["position"] == 1000 * 32
            ```
        """
        if position is None:
            position = self._size * arguments.integer("The batch to seek", n, 0, LAST_POSITION // self._size - 1)
        elif n is not None:
            raise ConfigError("Give seek either a batch's number or position=, not both.")
        self._move(arguments.integer("The position to seek", position, 0, LAST_POSITION))

    def metrics(self) -> dict[str, float]:
        """Measures the run since its first batch was asked for.

        `samples_per_second` counts the samples of all hosts. `wait_seconds` is the time that the loop has waited for
        batches, and `wait_fraction` is its share of all the time. `processes` is the number of helper processes or
        workers at the last batch, and `threads` that of the threads in this process, or in each worker. Each dataset's
        epochs so far are under `epochs/<number>`, and in a mixture also under `epochs/<name>`. With a frame cache,
        `frame_cache_hit_rate` is the share of this host's frames that were found in it. With `on_damage`,
        `damaged_samples` is the number of this host's samples that were masked or drawn again.

        Returns:
            A flat dict of numbers, for a logger.

        Example:
            ```python
            it = iter(gr.make_loader(gr.configs.droid("data/droid")))
            next(it)
            assert it.metrics()["epochs/0"] > 0
            ```
        """
        elapsed = time.perf_counter() - self._began if self._began else 0.0
        epochs = epochs_in(self._pipeline.order, self._position, self._pipeline.seed)
        names = () if self._pipeline.meeting is None else self._pipeline.names
        hit_rate = self._hits / max(self._frames, 1)
        return {
            "samples_per_second": self._delivered / elapsed if elapsed else 0.0,
            "wait_seconds": self._waited,
            "wait_fraction": self._waited / elapsed if elapsed else 0.0,
            "threads": self._producer.threads if self._delivered else 0,
            "processes": self._process_count,
            **({"frame_cache_hit_rate": hit_rate} if self._pipeline.has_frame_cache else {}),
            **({"damaged_samples": int(self._damage.damaged.sum())} if self._damage.is_counting else {}),
            **{f"epochs/{number}": count for number, count in enumerate(epochs)},
            **{f"epochs/{name}": epochs[number] for number, name in enumerate(names)},
        }

    def close(self) -> None:
        """Ends the iterator's threads and processes. Its state can still be read afterwards.

        Example:
            ```python
            it = iter(gr.make_loader(gr.configs.droid("data/droid")))
            next(it)
            it.close()
            ```
        """
        self._ended = True
        self._stop()

    def _move(self, position: int) -> None:
        if position != self._position:
            self._stop(wait=False)
            self._position = position

    def _stop(self, wait: bool = True) -> None:
        prefetch, self._prefetch, self._peeked = self._prefetch, None, None
        if prefetch is not None:
            prefetch.close(wait)

    def __enter__(self) -> "LoaderIterator":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stop(wait=kind is not KeyboardInterrupt)
        self.close()

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():
            self._stop(wait=False)

    def __repr__(self) -> str:
        return f"<iterator at position {self._position} of {self._producer!r}>"

    # Orbax's v1 interface. Grain's own writes a file for each process, and cannot restore on another number of them.

    async def save(self, directory: Any) -> Awaitable[None]:
        """Saves the state as one file for all processes. Orbax's v1 interface calls this.

        Args:
            directory: The folder that Orbax is creating for this item.

        Returns:
            The write, which Orbax awaits in the background.
        """
        text = json.dumps(self.get_state())

        async def write() -> None:
            path = await directory.await_creation()
            if jax.process_index() == 0:
                (path / _STATE_FILE).write_text(text)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        """Restores the state that `save` wrote, on any number of processes. Orbax's v1 interface calls this.

        Args:
            directory: The folder of this item in the checkpoint.

        Returns:
            The read, which Orbax awaits in the background.
        """

        async def read() -> None:
            self.set_state(json.loads((directory / _STATE_FILE).read_text()))

        return read()
