"""Puts openpi's transforms at the end of a config, and stops it reading what they do not use."""

import contextlib
import logging
from typing import Any

import jax
from ml_collections import ConfigDict

from grain_robot import arguments
from grain_robot.batch.per_sample import PerSample
from grain_robot.configs._settings import CACHE_SETTINGS, members_of
from grain_robot.core.tree import flatten, sample_at
from grain_robot.errors import ConfigError, DatasetError, abridged
from grain_robot.integrations._openpi_configs import copied
from grain_robot.integrations._openpi_samples import Pipeline, is_ours, without_needless_work
from grain_robot.loading.build import build_chain
from grain_robot.recipes.nodes.base import Node
from grain_robot.recipes.recipe import Recipe
from grain_robot.sources.identity import evenly_spaced

_log = logging.getLogger("grain_robot")
_PROBES = 8


def resize_while_decoding(config: ConfigDict, transforms: list[Any]) -> None:
    """Each dataset that has no `image_size` yet gets the size of openpi's resize."""
    resize = next((each for each in transforms if type(each).__name__ == "ResizeImages"), None)
    if resize is None:
        return
    for dataset in _datasets(config):
        if "image_size" not in dataset:
            _log.warning("fast_resize leaves a %s config as it is. Give its readers an image_size.", dataset.preset)
        elif dataset.image_size is None:
            dataset.image_size = resize.height, resize.width


def attach(config: ConfigDict, transforms: list[Any], data_config: Any) -> None:
    """Adds openpi's transforms to the config, in place.

    openpi's transforms follow all of the user's. In a mixture that has none of its own they go into each dataset, so
    that the datasets need not agree in image size or in the keys that openpi drops.
    """
    own = arguments.as_tuple(config.transforms)
    if not own and (members := members_of(config)):
        for member in members:
            attach(member, transforms, data_config)
        return
    presets = {each.preset for each in _datasets(config)}
    is_lerobot, is_droid = presets == {"lerobot"}, presets == {"droid"}
    may_leave_out = (is_lerobot or is_droid) and not own and not _adds_readers_or_transforms(config.get("recipe"))
    needed = _repacked_keys(data_config)
    if may_leave_out and is_lerobot and config.fields is None and needed is not None:
        pads = {f"{key}_is_pad" for key in arguments.mapping("delta_timestamps", config.delta_timestamps)}
        config.fields = sorted(needed - pads)

    node = _node_to_probe(config)
    _require_keys(node, needed, data_config.prompt_from_task)
    cameras = [key for key, each in node.spec.items() if each.field.kind == "image" and each.dtype == "uint8"]
    pipeline = Pipeline(transforms, cameras, is_lerobot, data_config.prompt_from_task, text_as_bytes=is_droid)
    if is_lerobot or may_leave_out:
        pipeline = _cheapest(pipeline, node, may_leave_out)
    if pipeline.unread:
        _log.warning("%s changes no output of the transforms, so it is not read.", ", ".join(pipeline.unread))
        _leave_out(config, node, set(pipeline.unread))
    config.transforms = (*own, PerSample(pipeline))


def _datasets(config: ConfigDict) -> list[ConfigDict]:
    return [each for member in members_of(config) for each in _datasets(member)] or [config]


def _adds_readers_or_transforms(recipe: Any) -> bool:
    """Whether a recipe may add stages that use keys which we cannot see. A function that makes one always may."""
    return bool(recipe.readers or recipe.transforms) if isinstance(recipe, Recipe) else recipe is not None


def _repacked_keys(data_config: Any) -> set[str] | None:
    """The keys that a dataset must give, if openpi's first transform is a repack, which drops all others."""
    repacks = data_config.repack_transforms.inputs
    if not repacks or getattr(repacks[0], "structure", None) is None:
        return None
    named = set(jax.tree.leaves(repacks[0].structure))
    return named - {"prompt"} | {"task"} if data_config.prompt_from_task else named


def _node_to_probe(config: ConfigDict) -> Node:
    without_cache = copied(config)
    without_cache.update(CACHE_SETTINGS)
    return build_chain(without_cache)._node


def _require_keys(node: Node, needed: set[str] | None, prompt_from_task: bool) -> None:
    given = [key for key in node.spec if not is_ours(key)]
    missing = (needed or set()) - {*given, *(["task"] if prompt_from_task and "prompt" in given else [])}
    if missing:
        raise ConfigError(
            f"The data config's repack_transforms need the keys {sorted(missing)}, but "
            f"{abridged(each.name for each in node.datasets)} gives {abridged(given, 30)}. Read or Rename them in its "
            "config, or change repack_transforms."
        )


def _cheapest(pipeline: Pipeline, node: Node, may_leave_out: bool) -> Pipeline:
    try:
        samples = _samples(node)
    except Exception:
        if may_leave_out:
            raise
        return pipeline  # A user's transform may refuse blank images. The loader reports any other fault.
    return without_needless_work(pipeline, samples, may_leave_out)


def _samples(node: Node) -> list[dict[str, Any]]:
    batches = []
    for dataset in range(len(node.datasets)):
        batches.append(node.example(dataset))
        for number in evenly_spaced(len(node.datasets[dataset]), _PROBES)[:, None]:
            with contextlib.suppress(DatasetError):
                batches.append(node.take_in_order(dataset, number).as_batch())
    return [flatten(sample_at(batch, 0)) for batch in batches]


def _leave_out(config: ConfigDict, node: Node, cameras: set[str]) -> None:
    if config.preset == "droid":
        config.cameras = [name for name in arguments.as_tuple(config.cameras) if f"observation/{name}" not in cameras]
        return
    config.fields = [name for name in node.datasets[0].source.fields if name in node.spec and name not in cameras]
