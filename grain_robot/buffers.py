"""Memory for large batch arrays, used again once nothing refers to it.

New pages cost the kernel a fault and a wipe each, which is a tenth or more of a JPEG batch's time.
"""

import collections
import weakref

import numpy as np

_SMALLEST = 1 << 20
_MOST_IDLE = 4
_ALIGNMENT = 64  # JAX on a CPU then takes the array without a copy.


class Buffers:
    def __init__(self) -> None:
        self._idle: collections.deque[np.ndarray] = collections.deque(maxlen=_MOST_IDLE)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = int(np.prod(shape)) * dtype.itemsize
        if size < _SMALLEST or dtype.hasobject:
            return np.empty(shape, dtype)
        block = self._take(size + _ALIGNMENT)
        # Because `root` is made from a memoryview, NumPy makes it the base of all its views. The finalizer therefore
        # runs only after the last view has gone, along with any JAX array or tensor that shares its memory.
        root = np.frombuffer(block.data, np.uint8, size, -block.ctypes.data % _ALIGNMENT)
        weakref.finalize(root, _give_back, weakref.ref(self), block)
        return root.view(dtype).reshape(shape)

    def _take(self, size: int) -> np.ndarray:
        for _ in range(len(self._idle)):
            try:
                block = self._idle.popleft()
            except IndexError:  # Another thread was quicker.
                break
            if size <= len(block) <= size * 5 // 4:
                return block
            self._idle.append(block)
        return np.empty(size, np.uint8)


def _give_back(owner: weakref.ref[Buffers], block: np.ndarray) -> None:
    if (buffers := owner()) is not None:
        buffers._idle.append(block)
