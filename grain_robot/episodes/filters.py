"""Filters choose anchors before iteration. Windows still read the whole episode."""

import abc
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from grain_robot import arguments
from grain_robot.core.field import objects
from grain_robot.errors import ConfigError, unknown
from grain_robot.order.anchors import Anchors
from grain_robot.sources import access
from grain_robot.sources.base import EpisodeSource
from grain_robot.storage import documents
from grain_robot.storage.location import PathLike
from grain_robot.storage.paths import locate


class Filter(abc.ABC):
    @abc.abstractmethod
    def _keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors: ...

    def _label(self) -> str:
        """Its name in the log."""
        return type(self).__name__


def metadata_column(source: EpisodeSource, key: str) -> np.ndarray:
    """One value for each episode; None for one that lacks it."""
    values = access.metadata_column(source, key)
    if all(value is None for value in values):
        known = [name for name in source.episode_metadata(0) if name != key]
        raise ConfigError(f"{access.name_of(source)}: {unknown('episode metadata', key, known)}")
    return objects(values)


@dataclasses.dataclass(frozen=True)
class Episodes(Filter):
    """Keeps the listed episodes, in storage order."""

    numbers: list[int]

    def _keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        return anchors.in_episodes(self.numbers)


def listed_episodes(listed: Sequence[int] | PathLike, source: EpisodeSource) -> list[int]:
    """Checks the `episodes` setting: numbers or names, or a JSON file of them."""
    name = "each of episodes"
    if isinstance(listed, str | os.PathLike):
        file = locate(listed)
        listed, name = documents.read_json(file, ConfigError), f"each entry of {file}"
    count = len(source.episode_lengths)
    entries = arguments.as_tuple(listed)
    if any(isinstance(entry, str) for entry in entries):
        named = {each: number for number, each in enumerate(access.metadata_column(source, "name"))}
        entries = tuple(named.get(entry, entry) if isinstance(entry, str) else entry for entry in entries)
    numbers = [arguments.integer(name, number) for number in entries]
    if numbers and max(numbers) >= count:
        raise ConfigError(f"episodes lists {max(numbers)}, but {access.name_of(source)} has episodes 0 to {count - 1}.")
    return numbers


@dataclasses.dataclass(frozen=True)
class Where(Filter):
    """Keeps the episodes whose metadata satisfies a predicate.

    Example:
        config.filters = (gr.transforms.Where(lambda metadata: "LabA" in metadata["file_path"]),)
    """

    predicate: Callable[[dict[str, Any]], Any]

    def _keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        kept = []
        for episode in anchors.distinct_episodes().tolist():
            metadata = source.episode_metadata(episode)
            try:
                kept += [episode] if self.predicate(metadata) else []
            except KeyError as error:
                problem = unknown("episode metadata", error.args[0], metadata)
                raise ConfigError(f"{access.name_of(source)}, episode {episode}: {problem}") from error
        return anchors.in_episodes(kept)


@dataclasses.dataclass(frozen=True)
class Contains(Filter):
    """Keeps the episodes in whose metadata text a word stands."""

    key: str
    word: str

    def _keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        texts = metadata_column(source, self.key)
        return anchors.in_episodes([episode for episode, text in enumerate(texts) if self.word in (text or "")])

    def _label(self) -> str:
        return f"{self.word!r} in {self.key}"


@dataclasses.dataclass(frozen=True)
class SkipUnlabelled(Filter):
    """Keeps the episodes in which any step has an instruction, in any of these text fields.

    Example:
        config.filters = (gr.transforms.SkipUnlabelled("language_instruction"),)
    """

    fields: str | Sequence[str]

    def _keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        episodes = unlabelled = anchors.distinct_episodes()
        for name in arguments.as_tuple(self.fields):
            if access.readable_field(source, name).kind != "text":
                raise ConfigError(f"SkipUnlabelled needs a text field, and {name!r} is {source.fields[name]}.")
            # The first step settles nearly every episode.
            first = access.read(source, name, access.episode_starts(source)[unlabelled]) != ""
            rest = unlabelled[~first.any(axis=tuple(range(1, first.ndim)))].tolist()
            unlabelled = np.array([e for e in rest if not any(source.episode(e, [name])[name].flat)], np.int64)
        return anchors.in_episodes(np.setdiff1d(episodes, unlabelled))


@dataclasses.dataclass(frozen=True)
class Trim(Filter):
    """Takes no anchor from the first `start` and last `end` steps of an episode, nor from step `limit` on.

    Example:
        config.filters = (gr.transforms.Trim(end=15),)  # no padding in chunks of 16
    """

    start: int = 0
    end: int = 0
    limit: int | None = None

    def _keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        stops = source.episode_lengths - arguments.integer("Trim's end", self.end)
        if self.limit is not None:
            stops = np.minimum(stops, arguments.integer("Trim's limit", self.limit))
        starts = np.full_like(stops, arguments.integer("Trim's start", self.start))
        return anchors.within(np.arange(len(stops)), starts, stops)

    def _label(self) -> str:
        return repr(self)


@dataclasses.dataclass(frozen=True)
class Overhang(Filter):
    """Goes on taking anchors for some steps past each episode's end. It comes before any filter of steps."""

    steps: int

    def _keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        return Anchors(anchors.episodes, anchors.firsts, anchors.counts + self.steps)


@dataclasses.dataclass(frozen=True)
class EveryNth(Filter):
    """Keeps the first anchor of each run of anchors, and every `n`-th after it.

    Example:
        config.filters = (gr.transforms.EveryNth(16),)  # chunks of 16 that do not overlap
    """

    n: int

    def _keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        n = arguments.integer("The stride", self.n, 1)
        return Anchors(anchors.episodes, anchors.firsts, -(-anchors.counts // n), anchors.labels, anchors.stride * n)

    def _label(self) -> str:
        return repr(self)
