"""Gives a finished pipeline its edits, its policy for damage, or a pooled order. Each rewrites its order."""

import dataclasses
from collections.abc import Sequence

from grain_robot.episodes.base import Filter
from grain_robot.errors import ConfigError
from grain_robot.order import pooling
from grain_robot.order.base import Order, unwrapped, with_root, wrapped
from grain_robot.order.combined import with_each_dataset
from grain_robot.order.history import History
from grain_robot.order.lanes import InLanes
from grain_robot.order.sliced import Sliced
from grain_robot.pipeline.branch import Branch
from grain_robot.pipeline.building import with_call
from grain_robot.pipeline.dataset import Dataset, growth_in_a_slice
from grain_robot.pipeline.eras import with_eras
from grain_robot.pipeline.pipeline import Pipeline
from grain_robot.pipeline.steps import Call
from grain_robot.sources.base import EpisodeSource


def with_edits_and_policy(pipeline: Pipeline, datasets: Sequence[Dataset]) -> Pipeline:
    """Puts the `edits` and `on_damage` of these datasets into effect. They take the places of the pipeline's own."""
    branches = list(pipeline.branches)

    def edit(number: int, order: Order) -> Order:
        dataset = datasets[number]
        if not dataset.edits.listed and dataset.edits.history is None and dataset.on_damage is None:
            return order
        branches[number], edited = _edited(dataclasses.replace(branches[number], dataset=dataset), order)
        return edited

    order = with_each_dataset(pipeline.order, edit)
    return dataclasses.replace(pipeline, order=order, branches=tuple(branches))


def _edited(branch: Branch, order: Order) -> tuple[Branch, Order]:
    edits = branch.dataset.edits.from_first_sample(int(branch.dataset.anchors.episodes.min()))
    dataset = dataclasses.replace(branch.dataset, edits=edits)
    branch = dataclasses.replace(branch, dataset=dataset)
    if order.find(InLanes) and (dataset.edits.listed or dataset.edits.growths or dataset.on_damage == "redraw"):
        raise ConfigError(
            "A contiguous order follows episodes, so it takes neither edits nor a redraw nor a refresh. It can mask "
            "damage."
        )
    dataset.edits.require_episodes_left(dataset.name, dataset.anchors.distinct_episodes())
    # A slice that only ends the run stays outermost, and the edits go by its positions.
    outer, inner = unwrapped(order, lambda found: found.move() is not None)
    if isinstance(inner, Sliced) and inner.only_ends_the_run:
        if dataset.edits.growths and order.length > inner.length:
            raise growth_in_a_slice(dataset)
        outer.append(dataclasses.replace(inner, keeps_edits_in_place=True))
        inner = inner.parent
    else:
        outer, inner = [], order
    branch, inner = with_eras(branch, inner)
    return branch, wrapped(outer, inner)


def over_source(pipeline: Pipeline, number: int, stored: EpisodeSource, history: History) -> Pipeline:
    """A chain in which one dataset has this history, and comes from a source that was opened again."""
    branches = list(pipeline.branches)

    def changed(place: int, order: Order) -> Order:
        if place != number:
            return order
        old = branches[place].dataset
        if old.edits.listed or old.on_damage is not None:
            raise ConfigError(
                f"The chain of {old.name} comes from a config that has edits or on_damage, so it cannot be refreshed. "
                "Set both on the config that from_dataset makes."
            )
        dataset = dataclasses.replace(Dataset.open(stored, edits={0: history}), batch_size=old.batch_size)
        for stage, _ in old.applied:
            dataset = dataset.filtered(stage) if isinstance(stage, Filter) else dataset.derived([stage])
        dataset = dataset if old.sampler is None else dataset.sampled(old.sampler)
        branches[place] = branches[place].over(dataset)
        return with_root(order, dataset.order)

    return dataclasses.replace(pipeline, order=with_each_dataset(pipeline.order, changed), branches=tuple(branches))


def pooled(pipeline: Pipeline, run: int, lanes: int) -> Pipeline:
    if any(dataset.draws is not None for dataset in pipeline.datasets):
        raise ConfigError("A pooled order visits every anchor, so its config cannot have a sampler.")
    order = pooling.pooled(pipeline.order, run, lanes)
    if order is pipeline.order and pooling.is_pooled(order):
        raise ConfigError("This is pooled already. Set run and lanes there.")
    if order is pipeline.order:
        return pipeline
    text = f"pool(run={run}, lanes={lanes})"
    return with_call(dataclasses.replace(pipeline, order=order), Call(text, [text]))
