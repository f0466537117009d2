"""Hands openpi's per-sample transforms the samples that its own loaders would."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from grain_robot.core.tree import flatten, nest
from grain_robot.integrations._openpi_absent import Absences, Sample

_OWN_INPUTS = (
    "openpi.policies.aloha_policy.AlohaInputs",
    "openpi.policies.droid_policy.DroidInputs",
    "openpi.policies.libero_policy.LiberoInputs",
)


def is_ours(key: str) -> bool:
    """Whether this is one of the keys that openpi's own loaders do not give."""
    return key == "valid" or key.startswith(("origin/", "masks/"))


class Transforms(NamedTuple):
    """openpi's transforms, in their order."""

    inputs: Sequence[Callable[[Sample], Sample]]
    normalize: Callable[[Sample], Sample] = dict
    of_the_model: Sequence[Callable[[Sample], Sample]] = ()


@dataclasses.dataclass(frozen=True)
class SampleTransforms:
    transforms: Transforms
    cameras: Sequence[str]
    channels_first: bool  # As LeRobot gives images.
    prompt_from_task: bool
    text_as_bytes: bool = False  # As openpi's DROID loader gives it.
    float_images: bool = True  # With their channels first, they are float32 in [0, 1] too, as LeRobot's are.
    absences: Absences = dataclasses.field(default_factory=Absences, repr=False)

    def __call__(self, sample: Sample) -> Sample:
        if self.absences:
            data = self.absences.normalized(flatten(sample), self._inputs, self.transforms.normalize)
        else:
            data = self.transforms.normalize(self._inputs(flatten(sample)))
        for transform in self.transforms.of_the_model:
            data = transform(data)
        return data

    def _inputs(self, sample: Sample) -> Sample:
        flat = {key: value for key, value in sample.items() if not is_ours(key)}
        if self.channels_first:
            for key in self.cameras:
                image = np.moveaxis(flat[key], -1, -3)
                flat[key] = image.astype(np.float32) / 255 if self.float_images else image
        if self.prompt_from_task and "task" in flat:
            flat["prompt"] = flat["task"]
        if self.text_as_bytes:
            flat |= {
                key: value.encode(errors="surrogateescape") for key, value in flat.items() if isinstance(value, str)
            }
        data = nest(flat)
        for transform in self.transforms.inputs:
            data = transform(data)
        return data


def is_openpis_own(transform: Any) -> bool:
    """Whether this is one of openpi's input transforms, which always use each camera, and turn floats into bytes."""
    kind = type(transform)
    return f"{kind.__module__}.{kind.__name__}" in _OWN_INPUTS
