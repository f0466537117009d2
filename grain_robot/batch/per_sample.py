"""Runs a user's function of one sample."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from grain_robot import threads
from grain_robot.batch.base import Transform, as_array
from grain_robot.core.tree import Flat, flatten, nest
from grain_robot.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class PerSample(Transform):
    """Calls a function on each sample, a nested dict that is its own to change, and stacks the results.

    Example:
        PerSample(lambda sample: {**sample, "words": len(sample["prompt"].split())})
    """

    function: Callable[[dict[str, Any]], Mapping[str, Any]]

    def apply(self, batch: Flat) -> Flat:
        results: list[Flat] = [{}] * len(next(iter(batch.values())))

        def work(piece: slice) -> None:
            for i in range(piece.start, piece.stop):
                result = self.function(nest({key: value[i, ...].copy()[()] for key, value in batch.items()}))
                if not isinstance(result, Mapping):
                    raise ConfigError(
                        f"{self.function!r} must return the sample as a dict, not {type(result).__name__}."
                    )
                results[i] = {key: as_array(value) for key, value in flatten(result).items() if value is not None}

        threads.for_each(work, threads.pieces(len(results), 8))
        layouts = [{key: value.shape for key, value in result.items()} for result in results]
        for layout in layouts:
            if layout != layouts[0]:
                differences = sorted(layout.items() ^ layouts[0].items())
                raise ConfigError(f"{self.function!r} gave samples that differ in keys or shapes: {differences}.")
        return {key: np.stack([result[key] for result in results]) for key in results[0]}
