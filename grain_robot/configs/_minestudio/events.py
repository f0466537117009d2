"""Anchors at recorded events, chosen as MineStudio's EventDataset chooses them."""

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from grain_robot.recipes import Anchors, Filter
from grain_robot.sources.base import EpisodeSource

_EARLIEST_FRAME = 128  # MineStudio skips earlier events, whatever the window's length.


class Event(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def store(self) -> int: ...
    @property
    def episode(self) -> int: ...
    @property
    def frame(self) -> int: ...


def _thinned(events: Iterable[Event], min_nearby: int | None) -> Iterable[Event]:
    last_kept: dict[int, int] = {}
    for event in events:
        near = (
            min_nearby is not None
            and event.episode in last_kept
            and event.frame - last_kept[event.episode] <= min_nearby
        )
        if event.frame >= _EARLIEST_FRAME and not near:
            last_kept[event.episode] = event.frame
            yield event


def event_anchors(
    events: Sequence[Event],
    lead: int,
    min_nearby: int | None,
    max_within: int | None,
    part: str | None,
    train_fraction: float,
) -> tuple[Anchors, list[str]]:
    """An anchor `lead` steps before each kept event, name after name, and the names that the anchors' labels number."""
    names = []
    rows = []
    for label, (name, named) in enumerate(itertools.groupby(events, lambda event: event.name)):
        stores = itertools.groupby(named, lambda event: event.store)
        kept = [event for _, stored in stores for event in itertools.islice(_thinned(stored, min_nearby), max_within)]
        cut = int(len(kept) * train_fraction)
        chosen = kept if part is None else kept[:cut] if part == "train" else kept[cut:]
        rows += [(event.episode, max(event.frame - lead, 0), 1, label) for event in chosen]
        names.append(name)
    episodes, steps, counts, labels = np.array(rows, np.int64).reshape(-1, 4).T
    return Anchors(episodes, steps, counts, labels), names


def apart_from(anchors: Anchors, others: Anchors, span: int) -> Anchors:
    """The events whose windows, of `span` frames, overlap with none of the others'."""
    starts = collections.defaultdict(list)
    for episode, step in sorted(zip(others.episodes.tolist(), others.firsts.tolist(), strict=True)):
        starts[episode].append(step)
    is_apart = np.zeros(len(anchors), bool)
    episodes, steps, labels = anchors.take(np.arange(len(anchors)))
    for number, (episode, step) in enumerate(zip(episodes.tolist(), steps.tolist(), strict=True)):
        first_overlapping = bisect.bisect_right(starts[episode], step - span)
        first_later = bisect.bisect_left(starts[episode], step + span)
        is_apart[number] = first_overlapping == first_later
    return Anchors(episodes[is_apart], steps[is_apart], np.ones(is_apart.sum(), np.int64), labels[is_apart])


@dataclasses.dataclass(frozen=True)
class AtEvents(Filter):
    """Puts anchors at events in place of those at every step. It comes before any filter of steps."""

    events: Anchors

    def keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        return self.events.in_episodes(anchors.distinct_episodes())

    def _label(self) -> str:
        return "the events"
