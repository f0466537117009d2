"""Hands openpi's per-sample transforms the samples that its own loaders would, at the least cost."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot.core.tree import flatten, nest


def is_ours(key: str) -> bool:
    """Whether this is one of the keys that openpi's own loaders do not give."""
    return key == "valid" or key.startswith(("origin/", "masks/"))


@dataclasses.dataclass(frozen=True)
class Pipeline:
    transforms: Sequence[Callable[[dict[str, Any]], dict[str, Any]]]
    cameras: Sequence[str]
    is_lerobot: bool
    prompt_from_task: bool
    text_as_bytes: bool = False  # As openpi's DROID loader gives it.
    float_images: bool = True  # LeRobot gives float32 in [0, 1], which most transforms turn straight back into bytes.
    unread: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)  # The shapes of unused cameras.

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        flat: dict[str, Any] = {key: value for key, value in flatten(sample).items() if not is_ours(key)}
        flat |= {key: np.zeros(shape, np.uint8) for key, shape in self.unread.items()}
        if self.is_lerobot:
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
        for transform in self.transforms:
            data = transform(data)
        return data


def without_needless_work(
    pipeline: Pipeline, samples: Sequence[dict[str, Any]], may_leave_out: bool = True
) -> Pipeline:
    """Runs the transforms on noise, to find the cameras that they ignore and whether uint8 images give the same."""
    rng, sample = np.random.default_rng(0), samples[0]
    noise = {key: rng.integers(256, size=sample[key].shape, dtype=np.uint8) for key in pipeline.cameras}

    def result(candidate: Pipeline) -> dict[str, np.ndarray]:
        outputs = {str(i): candidate(nest(copy.deepcopy(each | noise))) for i, each in enumerate(samples)}
        return {key: np.asarray(value) for key, value in flatten(outputs).items()}

    expected = result(pipeline)
    for key in [*pipeline.cameras, None] if may_leave_out else [None]:
        change: Any = (
            {"float_images": False} if key is None else {"unread": {**pipeline.unread, key: sample[key].shape}}
        )
        candidate = dataclasses.replace(pipeline, **change)
        try:
            found = result(candidate)
        except Exception:
            continue  # The transforms need what was changed.
        if found.keys() == expected.keys() and all(
            found[name].dtype == value.dtype and np.array_equal(found[name], value) for name, value in expected.items()
        ):
            pipeline = candidate
    return pipeline
