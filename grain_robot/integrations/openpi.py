"""A drop-in for `openpi.training.data_loader.create_data_loader`."""

import contextlib
import importlib
import itertools
import logging
import os
from collections.abc import Iterator
from typing import Any

import jax
from ml_collections import ConfigDict

from grain_robot import arguments, configs
from grain_robot.batch.per_sample import PerSample
from grain_robot.batch.stats import Stats
from grain_robot.core.tree import flatten, sample_at
from grain_robot.errors import ConfigError, DatasetError
from grain_robot.integrations._openpi_samples import Pipeline, without_needless_work
from grain_robot.loading.build import build_chain
from grain_robot.loading.loader import Loader, make_loader
from grain_robot.sources import access
from grain_robot.sources.identity import evenly_spaced
from grain_robot.sources.opening import open_source
from grain_robot.statistics.compute import compute_stats
from grain_robot.storage.paths import locate

__all__ = ["compute_norm_stats", "create_data_loader"]

_log = logging.getLogger("grain_robot")
_PROBES = 8


def _openpi(module: str) -> Any:
    try:
        return importlib.import_module(f"openpi.{module}")
    except ImportError as error:
        raise ConfigError(
            f"This needs openpi, which cannot be imported ({error}). Install both in one environment."
        ) from error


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
    num_workers: int = 0,
    frame_cache: str | os.PathLike[str] | None = None,
    frame_cache_gb: float | None = None,
) -> Any:
    """openpi's data loader for a `TrainConfig`, on any number of processes, resuming exactly.

    The first six arguments are openpi's own.

    Args:
        start_step: The training step whose batch comes first. None is 0, or with `config.resume`, the step after the
            latest checkpoint in `config.checkpoint_dir`.
        fast_resize: Resizes while decoding, before openpi's transforms. Pixels then differ slightly from Pillow's.
        num_workers: Processes for the transforms, where threads are not enough.
        frame_cache: A folder in which decoded frames are kept for later epochs and runs. It changes no batch. With
            `fast_resize`, they are kept resized, and so take much less room.
        frame_cache_gb: The cap on that folder. None is half of the free disk.

    Example:
        loader = create_data_loader(train_config, sharding=data_sharding, shuffle=True)
    """
    framework = arguments.choice("framework", framework, ("jax", "pytorch"))
    data_config = config.data.create(config.assets_dirs, config.model)
    if data_config.rlds_data_dir is None and data_config.repo_id == "fake":  # openpi's debug configs read no data.
        own = _openpi("training.data_loader").create_data_loader
        return own(config, sharding=sharding, shuffle=shuffle, num_batches=num_batches, framework=framework)
    ours = _config(config, data_config, _transforms(data_config, skip_norm_stats), fast_resize)
    ours.update(batch_size=config.batch_size, seed=config.seed, shuffle=shuffle, num_workers=num_workers)
    ours.update(frame_cache=frame_cache, frame_cache_gb=frame_cache_gb)

    if framework == "pytorch":
        distributed = importlib.import_module("torch").distributed
        hosts = (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
        loader = make_loader(ours, None, *hosts)
    else:
        everywhere = jax.sharding.NamedSharding(
            jax.sharding.Mesh(jax.devices(), ("B",)), jax.sharding.PartitionSpec("B")
        )
        loader = make_loader(ours, sharding or everywhere)
    start = _resumed_step(config, framework) if start_step is None else arguments.integer("start_step", start_step)
    _log.info("The first batch is that of step %d.", start)
    return _DataLoader(data_config, loader, start, num_batches, framework)


def _config(config: Any, data_config: Any, transforms: list[Any], fast_resize: bool = False) -> ConfigDict:
    members = [_lerobot(config, data_config)] if data_config.rlds_data_dir is None else _droids(config, data_config)
    for member in members:
        _attach(member, transforms, data_config, fast_resize)
    return members[0] if len(members) == 1 else configs.mix(members, [each.weight for each in data_config.datasets])


def _transforms(data_config: Any, skip_norm_stats: bool) -> list[Any]:
    if not skip_norm_stats and data_config.norm_stats is None:
        raise _MissingStatsError(
            "Normalization stats not found. Write them with grain_robot.integrations.openpi.compute_norm_stats(config)."
        )
    stats = {} if skip_norm_stats else data_config.norm_stats
    normalize = _openpi("transforms").Normalize(stats, use_quantiles=data_config.use_quantile_norm)
    groups = data_config.repack_transforms, data_config.data_transforms
    return [*(each for group in groups for each in group.inputs), normalize, *data_config.model_transforms.inputs]


class _MissingStatsError(ConfigError, ValueError):
    """openpi's own loader raises ValueError."""


def _droids(config: Any, data_config: Any) -> list[ConfigDict]:
    space = "joint_position" if data_config.action_space is None else data_config.action_space.name
    members = []
    for dataset in data_config.datasets:
        ranges = dataset.filter_dict_path
        if ranges is not None and "://" in str(ranges):
            ranges = _openpi("shared.download").maybe_download(ranges)  # openpi's own cache, and its credentials.
        path = locate(data_config.rlds_data_dir) / dataset.name / dataset.version
        members.append(configs.droid(path.path, ranges, space, config.model.action_horizon))
    if not members:
        raise ConfigError("The data config lists no RLDS datasets.")
    return members


def _lerobot(config: Any, data_config: Any) -> ConfigDict:
    if data_config.repo_id is None:
        raise ConfigError("The data config has neither repo_id nor rlds_data_dir.")
    hub = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    home = os.environ.get("HF_LEROBOT_HOME") or os.path.join(hub, "lerobot")
    root = os.path.expanduser(os.path.join(home, os.path.expanduser(data_config.repo_id)))
    if not os.path.isdir(root):
        raise DatasetError(
            f"{root} does not exist, and nothing is downloaded for you. Fetch it with `hf download "
            f"{data_config.repo_id} --repo-type dataset --local-dir {root}`, or set repo_id to an absolute path."
        )
    source = open_source(root, "all")
    seconds = [step / (source.fps or 1) for step in range(config.model.action_horizon)]
    fields = list(access.usual_fields(source))
    repacks = data_config.repack_transforms.inputs
    if repacks and getattr(repacks[0], "structure", None) is not None:  # A repack drops all that it does not name.
        named = set(jax.tree.leaves(repacks[0].structure)) | ({"task"} if data_config.prompt_from_task else set())
        given = {"prompt"} if data_config.prompt_from_task else set()
        fields = sorted(named - given - {f"{key}_is_pad" for key in data_config.action_sequence_keys})
    return configs.lerobot(source, dict.fromkeys(data_config.action_sequence_keys, seconds), fields=fields)


def _attach(config: ConfigDict, transforms: list[Any], data_config: Any, fast_resize: bool) -> None:
    """Makes openpi's transforms the config's, and stops it reading the cameras that they do not use."""
    resizes = [each for each in transforms if type(each).__name__ == "ResizeImages"]
    if fast_resize and resizes:
        config.image_size = resizes[0].height, resizes[0].width
    node = build_chain(config)._node
    samples = [flatten(sample_at(node.example(), 0))]
    for number in evenly_spaced(len(node.datasets[0]), _PROBES)[:, None]:
        with contextlib.suppress(DatasetError):
            samples.append(flatten(sample_at(node.take_in_order(0, number).batch, 0)))
    cameras = [key for key, each in node.spec.items() if each.field.kind == "image" and each.dtype == "uint8"]
    is_lerobot = config.preset == "lerobot"
    pipeline = without_needless_work(Pipeline(transforms, cameras, is_lerobot, data_config.prompt_from_task), samples)
    if pipeline.unread:
        _log.warning("%s changes no output of the transforms, so it is not read.", ", ".join(pipeline.unread))
    if is_lerobot:
        config.fields = [name for name in config.fields if name not in pipeline.unread]
    else:
        config.cameras = [name for name in config.cameras if f"observation/{name}" not in pipeline.unread]
    config.transforms = (PerSample(pipeline),)


def _resumed_step(config: Any, framework: str) -> int:
    if not getattr(config, "resume", False) or not config.checkpoint_dir.exists():
        return 0
    if framework == "pytorch":  # Its checkpoints are named for the steps taken; JAX's, for the last step taken.
        return max((int(each.name) for each in config.checkpoint_dir.iterdir() if each.name.isdigit()), default=0)
    return (
        max(importlib.import_module("orbax.checkpoint").utils.checkpoint_steps(config.checkpoint_dir), default=-1) + 1
    )


def compute_norm_stats(config: Any) -> dict[str, Stats]:
    """The statistics of `state` and `actions` that openpi's script computes, with no image read and exact quantiles.

    Example:
        gr.save_stats(compute_norm_stats(train_config), train_config.assets_dirs / train_config.data.repo_id)
    """
    data_config = config.data.create(config.assets_dirs, config.model)
    transforms = [*data_config.repack_transforms.inputs, *data_config.data_transforms.inputs, _state_and_actions]
    return compute_stats(_config(config, data_config, transforms), ["state", "actions"])


def _state_and_actions(data: dict[str, Any]) -> dict[str, Any]:
    return {"state": data["state"], "actions": data["actions"]}


class _DataLoader:
    """openpi's `DataLoader` protocol."""

    def __init__(self, data_config: Any, loader: Loader, start: int, num_batches: int | None, framework: str) -> None:
        self._data_config, self._loader, self._start = data_config, loader, start
        self._num_batches, self._framework = num_batches, framework

    def data_config(self) -> Any:
        return self._data_config

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        observation = _openpi("models.model").Observation
        with iter(self._loader) as it:
            it.seek(self._start)
            for batch in itertools.islice(it, self._num_batches):
                if self._framework == "pytorch":
                    as_tensor = importlib.import_module("torch").as_tensor
                    batch = jax.tree.map(lambda x: x if x.dtype.hasobject else as_tensor(x), batch)  # noqa: B023
                yield observation.from_dict(batch), batch["actions"]
