"""What a config chooses from its dataset, as a source: the steps at which it has anchors, with its derived fields."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import grain
import numpy as np
from ml_collections import ConfigDict

from grain_robot.configs._combine import from_dataset
from grain_robot.configs._minestudio.events import AtEvents
from grain_robot.configs._settings import added_recipe, expanded, members_of, preset_of
from grain_robot.core.rows import without
from grain_robot.episodes.derive import ByFormula, Derivation
from grain_robot.episodes.join import Join
from grain_robot.errors import ConfigError, abridged
from grain_robot.exporting.parts import PartsSource
from grain_robot.formats.opening import DatasetPath, open_whole, refuse_lost
from grain_robot.order.anchors import at_every_step
from grain_robot.order.edits import Edits
from grain_robot.pipeline.dataset import Dataset
from grain_robot.recipes.chain import chain_in
from grain_robot.recipes.recipe import Recipe
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.many.source import ManySource

_NO_MIXTURE = (
    "A dataset cannot hold a mixture's weights. Convert each of its configs by itself, or join them with "
    "gr.configs.concat."
)


class Selection(NamedTuple):
    dataset: DatasetPath
    added: list[str]  # The fields that the user derived.


def select(config: ConfigDict | grain.MapDataset, for_store: bool) -> Selection:
    """A store may be read by the same preset, so it does not get the fields that the preset derives itself."""
    if not isinstance(config, ConfigDict):
        config = from_dataset(config)
    config = expanded(config)
    while len(members := members_of(config)) == 1:  # An order, or a mixture of one, chooses no steps.
        (config,) = members
    datasets = _datasets_of(config)
    added = []
    for dataset in datasets:
        added += _outputs_of_formulas(dataset)
    if for_store and _takes_every_split(config, datasets[0]):
        stages = _users_stages(datasets[0])
        return Selection(Dataset.open(open_whole(config.path)).derived(stages).source if stages else config.path, added)
    sources = [_kept(dataset, _with_users_fields(dataset) if for_store else dataset.source) for dataset in datasets]
    return Selection(sources[0] if len(sources) == 1 else _joined(sources), added)


def _datasets_of(config: ConfigDict) -> list[Dataset]:
    if preset_of(config).recipe is not None:
        return [_dataset_of(config)]
    if config.preset == "from_dataset":
        return [_dataset_of_chain(config)]
    members = members_of(config)
    if config.preset == "mix" and len(members) > 1:
        raise ConfigError(_NO_MIXTURE)
    datasets = []
    for member in members:
        datasets += _datasets_of(member)
    return datasets


def _dataset_of(config: ConfigDict) -> Dataset:
    """The stages run in the order in which a loader runs them. No reader is needed."""
    preset = preset_of(config)
    assert preset.recipe is not None
    settings = Recipe(derived=config.derived, filters=config.filters)
    dataset = Dataset.open(preset.open(config), config.episodes, config.edits).derived(settings.derived)
    own = preset.recipe(config, dataset.source)
    added = added_recipe(config, dataset.source)
    dataset = dataclasses.replace(dataset, preset_derived=own.derived).derived([*own.derived, *added.derived])
    for stage in (*own.filters, *added.filters, *settings.filters):
        dataset = dataset.filtered(stage)
    return dataset


def _dataset_of_chain(config: ConfigDict) -> Dataset:
    pipeline = chain_in(config.dataset)._pipeline
    if len(pipeline.datasets) > 1:
        raise ConfigError(_NO_MIXTURE)
    (dataset,) = pipeline.datasets
    if pipeline.one_epoch(0).order.length != len(dataset):
        raise ConfigError(
            f"The chain of {dataset.name} has a slice, which chooses samples and not steps. Convert the chain from "
            "before it, and choose steps with a filter."
        )
    if config.edits:
        edits = Edits.checked(config.edits, dataset.name, len(dataset.source.episode_lengths))
        dataset = dataclasses.replace(dataset, edits=edits)
    return dataset


def _users_stages(dataset: Dataset) -> list[Any]:
    """The derived and joined fields that are not the preset's own."""
    of_preset = set(map(id, dataset.preset_derived))
    return [stage for stage, _ in dataset.applied if isinstance(stage, Derivation) and id(stage) not in of_preset]


def _outputs_of_formulas(dataset: Dataset) -> list[str]:
    """A table may have columns that are not for sharing, so with `fields` those are written only if it names them."""
    return [stage._formula().output for stage in _users_stages(dataset) if isinstance(stage, ByFormula)]


def _with_users_fields(dataset: Dataset) -> EpisodeSource:
    if not dataset.preset_derived:
        return dataset.source
    return dataclasses.replace(dataset, source=dataset.stored).derived(_users_stages(dataset)).source


def _takes_every_split(config: ConfigDict, dataset: Dataset) -> bool:
    """A store keeps splits apart, so a config that chooses nothing gets them all. A table fits only one of them."""
    if "path" not in config or config.split is not None or dataset.edits.excluded or dataset.preset_derived:
        return False
    return all(isinstance(stage, Derivation) and not isinstance(stage, Join) for stage, _ in dataset.applied)


def _kept(dataset: Dataset, source: EpisodeSource) -> EpisodeSource:
    """Each run of anchors becomes an episode. Anchors past an episode's end stand for no step."""
    anchors = dataset.anchors
    if anchors.stride > 1 or any(isinstance(stage, AtEvents) for stage, _ in dataset.applied):
        raise ConfigError(
            f"The config of {dataset.name} has anchors only where its windows begin, so each would become an episode "
            "of one step. Convert a config without the stride or the events, such as gr.configs.chunks. For fewer "
            "steps a second, open the source with fps=."
        )
    dataset.log()
    episodes = without(anchors.distinct_episodes(), dataset.edits.excluded)
    steps = at_every_step(source.episode_lengths).in_episodes(episodes)
    runs = steps.within(anchors.episodes, anchors.firsts, anchors.firsts + anchors.counts)
    if not len(runs):
        raise ConfigError(f"No step is left to convert. {dataset.report}; edits exclude the rest.")
    refuse_lost(source, np.unique(runs.episodes).tolist())
    return PartsSource(source, runs.episodes, runs.firsts, runs.firsts + runs.counts)


def _joined(sources: Sequence[EpisodeSource]) -> EpisodeSource:
    rates = {source.fps for source in sources}
    if len(rates) > 1:
        raise ConfigError(
            f"The concatenated datasets have the rates {abridged(source.fps for source in sources)}, and one dataset "
            "has one. Open them with the same fps=, or convert each by itself."
        )
    return ManySource(sources)
