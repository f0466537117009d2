"""Builds the next few batches on threads."""

import collections
import concurrent.futures as futures
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from grain_robot import threads
from grain_robot.core.tally import Tally
from grain_robot.core.tree import Flat


class Prepared(NamedTuple):
    read: Flat
    finished: dict[str, Any]  # as the loop gets it
    tallies: Sequence[Tally]  # one from each process that worked on it


class Prefetch:
    """The results of `make(number)`, in order, with `depth` of them in the making.

    The first result has all the threads to itself, because training waits for it.
    """

    def __init__(self, make: Callable[[int], Any], numbers: Iterable[int], size: int, depth: int) -> None:
        self._make, self._numbers, self._pool, self._depth = make, iter(numbers), threads.Pool(size), depth
        self._jobs: collections.deque[futures.Future[Any]] = collections.deque()
        self._lock = threading.RLock()
        self._fill(1)
        if self._jobs:
            self._jobs[0].add_done_callback(self._after_first)

    def _after_first(self, _: object) -> None:
        with contextlib.suppress(RuntimeError):  # Python is exiting, and takes no new jobs.
            self._fill(self._depth)

    def _fill(self, depth: int) -> None:
        with self._lock:
            for number in itertools.islice(self._numbers, depth - len(self._jobs)):
                self._jobs.append(self._pool.submit(self._make, number))

    def is_done(self) -> bool:
        """Whether the next result, or its error, is there already."""
        return bool(self._jobs) and self._jobs[0].done()

    def peek(self) -> Any:
        return self._jobs[0].result()

    def advance(self) -> None:
        self._jobs.popleft()
        self._fill(self._depth)

    def close(self, wait: bool = True) -> None:
        with self._lock:
            self._numbers = iter(())
            self._jobs.clear()
        self._pool.close(wait)
