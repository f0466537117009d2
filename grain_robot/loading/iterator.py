"""The iterator of batches, whose whole state is one position."""

import collections
import json
import sys
import time
from collections.abc import Awaitable, Mapping
from typing import TYPE_CHECKING, Any

import grain
import jax

from grain_robot import arguments
from grain_robot.errors import ConfigError, DatasetError, StateError
from grain_robot.loading import state as states
from grain_robot.loading.build import LAST_POSITION
from grain_robot.loading.prefetch import Prefetch

if TYPE_CHECKING:
    from grain_robot.loading.loader import Loader

_STATE_FILE = "state.json"
_REMEMBERED = 64


class LoaderIterator(grain.DatasetIterator):
    """Counts the batches that it has delivered, never those prefetched. A failed read moves nothing.

    Example:
        it = iter(loader)
        state = it.get_state()
        batch = next(it)
        it.set_state(state)  # next(it) is that batch again
    """

    def __init__(self, loader: "Loader") -> None:
        super().__init__()
        self._loader, self._stream = loader, loader._stream
        self._position = 0
        self._prefetch: Prefetch | None = None
        self._ended = False
        # Each recent batch's `valid` array, by which it is known again, and its position.
        self._recent: collections.deque[tuple[Any, int]] = collections.deque(maxlen=_REMEMBERED)
        self._began: float | None = None
        self._waited, self._delivered = 0.0, 0

    def __next__(self) -> dict[str, Any]:
        batch = self.peek()
        assert self._prefetch is not None
        self._prefetch.advance()
        start, self._position = self._position, self._end_of(self._position)
        self._recent.append((batch["valid"], start))
        self._delivered += self._position - start
        return batch

    def _end_of(self, start: int) -> int:
        # The rows that fill up a last batch are not consumed, so a longer run can go on from the true end.
        return min(start + self._loader._batch_size, self._stream.total or LAST_POSITION)

    def peek(self) -> dict[str, Any]:
        """The batch that `next` will return, without counting it: for shapes, or to initialise a model."""
        began = time.perf_counter()
        self._began = self._began or began
        self.start_prefetch()
        if self._prefetch is None:
            raise StopIteration
        try:
            return self._prefetch.peek()
        except Exception as error:
            self._stop()  # What was prefetched may have met the same passing fault.
            if not isinstance(error, DatasetError):
                raise
            following = -(-self._position // self._loader._batch_size) + 1
            raise DatasetError(
                f"{error} The state has not moved, so next() tries batch {following - 1} again. To step over it, call "
                f"seek({following}) on every host; `grain-robot validate` lists all damage."
            ) from error
        finally:
            self._waited += time.perf_counter() - began

    def start_prefetch(self) -> None:
        """Starts on the next batches now, such as while the model is being restored."""
        if self._ended:
            raise ConfigError("This iterator is closed. iter(loader) makes another.")
        if not self._loader._starts(self._position):
            self._stop()
        elif self._prefetch is None:
            self._prefetch = self._loader._prefetch(self._position)

    def get_state(
        self, *, after: Mapping[str, Any] | None = None, before: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Plain JSON, equal on all hosts, from which the first batch not yet delivered comes next.

        A loop that has fetched ahead names a batch instead: `after` the last one it trained on, or `before` the first
        one it has not.
        """
        position, batch = self._position, before if after is None else after
        if after is not None and before is not None:
            raise ConfigError("Give either after= or before=, not both.")
        if batch is not None:
            valid = batch.get("valid") if isinstance(batch, Mapping) else None
            start = next((start for each, start in reversed(self._recent) if each is valid), None)
            if start is None:
                raise StateError(f"That is not one of the last {_REMEMBERED} batches, as this iterator returned them.")
            position = start if after is None else self._end_of(start)
        return states.state_at(self._stream, position)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Continues from a state, at once, with any batch size or number of hosts. Refuses another stream's."""
        self._move(states.position_in(self._stream, state))

    def seek(self, n: int) -> None:
        """Makes batch `n` the next one, unchecked."""
        size = self._loader._batch_size
        self._move(arguments.integer("The batch to seek", n, 0, LAST_POSITION // size - 1) * size)

    def metrics(self) -> dict[str, float]:
        """For a logger: global samples a second and waiting since the first batch, and each dataset's epochs."""
        elapsed = time.perf_counter() - self._began if self._began else 0.0
        epochs = self._stream.order.epochs(self._position)
        return {
            "samples_per_second": self._delivered / elapsed if elapsed else 0.0,
            "wait_seconds": self._waited,
            "wait_fraction": self._waited / elapsed if elapsed else 0.0,
            **{f"epochs/{number}": count for number, count in enumerate(epochs)},
        }

    def close(self) -> None:
        """Ends its threads and workers. The state can still be read."""
        self._ended = True
        self._stop()

    def _move(self, position: int) -> None:
        if position != self._position:
            self._stop(wait=False)
            self._position = position

    def _stop(self, wait: bool = True) -> None:
        prefetch, self._prefetch = self._prefetch, None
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
        return f"<iterator at position {self._position} of {self._loader!r}>"

    # Orbax's v1 interface. Grain's own writes a file for each process, and cannot restore on another number of them.

    async def save(self, directory: Any) -> Awaitable[None]:
        text = json.dumps(self.get_state())

        async def write() -> None:
            path = await directory.await_creation()
            if jax.process_index() == 0:
                (path / _STATE_FILE).write_text(text)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        async def read() -> None:
            self.set_state(json.loads((directory / _STATE_FILE).read_text()))

        return read()
