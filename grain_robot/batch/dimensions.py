"""Transforms that change which dimensions a key has."""

import dataclasses
import numbers
from collections.abc import Sequence

import numpy as np

from grain_robot import arguments, limits
from grain_robot.batch import masks
from grain_robot.batch.base import Keyed, Writes
from grain_robot.batch.builtin import SpecTransform
from grain_robot.core.spec import Mask, Spec, check_size, spec_of
from grain_robot.core.tree import Flat
from grain_robot.errors import ConfigError, unknown


def with_dimensions(batch: Flat, spec: Spec, key: str) -> np.ndarray:
    """A key's array with dimensions as its last axis. One number a step is one dimension."""
    return batch[key] if spec_of(spec, key).field.shape else batch[key][..., None]


def _in_place(spec: Spec, key: str) -> Writes:
    """A key and the masks of its dimensions are each made from themselves."""
    changed = [key, *(mask.key for mask in spec[key].masks if mask.over == "dimension")]
    return {name: [name] for name in changed}


@dataclasses.dataclass(frozen=True)
class PadDimensions(SpecTransform):
    """Pads the last axis of a key with zeros, so that robots with different numbers of joints fit one batch.

    It adds `dimension_masks/<key>`, a bool array `[B, size]` that is True on the real dimensions. A key with one number
    for each step counts as having one dimension, and gains an axis.

    Args:
        key: The key, or a list of keys.
        size: The number of dimensions after padding. A key that has more is an error.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        config.transforms = (T.PadDimensions("action", 32),)
        assert gr.make_loader(config).batch(0)["action"].shape == (32, 4, 32)
        ```
    """

    key: Keyed
    size: int
    _LISTED = ("key",)

    def __post_init__(self) -> None:
        self._check_lists()
        arguments.integer("PadDimensions' size", self.size, 1, limits.DIMENSIONS)

    def _written(self, spec: Spec) -> Writes:
        return _in_place(spec, self.key)

    def _apply(self, batch: Flat, spec: Spec) -> Flat:
        value = with_dimensions(batch, spec, self.key)
        mask_key = f"dimension_masks/{self.key}"
        if value.dtype.hasobject or value.shape[-1] > self.size:
            raise ConfigError(f"{self} cannot pad {spec[self.key]}; it pads numbers, and never cuts.")
        check_size((*value.shape[:-1], self.size), value.dtype)
        padded = np.zeros((*value.shape[:-1], self.size), value.dtype)
        padded[..., : value.shape[-1]] = value
        mask = np.zeros((len(value), self.size), bool)
        mask[:, : value.shape[-1]] = batch.get(mask_key, True)
        if (is_absent := masks.absent_samples(batch, spec, self.key)) is not None:
            mask[is_absent] = False
        others = {}
        for each in spec[self.key].masks:
            if each.over == "dimension":
                others[each.key] = np.full((*batch[each.key].shape[:-1], self.size), each.true_is_pad)
                others[each.key][..., : batch[each.key].shape[-1]] = batch[each.key]
        return {**batch, **others, self.key: padded, mask_key: mask}

    def _undo(self, prediction: Flat, before: Flat) -> Flat:
        if self.key not in prediction:
            return prediction
        shape = self._input_spec(before)[self.key].field.shape
        return prediction | {self.key: prediction[self.key][..., slice(shape[-1]) if shape else 0]}

    def _meanings(self, spec: Spec) -> Spec:
        mask = Mask(f"dimension_masks/{self.key}", "dimension")
        given = spec[self.key]
        others = (each for each in given.masks if each != mask)
        names = (*given.names, *[""] * (self.size - len(given.names))) if given.names else ()
        return {self.key: dataclasses.replace(given, masks=(mask, *others), names=names)}


@dataclasses.dataclass(frozen=True)
class TakeDimensions(SpecTransform):
    """Keeps only some dimensions of a key's last axis, in the order in which they are listed.

    Args:
        key: The key, or a list of keys.
        columns: The dimensions to keep. Each is a number, which counts from the end if it is negative, or one of the
            dataset's own names for a dimension or a group of dimensions, such as `right_arm`.
            `source.source_info.dimension_names` lists those names.
        fill: The value that `gr.serving` gives the dimensions of an action that were left out. With None, it refuses
            such an action.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        config.transforms = (T.TakeDimensions("action", [0, 1, 2, -1]),)
        assert gr.make_loader(config).batch(0)["action"].shape == (32, 4, 4)
        ```
    """

    key: Keyed
    columns: Sequence[int | str]
    fill: float | None = dataclasses.field(default=None, kw_only=True)
    _LISTED = ("key",)

    def __post_init__(self) -> None:
        self._check_lists()
        columns = tuple(
            each if isinstance(each, str) and each else arguments.integer("A column that is not a name", each, None)
            for each in arguments.as_tuple(self.columns, limits.DIMENSIONS, "TakeDimensions' columns")
        )
        object.__setattr__(self, "columns", columns)
        if not columns:
            raise ConfigError(f"{self} needs at least one column.")
        if not isinstance(self.fill, numbers.Real | None):
            raise ConfigError(f"TakeDimensions' fill must be a number or None, not {self.fill!r}.")

    def _numbers(self, spec: Spec) -> list[int]:
        """The numbers of the columns. A dimension that is named `<group>/<name>` is also found by either part."""
        given = spec_of(spec, self.key)
        found = []
        width = (given.field.shape or (1,))[-1]
        aliases = [{name, *name.split("/", 1)} - {""} for name in given.names]
        for column in self.columns:
            if isinstance(column, int):
                if not -width <= column < width:
                    raise ConfigError(f"{self} finds no column {column} in {self.key!r}, which has {width}.")
                found.append(column % width)
            elif not given.names:
                raise ConfigError(f"{self}: the dataset gives no names to the dimensions of {self.key!r}. Use numbers.")
            elif not (named := [number for number, each in enumerate(aliases) if column in each]):
                raise ConfigError(f"In {self.key!r}: {unknown('dimension', column, set().union(*aliases))}")
            else:
                found += named
        return found

    def _written(self, spec: Spec) -> Writes:
        return _in_place(spec, self.key)

    def _apply(self, batch: Flat, spec: Spec) -> Flat:
        columns = self._numbers(spec)
        of_dimensions = {mask.key: batch[mask.key] for mask in spec[self.key].masks if mask.over == "dimension"}
        whole = {self.key: with_dimensions(batch, spec, self.key), **of_dimensions}
        return batch | {key: value.take(columns, axis=-1) for key, value in whole.items()}

    def _undo(self, prediction: Flat, before: Flat) -> Flat:
        if self.key not in prediction:
            return prediction
        spec = self._input_spec(before)
        taken = prediction[self.key]
        columns = self._numbers(spec)
        shape = spec[self.key].field.shape
        width = shape[-1] if shape else 1
        if len(set(columns)) < width and self.fill is None:
            raise ConfigError(
                f"{self} leaves dimensions of {self.key!r} out, so it has no inverse. Give it fill=, the value that "
                "the robot is to get in those."
            )
        whole = np.full((*taken.shape[:-1], width), self.fill or 0, np.result_type(taken, self.fill or 0))
        whole[..., columns] = taken
        return prediction | {self.key: whole if shape else whole[..., 0]}

    def _meanings(self, spec: Spec) -> Spec:
        given = spec[self.key]
        names = tuple(given.names[number] for number in self._numbers(spec)) if given.names else ()
        return {self.key: dataclasses.replace(given, names=names)}
