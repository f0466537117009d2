"""Gives one dataset of a mixture the keys that only other datasets have."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from grain_robot.batch.base import Transform, Writes
from grain_robot.batch.dropout import with_presence
from grain_robot.core.spec import KeySpec, Mask, Spec
from grain_robot.core.tree import Flat, batch_size_of


@dataclasses.dataclass(frozen=True, repr=False)
class FillMissing(Transform):
    """Adds keys that have one value throughout.

    Attributes:
        values: That value, for each of them.
        spec: That of its output.
        lacking: Those of the keys that stand for data which the dataset does not have. The others are masks.
    """

    values: Mapping[str, object]
    spec: Spec
    lacking: frozenset[str]

    def __repr__(self) -> str:
        return f"FillMissing({sorted(self.lacking)})"

    def with_spec(self, spec: Spec) -> tuple[Self, Spec]:
        return self, self.spec

    def apply(self, batch: Flat) -> Flat:
        size = batch_size_of(batch)
        added = {}
        for key, value in self.values.items():
            added[key] = np.broadcast_to(np.array(value, self.spec[key].dtype), (size, *self.spec[key].shape))
        return batch | added

    def undo(self, prediction: Flat, before: Flat) -> Flat:
        return prediction

    def _writes(self, batch: Flat) -> Writes:
        return {}

    def _bound_writes(self) -> Writes:
        return {}


def fillers_for(specs: Sequence[Spec], fills_data: bool) -> list[FillMissing | None]:
    """What brings each of these to the keys of all. Without `fills_data`, that is only the masks `present/<key>`."""
    together: dict[str, KeySpec] = {}
    for spec in specs:
        for key, key_spec in spec.items():
            first = together.setdefault(key, key_spec)
            together[key] = dataclasses.replace(first, masks=tuple(dict.fromkeys([*first.masks, *key_spec.masks])))
    mask_keys = {mask.key for key_spec in together.values() for mask in key_spec.masks}
    data = [key for key in together if key not in mask_keys]
    if fills_data:
        together = dict(with_presence(together, [key for key in data if not all(key in spec for spec in specs)]))
    return [_filler(spec, together, data, fills_data) for spec in specs]


def _filler(spec: Spec, together: Spec, data: Sequence[str], fills_data: bool) -> FillMissing | None:
    lacking = [key for key in data if key not in spec and fills_data]
    values: dict[str, object] = {key: "" if together[key].dtype.hasobject else 0 for key in lacking}
    after = {**spec, **{key: together[key] for key in lacking}}
    real_masks: set[str] = set()  # A mask that several keys share is real if any of them is there.
    for key in data:
        if key not in after:
            continue
        added: list[Mask] = []
        for mask in together[key].masks:
            if mask.key not in spec and (fills_data or mask.over == "sample"):
                if key in spec:
                    real_masks.add(mask.key)
                values[mask.key] = (mask.key in real_masks) != mask.true_is_pad
                after[mask.key] = together[mask.key]
                added.append(mask)
        after[key] = dataclasses.replace(after[key], masks=tuple(dict.fromkeys([*after[key].masks, *added])))
    return FillMissing(values, after, frozenset(lacking)) if values else None
