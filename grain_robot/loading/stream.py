"""The stream: a sample as a pure function of its position."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from grain_robot import threads
from grain_robot.batch.base import run_transforms
from grain_robot.core.randomness import Keys, keys_at
from grain_robot.core.stage import ENDLESS, Stage
from grain_robot.core.tree import Flat, nest
from grain_robot.errors import ConfigError, DatasetError, abridged
from grain_robot.loading.dataset import Dataset
from grain_robot.order.orders import Order
from grain_robot.sources.identity import evenly_spaced
from grain_robot.sources.rows import groups


class Stream(Stage):
    def __init__(
        self, datasets: Sequence[Dataset], order: Order, seed: int, total: int | None, transforms: Sequence[Any]
    ) -> None:
        """`total` is the number of samples in a finite run, and `transforms` run on the datasets' joined rows."""
        super().__init__(ENDLESS if total is None else total)
        self.datasets, self.order, self.seed, self.total, self.transforms = datasets, order, seed, total, transforms
        self._dtypes = self._agree() if len(datasets) > 1 else {}

    def take(self, indices: np.ndarray) -> dict[str, Any]:
        return nest(self.flat(indices))

    def flat(self, positions: np.ndarray) -> Flat:
        datasets, numbers, flags = self.order.take(positions)
        keys = keys_at(self.seed, positions)
        valid = (
            np.ones(len(positions), bool) if self.total is None else (positions < self.total) & flags.get("valid", True)
        )
        known = {**flags, "origin/dataset": datasets, "valid": valid}
        if len(self.datasets) == 1:
            return self.finish(self.datasets[0].samples(numbers, keys, known), keys)
        parts = list(groups(datasets))
        samples: dict[int, Flat] = {}

        def read(part: tuple[int, np.ndarray]) -> None:
            dataset, where = part
            own = {key: value[where] for key, value in known.items()}
            samples[dataset] = self.datasets[dataset].samples(numbers[where], keys[where], own)

        threads.for_each(read, parts)
        first = parts[0][0]
        batch = {
            key: threads.empty((len(positions), *v.shape[1:]), self._dtypes.get(key, v.dtype))
            for key, v in samples[first].items()
        }
        for dataset, where in parts:
            self._compare(first, batch, dataset, samples[dataset])
            for key, value in samples.pop(dataset).items():
                if not np.can_cast(value.dtype, batch[key].dtype):
                    raise ConfigError(
                        f"{key!r} was {batch[key].dtype}, and is now {value.dtype}. Give it one type with Cast."
                    )
                batch[key][where] = value
        return self.finish(batch, keys)

    def finish(self, batch: Flat, keys: Keys, blank_images: bool = False) -> Flat:
        return run_transforms(self.transforms, batch, keys.fold("joined"), skip_images=blank_images)

    def blank_samples(self, dataset: int, numbers: np.ndarray, keys: Keys) -> Flat:
        """One dataset's samples, with no image read."""
        known = {"origin/dataset": np.full(len(numbers), dataset), "valid": np.ones(len(numbers), bool)}
        return self.datasets[dataset].samples(numbers, keys, known, blank_images=True)

    def example(self, dataset: int) -> Flat:
        """A batch of one that shows a dataset's layout. One damaged record does not keep the run from starting."""
        errors = []
        for number in evenly_spaced(len(self.datasets[dataset]), 4)[:, None]:
            try:
                return self.blank_samples(dataset, number, keys_at(self.seed, number))
            except DatasetError as error:
                errors.append(error)
        raise errors[0]

    def _agree(self) -> dict[str, np.dtype]:
        """Refuses datasets that differ in layout. Returns each key's type, wide enough for them all."""
        examples = [self.example(dataset) for dataset in range(len(self.datasets))]
        for dataset, example in enumerate(examples):
            self._compare(0, examples[0], dataset, example)
        return {key: np.result_type(*(example[key].dtype for example in examples)) for key in examples[0]}

    def _compare(self, first: int, one: Flat, second: int, other: Flat) -> None:
        def layout(value: np.ndarray | None) -> tuple[Any, ...] | None:
            # Numbers may widen, but text stays text and pixels stay bytes.
            return (
                None
                if value is None
                else (value.shape[1:], value.dtype.hasobject, value.ndim > 3 and value.dtype == "u1")
            )

        def show(value: np.ndarray | None) -> str:
            return (
                "absent"
                if value is None
                else f"{'str' if value.dtype.hasobject else value.dtype}{list(value.shape[1:])}"
            )

        differing = sorted(key for key in one.keys() | other.keys() if layout(one.get(key)) != layout(other.get(key)))
        if differing:
            differences = abridged(
                (f"{key!r} is {show(one.get(key))} against {show(other.get(key))}" for key in differing), 12
            )
            raise ConfigError(
                f"Dataset {first} ({self.datasets[first].name}) and dataset {second} ({self.datasets[second].name}) "
                f"disagree: {differences}. Bring them to one layout with image_size, and with Rename, Select, "
                "PadDimensions and FillCamera in each one's `transforms`."
            )
