"""Which values of a batch count towards a key's statistics."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from grain_robot.batch import masks
from grain_robot.batch.dimensions import with_dimensions
from grain_robot.batch.guess import GuessedKeySpec
from grain_robot.core.spec import KeySpec, Spec
from grain_robot.core.tree import Flat
from grain_robot.errors import DatasetError


class Counted(NamedTuple):
    rows: np.ndarray  # `[N, D]`, with a column for each number of the statistics.
    is_real: np.ndarray | None  # Which of those values count. None is all.
    hides_steps: bool  # Whether masks left a row out.
    hides_values: bool  # Whether other keys' masks did, or masks left out a value other than 0 in the rows that count.


@dataclasses.dataclass(frozen=True)
class Counting:
    """Says whether padding counts. Samples that are damaged, or of an excluded episode, never do."""

    padded_steps: bool
    padded_dimensions: bool
    per_step: bool
    borrows_masks: bool  # Whether a window without a mask of time goes by those of other windows.

    def shape_of(self, spec: KeySpec) -> tuple[int, ...]:
        """That of a key's statistics. All other axes are pooled, and one number a step is one dimension."""
        of_a_step = spec.field.shape or (1,)
        return (spec.steps, *of_a_step) if self.per_step and spec.steps is not None else of_a_step[-1:]

    def of(self, batch: Flat, spec: Spec, key: str, dataset_name: str) -> Counted:
        value = with_dimensions(batch, spec, key)
        rows = value.reshape(-1, math.prod(self.shape_of(spec[key])))
        rows_of_sample = len(rows) // len(value)
        is_valid = np.repeat(batch["valid"], rows_of_sample)
        borrowed = _borrowed_steps(batch, spec, key, value.shape) if self.borrows_masks else None
        real_steps = masks.real_steps(batch, spec[key], value.shape) if borrowed is None else borrowed
        real_dimensions = masks.real_dimensions(batch, spec[key], value.shape)
        is_step = np.ones((*value.shape[:-1], 1), bool)
        if not self.padded_steps and real_steps is not None:
            is_step &= real_steps.any(axis=-1, keepdims=True)
        is_real = None
        if real_dimensions is not None:
            # Octo's mask of actions marks a padded step by having no real dimension in it.
            is_real_step = real_dimensions.any(axis=-1, keepdims=True)
            if self.padded_steps:
                of_sample = real_dimensions.any(axis=tuple(range(1, value.ndim - 1)), keepdims=True)
                real_dimensions = np.where(is_real_step, real_dimensions, of_sample)
            else:
                is_step &= is_real_step
            if not self.padded_dimensions and not real_dimensions.all():
                is_real = np.broadcast_to(real_dimensions, value.shape).reshape(rows.shape)
        if (is_absent := masks.absent_samples(batch, spec, key)) is not None:  # Even where padding counts.
            is_step[is_absent] = False
        if is_step.size > len(rows):  # A row has several steps.
            of_real_steps = np.broadcast_to(is_step, value.shape).reshape(rows.shape)
            is_real = of_real_steps if is_real is None else is_real & of_real_steps

        kept = np.flatnonzero(is_valid & is_step.reshape(len(rows), -1).any(axis=1))
        if len(kept) < len(rows):
            rows = rows.take(kept, axis=0)
            is_real = None if is_real is None else is_real.take(kept, axis=0)
        rows = rows.astype(np.float64)
        hides_steps = len(kept) < is_valid.sum()
        hides_values = hides_steps and borrowed is not None
        if is_real is not None and rows.any(where=~is_real):
            hides_values = True
            rows[~is_real] = 0  # Padding may hold a NaN.
        if not np.isfinite(rows).all():
            sample = kept[np.argmin(np.isfinite(rows).all(axis=1))] // rows_of_sample
            raise DatasetError(
                f"{dataset_name}: {key!r} holds a NaN or infinity in the sample at episode "
                f"{batch['origin/episode'][sample]}, step {batch['origin/step'][sample]}. Leave that episode out with "
                "`episodes`."
            )
        return Counted(rows, is_real, hides_steps, hides_values)


def _borrowed_steps(batch: Flat, spec: Spec, key: str, shape: tuple[int, ...]) -> np.ndarray | None:
    """A window without a mask of its own, such as one that a function made, goes by those over the same steps.

    If its steps are not known, a step counts where it is real in any window that is as long.
    """
    own = spec[key]
    if own.steps is None or any(mask.over == "time" for mask in own.masks):
        return None
    if own.offsets:
        alike = [name for name, other in spec.items() if other.offsets == own.offsets]
    else:
        alike = list(spec) if isinstance(own, GuessedKeySpec) else []
    real = None
    for name in alike:
        flags = masks.real_parts(batch, spec, name, "time")
        if flags is not None and flags.shape == shape[:2]:
            real = flags if real is None else real | flags
    return None if real is None else real.reshape(*real.shape, *[1] * (len(shape) - 2))
