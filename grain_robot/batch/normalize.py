"""Normalising with statistics, by openpi's formulas, and back."""

import dataclasses
import logging
import weakref
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from grain_robot import arguments
from grain_robot.batch.builtin import SpecTransform
from grain_robot.batch.guess import GuessedKeySpec
from grain_robot.batch.stats import Stats
from grain_robot.core.spec import Spec
from grain_robot.core.tree import Flat, get
from grain_robot.errors import ConfigError, unknown

_log = logging.getLogger("grain_robot")
_NEARLY_CONSTANT = 1e-4
_METHODS = {"z_score": ("mean", "std"), "quantile": ("q01", "q99"), "min_max": ("min", "max")}


# For each set of statistics, the dimensions that have been warned about.
_warned: weakref.WeakKeyDictionary[Stats, set[int]] = weakref.WeakKeyDictionary()


def warn_if_constant(key: str, stats: Stats, spreads: np.ndarray, are_zeroed: bool = False) -> None:
    """Warns of nearly constant dimensions, only once however many transforms are made from the same statistics."""
    dimensions = np.flatnonzero(spreads < _NEARLY_CONSTANT).tolist()
    known = _warned.setdefault(stats, set()) if isinstance(stats, Stats) else set()
    if not known.issuperset(dimensions):
        known.update(dimensions)
        danger = (
            "Normalising them blows up any small change, which makes training diverge, unless Normalize has "
            "zero_constant=True or its `masks` leave them out."
        )
        advice = "Normalize makes them 0." if are_zeroed else danger
        _log.warning("%r is nearly constant in dimensions %s. %s", key, dimensions, advice)


@dataclasses.dataclass(frozen=True, repr=False)
class Affine(SpecTransform):
    """Scales and shifts keys by their statistics. A subclass normalises, unless it overrides `_undo`."""

    stats: Mapping[str, Stats]
    method: str = "z_score"
    masks: Mapping[str, Sequence[bool]] | None = None
    zero_constant: bool = dataclasses.field(default=False, kw_only=True)
    _EPSILON = 1e-6

    def __repr__(self) -> str:
        masks = "" if self.masks is None else f", masks={self.masks!r}"
        zero_constant = ", zero_constant=True" if self.zero_constant else ""
        return f"{type(self).__name__}(<statistics of {list(self.stats)}>, {self.method!r}{masks}{zero_constant})"

    def __post_init__(self) -> None:
        if not isinstance(self.stats, Mapping):
            raise ConfigError(f"stats must be a dict of gr.Stats, as gr.load_stats gives, not {self.stats!r:.80}.")
        if strays := sorted(arguments.mapping("masks", self.masks).keys() - self.stats.keys()):
            raise ConfigError(f"`masks` has a key without statistics. {unknown('key', strays[0], self.stats)}")
        arguments.flag("zero_constant", self.zero_constant)
        for key in self.stats:
            self._coefficients(key)

    def _coefficients(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """The centre and half-width of each dimension; 0 and 1 where the mask is False."""
        method = arguments.choice("method", self.method, list(_METHODS))
        first, second = (getattr(self.stats[key], name, None) for name in _METHODS[method])
        if first is None or second is None:
            raise ConfigError(f"The statistics of {key!r} lack {_METHODS[method]}, which {method} needs.")
        first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
        scale = second + self._EPSILON if method == "z_score" else (second - first + self._EPSILON) / 2
        centre = first if method == "z_score" else first + scale
        mask = np.asarray((self.masks or {}).get(key, np.ones(scale.shape)), bool)
        if mask.shape != scale.shape:
            raise ConfigError(f"The mask of {key!r} has {mask.size} entries, and its statistics {scale.size}.")
        return np.where(mask, centre, 0), np.where(mask, scale, 1)

    def _scaled(self, batch: Flat, spec: Spec, keys: Iterable[str], inverse: bool) -> Flat:
        out = dict(batch)
        for key in keys:
            value, (centre, scale) = get(batch, key), self._coefficients(key)
            if value.dtype.hasobject:
                raise ConfigError(f"{key!r} is text, and cannot be normalised.")
            is_padded = f"dimension_masks/{key}" in batch
            # A prediction has no masks, so its last axis may be the time axis of a key with one number a step.
            may_be_scalar = inverse and isinstance(spec[key], GuessedKeySpec) and not is_padded
            if value.ndim == 1 and scale.size > 1 and not isinstance(spec[key], GuessedKeySpec):
                raise ConfigError(f"{key!r} has 1 dimension, and its statistics {scale.shape[-1]}.")
            if scale.size > 1 or (spec[key].field.shape and not may_be_scalar):
                # Statistics padded to a model's width are cut; a model's padding dimensions pass through.
                extra = [(0, 0)] * (scale.ndim - 1) + [(0, max(value.shape[-1] - scale.shape[-1], 0))]
                if extra[-1][1] and not (inverse or is_padded):
                    raise ConfigError(
                        f"{key!r} has {value.shape[-1]} dimensions, and its statistics {scale.shape[-1]}."
                    )
                centre = np.pad(centre, extra)[..., : value.shape[-1]]
                scale = np.pad(scale, extra, constant_values=1)[..., : value.shape[-1]]
            result = value * scale + centre if inverse else (value - centre) / scale
            if self.zero_constant:
                result = np.where(scale < _NEARLY_CONSTANT, centre if inverse else 0, result)
            out[key] = result.astype(value.dtype if value.dtype.kind == "f" else np.float32)
        return out

    def _undo(self, prediction: Flat, before: Flat) -> Flat:
        return self._scaled(prediction, self._input_spec(before), prediction.keys() & self.stats, inverse=True)


class Normalize(Affine):
    """Normalises every key that it has statistics for, by openpi's formulas. Nothing is clipped.

    Args:
        stats: The statistics of each key, from `gr.compute_stats` or `gr.load_stats`.
        method: `z_score` subtracts the mean and divides by the standard deviation. `quantile` maps the 1% and 99%
            quantiles to -1 and 1, and `min_max` does that with the smallest and largest values.
        masks: For any of the keys, one bool for each dimension, which says whether to normalise it. The other
            dimensions stay as they are.
        zero_constant: Whether a dimension whose spread is under 1e-4 becomes 0. `Unnormalize` then gives its centre
            back.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        stats = gr.compute_stats(config, ["action"])
        config.transforms = (T.Normalize(stats, "quantile", masks={"action": [True] * 6 + [False]}),)
        batch = gr.make_loader(config).batch(0)
        ```
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in self.stats:
            warn_if_constant(key, self.stats[key], self._coefficients(key)[1], self.zero_constant)

    def _apply(self, batch: Flat, spec: Spec) -> Flat:
        return self._scaled(batch, spec, self.stats, inverse=False)


class Unnormalize(Affine):
    """Undoes `Normalize`. It skips the keys of `stats` that the batch lacks, as a prediction seldom has them all.

    Args:
        stats: The statistics that `Normalize` was given.
        method: The method that `Normalize` was given.
        masks: The masks that `Normalize` was given.
        zero_constant: Whether a dimension whose spread is under 1e-4 is set to its centre.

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
        keys = prediction.keys() & self.stats
        normalised = self._scaled(before | prediction, self._input_spec(before), keys, inverse=False)
        return {key: normalised[key] for key in prediction}
