"""Batches as PyTorch tensors, for one process or for all of `torch.distributed`."""

import logging
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from grain_robot import arguments
from grain_robot.errors import ConfigError

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from grain_robot.loading.iterator import LoaderIterator

__all__ = ["make_loader"]

_log = logging.getLogger("grain_robot")


def make_loader(
    config: "ConfigDict", *, pin_memory: bool = False, rank: int | None = None, world_size: int | None = None
) -> "TorchLoader":
    """Makes a loader that takes the place of a `torch.utils.data.DataLoader`.

    Args:
        config: A config from a preset in `gr.configs`. Its `batch_size` is that of all ranks together.
        pin_memory: Copies each batch into pinned memory in the background, for faster transfers to a GPU. Without it,
            the tensors share the memory that the batch was decoded into.
        rank: Which share of each batch this process gets. None takes it from `torch.distributed`, or is 0 outside it.
        world_size: The number of shares, which must be given together with `rank`. Give both if several processes must
            get the same samples, as in tensor parallelism.

    Returns:
        An iterable of nested dicts of tensors, with lists for text. It has `len`, `state_dict` and `load_state_dict`.

    Example:
        ```python
        loader = gr.integrations.torch.make_loader(gr.configs.lerobot("data/lerobot"))
        for batch in loader:
            loss = model(batch["action"].cuda())
        ```
    """
    try:
        import torch
    except ImportError as error:
        raise ConfigError(f"This needs PyTorch, which cannot be imported ({error}). Install it first.") from error
    if (rank is None) != (world_size is None):
        raise ConfigError("Give both rank and world_size, or neither.")
    if rank is None or world_size is None:
        rank, world_size = _place_in_the_group(torch.distributed)
    pins = arguments.flag("pin_memory", pin_memory)
    if pins and not torch.cuda.is_available():
        _log.warning("pin_memory has no effect, because PyTorch finds no GPU.")
        pins = False
    return TorchLoader(config, rank, world_size, torch.cuda.current_device() if pins else None)


def _place_in_the_group(distributed: Any) -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if os.environ.get("WORLD_SIZE", "1") not in ("", "1"):  # Every process would train on the same samples.
        raise ConfigError(
            "WORLD_SIZE is set, but torch.distributed is not initialised. Call init_process_group before make_loader, "
            "or give rank and world_size."
        )
    return 0, 1


class TorchLoader:
    """The loader that `make_loader` returns. Iterating over it gives nested dicts of tensors.

    Each `for` loop starts at the first batch, or at the state that was loaded just before it. A second loop therefore
    repeats the first one's order. To train for several epochs, set the config's `num_epochs` and loop once.
    """

    def __init__(self, config: "ConfigDict", rank: int, world_size: int, pinned_for: int | None) -> None:
        from grain_robot.integrations._torch_tensors import TensorPlacement
        from grain_robot.loading.loader import Loader

        self._loader = Loader(config, lambda size: TensorPlacement(size, rank, world_size, pinned_for))
        self._iterator: LoaderIterator = iter(self._loader)
        self._start = 0  # The position at which the next loop begins.

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._iterator = iter(self._loader)
        self._iterator.seek(position=self._start)
        return _Batches(self, self._iterator)

    def __len__(self) -> int:
        """The number of batches in a finite run, which is the same for every rank."""
        return len(self._loader)

    def __bool__(self) -> bool:
        return True  # Or Python would ask an endless loader for its length.

    def state_dict(self) -> dict[str, Any]:
        """Returns the state from which a run continues with the first batch that has not been delivered.

        If there are several loops, it is the state of the one that began or took a batch last.

        Returns:
            A small dict of plain JSON values, which is equal on all ranks.

        Example:
            ```python
            torch.save({"model": model.state_dict(), "data": loader.state_dict()}, "checkpoint.pt")
            ```
        """
        return self._iterator.get_state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next loop continue from a state, with any batch size or number of ranks.

        Args:
            state_dict: A state from `state_dict`, or from an iterator of `gr.make_loader`. The state of another stream
                raises `gr.StateError`.

        Example:
            ```python
            loader.load_state_dict(torch.load("checkpoint.pt")["data"])
            ```
        """
        self._iterator.set_state(state_dict)
        self._start = self._iterator.get_state()["position"]

    def close(self) -> None:
        """Ends the loader's threads and worker processes. Its state can still be read afterwards.

        Example:
            ```python
            loader.close()
            ```
        """
        self._iterator.close()

    def __repr__(self) -> str:
        return repr(self._loader)


class _Batches:
    """The iterator of one loop. Unlike a generator, it can go on after a read has failed."""

    def __init__(self, loader: TorchLoader, iterator: "LoaderIterator") -> None:
        self._loader, self._iterator = loader, iterator

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> dict[str, Any]:
        # A loaded state is used up here and not in `__iter__`, which frameworks may call twice before the first batch.
        self._loader._start = 0
        self._loader._iterator = self._iterator  # The state is that of the loop that took the last batch.
        return next(self._iterator)
