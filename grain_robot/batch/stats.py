"""Normalisation statistics."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from grain_robot import arguments
from grain_robot.errors import ConfigError, unknown

RULES = ("guarded", "openpi")
ARRAYS = ("mean", "std", "min", "max", "q01", "q99")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Stats:
    """Holds the statistics of one key. Each array has one float64 for each dimension of the key's last axis.

    Statistics for each step of a chunk are `[T, D]`. A value that a loaded file leaves out is None.

    Args:
        mean: The mean.
        std: The standard deviation of the population.
        count: The number of vectors that the statistics describe.
        min: The smallest value.
        max: The largest value.
        q01: The 1% quantile.
        q99: The 99% quantile.
        rule: How `Normalize` treats a dimension that hardly varies. `guarded` scales it by its range, or by 1 if that
            is tiny too. `openpi` divides by its spread, however small. openpi's own files have `openpi`.

    Example:
        ```python
        stats = gr.compute_stats(gr.configs.chunks("data/bridge", {"action": 0}), ["action"])["action"]
        assert isinstance(stats, gr.Stats) and stats.mean.shape == (7,)
        ```
    """

    mean: np.ndarray
    std: np.ndarray  # of the population
    count: int | None = None
    min: np.ndarray | None = None
    max: np.ndarray | None = None
    q01: np.ndarray | None = None
    q99: np.ndarray | None = None
    rule: str = "guarded"
    # Whether the rule `openpi` would have computed other numbers. The restore of an older state must know that.
    _is_corrected: bool = dataclasses.field(default=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "rule", arguments.choice("rule", self.rule, RULES))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"rule": "openpi"} | state)  # A pickle without a rule is like a file without one.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MaskedStats(Stats):
    """Octo's and OpenVLA's files also say, for each dimension, whether it is to be normalised."""

    mask: np.ndarray


ByKey: TypeAlias = Mapping[str, Stats]
ByDataset: TypeAlias = Mapping[str, ByKey]


def is_by_dataset(stats: Mapping[str, Any]) -> bool:
    return any(isinstance(entry, Mapping) for entry in stats.values())


def of_datasets(stats: ByDataset, names: Sequence[str]) -> list[ByKey]:
    """The statistics of each of these datasets."""
    for name in names:
        if not isinstance(stats.get(name), Mapping):
            raise ConfigError(
                f"The statistics are for each dataset by name, and lack one. {unknown('dataset', name, stats)} "
                f"Name the mixture's datasets with a dict, or give {name!r} {{}} if it has nothing to normalise."
            )
    return [stats[name] for name in names]


def rule_of(stats: object) -> str:
    """openpi's own `NormStats` may stand in for `Stats`."""
    return stats.rule if isinstance(stats, Stats) else "openpi"
