"""Builds the next few batches on threads."""

import concurrent.futures as futures
import functools
import queue
import threading
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, Protocol

from grain_robot import threads
from grain_robot.core.tally import Tally
from grain_robot.core.tree import Flat


class Prepared(NamedTuple):
    read: Flat
    finished: dict[str, Any]  # as the loop gets it
    tallies: Sequence[Tally]  # one from each process that worked on it


class Processes(Protocol):
    """The other processes that a prefetch's results may come from."""

    wait_seconds: float  # The prefetch adds the time that its caller waits.

    @property
    def process_count(self) -> int:
        """How many are at work."""

    def close(self) -> None:
        """Ends them."""


class _Outcome(NamedTuple):
    result: Any
    error: BaseException | None


class Prefetch:
    """The results of `make(number)`, in order, with `depth` of them in the making.

    The first result has all the threads to itself, because training waits for it.

    Ctrl-C can stop the caller between any two instructions, and would leave a lock of a future or an executor held
    for good. So the caller touches only a dict and two simple queues, and a thread of its own hands out the jobs.

    Attributes:
        taken: How many results `advance` has passed.
    """

    def __init__(
        self,
        make: Callable[[int], Any],
        numbers: Sequence[int],
        size: int,
        depth: int,
        processes: Processes | None = None,
    ) -> None:
        self.taken = 0
        self.processes = processes
        self._depth = depth
        self._pool = threads.Pool(size)
        self._outcomes: dict[int, _Outcome] = {}
        self._arrivals: queue.SimpleQueue[None] = queue.SimpleQueue()  # Wakes the caller.
        self._wanted: queue.SimpleQueue[int | None] = queue.SimpleQueue()  # How many results to begin, or None to end.
        self._wanted.put(1)
        self._scheduler = threading.Thread(
            target=self._schedule, args=(make, numbers), name="grain_robot-prefetch", daemon=True
        )
        self._scheduler.start()

    def _schedule(self, make: Callable[[int], Any], numbers: Sequence[int]) -> None:
        begun = 0
        while (wanted := self._wanted.get()) is not None:
            while begun < min(wanted, len(numbers)):
                self._begin(begun, functools.partial(make, numbers[begun]))
                begun += 1
        if self.processes is not None:
            self.processes.close()
        self._pool.close()
        self._outcomes.clear()

    def _begin(self, index: int, work: Callable[[], Any]) -> None:
        try:
            job = self._pool.submit(work)
        except RuntimeError as error:  # Python is exiting, or the system allows no more threads.
            job = futures.Future()
            job.set_exception(error)
        job.add_done_callback(functools.partial(self._deliver, index))

    def _deliver(self, index: int, job: futures.Future[Any]) -> None:
        try:
            self._outcomes[index] = _Outcome(job.result(), None)
        except BaseException as error:
            self._outcomes[index] = _Outcome(None, error)
        self._arrivals.put(None)
        if index == 0:
            self._wanted.put(self._depth)

    def is_done(self) -> bool:
        """Whether the next result, or its error, is there already."""
        return self.taken in self._outcomes

    def peek(self) -> Any:
        if self.taken and not self.is_done():
            self._wanted.put(self.taken + self._depth)  # An interrupt may have kept `advance` from asking.
        while not self._arrivals.empty() or (outcome := self._outcomes.get(self.taken)) is None:
            began = time.perf_counter()
            self._arrivals.get()
            if self.processes is not None:
                self.processes.wait_seconds += time.perf_counter() - began
            if self._pool.closed:
                raise futures.CancelledError
        if outcome.error is not None:
            raise outcome.error
        return outcome.result

    def advance(self) -> None:
        self.taken += 1
        del self._outcomes[self.taken - 1]
        self._wanted.put(self.taken + self._depth)

    def close(self, wait: bool = True) -> None:
        self._pool.closed = True
        self._wanted.put(None)
        self._arrivals.put(None)  # Another thread may be waiting in `peek`.
        if wait:
            self._scheduler.join()


def prefetched(make: Callable[[int], Any], numbers: Sequence[int], size: int, depth: int) -> Generator[Any, None, None]:
    """Each result of a `Prefetch` in turn. Closing the iterator ends its threads."""
    prefetch = Prefetch(make, numbers, size, depth)
    try:
        for _ in numbers:
            yield prefetch.peek()
            prefetch.advance()
    finally:
        prefetch.close(wait=False)
