"""The one layout that the datasets of a mixture or concatenation must share."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from grain_robot.core.field import computed_field
from grain_robot.core.spec import KeySpec, Spec, common_offsets
from grain_robot.errors import ConfigError, abridged


class Layout:
    """The spec of several datasets together. Each key has a type that is wide enough for them all."""

    def __init__(self, specs: Sequence[Spec], labels: Sequence[str]) -> None:
        """Refuses datasets that differ in their keys or shapes. `labels` name the datasets in errors."""
        self._labels = labels
        first = specs[0]
        for number, spec in enumerate(specs):
            if keys := [key for key in {*first, *spec} if not _can_share(first.get(key), spec.get(key))]:
                raise self.disagreement(0, number, keys, _shown(first), _shown(spec))
        self.spec: Spec = {key: _shared([spec[key] for spec in specs]) for key in first}

    def disagreement(
        self, first: int, second: int, keys: list[str], one: Mapping[str, str], other: Mapping[str, str]
    ) -> ConfigError:
        lines = (f"{key!r} is {one.get(key, 'absent')} against {other.get(key, 'absent')}" for key in sorted(keys))
        return ConfigError(
            f"Dataset {self._labels[first]} and dataset {self._labels[second]} disagree: {abridged(lines, 12)}. Bring "
            "them to one layout with image_size, and with Rename, Select, PadDimensions and FillCamera in each one's "
            "`transforms`. With fill_missing=True, a dataset gets zeros for the keys that it lacks."
        )


def require_one_order_of_joints(specs: Mapping[str, Spec]) -> None:
    """Refuses datasets, given by their labels, that name the same dimensions of a key in different orders."""
    first_seen: dict[tuple[str, tuple[str, ...]], tuple[str, tuple[str, ...]]] = {}
    for label, spec in specs.items():
        for key, key_spec in spec.items():
            names = key_spec.names
            other_label, other_names = first_seen.setdefault((key, tuple(sorted(names))), (label, names))
            if names != other_names:
                raise ConfigError(
                    f"{key!r} has the dimensions {list(other_names)} in dataset {other_label}, and the same in another "
                    f"order in dataset {label}. Put gr.transforms.TakeDimensions({key!r}, "
                    f"{[name for name in other_names if name]}) first in the latter's `transforms`."
                )


def _is_scalar_window(spec: KeySpec) -> bool:
    return spec.steps is not None and not spec.field.shape


def _shown(spec: Spec) -> dict[str, str]:
    return {key: f"{own} over time" if _is_scalar_window(own) else str(own) for key, own in spec.items()}


def _can_share(one: KeySpec | None, other: KeySpec | None) -> bool:
    """Numbers of any types can share a key, but not text and numbers, uint8 and float images, or time and columns."""
    if one is None or other is None or one.shape != other.shape or one.dtype.hasobject != other.dtype.hasobject:
        return False
    if len(one.shape) > 2 and (one.dtype == np.uint8) != (other.dtype == np.uint8):
        return False
    is_guessed = type(one) is not KeySpec or type(other) is not KeySpec
    return is_guessed or _is_scalar_window(one) == _is_scalar_window(other)


def _shared(specs: Sequence[KeySpec]) -> KeySpec:
    """One key's spec, taken from the dataset that declares the most about it, with the masks of all."""
    model = max(specs, key=lambda spec: (type(spec) is KeySpec, spec.field.kind == "image", spec.steps is not None))
    field = computed_field(model.field.shape, np.result_type(*{spec.dtype for spec in specs}), model.field.kind)
    masks = tuple(dict.fromkeys(mask for spec in specs for mask in spec.masks))
    names = model.names if all(spec.names == model.names for spec in specs) else ()
    return dataclasses.replace(model, field=field, masks=masks, names=names, offsets=common_offsets(specs))
