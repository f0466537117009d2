"""UMI's recipe."""

import functools
import re
from typing import Any

from ml_collections import ConfigDict

from grain_robot import arguments, limits
from grain_robot.batch.augment import AddNoise
from grain_robot.batch.layout import Cast, Concatenate, Drop, JoinParts
from grain_robot.batch.poses import RelativePoses
from grain_robot.configs._diffusion_policy.preset import open_for_seeded_split, seeded_split
from grain_robot.configs._settings import Preset, make_config, register
from grain_robot.configs._sized import ImageSize, image_sizes
from grain_robot.configs._umi.transforms import Columns, RepeatLastFrame, never_below
from grain_robot.episodes.derive import Derive
from grain_robot.episodes.filters import Trim
from grain_robot.readers.window import Window
from grain_robot.recipes import Chunk, Recipe
from grain_robot.sources import access
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.opening import DatasetPath

POSITION, ROTATION, WIDTH = "eef_pos", "eef_rot_axis_angle", "gripper_width"
_GRASP_WIDTH = 0.08  # metres


def umi(
    path: DatasetPath,
    obs_horizon: int = 2,
    action_horizon: int = 16,
    down_sample: int = 3,
    latency: float = 0.0,
    action_padding: bool = False,
    start_pose_noise: float = 0.05,
    *,
    gripper_latency: float | None = None,
    action_down_sample: int | None = None,
    obs_pose_repr: str = "relative",
    action_pose_repr: str = "relative",
    wrt_start: bool | None = None,
    repeat_frame_prob: float = 0.0,
    align_history: bool = False,
    max_steps: int | None = None,
    image_size: ImageSize = None,
    split: str | None = None,
    val_ratio: float = 0.0,
    split_seed: int = 42,
    max_train_episodes: int | None = None,
) -> ConfigDict:
    """UMI's `obs/*` and `action`, for as many arms and cameras as the buffer has.

    Args:
        path: A UMI replay buffer, or its converted copy.
        obs_horizon: Steps of history, `down_sample` apart.
        action_horizon: Steps of action, `action_down_sample` (by default `down_sample`) apart.
        latency: Steps by which poses are read later than images. Fractions interpolate.
        gripper_latency: The same for the gripper's width. None is `latency`.
        action_padding: Also takes anchors whose action runs past the episode's end.
        start_pose_noise: The std of the noise on the start pose.
        obs_pose_repr, action_pose_repr: `relative`, `absolute`, `rel` or `delta`; see `RelativePoses`.
        wrt_start: Gives rotations against the start pose. None is yes for one arm and no for several, as in UMI.
        repeat_frame_prob: The chance, before the first grasp, that the history is the current step repeated.
        align_history: At an episode's start, reads poses at the images' steps. UMI itself mixes two times there.
        max_steps: Takes anchors as if every episode ended after this many steps.
        image_size, split, val_ratio, split_seed, max_train_episodes: As for `diffusion_policy`.

    Example:
        gr.configs.umi("cup.zarr.zip", latency=1.4, val_ratio=0.05)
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
    padding = "stride" if arguments.flag("align_history", config.align_history) else "edge"
    access.declared_field(source, f"robot0_{POSITION}")
    arms = [name.removesuffix(POSITION) for name in source.fields if re.fullmatch(rf"robot\d+_{POSITION}", name)]

    cameras = [name for name, field in access.usual_fields(source).items() if field.kind == "image"]
    sizes = image_sizes(config, cameras)
    readers = [Chunk(f"obs/{name}", name, Window(past, "stride"), image_size=sizes[name]) for name in cameras]
    for arm in arms:
        for name, delay in ((POSITION, latency), (ROTATION, latency), (WIDTH, gripper_latency)):
            window = Window([step + delay for step in past], padding, rotation=name == ROTATION)
            readers.append(Chunk(f"obs/{arm}{name}", arm + name, window))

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

    stored = ["action"] if "action" in source.fields else [arm + n for arm in arms for n in (POSITION, ROTATION, WIDTH)]
    parts = {"action": stored[0]} | {f"work/action/{name}": name for name in stored[1:]}
    readers += [Chunk(key, name, future) for key, name in parts.items()]
    poses = {arm: f"work/{arm}pose" for arm in arms}
    transforms += [
        JoinParts(list(parts), into="action"),
        *(Concatenate([f"obs/{arm}{POSITION}", f"obs/{arm}{ROTATION}"], into=poses[arm]) for arm in arms),
        RelativePoses("action", list(poses.values()), config.action_pose_repr),
    ]
    noise = arguments.number("start_pose_noise", config.start_pose_noise, 0)
    wrt_start = len(arms) == 1 if config.wrt_start is None else arguments.flag("wrt_start", config.wrt_start)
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


def _observe(arm: str, pose: str, base: str, representation: str, suffix: str) -> list[Any]:
    columns = {f"obs/{arm}{POSITION}{suffix}": slice(0, 3), f"obs/{arm}{ROTATION}{suffix}": slice(3, 9)}
    return [RelativePoses(pose, base, representation, into="work/seen"), Columns("work/seen", columns)]


register(Preset(umi, _umi_recipe, open_for_seeded_split))
