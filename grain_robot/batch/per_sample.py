"""Runs a user's function of one sample."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot import arguments, threads
from grain_robot.batch.base import Transform
from grain_robot.core.tree import Flat, as_array, batch_size_of, flatten, nest
from grain_robot.errors import ConfigError

_SAMPLES_A_TASK = 8


@dataclasses.dataclass(frozen=True)
class PerSample(Transform):
    """Calls a function on each sample of a batch, and stacks the results. This is slower than a function of a batch.

    Args:
        function: Takes one sample as a nested dict, which it may change, and returns the new sample. Every result must
            have the same keys and shapes.

    Example:
        ```python
        config = gr.configs.droid("data/droid")
        config.transforms = (T.PerSample(lambda sample: {**sample, "words": len(sample["prompt"].split())}),)
        assert gr.make_loader(config).batch(0)["words"].shape == (32,)
        ```
    """

    function: Callable[[dict[str, Any]], Mapping[str, Any]]

    def __post_init__(self) -> None:
        arguments.function("PerSample's function", self.function)

    def apply(self, batch: Flat) -> Flat:
        def one(index: int) -> Any:
            return self.function(nest({key: value[index, ...].copy()[()] for key, value in batch.items()}))

        return stack_samples(self.function, for_each_sample(one, batch_size_of(batch)))


def for_each_sample(function: Callable[[int], Any], count: int) -> list[Any]:
    """`function(index)` for each sample of a batch, shared with idle threads."""
    results: list[Any] = [None] * count

    def work(piece: slice) -> None:
        for index in range(piece.start, piece.stop):
            results[index] = function(index)

    threads.for_each(work, threads.pieces(count, _SAMPLES_A_TASK))
    return results


def stack_samples(function: object, samples: Sequence[Any]) -> Flat:
    """The batch of the samples that a user's function returned."""
    results = []
    for sample in samples:
        if not isinstance(sample, Mapping):
            raise ConfigError(f"{function!r} must return the sample as a dict, not {type(sample).__name__}.")
        results.append({key: as_array(value) for key, value in flatten(sample).items() if value is not None})
    layouts = [{key: value.shape for key, value in result.items()} for result in results]
    for layout in layouts:
        if layout != layouts[0]:
            differences = sorted(layout.items() ^ layouts[0].items())
            raise ConfigError(f"{function!r} gave samples that differ in keys or shapes: {differences}.")
    return {key: np.stack([result[key] for result in results]) for key in results[0]}
