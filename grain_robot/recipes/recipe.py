"""What a preset assembles: how samples are cut from one source."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from grain_robot.episodes.derive import Derivation
from grain_robot.episodes.filters import Filter
from grain_robot.order.anchors import Anchors
from grain_robot.readers.read import Reader


@dataclasses.dataclass(frozen=True)
class Recipe:
    readers: Sequence[Reader] | Callable[[Anchors], Sequence[Reader]]  # A function, if they depend on what is kept.
    filters: Sequence[Filter] = ()
    transforms: Sequence[Any] = ()
    derived: Sequence[Derivation] = ()
    anchors: Anchors | None = None  # Before filtering. None is every step.
    draws: int | None = None  # An epoch is this many draws of a uniform episode, not a visit to every anchor.
