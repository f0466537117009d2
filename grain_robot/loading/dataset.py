"""One dataset of a run: its source opened, its filters resolved to anchors, ready to cut samples."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from grain_robot import arguments
from grain_robot.batch.base import check_transforms, run_transforms
from grain_robot.configs._settings import preset_of
from grain_robot.core.randomness import Keys
from grain_robot.core.tree import Flat, nest
from grain_robot.episodes.derive import Derivation, derive
from grain_robot.episodes.filters import Episodes, Filter, listed_episodes
from grain_robot.errors import ConfigError
from grain_robot.order.anchors import Anchors
from grain_robot.readers.read import Plan, Reader
from grain_robot.sources import access
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.identity import evenly_spaced, numeric_digests
from grain_robot.sources.opening import refuse_lost

_log = logging.getLogger("grain_robot")
_RESERVED = ("valid", "origin", "masks")


@dataclasses.dataclass
class Dataset:
    stored: EpisodeSource
    source: EpisodeSource  # with derived fields
    anchors: Anchors
    readers: Sequence[Reader]
    transforms: Sequence[Any]
    draws: int | None

    @property
    def name(self) -> str:
        return access.name_of(self.source)

    def __len__(self) -> int:
        """Samples in an epoch."""
        return self.draws or len(self.anchors)

    def plan(self, numbers: np.ndarray, keys: Keys, blank_images: bool = False) -> Plan:
        if self.draws:
            numbers = self.anchors.draw_by_episode(keys)
        return Plan(self.source, *self.anchors.take(numbers), keys, blank_images)

    def read(self, plan: Plan) -> Flat:
        batch = {"origin/episode": plan.episodes.copy(), "origin/step": plan.steps.copy()}
        for reader in self.readers:
            batch |= reader.read(plan)
        return batch

    def samples(self, numbers: np.ndarray, keys: Keys, known: Flat, blank_images: bool = False) -> Flat:
        """`known` holds the keys that the order gives."""
        batch = self.read(self.plan(numbers, keys, blank_images)) | known
        return run_transforms(self.transforms, batch, keys, skip_images=blank_images)

    def require_data(self) -> None:
        for reader in self.readers:
            for name in reader.fields():
                access.readable_field(self.source, name)

    @functools.cached_property
    def fingerprint(self) -> dict[str, Any]:
        episodes, steps, _ = self.anchors.take(evenly_spaced(len(self.anchors)))
        rows = access.episode_starts(self.stored)[episodes] + np.minimum(
            steps, self.stored.episode_lengths[episodes] - 1
        )
        anchors = {"samples": len(self), "anchors": len(self.anchors), "anchors_digest": self.anchors.digest()}
        return anchors | {"fields": numeric_digests(self.stored, rows)}


def build_dataset(config: ConfigDict, more_filters: Sequence[Filter] = ()) -> Dataset:
    preset = preset_of(config)
    if preset.recipe is None:
        raise ConfigError(f"A {config.preset} config cannot be part of another. List its datasets there instead.")
    stored = preset.open(config)
    listed = None if config.episodes is None else listed_episodes(config.episodes, stored)
    wanted = range(len(stored.episode_lengths)) if listed is None else sorted(listed)
    refuse_lost(stored, wanted)
    example = next((episode for episode in wanted if stored.episode_lengths[episode]), None)
    if example is None:
        raise ConfigError(
            f"No sample is left: the {len(wanted)} episodes chosen from {access.name_of(stored)} have no steps."
        )
    source = derive(stored, _listed("derived", config.derived, Derivation), example)
    recipe = preset.recipe(config, source)
    source = derive(source, recipe.derived, example)
    filters = [*([] if listed is None else [Episodes(listed)]), *recipe.filters]
    filters += [*_listed("filters", config.filters, Filter), *more_filters]
    anchors = _filter(
        Anchors.everywhere(source.episode_lengths) if recipe.anchors is None else recipe.anchors, filters, source
    )
    readers = recipe.readers(anchors) if callable(recipe.readers) else recipe.readers
    keys = [key for reader in readers for key in reader.check(source)]
    for key in keys:
        if key.partition("/")[0] in _RESERVED:
            raise ConfigError(
                f"{access.name_of(source)}: the field {key!r} collides with a batch's own {_RESERVED}. Copy it to "
                "another name with gr.transforms.Derive in `derived`, and read that."
            )
    nest(dict.fromkeys(keys))
    transforms = (*recipe.transforms, *check_transforms(arguments.as_tuple(config.transforms)))
    return Dataset(stored, source, anchors, readers, transforms, recipe.draws)


def _listed(setting: str, value: Any, kind: type) -> tuple[Any, ...]:
    for item in arguments.as_tuple(value):
        if not isinstance(item, kind):
            example = "Where(predicate)" if kind is Filter else "Derive(name, inputs, function)"
            raise ConfigError(f"{item!r} cannot be in `{setting}`, which takes such as gr.transforms.{example}.")
    return arguments.as_tuple(value)


def _filter(anchors: Anchors, filters: Sequence[Filter], source: EpisodeSource) -> Anchors:
    def size() -> str:
        return f"{len(anchors.distinct_episodes())} episodes and {len(anchors)} steps"

    report = f"{access.name_of(source)}: {len(source.episode_lengths)} episodes and {len(source)} steps"
    report += "" if len(anchors) == len(source) else f"; the preset chose {size()}"
    for each in filters:
        anchors = each._keep(anchors, source)
        report += f"; {each._label()} kept {size()}"
        if not len(anchors):
            raise ConfigError(f"No sample is left. {report}. Loosen that filter, or shorten the window.")
    _log.info("%s.", report)
    return anchors
