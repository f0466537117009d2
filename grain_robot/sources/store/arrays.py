"""Arrays of numbers stored as bytes."""

import zlib

import numpy as np

from grain_robot import limits


def decode_array(data: bytes, encoding: str, dtype: np.dtype, shape: tuple[int | None, ...]) -> np.ndarray:
    """Little-endian numbers, `raw` or in a `zlib` stream. One size may be None. Raises ValueError on damage."""
    if encoding == "zlib":
        inflater = zlib.decompressobj()
        try:
            data = inflater.decompress(data, limits.STEP_BYTES + 1)
        except zlib.error as error:
            raise ValueError(f"its zlib stream is damaged ({error})") from error
        if not inflater.eof:
            raise ValueError(f"its zlib stream is cut short, or over the limit of {limits.STEP_BYTES} bytes")
    return np.frombuffer(data, dtype.newbyteorder("<")).reshape([-1 if size is None else size for size in shape])
