"""Drop-ins for openpi's `create_data_loader` and `save_state`, and for its script that computes statistics."""

import importlib
import logging
import os
import types
from typing import Any

import jax
from ml_collections import ConfigDict

from grain_robot import arguments
from grain_robot.batch.stats import ByDataset, of_datasets
from grain_robot.errors import ConfigError
from grain_robot.integrations._openpi_attach import attach, attached_pipeline, resize_while_decoding
from grain_robot.integrations._openpi_configs import Edit, chosen_config, openpi_module
from grain_robot.integrations._openpi_loader import DataLoader, resume_point
from grain_robot.integrations._openpi_samples import Transforms
from grain_robot.integrations._openpi_stats import norm_stats_of, normalizer, without_stats
from grain_robot.loading.loader import make_loader

__all__ = ["compute_norm_stats", "create_data_loader", "save_state"]

_log = logging.getLogger("grain_robot")


def create_data_loader(
    config: Any,
    *,
    sharding: Any = None,
    shuffle: bool = False,
    num_batches: int | None = None,
    skip_norm_stats: bool = False,
    framework: str = "jax",
    start_step: int | None = None,
    fast_resize: bool = False,
    decode_in_full: bool = True,
    num_workers: int | None = None,
    frame_cache: str | os.PathLike[str] | None = "auto",
    frame_cache_gb: float | None = None,
    data: ConfigDict | None = None,
    edit: Edit | None = None,
    dataset_stats: ByDataset | None = None,
) -> Any:
    """Takes the place of openpi's `create_data_loader`. It runs on any number of processes, and resumes exactly.

    The first six arguments are openpi's own. If the files of a LeRobot `repo_id` are not in lerobot's home folder, they
    are fetched from the Hugging Face Hub.

    Args:
        config: openpi's `TrainConfig`.
        sharding: The JAX sharding of a batch. None splits each batch over all devices. PyTorch does not use it.
        shuffle: Whether to shuffle the samples.
        num_batches: The number of batches after which a loop ends. None sets no limit.
        skip_norm_stats: Whether to leave the data unnormalised, so that no statistics are needed.
        framework: `jax` gives global JAX arrays. `pytorch` gives tensors, with this rank's share of each batch.
        start_step: The training step whose batch comes first, unchecked. None is 0, or with `config.resume`, where the
            latest checkpoint in `config.checkpoint_dir` left off. If that has a loader state, it is checked and used.
        fast_resize: Resizes while decoding, before any transform. Pixels then differ slightly from Pillow's.
        decode_in_full: With False, a JPEG that is resized while decoding, to half its size or less, may be decoded at
            half size. That is faster, and keeps within a mean of 1 of 255 from Pillow.
        num_workers: The number of processes for the transforms, where threads are not enough. With None, the
            loader may start helper processes that decode images. With 0 it starts none.
        frame_cache: Where decoded frames are kept for later epochs and runs, which changes no batch. `auto` keeps them
            in the cache folder if they are slow to decode and fit. A folder keeps all, and None keeps none. With
            `fast_resize`, they are kept resized, and so take much less room.
        frame_cache_gb: The most gigabytes that the frame cache may take. None allows a tenth of the free disk, up to
            50, or in a folder of your own half of the free disk.
        data: Any config from `gr.configs`, to read in place of the dataset that `config.data` names. It must give the
            keys that openpi's transforms take. It is copied, and the copy gets the run's batch size, seed and shuffle.
        edit: Gets the config that is about to be read, and changes it or returns another, such as a mixture. openpi's
            transforms are added afterwards, after any that the config has.
        dataset_stats: Statistics for each dataset of a mixture by name, to take the place of the config's. `save_state`
            writes each one's to the checkpoint's `assets/<name>`, where openpi serves it by that `asset_id`.

    Returns:
        An iterable of `(Observation, actions)` with openpi's `data_config()`. It also has `iterator`, for `metrics()`
        and the like, and `write_state(checkpoint, next_step)`, for a trainer that does not use `save_state`.

    Example:
        ```python
        def edit(ours):
            ours.filters = [gr.transforms.Trim(end=10)]

        loader = gr.integrations.openpi.create_data_loader(train_config, shuffle=True, edit=edit)
        observation, actions = next(iter(loader))
        ```
    """
    framework = arguments.choice("framework", framework, ("jax", "pytorch"))
    num_batches = None if num_batches is None else arguments.integer("num_batches", num_batches)
    data_config = config.data.create(config.assets_dirs, config.model)
    is_fake = data_config.rlds_data_dir is None and data_config.repo_id == "fake"  # As openpi's debug configs are.
    if is_fake and data is None:
        if edit is not None:
            _log.warning("repo_id is 'fake', so no dataset is read and `edit` is not called.")
        own = openpi_module("training.data_loader").create_data_loader
        return own(config, sharding=sharding, shuffle=shuffle, num_batches=num_batches, framework=framework)

    if dataset_stats is not None:
        data_config = without_stats(data_config)
    has_no_stats = data_config.norm_stats is None and (is_fake or dataset_stats is not None)
    transforms = _transforms(config, data_config, skip_norm_stats or has_no_stats)
    # Where these are not given, those of `data` stay.
    speed = {"num_workers": num_workers, "frame_cache_gb": frame_cache_gb}
    settings = _run_settings(config) | {name: value for name, value in speed.items() if value is not None}
    settings["decode_in_full"] = arguments.flag("decode_in_full", decode_in_full)
    if frame_cache != "auto":
        settings["frame_cache"] = frame_cache
    ours = chosen_config(config, data_config, data, edit, settings | {"shuffle": shuffle})
    if fast_resize:
        resize_while_decoding(ours, transforms)
    own_stats: ByDataset = {}
    if dataset_stats is not None and not skip_norm_stats:
        names = attached_pipeline(ours, transforms, data_config).names
        own_stats = dict(zip(names, of_datasets(arguments.mapping("dataset_stats", dataset_stats), names), strict=True))
    normalizers = [normalizer(config, data_config, stats) for stats in own_stats.values()]
    attach(ours, transforms, data_config, iter(normalizers) if normalizers else None)

    if framework == "pytorch":
        distributed = importlib.import_module("torch").distributed
        hosts = (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
        loader = make_loader(ours, None, *hosts)
    else:
        everywhere = jax.sharding.NamedSharding(
            jax.sharding.Mesh(jax.devices(), ("B",)), jax.sharding.PartitionSpec("B")
        )
        loader = make_loader(ours, sharding or everywhere)
    if start_step is None:
        start, checkpoint = resume_point(config, framework)
    else:
        start, checkpoint = arguments.integer("start_step", start_step), None
    return DataLoader(data_config, loader, start, checkpoint, num_batches, framework, own_stats)


def _trained_config(config: Any) -> ConfigDict:
    """What `scripts/train.py` reads for a `TrainConfig`, for the commands."""
    data_config = config.data.create(config.assets_dirs, config.model)
    if data_config.norm_stats is None:
        _log.warning("The config has no statistics yet, so nothing is normalised.")
    ours = chosen_config(
        config, data_config, None, None, _run_settings(config) | {"shuffle": True, "decode_in_full": True}
    )
    attach(ours, _transforms(config, data_config, data_config.norm_stats is None), data_config)
    return ours


def _run_settings(config: Any) -> dict[str, Any]:
    return {name: getattr(config, name) for name in ("batch_size", "seed") if hasattr(config, name)}


def _transforms(config: Any, data_config: Any, skip_norm_stats: bool) -> Transforms:
    if not skip_norm_stats and data_config.norm_stats is None:
        raise _MissingStatsError(
            "Normalization stats not found. Write them with grain_robot.integrations.openpi.compute_norm_stats(config)."
        )
    normalize = normalizer(config, data_config, {} if skip_norm_stats else data_config.norm_stats)
    return Transforms(_inputs(data_config), normalize, data_config.model_transforms.inputs)


def _inputs(data_config: Any) -> list[Any]:
    return [*data_config.repack_transforms.inputs, *data_config.data_transforms.inputs]


class _MissingStatsError(ConfigError, ValueError):
    """It is also a ValueError, because that is what openpi's own loader raises."""


def save_state(checkpoint_manager: Any, state: Any, data_loader: Any, step: int) -> None:
    """Takes the place of openpi's `checkpoints.save_state`, and also saves where the loader stands.

    The loader's state is one more file among the checkpoint's assets, so it is committed with the rest, and openpi
    restores and serves the checkpoint as before. The loop may have fetched batches ahead.

    Args:
        checkpoint_manager: The Orbax manager from openpi's `initialize_checkpoint_dir`.
        state: openpi's `TrainState`.
        data_loader: The loader from `create_data_loader`.
        step: The training step that has just been taken. A resumed run starts with the batch after this step's.

    Example:
        ```python
        gr.integrations.openpi.save_state(checkpoint_manager, train_state, data_loader, step)
        ```
    """
    save = openpi_module("training.checkpoints").save_state
    if not isinstance(data_loader, DataLoader):  # openpi's own, as for its debug configs.
        save(checkpoint_manager, state, data_loader, step)
        return
    write_state = data_loader._state_writer(arguments.integer("step", step) + 1)

    def save_items(step: int, items: dict[str, Any]) -> Any:
        def write_assets(folder: Any) -> None:
            items["assets"](folder)
            write_state(folder)

        return checkpoint_manager.save(step, items | {"assets": write_assets})

    # openpi builds the items and hands them straight to the manager, so this is the one place to add to them.
    save(types.SimpleNamespace(save=save_items), state, data_loader, step)


def compute_norm_stats(
    config: Any,
    *,
    data: ConfigDict | None = None,
    edit: Edit | None = None,
    per_step: bool = False,
    per_dataset: bool = False,
) -> dict[str, Any]:
    """Computes the statistics that openpi's `compute_norm_stats.py` does, without reading an image.

    As there, the repeated actions past an episode's end count. A quantile is off by at most 1/8192 of its
    dimension's range, and unlike openpi's it does not depend on the order of the samples.

    Args:
        config: openpi's `TrainConfig`.
        data: The same `data` as `create_data_loader` will get.
        edit: The same `edit` as `create_data_loader` will get.
        per_step: Whether the actions get statistics for each step of their chunk.
        per_dataset: Whether to describe each dataset of a mixture by itself.

    Returns:
        A `gr.Stats` for each of `state` and `actions`, which `gr.save_stats` writes in openpi's format. With
        `per_dataset`, such a dict for each dataset's name, as `create_data_loader` takes it for `dataset_stats`.

    Example:
        ```python
        stats = gr.integrations.openpi.compute_norm_stats(train_config)
        gr.save_stats(stats, train_config.assets_dirs / train_config.data.repo_id)
        ```
    """
    data_config = config.data.create(config.assets_dirs, config.model)
    ours = chosen_config(config, data_config, data, edit, _run_settings(config))
    return norm_stats_of(
        ours, _inputs(data_config), data_config, per_step, config.model.action_dim if per_dataset else None
    )
