"""From a recipe and a dataset to a pipeline."""

import dataclasses
from collections.abc import Callable
from typing import Any

from grain_robot.batch.adapters import as_batch_stage
from grain_robot.errors import ConfigError
from grain_robot.order.edits import Edits
from grain_robot.pipeline import building, editing
from grain_robot.pipeline.dataset import Dataset
from grain_robot.pipeline.pipeline import Pipeline
from grain_robot.recipes.recipe import Recipe

_DEFAULT_MAX_DAMAGE = 0.1


def bind(recipe: Recipe, dataset: Dataset, in_order: Callable[[Pipeline], Pipeline]) -> Pipeline:
    """`in_order` adds what comes between the anchors and the readers, such as the shuffle."""
    dataset = _with_policy(dataset, recipe)
    if not recipe.readers:
        raise ConfigError(
            f"The config has no readers, such as gr.recipes.Chunk(key, field). {dataset.name} has the fields "
            f"{list(dataset.source.fields)}."
        )
    pipeline = building.start(dataset.derived(recipe.derived))
    for filter_ in recipe.filters:
        pipeline = building.filtered(pipeline, filter_)
    pipeline.datasets[0].log()
    if recipe.sampler is not None:
        pipeline = building.sampled(pipeline, recipe.sampler)
    pipeline = in_order(pipeline)
    with dataset.before_the_run("a reader's own set-up"):
        pipeline = building.with_readers(pipeline, recipe.readers)
    pipeline = editing.with_edits_and_policy(pipeline, pipeline.datasets)
    return building.with_masked_samples_blank(with_transforms(pipeline, recipe.transforms))


def with_recipe_and_edits(pipeline: Pipeline, recipe: Recipe, edits: Any) -> Pipeline:
    """Gives a chain the `recipe` and the `edits` of its config."""
    if recipe.derived or recipe.filters or recipe.sampler is not None:
        raise ConfigError(
            "The chain has chosen its anchors, so its config can add no derived fields, filters or sampler. "
            "Pass them to gr.recipes.anchors(), .filter() and .sample()."
        )
    if edits and len(pipeline.datasets) > 1:
        raise ConfigError(
            "edits are those of one dataset, and this chain has several. Make a config of each with from_dataset, set "
            "its edits, and join the configs with gr.configs.mix."
        )
    if recipe.readers:
        if not building.can_read(pipeline):
            raise ConfigError("A reader cannot come after a mixture's transforms. Map it in each of its members.")
        pipeline = building.with_readers(pipeline, recipe.readers)
    has_history = any(dataset.edits.history for dataset in pipeline.datasets)
    if edits or has_history or recipe.on_damage is not None or recipe.max_damage is not None:
        datasets = []
        for dataset in pipeline.datasets:
            if dataset.edits.listed or dataset.on_damage is not None:
                raise ConfigError(
                    f"The chain of {dataset.name} comes from a config that has edits or on_damage. Set both there."
                )
            checked = Edits.checked(edits, dataset.name, len(dataset.source.episode_lengths))
            checked = Edits(checked.listed, dataset.edits.history)
            datasets.append(_with_policy(dataclasses.replace(dataset, edits=checked), recipe))
        pipeline = editing.with_edits_and_policy(pipeline, datasets)
    return with_transforms(pipeline, recipe.transforms)


def _with_policy(dataset: Dataset, recipe: Recipe) -> Dataset:
    policy = None if recipe.on_damage == "raise" else recipe.on_damage
    if policy is None and recipe.max_damage is not None:
        raise ConfigError("max_damage needs on_damage='mask' or 'redraw'. Otherwise the first damaged record raises.")
    return dataset.guarded(policy, _DEFAULT_MAX_DAMAGE if recipe.max_damage is None else recipe.max_damage)


def with_transforms(pipeline: Pipeline, transforms: Any) -> Pipeline:
    """Appends the `transforms` of a recipe or config, where even a plain function gets whole batches."""
    for transform in Recipe(transforms=transforms).transforms:
        pipeline = building.with_transform(pipeline, as_batch_stage(transform))
    return pipeline
