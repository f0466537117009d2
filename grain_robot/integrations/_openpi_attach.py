"""Puts openpi's transforms at the end of a config, and stops it reading what their repack drops."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import jax
from ml_collections import ConfigDict

from grain_robot import arguments
from grain_robot.configs._settings import copied, members_of
from grain_robot.errors import abridged
from grain_robot.integrations._openpi_absent import with_late_dropouts
from grain_robot.integrations._openpi_samples import SampleTransforms, Transforms, is_openpis_own
from grain_robot.integrations._openpi_stage import OpenpiTransforms, require_keys
from grain_robot.loading.build import build_pipeline
from grain_robot.pipeline.dataset import NoSamplesError
from grain_robot.pipeline.pipeline import Pipeline
from grain_robot.recipes.recipe import Recipe

_log = logging.getLogger("grain_robot")


def resize_while_decoding(config: ConfigDict, transforms: Transforms) -> None:
    """Each dataset that has no `image_size` yet gets the size of openpi's resize."""
    every: list[Any] = [*transforms.inputs, *transforms.of_the_model]
    resize = next((each for each in every if type(each).__name__ == "ResizeImages"), None)
    if resize is None:
        return
    for dataset in _datasets(config):
        if "image_size" not in dataset:
            _log.warning("fast_resize leaves a %s config as it is. Give its readers an image_size.", dataset.preset)
        elif dataset.image_size is None:
            dataset.image_size = resize.height, resize.width


def attach(
    config: ConfigDict, transforms: Transforms, data_config: Any, normalizers: Iterator[Any] | None = None
) -> None:
    """Adds openpi's transforms to the config, in place.

    openpi's transforms follow all of the user's. In a mixture that has none of its own they go into each dataset, so
    that the datasets need not agree in image size or in the keys that openpi drops. `normalizers` has a
    normalisation for each dataset in turn, to take the place of the one in `transforms`.
    """
    own = arguments.as_tuple(config.transforms)
    if not own and not config.get("fill_missing") and (members := members_of(config)):
        for member in members:
            attach(member, transforms, data_config, normalizers)
        return
    presets = {dataset.preset for dataset in _datasets(config)}
    is_lerobot = presets == {"lerobot"}
    is_droid = presets == {"droid"}
    is_plain = not own and not members_of(config) and not _adds_readers_or_transforms(config)
    may_leave_out = (is_lerobot or is_droid) and is_plain
    needed = _repacked_keys(data_config)
    if may_leave_out and needed is not None:
        _read_only(config, needed)

    takes_bytes = _first_is_openpis_own(data_config)
    function = SampleTransforms(
        transforms,
        cameras=(),
        channels_first=is_lerobot or _is_for_lerobot(data_config),
        prompt_from_task=data_config.prompt_from_task,
        text_as_bytes=is_droid,
        float_images=not takes_bytes,
    )
    earlier, late_keys = with_late_dropouts(own)
    stage = OpenpiTransforms(function, is_lerobot, may_leave_out, needed=needed, late_keys=late_keys)
    dataset_count = 1
    with contextlib.suppress(NoSamplesError):  # A mixture may wait for it. Otherwise the loader refuses it.
        built = _pipeline_without_cache(config)
        require_keys(built.spec, needed, data_config.prompt_from_task, abridged(own.name for own in built.datasets))
        dataset_count = len(built.datasets)
        if not takes_bytes:
            stage = dataclasses.replace(stage, example=built.example())
    if normalizers is not None:
        stage = dataclasses.replace(stage, normalizers=[next(normalizers) for _ in range(dataset_count)])
    config.transforms = (*earlier, stage)


def attached_pipeline(config: ConfigDict, transforms: Transforms, data_config: Any) -> Pipeline:
    """A mixture may have a pipeline only with openpi's transforms, which bring its datasets to one layout."""
    trial = copied(config)
    attach(trial, transforms, data_config)
    return _pipeline_without_cache(trial)


def _read_only(config: ConfigDict, needed: set[str]) -> None:
    """Leaves out of a `droid` or `lerobot` config what the repack would drop."""
    if config.preset == "droid":
        config.cameras = [name for name in arguments.as_tuple(config.cameras) if f"observation/{name}" in needed]
    elif config.fields is None:
        pads = {f"{key}_is_pad" for key in arguments.mapping("delta_timestamps", config.delta_timestamps)}
        config.fields = sorted(needed - pads)


def _is_for_lerobot(data_config: Any) -> bool:
    """Whether openpi itself would give these transforms the samples of a LeRobot dataset."""
    if data_config.rlds_data_dir is not None:
        return False
    return data_config.repo_id not in (None, "fake") or _first_is_openpis_own(data_config)


def _first_is_openpis_own(data_config: Any) -> bool:
    """Whether nothing but a repack sees the images before one of openpi's own input transforms does."""
    transforms = [*data_config.repack_transforms.inputs, *data_config.data_transforms.inputs]
    others = [transform for transform in transforms if type(transform).__name__ != "RepackTransform"]
    return bool(others) and is_openpis_own(others[0])


def _datasets(config: ConfigDict) -> list[ConfigDict]:
    return [each for member in members_of(config) for each in _datasets(member)] or [config]


def _adds_readers_or_transforms(config: ConfigDict) -> bool:
    """Whether a recipe may add stages that use keys which we cannot see. A function that makes one always may."""
    if config.get("readers"):
        return True
    recipe = config.get("recipe")
    return bool(recipe.readers or recipe.transforms) if isinstance(recipe, Recipe) else recipe is not None


def _repacked_keys(data_config: Any) -> set[str] | None:
    """The keys that a dataset must give, if openpi's first transform is a repack, which drops all others."""
    repacks = data_config.repack_transforms.inputs
    if not repacks or getattr(repacks[0], "structure", None) is None:
        return None
    named = set(jax.tree.leaves(repacks[0].structure))
    return named - {"prompt"} | {"task"} if data_config.prompt_from_task else named


def _pipeline_without_cache(config: ConfigDict) -> Pipeline:
    without_cache = copied(config)
    without_cache.update(frame_cache=None, frame_cache_gb=None)
    return build_pipeline(without_cache)
