"""The nodes that a chain of one dataset starts with, and its seed."""

import dataclasses
import functools

import numpy as np

from grain_robot.core.spec import OWN_KEYS, Spec
from grain_robot.recipes.dataset import Dataset
from grain_robot.recipes.nodes.base import Node, Request, Samples, random_keys


class AnchorNode(Node):
    """A dataset's anchors. A filter or sampler replaces this node by a new one, which keeps only its seeds."""

    def __init__(self, dataset: Dataset, description: str, before: Node | None = None) -> None:
        self.datasets, self.length, self.epoch_length = (dataset,), len(dataset), len(dataset)
        self._description, self._description_before = description, ""
        if before is not None:
            self.seed, self.later_seed = before.seed, before.later_seed
            self._description_before = f"{before.describe_chain()}."

    def evaluate(self, indices: np.ndarray, request: Request) -> Samples:
        dataset, numbers = self.datasets[0], indices % self.length
        if dataset.draws is not None:
            numbers = dataset.drawn(numbers, random_keys(indices, dataclasses.replace(request, laps=None), None))
        episodes, steps, labels = dataset.anchors.take(numbers)
        origin = {"origin/dataset": np.full(len(indices), request.dataset), "origin/episode": episodes}
        return Samples({**origin, "origin/step": steps, "valid": request.valid.copy()}, labels)

    @functools.cached_property
    def spec(self) -> Spec:
        return OWN_KEYS

    def __str__(self) -> str:
        return self._description

    def full_description(self) -> str:
        return self._description_before + self._description


class SeedNode(Node):
    def __init__(self, parent: Node, seed: int) -> None:
        super().__init__(parent)
        self.given, self.later_seed = seed, self._own_seed(seed)

    def __str__(self) -> str:
        return f"seed({self.given})"
