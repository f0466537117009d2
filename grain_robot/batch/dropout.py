"""Takes keys away from some samples, so that a policy learns to do without them."""

import dataclasses
from collections.abc import Collection
from typing import Self

import numpy as np

from grain_robot import arguments
from grain_robot.batch import masks
from grain_robot.batch.augment import OfKeys
from grain_robot.batch.base import Writes
from grain_robot.core.randomness import Keys
from grain_robot.core.spec import FLAG, KeySpec, Spec, is_own_key, mask_for, spec_of
from grain_robot.core.tree import Flat, batch_size_of, copy_of
from grain_robot.errors import ConfigError


def require_data_keys(stage: object, spec: Spec, keys: Collection[str]) -> None:
    every_mask = {mask.key for key_spec in spec.values() for mask in key_spec.masks}
    for key in keys:
        spec_of(spec, key)
        if is_own_key(key) or key in every_mask:
            raise ConfigError(f"{stage} cannot take {key!r}, which only describes other keys. Name one of those.")


def with_presence(spec: Spec, keys: Collection[str]) -> Spec:
    """The spec in which each of these keys has `present/<key>`."""
    longer = dict(spec)
    for key in keys:
        mask = mask_for(key, "sample")
        others = [other for other in spec[key].masks if other != mask]
        longer[key] = dataclasses.replace(spec[key], masks=(mask, *others))
        longer[mask.key] = KeySpec(FLAG)
    return longer


def marked_absent(batch: Flat, spec: Spec, keys: Collection[str], is_absent: np.ndarray) -> Flat:
    """The batch with masks which say that these samples lack the keys. A mask that other keys share stays as it is."""
    changed = {}
    for mask in masks.own_masks(spec, keys):
        flags = batch[mask.key]
        changed[mask.key] = np.where(masks.by_sample(is_absent, flags), flags.dtype.type(mask.true_is_pad), flags)
    for key in keys:
        was_absent = masks.absent_samples(batch, spec, key)
        changed[mask_for(key, "sample").key] = ~is_absent if was_absent is None else ~(is_absent | was_absent)
    return batch | changed


def emptied(values: np.ndarray, is_absent: np.ndarray) -> np.ndarray:
    """Empty text, or zeros, in these samples. A camera that was not decoded there is black, and needs no copy."""
    samples = np.flatnonzero(is_absent)
    if not values.dtype.hasobject and not any(np.count_nonzero(values[sample]) for sample in samples.tolist()):
        return values
    values = copy_of(values)
    values[samples] = "" if values.dtype.hasobject else 0
    return values


@dataclasses.dataclass(frozen=True)
class Dropout(OfKeys):
    """Takes a key away from a share of the samples: text becomes empty, and anything else zeros.

    It adds `present/<key>`, a bool array `[B]` that is True where a sample kept the key. The key's own masks go False
    too. A camera is not decoded where it is dropped, unless a function of yours sees it first. `gr.serving` drops
    nothing.

    Args:
        key: The key, or a list of keys that are dropped together.
        rate: The share of the samples that lose it.

    Example:
        ```python
        config = gr.configs.droid("data/droid")
        config.transforms = (T.Dropout("prompt", 0.1), T.Dropout("observation/wrist_image", 0.3))
        batch = gr.make_loader(config).batch(0)
        assert (batch["present"]["prompt"] == (batch["prompt"] != "")).all()
        ```
    """

    rate: float

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.number("Dropout's rate", self.rate, 0, 1)

    def with_spec(self, spec: Spec) -> tuple[Self, Spec]:
        require_data_keys(self, spec, self._keys)
        return self._knowing(spec), with_presence(spec, self._keys)

    def _dropped(self, keys: Keys) -> np.ndarray:
        return keys.uniform("drop") < float(self.rate)

    def apply(self, batch: Flat, keys: Keys) -> Flat:
        is_dropped = self._dropped(keys)
        return self._marked(batch, is_dropped) | {key: emptied(batch[key], is_dropped) for key in self._keys}

    def at_serving(self, batch: Flat) -> Flat:
        return self._marked(batch, np.zeros(batch_size_of(batch), bool))

    def _marked(self, batch: Flat, is_dropped: np.ndarray) -> Flat:
        spec = self._input_spec(batch)
        for key in self._keys:
            spec_of(spec, key)
        return marked_absent(batch, spec, self._keys, is_dropped)

    def _writes_at_serving(self, batch: Flat) -> Writes:
        return {}  # It adds only constants.
