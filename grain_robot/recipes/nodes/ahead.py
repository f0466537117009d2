"""What nodes need to read samples before their turn, which only an iterator can let them do.

Reading ahead changes no sample. Without an `Ahead`, as in `loader.batch(n)`, the same nodes read each sample when
asked.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from grain_robot import threads
from grain_robot.storage.requests import is_outage

T = TypeVar("T")


class Ahead:
    """The batches that one iterator, or one of its workers, is going to make, and what nodes hold for them."""

    def __init__(self, starts: range, slots: np.ndarray, total: int | None) -> None:
        """Batch number `n` has the positions `starts[n] + slots`. Those from `total` on only fill up a last batch."""
        self.starts, self.slots, self.total = starts, slots, total
        self.oldest = 0  # Every batch before this one has been made.
        self._made: set[int] = set()
        self._held: dict[object, Any] = {}
        self._lock = threading.Lock()

    def held_by(self, owner: object, make: Callable[[], T]) -> T:
        with self._lock:
            if owner not in self._held:
                self._held[owner] = make()
            return self._held[owner]

    @contextlib.contextmanager
    def making(self, number: int) -> Iterator["Turn"]:
        try:
            yield Turn(self, number)
        finally:
            with self._lock:
                self._made.add(number)
                while self.oldest in self._made:
                    self._made.remove(self.oldest)
                    self.oldest += 1


@dataclasses.dataclass(frozen=True)
class Turn:
    """One batch of an `Ahead`."""

    ahead: Ahead
    number: int


class Job(Generic[T]):
    """Work that several batches need, which is done once, by the first thread that gets to it.

    If it fails, it has no result. The fault may lie in another batch's sample, so each batch then reads for itself.
    """

    def __init__(self, work: Callable[[], T]) -> None:
        self._work: Callable[[], T] | None = work
        self._lock = threading.Lock()
        self.result: T | None = None
        self.outage: Exception | None = None

    @property
    def is_done(self) -> bool:
        return self._work is None

    def run(self, wait: bool = False) -> None:
        """Does the work, unless another thread has begun it."""
        if not self._lock.acquire(wait):
            return
        try:
            if self._work is not None:
                self.result = self._work()
        except Exception as error:
            self.outage = error if is_outage(error) else None
        finally:
            self._work = None
            self._lock.release()


def finish(jobs: Sequence[Job[Any]]) -> None:
    """Does the jobs that nobody has begun, and only then waits for the others, so that no thread is idle for long."""
    unfinished = [job for job in jobs if not job.is_done]
    threads.for_each(Job.run, unfinished)
    for job in unfinished:
        job.run(wait=True)
        if job.outage:  # The bucket is down, and reading again would only wait for it a second time.
            raise job.outage
