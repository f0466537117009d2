"""Reads several batches of a mixture of many datasets at once.

A call to a dataset costs about the same for one small sample as for hundreds. With 200 datasets, each batch would make
nearly as many calls as it has samples.

A *span* is a row of batches. Each dataset's part of it is one job, and the first batch that needs the span merges them.
"""

import functools
import threading

import numpy as np

from grain_robot import threads
from grain_robot.caches.memory import budget_bytes
from grain_robot.core.spec import sample_bytes
from grain_robot.core.tally import Tally
from grain_robot.core.tree import copy_of
from grain_robot.loading.ahead.jobs import Job, Schedule, finish
from grain_robot.order.picks import Picks
from grain_robot.pipeline.batch import Batch, Decode
from grain_robot.pipeline.pipeline import Pipeline

_FEWEST_DATASETS = 4
_SAMPLES_A_CALL, _BYTES_A_CALL = 256, 2 << 20  # Above either size, a call's fixed cost no longer matters.
_MOST_BYTES_AT_FIRST = 32 << 20  # The first batch waits for its whole span, so spans start small and double.
_SPANS_AT_ONCE = 3  # Two are held, and a third exists while it is merged.
_SPANS_IN_THE_BUDGET = 4


class _Span:
    def __init__(self, pipeline: Pipeline, schedule: Schedule, decode: Decode, numbers: range) -> None:
        """`numbers` are those of its batches."""
        self._pipeline = pipeline
        self._schedule = schedule
        self._decode = decode
        self._parts: list[Picks] = []
        self.numbers = numbers
        self.untaken = len(numbers)
        self.report = Tally()
        self.picking = Job(self._pick)
        self.reads: list[Job[Batch]] = []
        self.merging = Job(self._merge)

    def _pick(self) -> None:
        positions = np.concatenate([self._schedule.positions(number) for number in self.numbers])
        self._parts = self._pipeline.pick(positions, self._schedule.end)
        part_of = functools.partial(self._pipeline.part, decode=self._decode, report=self.report)
        self.reads = [Job(functools.partial(part_of, picks)) for picks in self._parts]

    def _merge(self) -> Batch | None:
        found = {}
        for picks, job in zip(self._parts, self.reads, strict=True):
            if job.result is None:
                return None
            found[id(picks)] = job.result
        self.reads = []  # Each part is then freed as soon as it is copied.
        return self._pipeline.merged(self._parts, lambda picks: found.pop(id(picks)), self.report) if found else None


class Spans:
    """The spans of one iterator: the one whose batches are being given out, and the next."""

    def __init__(self, pipeline: Pipeline, schedule: Schedule, decode: Decode, sample_size: int, samples: int) -> None:
        """A span grows to so many `samples`, each of `sample_size` bytes."""
        slots = len(schedule.slots)
        first_batches = max(1, min(samples, _MOST_BYTES_AT_FIRST // sample_size) // slots)
        self.most_bytes = _SPANS_AT_ONCE * samples * sample_size
        self._pipeline = pipeline
        self._schedule = schedule
        self._decode = decode
        self._most_batches = samples // slots
        self._upcoming = range(first_batches)  # The batches of the first span that has not been planned.
        self._spans: list[_Span] = []
        self._lock = threading.Lock()

    @classmethod
    def if_they_pay(cls, pipeline: Pipeline, schedule: Schedule, decode: Decode) -> "Spans | None":
        if len(pipeline.branches) < _FEWEST_DATASETS:
            return None
        # A transform may make a sample much smaller than it was when it was read, so the readers' specs count too.
        specs = [pipeline.merged_spec, *(step.spec for step in pipeline.every_step if step.readers)]
        size = max(sample_bytes(spec.values()) for spec in specs)
        wanted = len(pipeline.branches) * min(_SAMPLES_A_CALL, _BYTES_A_CALL // size)
        samples = min(wanted, budget_bytes() // _SPANS_IN_THE_BUDGET // size)
        if samples < 2 * len(schedule.slots):
            return None
        return cls(pipeline, schedule, decode, size, samples)

    def _claim(self, number: int) -> tuple[_Span, _Span | None]:
        """A batch's span, and the one after it."""
        batch_count = len(self._schedule.starts)
        with self._lock:
            while self._upcoming.start < batch_count and (not self._spans or self._spans[-1].numbers.start <= number):
                numbers = range(self._upcoming.start, min(self._upcoming.stop, batch_count))
                self._spans.append(_Span(self._pipeline, self._schedule, self._decode, numbers))
                length = min(2 * len(self._upcoming), self._most_batches)
                self._upcoming = range(self._upcoming.stop, self._upcoming.stop + length)
            span = next(span for span in self._spans if number in span.numbers)
            following = next((later for later in self._spans if later.numbers.start == span.numbers.stop), None)
            span.untaken -= 1
            if not span.untaken:
                self._spans.remove(span)
        return span, following

    def take(self, number: int, report: Tally) -> Batch | None:
        """A batch before the mixture's own transforms. It is None if anything in its span failed, for any batch."""
        span, following = self._claim(number)
        place = number - span.numbers.start
        if not span.merging.is_done:
            finish([span.picking])
            finish(span.reads)
            finish([span.merging])
        if following is not None:  # Each batch does its share of the next span, so that none takes much longer.
            following.picking.run(wait=True)
            threads.for_each(Job.run, following.reads[place :: len(span.numbers)])
        whole = span.merging.result
        if whole is None:
            return None
        size = len(self._schedule.slots)
        own = slice(place * size, (place + 1) * size)
        report.damage += [case for case in span.report.damage if own.start <= case.slot < own.stop]
        if place == 0:  # The first batch reports the lookups of the whole span.
            report.lookups += span.report.lookups
        return Batch(whole.picks.at(own), {key: copy_of(values[own]) for key, values in whole.arrays.items()}, report)
