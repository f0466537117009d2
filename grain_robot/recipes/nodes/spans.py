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

_SAMPLES_A_CALL, _BYTES_A_CALL = 256, 2 << 20  # Above either size, a call's fixed cost no longer matters.
_MOST_BYTES = 256 << 20
_MOST_BYTES_AT_FIRST = 32 << 20  # The first batch waits for its whole span, so spans start small and double.


class Part(NamedTuple):
    """One dataset's share of some indices."""

    dataset: int
    where: np.ndarray
    read: Callable[[], Samples]


class Combination(Protocol):
    def parts(self, indices: np.ndarray, request: Request) -> list[Part]: ...

    def joined(self, parts: Sequence[Part], found: list[Samples]) -> Samples: ...


class _Span:
    def __init__(self, combination: Combination, numbers: range, ahead: Ahead, request: Request) -> None:
        """`numbers` are those of its batches."""
        positions = (np.array(ahead.starts[numbers.start : numbers.stop])[:, None] + ahead.slots).ravel()
        valid = np.ones(len(positions), bool) if ahead.total is None else positions < ahead.total
        self.tally, self.numbers, self.untaken = Tally(), numbers, len(numbers)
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

    def __init__(self, combination: Combination, datasets: int, slots: int, sample_bytes: int) -> None:
        samples = min(datasets * min(_SAMPLES_A_CALL, _BYTES_A_CALL // sample_bytes), _MOST_BYTES // sample_bytes)
        self._combination, self._most_batches = combination, samples // slots
        self._next = range(max(1, min(samples, _MOST_BYTES_AT_FIRST // sample_bytes) // slots))  # Not yet planned.
        self._spans: list[_Span] = []
        self._lock = threading.Lock()

    def _claim(self, ahead: Ahead, number: int, request: Request) -> tuple[_Span, _Span | None]:
        """A batch's span, and the one after it."""
        with self._lock:
            while self._next.start < len(ahead.starts) and (not self._spans or self._spans[-1].numbers.start <= number):
                self._spans.append(
                    _Span(self._combination, self._next[: len(ahead.starts) - self._next.start], ahead, request)
                )
                self._next = range(self._next.stop, self._next.stop + min(2 * len(self._next), self._most_batches))
            span = next(each for each in self._spans if number in each.numbers)
            following = next((each for each in self._spans if each.numbers.start == span.numbers.stop), None)
            span.untaken -= 1
            if not span.untaken:
                self._spans.remove(span)
        return span, following

    def take(self, request: Request) -> Samples | None:
        """The batch whose turn it is. None if spans do not pay, or if anything in this one failed, for any batch."""
        assert request.turn is not None
        if self._most_batches < 2:
            return None
        ahead, number = request.turn.ahead, request.turn.number
        span, following = self._claim(ahead, number, request)
        place = number - span.numbers.start
        if not span.join.is_done:
            finish(span.reads)
            finish([span.join])
        if following is not None:  # Each batch does its share of the next span, so that none takes much longer.
            threads.for_each(Job.run, following.reads[place :: len(span.numbers)])
        if span.join.result is None:
            return None
        start = ahead.starts[number]
        request.tally.damage += [
            case for case in span.tally.damage if start <= case.position <= start + ahead.slots[-1]
        ]
        if place == 0:  # The first batch reports the lookups of the whole span.
            request.tally.lookups += span.tally.lookups
        part, samples = slice(place * len(ahead.slots), (place + 1) * len(ahead.slots)), span.join.result
        return Samples({key: _copy(value[part]) for key, value in samples.batch.items()}, samples.labels[part])


def _copy(values: np.ndarray) -> np.ndarray:
    copy = threads.empty(values.shape, values.dtype)
    copy[...] = values
    return copy
