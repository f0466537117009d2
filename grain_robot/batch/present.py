"""Which step of a window is the present, for the transforms that measure against it."""

from collections.abc import Iterable

import numpy as np

from grain_robot.batch import masks
from grain_robot.core.corrections import Correction
from grain_robot.core.spec import Spec
from grain_robot.core.tree import Flat
from grain_robot.errors import ConfigError, abridged


def step_of(stage: object, window: np.ndarray, spec: Spec, key: str, slot: int | None) -> np.ndarray:
    """The step of a key's array `[B, T, ...]` that is at `slot`, or with None at offset 0."""
    offsets = spec[key].offsets
    if slot is None and offsets and 0 not in offsets:
        shown = "differ between its sources" if np.isnan(offsets).any() else f"are {abridged(offsets, 8)}"
        raise ConfigError(
            f"{stage} finds no present step in {key!r}, whose offsets {shown}. Put offset 0 in its window, or give the "
            "place of the step to measure against as slot=, such as slot=-1 for the last."
        )
    if slot is None:
        slot = offsets.index(0) if offsets else -1
    if slot < 0:  # On a robot, a window lacks its later steps, so a negative slot counts from its end in training.
        slot += spec[key].steps or window.shape[1]
    if not 0 <= slot < window.shape[1]:
        raise ConfigError(f"{stage} has a slot outside the {window.shape[1]} steps of {key!r}.")
    return window[:, slot]


def require_reference(stage: object, batch: Flat, spec: Spec, key: str, reference: str) -> None:
    """Refuses to measure a key against one that some of its samples lack, and have zeros for."""
    lacks_reference = masks.absent_samples(batch, spec, reference)
    if lacks_reference is None:
        return
    lacks_key = masks.absent_samples(batch, spec, key)
    if lacks_key is None or (lacks_reference & ~lacks_key).any():
        raise ConfigError(
            f"{stage} measures {key!r} against {reference!r}, which some samples lack. Put Dropout after it, and give "
            f"it only to datasets that have {reference!r}."
        )


def corrections(stage: object, spec: Spec, keys: Iterable[str], slot: int | None) -> list[Correction]:
    """The correction of a transform that measures against these keys, if one of them does not end with the present."""
    windows = [spec[key].offsets for key in keys if key in spec and spec[key].offsets]
    if slot is not None or all(offsets[-1] == 0 for offsets in windows):
        return []
    name = type(stage).__name__
    change = f"{name} measures against the step at offset 0, and not against the last step of the window."
    return [Correction("present_step", change, f"slot=-1 in {name}")]
