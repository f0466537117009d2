"""Keys that describe an anchor and read no field."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from grain_robot.core.field import objects
from grain_robot.readers.read import Plan, Reader


@dataclasses.dataclass(frozen=True)
class Computed(Reader):
    """`function(plan, *arguments)`, for one of the functions below."""

    key: str
    function: Callable[..., np.ndarray]
    arguments: tuple[object, ...] = ()

    def read(self, plan: Plan) -> dict[str, np.ndarray]:
        return {self.key: self.function(plan, *self.arguments)}


def episode(plan: Plan) -> np.ndarray:
    return plan.episodes.copy()


def step(plan: Plan) -> np.ndarray:
    return plan.steps.copy()


def steps(plan: Plan, offsets: Sequence[int]) -> np.ndarray:
    """They run on through padding."""
    return plan.steps[:, None] + np.array(offsets)


def row(plan: Plan) -> np.ndarray:
    return plan.first_rows + plan.steps


def first_row(plan: Plan) -> np.ndarray:
    return plan.first_rows


def stop_row(plan: Plan) -> np.ndarray:
    return plan.first_rows + plan.lengths


def seconds(plan: Plan, fps: float) -> np.ndarray:
    return (plan.steps / fps).astype(np.float32)


def episode_name(plan: Plan, names: np.ndarray, short: bool) -> np.ndarray:
    full = names[plan.episodes]
    return (
        objects([hashlib.md5(name.encode(), usedforsecurity=False).hexdigest()[:8] for name in full]) if short else full
    )


def label(plan: Plan, texts: Sequence[str]) -> np.ndarray:
    return objects([texts[number] for number in plan.labels.tolist()])


def step_id(plan: Plan, names: np.ndarray) -> np.ndarray:
    return objects([f"{name}--{t}" for name, t in zip(names[plan.episodes].tolist(), plan.steps.tolist(), strict=True)])


def window_count(plan: Plan, stride: int) -> np.ndarray:
    """`<number in episode>/<windows in episode>`."""
    pairs = zip((plan.steps // stride).tolist(), (-(-plan.lengths // stride)).tolist(), strict=True)
    return objects([f"{number}/{count}" for number, count in pairs])
