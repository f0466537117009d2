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
from grain_robot.loading.build import batch_size_of, build_chain
from grain_robot.loading.iterator import LoaderIterator
from grain_robot.loading.mapped import map_batches
from grain_robot.loading.placement import DevicePlacement, HostPlacement
from grain_robot.loading.producer import BatchProducer
from grain_robot.loading.stream import Stream
from grain_robot.recipes.chain import Chain


def make_loader(config: ConfigDict, sharding: Any = None, host_index: int = 0, host_count: int = 1) -> "Loader":
    """Batches of a config's stream, as a `grain.IterDataset`.

    Args:
        config: From a preset in `gr.configs`. Changing it afterwards does not change this loader.
        sharding: Makes every leaf a global `jax.Array`. Each process reads only the samples that its devices hold.
        host_index, host_count: Without a sharding, batches are NumPy, and this host gets its run of the samples.

    Example:
        mesh = jax.sharding.Mesh(jax.devices(), ("data",))
        for batch in gr.make_loader(config, jax.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))):
            state = train_step(state, batch)
    """
    if sharding is None:
        return Loader(config, lambda size: HostPlacement(size, host_index, host_count))
    if (host_index, host_count) != (0, 1):
        raise ConfigError("Give a sharding or host_index and host_count, not both: the sharding decides the slots.")
    return Loader(config, lambda size: DevicePlacement(size, sharding))


def make_dataset(config: ConfigDict) -> Chain:
    """The same stream as a `grain.MapDataset` of single samples: the chain that the config stands for.

    Example:
        sample = gr.make_dataset(config)[1_000_000]
    """
    chain = build_chain(config)
    for node in chain._node.every_node():
        node.verify()
    return chain


class Loader(grain.IterDataset):
    def __init__(self, config: ConfigDict, placement: Callable[[int], HostPlacement | DevicePlacement]) -> None:
        """`placement` gets the batch size."""
        super().__init__()
        stream, size = Stream(make_dataset(config)._node), batch_size_of(config)
        self._producer = BatchProducer(config, stream, size, placement(size))

    @property
    def num_batches(self) -> int | None:
        """The batches in a finite run, the same on all hosts. None for an endless one."""
        return None if self._producer.stream.total is None else len(self._producer.starts(0))

    def __len__(self) -> int:
        if self.num_batches is None:
            raise TypeError("An endless loader has no len(). Set config.num_epochs to make it finite.")
        return self.num_batches

    def __bool__(self) -> bool:
        return True  # Or Python would ask an endless loader for its length.

    @property
    def element_spec(self) -> dict[str, Any]:
        """A batch with a `jax.ShapeDtypeStruct` for each array, and with its sharding if there is one.

        It reads no data, unless a plain function among the transforms must be tried on one sample.

        Example:
            step = jax.jit(train_step).lower(params, loader.element_spec).compile()
        """
        return nest(self._producer.placement.describe(self._producer.stream.spec))

    @property
    def _element_spec(self) -> dict[str, Any]:
        return self.element_spec

    def batch(self, n: int) -> dict[str, Any]:
        """Batch `n`, directly: positions `n * batch_size` onwards. What Grain calls `batch` is `stack` here."""
        starts = self._producer.starts(0)
        if not 0 <= operator.index(n) < len(starts):
            raise _NoSuchBatchError(f"There is no batch {n}: this run has batches 0 to {len(starts) - 1}.")
        return self._producer.batch_at(starts[n])

    def stack(self, count: int, *, drop_remainder: bool = False) -> grain.IterDataset:
        """Stacks every `count` batches on a new first axis, such as to accumulate gradients.

        Example:
            for batches in loader.stack(4):  # Each array is [4, B, ...].
                state = train_steps(state, batches)
        """
        return super().batch(arguments.integer("count", count, 1), drop_remainder=drop_remainder, batch_fn=_stacked)

    def map(self, transform: Any) -> grain.IterDataset:
        """Grain's `map`, over whole batches."""
        return map_batches(self, lambda: self._producer.stream.spec, transform)

    def __iter__(self) -> LoaderIterator:
        return LoaderIterator(self._producer)

    def __repr__(self) -> str:
        return repr(self._producer)

    __str__ = __repr__


def _stacked(batches: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: (jax.numpy if isinstance(leaves[0], jax.Array) else np).stack(leaves), *batches)


class _NoSuchBatchError(ConfigError, IndexError):
    pass
