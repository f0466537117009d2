"""One tracked object for each frame of a window, as MineStudio's segmentation reader gives it."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from grain_robot import threads
from grain_robot.core.field import Field
from grain_robot.core.randomness import keyed
from grain_robot.core.spec import FLAG, Spec, check_size
from grain_robot.recipes import Anchors, KeySpec, Mask, Plan, Reader
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.column import RowFault

_GRID = (360, 640)  # Masks and points are stored on this grid, whatever the video's size.
_FIELD = "segmentation"


def decode_mask(runs: str, size: tuple[int, int]) -> np.ndarray:
    """A mask of `size` from pairs of start, counted from 1, and length. Raises ValueError on damage."""
    numbers = [int(word) for word in runs.split()]
    grid = np.zeros(_GRID[0] * _GRID[1], np.uint8)
    if len(numbers) % 2:
        raise ValueError("a run-length mask has an odd count of numbers")
    for start, length in zip(numbers[::2], numbers[1::2], strict=True):
        if start < 1 or length < 0 or start - 1 + length > len(grid):
            raise ValueError(f"the run ({start}, {length}) lies outside the {_GRID[0]}x{_GRID[1]} mask")
        grid[start - 1 : start - 1 + length] = 1
    rows, columns = (np.arange(target) * stored // target for stored, target in zip(_GRID, size, strict=True))
    return grid.reshape(_GRID)[rows][:, columns]


def _objects_in(text: str) -> list[dict[str, Any]]:
    objects = json.loads(text)
    if not isinstance(objects, list) or not all(isinstance(thing, dict) for thing in objects):
        raise ValueError("the frame is not a list of objects")
    return objects


def _event_of(key: Any) -> str:
    if not isinstance(key, list | str) or not key or not isinstance(key[-1], str):
        raise ValueError(f"the key {key!r:.40} does not end with an event")
    return key[-1].replace("minecraft.", "")


@dataclasses.dataclass(frozen=True)
class Segmentation(Reader):
    offsets: Sequence[int]
    size: tuple[int, int]
    masks: Sequence[str]
    chunk_sizes: np.ndarray  # by episode
    event: str | None = None  # Follow only objects of this event, instead of drawing one.

    def _fields_read(self) -> Sequence[str]:
        return [_FIELD]

    def bind(self, anchors: Anchors, source: EpisodeSource) -> tuple[Reader, Spec]:
        source._column_of(_FIELD)
        fields = {
            "obj_id": Field((), np.int64),
            "obj_mask": Field(self.size, np.uint8),
            "event": Field((), str),
            "point": Field((2,), np.float64),
            "frame_id": Field((), np.int64),
            "frame_range": Field((2,), np.int64),
        }
        steps = len(self.offsets)
        masks = tuple(map(Mask, self.masks))
        spec = {f"{_FIELD}/{name}": KeySpec(field, steps, masks) for name, field in fields.items()}
        return self, spec | dict.fromkeys(self.masks, KeySpec(FLAG, steps))

    def read(self, plan: Plan) -> dict[str, np.ndarray]:
        steps = plan.steps[:, None] + np.array(self.offsets)
        real = (steps >= 0) & (steps < plan.lengths[:, None])
        check_size((*steps.shape, *self.size), np.dtype(np.uint8))
        out = {
            "obj_id": np.full(steps.shape, -1),
            "obj_mask": np.zeros((*steps.shape, *self.size), np.uint8),
            "event": np.full(steps.shape, "", object),
            "point": np.full((*steps.shape, 2), -1.0),
            "frame_id": np.full(steps.shape, -1),
            "frame_range": np.full((*steps.shape, 2), -1),
        }
        keys = plan.keys.fold("object")._values
        first_rows = plan._first_rows
        lengths = plan.lengths

        def work(i: int) -> None:
            slots = {int(steps[i, slot]): slot for slot in np.flatnonzero(real[i]).tolist()}
            chunk = self.chunk_sizes[plan.episodes[i]]
            # The walk goes backwards from the end of the last chunk that the window touches.
            walk = np.arange(min(slots), min((max(slots) // chunk + 1) * chunk, lengths[i]))[::-1]
            frames = plan._source._read_by_column(_FIELD, first_rows[i] + walk)
            followed = None
            for step, text, draw in zip(walk.tolist(), frames, keyed(keys[i], walk).tolist(), strict=True):
                try:
                    found = self._choose(_objects_in(text), followed, draw)
                    followed = found["key"] if found else followed
                    if found and step in slots:
                        for key, value in self._outputs(found).items():
                            out[key][i, slots[step]] = value
                except (ValueError, KeyError, OverflowError) as error:
                    row = np.array([first_rows[i] + step])
                    with plan._source._wording_faults(_FIELD, row):
                        raise RowFault(0, None, error) from error

        threads.for_each(work, np.flatnonzero(real.any(axis=1)).tolist())
        return {f"{_FIELD}/{key}": value for key, value in out.items()} | {key: real.copy() for key in self.masks}

    def _choose(self, objects: list[dict[str, Any]], followed: object, draw: int) -> dict[str, Any] | None:
        candidates = [thing for thing in objects if thing["key"] == followed]
        if not candidates and self.event is not None:
            candidates = [thing for thing in objects if _event_of(thing["key"]) == self.event][:1]
        elif not candidates:
            candidates = objects
        return candidates[draw % len(candidates)] if candidates else None

    def _outputs(self, found: dict[str, Any]) -> dict[str, Any]:
        numbers = [found["obj_id"], found["frame_id"], found["frame_range"], found["point"] or 0]
        are_numbers = all(np.asarray(value).dtype.kind in "biuf" for value in numbers)
        if not are_numbers or not isinstance(found["rle_mask"], str):
            raise ValueError("an object's mask is not text, or its id, frames or point are not numbers")
        return {
            "obj_id": 3 if found["obj_id"] == 1 else found["obj_id"],
            "obj_mask": decode_mask(found["rle_mask"], self.size),
            "event": found["event"],
            "point": -1 if found["point"] is None else np.divide(found["point"], _GRID),
            "frame_id": found["frame_id"],
            "frame_range": found["frame_range"],
        }
