"""`make_loader` and `make_dataset`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import grain
import jax
import numpy as np
from ml_collections import ConfigDict

from grain_robot import arguments
from grain_robot.core.tree import nest
from grain_robot.errors import ConfigError
from grain_robot.loading.automatic_cache import AutomaticCache
from grain_robot.loading.build import batch_size_of, checked_pipeline
from grain_robot.loading.iterator import LoaderIterator
from grain_robot.loading.mapped import map_batches
from grain_robot.loading.placement import DevicePlacement, HostPlacement, require_one_process
from grain_robot.loading.producer import BatchProducer
from grain_robot.loading.run import Run
from grain_robot.recipes.chain import Chain


def make_loader(
    config: ConfigDict,
    sharding: jax.sharding.Sharding | None = None,
    host_index: int = 0,
    host_count: int | None = None,
) -> "Loader":
    """Opens a config's datasets, and makes a loader of its batches.

    A wrong setting, key or argument is an error here, not at the first batch.

    Args:
        config: A config from a preset in `gr.configs`. Changing it afterwards does not change this loader.
        sharding: With a sharding, every array of a batch is a global `jax.Array`, and each process reads only the
            samples that its devices hold. With None, batches are NumPy arrays.
        host_index: Without a sharding, the number of this host. It gets that one of `host_count` equal parts of each
            batch.
        host_count: Without a sharding, the number of hosts that share each batch. A distributed run must give it, or a
            sharding over all its hosts. With 1, this process gets whole batches even there.

    Returns:
        A `grain.IterDataset` of nested dicts of arrays. Its iterator can be saved and restored.

    Example:
        ```python
        import jax

        config = gr.configs.chunks("data/bridge", {"observation/image_0": 0, "action": range(4)})
        config.num_epochs = 1
        mesh = jax.sharding.Mesh(jax.devices(), ("data",))
        for batch in gr.make_loader(config, jax.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))):
            assert batch["action"].shape == (32, 4, 7)
        ```
    """
    assumes_one_host = host_count is None and getattr(sharding, "is_fully_addressable", True)
    count = 1 if host_count is None else host_count
    if sharding is None:
        return Loader(config, lambda size: HostPlacement(size, host_index, count), assumes_one_host)
    if (host_index, count) != (0, 1):
        raise ConfigError("Give a sharding or host_index and host_count, not both: the sharding decides the slots.")
    return Loader(config, lambda size: DevicePlacement(size, sharding), assumes_one_host)


def make_dataset(config: ConfigDict) -> Chain:
    """Opens a config's datasets, and gives the stream of its loader as single samples.

    Args:
        config: A config from a preset in `gr.configs`.

    Returns:
        A `grain.MapDataset` of nested dicts, which is the chain of Grain operators that the config stands for.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        assert gr.make_dataset(config)[1_000_000]["action"].shape == (4, 7)
        ```
    """
    pipeline = checked_pipeline(config)
    return Chain(pipeline, seed=pipeline.seeds.first)


class Loader(grain.IterDataset):
    """A `grain.IterDataset` of batches, as `gr.make_loader` returns it.

    `iter(loader)` starts a new iterator at the first batch. `len(loader)` is the number of batches in a finite run.

    Example:
        ```python
        loader = gr.make_loader(gr.configs.chunks("data/bridge", {"action": range(4)}))
        with iter(loader) as it:
            assert (next(it)["action"] == loader.batch(0)["action"]).all()
        ```
    """

    def __init__(
        self, config: ConfigDict, placement: Callable[[int], HostPlacement | DevicePlacement], assumes_one_host: bool
    ) -> None:
        """`placement` gets the batch size. `assumes_one_host` says that the user has not said how hosts share it."""
        super().__init__()
        self._assumes_one_host = assumes_one_host
        self._check_hosts()
        run = Run.start(config)
        self._producer = BatchProducer(run, placement(batch_size_of(config)))
        self._automatic_cache = AutomaticCache(run.pipeline)

    def _follow(self, run: Run) -> None:
        """Takes over what one of its iterators has taken in, so that `batch` gives that one's batches."""
        self._producer = self._producer.following(run)

    def _check_hosts(self) -> None:
        """A run may become distributed after its loader was made, so this is asked again before reading."""
        if self._assumes_one_host:
            require_one_process()

    @property
    def num_batches(self) -> int | None:
        """The number of batches in a finite run, which is the same on all hosts. It is None for an endless run."""
        return None if self._producer.end is None else len(self._producer.starts(0))

    def __len__(self) -> int:
        if self.num_batches is None:
            raise TypeError("An endless loader has no len(). Set config.num_epochs to make it finite.")
        return self.num_batches

    def __bool__(self) -> bool:
        return True  # Without this, Python would ask an endless loader for its length.

    @property
    def element_spec(self) -> dict[str, Any]:
        """A nested dict that has a `jax.ShapeDtypeStruct` for each array of a batch, with the sharding if there is one.

        Pass it to `jax.jit(train_step).lower` to compile before the first batch. No data is read for it, unless a plain
        function among the transforms must be tried on one sample.

        Example:
            ```python
            loader = gr.make_loader(gr.configs.chunks("data/bridge", {"action": range(4)}))
            assert loader.element_spec["action"].shape == (32, 4, 7)
            ```
        """
        return nest(self._producer.placement.describe(self._producer.pipeline.spec))

    @property
    def _element_spec(self) -> dict[str, Any]:
        return self.element_spec

    def batch(self, n: int) -> dict[str, Any]:
        """Reads any one batch directly, without those before it. For what Grain calls `batch`, use `stack`.

        Args:
            n: The number of the batch, counted from 0. It starts at position `n * batch_size` of the stream.

        Returns:
            The batch that an iterator would give, as a nested dict. That includes what the latest `refresh`, `apply` or
                `set_state` of an iterator has taken in.

        Example:
            ```python
            loader = gr.make_loader(gr.configs.chunks("data/bridge", {"action": range(4)}))
            batch = loader.batch(1_000_000)
            ```
        """
        self._check_hosts()
        starts = self._producer.starts(0)
        if not 0 <= operator.index(n) < len(starts):
            raise _NoSuchBatchError(f"There is no batch {n}: this run has batches 0 to {len(starts) - 1}.")
        return self._producer.batch_at(starts[n])

    def stack(self, count: int, *, drop_remainder: bool = False) -> grain.IterDataset:
        """Stacks several batches on a new first axis, such as to accumulate gradients.

        Args:
            count: The number of batches in a stack.
            drop_remainder: Whether to drop the last stack of a finite run if it is short.

        Returns:
            A `grain.IterDataset` in which each array is `[count, B, ...]`.

        Example:
            ```python
            loader = gr.make_loader(gr.configs.chunks("data/bridge", {"action": range(4)}))
            assert next(iter(loader.stack(2)))["action"].shape == (2, 32, 4, 7)
            ```
        """
        return super().batch(arguments.integer("count", count, 1), drop_remainder=drop_remainder, batch_fn=_stacked)

    def map(self, transform: Any) -> grain.IterDataset:
        """Changes each whole batch after it has been loaded, as Grain's `map` does.

        Args:
            transform: A function of a nested batch, or a transform.

        Returns:
            A `grain.IterDataset` of the results. `gr.checkpoint` can save its iterator.

        Example:
            ```python
            loader = gr.make_loader(gr.configs.chunks("data/bridge", {"action": range(4)}))
            actions = next(iter(loader.map(lambda batch: batch["action"])))
            ```
        """
        return map_batches(self, lambda: self._producer.pipeline.spec, transform)

    def __iter__(self) -> LoaderIterator:
        self._check_hosts()
        return LoaderIterator(
            self._producer.with_caches_of(self._automatic_cache.pipeline_of_a_new_loop()), self._follow
        )

    def __repr__(self) -> str:
        return repr(self._producer)

    __str__ = __repr__


def _stacked(batches: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: (jax.numpy if isinstance(leaves[0], jax.Array) else np).stack(leaves), *batches)


class _NoSuchBatchError(ConfigError, IndexError):
    pass
