"""Normalising with statistics, and back."""

import dataclasses
import weakref

import numpy as np

from grain_robot import arguments
from grain_robot.batch import scales
from grain_robot.batch.affine import Affine
from grain_robot.batch.stats import Stats, is_by_dataset, rule_of
from grain_robot.core.spec import Spec
from grain_robot.core.tree import Flat
from grain_robot.errors import ConfigError
from grain_robot.warn_once import WarnOnce

_warnings_by_stats: weakref.WeakKeyDictionary[Stats, WarnOnce] = weakref.WeakKeyDictionary()


def warn_if_constant(key: str, stats: Stats, spreads: np.ndarray, are_zeroed: bool = False) -> None:
    """Warns of what openpi's rule does to a tiny spread, only once however many transforms have these statistics."""
    dimensions = np.unique(np.nonzero(spreads < scales.TINY)[-1]).tolist()
    warn_once = _warnings_by_stats.setdefault(stats, WarnOnce()) if isinstance(stats, Stats) else WarnOnce()
    if rule_of(stats) == "openpi":
        warn_once(
            "%r is nearly constant in dimensions %s, and its statistics have openpi's rule, which %s. To train a new "
            "policy, take statistics from gr.compute_stats with its default rule.",
            key,
            dimensions,
            "makes them 0 with zero_constant=True" if are_zeroed else "blows up any small change there",
            about=dimensions,
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Normalize(Affine):
    """Normalises every key that it has statistics for.

    A dimension whose spread is tiny is scaled by its range, or by 1 if that is tiny too, and padded dimensions stay 0.
    Statistics that have the rule `openpi` get openpi's formulas instead, which do neither.

    Args:
        stats: The statistics of each key, from `gr.compute_stats` or `gr.load_stats`. Given such a dict for each of a
            mixture's datasets by name, it normalises each by its own.
        method: `z_score` subtracts the mean and divides by the standard deviation. `quantile` maps the 1% and 99%
            quantiles to -1 and 1, and `min_max` does that with the smallest and largest values.
        masks: For any of the keys, one bool for each dimension, which says whether to normalise it. The other
            dimensions stay as they are.
        zero_constant: Whether a dimension that was constant in the statistics becomes 0, whatever its value.
            `Unnormalize` then gives its centre back.
        clip: Normalised values are kept between minus this and this. None clips nothing.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        stats = gr.compute_stats(config, ["action"])
        config.transforms = (T.Normalize(stats, "quantile", masks={"action": [True] * 6 + [False]}),)
        batch = gr.make_loader(config).batch(0)
        ```
    """

    clip: float | None = dataclasses.field(default=None, kw_only=True)

    @property
    def _limit(self) -> float | None:
        return self.clip

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.clip is not None and arguments.number("Normalize's clip", self.clip) <= 0:
            raise ConfigError(f"Normalize's clip must be above 0, or None, not {self.clip}.")
        if is_by_dataset(self.stats):
            return
        for key in self.stats:
            warn_if_constant(key, self.stats[key], self._scales(key).scale, self.zero_constant)

    def _apply(self, batch: Flat, spec: Spec) -> Flat:
        return self._scaled(batch, spec, self.stats, inverse=False)


class Unnormalize(Affine):
    """Undoes `Normalize`. It skips the keys of `stats` that the batch lacks, as a prediction seldom has them all.

    Args:
        stats: The statistics that `Normalize` was given.
        method: The method that `Normalize` was given.
        masks: The masks that `Normalize` was given.
        zero_constant: Whether a dimension that was constant in the statistics is set to its centre.

    Example:
        ```python
        stats = {"actions": gr.Stats(mean=np.full(7, 3.0), std=np.ones(7))}
        actions = T.Unnormalize(stats).map({"actions": np.zeros((1, 16, 7))})["actions"]
        assert (actions == 3).all()
        ```
    """

    def _apply(self, batch: Flat, spec: Spec) -> Flat:
        return self._scaled(batch, spec, [key for key in self.stats if key in batch] or self.stats, inverse=True)

    def _undo(self, prediction: Flat, before: Flat) -> Flat:
        return self._undone(prediction, before, inverse=False)
