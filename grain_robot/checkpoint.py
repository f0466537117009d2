"""Saves a loader's state as one item of an Orbax checkpoint, which can be restored on any number of processes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import grain
import orbax.checkpoint as ocp

from grain_robot.errors import ConfigError
from grain_robot.loading.iterator import LoaderIterator

__all__ = ["restore_args", "save_args"]


class _StateHandler(ocp.JsonCheckpointHandler):
    """One JSON file for all processes. Checkpoints of the first release name this class, so it keeps its name."""

    def __init__(self) -> None:
        super().__init__()
        # A checkpoint records this name. With Orbax's own, a program that never imports us can restore all of it.
        self.typestr = ocp.JsonCheckpointHandler.typestr

    def restore(self, directory: Any, args: Any = None) -> Any:
        state = super().restore(directory, args=ocp.args.JsonRestore())
        if isinstance(args, _Restore) and args.item is not None:
            args.item.set_state(state)
        return state


@ocp.args.register_with_handler(_StateHandler, for_save=True)
@dataclasses.dataclass
class _Save(ocp.args.CheckpointArgs):
    item: Any


@ocp.args.register_with_handler(_StateHandler, for_restore=True)
@dataclasses.dataclass
class _Restore(ocp.args.CheckpointArgs):
    item: Any = None  # Orbax makes one without arguments for a plain `manager.restore(step)`.


def _holds_a_position(state: Any) -> bool:
    """Whether this is a loader's state, or that of a Grain iterator over a loader."""
    if isinstance(state, Mapping):
        return {"position", "datasets"} <= state.keys() or _holds_a_position(list(state.values()))
    return isinstance(state, list | tuple) and any(map(_holds_a_position, state))


def _checked(it: Any) -> grain.DatasetIterator:
    if not isinstance(it, LoaderIterator) and not (
        isinstance(it, grain.DatasetIterator) and _holds_a_position(it.get_state())
    ):
        raise ConfigError(
            f"Expected the iterator that the loop reads, it = iter(loader) or iter(loader.map(f)), not {it!r}. For a "
            "chain, make a loader with gr.make_loader(gr.configs.from_dataset(chain))."
        )
    return it


def _loader_iterator_under(it: grain.DatasetIterator) -> LoaderIterator:
    """The loader's own iterator, if every stage after it only maps its batches."""
    inner = it
    while not isinstance(inner, LoaderIterator) and len(inner._parents) == 1:
        (inner,) = inner._parents
    if not isinstance(inner, LoaderIterator) or (inner is not it and it.get_state() != inner.get_state()):
        raise ConfigError(f"after= and before= need the iterator of a loader or of loader.map(f), not {it!r}.")
    return inner


def save_args(
    it: grain.DatasetIterator, *, after: Mapping[str, Any] | None = None, before: Mapping[str, Any] | None = None
) -> ocp.args.CheckpointArgs:
    """Takes the iterator's state at this moment, for Orbax to save.

    If the loop has fetched a batch that it has not trained on yet, pass that batch as `before`, or the last one that it
    trained on as `after`.

    Args:
        it: The iterator of a loader, or of Grain operations on a loader, such as `iter(loader.map(f))`.
        after: A recent batch. The restored run goes on with the batch after it.
        before: A recent batch. The restored run goes on with this batch.

    Returns:
        An item for `ocp.args.Composite`.

    Example:
        ```python
        import os
        import orbax.checkpoint as ocp

        it = iter(gr.make_loader(gr.configs.chunks("data/bridge", {"action": range(4)})))
        with ocp.CheckpointManager(os.path.abspath("checkpoints")) as manager:
            manager.save(0, args=ocp.args.Composite(data=gr.checkpoint.save_args(it)))
        ```
    """
    if after is None and before is None:
        return _Save(_checked(it).get_state())
    return _Save(_loader_iterator_under(_checked(it)).get_state(after=after, before=before))


def restore_args(it: grain.DatasetIterator) -> ocp.args.CheckpointArgs:
    """Has Orbax move the iterator to the saved state when it restores a checkpoint.

    Args:
        it: The iterator to move. Its batch size and number of hosts may differ from those of the run that was saved.

    Returns:
        An item for `ocp.args.Composite`.

    Example:
        ```python
        import os
        import orbax.checkpoint as ocp

        it = iter(gr.make_loader(gr.configs.chunks("data/bridge", {"action": range(4)})))
        with ocp.CheckpointManager(os.path.abspath("checkpoints")) as manager:
            manager.save(0, args=ocp.args.Composite(data=gr.checkpoint.save_args(it)))
            manager.wait_until_finished()
            manager.restore(0, args=ocp.args.Composite(data=gr.checkpoint.restore_args(it)))
        ```
    """
    return _Restore(_checked(it))
