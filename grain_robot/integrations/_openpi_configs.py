"""From openpi's training config, and a user's `data` and `edit`, to a config of ours."""

import importlib
import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from grain_robot import arguments, configs
from grain_robot.configs._combine import settings_of
from grain_robot.configs._settings import CACHE_SETTINGS, RUN_SETTINGS, assigned_settings, copied, preset_of
from grain_robot.errors import ConfigError
from grain_robot.integrations._openpi_fetching import open_repo_id
from grain_robot.recipes.chain import chain_in
from grain_robot.sources.splits import select_split
from grain_robot.storage.paths import locate

Edit: TypeAlias = Callable[[ConfigDict], ConfigDict | None]

_log = logging.getLogger("grain_robot")
_DEFAULTS = RUN_SETTINGS | CACHE_SETTINGS


def openpi_module(name: str) -> Any:
    try:
        return importlib.import_module(f"openpi.{name}")
    except ImportError as error:
        raise ConfigError(
            f"This needs openpi, which cannot be imported ({error}). Install both in one environment."
        ) from error


def chosen_config(
    config: Any, data_config: Any, data: ConfigDict | None, edit: Edit | None, settings: Mapping[str, Any]
) -> ConfigDict:
    """Returns the config to read, without openpi's transforms. It is a copy, so the user's own is never changed."""
    if edit is not None:
        arguments.function("edit", edit)
    ours = _from_data_config(config, data_config) if data is None else copied(_checked(data, "data must be"))
    for name in sorted(settings.keys() - _decided_by_chain(ours)):
        if ours[name] not in (_DEFAULTS[name], settings[name]):
            _log.warning(
                "data has %s=%r, but the run's %r is used. Only `edit` overrides that.",
                name,
                ours[name],
                settings[name],
            )
        ours[name] = settings[name]
    if edit is None:
        return ours
    returned = edit(ours)
    if returned is None or returned is ours:
        return copied(ours)
    # A new config, such as a mixture, starts with the default batch size and seed, and not with those of the run.
    result = copied(_checked(returned, "edit must change its argument, or return"))
    for name in _DEFAULTS.keys() - {"num_epochs"} - _decided_by_chain(result) - assigned_settings(returned):
        if result[name] == _DEFAULTS[name]:
            result[name] = ours[name]
    return result


def _checked(given: Any, demand: str) -> ConfigDict:
    if not isinstance(given, ConfigDict):
        raise ConfigError(
            f"{demand} a config from gr.configs, not a {type(given).__name__}. For a chain, use "
            "gr.configs.from_dataset(chain)."
        )
    preset_of(given)
    return given


def _decided_by_chain(config: ConfigDict) -> set[str]:
    return set(settings_of(chain_in(config.dataset))) if config.preset == "from_dataset" else set()


def _from_data_config(config: Any, data_config: Any) -> ConfigDict:
    members = [_lerobot(config, data_config)] if data_config.rlds_data_dir is None else _droids(config, data_config)
    return members[0] if len(members) == 1 else configs.mix(members, [each.weight for each in data_config.datasets])


def _droids(config: Any, data_config: Any) -> list[ConfigDict]:
    space = "joint_position" if data_config.action_space is None else data_config.action_space.name
    members = []
    for dataset in data_config.datasets:
        ranges = dataset.filter_dict_path
        if ranges is not None and "://" in str(ranges):
            ranges = openpi_module("shared.download").maybe_download(ranges)  # openpi's own cache, and its credentials.
        path = locate(data_config.rlds_data_dir) / dataset.name / dataset.version
        members.append(configs.droid(path.path, ranges, space, config.model.action_horizon, corrected=False))
    if not members:
        raise ConfigError("The data config lists no RLDS datasets.")
    return members


def _lerobot(config: Any, data_config: Any) -> ConfigDict:
    if data_config.repo_id is None:
        raise ConfigError("The data config has neither repo_id nor rlds_data_dir. Set one of them, or pass data=.")
    # The loader refuses unreadable episodes, unless an edit has left them out by then.
    source = select_split(open_repo_id(data_config.repo_id), "all")
    seconds = [step / (source.fps or 1) for step in range(config.model.action_horizon)]
    return configs.lerobot(source, dict.fromkeys(data_config.action_sequence_keys, seconds))
