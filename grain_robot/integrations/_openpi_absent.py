"""Tells openpi's model which cameras and numbers a sample lacks.

openpi's input transforms say nothing of which key goes where, and set every camera's mask to True. So a sample that
lacks a key passes them a second time, with a mark in that key's place.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot.batch.augment import ImageTransform
from grain_robot.batch.choose import Choose
from grain_robot.batch.dropout import Dropout
from grain_robot.core.randomness import Keys
from grain_robot.core.spec import Mask, Spec
from grain_robot.core.tree import Flat
from grain_robot.errors import ConfigError
from grain_robot.inference.observed import names_an_action

Sample = dict[str, Any]


class _LateDropout(Dropout):
    """Only marks the samples. openpi may still need their state, to make the actions relative."""

    def apply(self, batch: Flat, keys: Keys) -> Flat:
        spec = self._input_spec(batch)
        return super().apply(batch, keys) | {key: batch[key] for key in self._keys if _is_numbers(spec, key)}

    def draw_name(self) -> str:
        return Dropout(self.key, self.rate).draw_name()


def _is_numbers(spec: Spec, key: str) -> bool:
    return key in spec and spec[key].field.kind == "array"


def with_late_dropouts(transforms: Sequence[Any]) -> tuple[list[Any], set[str]]:
    """Has the last dropouts of numbers take effect after openpi's normalisation. Also returns their keys."""
    changed = list(transforms)
    late_keys: set[str] = set()
    for place, stage in reversed(list(enumerate(transforms))):
        if not isinstance(stage, Dropout | Choose | ImageTransform):
            break
        if type(stage) is Dropout:
            changed[place] = _LateDropout(stage.key, stage.rate)
            late_keys.update(stage._keys)
    return changed, late_keys


@dataclasses.dataclass(frozen=True)
class Absences:
    """The keys that a sample may lack, each with the masks that say so."""

    cameras: Mapping[str, Sequence[Mask]] = dataclasses.field(default_factory=dict)
    states: Mapping[str, Sequence[Mask]] = dataclasses.field(default_factory=dict)
    actions: Mapping[str, Sequence[Mask]] = dataclasses.field(default_factory=dict)
    late_keys: Collection[str] = ()  # Those of these that are numbers still have their values.

    @classmethod
    def of(cls, spec: Spec, used: Collection[str], late_keys: Collection[str]) -> "Absences":
        cameras, states, actions = {}, {}, {}
        for key in used:
            flags = [mask for mask in spec[key].masks if mask.over in ("sample", "camera")]
            if flags and spec[key].field.kind == "image":
                cameras[key] = flags
            elif flags and _is_numbers(spec, key) and names_an_action(key):
                actions[key] = flags
            elif flags and _is_numbers(spec, key):
                states[key] = flags
        return cls(cameras, states, actions, late_keys)

    def __bool__(self) -> bool:
        return bool(self.cameras or self.states or self.actions)

    def normalized(self, flat: Sample, inputs: Callable[[Sample], Sample], normalize: Callable[[Any], Any]) -> Sample:
        """Runs openpi's input transforms and its normalisation, and then masks or zeroes what the sample lacks."""
        cameras = _absent(self.cameras, flat)
        states = _absent(self.states, flat)
        has_actions = not _absent(self.actions, flat)
        marked = inputs(_marked(flat, cameras, states)) if cameras or states else {}
        data = normalize(inputs(flat))
        if cameras and "image_mask" in data:
            data["image_mask"] = _image_masks(data, marked)
        has_state = True
        if states and "state" in data:
            if has_actions and np.isnan(marked.get("actions", 0)).any() and set(states).difference(self.late_keys):
                raise ConfigError(
                    f"openpi's transforms make the actions from {states}, which some samples lack. Put that Dropout "
                    "last in the outermost `transforms`, where it takes effect after them."
                )
            has_state = not np.isnan(marked["state"]).any()
            data["state"] = np.where(np.isnan(marked["state"]), 0, data["state"])
        if not has_actions and "actions" in data:
            data["actions"] = np.zeros_like(data["actions"])
        if self.states or self.actions:
            data["present"] = {"state": has_state, "actions": has_actions}
        return data


def _absent(flags_of_keys: Mapping[str, Sequence[Mask]], flat: Sample) -> list[str]:
    return [key for key, flags in flags_of_keys.items() if any(flat[mask.key] == mask.true_is_pad for mask in flags)]


def _marked(flat: Sample, cameras: Sequence[str], states: Sequence[str]) -> Sample:
    """A copy with white pictures and NaN in those keys. openpi's transforms write into the numbers that they get."""
    marked = {}
    for key, value in flat.items():
        if key in cameras:
            marked[key] = np.full_like(value, 255)
        elif key in states:
            marked[key] = np.full(np.shape(value), np.nan, np.result_type(value, np.float32))
        else:
            marked[key] = value.copy() if isinstance(value, np.ndarray) and value.ndim < 3 else value
    return marked


def _image_masks(data: Sample, marked: Sample) -> Sample:
    """False for each of the model's pictures that is blank, and that shows the mark in its middle."""
    masks = dict(data["image_mask"])
    for name, image in data["image"].items():
        middle = tuple(size // 2 for size in np.shape(image))
        if image[middle] != marked["image"][name][middle] and image.min() == image.max():
            masks[name] = np.False_
    return masks
