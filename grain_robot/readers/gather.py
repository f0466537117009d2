"""The rows that one key of a batch needs, as a value that can be read now or, for images, later."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot import threads
from grain_robot.codecs.resize import Resize
from grain_robot.core.corrections import Correction
from grain_robot.core.field import Field, computed_field, holds_pictures
from grain_robot.core.ids import holds_ids
from grain_robot.core.spec import check_size
from grain_robot.errors import ConfigError
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.column import Column
from grain_robot.sources.timed.moments import Moments, column_at


def batchable_field(source: EpisodeSource, name: str, resize: Resize | None = None) -> Field:
    """What one step of a field is in a batch."""
    field = source._column_of(name).field
    if field.kind == "ragged" and holds_pictures(field):
        if resize is None:
            raise ConfigError(
                f"{source.source_info.name}: the size of {name!r} varies by step, so it cannot be batched as it is. "
                "Give it an image_size."
            )
    elif field.kind == "ragged":
        raise ConfigError(
            f"{source.source_info.name}: {name!r} is {field}. Its size varies by step, so it cannot be batched; "
            "read it with source.episode(), or derive a field of fixed size from it."
        )
    if resize and not holds_pictures(field):
        raise ConfigError(f"{source.source_info.name}: image_size is for images, and {name!r} is {field}.")
    return computed_field(resize.output_shape(field.shape), field.dtype, "image") if resize else field


def resize_corrections(source: EpisodeSource, names: Sequence[str], resize: Resize | None) -> list[Correction]:
    """Tells of the masks among these fields that were blended. Without `resize`, any size may be asked for."""
    for name in names:
        field = source._column_of(name).field
        if field.kind != "image" or not holds_ids(name, field):
            continue
        if field.shape[2] == 1 and field.dtype != np.uint8 and (resize is None or resize.mode != "lanczos"):
            continue  # Like a depth image, it has always got the nearest pixel.
        if resize is None or tuple(part.stop - part.start for part in resize.content(field.shape)) != field.shape[:2]:
            return [Correction("nearest_ids", f"image_size takes the nearest pixel of {name!r}, which holds ids.")]
    return []


@dataclasses.dataclass(frozen=True, eq=False)
class Wanted:
    """Stands for an array `[*rows.shape, ...]` from the field `names[choices]`, with `fill` where the choice is -1.

    Without choices, all rows come from the first field. All the fields have the shape and type of `field`. With
    `moments`, which have the shape of `rows`, the values are those at these moments after the rows.
    """

    source: EpisodeSource
    field: Field
    names: Sequence[str]
    rows: np.ndarray
    choices: np.ndarray | None = None
    resize: Resize | None = None
    fill: object = 0
    moments: Moments | None = None

    def __post_init__(self) -> None:
        check_size(self.shape, self.field.dtype)

    @property
    def step_shape(self) -> tuple[int, ...]:
        return self.resize.output_shape(self.field.shape) if self.resize else self.field.shape

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.rows.shape, *self.step_shape)

    def __getitem__(self, index: Any) -> "Wanted":
        """Indexes the axes of `rows`."""
        choices = None if self.choices is None else self.choices[index]
        moments = None if self.moments is None else self.moments[index]
        return Wanted(self.source, self.field, self.names, self.rows[index], choices, self.resize, self.fill, moments)

    def only_in(self, samples: np.ndarray) -> "Wanted":
        """The same array with `fill` in the samples whose flag is False."""
        if samples.all():
            return self
        is_kept = np.broadcast_to(samples.reshape(-1, *[1] * (self.rows.ndim - 1)), self.rows.shape)
        return dataclasses.replace(self, choices=np.where(is_kept, 0 if self.choices is None else self.choices, -1))

    def allocated(self) -> tuple[np.ndarray, list[tuple[str, np.ndarray]]]:
        """A flat array that has only its `fill` so far, and for each field the slots that it is to give."""
        out = threads.empty((self.rows.size, *self.step_shape), self.field.dtype)
        if self.choices is None:
            return out, [(self.names[0], np.arange(self.rows.size))]
        chosen = self.choices.ravel()
        out[chosen < 0] = "" if self.field.kind == "text" else self.fill
        return out, [(name, np.flatnonzero(chosen == number)) for number, name in enumerate(self.names)]

    def read(self) -> np.ndarray:
        """Reads numbers or text. Images go through `readers.frames`."""
        rows = self.rows.ravel()
        if self.choices is None and self.moments is None:
            return self.source._read_by_column(self.names[0], rows).reshape(self.shape)
        out, slots_of_fields = self.allocated()
        for name, slots in slots_of_fields:
            if self.moments is None or not len(slots):
                out[slots] = self.source._read_by_column(name, rows[slots])
                continue
            with self.source._wording_faults(name, rows[slots]):
                out[slots] = self.at_moments(name, slots).read(np.arange(len(slots)))
        return out.reshape(self.shape)

    def at_moments(self, name: str, slots: np.ndarray) -> Column:
        """A column with one row for each of these slots. Raises RowFault."""
        assert self.moments is not None
        return column_at(self.source._readable_column(name), self.rows.ravel()[slots], self.moments.flat()[slots])


def read_numbers(found: Mapping[str, np.ndarray | Wanted]) -> tuple[dict[str, Any], dict[str, Wanted]]:
    """Reads the wanted numbers and text. Returns all the keys, and apart from them the images that are still wanted."""
    arrays: dict[str, Any] = dict(found)
    pending = {}
    for key, value in found.items():
        if isinstance(value, Wanted) and holds_pictures(value.field):
            pending[key] = value
        elif isinstance(value, Wanted):
            arrays[key] = value.read()
    return arrays, pending
