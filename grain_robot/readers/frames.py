"""From the images that a batch wants to their pixels: only the bytes needed, and each frame decoded once."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from grain_robot.codecs.resize import Resize
from grain_robot.codecs.sink import AnySizeSink, FrameSink
from grain_robot.core.field import Field
from grain_robot.core.ids import resize_for
from grain_robot.core.tree import Flat
from grain_robot.readers.gather import Wanted
from grain_robot.sources import frames, together
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.timed.moments import first_alike

# Gives the pixels of each image key. The keys are of one source, and share the decoding of a frame that several show.
Pixels: TypeAlias = Callable[[Mapping[str, Wanted]], Flat]
Paint: TypeAlias = Callable[[tuple[int, ...], np.dtype], np.ndarray]


class Camera(NamedTuple):
    source: EpisodeSource
    name: str
    resize: Resize | None


FillOf: TypeAlias = Callable[[Camera], frames.Fill]


class _Frames(NamedTuple):
    rows: np.ndarray
    out: np.ndarray
    slots: np.ndarray  # The frame of `rows[i]` goes to `out[slots[i]]`.


class _Distinct:
    """The distinct rows among the frames that are asked of one camera, and a sink for those."""

    def __init__(self, field: Field, resize: Resize | None, asked: Sequence[_Frames]) -> None:
        self._places: list[np.ndarray] = []
        for _, out, slots in asked:
            self._places += [out[slot] for slot in slots.tolist()]
            if resize and field.kind != "ragged":
                resize.clear_borders(field.shape, out, slice(None) if len(slots) == len(out) else slots)
        rows = np.concatenate([some.rows for some in asked])
        self.rows, firsts, inverse = np.unique(rows, return_index=True, return_inverse=True)
        self._originals = firsts[inverse].tolist()
        places = [self._places[first] for first in firsts.tolist()]
        self.sink: FrameSink
        if resize and field.kind == "ragged":
            self.sink = AnySizeSink(field.shape[2], field.dtype, places, resize)
        elif not resize and len(asked) == 1 and len(rows) == len(asked[0].out):
            self.sink = _ArraySink(places, asked[0].out, firsts, inverse)
        else:
            self.sink = FrameSink(field.shape, field.dtype, places, resize)

    def copy_repeats(self) -> None:
        """Once the sink is full, this fills the places whose row was asked for more than once."""
        for place, original in enumerate(self._originals):
            if place != original:
                self._places[place][...] = self._places[original]


class _ArraySink(FrameSink):
    """A sink for one whole array at the stored size. Frames that are already decoded fill it in a single copy."""

    def __init__(self, places: list[np.ndarray], out: np.ndarray, slots: np.ndarray, frame_of_slot: np.ndarray) -> None:
        super().__init__(out.shape[1:], out.dtype, places)
        self._out = out
        self._slots = slots
        self._frame_of_slot = frame_of_slot

    def part(self, numbers: Sequence[int]) -> FrameSink:
        return FrameSink(self.shape, self.dtype, [self.places[i] for i in numbers])

    def place_of_run(self, first: int, count: int) -> np.ndarray | None:
        slots = self._slots[first : first + count].tolist()
        return self._out[slots[0] : slots[0] + count] if slots == list(range(slots[0], slots[0] + count)) else None

    def put_all(self, values: np.ndarray, rows: np.ndarray) -> None:
        values.take(rows[self._frame_of_slot], axis=0, out=self._out, mode="clip")  # "raise" would copy twice.


def decoded(pending: Mapping[str, Wanted], fill_of: FillOf = lambda camera: frames.fill) -> Flat:
    """The stored images. A camera's fill gets distinct rows."""
    pixels = {}
    by_camera: dict[Camera, list[_Frames]] = collections.defaultdict(list)
    for key, wanted in pending.items():
        out, slots_of_fields = wanted.allocated()
        pixels[key] = out.reshape(wanted.shape)
        for name, slots in slots_of_fields:
            if not len(slots):
                continue
            camera = Camera(wanted.source, name, wanted.resize and resize_for(name, wanted.field, wanted.resize))
            if wanted.moments is None:
                by_camera[camera].append(_Frames(wanted.rows.ravel()[slots], out, slots))
            else:
                _fill_at_moments(camera, wanted, out, slots, fill_of(camera))
    cameras = []
    for camera, asked in by_camera.items():
        column = camera.source._readable_column(camera.name)
        cameras.append((camera, column, _Distinct(column.field, camera.resize, asked)))
    with together.wanting([(column, distinct.rows) for _, column, distinct in cameras]):
        for camera, column, distinct in cameras:
            with camera.source._wording_faults(camera.name, distinct.rows):
                fill_of(camera)(column, distinct.rows, distinct.sink)
            distinct.copy_repeats()
    return pixels


def _fill_at_moments(camera: Camera, wanted: Wanted, out: np.ndarray, slots: np.ndarray, fill: frames.Fill) -> None:
    step_rows = wanted.rows.ravel()[slots]
    with camera.source._wording_faults(camera.name, step_rows):
        column = wanted.at_moments(camera.name, slots)
    distinct = _Distinct(column.field, camera.resize, [_Frames(first_alike(column, len(slots)), out, slots)])
    with camera.source._wording_faults(camera.name, step_rows[distinct.rows]):
        fill(column, distinct.rows, distinct.sink)
    distinct.copy_repeats()


def all_in_full(pending: Mapping[str, Wanted]) -> dict[str, Wanted]:
    """The same images, of which no JPEG is decoded at half size."""
    return {
        key: wanted if wanted.resize is None else dataclasses.replace(wanted, resize=wanted.resize.in_full())
        for key, wanted in pending.items()
    }


def decoded_in_full(pending: Mapping[str, Wanted]) -> Flat:
    return decoded(all_in_full(pending))


def painted(pending: Mapping[str, Wanted], paint: Paint = np.zeros) -> Flat:
    """Made-up images, black by default, for which nothing is read. A derived image is still computed."""
    derived = {key: wanted for key, wanted in pending.items() if wanted.source._column_of(wanted.names[0]).is_derived()}
    pixels = decoded(derived)
    for key, wanted in pending.items():
        if key not in derived:
            pixels[key] = paint(wanted.shape, wanted.field.dtype)
    return pixels
