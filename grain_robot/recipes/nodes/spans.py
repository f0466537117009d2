"""A mixture of many datasets, read in spans of several batches.

A call to a dataset's chain costs about the same for one small sample as for hundreds. With 200 datasets, each batch
would make nearly as many calls as it has samples. So an iterator calls each dataset once for a whole span.
"""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from grain_robot import threads
from grain_robot.core.tally import Tally
from grain_robot.recipes.nodes.ahead import Ahead, Job, finish
from grain_robot.recipes.nodes.base import Request, Samples

_SAMPLES_A_CALL, _BYTES_A_CALL = 256, 2 << 20  # Past either, a call's fixed cost no longer matters.
_MOST_BYTES = 256 << 20


class Part(NamedTuple):
    """One dataset's share of some indices."""

    dataset: int
    where: np.ndarray
    read: Callable[[], Samples]


class Combination(Protocol):
    def parts(self, indices: np.ndarray, request: Request) -> list[Part]: ...

    def joined(self, parts: Sequence[Part], found: list[Samples]) -> Samples: ...


def batches_in_a_span(datasets: int, slots: int, sample_bytes: int) -> int:
    samples = datasets * min(_SAMPLES_A_CALL, _BYTES_A_CALL // sample_bytes)
    return min(samples, _MOST_BYTES // sample_bytes) // slots


class _Span:
    def __init__(self, combination: Combination, starts: range, ahead: Ahead, request: Request) -> None:
        positions = (np.array(starts)[:, None] + ahead.slots).ravel()
        valid = np.ones(len(positions), bool) if ahead.total is None else positions < ahead.total
        self.tally, self.untaken = Tally(), len(starts)
        self._combination = combination
        self._parts = combination.parts(
            positions, dataclasses.replace(request, valid=valid, tally=self.tally, turn=None)
        )
        self.reads = [Job(part.read) for part in self._parts]
        self.join = Job(self._joined)

    def _joined(self) -> Samples | None:
        found, self.reads = [job.result for job in self.reads], []
        if any(samples is None for samples in found):
            return None
        return self._combination.joined(self._parts, found)  # type: ignore[arg-type]


class Spans:
    """The spans of one iterator: the one whose batches are being given out, and the next."""

    def __init__(self, combination: Combination, count: int) -> None:
        """`count` is the number of batches in a span."""
        self._combination, self._count = combination, count
        self._spans: dict[int, _Span] = {}
        self._next = 0  # The first span that has not been planned.
        self._lock = threading.Lock()

    def take(self, request: Request) -> Samples | None:
        """The batch whose turn it is. None if anything in its span failed, which need not concern this batch."""
        assert request.turn is not None
        ahead, (number, place) = request.turn.ahead, divmod(request.turn.number, self._count)
        with self._lock:
            while self._next <= number + 1 and (starts := ahead.starts[self._next * self._count :][: self._count]):
                self._spans[self._next] = _Span(self._combination, starts, ahead, request)
                self._next += 1
            span, following = self._spans[number], self._spans.get(number + 1)
            span.untaken -= 1
            if not span.untaken:
                del self._spans[number]
        if not span.join.is_done:
            finish(span.reads)
            finish([span.join])
        if following is not None:  # Each batch does its share of the next span, so that none takes much longer.
            threads.for_each(Job.run, following.reads[place :: self._count])
        if span.join.result is None:
            return None
        start = ahead.starts[request.turn.number]
        request.tally.damage += [
            case for case in span.tally.damage if start <= case.position <= start + ahead.slots[-1]
        ]
        request.tally.lookups += span.tally.lookups if place == 0 else []
        part, samples = slice(place * len(ahead.slots), (place + 1) * len(ahead.slots)), span.join.result
        return Samples({key: _copy(value[part]) for key, value in samples.batch.items()}, samples.labels[part])


def _copy(values: np.ndarray) -> np.ndarray:
    copy = threads.empty(values.shape, values.dtype)
    copy[...] = values
    return copy
