"""Decodes one chunk of a Zarr array. Zarr itself takes twenty times the codec's time for a small chunk."""

import dataclasses
import lzma
import math
import struct
from collections.abc import Sequence
from typing import Any

import google_crc32c
import imagecodecs
import numcodecs
import numpy as np

from grain_robot import limits

_NOT_WRITTEN = 2**64 - 1
IMAGE_CODECS = {f"imagecodecs_{name}": name for name in ("jpegxl", "jpeg2k", "jpeg", "png")}
_BOUNDED = ("zstd", "zlib", "gzip")
# Never `pickle` or its like, which would run code stored in the dataset.
_NUMCODECS = (
    *("lz4", "lzma", "bz2", "delta", "shuffle", "fixedscaleoffset", "quantize", "bitround", "packbits", "astype"),
    *("vlen-utf8", "crc32", "adler32", "fletcher32"),
)
# What the codecs raise for wrong bytes. Those of imagecodecs are all RuntimeErrors, and bz2's is an OSError.
_CODEC_ERRORS = (ValueError, RuntimeError, OSError, EOFError, struct.error, lzma.LZMAError)


class UnsupportedError(ValueError):
    """The array is valid Zarr, but of a kind that we do not read."""


def named(codecs: list[dict[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
    return [(codec["name"], codec.get("configuration", {})) for codec in codecs]


@dataclasses.dataclass(frozen=True)
class _Checksum:
    is_first: bool

    def decode(self, data: Any) -> bytes:
        data = bytes(data)
        content, checksum = (data[4:], data[:4]) if self.is_first else (data[:-4], data[-4:])
        if google_crc32c.value(content).to_bytes(4, "little") != checksum:
            raise ValueError("checksum mismatch")
        return content


class Sharding:
    """A shard: inner chunks, and an index of their byte ranges."""

    def __init__(
        self, settings: dict[str, Any], shape: tuple[int, ...], dtype: np.dtype, fill: Any, depth: int = 0
    ) -> None:
        self.inner_shape = tuple(settings["chunk_shape"])
        if depth > limits.NESTING:
            raise ValueError(f"its shards are nested over the limit of {limits.NESTING} levels")
        if 0 in self.inner_shape or any(outer % inner for outer, inner in zip(shape, self.inner_shape, strict=True)):
            raise ValueError("its chunks are empty, or do not divide its shards")
        self._shape = shape
        self._dtype = dtype
        self._fill = fill
        self.counts = tuple(outer // inner for outer, inner in zip(shape, self.inner_shape, strict=True))
        self.inner = ChunkDecoder(named(settings["codecs"]), self.inner_shape, dtype, fill, depth)
        self._index = ChunkDecoder(named(settings["index_codecs"]), (*self.counts, 2), np.dtype(np.uint64))
        self.index_size = 16 * math.prod(self.counts) + 4 * len(self._index.names)
        self.index_offset = 0 if settings.get("index_location") == "start" else -self.index_size

    def index(self, data: bytes | None) -> np.ndarray:
        return self._index.decode(data)

    def span(self, index: np.ndarray, place: tuple[int, ...]) -> tuple[int, int] | None:
        """An inner chunk's offset and size, or None if it was never written."""
        offset, size = index[place].tolist()
        return None if offset == _NOT_WRITTEN else (offset, size)

    def decode(self, data: Any) -> np.ndarray:
        """Decodes a whole shard. This is needed if other codecs wrap it, so that no chunk can be read alone."""
        data = bytes(data)
        out = np.full(self._shape, self._fill, self._dtype)
        index = self._index.decode(data[self.index_offset :][: self.index_size])
        for place in np.ndindex(self.counts):
            if span := self.span(index, place):
                offset, size = span
                part = tuple(
                    slice(at * side, (at + 1) * side) for at, side in zip(place, self.inner_shape, strict=True)
                )
                out[part] = self.inner.decode(data[offset : offset + size])
        return out


class ChunkDecoder:
    def __init__(
        self,
        codecs: Sequence[tuple[str, dict[str, Any]]],
        shape: tuple[int, ...],
        dtype: np.dtype,
        fill: Any = 0,
        depth: int = 0,
    ) -> None:
        """`codecs` are names and settings, in the order in which the writer applied them."""
        self._shape = shape
        self._dtype = dtype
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
            elif name == "sharding_indexed":
                stored = tuple(shape[axis] for axis in self._axes)
                shard = Sharding(settings, stored, dtype, fill, depth + 1)
                self._steps.insert(0, (name, shard))
                # A shard of small chunks is mostly their headers and its index.
                self._most = min(self._most + shard.index_size + 64 * math.prod(shard.counts), limits.RECORD_BYTES)
            elif name == "crc32c":
                self._steps.insert(0, (name, _Checksum(settings.get("location") == "start")))
            elif name in ("blosc", *_BOUNDED, *IMAGE_CODECS):
                self._steps.insert(0, (name, None))
            elif name in _NUMCODECS:
                self._steps.insert(0, (name, numcodecs.get_codec({**settings, "id": name})))
            else:
                raise UnsupportedError(f"the codec {name!r} is not supported")
        self.names: list[str] = [IMAGE_CODECS.get(name, name) for name, _ in reversed(self._steps)]
        if dtype.hasobject and not {"vlen-utf8", "sharding_indexed"}.intersection(self.names):
            raise UnsupportedError("it holds objects that are not text")
        is_transposed = self._axes != sorted(self._axes)
        self.is_image_file = len(self.names) == 1 and self.names[0] in IMAGE_CODECS.values() and not is_transposed

    def decode(self, data: Any) -> np.ndarray:
        """Raises ValueError on damage."""
        for name, codec in self._steps:
            try:
                data = codec.decode(data) if codec else self._undo(name, data)
            except _CODEC_ERRORS as error:
                raise ValueError(f"the {name} chunk is damaged ({error})") from error
        if not self._dtype.hasobject:
            data = np.frombuffer(np.ascontiguousarray(data) if isinstance(data, np.ndarray) else data, self._dtype)
        return data.reshape([self._shape[axis] for axis in self._axes]).transpose(np.argsort(self._axes))

    def _undo(self, name: str, data: Any) -> Any:
        if name == "blosc":
            size, _, stored = struct.unpack_from("<III", data, 4)
            if stored != len(data) or size > self._most:  # Blosc trusts its header, and would read past the end.
                raise ValueError("it is cut short, or its header is wrong")
            return imagecodecs.blosc_decode(data, numthreads=1, out=np.empty(size, np.uint8))
        if name in _BOUNDED:
            return getattr(imagecodecs, f"{name}_decode")(data, out=np.empty(self._most, np.uint8))
        one_thread = {"numthreads": 1} if name.endswith(("jpegxl", "jpeg2k")) else {}
        return getattr(imagecodecs, f"{IMAGE_CODECS[name]}_decode")(data, **one_thread)
