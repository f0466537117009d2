"""Builds the next few batches on threads."""

import collections
import concurrent.futures as futures
from collections.abc import Callable, Iterable
from typing import Any

from grain_robot import threads


class Prefetch:
    """The results of `make(start)`, in order, with `depth` of them in the making."""

    def __init__(self, make: Callable[[int], Any], starts: Iterable[int], size: int, depth: int) -> None:
        self._make, self._starts, self._pool = make, iter(starts), threads.Pool(size)
        self._jobs: collections.deque[futures.Future[Any]] = collections.deque()
        for _ in range(depth):
            self._submit()

    def _submit(self) -> None:
        start = next(self._starts, None)
        if start is not None:
            self._jobs.append(self._pool.submit(self._make, start))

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
