"""Scaling and shifting keys by their statistics, which every way of normalising shares."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from grain_robot import arguments
from grain_robot.batch import scales
from grain_robot.batch.base import Writes
from grain_robot.batch.builtin import SpecTransform
from grain_robot.batch.guess import GuessedKeySpec
from grain_robot.batch.masks import absent_samples, real_dimensions
from grain_robot.batch.scales import Scales
from grain_robot.batch.stats import is_by_dataset, of_datasets, rule_of
from grain_robot.core.corrections import Correction
from grain_robot.core.spec import KeySpec, Spec
from grain_robot.core.tree import Flat, get
from grain_robot.errors import ConfigError, abridged, unknown


@dataclasses.dataclass(frozen=True, repr=False)
class Affine(SpecTransform):
    """Scales and shifts keys by their statistics. A subclass normalises, unless it overrides `_undo`."""

    stats: Mapping[str, Any]
    method: str = "z_score"
    masks: Mapping[str, Sequence[bool]] | None = None
    zero_constant: bool = dataclasses.field(default=False, kw_only=True)
    _EPSILON = 1e-6

    def __repr__(self) -> str:
        masks = "" if self.masks is None else f", masks={self.masks!r}"
        zero_constant = ", zero_constant=True" if self.zero_constant else ""
        clip = "" if self._limit is None else f", clip={self._limit}"
        return f"{type(self).__name__}(<statistics of {list(self.stats)}>, {self.method!r}{masks}{zero_constant}{clip})"

    @property
    def _limit(self) -> float | None:
        """How far from 0 a normalised value may lie."""
        return None

    def __post_init__(self) -> None:
        if not isinstance(self.stats, Mapping):
            raise ConfigError(f"stats must be a dict of gr.Stats, as gr.load_stats gives, not {self.stats!r:.80}.")
        arguments.flag("zero_constant", self.zero_constant)
        keys = set(self.stats)
        if is_by_dataset(self.stats):
            keys = set().union(*(own.stats for own in self._for_datasets(list(self.stats)) or ()))
        else:
            for key in self.stats:
                self._scales(key)
        if strays := sorted(arguments.mapping("masks", self.masks).keys() - keys):
            raise ConfigError(f"`masks` has a key without statistics. {unknown('key', strays[0], keys)}")

    def _for_datasets(self, names: Sequence[str]) -> Sequence[Self] | None:
        if not is_by_dataset(self.stats):
            return None
        stages = []
        for own in of_datasets(self.stats, names):
            masks = {key: mask for key, mask in arguments.mapping("masks", self.masks).items() if key in own}
            stages.append(dataclasses.replace(self, stats=own, masks=masks or None))
        return stages

    def _scales(self, key: str, rule: str | None = None) -> Scales:
        """By the rule of the key's statistics, or by another. A dimension whose mask is False stays as it is."""
        method = arguments.choice("method", self.method, list(scales.METHODS))
        stats = self.stats[key]
        if not scales.has_method(stats, method):
            raise ConfigError(f"The statistics of {key!r} lack {scales.METHODS[method]}, which {method} needs.")
        by_rule = scales.plain_scales if (rule or rule_of(stats)) == "openpi" else scales.guarded_scales
        found = by_rule(stats, method, self._EPSILON)
        width = found.scale.shape[-1]
        given = (self.masks or {}).get(key, getattr(stats, "mask", None))
        mask = np.ones(width, bool) if given is None else np.asarray(given, bool)
        if mask.shape not in ((width,), found.scale.shape):
            raise ConfigError(f"The mask of {key!r} has {mask.size} entries, and its statistics {width}.")
        return found.where(np.broadcast_to(mask, found.scale.shape), scales.UNCHANGED)

    @functools.cached_property
    def _scales_of_key(self) -> dict[str, Scales]:
        return {key: self._scales(key) for key in self.stats}

    def _fitted(self, batch: Flat, spec: Spec, key: str, inverse: bool) -> Scales:
        """The scales for a key's last axis. Statistics and key may differ in width only by padding."""
        value = batch[key]
        found = self._scales_of_key[key]
        if found.scale.ndim > 1:
            found = _for_steps(found, key, value, spec[key])
            if found.scale.ndim == value.ndim:  # One number a step.
                return found.at(np.s_[..., 0])
        described = found.scale.shape[-1]
        is_guessed = isinstance(spec[key], GuessedKeySpec)
        is_padded = f"dimension_masks/{key}" in batch or any(mask.over == "dimension" for mask in spec[key].masks)
        # A prediction has no masks, so its last axis may be the time axis of a key with one number a step.
        may_be_scalar = not spec[key].field.shape or (inverse and is_guessed and not is_padded)
        if found.scale.shape == (1,) and may_be_scalar:
            return found
        width = value.shape[-1] if spec[key].field.shape or is_guessed else 1
        if width == described:
            return found
        if width < described:
            fits = bool(scales.describes_padding(self.stats[key])[..., width:].all())
        else:
            is_real = real_dimensions(batch, spec[key], value.shape)
            fits = inverse or (is_padded and (is_real is None or not is_real[..., described:].any()))
        if not fits:
            raise ConfigError(
                f"{key!r} has {width} dimension{'s' * (width > 1)}, and its statistics {described}. The difference is "
                "not padding, so they describe another key or robot. Compute them for this key, put PadDimensions "
                "before Normalize if they describe a padded mixture, or cut their arrays to the dimensions you mean."
            )
        return found.resized(width)

    def _scaled(self, batch: Flat, spec: Spec, keys: Iterable[str], inverse: bool) -> Flat:
        if is_by_dataset(self.stats):
            raise ConfigError(
                f"{self} serves a mixture's `transforms`. For a batch, give it one dataset's stats[name]."
            )
        out = dict(batch)
        for key in keys:
            value = get(batch, key)
            if value.dtype.hasobject:
                raise ConfigError(f"{key!r} is text, and cannot be normalised.")
            centre, scale, is_constant, is_scaled = self._fitted(batch, spec, key, inverse)
            result = value * scale + centre if inverse else (value - centre) / scale
            if self.zero_constant:
                result = np.where(is_constant, centre if inverse else 0, result)
            if self._limit is not None and not inverse:
                result = np.where(is_scaled, np.clip(result, -self._limit, self._limit), result)
            if not inverse and (is_absent := absent_samples(batch, spec, key)) is not None:
                result[is_absent] = 0
            is_real = None if rule_of(self.stats[key]) == "openpi" else real_dimensions(batch, spec[key], value.shape)
            if is_real is not None:
                result = np.where(is_real, result, value)
            out[key] = result.astype(value.dtype if value.dtype.kind == "f" else np.float32)
        return out

    def _written(self, spec: Spec) -> Writes:
        return {key: [key] for key in self.stats}

    def _undone(self, prediction: Flat, before: Flat, inverse: bool) -> Flat:
        """Scales a prediction, whose padded dimensions are those of the observation's own batch."""
        keys = prediction.keys() & self.stats
        scaled = self._scaled(before | prediction, self._input_spec(before), keys, inverse)
        return {key: scaled[key] for key in prediction}

    def _undo(self, prediction: Flat, before: Flat) -> Flat:
        return self._undone(prediction, before, inverse=True)

    def _corrected_keys(self, spec: Spec) -> list[str]:
        """The keys that would be scaled otherwise, had their statistics been made with the rule `openpi`."""
        found = []
        for key, stats in self.stats.items():
            if key not in spec or rule_of(stats) == "openpi":
                continue
            ours = self._scales(key)
            openpis = self._scales(key, "openpi")
            differs = (ours.scale != openpis.scale) | (ours.centre != openpis.centre)
            if self.zero_constant:
                differs &= ~(ours.is_constant & openpis.is_constant)
            width = (spec[key].field.shape or (1,))[-1]
            if any(mask.over == "dimension" for mask in spec[key].masks):  # openpi's rule also shifts the padding.
                differs &= ~scales.describes_padding(stats)
                differs |= (openpis.centre != 0) & ~(openpis.is_constant & self.zero_constant)
            if stats._is_corrected or differs[..., :width].any():
                found.append(key)
        return found

    def _corrections(self, spec: Spec) -> list[Correction]:
        if not (keys := self._corrected_keys(spec)):
            return []
        change = (
            f"Normalising {abridged(map(repr, keys))} has changed: statistics leave padding out and see real images, "
            "a tiny spread is not divided by, and padded dimensions stay 0."
        )
        setting = "rule='openpi' in gr.compute_stats or gr.Stats, or load the file of statistics that the run saved"
        return [Correction("guarded_statistics", change, setting)]


def _for_steps(found: Scales, key: str, value: np.ndarray, spec: KeySpec) -> Scales:
    """Checks statistics for each step against their key, and cuts them to the steps that a robot or a model gave."""
    *described, width = found.scale.shape
    is_scalar = width == 1 and len(spec.shape) == len(described)
    if list(spec.shape if is_scalar else spec.shape[:-1]) != described or value.ndim != 1 + len(spec.shape):
        raise ConfigError(
            f"The statistics of {key!r} are {list(found.scale.shape)}, for each of {described[0]} steps, and the "
            f"key is {list(value.shape[1:])}. Compute them with the window that it has now, or without per_step."
        )
    if value.shape[1] > described[0]:
        raise ConfigError(f"{key!r} has {value.shape[1]} steps, and its statistics only {described[0]}.")
    return found.at(slice(value.shape[1]))
