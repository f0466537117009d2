import jax
import numpy as np
import pytest

from grain_robot.buffers import Buffers

SHAPE, BYTE = (4, 512, 1024), np.dtype("u1")


@pytest.mark.parametrize("keep", [lambda x: x[1:, ::2].T[0], memoryview, jax.device_put])
def test_memory_is_used_again_only_when_nothing_refers_to_it(keep):
    buffers = Buffers()
    first = buffers.empty(SHAPE, BYTE)
    first[...] = 1
    kept = keep(first)
    del first
    second = buffers.empty(SHAPE, BYTE)
    second[...] = 2
    assert (np.asarray(kept) == 1).all()
    del second
    assert (buffers.empty(SHAPE, BYTE) == 2).all()
