"""A random transform's form without chance, as a plain transform."""

import dataclasses
from typing import Any

from grain_robot.batch.base import Transform, Writes, is_built_in
from grain_robot.core.spec import OWN_KEYS, Spec
from grain_robot.core.tree import Flat, checked_batch
from grain_robot.errors import ConfigError, abridged


@dataclasses.dataclass(frozen=True, repr=False)
class _Served(Transform):
    """`before` and `after` are the specs around the transform in training."""

    random: Any
    before: Spec
    after: Spec

    def __repr__(self) -> str:
        return repr(self.random)

    def apply(self, batch: Flat) -> Flat:
        is_as_in_training = all(batch[key].shape[1:] == self.before[key].shape for key in batch.keys() & self.before)
        own = {key: batch[key] for key in OWN_KEYS}
        served = own | checked_batch(self, self.random.at_serving(batch), 1)
        wrong = []
        for key, spec in self.after.items():
            if key not in served or (is_as_in_training and served[key].shape[1:] != spec.shape):
                wrong.append(key)
            else:
                served[key] = served[key].astype(spec.dtype, copy=False)
        if wrong:
            raise ConfigError(
                f"{self!r}: at_serving() must give the keys and shapes that apply() gives, and differs in "
                f"{abridged(map(repr, wrong))}."
            )
        return served

    def _writes(self, batch: Flat) -> Writes | None:
        return self.random._writes_at_serving(batch) if is_built_in(self.random) else None


class _ServedWithUndo(_Served):
    def undo(self, prediction: Flat, before: Flat) -> Flat:
        return self.random.undo(prediction, before)


def served(random: object, before: Spec, after: Spec) -> Transform:
    return (_ServedWithUndo if hasattr(random, "undo") else _Served)(random, before, after)
