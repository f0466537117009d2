"""The stages that only the UMI preset needs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from grain_robot.batch.base import RandomTransform, Transform, Writes
from grain_robot.core.field import Field
from grain_robot.core.randomness import Keys
from grain_robot.core.spec import KeySpec, Mask, Spec
from grain_robot.core.tree import Flat, get


@dataclasses.dataclass(frozen=True)
class RepeatLastFrame(RandomTransform):
    """With some probability, where the key `when` is True, fills these histories with their last slot."""

    histories: Sequence[str]
    probability: float
    when: str

    def with_spec(self, spec: Spec) -> tuple[Self, Spec]:
        return self, spec

    def apply(self, batch: Flat, keys: Keys) -> Flat:
        chosen = get(batch, self.when) & (keys.uniform("repeat") < self.probability)
        repeated = {key: get(batch, key).copy() for key in self.histories}
        for value in repeated.values():
            value[chosen] = value[chosen, -1:]
        return batch | repeated


@dataclasses.dataclass(frozen=True)
class Columns(Transform):
    """Replaces a window by parts of its last axis, each with the window's mask."""

    key: str
    parts: Mapping[str, slice]

    def with_spec(self, spec: Spec) -> tuple[Self, Spec]:
        whole = spec[self.key]
        mask = spec[f"masks/{self.key}"]
        out = {key: each for key, each in spec.items() if key not in (self.key, f"masks/{self.key}")}
        for key, columns in self.parts.items():
            field = Field([len(range(whole.shape[-1])[columns])], whole.dtype)
            out |= {key: KeySpec(field, whole.steps, (Mask(f"masks/{key}"),)), f"masks/{key}": mask}
        return self, out

    def _writes(self, batch: Flat) -> Writes:
        writes = {}
        for key in self.parts:
            writes[key] = [self.key]
            writes[f"masks/{key}"] = [f"masks/{self.key}"]
        return writes

    def apply(self, batch: Flat) -> Flat:
        out = dict(batch)
        whole = out.pop(self.key)
        mask = out.pop(f"masks/{self.key}")
        for key, columns in self.parts.items():
            out |= {key: whole[..., columns].copy(), f"masks/{key}": mask.copy()}
        return out


def never_below(widths: np.ndarray, threshold: float) -> np.ndarray:
    """For each step of an episode, whether the gripper has stayed at least this wide so far."""
    return np.logical_and.accumulate(~(widths.reshape(len(widths), -1)[:, 0] < threshold))
