"""The event stores beside a dataset's modalities."""

import abc
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from grain_robot.errors import DatasetError, abridged
from grain_robot.sources.base import EpisodeSource
from grain_robot.storage import documents
from grain_robot.storage.location import Location
from grain_robot.storage.snapshot import Snapshot

_log = logging.getLogger("grain_robot")
NameFilter: TypeAlias = Callable[[str], object]
METADATA_KEY = "_events"


class Event(NamedTuple):
    """Sorts into MineStudio's order."""

    name: str
    store: int
    number: int
    episode: int
    frame: int


class EventStores(abc.ABC):
    """A source that has event stores beside it. Any other keeps its events in its episodes' metadata."""

    @abc.abstractmethod
    def stored_events(self, keep: NameFilter) -> list[Event]: ...


def find_events(source: EpisodeSource, keep: NameFilter) -> list[Event]:
    """The events of a MineStudio source, or of its converted copy, whose names are kept."""
    if isinstance(source, EventStores):
        return source.stored_events(keep)
    stored = source.metadata_column(METADATA_KEY)
    if all(events is None for events in stored):
        raise DatasetError(f"{source.source_info.name} has no events.")
    found = (Event(n, s, i, episode, f) for episode, events in enumerate(stored) for n, s, i, f in events or ())
    return sorted(event for event in found if keep(event.name))


def conversion_metadata(
    stores: Sequence[Location], snapshot: Snapshot, episodes: Sequence[str]
) -> list[dict[str, Any]]:
    """Each episode's events, as a converted dataset keeps them."""
    if not stores:
        return [{}] * len(episodes)
    metadata: list[dict[str, Any]] = [{METADATA_KEY: []} for _ in episodes]
    for event in read_events(stores, snapshot, episodes, lambda name: True):
        metadata[event.episode][METADATA_KEY].append([event.name, event.store, event.number, event.frame])
    return metadata


def stores_of(roots: Sequence[Location]) -> list[Location]:
    return [root / name / "data.mdb" for root in roots for name in root.folders() if name.lower() == "event"]


def read_events(
    stores: Sequence[Location], snapshot: Snapshot, episodes: Sequence[str], keep: NameFilter
) -> list[Event]:
    from grain_robot.formats.minestudio import database, pickles

    numbers = {name: number for number, name in enumerate(episodes)}
    events = []
    unusable = []
    for store, file in enumerate(stores):
        with documents.parsing(file), database.reading(file, snapshot) as get:
            try:
                names = {code: name for name, code in pickles.loads(get("__codebook__")).items()}
            except database.LookupFailed:
                names = {}
            for name, info in pickles.loads(get("__event_info__")).items():
                if not keep(name):
                    continue
                for number in range(info["__num_items__"]):
                    code, frame, _ = pickles.loads(get(repr((name, number))))
                    episode = names[code] if names else code
                    if episode in numbers:
                        events.append(Event(name, store, number, numbers[episode], int(frame)))
                    else:
                        unusable.append(episode)
    if unusable:
        _log.warning(
            "Left out %d events in episodes that are not usable: %s.",
            len(unusable),
            abridged(sorted(set(unusable))),
        )
    return sorted(events)
