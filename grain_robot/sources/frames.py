"""Where a source puts the frames that it decodes: straight into the batch's array."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from grain_robot import threads
from grain_robot.codecs import images
from grain_robot.codecs.resize import Resize
from grain_robot.core.field import Field


class Keeper(Protocol):
    """Keeps frames that a source had to decode to reach the ones asked for. Threads may share it."""

    def wants(self, row: int) -> bool: ...

    def keep(self, row: int, frame: np.ndarray) -> None: ...


class FrameSink:
    """Writes the `i`-th frame asked for into the image `places[i]`, resizing it if needed. Threads may share it."""

    keeper: Keeper | None = None

    def __init__(self, field: Field, places: Sequence[np.ndarray] | np.ndarray, resize: Resize | None = None) -> None:
        self._field, self._places, self.resize = field, places, resize
        self._content = resize.content(field.shape) if resize else (slice(None), slice(None))

    def content(self, i: int) -> np.ndarray:
        """The part of the `i`-th image that its frame fills, without the padding."""
        return self._places[i][self._content] if self.resize else self._places[i]

    def part(self, numbers: Sequence[int], keeper: Keeper | None) -> "FrameSink":
        """A sink for only some of the frames."""
        sink = FrameSink(self._field, [self._places[i] for i in numbers], self.resize)
        sink.keeper = keeper
        return sink

    def put(self, i: int, frame: np.ndarray) -> None:
        if frame.shape != self._field.shape:
            raise ValueError(f"the frame is {frame.shape}, not the declared {self._field.shape}")
        self.fill(self.content(i), frame)

    def place_of_run(self, first: int, count: int) -> np.ndarray | None:
        """The one array that these frames fill at their stored size, if there is one. A source may read into it."""
        return None

    def fill(self, out: np.ndarray, frame: np.ndarray) -> None:
        """Copies or resizes a frame into an array that has the shape of `content`."""
        if self.resize:
            self.resize.scale(frame, out)
        else:
            out[...] = frame

    def put_all(self, values: np.ndarray, rows: np.ndarray) -> None:
        """Puts `values[rows[i]]` as frame `i`, for every frame."""

        def work(piece: slice) -> None:
            for i, row in enumerate(rows[piece].tolist(), piece.start):
                self.put(i, values[row])

        threads.for_each(work, threads.pieces(len(rows), 64))

    def decode(self, i: int, data: bytes) -> None:
        place = self.content(i)
        if place.shape == self._field.shape and place.flags.c_contiguous:
            images.decode(data, place)
        else:
            frame = np.empty(self._field.shape, self._field.dtype)
            images.decode(data, frame)
            self.put(i, frame)
