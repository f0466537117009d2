"""Where decoded frames go: straight into their places in a batch."""

import copy
from collections.abc import Sequence

import numpy as np

from grain_robot import threads
from grain_robot.codecs import half_jpeg, images, scratch
from grain_robot.codecs.resize import Resize

_COPIES_A_TASK = 64


class FrameSink:
    """Writes the `i`-th frame asked for into the image `places[i]`, resizing it if needed. Threads may share it."""

    takes_spares = False  # A *spare* is a frame that nobody asked for, but that had to be decoded on the way.

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype,
        places: Sequence[np.ndarray] | np.ndarray,
        resize: Resize | None = None,
    ) -> None:
        """`shape` and `dtype` are those of a frame as it is stored."""
        self.shape = shape
        self.dtype = dtype
        self.places = places
        self.resize = resize
        self._content = resize.content(shape) if resize else (slice(None), slice(None))
        self._detail_for_halving = resize.detail_for_halving(shape, dtype) if resize else 0

    def put(self, i: int, frame: np.ndarray) -> None:
        if frame.shape != self.shape:
            raise ValueError(f"the frame is {frame.shape}, not the declared {self.shape}")
        self.fill(self.content(i), frame)

    def decode(self, i: int, data: bytes, is_bgr: bool = False) -> None:
        """Puts the frame that an image file holds."""
        place = self.content(i)
        if place.shape == self.shape and place.flags.c_contiguous:
            images.decode(data, place, is_bgr)
            return
        frame = None
        if self._detail_for_halving:
            frame = half_jpeg.decode(data, self.shape, is_bgr, self._detail_for_halving)
        if frame is None:
            frame = scratch.frame(self.shape, self.dtype)
            images.decode(data, frame, is_bgr)
        self.fill(place, frame)

    def put_all(self, values: np.ndarray, rows: np.ndarray) -> None:
        """Puts `values[rows[i]]` as frame `i`, for every frame."""

        def put_piece(piece: slice) -> None:
            for i, row in enumerate(rows[piece].tolist(), piece.start):
                self.put(i, values[row])

        threads.for_each(put_piece, threads.pieces(len(rows), _COPIES_A_TASK))

    def place_of_run(self, first: int, count: int) -> np.ndarray | None:
        """The one array that these frames fill at their stored size, if there is one. A format may read into it."""
        return None

    def wants_spare(self, row: int) -> bool:
        return False

    def put_spare(self, row: int, frame: np.ndarray) -> None:
        """Takes the frame of a row for which `wants_spare` is true."""

    def part(self, numbers: Sequence[int]) -> "FrameSink":
        """A sink for only some of the frames."""
        part = copy.copy(self)
        part.places = [self.places[i] for i in numbers]
        return part

    def content(self, i: int) -> np.ndarray:
        """The part of the `i`-th image that its frame fills, without the padding."""
        return self.places[i][self._content] if self.resize else self.places[i]

    def fill(self, out: np.ndarray, frame: np.ndarray) -> None:
        """Copies or resizes a frame into an array that has the shape of `content`."""
        if self.resize:
            self.resize.scale(frame, out)
        else:
            out[...] = frame


class AnySizeSink(FrameSink):
    """Takes frames that each have a size of their own, and resizes them all to one."""

    def __init__(
        self, channels: int, dtype: np.dtype, places: Sequence[np.ndarray] | np.ndarray, resize: Resize
    ) -> None:
        super().__init__((*resize.size, channels), dtype, places, resize)
        self._resize = resize

    def put(self, i: int, frame: np.ndarray) -> None:
        self._sink_for(i, frame.shape[:2]).put(0, frame)

    def decode(self, i: int, data: bytes, is_bgr: bool = False) -> None:
        self._sink_for(i, images.declared_size(data)).decode(0, data, is_bgr)

    def _sink_for(self, i: int, size: tuple[int, ...]) -> FrameSink:
        shape = (*size, self.shape[2])
        self._resize.clear_borders(shape, self.places[i][None], slice(None))
        return FrameSink(shape, self.dtype, [self.places[i]], self._resize)
