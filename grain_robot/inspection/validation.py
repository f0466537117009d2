"""Reads a whole dataset, and lists what is wrong with it."""

import collections
import dataclasses
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from grain_robot.core.field import is_float
from grain_robot.errors import DatasetError, abridged, describe
from grain_robot.formats.opening import DatasetPath, open_scan
from grain_robot.formats.rlds.scan import RldsScan
from grain_robot.formats.scan import Episode, Scan, SourceScan
from grain_robot.inspection.summary import instruction_fields
from grain_robot.scoring.measures.cameras import Watch
from grain_robot.scoring.measures.comparing import originals
from grain_robot.scoring.measures.meter import Measures, Meter, for_each_episode
from grain_robot.scoring.measures.outliers import outliers
from grain_robot.scoring.measures.signals import Roles
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.info import AboutTheDataset, ByModality
from grain_robot.sources.labels.names import own_numbers
from grain_robot.sources.splits import select_split
from grain_robot.sources.timed.stream import FOR_A_LOOK

_NOT_FINITE = "holds NaN or infinity"
_ALL_BLACK = "is black in every frame"
_NO_INSTRUCTION = "is an empty instruction"
_OFTEN_ABSENT = 0.25  # A camera that is black throughout so many episodes was not there in those.


@dataclasses.dataclass(frozen=True)
class Problem:
    is_damage: bool  # Otherwise a warning: the data reads, but may not be what was meant.
    message: str
    split: str | None = None
    episodes: tuple[int, ...] = ()  # It has none if it is about the dataset as a whole.


@dataclasses.dataclass(frozen=True)
class Report:
    problems: list[Problem]
    good: dict[str, list[Any]]  # Each split's episodes that no problem names.
    episodes: int


class _Place(NamedTuple):
    """Where an episode is. `number` counts within its split."""

    shard: int
    split: str
    number: int
    file: str


def validate(
    path: DatasetPath,
    action: Sequence[str] | None = None,
    state: Sequence[str] | None = None,
) -> Report:
    scan = open_scan(path, timing=FOR_A_LOOK)
    checker = _Checker(scan, Meter(scan, Roles.of(scan, action, state)))
    for_each_episode(scan, "Validating", checker.check)
    problems = sorted(checker.problems(), key=lambda problem: not problem.is_damage)
    return Report(problems, _good_episodes(scan, problems), sum(shard.episodes for shard in scan.shards))


def _goes_by_name(source: EpisodeSource) -> bool:
    reasons = source.source_info.left_out.values()
    return any(isinstance(reason, ByModality) for reason in reasons) and all(source.metadata_column("name"))


class _Checker:
    def __init__(self, scan: Scan, meter: Meter) -> None:
        self._scan = scan
        self._meter = meter
        self._lock = threading.Lock()
        self._instructions = [name for name in instruction_fields(scan.fields) if name not in scan.named_only]
        self._damage: dict[str, list[_Place]] = collections.defaultdict(list)  # by message
        self._notes: dict[str, list[_Place]] = collections.defaultdict(list)  # The format's own, by message.
        self._faults: dict[tuple[str, str], list[_Place]] = collections.defaultdict(list)  # by field and fault
        self._ranges: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._episodes_read: collections.Counter[str] = collections.Counter()  # For each field, those that have steps.
        self._empty: list[_Place] = []
        self._measures: dict[_Place, Measures] = {}

    def check(self, episode: Episode | DatasetError, shard: int, place_in_shard: int) -> None:
        scan = self._scan
        file = str(scan.root / scan.files[shard]) if isinstance(scan, RldsScan) else scan.name
        place = _Place(shard, scan.shards[shard].split, scan.shards[shard].first + place_in_shard, file)
        damage = [str(episode)] if isinstance(episode, DatasetError) else self._read(episode, place)
        with self._lock:
            for message in dict.fromkeys(damage):
                self._damage[message].append(place)

    def _read(self, episode: Episode, place: _Place) -> list[str]:
        """Notes what is odd about an episode, and returns its damage."""
        damage = []
        notes = []
        faults = []
        signals = {}
        cameras = {}
        read = []
        for name in [None, *self._scan.fields]:
            try:
                if name is None:
                    episode.metadata()
                    notes = episode.warnings()
                    continue
                if self._scan.fields[name].kind == "image":
                    cameras[name] = Watch(episode, name, self._scan.fields[name])
                    if black := cameras[name].black_frames:
                        faults.append((name, _ALL_BLACK if black == episode.length else "has black frames"))
                else:
                    values = episode.values(name)
                    faults += [(name, fault) for fault in self._faults_of(name, values)]
                    if name in self._meter.roles.names:
                        signals[name] = values
                read.append(name)
            except DatasetError as error:
                damage.append(str(error))
            except ValueError as error:
                damage.append(f"{place.file}: cannot decode {name!r}: {describe(error)}.")
        if any((name, _NO_INSTRUCTION) not in faults for name in self._instructions):  # Other wordings are optional.
            optional = [(name, _NO_INSTRUCTION) for name in self._instructions[1:]]
            faults = [fault for fault in faults if fault not in optional]
        measures = self._meter.measure(episode.length, signals, cameras) if episode.length and not damage else None
        with self._lock:
            for note in dict.fromkeys(notes):
                self._notes[note].append(place)
            for fault in faults:
                self._faults[fault].append(place)
            if episode.length:
                self._episodes_read.update(read)
            else:
                self._empty.append(place)
            if measures is not None:
                self._measures[place] = measures
        return damage

    def _faults_of(self, name: str, values: np.ndarray) -> Iterator[str]:
        if name in self._instructions and len(values) and not any(text.strip() for text in values.flat):
            yield _NO_INSTRUCTION
        if values.dtype.hasobject or not values.size:
            return
        if not np.isfinite(values).all():
            yield _NOT_FINITE
        if (is_float(values.dtype) or values.dtype == bool) and values.ndim <= 2:
            low = values.min(axis=0)
            high = values.max(axis=0)
            with self._lock:
                known = self._ranges.get(name, (low, high))
                self._ranges[name] = np.minimum(low, known[0]), np.maximum(high, known[1])

    def problems(self) -> Iterator[Problem]:
        for message, places in sorted(self._damage.items()):
            yield from _by_split(message, places, is_damage=True)
        yield from self._of_the_dataset()
        yield from self._of_the_format()
        yield from self._of_fields()
        yield from _by_file("an episode has no steps", self._empty)
        places = sorted(self._measures)
        measures = [self._measures[place] for place in places]
        findings: dict[str, list[_Place]] = collections.defaultdict(list)
        for finding, episode in outliers(measures, self._meter.usual_lag):
            holders = findings[finding]
            if episode is not None:
                holders.append(places[episode])
        for finding, holders in findings.items():
            if holders:
                yield from _by_file(finding, holders)
            else:
                yield Problem(False, f"{self._scan.name}: {finding}.")
        yield from self._duplicates()

    def _of_the_dataset(self) -> Iterator[Problem]:
        scan = self._scan
        if isinstance(scan, SourceScan):
            info = scan.source.source_info
            for name, (_, reason) in info.absent.items():
                yield Problem(name not in info.unsupported, reason)
            for name, reason in info.left_out.items():
                yield Problem(False, f"{scan.name}: episode {name} is left out: {reason}.")
        if isinstance(scan, RldsScan):
            for reason in scan.unsupported.values():
                yield Problem(False, reason)
        for role, names in self._meter.roles._asdict().items():
            if not names:
                yield Problem(
                    False, f"{scan.name}: no field looks like the {role}, so some checks are off. Give --{role}."
                )
        for name, (low, high) in sorted(self._ranges.items()):
            if (low == high).any():
                which = f"in dimensions {abridged(np.flatnonzero(low == high), 64)}" if low.ndim else f"at {low}"
                yield Problem(False, f"{scan.name}: {name!r} is constant {which}.")

    def _of_the_format(self) -> Iterator[Problem]:
        scan = self._scan
        if not isinstance(scan, SourceScan):
            return
        noted = set().union(*(places for note, places in self._notes.items() if not isinstance(note, AboutTheDataset)))
        is_a_habit = len(noted) == len(scan.source.episode_lengths)  # Then it is how the dataset was written.
        for message, places in sorted(self._notes.items()):
            if is_a_habit or isinstance(message, AboutTheDataset):
                yield Problem(False, message)
            else:
                yield from _by_split(message, places)

    def _of_fields(self) -> Iterator[Problem]:
        """What every episode has is how a dataset marks something. In meta_info, NaN is how we mark a missing key."""
        for (name, fault), places in sorted(self._faults.items()):
            count = self._episodes_read[name]
            is_absent = fault == _ALL_BLACK and len(places) > max(2, _OFTEN_ABSENT * count)
            is_a_mark = fault == _NOT_FINITE and name.startswith("meta_info/")
            if len(places) >= count or is_absent or is_a_mark:
                yield Problem(False, f"{self._scan.name}: {name!r} {fault}, in {len(places)} of {count} episodes.")
            else:
                yield from _by_file(f"{name!r} {fault}", places)

    def _duplicates(self) -> Iterator[Problem]:
        """Of two alike, the one in `train` counts as the original, or else the earlier one."""
        places = sorted(self._measures, key=lambda place: (place.split != "train", place))
        twins = collections.defaultdict(list)
        for place, first in zip(places, originals([self._measures[place] for place in places]).tolist(), strict=True):
            if first >= 0:
                twins[places[first].split, place.split].append((place.number, places[first].number))
        for (first_split, split), pairs in sorted(twins.items()):
            listed = abridged(f"{copy} = {original}" for copy, original in pairs)
            if split == first_split:
                finding = f"are duplicates of earlier ones ({listed})"
            else:
                finding = f"appear in two splits: in {split!r} they duplicate those of {first_split!r} ({listed})"
            copies = tuple(copy for copy, _ in pairs)
            yield Problem(False, f"{self._scan.name}: {len(pairs)} episodes {finding}.", split, copies)


def _by_split(message: str, places: Sequence[_Place], is_damage: bool = False) -> Iterator[Problem]:
    for split in sorted({place.split for place in places}):
        numbers = sorted(place.number for place in places if place.split == split)
        yield Problem(is_damage, message, split, tuple(numbers))


def _by_file(finding: str, places: Sequence[_Place]) -> Iterator[Problem]:
    in_file = collections.defaultdict(list)
    for place in sorted(places):
        in_file[place.file].append(place)
    for file, own in in_file.items():
        yield from _by_split(f"{file}: {finding}.", own)


def _good_episodes(scan: Scan, problems: Sequence[Problem]) -> dict[str, list[Any]]:
    bad = {(problem.split, episode) for problem in problems for episode in problem.episodes}
    good: dict[str, list[Any]] = {shard.split: [] for shard in scan.shards}
    for shard in scan.shards:
        numbers_in_shard = range(shard.first, shard.first + shard.episodes)
        good[shard.split] += [episode for episode in numbers_in_shard if (shard.split, episode) not in bad]
    for name, episodes in scan.subsets.items():
        good[name] = [place for place, episode in enumerate(episodes.tolist()) if ("all", episode) not in bad]
    if isinstance(scan, SourceScan) and _goes_by_name(scan.source):
        names = scan.source.metadata_column("name")
        good = {split: [names[episode] for episode in episodes] for split, episodes in good.items()}
    elif isinstance(scan, SourceScan):
        for split in filter(good.get, list(good)):
            numbers = own_numbers(select_split(scan.source, split))
            good[split] = [numbers[place] for place in good[split]]
    return good
