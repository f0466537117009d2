"""A loader's state as one item of an Orbax checkpoint, restorable on any number of processes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import orbax.checkpoint as ocp

from grain_robot.errors import ConfigError
from grain_robot.loading.iterator import LoaderIterator

__all__ = ["restore_args", "save_args"]


class _StateHandler(ocp.JsonCheckpointHandler):
    """One JSON file for all processes, which `ocp.args.JsonRestore` reads as well."""

    def restore(self, directory: Any, args: Any = None) -> Any:
        state = super().restore(directory, args=ocp.args.JsonRestore())
        if isinstance(args, _Restore):
            args.item.set_state(state)
        return state


@ocp.args.register_with_handler(_StateHandler, for_save=True)
@dataclasses.dataclass
class _Save(ocp.args.CheckpointArgs):
    item: Any


@ocp.args.register_with_handler(_StateHandler, for_restore=True)
@dataclasses.dataclass
class _Restore(ocp.args.CheckpointArgs):
    item: Any


def _checked(it: Any) -> LoaderIterator:
    if not isinstance(it, LoaderIterator):
        raise ConfigError(f"Expected the iterator that the loop reads, it = iter(loader), not {it!r}.")
    return it


def save_args(
    it: LoaderIterator, *, after: Mapping[str, Any] | None = None, before: Mapping[str, Any] | None = None
) -> Any:
    """The iterator's state at this moment, as an item of `ocp.args.Composite`.

    If the loop has fetched a batch that it has not trained on, pass it as `before`, or the last one trained on as
    `after`.

    Example:
        items = {"model": ocp.args.StandardSave(model), "data": gr.checkpoint.save_args(it)}
        manager.save(step, args=ocp.args.Composite(**items))
    """
    return _Save(_checked(it).get_state(after=after, before=before))


def restore_args(it: LoaderIterator) -> Any:
    """An item of `ocp.args.Composite` that moves the iterator to the saved state as it is restored.

    Example:
        manager.restore(step, args=ocp.args.Composite(data=gr.checkpoint.restore_args(it)))
    """
    return _Restore(_checked(it))
