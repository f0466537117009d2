"""One dataset's branch and order as they were between each two of its growths."""

import dataclasses
import operator
from collections.abc import Sequence

import numpy as np

from grain_robot.core import lazy
from grain_robot.errors import ConfigError, DatasetError, StateError, abridged, describe
from grain_robot.order.base import Order, with_root
from grain_robot.order.excluding import Excluding, Redraws
from grain_robot.order.growing import Growing
from grain_robot.order.history import Weights
from grain_robot.order.picks import DrawSite
from grain_robot.order.samplers import ByField, Sampler
from grain_robot.order.sliced import Sliced
from grain_robot.pipeline.branch import Branch
from grain_robot.pipeline.dataset import Dataset, growth_in_a_slice
from grain_robot.pipeline.steps import Call
from grain_robot.sources.annotations.folder import Annotations
from grain_robot.sources.annotations.manifest import digest_of, local_folder
from grain_robot.sources.annotations.weights import ReweightedSource


def with_eras(branch: Branch, order: Order) -> tuple[Branch, Order]:
    """Puts the growths, exclusions and `on_damage` of a branch's dataset into effect."""
    edits = branch.dataset.edits
    eras = _Eras(branch, order, branch.dataset.sampler, DrawSite())
    if edits.growths and any(isinstance(inner, Sliced) for inner in order.lineage()):
        raise growth_in_a_slice(branch.dataset)
    latest, latest_order = eras(len(edits.growths))
    if not edits.growths:
        return latest, latest_order
    earlier = lazy.Lazy(len(edits.growths), eras)
    if edits.listed_growths:
        earlier[0]  # If any has no samples, this one has none.
    branches = lazy.mapped(operator.itemgetter(0), earlier)
    orders = lazy.mapped(operator.itemgetter(1), earlier)
    dataset = dataclasses.replace(latest.dataset, earlier=lazy.mapped(operator.attrgetter("dataset"), branches))
    text = f"grow([{abridged(edits.growths, 16)}])"
    latest = dataclasses.replace(latest, dataset=dataset, earlier=branches).with_calls(Call(text, [text]))
    return latest, Growing(latest_order, orders, _earlier_sizes(branch.dataset, order, orders), edits)


def _earlier_sizes(dataset: Dataset, order: Order, earlier: Sequence[Order]) -> list[int]:
    """The samples in an epoch of each earlier era. Only a user's sampler needs them all to be made for that."""
    if dataset.sampler is not None and not isinstance(dataset.sampler, ByField):
        return [era.epoch_length or 0 for era in earlier]
    anchors = dataset.anchors
    up_to_episode = np.bincount(anchors.episodes, anchors.counts, dataset.episode_count).cumsum().astype(np.int64)
    passes = (order.epoch_length or 0) // len(dataset)
    return (passes * up_to_episode[[had - 1 for _, had in dataset.edits.growths]]).tolist()


@dataclasses.dataclass(frozen=True)
class _Eras:
    """Makes an era from the dataset as it is now.

    Attributes:
        sampler: The dataset's, which a helper's copy of a dataset lacks.
        site: Where new draws get their keys. The eras share it, as one may be made again between picking and reading.
    """

    branch: Branch
    order: Order
    sampler: Sampler | None
    site: DrawSite

    def __call__(self, number: int) -> tuple[Branch, Order]:
        dataset = self.branch.dataset
        growths, weights = dataset.edits.growths, dataset.edits.weights[number]
        if number == len(growths) and weights is None:
            return self._guarded(self.branch, self.order)
        if number < len(growths):
            dataset = dataset.with_only(growths[number][1])
        if weights is not None:
            dataset = self._reweighted(dataset, weights)
        elif self.sampler is not None:
            dataset = dataset.sampled(self.sampler)
        return self._guarded(self.branch.over(dataset), with_root(self.order, dataset.order))

    def _reweighted(self, dataset: Dataset, weights: Weights) -> Dataset:
        """Readers get the new weights too, unless a batch would then have another type than before."""
        if not isinstance(self.sampler, ByField):
            raise ConfigError(f"{dataset.name} has no sampler for the weights in {weights.folder}. Give it R.Weighted.")
        name = self.sampler.field
        try:
            source = ReweightedSource(dataset.source, _annotations_of(weights), name)
        except (KeyError, ValueError) as error:
            raise ConfigError(f"{weights.folder} has no weights for {dataset.name}: {describe(error)}.") from error
        reweighted = dataclasses.replace(dataset, source=source).sampled(self.sampler)
        if source.fields[name] == dataset.source._column_of(name).field:
            return reweighted
        return dataclasses.replace(reweighted, source=dataset.source)

    def _guarded(self, branch: Branch, order: Order) -> tuple[Branch, Order]:
        dataset = branch.dataset
        if dataset.on_damage is None and not dataset.edits.exclusions:
            return branch, order
        redraws = Redraws(order, dataset.edits, len(dataset.source.episode_lengths), self.site)
        return dataclasses.replace(branch, redraws=redraws).with_calls(Call("guard()")), Excluding(order, redraws)


def _annotations_of(weights: Weights) -> Annotations:
    remedy = "The run drew by those weights, so put the folder back as it was."
    try:
        if digest_of(weights.folder) != weights.digest:
            raise StateError(f"{weights.folder} holds other weights than it did. {remedy}")
        return Annotations(local_folder(weights.folder))
    except DatasetError as error:
        raise StateError(f"{error} {remedy}") from error
