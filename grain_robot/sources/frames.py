"""Where a source puts the frames that it decodes: straight into the batch's array."""

import numpy as np

from grain_robot.codecs import images
from grain_robot.codecs.resize import Resize
from grain_robot.core.field import Field


class FrameSink:
    """Takes the `i`-th frame asked for to `out[slots[i]]`, resizing it on the way. Threads may share it."""

    def __init__(self, field: Field, out: np.ndarray, slots: np.ndarray, resize: Resize | None = None) -> None:
        self._field = field
        self._slots = slots.tolist()
        self._out = out[(slice(None), *resize.content(field.shape))] if resize else out
        self._resize = resize
        self._direct = self._out.shape[1:] == field.shape and self._out[:1].flags.c_contiguous

    def put(self, i: int, frame: np.ndarray) -> None:
        if frame.shape != self._field.shape:
            raise ValueError(f"the frame is {frame.shape}, not the declared {self._field.shape}")
        if self._resize:
            self._resize.scale(frame, self._out[self._slots[i]])
        else:
            self._out[self._slots[i]] = frame

    def decode(self, i: int, data: bytes) -> None:
        if self._direct:
            images.decode(data, self._out[self._slots[i]])
        else:
            frame = np.empty(self._field.shape, self._field.dtype)
            images.decode(data, frame)
            self.put(i, frame)
