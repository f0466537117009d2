"""The steps that run a transform on a batch, or a user's function on each sample."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import grain
import numpy as np

from grain_robot.batch import adapters
from grain_robot.batch.augment import ImageTransform
from grain_robot.batch.base import BatchStage, Writes, call, declares_its_output, is_built_in, overrides_with_spec
from grain_robot.batch.guess import guess_spec
from grain_robot.batch.per_sample import for_each_sample
from grain_robot.core.corrections import Correction
from grain_robot.core.randomness import Keys
from grain_robot.core.spec import OWN_KEYS, Spec, checked_spec, differences
from grain_robot.core.stage import LAST_POSITION
from grain_robot.core.tree import checked_batch, nest
from grain_robot.errors import ConfigError, DatasetError, abridged, without_stopping
from grain_robot.order.picks import DrawSite, KeySource, Picks
from grain_robot.pipeline.batch import Batch, Decode, own_key_error, own_keys, with_own_keys
from grain_robot.pipeline.decoding import BLANK
from grain_robot.pipeline.steps import Before, Step

_SAMPLES_COMPARED = 5


def is_ours(stage: object) -> bool:
    return is_built_in(stage) and not isinstance(stage, adapters.GrainRandomMap)


class Drawing(NamedTuple):
    """How a random step gets its keys.

    Attributes:
        purposes: What is folded into the keys of its site, to tell its draws from those of other steps.
        seed: Its own seed, or None for the chain's.
        given_seed: The `seed` argument of `random_map`, if there was one.
    """

    site: DrawSite
    purposes: tuple[str, ...]
    seed: int | None
    given_seed: int | None


class Change(Step):
    """A step that changes each sample, at random if it has a `drawing`."""

    runs_user_code = True
    is_declared = False

    def __init__(self, before: Before, stage: object, drawing: Drawing | None) -> None:
        self.before = before
        self.stage = stage
        self._drawing = drawing
        self.site = None if drawing is None else drawing.site

    def writes(self) -> Writes | None:
        return None

    def _keys(self, batch: Batch) -> Keys | None:
        return None if self._drawing is None else self.keys_for(batch.picks)

    def keys_for(self, picks: Picks) -> Keys:
        assert self._drawing is not None
        keys = picks.key_sources[self._drawing.site].keys(self._drawing.seed)
        for purpose in self._drawing.purposes:
            keys = keys.fold(purpose)
        return keys

    def _traced(self, known: Spec) -> Spec:
        """Learns the spec by running this step on one sample with blank images.

        A function that fails on that gets a real sample, and then a whole batch, as it will in the run.
        """
        dataset = self.before.datasets[0]
        errors: list[Exception] = []
        for count, decode in ((1, BLANK), (1, None), (dataset.batch_size, None)):
            try:
                return dataset.first_readable(functools.partial(self._trace, known, count, decode))
            except Exception as error:
                errors.append(error)
        errors[0].add_note(f"This happened when {self.stage!r} was tried on a few samples, to learn what it returns.")
        raise errors[0]

    def _trace(self, known: Spec, count: int, decode: Decode | None, first: np.ndarray) -> Spec:
        numbers = first + np.arange(count)
        given = self.before.stored_samples(0, numbers, decode)
        before = dict(given.arrays) if given.elements is None else None
        key_sources = {} if self.site is None else {self.site: KeySource(0, numbers)}
        given = dataclasses.replace(
            given, picks=given.picks._replace(key_sources=key_sources), has_made_up_images=False
        )
        after = without_stopping(self.run, given, BLANK).flat()
        nest(after)
        return guess_spec(after, known, before)


class OnBatch(Change):
    """Runs a transform on whole batches."""

    stage: BatchStage

    def __init__(self, before: Before, stage: BatchStage, drawing: Drawing | None) -> None:
        super().__init__(before, stage, drawing)
        self._declared: Spec | None = None
        self.is_declared = declares_its_output(stage)
        self.runs_user_code = not (self.is_declared and is_ours(stage))
        if overrides_with_spec(stage):
            try:
                self.stage, self._declared = _bound(stage, before.spec)
            except ConfigError as error:
                if self.is_declared:  # A subclass with another `apply` may accept what its base class refuses.
                    if (name := type(stage).__name__) in str(error):
                        raise
                    raise ConfigError(f"{error} Check the arguments of {name}.") from error
        self._changes_only_images = False
        if isinstance(stage, ImageTransform):
            specs = [before.spec.get(key) for key in stage._keys]
            self._changes_only_images = all(spec is not None and spec.field.kind == "image" for spec in specs)

    def run(self, batch: Batch, decode: Decode) -> Batch:
        if batch.has_made_up_images and self._changes_only_images:
            return batch
        arrays = batch.flat()
        own = own_keys(arrays)
        if not self.runs_user_code:
            return batch.with_arrays(with_own_keys(self.stage, call(self.stage, arrays, self._keys(batch)), own))
        own = {key: value.copy() for key, value in own.items()}  # It may write into its input.
        is_checked = self.is_declared and not differences(self.before.spec, arrays)
        result = checked_batch(self.stage, call(self.stage, arrays, self._keys(batch)), batch.picks.size)
        result = with_own_keys(self.stage, result, own)
        if is_checked and (problems := differences(self.spec, result)):
            raise ConfigError(f"{self.stage!r} did not give what its with_spec() declared: {abridged(problems)}.")
        return batch.with_arrays(result)

    @functools.cached_property
    def spec(self) -> Spec:
        if self._declared is not None and self.is_declared:
            return self._declared
        return self._traced(self._declared or self.before.spec)

    def writes(self) -> Writes | None:
        return None if self.runs_user_code else self.stage._bound_writes()

    def verify(self) -> None:
        if not isinstance(self.stage, adapters.GrainMap):
            return
        dataset = self.before.datasets[0]
        try:
            samples = self.before.stored_samples(0, dataset.some_samples(_SAMPLES_COMPARED))
        except DatasetError:  # A damaged record does not keep a run from starting.
            samples = dataset.first_readable(lambda number: self.before.stored_samples(0, number, BLANK))
        self.stage.refuse_if_samples_interact(samples.flat())

    def corrections(self) -> list[Correction]:
        return self.stage._corrections(self.before.spec)


def _bound(stage: BatchStage, given: Spec) -> tuple[BatchStage, Spec]:
    result = stage.with_spec(dict(given))
    if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[0], BatchStage):
        raise ConfigError(f"{stage!r}: with_spec() must return a transform and a spec, not {result!r:.80}.")
    declared = checked_spec(stage, result[1])
    for key in OWN_KEYS.keys() & declared.keys():
        if declared[key].shape:
            raise own_key_error(stage, key)
    spec = {key: given[key] for key in OWN_KEYS} | dict(declared)
    nest(spec)
    return result[0], spec


def _copied(_: int, generator: np.random.Generator) -> np.random.Generator:
    return copy.deepcopy(generator)  # Grain reuses one generator for many elements.


class OnEachSample(Change):
    """Calls a user's function on each element, as Grain's `map` and `random_map` do."""

    def __init__(self, before: Before, stage: object, function: Callable[..., Any], drawing: Drawing | None) -> None:
        super().__init__(before, stage, drawing)
        self.function = function

    def _generators(self, batch: Batch) -> list[np.random.Generator] | None:
        keys = self._keys(batch)
        if keys is None or self._drawing is None:
            return None
        if self._drawing.given_seed is None:
            return adapters.generators(keys)
        # With a seed of its own, a function gets the very generators that Grain's `random_map` gives for that seed.
        grains = grain.MapDataset.source(range(LAST_POSITION)).random_map(_copied, seed=self._drawing.given_seed)
        positions = batch.picks.key_sources[self._drawing.site].positions
        return [grains[position % LAST_POSITION] for position in positions.tolist()]

    def run(self, batch: Batch, decode: Decode) -> Batch:
        elements = batch.as_elements()
        generators = self._generators(batch)

        def change(index: int) -> Any:
            if elements[index] is None:
                return None
            if generators is None:
                return self.function(elements[index])
            return self.function(elements[index], generators[index])

        results = for_each_sample(change, len(elements))
        return dataclasses.replace(batch, arrays=own_keys(batch.arrays), elements=results, function=self.stage)

    @functools.cached_property
    def spec(self) -> Spec:
        return self._traced(self.before.spec)
