"""The Grain dataset whose operators work on whole batches."""

import builtins
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import grain
import numpy as np

from grain_robot import arguments, limits
from grain_robot.batch import adapters
from grain_robot.batch.base import BatchStage, RandomTransform
from grain_robot.core.randomness import keys_at
from grain_robot.core.sample import Provenance, TrackedSample
from grain_robot.core.spec import array_specs
from grain_robot.core.stage import Stage, checked_indices
from grain_robot.core.tree import as_array, nest
from grain_robot.episodes.base import Filter
from grain_robot.episodes.derive import Derivation
from grain_robot.errors import ConfigError
from grain_robot.order.anchors import digest_of
from grain_robot.order.samplers import Sampler
from grain_robot.pipeline import building
from grain_robot.pipeline.batch import Batch
from grain_robot.pipeline.pipeline import Pipeline
from grain_robot.readers.base import Reader
from grain_robot.readers.seconds import Seconds
from grain_robot.readers.window import Window
from grain_robot.recipes.batches import Batches

_MISPLACED = {
    Seconds: "A Seconds has no key or field: map gr.recipes.Chunk(key, field, window) instead.",
    Window: "A Window has no key or field: map gr.recipes.Chunk(key, field, window) instead.",
    Filter: "Pass a filter to .filter().",
    Derivation: "Pass derived fields to gr.recipes.anchors(source, derived=[...]).",
    Sampler: "Pass a sampler to .sample().",
}


def _seed(seed: Any) -> int | None:
    return None if seed is None else arguments.integer("seed", seed, None)


def described(pipeline: Pipeline) -> str:
    """It is the same in every process, as `grain.DataLoader` needs."""
    digests = " ".join(digest_of(dataset.anchors) for dataset in pipeline.datasets)
    return f"<{pipeline}, over the anchors {digests}>"


def _stacked(samples: Batch) -> Any:
    if samples.elements is None:
        return nest(samples.arrays)
    batch = grain.MapDataset.source(samples.elements).batch(len(samples.elements))[0]
    import jax  # A helper process imports this file, and has no JAX.

    return jax.tree.map(lambda leaf: as_array(leaf) if isinstance(leaf, np.ndarray) else leaf, batch)


class Chain(Stage):
    """A `grain.MapDataset` of samples, as `gr.recipes.anchors` and `gr.make_dataset` return it.

    The operators that are listed here work on whole batches. Any other is Grain's own, and works on one element at a
    time.

    Example:
        ```python
        chain = R.anchors("data/bridge").seed(0).shuffle().repeat().map(R.Chunk("action", window=range(16)))
        sample, batch = chain[5], chain.batch(256)[3]
        ```
    """

    def __init__(self, pipeline: Pipeline, parents: Sequence[grain.MapDataset] = (), seed: int | None = None) -> None:
        """`seed` is for Grain's own random operators after this chain, which look for it in an attribute."""
        super().__init__(pipeline.order.length, parents)
        self._pipeline = pipeline
        self._description = pipeline.last_call
        if seed is not None:
            self._seed_rng_seed = seed % 2**64

    def _then(self, pipeline: Pipeline) -> "Chain":
        return Chain(pipeline, [self])

    def _samples(self, indices: np.ndarray) -> Batch:
        return self._pipeline.batch(self._pipeline.pick(indices))

    @property
    def _is_bare(self) -> bool:
        """Whether its samples are still plain anchors."""
        return not self._pipeline.every_step

    def take(self, positions: Any) -> Any:
        """Reads several samples at once.

        Args:
            positions: A list or an array of positions. A negative one counts from the end.

        Returns:
            Those samples, as one nested batch.

        Example:
            ```python
            assert R.anchors("data/bridge").take([0, 2])["origin"]["step"].tolist() == [0, 2]
            ```
        """
        return _stacked(self._samples(checked_indices(positions, len(self))))

    def __getitem__(self, index: Any) -> Any:
        return self.slice(index) if isinstance(index, slice) else self._element(index, self._is_bare)

    def _element(self, index: Any, is_tracked: bool) -> Any:
        pipeline = self._pipeline
        indices = checked_indices([operator.index(index)], len(self))
        samples = self._samples(indices)
        (element,) = samples.as_elements()
        if not is_tracked or not isinstance(element, Mapping):
            return element
        branch = pipeline.branches[samples.picks.dataset]
        dataset = branch.dataset
        keys = keys_at(pipeline.seed if pipeline.seeds.later is None else pipeline.seeds.later, indices)
        spec = pipeline.spec if samples.elements is None else {}
        label = samples.picks.labels[0]
        provenance = Provenance(dataset.source, dataset.anchors, label, keys, spec, branch.decodes_in_full)
        return TrackedSample(element, provenance)

    @property
    def _element_spec(self) -> Any:
        return array_specs(self._pipeline.spec)

    def __str__(self) -> str:
        return self._description

    def __repr__(self) -> str:
        return described(self._pipeline)

    @overload
    def filter(self, transform: Filter) -> "Chain": ...

    @overload
    def filter(self, transform: Any) -> grain.MapDataset: ...

    def filter(self, transform: Any) -> grain.MapDataset:
        """Keeps only some of the samples.

        Args:
            transform: A `gr.recipes.Filter`, or anything else that Grain's `filter` takes.

        Returns:
            A shorter chain, if a `gr.recipes.Filter` comes before any shuffle or reader. Otherwise it is Grain's own
                filtered dataset, which has None in place of each dropped sample.

        Example:
            ```python
            assert len(R.anchors("data/bridge").filter(T.Trim(limit=1))) == 24  # One sample from each episode.
            ```
        """
        if isinstance(transform, Filter) and building.is_at_the_anchors(self._pipeline):
            return self._then(building.filtered(self._pipeline, transform))
        return super().filter(transform) if self._is_bare else _Tracked(self).filter(transform)

    def sample(self, sampler: Sampler) -> "Chain":
        """Draws anchors with a sampler, instead of visiting each one. It must come directly after the filters.

        Args:
            sampler: A sampler, such as `gr.recipes.Weighted`.

        Returns:
            A chain of one epoch of the sampler's draws.

        Example:
            ```python
            chain = R.anchors("data/bridge").sample(R.Weighted("reward")).repeat()
            ```
        """
        if not isinstance(sampler, Sampler) or not building.is_at_the_anchors(self._pipeline):
            raise ConfigError(
                f"sample() takes one gr.recipes.Sampler, directly after anchors() and its filters, not {sampler!r:.80} "
                f"after {self}."
            )
        return self._then(building.sampled(self._pipeline, sampler))

    def seed(self, seed: int) -> "Chain":
        """Sets the seed. The first seed serves the whole chain, and a later one serves only the stages after it.

        Args:
            seed: Any integer. A chain without a seed uses 0.

        Returns:
            The seeded chain.

        Example:
            ```python
            chain = R.anchors("data/bridge").seed(7).shuffle()
            ```
        """
        seed = arguments.integer("seed", seed, None)
        return Chain(building.seeded(self._pipeline, seed), [self], seed)

    def shuffle(self, seed: int | None = None) -> "Chain":
        """Shuffles the samples, with another permutation in each epoch.

        Args:
            seed: A seed for this shuffle. None uses the chain's.

        Returns:
            The shuffled chain.

        Example:
            ```python
            chain = R.anchors("data/bridge").shuffle(seed=7).repeat()
            ```
        """
        return self._then(building.shuffled(self._pipeline, _seed(seed)))

    def repeat(self, num_epochs: int | None = None, *, reseed_each_epoch: bool = True) -> "Chain":
        """Runs through the samples several times.

        Args:
            num_epochs: The number of epochs. None makes the chain endless.
            reseed_each_epoch: Whether each epoch gets another order and other random draws.

        Returns:
            The longer chain.

        Example:
            ```python
            chain = R.anchors("data/bridge")
            assert len(chain.repeat(3)) == 3 * len(chain)
            ```
        """
        if self._pipeline.order.is_endless:
            return super().repeat(num_epochs)  # Grain refuses this.
        epochs = None if num_epochs is None else arguments.integer("num_epochs", num_epochs, 1)
        return self._then(
            building.repeated(self._pipeline, epochs, arguments.flag("reseed_each_epoch", reseed_each_epoch))
        )

    def slice(self, sl: Any, *args: Any, **kwargs: Any) -> "Chain":
        """Keeps a slice of the samples, as `chain[start:stop:step]` does. It holds the same samples in every epoch.

        Args:
            sl: The slice.
            *args: Passed on to Grain's own `slice`, if `sl` is not a slice.
            **kwargs: Passed on to Grain's own `slice`, if `sl` is not a slice.

        Returns:
            The shorter chain.

        Example:
            ```python
            shuffled = R.anchors("data/bridge").shuffle()
            validation, training = shuffled[:100], shuffled[100:]
            ```
        """
        if not isinstance(sl, builtins.slice):
            return super().slice(sl, *args, **kwargs)
        return self._then(building.sliced(self._pipeline, sl))

    def map(self, transform: Any) -> "Chain":
        """Reads more keys, or changes each sample.

        Args:
            transform: A reader or one of our transforms, which works on whole batches. Any other function or Grain
                `Map` is called on each sample.

        Returns:
            The new chain. A reader that comes after a mixture's transforms gives Grain's own mapped dataset instead.

        Example:
            ```python
            chain = R.anchors("data/bridge").map(R.Chunk("action")).map(T.PadDimensions("action", 32))
            ```
        """
        return self._mapped(transform, isinstance(transform, adapters.RandomMapLike), None)

    def random_map(self, transform: Any, *, seed: int | None = None) -> "Chain":
        """Changes each sample at random.

        Args:
            transform: One of our random transforms, which works on whole batches. Any other function or Grain
                `RandomMap` is called on each sample, with a NumPy generator of that sample's own.
            seed: A seed for this stage. None uses the chain's.

        Returns:
            The new chain.

        Example:
            ```python
            chain = R.anchors("data/bridge").map(R.Chunk("action")).random_map(T.AddNoise("action", 0.01))
            ```
        """
        return self._mapped(transform, True, _seed(seed))

    def _mapped(self, transform: Any, is_random: bool, seed: int | None) -> "Chain":
        if isinstance(transform, Reader):
            return self._read(transform) if seed is None else self.seed(seed)._read(transform)
        if isinstance(transform, BatchStage):
            own_seed = seed if isinstance(transform, RandomTransform) else None
            return self._then(building.with_transform(self._pipeline, transform, own_seed))
        function = _function_of(transform, is_random)
        return self._then(building.with_function(self._pipeline, transform, function, is_random, seed))

    def _read(self, reader: Reader) -> "Chain":
        if not building.can_read(self._pipeline):
            return _Tracked(self).map(reader)
        chain = self._then(building.with_readers(self._pipeline, [reader]))
        chain._description = f"map({adapters.label_of(reader)})"
        return chain

    def batch(
        self, batch_size: int, *, drop_remainder: bool = False, batch_fn: Callable[..., Any] | None = None
    ) -> grain.MapDataset:
        """Groups the samples into batches, each of which is read at once.

        Args:
            batch_size: The number of samples in a batch.
            drop_remainder: Whether to drop the last batch of a finite chain if it is short.
            batch_fn: A function that makes a batch from a list of samples. With one, the samples are read one by one.

        Returns:
            A `grain.MapDataset` of nested batches.

        Example:
            ```python
            assert R.anchors("data/bridge").map(R.Chunk("action")).batch(8)[0]["action"].shape == (8, 7)
            ```
        """
        if batch_fn is not None:
            return super().batch(batch_size, drop_remainder=drop_remainder, batch_fn=batch_fn)
        return Batches(self, arguments.integer("batch_size", batch_size, 1, limits.BATCH_SIZE), drop_remainder)


def _function_of(transform: Any, is_random: bool) -> Callable[..., Any]:
    is_transform_class = isinstance(transform, type) and isinstance(
        transform, adapters.MapLike | adapters.RandomMapLike
    )
    if not is_transform_class:
        if is_random and isinstance(transform, adapters.RandomMapLike):
            return transform.random_map
        if not is_random and isinstance(transform, adapters.MapLike):
            return transform.map
        if callable(transform):
            return transform
    advice = next((text for kind, text in _MISPLACED.items() if isinstance(transform, kind)), "")
    raise ConfigError(
        f"{transform!r:.200} is not a reader, a transform or a function, so it cannot be mapped. {advice}"
    )


class _Tracked(grain.MapDataset):
    """A chain's samples, which remember their dataset, so that filters and chunks work after Grain's operators."""

    def __init__(self, chain: Chain) -> None:
        super().__init__(chain)

    def __len__(self) -> int:
        return len(self._parent)

    def __getitem__(self, index: Any) -> Any:
        return self.slice(index) if isinstance(index, slice) else self._parent._element(index, is_tracked=True)

    @property
    def _element_spec(self) -> Any:
        return self._parent._element_spec

    def __str__(self) -> str:
        return f"single samples of {self._parent}"


def chain_in(dataset: Any) -> Chain:
    """The chain that a dataset is, or that it batches. Refuses a dataset in which a sample has no fixed position."""
    if isinstance(dataset, Chain | Batches):
        return dataset if isinstance(dataset, Chain) else dataset._chain
    if not isinstance(dataset, grain.MapDataset | grain.IterDataset):
        raise ConfigError(f"from_dataset needs a chain that starts with gr.recipes.anchors, not {dataset!r:.80}.")
    ours = Chain | Batches | _Tracked
    stage = dataset  # It becomes the first stage that is not ours.
    while foreign := [parent for parent in stage.parents if not isinstance(parent, ours)]:
        stage = foreign[0]
    kind = type(stage).__name__
    before = stage.parents[0] if stage.parents else None
    if before is None:
        advice = "Start from gr.recipes.anchors(source)."
    elif "Filter" in kind:
        advice = (
            "It leaves gaps, so hosts would fall out of step. Filter directly after anchors(), before shuffle() and "
            "any chunk, with a gr.recipes.Filter such as gr.transforms.Where."
        )
    elif "Mix" in kind or "Concat" in kind:
        advice = "Join chains with gr.recipes.mix, or their configs with gr.configs.concat."
    elif isinstance(before, _Tracked):
        advice = "Put the chunk before the mixture's transforms, or in each of its members."
    elif isinstance(before, Batches) or isinstance(stage, grain.IterDataset):
        advice = "Pass the chain from before that stage: the loader batches and prefetches, and takes .map() itself."
    else:
        advice = "Use only filter, sample, seed, shuffle, repeat, slices, map, random_map and gr.recipes.mix."
    raise ConfigError(
        f"from_dataset cannot shard or resume through the stage {stage}, which is Grain's own and works one element at "
        f"a time. {advice} As it stands, the dataset still works as plain Grain."
    )
