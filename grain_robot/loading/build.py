"""From a config to its stream."""

import logging
from typing import Any

from ml_collections import ConfigDict

from grain_robot import arguments, limits
from grain_robot.batch.base import check_transforms
from grain_robot.configs._settings import RUN_SETTINGS, mapping, preset_of
from grain_robot.episodes.filters import EveryNth
from grain_robot.errors import ConfigError
from grain_robot.loading.dataset import Dataset, build_dataset
from grain_robot.loading.stream import Stream
from grain_robot.order.mix import whole_weights
from grain_robot.order.orders import Following, Joined, Mixed, Order
from grain_robot.order.shuffle import Shuffle

_log = logging.getLogger("grain_robot")
LAST_POSITION = 1 << 62


def batch_size_of(config: ConfigDict) -> int:
    return arguments.integer("batch_size", config.batch_size, 1, limits.BATCH_ROWS)


def build_stream(config: ConfigDict) -> Stream:
    is_one_dataset = preset_of(config).recipe is not None
    seed, shuffle = arguments.integer("seed", config.seed, None), arguments.flag("shuffle", config.shuffle)
    epochs = None if config.num_epochs is None else arguments.integer("num_epochs", config.num_epochs, 1)
    batch_size = batch_size_of(config)
    order: Order
    if is_one_dataset:
        datasets = [build_dataset(config)]
        order = Mixed([Shuffle(len(datasets[0]), seed, 0, shuffle)], [1], seed, {})
    elif config.preset == "contiguous":
        datasets = [build_dataset(config.config, [EveryNth(config.stride)])]
        _check_run_settings(config, [config.config])
        if datasets[0].draws or any("is_first" in reader.check(datasets[0].source) for reader in datasets[0].readers):
            raise ConfigError("A contiguous order needs a preset that visits its anchors, and no field `is_first`.")
        order = Following(datasets[0].anchors, batch_size, seed, shuffle)
    elif config.preset == "concat":
        datasets = [build_dataset(each) for each in _members(config)]
        order = Joined([len(each) for each in datasets], seed, shuffle)
    else:
        datasets, order = _mixture(config, seed, shuffle)
    total = None if epochs is None or order.epoch_length is None else epochs * order.epoch_length
    arguments.integer("The number of samples in num_epochs", total or 0, 0, LAST_POSITION)
    return Stream(
        datasets, order, seed, total, () if is_one_dataset else check_transforms(arguments.as_tuple(config.transforms))
    )


def _members(config: ConfigDict) -> list[ConfigDict]:
    if not isinstance(config.configs, list | tuple) or not config.configs:
        raise ConfigError(f"{config.preset} needs a list of one or more configs.")
    for member in config.configs:
        preset_of(member)
    _check_run_settings(config, list(config.configs))
    return list(config.configs)


def _check_run_settings(config: ConfigDict, members: list[ConfigDict]) -> None:
    if config.preset == "mix" and any(each.num_epochs is not None for each in (config, *members)):
        raise ConfigError("A mixture is endless, so num_epochs must be None. gr.configs.concat makes finite passes.")
    if any(member.num_epochs not in (None, config.num_epochs) for member in members):
        raise ConfigError(f"Set num_epochs on the {config.preset} config itself, not on the configs in it.")
    own = [key for key in RUN_SETTINGS if (config.preset, key) != ("mix", "shuffle")]
    unused = sorted({key for member in members for key in own if member[key] not in (RUN_SETTINGS[key], config[key])})
    if unused:
        _log.warning("The %s config's own %s apply, not those set on the configs in it.", config.preset, unused)


def _mixture(config: ConfigDict, seed: int, shuffle: bool) -> tuple[list[Dataset], Order]:
    members = _members(config)
    power = arguments.number("size_power", config.size_power, -8, 8)

    def checked(name: str, weights: Any) -> list[float]:
        numbers = [arguments.number(name, weight, 0) for weight in arguments.as_tuple(weights)]
        if len(numbers) != len(members) or not any(numbers):
            raise ConfigError(
                f"{name} must be {len(members)} numbers, one for each config and not all 0, not {weights}."
            )
        return numbers

    weights = checked("weights", config.weights)
    changes = {
        arguments.integer("A position in changes", position, 0, LAST_POSITION): checked(f"changes[{position}]", later)
        for position, later in mapping("changes", config.changes).items()
    }
    datasets = [build_dataset(member) for member in members]

    def scaled(numbers: list[float]) -> list[int]:
        return whole_weights([weight * len(each) ** power for weight, each in zip(numbers, datasets, strict=True)])

    shuffles = [
        Shuffle(len(dataset), seed, number, shuffle and arguments.flag("shuffle", member.shuffle))
        for number, (dataset, member) in enumerate(zip(datasets, members, strict=True))
    ]
    order = Mixed(shuffles, scaled(weights), seed, {position: scaled(later) for position, later in changes.items()})
    order.log([dataset.name for dataset in datasets])
    return datasets, order
