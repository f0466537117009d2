"""The readers, filters and transforms that give Octo's chunks, goals and masks."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from grain_robot import threads
from grain_robot.batch.affine import Affine
from grain_robot.batch.base import Transform, Writes
from grain_robot.batch.builtin import SpecTransform
from grain_robot.codecs.resize import Resize
from grain_robot.core.field import Field, computed_field
from grain_robot.core.spec import FLAG, Spec, check_size
from grain_robot.core.tree import Flat
from grain_robot.errors import ConfigError
from grain_robot.recipes import Anchors, Filter, KeySpec, Mask, Plan, Reader
from grain_robot.sources.base import EpisodeSource

HISTORY_MASK = "observation/timestep_pad_mask"
COMPLETED = "observation/task_completed"
_ACTION_MASK = "action_pad_mask"
_INSTRUCTION = "task/language_instruction"


@dataclasses.dataclass(frozen=True)
class WithoutFailures(Filter):
    """Leaves out the episodes whose metadata says that they had no `success`."""

    def keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        flags = source.metadata_column("success")
        return anchors.in_episodes([episode for episode, flag in enumerate(flags) if flag is None or np.all(flag)])


@dataclasses.dataclass(frozen=True)
class Steps:
    """Which steps a sample shows. Each method takes a plan, so that it can be a reader's function."""

    window: int
    horizon: int
    dropped_at_end: int
    has_goal: bool
    max_goal_distance: int | None
    is_corrected: bool

    def _last(self, plan: Plan) -> np.ndarray:
        return plan.lengths - 1 - self.dropped_at_end

    def _slots(self, plan: Plan) -> np.ndarray:
        """`[B, W]`, negative before the episode's start."""
        return plan.steps[:, None] + np.arange(1 - self.window, 1)

    def history(self, plan: Plan) -> np.ndarray:
        return np.maximum(self._slots(plan), 0)

    def actions(self, plan: Plan) -> np.ndarray:
        """`[B, W, H]`. A slot before the episode's start has the whole chunk of its first step."""
        return np.minimum(self.history(plan)[..., None] + np.arange(self.horizon), self._last(plan)[:, None, None])

    def goal(self, plan: Plan) -> np.ndarray:
        if not self.has_goal:
            return self._last(plan)
        choices = self._last(plan) + 1 - plan.steps
        if self.max_goal_distance is not None:
            choices = np.minimum(choices, self.max_goal_distance)
        return plan.steps + plan.keys.integers("future step", choices)

    def completed(self, plan: Plan) -> np.ndarray:
        """`[B, W, H]`. Octo marks the task as completed one step too late."""
        first = self.goal(plan) + (1 if self.is_corrected else 2)
        return self._slots(plan)[..., None] + np.arange(self.horizon) >= first[:, None, None]


@dataclasses.dataclass(frozen=True)
class ActionChunks(Reader):
    """`action`: a chunk of actions for each slot of the history."""

    steps: Steps

    def _fields_read(self) -> Sequence[str]:
        return ["action"]

    def bind(self, anchors: Anchors, source: EpisodeSource) -> tuple[Reader, Spec]:
        field = computed_field((self.steps.horizon, *source.fields["action"].shape), np.float32, "array")
        return self, {"action": KeySpec(field, self.steps.window)}

    def read(self, plan: Plan) -> Flat:
        check_size((len(plan.steps), self.steps.window, self.steps.horizon, 8), np.dtype(np.int64))
        return {"action": plan.read("action", self.steps.actions(plan)).astype(np.float32, copy=False)}


@dataclasses.dataclass(frozen=True)
class AsDepth(SpecTransform):
    """Makes a key float32 frames without a channel axis, stretched to a size. Datasets store depth in many ways."""

    key: str
    size: tuple[int, int] | None

    def _written(self, spec: Spec) -> Writes:
        return {self.key: [self.key]}

    def _apply(self, batch: Flat, spec: Spec) -> Flat:
        shape = spec[self.key].field.shape
        if len(shape) not in (2, 3):
            raise ConfigError(f"{self.key!r} is {spec[self.key].field}, which is no depth image.")
        depth = (batch[self.key][..., 0] if len(shape) == 3 else batch[self.key]).astype(np.float32)
        if self.size is None:
            return batch | {self.key: depth}
        frames = depth.reshape(-1, *depth.shape[-2:], 1)
        resize = Resize(self.size, "lanczos")
        out = np.empty((len(frames), *self.size, 1), np.float32)
        threads.for_each(lambda i: resize.scale(frames[i], out[i]), range(len(frames)))
        return batch | {self.key: out.reshape(*depth.shape[:-2], *self.size)}

    def _meanings(self, spec: Spec) -> Spec:
        return {self.key: spec[self.key]}


class OctoNormalize(Affine):
    """Octo's two formulas. They differ from openpi's in their small constant, and in that quantiles clip."""

    _EPSILON = 1e-8

    @property
    def _limit(self) -> float | None:
        return 1 if self.method == "quantile" else None

    def _apply(self, batch: Flat, spec: Spec) -> Flat:
        return self._scaled(batch, spec, self.stats, inverse=False)


@dataclasses.dataclass(frozen=True)
class OctoMasks(Transform):
    """Adds the cameras that the dataset lacks, its name, and Octo's masks in place of ours."""

    name: str
    absent: Mapping[str, Field]  # by key, without `observation/`
    groups: Sequence[str]  # `observation`, and `task` if there is a goal
    masks_padded_history: bool = False  # Whether the actions of a slot before the episode's start are masked.

    def _flags(self, keys: Sequence[str]) -> dict[str, str]:
        """The key of each flag, by the key that it is about."""
        pairs = [key.split("/", 1) for key in keys if key.startswith(("observation/", "task/"))]
        return {
            f"{group}/{name}": f"{group}/pad_mask_dict/{name}"
            for group, name in pairs
            if name.startswith(("image_", "depth_")) or name in ("proprio", "timestep", "language_instruction")
        }

    def with_spec(self, spec: Spec) -> tuple[Self, Spec]:
        window = spec[HISTORY_MASK].steps
        out = {key: each for key, each in spec.items() if not key.startswith("dimension_masks/")}
        for group in self.groups:
            steps = window if group == "observation" else None
            out |= {f"{group}/{name}": KeySpec(field, steps) for name, field in self.absent.items()}
        for key, flag in self._flags(list(out)).items():
            steps = out[key].steps
            masks = (Mask(HISTORY_MASK), Mask(flag)) if steps else (Mask(flag, "camera"),)
            out |= {key: dataclasses.replace(out[key], masks=masks), flag: KeySpec(FLAG, steps)}
        action = dataclasses.replace(out["action"], masks=(Mask(HISTORY_MASK), Mask(_ACTION_MASK, "dimension")))
        action_mask = KeySpec(computed_field(action.field.shape, bool, "array"), window)
        return self, out | {"action": action, _ACTION_MASK: action_mask, "dataset_name": KeySpec(Field((), str))}

    def apply(self, batch: Flat) -> Flat:
        size, window = batch[HISTORY_MASK].shape
        out = {key: value for key, value in batch.items() if not key.startswith("dimension_masks/")}
        for group in self.groups:
            leading = (size, window) if group == "observation" else (size,)
            out |= {
                f"{group}/{name}": np.zeros((*leading, *each.shape), each.dtype) for name, each in self.absent.items()
            }
        for key, flag in self._flags(list(out)).items():
            out[flag] = np.full((size, window) if key.startswith("observation/") else size, key in batch)
        out["task/pad_mask_dict/language_instruction"] = batch[_INSTRUCTION] != ""
        is_real = batch.get("dimension_masks/action", np.ones((size, batch["action"].shape[-1]), bool))
        out[_ACTION_MASK] = is_real[:, None, None] & ~batch[COMPLETED][..., None]
        if self.masks_padded_history:
            out[_ACTION_MASK] &= batch[HISTORY_MASK][:, :, None, None]
        return out | {"dataset_name": np.full(size, self.name, object)}

    def _writes(self, batch: Flat) -> Writes:
        """The flags count as constants. That of the instruction must be served even if there is no instruction."""
        history = [HISTORY_MASK] if self.masks_padded_history else []
        return {_ACTION_MASK: [COMPLETED, "dimension_masks/action", *history]}

    def undo(self, prediction: Flat, before: Flat) -> Flat:
        return prediction
