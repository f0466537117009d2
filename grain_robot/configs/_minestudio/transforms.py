"""The transforms that only the MineStudio presets need."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from grain_robot.batch.base import Transform, Writes
from grain_robot.batch.cast import Cast
from grain_robot.core.spec import Mask, Spec
from grain_robot.core.tree import Flat


@dataclasses.dataclass(frozen=True)
class ShareMasks(Transform):
    """Changes no array, but declares that all the keys of a group have these masks, which only one reader gives."""

    masks: Mapping[str, Sequence[str]]  # by group

    def with_spec(self, spec: Spec) -> tuple[Transform, Spec]:
        shared = dict(spec)
        for key, each in spec.items():
            names = self.masks.get(key.partition("/")[0], ())
            fitting = (Mask(name) for name in names if spec[name].steps == each.steps)
            shared[key] = dataclasses.replace(each, masks=tuple(dict.fromkeys([*each.masks, *fitting])))
        return self, shared

    def _writes(self, batch: Flat) -> Writes:
        return {}

    def apply(self, batch: Flat) -> Flat:
        return batch


@dataclasses.dataclass(frozen=True)
class NarrowFloats(Transform):
    """Makes every float64 key of these groups float32."""

    groups: Sequence[str]

    def _cast(self, described: Spec | Flat) -> Cast:
        wide = [
            key for key, each in described.items() if each.dtype == np.float64 and key.partition("/")[0] in self.groups
        ]
        return Cast(wide, np.float32)

    def with_spec(self, spec: Spec) -> tuple[Transform, Spec]:
        return self._cast(spec).with_spec(spec)

    def apply(self, batch: Flat) -> Flat:
        return self._cast(batch).apply(batch)
