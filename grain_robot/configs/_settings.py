"""The config object, and the settings that all presets share."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from grain_robot import arguments
from grain_robot.configs import _printing as printing
from grain_robot.core.corrections import Correction
from grain_robot.errors import ConfigError, unknown
from grain_robot.formats.elements.source import has_elements
from grain_robot.formats.opening import open_whole
from grain_robot.recipes.recipe import Recipe
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.splits import select_split

RUN_SETTINGS = {
    "batch_size": 32,
    "seed": 0,
    "shuffle": True,
    "num_epochs": None,
    "num_threads": None,
    "num_workers": None,
    "decode_in_full": False,
    "accepted_corrections": (),
}
# These may be set for the whole run, or for one dataset of a mixture.
CACHE_SETTINGS = {"frame_cache": "auto", "frame_cache_gb": None}
# With `derived`, `filters` and `transforms`, these are all that a recipe has.
RECIPE_SETTINGS: dict[str, Any] = {"sampler": None, "readers": (), "on_damage": None, "max_damage": None}
_DATASET_SETTINGS: dict[str, Any] = {
    "split": None,
    "episodes": None,
    "filters": (),
    "derived": (),
    **RECIPE_SETTINGS,
    "recipe": None,
    "edits": {},
}


class _UnknownSettingError(ConfigError, AttributeError, KeyError):
    """It is also of the types that a plain locked ConfigDict raises for an unknown setting."""

    def __str__(self) -> str:
        return str(self.args[0])


class _Stages(tuple[Any, ...]):
    """A config keeps its lists of stages as tuples. These take a list too, as in `config.filters += [...]`."""

    def __add__(self, later: Any) -> tuple[Any, ...]:
        return (*self, *later)

    def __radd__(self, earlier: Any) -> tuple[Any, ...]:
        return (*earlier, *self)


class _Config(ConfigDict):
    """If a config wraps another, as a pooled one does, the inner config's settings can be read and set through it."""

    def _inner_with(self, key: str) -> ConfigDict | None:
        inner = super().__getitem__("config") if self.is_locked and key not in self and "config" in self else None
        return inner if isinstance(inner, ConfigDict) and key in inner else None

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key) if (inner := self._inner_with(key)) is None else inner[key]
        return (
            _Stages(value) if key in ("derived", "filters", "readers", "transforms") and type(value) is tuple else value
        )

    def __setitem__(self, key: str, value: Any) -> None:
        if (inner := self._inner_with(key)) is not None:
            if key == "transforms":
                self.__dict__.setdefault("_wrapped_transforms", arguments.as_tuple(inner[key]))
            inner[key] = value
        elif self.is_locked and key not in self:
            raise _UnknownSettingError(self._why_unknown(key))
        else:  # An iterator would be used up, and a setting is read many times.
            super().__setitem__(key, arguments.as_tuple(value) if isinstance(value, Iterator) else value)
            if self.is_locked:
                mark_as_assigned(self, [key])

    def _why_unknown(self, key: str) -> str:
        if key in _DATASET_SETTINGS and "configs" in self:
            index = "name" if hasattr(self["configs"], "items") else "i"
            return f"{key} is a setting of one dataset. Set config.configs[{index}].{key}."
        if key in _DATASET_SETTINGS and "settings" in self:
            return f"{key} is a setting of one dataset. Set config.settings = {{name: {{{key!r}: ...}}}}."
        return unknown("setting", key, self.keys())

    def __setattr__(self, key: str, value: Any) -> None:
        self._ensure_mutability(key)
        self[key] = value

    def __repr__(self) -> str:
        """The call that makes it, without the settings that are at their defaults."""
        if self.get("preset") not in _presets:
            return super().__repr__()
        preset = _presets[self.preset]
        parameters = inspect.signature(preset.function).parameters
        defaults = preset.defaults | {name: each.default for name, each in parameters.items()}
        order = dict.fromkeys([*parameters, *defaults, *self.keys()])
        return printing.call(self.preset, {name: self[name] for name in order if name in self}, defaults)

    __str__ = __repr__


def assigned_settings(config: ConfigDict) -> frozenset[str]:
    """The settings that were assigned after a config was made, even if to their defaults."""
    return vars(config).get("_assigned", frozenset())


def mark_as_assigned(config: ConfigDict, names: Iterable[str]) -> None:
    vars(config)["_assigned"] = assigned_settings(config).union(names)


def drops_wrapped_transforms(config: ConfigDict) -> bool:
    """Whether `transforms` was set through a wrapping config, to a list that does not start with the wrapped ones."""
    wrapped = vars(config).get("_wrapped_transforms", ())
    return list(map(id, arguments.as_tuple(config.transforms)[: len(wrapped)])) != list(map(id, wrapped))


def _open_split(config: ConfigDict) -> EpisodeSource:
    return open_split(config, config.split)


@dataclasses.dataclass(frozen=True)
class Preset:
    function: Callable[..., ConfigDict]
    recipe: Callable[[ConfigDict, EpisodeSource], Recipe] | None = None  # None if it opens no dataset.
    open: Callable[[ConfigDict], EpisodeSource] = _open_split
    expand: Callable[[ConfigDict], ConfigDict] | None = None  # Gives the mixture that it stands for.
    has_own_transforms: bool = True  # Otherwise they are those of the config that it wraps.
    more_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # The mended defaults of the preset itself that are in force. States hold their names, so they must not depend on
    # how the data is stored: a converted copy has the same ones.
    corrections: Callable[[ConfigDict], list[Correction]] = lambda config: []

    @property
    def defaults(self) -> dict[str, Any]:
        defaults = {"preset": self.function.__name__, **RUN_SETTINGS, **CACHE_SETTINGS}
        if self.has_own_transforms:
            defaults["transforms"] = ()
        return defaults | (_DATASET_SETTINGS if self.recipe else {}) | dict(self.more_defaults)


_presets: dict[str, Preset] = {}


def register(preset: Preset) -> None:
    _presets[preset.function.__name__] = preset


def make_config(name: str, values: Mapping[str, Any]) -> ConfigDict:
    """`values` are the preset's arguments. Dicts stay dicts, since a ConfigDict cannot hold LeRobot's dotted keys."""
    own = {
        key: dict(value) if isinstance(value, dict) else value
        for key, value in (_presets[name].defaults | dict(values)).items()
    }
    return _Config(own, type_safe=False, convert_dict=False).lock()


def preset_of(config: Any) -> Preset:
    """The preset that made a config. It refuses a config that lacks a setting, or has one that would be ignored."""
    if not isinstance(config, ConfigDict) or "preset" not in config:
        raise ConfigError(
            f"Expected a config from gr.configs, such as chunks(path, windows), not a {type(config).__name__}. "
            "gr.configs.from_dataset makes one of a chain."
        )
    if config.preset not in _presets:
        raise ConfigError(unknown("preset", config.preset, _presets))
    preset = _presets[config.preset]
    known = {*preset.defaults, *inspect.signature(preset.function).parameters}
    if strays := sorted(set(config) - known):
        raise ConfigError(unknown("setting", strays[0], known))
    if missing := sorted(known - set(config)):
        raise ConfigError(f"This config has no {missing[0]!r}. Make it with gr.configs.{config.preset}().")
    return preset


def open_split(config: ConfigDict, split: str | None, modalities: list[str] | None = None) -> EpisodeSource:
    allow_lost = config.episodes is not None or bool(config.edits)
    first = next(iter(config.episodes), 0) if isinstance(config.episodes, list | tuple | range | np.ndarray) else 0
    wanted = max(int(first), 0) if isinstance(first, int | np.integer) else 0
    return select_split(open_whole(config.path, split, modalities, allow_lost, wanted), split)


def added_recipe(config: ConfigDict, source: EpisodeSource) -> Recipe:
    """What the user added with the setting `recipe`, and then with `RECIPE_SETTINGS`."""
    given = config.recipe
    recipe = Recipe() if given is None else given(source) if callable(given) else given
    if not isinstance(recipe, Recipe):
        raise ConfigError(
            f"recipe must be a gr.recipes.Recipe, or a function of a source that returns one: {recipe!r}."
        )
    settings = Recipe(**{name: config[name] for name in RECIPE_SETTINGS})
    for name in ("sampler", "on_damage", "max_damage"):
        if getattr(recipe, name) is not None and config[name] is not None:
            raise ConfigError(f"{name} is set on the config and in its recipe. Leave one of them None.")
    return recipe + settings


def members_of(config: ConfigDict) -> list[ConfigDict]:
    """The configs directly inside a mixture, a concatenation or an order."""
    preset_of(config)
    if "configs" not in config:
        return [config.config] if "config" in config else []
    members = list(config.configs.values()) if isinstance(config.configs, Mapping) else config.configs
    if not isinstance(members, list | tuple) or not members:
        raise ConfigError(f"{config.preset} needs a list of one or more configs, or a dict of them by name.")
    for member in members:
        preset_of(member)
    return list(members)


def expanded(config: ConfigDict) -> ConfigDict:
    """The same config, in which each preset that stands for a mixture is written out as that mixture."""
    if (expand := preset_of(config).expand) is not None:
        return expand(config)
    members = members_of(config)
    written_out = [expanded(member) for member in members]
    if all(new is old for new, old in zip(written_out, members, strict=True)):
        return config
    return with_members(config, written_out)


def with_members(config: ConfigDict, members: list[ConfigDict]) -> ConfigDict:
    """A copy of a config, with these in the places of the configs directly inside it."""
    if "config" in config:
        return with_settings(config, {"config": members[0]})
    is_named = isinstance(config.configs, Mapping)
    return with_settings(config, {"configs": dict(zip(config.configs, members, strict=True)) if is_named else members})


def copied(value: Any) -> Any:
    """Copies a config, with the configs, lists and dicts in it. Sources and stages are shared."""
    if isinstance(value, ConfigDict) and "preset" in value:
        preset_of(value)
        copy = make_config(value.preset, copied(dict(value.items())))
        vars(copy).update({name: own for name, own in vars(value).items() if name == "_wrapped_transforms"})
        return copy
    if type(value) is dict:
        return {key: copied(own) for key, own in value.items()}
    is_ours_to_copy = type(value) in (list, tuple) and not has_elements(value)
    return type(value)(map(copied, value)) if is_ours_to_copy else value


def with_settings(config: ConfigDict, settings: Mapping[str, Any]) -> ConfigDict:
    """A copy of a config, with some other settings."""
    return make_config(config.preset, dict(config.items()) | dict(settings))
