"""From a config to its pipeline."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from ml_collections import ConfigDict

from grain_robot import arguments, limits
from grain_robot.configs._combine import settings_of
from grain_robot.configs._settings import (
    RUN_SETTINGS,
    added_recipe,
    drops_wrapped_transforms,
    expanded,
    members_of,
    preset_of,
    with_settings,
)
from grain_robot.core.corrections import Correction
from grain_robot.episodes.base import Filter
from grain_robot.episodes.filters import EveryNth
from grain_robot.errors import ConfigError
from grain_robot.loading.caches import with_frame_caches
from grain_robot.loading.texts import check_texts
from grain_robot.pipeline import building, combining, editing
from grain_robot.pipeline.dataset import Dataset, NoSamplesError
from grain_robot.pipeline.names import given_names, naming
from grain_robot.pipeline.pipeline import Pipeline
from grain_robot.recipes.batches import Batches
from grain_robot.recipes.binding import bind, with_recipe_and_edits, with_transforms
from grain_robot.recipes.chain import chain_in, described
from grain_robot.recipes.recipe import Recipe
from grain_robot.recipes.weights import mixture

_log = logging.getLogger("grain_robot")
_TRANSFORMS_REPLACE = Correction(
    "pooled transforms",
    "Setting transforms on a pooled config replaces those of the config in it, which used to run too.",
    "them with `config.transforms += (...)`",
)
_TRANSFORMS_RUN_ONCE = Correction(
    "contiguous transforms", "A transform that is set on a contiguous config and on the config in it runs only once."
)


Built: TypeAlias = dict[int, tuple[ConfigDict, Pipeline]]


class _Run(NamedTuple):
    """The outermost config's settings, which hold for all the configs in it.

    Attributes:
        built: The pipeline of each config of one dataset that has been built, with that config, by its id.
        is_ordered: False inside a concatenation, which puts its datasets' samples in order itself.
    """

    batch_size: int
    seed: int
    shuffle: bool
    epochs: int | None
    built: Built | None
    is_ordered: bool = True

    def in_order(self, pipeline: Pipeline) -> Pipeline:
        """Puts one dataset's anchors in order, epoch after epoch."""
        if not self.is_ordered:
            return pipeline
        pipeline = building.seeded(pipeline, self.seed)
        if self.shuffle:
            pipeline = building.shuffled(pipeline, None)
        return building.repeated(pipeline, self.epochs)


def batch_size_of(config: ConfigDict) -> int:
    return arguments.integer("batch_size", config.batch_size, 1, limits.BATCH_SIZE)


def build_pipeline(config: ConfigDict, built: Built | None = None) -> Pipeline:
    """Building it reads no image and needs no camera's files, so statistics can use it too.

    The datasets that `built` has from an earlier call are not opened again, and the others are added to it. Each
    dataset must then have a config of its own.
    """
    config = expanded(config)
    seed = arguments.integer("seed", config.seed, None)
    shuffle = arguments.flag("shuffle", config.shuffle)
    epochs = None if config.num_epochs is None else arguments.integer("num_epochs", config.num_epochs, 1)
    pipeline = _pipeline(config, _Run(batch_size_of(config), seed, shuffle, epochs, built))
    if arguments.flag("decode_in_full", config.decode_in_full):
        branches = tuple(dataclasses.replace(branch, decodes_in_full=True) for branch in pipeline.branches)
        pipeline = dataclasses.replace(pipeline, branches=branches)
    return with_frame_caches(building.with_masked_samples_blank(pipeline), config)


def checked_pipeline(config: ConfigDict, built: Built | None = None) -> Pipeline:
    """A config's pipeline, after the checks that need its data."""
    pipeline = build_pipeline(config, built)
    pipeline.verify()
    check_texts(pipeline)
    return pipeline


def _pipeline(config: ConfigDict, run: _Run) -> Pipeline:
    if preset_of(config).recipe is None:
        return _COMBINED[config.preset](config, run)
    if run.built is None:
        return _of_dataset(config, run.batch_size, run.in_order)
    if id(config) not in run.built:
        run.built[id(config)] = config, _of_dataset(config, run.batch_size, run.in_order)
    return run.built[id(config)][1]


def _of_dataset(
    config: ConfigDict, batch_size: int, in_order: Callable[[Pipeline], Pipeline], last_filters: Sequence[Filter] = ()
) -> Pipeline:
    preset = preset_of(config)
    assert preset.recipe is not None
    settings = Recipe(derived=config.derived, filters=config.filters, transforms=config.transforms)
    dataset = Dataset.open(preset.open(config), config.episodes, config.edits).derived(settings.derived)
    recipe = preset.recipe(config, dataset.source)
    added = added_recipe(config, dataset.source)
    if recipe.sampler is not None and added.sampler is not None:
        raise ConfigError(
            f"{config.preset} has a sampler of its own. To use `config.sampler` in its place, set draws_per_epoch=None."
        )
    dataset = dataclasses.replace(
        dataset, batch_size=batch_size, preset_derived=recipe.derived, preset_corrections=preset.corrections(config)
    )
    recipe += added
    recipe += dataclasses.replace(settings, derived=(), filters=(*settings.filters, *last_filters))
    return bind(recipe, dataset, in_order)


def _of_chain(config: ConfigDict, run: _Run) -> Pipeline:
    """A chain keeps its own order, whatever config it is in."""
    chain = chain_in(config.dataset)
    own = settings_of(chain)
    for setting in sorted(own.keys() - {"num_epochs"}):
        if config[setting] != own[setting]:
            raise ConfigError(
                f"{setting} is {config[setting]!r} in the config and {own[setting]!r} in its chain. The chain decides: "
                "change it there, and pass the chain to from_dataset again."
            )
    pipeline = chain._pipeline
    if config.num_epochs != own["num_epochs"]:
        if pipeline.order.epoch_length is None:
            raise ConfigError("A mixture is endless, so num_epochs must be None. Slice the chain to make it finite.")
        pipeline = building.for_epochs(pipeline, config.num_epochs)
    pipeline = with_recipe_and_edits(pipeline, added_recipe(config, pipeline.datasets[0].source), config.edits)
    if isinstance(config.dataset, Batches) and config.dataset._drop_remainder and pipeline.total is not None:
        whole_batches = slice(pipeline.total - pipeline.total % batch_size_of(config))
        pipeline = building.sliced(pipeline, whole_batches, drops_remainder=True, keeps_edits=bool(config.edits))
    if not pipeline.order.length:
        raise ConfigError(f"No sample is left in {described(pipeline)}.")
    for dataset in pipeline.datasets:
        dataset.log()
    return building.with_masked_samples_blank(with_transforms(pipeline, config.transforms))


def _pooled(config: ConfigDict, run: _Run) -> Pipeline:
    length = arguments.integer("run", config.run, 1, limits.POOLED_RUN)
    lanes = arguments.integer("lanes", config.lanes, 1, limits.POOLED_LANES)
    if not run.is_ordered:
        raise ConfigError(
            "A concatenation orders its datasets' samples itself, so pool the concatenation, not its part."
        )
    (inner,) = members_of(config)
    if inner.preset == "from_dataset":  # The pooled config took over the chain's settings, so they are checked there.
        inner = with_settings(inner, {name: config[name] for name in RUN_SETTINGS})
    _check_run_settings(config, [inner])
    pipeline = editing.pooled(_pipeline(inner, run), length, lanes)
    return _with_correction(pipeline, _TRANSFORMS_REPLACE) if drops_wrapped_transforms(config) else pipeline


def _contiguous(config: ConfigDict, run: _Run) -> Pipeline:
    def in_lanes(pipeline: Pipeline) -> Pipeline:
        if pipeline.datasets[0].draws is not None:
            raise ConfigError("A contiguous order visits every anchor, so its config cannot have a sampler.")
        pipeline = building.seeded(pipeline, run.seed)
        pipeline = building.in_lanes(pipeline, run.batch_size, run.shuffle, is_finite=run.epochs is not None)
        return building.repeated(pipeline, run.epochs)

    (inner,) = members_of(config)
    if preset_of(inner).recipe is None:
        raise ConfigError(
            f"A {inner.preset} config has an order of its own, which a contiguous order would have to replace. Give "
            "contiguous the config of one dataset, which may be a list of paths."
        )
    pipeline = building.after_a_join(_of_dataset(inner, run.batch_size, in_lanes, [EveryNth(config.stride)]))
    _check_run_settings(config, [inner])
    has_run = {id(stage) for stage in arguments.as_tuple(inner.transforms)}
    own = arguments.as_tuple(config.transforms)
    pipeline = with_transforms(pipeline, [stage for stage in own if id(stage) not in has_run])
    return _with_correction(pipeline, _TRANSFORMS_RUN_ONCE) if has_run & set(map(id, own)) else pipeline


def _mixture(config: ConfigDict, run: _Run) -> Pipeline:
    def pipeline_of(member: ConfigDict) -> Pipeline:
        is_shuffled = arguments.flag("shuffle", member.shuffle)
        if member.preset == "from_dataset" and is_shuffled and not run.shuffle:
            raise ConfigError("The mixture has shuffle=False, but one of its chains shuffles. Take that call out.")
        return _pipeline(member, run._replace(shuffle=run.shuffle and is_shuffled, is_ordered=True))

    if run.epochs is not None and run.is_ordered:
        raise ConfigError(_ENDLESS_MIXTURE)
    power = arguments.number("size_power", config.size_power, -8, 8)
    members, names = _members(config, pipeline_of)
    settings = {"block": config.block, "fill_missing": config.fill_missing, "size_power": power}
    pipeline = mixture(members, names, config.weights, config.changes, run.seed, **settings)
    return building.with_masked_samples_blank(with_transforms(pipeline, config.transforms))


def _concatenation(config: ConfigDict, run: _Run) -> Pipeline:
    members, names = _members(config, lambda member: _pipeline(member, run._replace(is_ordered=False)))
    fills_missing = arguments.flag("fill_missing", config.fill_missing)
    pipeline = combining.concatenation(members, names, run.seed, run.shuffle and run.is_ordered, fills_missing)
    if run.is_ordered:
        pipeline = building.repeated(pipeline, run.epochs)
    return building.with_masked_samples_blank(with_transforms(pipeline, config.transforms))


_ENDLESS_MIXTURE = "A mixture is endless, so num_epochs must be None. gr.configs.concat makes finite passes."
_COMBINED = {
    "from_dataset": _of_chain,
    "pooled": _pooled,
    "contiguous": _contiguous,
    "mix": _mixture,
    "concat": _concatenation,
}


def _with_correction(pipeline: Pipeline, correction: Correction) -> Pipeline:
    return dataclasses.replace(pipeline, corrections=(*pipeline.corrections, correction))


def _members(
    config: ConfigDict, pipeline_of: Callable[[ConfigDict], Pipeline]
) -> tuple[list[Pipeline], list[str] | None]:
    """The pipeline of each config in a mixture or concatenation, and their names if the user gave any."""
    members = members_of(config)
    names = given_names(config.configs)
    _check_run_settings(config, members)
    pipelines: dict[int, Pipeline] = {}
    without_samples: dict[int, NoSamplesError] = {}
    for number, member in enumerate(members):
        try:
            with naming(names[number] if names else number):
                pipelines[number] = pipeline_of(member)
        except NoSamplesError as error:
            if config.preset != "mix" or not _can_wait(member, error):
                raise
            without_samples[number] = error
    for number, refusal in without_samples.items():
        if not pipelines:
            raise refusal
        assert refusal.stored is not None
        _log.info("%s The mixture goes without it until a refresh finds samples.", refusal)
        pipelines[number] = combining.waiting(refusal.stored, like=next(iter(pipelines.values())))
    return [pipelines[number] for number in range(len(members))], names


def _can_wait(member: ConfigDict, error: NoSamplesError) -> bool:
    """Whether a member of a mixture that has no samples is one store that may yet get some."""
    is_one_dataset = preset_of(member.config if member.preset == "pooled" else member).recipe is not None
    return is_one_dataset and error.stored is not None and error.stored._has_writers()


def _check_run_settings(config: ConfigDict, members: list[ConfigDict]) -> None:
    epochs: dict[int, int] = {}  # The first member with each number of epochs.
    for number, member in enumerate(members):
        # A chain that is not repeated has one epoch, which its user never set.
        is_chain = (member.config if member.preset == "pooled" else member).preset == "from_dataset"
        if member.num_epochs is not None and not (is_chain and member.num_epochs == 1):
            epochs.setdefault(member.num_epochs, number)
    if config.preset == "mix" and config.num_epochs is not None:
        raise ConfigError(_ENDLESS_MIXTURE)
    if config.preset == "mix" and epochs:
        name = (given_names(config.configs) or range(len(members)))[min(epochs.values())]
        raise ConfigError(f"A mixture is endless, so its config {name!r} must have num_epochs=None too.")
    if epochs.keys() - {config.num_epochs}:
        raise ConfigError(f"Set num_epochs on the {config.preset} config itself, not on the configs in it.")
    unused = set()
    for name in RUN_SETTINGS.keys() - {"num_epochs"} - ({"shuffle"} if config.preset == "mix" else set()):
        if any(member[name] not in (RUN_SETTINGS[name], config[name]) for member in members):
            unused.add(name)
    if unused:
        _log.warning("The %s config's own %s apply, not those set on the configs in it.", config.preset, sorted(unused))
