"""openpi's DROID recipe."""

import functools

import numpy as np
from ml_collections import ConfigDict

from grain_robot import arguments, limits
from grain_robot.batch.layout import JoinParts
from grain_robot.configs._droid.filters import Successful, recording_names
from grain_robot.configs._droid.prompts import LabelledPrompt, is_partly_labelled
from grain_robot.configs._settings import Preset, make_config, register
from grain_robot.configs._sized import ImageSize, Sized, image_sizes
from grain_robot.core.corrections import Correction
from grain_robot.core.field import Field, objects
from grain_robot.episodes.steps import OPENPI_NAMES, KeepRanges, NonIdle
from grain_robot.formats.opening import DatasetPath
from grain_robot.readers.window import Window
from grain_robot.recipes import Chunk, Computed, Filter, Plan, Recipe
from grain_robot.sources.base import EpisodeSource
from grain_robot.storage.location import PathLike

_EXTERIOR_CAMERAS = ("observation/exterior_image_1_left", "observation/exterior_image_2_left")
_INSTRUCTIONS = ("language_instruction", "language_instruction_2", "language_instruction_3")
_CAMERAS = {"image": _EXTERIOR_CAMERAS, "wrist_image": ("observation/wrist_image_left",)}
_PROMPTS = Correction(
    "droid_prompts",
    "DROID draws no empty prompt for an episode that has an instruction.",
    "corrected=False",
    affects=functools.partial(is_partly_labelled, fields=_INSTRUCTIONS),
)
_FAILURES = Correction(
    "droid_failures", "DROID leaves out paths such as `unsuccessful`.", "corrected=False", moves_anchors=True
)
_VELOCITIES = Correction("droid_velocities", "DROID's velocities are 0 past an episode's end.", "corrected=False")


def droid(
    path: DatasetPath,
    keep_ranges: PathLike | None = None,
    action_space: str = "joint_position",
    action_horizon: int = 16,
    image_size: ImageSize = None,
    *,
    split: str | None = None,
    cameras: tuple[str, ...] = ("image", "wrist_image"),
    corrected: bool = True,
) -> ConfigDict:
    """Gives openpi's batches of DROID, from its successful episodes.

    Each sample has one of the two exterior cameras and one of its episode's instructions, both drawn at random.

    Args:
        path: The path or URL of the RLDS folder or of its converted copy, or a source from `gr.open_source`.
        keep_ranges: openpi's JSON file of the ranges of steps to keep, or `non_idle` to compute them by openpi's rule.
            None keeps every step.
        action_space: `joint_position` or `joint_velocity`. In both, the gripper's position is the last dimension.
        action_horizon: The number of steps in an action chunk. Past the end of the episode, its last position
            repeats, and velocities are 0.
        image_size: The (height, width) to resize images to, keeping their aspect and padding with black. A dict gives
            each camera its own size. None keeps the stored size.
        split: The name of a split, or a slice such as `train[:95%]`. None is `train` if the dataset has splits, and
            otherwise all episodes.
        cameras: Which of `image` and `wrist_image` to give.
        corrected: False keeps openpi's defects. It draws empty instructions although the episode has another, keeps
            paths such as `unsuccessful`, and repeats the last velocity past the end of an episode.

    Returns:
        A locked config for `gr.make_loader`, which holds these arguments and settings such as `batch_size`.

    Example:
        ```python
        config = gr.configs.droid("data/droid", keep_ranges="non_idle", image_size=(224, 224))
        batch = gr.make_loader(config).batch(0)
        assert batch["observation"]["image"].shape == (32, 224, 224, 3) and batch["actions"].shape == (32, 16, 8)
        ```
    """
    return make_config("droid", locals())


def _recipe(config: ConfigDict, source: EpisodeSource) -> Recipe:
    space = arguments.choice("action_space", config.action_space, ("joint_position", "joint_velocity"))
    chunk = Window(range(arguments.integer("action_horizon", config.action_horizon, 1, limits.WINDOW_STEPS)))
    cameras = [arguments.choice("camera", name, list(_CAMERAS)) for name in arguments.as_tuple(config.cameras)]
    names = recording_names(source)
    sizes = image_sizes(config, _CAMERAS)
    is_corrected = _is_corrected(config)
    joints = Window(chunk.offsets, "zero") if is_corrected and space == "joint_velocity" else chunk
    prompt = LabelledPrompt if is_corrected else Chunk
    filters: list[Filter] = [Successful(is_corrected)]
    if isinstance(config.keep_ranges, str) and config.keep_ranges.lower() == "non_idle":
        filters.append(NonIdle("action_dict/joint_velocity"))
    elif config.keep_ranges is not None:
        filters.append(KeepRanges(config.keep_ranges, OPENPI_NAMES))
    readers = [
        *(Sized(Chunk(f"observation/{name}", _CAMERAS[name]), sizes[name]) for name in cameras),
        Chunk("observation/joint_position"),
        Chunk("observation/gripper_position"),
        Chunk("actions", f"action_dict/{space}", joints),
        Chunk("work/gripper", "action_dict/gripper_position", chunk, masks=()),
        prompt("prompt", _INSTRUCTIONS),
        Computed("step_id", functools.partial(_step_ids, names), Field((), str)),
    ]
    return Recipe(filters=filters, readers=readers, transforms=[JoinParts(["actions", "work/gripper"], "actions")])


def _is_corrected(config: ConfigDict) -> bool:
    return arguments.flag("corrected", config.corrected)


def _corrections(config: ConfigDict) -> list[Correction]:
    if not _is_corrected(config):
        return []
    found = [_PROMPTS, _FAILURES]
    if config.action_space.lower() == "joint_velocity" and config.action_horizon > 1:
        found.append(_VELOCITIES)
    return found


def _step_ids(names: np.ndarray, plan: Plan) -> np.ndarray:
    pairs = zip(names[plan.episodes].tolist(), plan.steps.tolist(), strict=True)
    return objects([f"{name}--{step}" for name, step in pairs])


register(Preset(droid, _recipe, corrections=_corrections))
