"""Filters choose anchors before iteration. Windows still read the whole episode."""

import collections
import dataclasses
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from grain_robot import arguments, limits
from grain_robot.core.corrections import Correction
from grain_robot.core.rows import without
from grain_robot.episodes.base import Filter
from grain_robot.errors import ConfigError, abridged, unknown
from grain_robot.order.anchors import Anchors
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.labels import names
from grain_robot.storage import documents
from grain_robot.storage.location import PathLike
from grain_robot.storage.paths import locate

_log = logging.getLogger("grain_robot")
_NO_END = 2 * limits.EPISODE_STEPS  # A step after every anchor, even one past the end of its episode.


@dataclasses.dataclass(frozen=True)
class Episodes(Filter):
    """Keeps the episodes at these places, in storage order."""

    numbers: list[int]

    def keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        return anchors.in_episodes(self.numbers)

    def _corrections(self, source: EpisodeSource) -> list[Correction]:
        own = names.own_numbers(source)
        listed = sorted({own[place] for place in self.numbers})
        if listed == sorted(set(self.numbers)) or not 0 <= listed[0] <= listed[-1] < len(own):
            return []
        change = "`episodes` goes by a LeRobot dataset's own episode_index, and not by an episode's place."
        setting = f"config.episodes = {[own[place] for place in listed]}"
        return [Correction("episodes_by_index", change, setting, moves_anchors=True)]


def listed_episodes(listed: Sequence[int] | PathLike, source: EpisodeSource) -> list[int]:
    """The places of the episodes that the setting `episodes` lists: own numbers or names, or a JSON file of them."""
    setting = "episodes"
    if isinstance(listed, str | os.PathLike):
        file = locate(listed)
        listed = documents.read_json(file, ConfigError)
        setting = str(file)
    if isinstance(listed, Mapping | ConfigDict):
        raise ConfigError(
            f"{setting} must be a list of episodes, not a dict. To keep ranges of steps, write a gr.recipes.Filter "
            "that calls anchors.within(), or use droid's keep_ranges."
        )
    own = names.own_numbers(source)
    place_of_number = {number: place for place, number in enumerate(own)}
    if isinstance(listed, range) and listed and max(listed[0], listed[-1]) > max(own, default=0):
        listed = [max(listed[0], listed[-1])]  # This number is refused below, so a huge range is never expanded.
    entries = arguments.as_tuple(listed)
    places_of_name = collections.defaultdict(list)
    if any(isinstance(entry, str) for entry in entries):
        for place, name in enumerate(source.metadata_column("name")):
            places_of_name[name].append(place)
    places = []
    for entry in entries:
        if isinstance(entry, str) and entry in places_of_name:
            if len(places_of_name[entry]) > 1:
                raise ConfigError(
                    f"{setting} lists {entry!r}, which is the name of the episodes {abridged(places_of_name[entry])} "
                    f"of {source.source_info.name}. List those that you mean by these numbers."
                )
            places += places_of_name[entry]
            continue
        number = arguments.integer(f"each entry of {setting}", entry)
        if number not in place_of_number:
            raise ConfigError(f"episodes lists {number}, but {source.source_info.name} {names.numbering(own)}.")
        places.append(place_of_number[number])
    if repeated := [own[place] for place, times in collections.Counter(places).items() if times > 1]:
        _log.warning(
            "%s lists %s more than once, but each episode is used once. To draw some more often, use gr.configs.mix.",
            setting,
            abridged(repeated),
        )
    return places


class _MissingMetadataError(KeyError):
    pass


class _Metadata(dict[str, Any]):
    """Tells a lookup that fails in the metadata from any other KeyError in a user's predicate."""

    def __missing__(self, key: str) -> Any:
        raise _MissingMetadataError(key)


@dataclasses.dataclass(frozen=True)
class Where(Filter):
    """Keeps the episodes whose metadata satisfies a predicate. It goes in `filters`.

    Args:
        predicate: Takes one episode's metadata as a flat dict, and returns whether to keep the episode.

    Example:
        ```python
        config = gr.configs.chunks("data/droid", {"observation/joint_position": 0})
        config.filters = (T.Where(lambda metadata: "success" in metadata["file_path"]),)
        batch = gr.make_loader(config).batch(0)
        ```
    """

    predicate: Callable[[dict[str, Any]], Any]

    def __post_init__(self) -> None:
        arguments.function("Where's predicate", self.predicate)

    def keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        kept = []
        episodes = anchors.distinct_episodes()
        for episode, stored in zip(episodes.tolist(), source._metadata_of_episodes(episodes), strict=True):
            metadata = _Metadata(stored)
            try:
                verdict = self.predicate(metadata)
            except _MissingMetadataError as error:
                problem = unknown("episode metadata", error.args[0], metadata)
                raise ConfigError(f"{source.source_info.name}, episode {episode}: {problem}") from error
            if isinstance(verdict, str) and verdict.casefold() in ("false", "no", "0"):
                raise ConfigError(
                    f"Where's predicate gave the text {verdict!r} for episode {episode} of {source.source_info.name}, "
                    "and Python takes any text for true. Compare it with the text that you want."
                )
            if verdict:
                kept.append(episode)
        return anchors.in_episodes(kept)


@dataclasses.dataclass(frozen=True)
class SkipUnlabelled(Filter):
    """Keeps the episodes in which at least one step has an instruction. It goes in `filters`.

    Args:
        fields: The text field of the instructions, or a list of such fields, any one of which is enough.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"language_instruction": 0})
        config.filters = (T.SkipUnlabelled("language_instruction"),)
        assert all(gr.make_loader(config).batch(0)["language_instruction"])
        ```
    """

    fields: str | Sequence[str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", arguments.reusable(self.fields))
        arguments.names("SkipUnlabelled's fields", self.fields)

    def keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        episodes = unlabelled = anchors.distinct_episodes()
        for name in arguments.as_tuple(self.fields):
            if source._readable_column(name).field.kind != "text":
                raise ConfigError(
                    f"SkipUnlabelled needs a text field, and {name!r} is {source._column_of(name).field}."
                )
            # Nearly every labelled episode has an instruction at its first step, so only the others are read whole.
            first = source._read_by_column(name, source.episode_starts[unlabelled]) != ""
            rest = unlabelled[~first.any(axis=tuple(range(1, first.ndim)))].tolist()
            unlabelled = np.array([e for e in rest if not any(source.episode(e, [name])[name].flat)], np.int64)
        return anchors.in_episodes(without(episodes, unlabelled))


@dataclasses.dataclass(frozen=True)
class Trim(Filter):
    """Cuts no samples near the start or the end of an episode. It goes in `filters`.

    Args:
        start: The number of steps to leave out at the start of each episode.
        end: The number of steps to leave out at the end of each episode.
        limit: Leaves out every step from this one on. None sets no limit.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        config.filters = (T.Trim(end=3),)
        assert gr.make_loader(config).batch(0)["masks"]["action"].all()  # No chunk needs padding.
        ```
    """

    start: int = 0
    end: int = 0
    limit: int | None = None

    def __post_init__(self) -> None:
        for setting, value in (("start", self.start), ("end", self.end), ("limit", self.limit or 0)):
            arguments.integer(f"Trim's {setting}", value)

    def keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        start = min(self.start, _NO_END)
        end = min(self.end, _NO_END)
        # A preset may take anchors past an episode's end. They stay unless the end is trimmed.
        stops = source.episode_lengths - end if end else np.full_like(source.episode_lengths, _NO_END)
        if self.limit is not None:
            stops = np.minimum(stops, min(self.limit, _NO_END))
        return anchors.within(np.arange(len(stops)), np.full_like(stops, start), stops)

    def _label(self) -> str:
        return repr(self)


@dataclasses.dataclass(frozen=True)
class EveryNth(Filter):
    """Keeps the first anchor of each unbroken run of anchors, and every `n`-th after it. It goes in `filters`.

    Args:
        n: The distance between the anchors that are kept.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        config.filters = (T.EveryNth(4),)  # The chunks do not overlap.
        assert (gr.make_loader(config).batch(0)["origin"]["step"] % 4 == 0).all()
        ```
    """

    n: int

    def __post_init__(self) -> None:
        arguments.integer("The stride", self.n, 1, 1 << 40)

    def keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        n = int(self.n)
        return Anchors(anchors.episodes, anchors.firsts, -(-anchors.counts // n), anchors.labels, anchors.stride * n)

    def _label(self) -> str:
        return repr(self)
