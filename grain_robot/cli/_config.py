"""The one way in which commands take a dataset or config."""

import argparse
import ast
import inspect
import os
import re
import runpy
import sys
from typing import Any

from grain_robot.errors import ConfigError, abridged, unknown

_NOT_FROM_A_PATH = ("mix", "concat", "custom", "from_dataset", "register_open_x")


class OneOrMany(argparse.Action):
    """Stores None, one path, or a list of several."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option: str | None = None) -> None:
        setattr(namespace, self.dest, values[0] if len(values or ()) == 1 else values or None)


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        nargs="*",
        action=OneOrMany,
        metavar="PATH",
        help="a dataset's folder, file or URL; several are opened as one",
    )
    parser.add_argument(
        "--config",
        metavar="PRESET|FILE.py",
        help="a preset to use on PATH, or a file with get_config(); by default, the preset that `inspect` suggests. "
        "--config.NAME=VALUE overrides a setting",
    )
    parser.add_argument(
        "--openpi", metavar="NAME", help="one of openpi's training configs, in place of PATH and --config"
    )
    parser.set_defaults(rest=[])


def dataset_of(args: argparse.Namespace) -> tuple[Any, str | None]:
    """The path and split, for a command that looks at a dataset itself."""
    overrides = _overrides(args)
    if args.path is not None and args.config is None and overrides.keys() <= {"split"}:
        return args.path, overrides.get("split")
    return dataset_in(config_of(args))


def dataset_in(config: Any) -> tuple[Any, str | None]:
    """The path and split of a config of one dataset."""
    from grain_robot.configs._settings import preset_of

    if "path" not in config and "config" in config:
        config = config.config
    if "path" in config:
        return config.path, config.split
    if preset_of(config).recipe is None:
        raise ConfigError(f"This command reads one dataset, and a {config.preset} config has no path. Give it a PATH.")
    return preset_of(config).open(config), None


def config_of(args: argparse.Namespace, **defaults: Any) -> Any:
    """`defaults` apply where the user gave nothing but a path."""
    from grain_robot import configs
    from grain_robot.configs._settings import preset_of
    from grain_robot.formats.opening import open_whole
    from grain_robot.inspection.summary import suggest_preset
    from grain_robot.sources.base import EpisodeSource

    overrides = _overrides(args)
    if args.openpi is not None and (args.config is not None or args.path is not None):
        raise ConfigError("--openpi names the data too, so give it without PATH and --config.")
    if args.openpi is not None or (args.config is not None and re.search(r"\.py(:|$)", args.config, re.IGNORECASE)):
        config = from_file(args.config) if args.openpi is None else _openpi_config(args.openpi)
        if hasattr(config, "assets_dirs") and hasattr(config, "data"):  # openpi's TrainConfig
            from grain_robot.integrations.openpi import _trained_config

            config = _trained_config(config)
        if isinstance(config, EpisodeSource):
            name, given = suggest_preset(config)
            config = getattr(configs, name)(config, **given)
            overrides = defaults | overrides
        preset_of(config)
        overrides = ({} if args.path is None else {"path": args.path}) | overrides
    elif args.path is None:
        raise ConfigError("Give a dataset's PATH, or --config FILE.py.")
    else:
        if args.config is None:
            name, given = suggest_preset(open_whole(args.path, allow_lost=True))
            overrides = defaults | overrides
        else:
            name = args.config.lower().replace("-", "_")
            given = {}
        presets = [each for each in configs.__all__ if each not in _NOT_FROM_A_PATH]
        if name not in presets:
            raise ConfigError(f"{unknown('preset', args.config, presets)} A config file's name ends in .py.")
        for parameter in list(inspect.signature(getattr(configs, name)).parameters.values())[1:]:
            if parameter.default is parameter.empty and parameter.name not in given:
                if parameter.name not in overrides:
                    raise ConfigError(f"The preset {name} needs --config.{parameter.name}=VALUE.")
                given[parameter.name] = None
        config = getattr(configs, name)(args.path, **given)
    for dotted, value in overrides.items():
        *parents, key = re.findall(r"\w+", dotted)
        node = config
        try:
            for parent in parents:
                node = node[int(parent) if parent.isdigit() else parent]
            node[key] = value
        except ConfigError:
            raise
        except (KeyError, IndexError, TypeError) as error:
            choices = f" There is a choice of: {abridged(node.keys(), 40)}." if hasattr(node, "keys") else ""
            raise ConfigError(f"--config.{dotted} names no setting.{choices}") from error
    return config


def name_or_number(dataset: str | None) -> str | int | None:
    """What `--dataset` says."""
    return int(dataset) if dataset is not None and dataset.isdecimal() else dataset


def _openpi_config(name: str) -> Any:
    from grain_robot.integrations._openpi_configs import openpi_module

    try:
        return openpi_module("training.config").get_config(name)
    except ValueError as error:
        raise ConfigError(f"openpi: {error}") from error


def from_file(argument: str) -> Any:
    """ml_collections' convention: `file.py`, or `file.py:text` to call `get_config(text)`."""
    file, *text = re.split(r"(?<=\.py):", argument, maxsplit=1)
    file = os.path.expanduser(file)
    if not os.path.isfile(file):
        raise ConfigError(f"The config file {file} does not exist.")
    # As for a script. It stays there for imports inside functions, and for worker processes.
    if (folder := os.path.dirname(os.path.abspath(file))) not in sys.path:
        sys.path.insert(0, folder)
    names = runpy.run_path(file)
    if "get_config" not in names:
        raise ConfigError(
            f"{file} must define get_config(), returning a config from gr.configs or openpi, or a source."
        )
    return names["get_config"](*text)


def _overrides(args: argparse.Namespace) -> dict[str, Any]:
    overrides = {}
    for word in args.rest:
        match = re.fullmatch(r"--config\.(\w[\w.\[\]]*)=(.*)", word, re.DOTALL)
        if not match:
            raise ConfigError(f"Unrecognized argument {word!r}. A setting is given as --config.NAME=VALUE.")
        overrides[match[1]] = _value(match[2])
    return overrides


def _value(text: str) -> Any:
    """A Python literal, in which `range(...)` may stand too. Anything else is text."""

    def expand(match: re.Match[str]) -> str:
        return str(list(range(*ast.literal_eval(f"[{match[1]}]"))[: 1 << 17]))

    words = {"true": True, "false": False, "none": None, "null": None}
    try:
        return ast.literal_eval(re.sub(r"\brange\(([-\d, ]+)\)", expand, text))
    except (ValueError, SyntaxError, TypeError):
        return words.get(text.lower(), text)


def names_in(words: list[str]) -> list[str]:
    """A list of names is typed with spaces or with commas."""
    return [name for name in ",".join(words).split(",") if name]
