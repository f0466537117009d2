"""Octo's mixtures, each of which is written out as a plain `mix` of `open_x` configs when a loader is built."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from grain_robot import arguments
from grain_robot.configs import _combine
from grain_robot.configs._open_x.finding import find_datasets, octo_episodes
from grain_robot.configs._open_x.preset import (
    derivations_of,
    open_all_splits,
    open_x,
    own_recipe,
    vector_widths,
    version_of,
    views_of,
)
from grain_robot.configs._open_x.statistics import standardised
from grain_robot.configs._open_x.table import ACTION, MIXES, PROPRIO, entry_of
from grain_robot.configs._open_x.training import counted_episodes
from grain_robot.configs._settings import (
    CACHE_SETTINGS,
    RECIPE_SETTINGS,
    RUN_SETTINGS,
    Preset,
    make_config,
    register,
    with_settings,
)
from grain_robot.configs._sized import ImageSize
from grain_robot.errors import ConfigError, abridged, unknown
from grain_robot.formats.opening import DatasetPath
from grain_robot.pipeline.names import naming
from grain_robot.recipes import Recipe
from grain_robot.sources.base import EpisodeSource
from grain_robot.storage.location import PathLike


def open_x_mix(
    root: PathLike | Mapping[str, DatasetPath],
    mix: str | Mapping[str, float],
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
    balance: bool = True,
    changes: Mapping[int, Mapping[str, float]] | None = None,
    recipe: Recipe | None = None,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
) -> ConfigDict:
    """Mixes several Open X-Embodiment datasets into one endless stream of Octo's batches.

    Each dataset is normalised by its own statistics, and then its actions and proprioception are padded.

    Args:
        root: The folder or bucket that holds the datasets by name, original or converted. A dict gives each name its
            own path.
        mix: One of Octo's mixtures `oxe_magic_soup`, `rtx` and `bridge`, or a dict of weights by dataset.
        window: The number of steps in the history, which ends with the anchor.
        action_horizon: The number of steps in the action chunk that each step of the history has.
        cameras: Which of the views `primary`, `secondary` and `wrist` to give. A view that a dataset lacks is zeros.
        image_size: The (height, width) to stretch images and depth to. A dict gives each view its own size. With None,
            all datasets must store a view in the same size.
        normalize: True normalises actions and proprioception by their mean and standard deviation. `bounds` maps their
            1% and 99% quantiles to -1 and 1, and clips. False leaves them as they are.
        goal: `uniform` adds, under `task`, the observation of a random step from the anchor on. None adds no goal.
        depth: Whether to add `depth_<view>` for each view.
        max_goal_distance: The goal is fewer than this many steps after the anchor. None sets no limit.
        corrected: False gives exactly what Octo's loader does, with its defects. `v1` does too, except that it masks
            every action after the goal and wraps Bridge's angles.
        action_size: The width to pad actions to with zeros. None is the width of the widest dataset.
        proprio_size: The width to pad proprioception to with zeros. None is the width of the widest dataset.
        split: `train` or `val`, as Octo divides them, or any other split or slice. None is `train`.
        balance: Whether each weight is multiplied by the dataset's number of training steps, as in Octo's pretraining.
        changes: For any position in the stream, a dict of new weights for some of the datasets, to use from there on.
        recipe: A recipe to add to every dataset.
        settings: For any dataset, a dict of settings for its own `open_x` config, such as `filters`, `edits`, `stats`
            or `bgr`.

    Returns:
        A locked config for `gr.make_loader`, which holds these arguments and settings such as `batch_size`.

    Example:
        ```python
        weights = {"bridge_dataset": 1, "taco_play": 2}
        config = gr.configs.open_x_mix("data/open_x", weights, image_size={"primary": (64, 64), "wrist": (32, 32)})
        config.batch_size = 4
        assert gr.make_loader(config).batch(0)["observation"]["image_wrist"].shape == (4, 2, 32, 32, 3)
        ```
    """
    return make_config("open_x_mix", locals())


_SHARED = [name for name in inspect.signature(open_x).parameters if name not in ("root", "name", "stats", "bgr")]


def _weights(mix: Any) -> dict[str, float]:
    if isinstance(mix, str):
        return dict(MIXES[arguments.choice("mix", mix, list(MIXES))])
    weights = arguments.mapping("mix", mix.items() if hasattr(mix, "items") else mix)
    if not weights:
        raise ConfigError(f"mix must be one of {list(MIXES)}, or a dict of weights by dataset.")
    return {name: arguments.number(f"The weight of {name!r}", weight, 0) for name, weight in weights.items()}


def _expand(config: ConfigDict) -> ConfigDict:
    weights = _weights(config.mix)
    entries = {name: entry_of(name) for name in weights}
    settings = arguments.mapping("settings", config.settings)
    if strays := [name for name in settings if name not in weights]:
        raise ConfigError(f"settings: {unknown('dataset', strays[0], weights)}")
    members = {}
    versions = {}
    for name in weights:
        with naming(name):
            member = members[name] = open_x(config.root, name, **{key: config[key] for key in _SHARED})
            member.update({key: config[key] for key in ("recipe", *RECIPE_SETTINGS)})
            for key, value in arguments.mapping(f"settings[{name!r}]", settings.get(name)).items():
                member[key] = value
            versions[name] = version_of(member)
    sources = {}
    widths = []
    for name, path in find_datasets(config.root, versions).items():
        with naming(name):
            member = members[name]
            if "root" not in (settings.get(name) or {}):
                member.root = {name: path}
            whole = sources[name] = open_all_splits(member)
            member.root = {name: whole}  # It is opened only once.
            episodes = octo_episodes(whole, member.split)
            widths.append(vector_widths(name, standardised(whole, derivations_of(member, whole), episodes)))
    sizes = {view: size or _stored_size(view, sources) for view, size in views_of(config).items()}
    for member in members.values():
        member.image_size = sizes | {view: size for view, size in views_of(member).items() if size}
        for setting, field in (("action_size", ACTION), ("proprio_size", PROPRIO)):
            if member[setting] is None:
                member[setting] = max(each[field] for each in widths)

    factors = dict.fromkeys(weights, 1)
    if arguments.flag("balance", config.balance):
        for name, whole in sources.items():
            with naming(name):
                episodes = counted_episodes(members[name], whole, own_recipe(members[name], whole))
            lengths = whole.episode_lengths[episodes] - entries[name].dropped_at_end
            factors[name] = int(np.maximum(lengths, 0).sum())

    def scaled(given: Mapping[str, float]) -> dict[str, float]:
        return {name: weight * factors.get(name, 1) for name, weight in given.items()}

    changes = {}
    current = weights
    for position, given in sorted(arguments.mapping("changes", config.changes).items()):
        current = current | _weights(given)
        changes[position] = scaled(current)
    own = {key: config[key] for key in (*RUN_SETTINGS, *CACHE_SETTINGS, "transforms")}
    return with_settings(_combine.mix(members, scaled(weights), changes), own)


def _stored_size(view: str, sources: Mapping[str, EpisodeSource]) -> tuple[int, int] | None:
    """The one size in which the datasets store a view. None if no dataset has the view."""
    by_size: dict[tuple[int, int], str] = {}
    for name, source in sources.items():
        if (field := entry_of(name).cameras.get(view)) is not None:
            height, width = source._column_of(field).field.shape[:2]
            by_size.setdefault((height, width), name)
    if len(by_size) > 1:
        examples = abridged(f"{height}x{width} in {name}" for (height, width), name in by_size.items())
        raise ConfigError(f"The {view} camera is {examples}. Give image_size, such as (256, 256).")
    return next(iter(by_size), None)


register(Preset(open_x_mix, expand=_expand, more_defaults=RECIPE_SETTINGS))
