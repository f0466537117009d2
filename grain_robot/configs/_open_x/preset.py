"""Octo's recipe, which follows each dataset's own."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from grain_robot import arguments, limits
from grain_robot.batch.stats import Stats, is_by_dataset, of_datasets
from grain_robot.batch.stats_file import load_stats
from grain_robot.configs._open_x.colours import BgrChunk, bgr_cameras
from grain_robot.configs._open_x.columns import no_text
from grain_robot.configs._open_x.corrections import corrections_of, corrects_all, corrects_goal_and_angles
from grain_robot.configs._open_x.finding import find_datasets, octo_split
from grain_robot.configs._open_x.stages import (
    COMPLETED,
    HISTORY_MASK,
    ActionChunks,
    AsDepth,
    OctoMasks,
    OctoNormalize,
    Steps,
    WithoutFailures,
)
from grain_robot.configs._open_x.statistics import FIELD_OF_KEY, statistics_of
from grain_robot.configs._open_x.table import ACTION, INSTRUCTION, PROPRIO, VIEWS, Entry, entry_of
from grain_robot.configs._open_x.training import counted_episodes
from grain_robot.configs._settings import Preset, added_recipe, make_config, register
from grain_robot.configs._sized import ImageSize, image_sizes
from grain_robot.core.field import Field
from grain_robot.episodes.derive import Derivation
from grain_robot.errors import ConfigError
from grain_robot.formats.opening import DatasetPath, open_whole
from grain_robot.pipeline.dataset import Dataset
from grain_robot.recipes import Chunk, Computed, Reader, Recipe
from grain_robot.sources.base import EpisodeSource
from grain_robot.storage.location import PathLike
from grain_robot.transforms import Cast, Derive, PadDimensions, Trim

_STEP = Field((), np.int32)


def open_x(
    root: PathLike | Mapping[str, DatasetPath],
    name: str,
    window: int = 2,
    action_horizon: int = 4,
    cameras: Sequence[str] = ("primary", "wrist"),
    image_size: ImageSize = None,
    normalize: bool | str = True,
    goal: str | None = None,
    *,
    depth: bool = False,
    max_goal_distance: int | None = None,
    corrected: bool | str = True,
    action_size: int | None = None,
    proprio_size: int | None = None,
    split: str | None = None,
    stats: Mapping[str, Stats] | PathLike | None = None,
    bgr: bool | None = None,
) -> ConfigDict:
    """Gives Octo's batches, under Octo's keys, from one Open X-Embodiment dataset.

    Args:
        root: The folder or bucket that holds the datasets by name, original or converted. A dict gives each name its
            own path.
        name: A dataset of Octo's `oxe_magic_soup`, or one that was added with `register_open_x`.
        window: The number of steps in the history, which ends with the anchor.
        action_horizon: The number of steps in the action chunk that each step of the history has.
        cameras: Which of the views `primary`, `secondary` and `wrist` to give. A view that the dataset lacks is zeros.
        image_size: The (height, width) to stretch images and depth to. A dict gives each view its own size. None keeps
            the stored size.
        normalize: True normalises actions and proprioception by their mean and standard deviation. `bounds` maps their
            1% and 99% quantiles to -1 and 1, and clips. False leaves them as they are.
        goal: `uniform` adds, under `task`, the observation of a random step from the anchor on. None adds no goal.
        depth: Whether to add `depth_<view>` for each view.
        max_goal_distance: The goal is fewer than this many steps after the anchor. None sets no limit.
        corrected: False gives exactly what Octo's loader does, with its defects. `v1` does too, except that it masks
            every action after the goal and wraps Bridge's angles.
        action_size: The width to pad actions to with zeros, such as that of a pretrained model. None does not pad.
        proprio_size: The width to pad proprioception to with zeros. None does not pad.
        split: `train` or `val`, as Octo divides them, or any other split or slice. None is `train`.
        stats: Statistics of `action` and `observation/proprio`, or their file, to use in place of the dataset's own.
        bgr: Whether the cameras that were published with red and blue exchanged are still so in this copy of the
            dataset. None goes by the size and format of its images, and raises an error if those cannot tell.

    Returns:
        A locked config for `gr.make_loader`, which holds these arguments and settings such as `batch_size`.

    Example:
        ```python
        config = gr.configs.open_x("data/open_x", "taco_play", image_size=(64, 64), goal="uniform")
        config.batch_size = 4
        assert gr.make_loader(config).batch(0)["action"].shape == (4, 2, 4, 7)
        ```
    """
    return make_config("open_x", locals())


def version_of(config: ConfigDict) -> str | None:
    """The version of the dataset to read. None is the newest."""
    entry = entry_of(config.name)
    return entry.version if corrects_all(config) else None


def open_all_splits(config: ConfigDict) -> EpisodeSource:
    version = version_of(config)
    (path,) = find_datasets(config.root, {config.name: version}).values()
    allow_lost = config.episodes is not None or bool(config.edits)
    needs_all = (config.normalize and config.stats is None) or config.split == "val"
    return open_whole(path, "all" if needs_all else config.split, None, allow_lost)


def derivations_of(config: ConfigDict, source: EpisodeSource) -> list[Derivation]:
    """All the stages that derive a field, in the order in which they run."""
    own = own_recipe(config, source).derived
    return [*Recipe(derived=config.derived).derived, *own, *added_recipe(config, source).derived]


def views_of(config: ConfigDict) -> dict[str, tuple[int, int] | None]:
    """The size of each view that is asked for."""
    views = arguments.as_tuple(config.cameras)
    sizes = image_sizes(config, VIEWS)
    return {view: sizes[view] for view in (arguments.choice("camera", each, VIEWS) for each in views)}


def _open(config: ConfigDict) -> EpisodeSource:
    return octo_split(open_all_splits(config), config.split)


def own_recipe(config: ConfigDict, source: EpisodeSource) -> Recipe:
    """The entry's stages, with the corrections that are asked for."""
    entry = entry_of(config.name)
    derived: list[Derivation] = []
    filters = []
    if corrects_goal_and_angles(config):
        derived += entry.wraps_angles
    if corrects_all(config):
        derived += entry.decides_gripper
        if entry.has_failures:
            filters.append(WithoutFailures())
    if entry.blanked is not None:
        if not corrects_all(config) or entry.blanked not in source.fields:
            derived.append(Derive(INSTRUCTION, [ACTION], no_text))
        elif entry.blanked != INSTRUCTION:
            derived.append(Derive(INSTRUCTION, [entry.blanked], np.copy))
    return entry.recipe + Recipe(derived=derived, filters=filters)


def _recipe(config: ConfigDict, source: EpisodeSource) -> Recipe:
    entry = entry_of(config.name)
    own = own_recipe(config, source)
    later = [*own.derived, *added_recipe(config, source).derived]
    widths = vector_widths(config.name, Dataset.open(source).derived(later).source)
    steps = _steps(config, entry)
    views = views_of(config)
    groups = ["observation", "task"] if steps.has_goal else ["observation"]
    in_bgr = bgr_cameras(config, source, [entry.cameras[view] for view in views if view in entry.cameras])
    history = range(1 - steps.window, 1)
    readers: list[Reader] = [
        ActionChunks(steps),
        Chunk("task/language_instruction", INSTRUCTION),
        Computed(COMPLETED, steps.completed, Field((steps.horizon,), bool), steps=steps.window),
        Computed("observation/timestep", steps.history, _STEP, steps=steps.window),
        *([Computed("task/timestep", steps.goal, _STEP)] if steps.has_goal else []),
    ]

    def observe(name: str, field: str, **options: Any) -> None:
        chunk = BgrChunk if field in in_bgr else Chunk
        masks = [HISTORY_MASK] if field == PROPRIO else []
        readers.append(chunk(f"observation/{name}", field, history, masks=masks, **options))
        if steps.has_goal:
            readers.append(chunk(f"task/{name}", field, at=steps.goal, **options))

    observe("proprio", PROPRIO)
    proprio_keys = [f"{group}/proprio" for group in groups]
    absent = {}
    transforms: list[Any] = [Cast(proprio_keys, np.float32)]
    for view, size in views.items():
        if view in entry.cameras:
            observe(f"image_{view}", entry.cameras[view], image_size=size, stretch="lanczos" if size else False)
        else:
            absent[f"image_{view}"] = Field((*(size or (1, 1)), 3), np.uint8, "image")
        if arguments.flag("depth", config.depth) and view in entry.depth:
            observe(f"depth_{view}", entry.depth[view])
            transforms += [AsDepth(f"{group}/depth_{view}", size) for group in groups]
        elif config.depth:
            absent[f"depth_{view}"] = Field(size or (1, 1), np.float32)
    transforms += _normalisation(config, source, widths, proprio_keys)
    for keys, setting in ((["action"], "action_size"), (proprio_keys, "proprio_size")):
        if config[setting] is not None:
            transforms.append(PadDimensions(keys, arguments.integer(setting, config[setting], 1)))
    transforms.append(OctoMasks(config.name, absent, groups, corrects_all(config)))
    filters = [Trim(end=entry.dropped_at_end)] if entry.dropped_at_end else []
    return own + Recipe(filters=filters, readers=readers, transforms=transforms)


def vector_widths(name: str, source: EpisodeSource) -> dict[str, int]:
    """The widths of the action and the proprioception, in a source that has the fields of its entry."""
    for field in (ACTION, PROPRIO):
        found = source.fields.get(field)
        if found is None or found.kind != "array" or len(found.shape) != 1:
            raise ConfigError(
                f"The recipe registered for {name!r} must derive {field!r} as one vector a step. In "
                f"{source.source_info.name} it is {found or 'missing'}."
            )
    return {field: source.fields[field].shape[0] for field in (ACTION, PROPRIO)}


def _steps(config: ConfigDict, entry: Entry) -> Steps:
    window, horizon = (
        arguments.integer(name, config[name], 1, limits.WINDOW_STEPS) for name in ("window", "action_horizon")
    )
    has_goal = config.goal is not None and bool(arguments.choice("goal", config.goal, ["uniform"]))
    distance = config.max_goal_distance
    if distance is not None and not has_goal:
        raise ConfigError("max_goal_distance needs goal='uniform'.")
    distance = None if distance is None else arguments.integer("max_goal_distance", distance, 1, limits.EPISODE_STEPS)
    return Steps(window, horizon, entry.dropped_at_end, has_goal, distance, corrects_goal_and_angles(config))


def _normalisation(
    config: ConfigDict, source: EpisodeSource, widths: dict[str, int], proprio_keys: list[str]
) -> list[Any]:
    if config.normalize not in (True, False, "bounds"):
        raise ConfigError(f"normalize must be True, False or 'bounds', not {config.normalize!r}.")
    if not config.normalize:
        if config.stats is not None:
            raise ConfigError("stats has no effect with normalize=False.")
        return []
    entry = entry_of(config.name)
    stats = config.stats
    if stats is None:
        whole = open_all_splits(config)
        episodes = counted_episodes(config, whole, own_recipe(config, source))
        rule = "guarded" if corrects_all(config) else "openpi"
        stats = statistics_of(config.name, whole, episodes, derivations_of(config, source), rule)
    stats = load_stats(stats) if isinstance(stats, str | os.PathLike) else arguments.mapping("stats", stats)
    if is_by_dataset(stats):
        (stats,) = of_datasets(stats, [config.name])
    if missing := [key for key in FIELD_OF_KEY if key not in stats]:
        raise ConfigError(f"stats must have the keys {list(FIELD_OF_KEY)}, and it lacks {missing[0]!r}.")
    for key, field in FIELD_OF_KEY.items():
        if np.size(stats[key].mean) != widths[field]:
            raise ConfigError(
                f"stats has {np.size(stats[key].mean)} dimensions of {key!r}, and {config.name!r} has {widths[field]}. "
                "They are another robot's; leave stats out to use the dataset's own."
            )
    if not corrects_all(config):  # Octo's formulas have no guard against a tiny spread.
        stats = {key: dataclasses.replace(stats[key], rule="openpi") for key in FIELD_OF_KEY}
    width = widths[ACTION]
    if outside := [column for column in entry.grippers if not -width <= column < width]:
        raise ConfigError(f"{config.name!r} was registered with the gripper {outside[0]}, but has {width} columns.")
    is_scaled = np.ones(width, bool)
    is_scaled[list(entry.grippers)] = False
    by_key = {"action": stats["action"]} | dict.fromkeys(proprio_keys, stats["observation/proprio"])
    method = "quantile" if config.normalize == "bounds" else "z_score"
    return [OctoNormalize(by_key, method, {"action": is_scaled.tolist()})]


register(Preset(open_x, _recipe, _open, corrections=corrections_of))
