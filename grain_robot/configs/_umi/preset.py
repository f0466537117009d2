"""UMI's recipe."""

import functools
import re
from typing import Any

from ml_collections import ConfigDict

from grain_robot import arguments, limits
from grain_robot.batch.augment import AddNoise
from grain_robot.batch.cast import Cast
from grain_robot.batch.layout import Concatenate, Drop, JoinParts
from grain_robot.batch.poses import RelativePoses
from grain_robot.configs._diffusion_policy.preset import open_for_seeded_split, seeded_split
from grain_robot.configs._settings import Preset, make_config, register
from grain_robot.configs._sized import ImageSize, image_sizes
from grain_robot.configs._umi.history import AlignedHistory
from grain_robot.configs._umi.transforms import Columns, RepeatLastFrame, never_below
from grain_robot.core.corrections import Correction
from grain_robot.episodes.derive import Derive
from grain_robot.episodes.filters import Trim
from grain_robot.episodes.splits import Split
from grain_robot.formats.opening import DatasetPath
from grain_robot.readers.window import Window
from grain_robot.recipes import Chunk, Recipe
from grain_robot.sources.base import EpisodeSource

POSITION = "eef_pos"
ROTATION = "eef_rot_axis_angle"
WIDTH = "gripper_width"
_GRASP_WIDTH = 0.08  # metres
_TRAINING_NOISE = 0.05
_HISTORY = Correction(
    "umi_history",
    "At an episode's start, UMI's older poses are those of its older images. If the run already had "
    "align_history=True, accept the correction, which changes its samples only if it has a latency.",
    "align_history=False",
)


def umi(
    path: DatasetPath,
    obs_horizon: int = 2,
    action_horizon: int = 16,
    down_sample: int = 3,
    latency: float = 0.0,
    action_padding: bool = False,
    start_pose_noise: float | None = None,
    *,
    gripper_latency: float | None = None,
    action_down_sample: int | None = None,
    obs_pose_repr: str = "relative",
    action_pose_repr: str = "relative",
    wrt_start: bool | None = None,
    repeat_frame_prob: float = 0.0,
    align_history: bool = True,
    max_steps: int | None = None,
    image_size: ImageSize = None,
    split: str | None = None,
    val_ratio: float = 0.0,
    split_seed: int = 42,
    max_train_episodes: int | None = None,
) -> ConfigDict:
    """Gives UMI's samples, under `obs/*` and `action`, for as many arms and cameras as the replay buffer has.

    Args:
        path: The path of a UMI replay buffer or of its converted copy, or a source from `gr.open_source`.
        obs_horizon: The number of steps in the history of observations.
        action_horizon: The number of steps in an action chunk.
        down_sample: The distance, in stored steps, between the steps of the history.
        latency: The number of steps by which poses are read later than images. A fraction interpolates.
        action_padding: Whether to cut samples also where the action chunk runs past the end of the episode.
        start_pose_noise: The standard deviation of the noise that is added to the start pose. None is 0.05 for
            training, and 0 for a split such as `val` or `test`.
        gripper_latency: The number of steps by which the gripper's width is read later than images. None is `latency`.
        action_down_sample: The distance, in stored steps, between the steps of an action chunk. None is `down_sample`.
        obs_pose_repr: How observed poses are given: `relative`, `absolute`, `rel` or `delta`.
            `gr.transforms.RelativePoses` explains each.
        action_pose_repr: How the poses of actions are given, with the same choices as `obs_pose_repr`.
        wrt_start: Whether to give rotations relative to the start pose too. With None, that is done for one arm and not
            for several, as in UMI.
        repeat_frame_prob: The probability, before the first grasp, that the history is the current step repeated.
        align_history: Whether poses are read at the same steps as images near the start of an episode. With False, the
            two are padded differently there, as in UMI itself.
        max_steps: Cuts samples as if every episode ended after this many steps. None uses whole episodes.
        image_size: The (height, width) to resize images to, keeping their aspect and padding with black. A dict gives
            each camera its own size. None keeps the stored size.
        split: With `val_ratio`, this is `train` or `val`, and None is `train`. Otherwise it is one of the dataset's own
            splits.
        val_ratio: The share of the episodes that are held out for validation, chosen as UMI chooses them.
        split_seed: The seed that chooses the episodes for `val_ratio` and `max_train_episodes`.
        max_train_episodes: The largest number of training episodes to keep. None keeps all.

    Returns:
        A locked config for `gr.make_loader`, which holds these arguments and settings such as `batch_size`.

    Example:
        ```python
        config = gr.configs.umi("data/umi.zarr.zip", latency=1.4)
        assert gr.make_loader(config).batch(0)["action"].shape == (32, 16, 10)
        ```
    """
    return make_config("umi", locals())


def _umi_recipe(config: ConfigDict, source: EpisodeSource) -> Recipe:
    history, horizon, stride = (
        arguments.integer(name, config[name], 1, limits.WINDOW_STEPS)
        for name in ("obs_horizon", "action_horizon", "down_sample")
    )
    action_stride = stride if config.action_down_sample is None else config.action_down_sample
    past = range(-(history - 1) * stride, 1, stride)
    future = Window(
        range(0, horizon * arguments.integer("action_down_sample", action_stride, 1), action_stride), "stride"
    )
    latency = arguments.number("latency", config.latency)
    gripper_latency = (
        latency if config.gripper_latency is None else arguments.number("gripper_latency", config.gripper_latency)
    )
    is_aligned = arguments.flag("align_history", config.align_history)
    chunk = functools.partial(AlignedHistory, image_offsets=tuple(past)) if is_aligned else Chunk
    source._column_of(f"robot0_{POSITION}")
    arms = _arms(source)

    cameras = [name for name, field in source._usual_fields.items() if field.kind == "image"]
    sizes = image_sizes(config, cameras)
    readers = [Chunk(f"obs/{name}", name, Window(past, "stride"), image_size=sizes[name]) for name in cameras]
    for arm in arms:
        for name, delay in ((POSITION, latency), (ROTATION, latency), (WIDTH, gripper_latency)):
            window = Window([step + delay for step in past], rotation=name == ROTATION)
            readers.append(chunk(f"obs/{arm}{name}", arm + name, window))

    transforms: list[Any] = []
    derived = []
    if arguments.number("repeat_frame_prob", config.repeat_frame_prob, 0, 1):
        derived.append(
            Derive("before_grasp", [f"robot0_{WIDTH}"], functools.partial(never_below, threshold=_GRASP_WIDTH))
        )
        transforms.append(
            RepeatLastFrame([each.key for each in readers], config.repeat_frame_prob, "work/before_grasp")
        )
        readers.append(Chunk("work/before_grasp", "before_grasp"))

    stored = ["action"]
    if "action" not in source.fields:
        stored = []
        for arm in arms:
            stored += [arm + POSITION, arm + ROTATION, arm + WIDTH]
    parts = {"action": stored[0]} | {f"work/action/{name}": name for name in stored[1:]}
    readers += [Chunk(key, name, future) for key, name in parts.items()]
    poses = {arm: f"work/{arm}pose" for arm in arms}
    transforms += [
        JoinParts(list(parts), into="action"),
        *(Concatenate([f"obs/{arm}{POSITION}", f"obs/{arm}{ROTATION}"], into=poses[arm]) for arm in arms),
        RelativePoses("action", list(poses.values()), config.action_pose_repr, slot=-1),
    ]
    noise = _start_pose_noise(config)
    wrt_start = _gives_wrt_start(config.wrt_start, source)
    for arm in arms:
        transforms += _observe(arm, poses[arm], poses[arm], config.obs_pose_repr, "")
        for other in arms:
            if other != arm:
                transforms += _observe(arm, poses[arm], poses[other], "relative", f"_wrt{other[5:-1]}")
        if wrt_start:
            readers.append(Chunk(f"work/{arm}start", f"{arm}demo_start_pose"))
            transforms += [
                AddNoise(f"work/{arm}start", noise),
                *_observe(arm, poses[arm], f"work/{arm}start", "relative", "_wrt_start"),
                Drop([f"obs/{arm}{POSITION}_wrt_start"]),
            ]
    transforms += [Drop(["work"]), Cast([f"obs/{arm}{WIDTH}" for arm in arms], "float32")]

    reach = 0 if arguments.flag("action_padding", config.action_padding) else (horizon - 1) * action_stride
    limit = None if config.max_steps is None else max(arguments.integer("max_steps", config.max_steps, 1) - reach, 0)
    filters = [*seeded_split(config), Trim(end=reach, limit=limit)]
    return Recipe(derived=derived, filters=filters, readers=readers, transforms=transforms)


def _arms(source: EpisodeSource) -> list[str]:
    return [name.removesuffix(POSITION) for name in source.fields if re.fullmatch(rf"robot\d+_{POSITION}", name)]


def _gives_wrt_start(setting: bool | None, source: EpisodeSource) -> bool:
    return len(_arms(source)) == 1 if setting is None else arguments.flag("wrt_start", setting)


def _start_pose_noise(config: ConfigDict) -> float:
    if config.start_pose_noise is not None:
        return arguments.number("start_pose_noise", config.start_pose_noise, 0)
    return 0 if _is_held_out(config) else _TRAINING_NOISE


def _is_held_out(config: ConfigDict) -> bool:
    filters = list(arguments.as_tuple(config.filters))
    if isinstance(config.recipe, Recipe):
        filters += config.recipe.filters
    parts = [config.split or "train", *(stage.part for stage in filters if isinstance(stage, Split))]
    return any(part.lower().startswith(("val", "test", "eval")) for part in parts)


def _corrections(config: ConfigDict) -> list[Correction]:
    found = []
    is_history_uneven = config.down_sample > 1 or config.latency or config.gripper_latency
    if config.align_history and config.obs_horizon > 1 and is_history_uneven:
        found.append(_HISTORY)
    if config.start_pose_noise is None and _is_held_out(config):
        change = "UMI's start pose gets no noise in a validation split."
        affects = functools.partial(_gives_wrt_start, config.wrt_start)
        found.append(Correction("umi_noise", change, f"start_pose_noise={_TRAINING_NOISE}", affects=affects))
    return found


def _observe(arm: str, pose: str, base: str, representation: str, suffix: str) -> list[Any]:
    columns = {f"obs/{arm}{POSITION}{suffix}": slice(0, 3), f"obs/{arm}{ROTATION}{suffix}": slice(3, 9)}
    return [RelativePoses(pose, base, representation, into="work/seen", slot=-1), Columns("work/seen", columns)]


register(Preset(umi, _umi_recipe, open_for_seeded_split, corrections=_corrections))
