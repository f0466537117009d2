"""Decodes one chunk. Reading it through Zarr costs twenty times the codec's own time for a small chunk."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import google_crc32c
import imagecodecs
import numcodecs
import numpy as np

from grain_robot import limits

IMAGE_CODECS = {f"imagecodecs_{name}": name for name in ("jpegxl", "jpeg2k", "jpeg", "png")}
_BOUNDED = ("zstd", "zlib", "gzip")
# Never `pickle` or its like, which would run code stored in the dataset.
_NUMCODECS = (
    *("lz4", "lzma", "bz2", "delta", "shuffle", "fixedscaleoffset", "quantize", "bitround", "packbits", "astype"),
    *("vlen-utf8", "crc32", "adler32", "fletcher32"),
)


class ChunkDecoder:
    def __init__(self, codecs: Sequence[tuple[str, dict[str, Any]]], shape: tuple[int, ...], dtype: np.dtype) -> None:
        """`codecs` are names and settings, in the order in which the writer applied them."""
        self._shape, self._dtype = shape, dtype
        self._axes = list(range(len(shape)))
        self._steps: list[tuple[str, Any]] = []
        size = math.prod(shape) * dtype.itemsize
        if size > limits.RECORD_BYTES:
            raise ValueError(f"its chunks have {size} bytes, over the limit of {limits.RECORD_BYTES}")
        self._most = limits.STEP_BYTES if dtype.hasobject else min(8 * size + 1024, limits.RECORD_BYTES)
        for name, settings in codecs:
            name = name.removeprefix("numcodecs.")
            if name == "transpose":
                self._axes = [self._axes[axis] for axis in settings["order"]]
            elif name == "bytes":
                self._dtype = dtype.newbyteorder(">" if settings.get("endian") == "big" else "<")
            elif name in ("blosc", "crc32c", *_BOUNDED, *IMAGE_CODECS):
                self._steps.insert(0, (name, None))
            elif name in _NUMCODECS:
                self._steps.insert(0, (name, numcodecs.get_codec({**settings, "id": name})))
            else:
                raise ValueError(f"the codec {name!r} is not supported")
        self.names = [IMAGE_CODECS.get(name, name) for name, _ in reversed(self._steps)]
        if dtype.hasobject and "vlen-utf8" not in self.names:
            raise ValueError("it holds objects that are not text")
        self.is_image_file = self.names in [[name] for name in IMAGE_CODECS.values()] and self._axes == sorted(
            self._axes
        )

    def decode(self, data: Any) -> np.ndarray:
        """Raises ValueError on damage."""
        for name, codec in self._steps:
            try:
                data = codec.decode(data) if codec else self._undo(name, data)
            except Exception as error:  # Each codec has errors of its own.
                raise ValueError(f"the {name} chunk is damaged ({error})") from error
        if not self._dtype.hasobject:
            data = np.frombuffer(np.ascontiguousarray(data) if isinstance(data, np.ndarray) else data, self._dtype)
        return data.reshape([self._shape[axis] for axis in self._axes]).transpose(np.argsort(self._axes))

    def _undo(self, name: str, data: Any) -> Any:
        if name == "crc32c":
            data = bytes(data)
            if google_crc32c.value(data[:-4]).to_bytes(4, "little") != data[-4:]:
                raise ValueError("checksum mismatch")
            return data[:-4]
        if name == "blosc":
            size, _, stored = struct.unpack_from("<III", data, 4)
            if stored != len(data) or size > self._most:  # Blosc trusts its header, and would read past the end.
                raise ValueError("it is cut short, or its header is wrong")
            return imagecodecs.blosc_decode(data, numthreads=1, out=np.empty(size, np.uint8))
        if name in _BOUNDED:
            return getattr(imagecodecs, f"{name}_decode")(data, out=np.empty(self._most, np.uint8))
        one_thread = {"numthreads": 1} if name.endswith(("jpegxl", "jpeg2k")) else {}
        return getattr(imagecodecs, f"{IMAGE_CODECS[name]}_decode")(data, **one_thread)
