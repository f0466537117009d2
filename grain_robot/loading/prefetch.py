"""Builds the next few batches on threads."""

import collections
import concurrent.futures as futures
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
    """The results of `make(number)`, in order, with `depth` of them in the making."""

    def __init__(self, make: Callable[[int], Any], numbers: Iterable[int], size: int, depth: int) -> None:
        self._make, self._numbers, self._pool = make, iter(numbers), threads.Pool(size)
        self._jobs: collections.deque[futures.Future[Any]] = collections.deque()
        for _ in range(depth):
            self._submit()

    def _submit(self) -> None:
        number = next(self._numbers, None)
        if number is not None:
            self._jobs.append(self._pool.submit(self._make, number))

    def is_done(self) -> bool:
        """Whether the next result, or its error, is there already."""
        return bool(self._jobs) and self._jobs[0].done()

    def peek(self) -> Any:
        return self._jobs[0].result()

    def advance(self) -> None:
        self._jobs.popleft()
        self._submit()

    def close(self, wait: bool = True) -> None:
        self._jobs.clear()
        self._pool.close(wait)
