"""Keeps the C library from giving a codec's temporary copies back to the kernel after every image."""

import functools

import numpy as np

_LARGEST = 31 << 20  # glibc does not adapt to blocks of 32 MiB or more.


@functools.lru_cache(64)
def keep_freed(size: int) -> None:
    """Lets this many bytes of freed memory be used again. New pages would cost more than the codec's own work.

    glibc keeps up to twice the size of the largest block that it has seen freed. This block's pages are never touched.
    """
    np.empty(min(size, _LARGEST), np.uint8)
