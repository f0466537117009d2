"""One Zarr array of format 2 or 3, read in blocks of rows."""

import itertools
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import zarr

from grain_robot import limits
from grain_robot.sources.zarr.chunks import ChunkDecoder
from grain_robot.sources.zarr.files import ARRAY_DOCUMENTS, Files

_NOT_WRITTEN = 2**64 - 1


def read_document(files: Files, key: str) -> dict[str, Any] | None:
    """The metadata of the array at `key`; None if there is none, as for a group."""
    for name in ARRAY_DOCUMENTS:
        data = files.read(f"{key}/{name}")
        if data is not None:
            document = json.loads(data)
            return None if document.get("node_type") == "group" else document
    return None


def _named(codecs: list[dict[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
    return [(codec["name"], codec.get("configuration", {})) for codec in codecs]


class ChunkError(ValueError):
    def __init__(self, key: str, reason: str) -> None:
        super().__init__(reason)
        self.key = key


class Array:
    def __init__(self, files: Files, key: str, document: dict[str, Any]) -> None:
        self._files, self.key = files, key
        # Zarr interprets the metadata, but never sees the codecs: it would load any that the dataset names.
        plain: dict[str, Any]
        if document["zarr_format"] == 2:
            stored = [*(document.get("filters") or []), *filter(None, [document["compressor"]])]
            codecs = [(codec["id"], codec) for codec in stored]
            if document["order"] == "F":
                codecs.insert(0, ("transpose", {"order": range(len(document["shape"]))[::-1]}))
            plain = {"compressor": None, "filters": [{"id": "vlen-utf8"}] if document["dtype"] == "|O" else None}
        else:
            codecs = _named(document["codecs"])
            serializer = {"name": "bytes", "configuration": {"endian": "little"}}
            text = {"name": "vlen-utf8", "configuration": {}}
            plain = {"codecs": [text if document["data_type"] == "string" else serializer]}
        array = zarr.Array.from_dict(zarr.storage.StorePath(zarr.storage.MemoryStore()), {**document, **plain})
        self.shape: tuple[int, ...] = array.shape
        self.chunks: tuple[int, ...] = array.chunks
        self.dtype = np.dtype(object) if array.dtype.kind in "OT" else array.dtype
        self._chunk_key = array.metadata.encode_chunk_key
        self._fill = "" if self.dtype.hasobject else array.fill_value or self.dtype.type()
        self._per_shard: tuple[int, ...] | None = None
        if codecs and codecs[0][0] == "sharding_indexed":
            sharding = codecs[0][1]
            inner = tuple(sharding["chunk_shape"])
            self._per_shard = tuple(outer // max(each, 1) for outer, each in zip(self.chunks, inner, strict=True))
            index_codecs = _named(sharding["index_codecs"])
            self._index = ChunkDecoder(index_codecs, (*self._per_shard, 2), np.dtype(np.uint64))
            self._index_size = 16 * math.prod(self._per_shard) + 4 * ("crc32c" in self._index.names)
            self._index_offset = 0 if sharding.get("index_location") == "start" else -self._index_size
            self.chunks, codecs = inner, [*_named(sharding["codecs"]), *codecs[1:]]
        if 0 in self.chunks or 0 in (self._per_shard or ()):
            raise ValueError("its chunks are empty")
        if self.shape and min(self.chunks[0], self.shape[0]) * self._row_bytes > limits.RECORD_BYTES:
            raise ValueError(f"one chunk's rows are over the limit of {limits.RECORD_BYTES} bytes")
        self.decoder = ChunkDecoder(codecs, self.chunks, self.dtype)

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def has_frame_files(self) -> bool:
        """Whether each chunk is an ordinary image file of one row."""
        return self.decoder.is_image_file and self.chunks == (1, *self.shape[1:])

    def _tiles(self, block: int) -> Iterator[tuple[int, ...]]:
        counts = (-(-size // chunk) for size, chunk in zip(self.shape[1:], self.chunks[1:], strict=True))
        return itertools.product([block], *map(range, counts))

    def file_of(self, tile: tuple[int, ...]) -> str:
        if self._per_shard:
            tile = tuple(each // count for each, count in zip(tile, self._per_shard, strict=True))
        return f"{self.key}/{self._chunk_key(tile)}"

    def missing_files(self, block: int) -> list[str]:
        return [file for file in map(self.file_of, self._tiles(block)) if not self._files.has(file)]

    def chunk_bytes(self, tile: tuple[int, ...]) -> bytes | None:
        """None for a chunk that its shard says was never written. Raises FileNotFoundError if there is no file."""
        file = self.file_of(tile)
        data = (
            self._files.read(file, self._index_offset, self._index_size) if self._per_shard else self._files.read(file)
        )
        if data is None:
            raise FileNotFoundError(file)
        if not self._per_shard:
            return data
        inside = tuple(each % count for each, count in zip(tile, self._per_shard, strict=True))
        offset, size = self._index.decode(data)[inside].tolist()
        return None if offset == _NOT_WRITTEN else self._files.read(file, offset, size)

    def block(self, block: int, must_exist: bool) -> np.ndarray:
        """The rows of one row of chunks. Without `must_exist`, a missing file is the fill value, as Zarr has it."""
        shape = (min(self.chunks[0], self.shape[0] - block * self.chunks[0]), *self.shape[1:])
        out = np.empty(shape, self.dtype)
        for tile in self._tiles(block):
            corner = (0, *(each * size for each, size in zip(tile[1:], self.chunks[1:], strict=True)))
            part = out[tuple(slice(at, at + size) for at, size in zip(corner, self.chunks, strict=True))]
            try:
                data = self.chunk_bytes(tile)
                part[...] = self._fill if data is None else self.decoder.decode(data)[tuple(map(slice, part.shape))]
            except FileNotFoundError as error:
                if must_exist or error.args[0] != self.file_of(tile):
                    raise ChunkError(self.file_of(tile), "the chunk is missing; finish the download") from error
                part[...] = self._fill
            except (OSError, ValueError) as error:
                raise ChunkError(self.file_of(tile), str(error)) from error
        return np.char.decode(out, errors="surrogateescape") if out.dtype.kind == "S" else out

    def whole(self, must_exist: bool) -> np.ndarray:
        if self.shape[0] * self._row_bytes > limits.RECORD_BYTES:
            raise ValueError(f"it is over the limit of {limits.RECORD_BYTES} bytes")
        blocks = [self.block(block, must_exist) for block in range(-(-self.shape[0] // self.chunks[0]))]
        return np.concatenate(blocks) if blocks else np.empty(self.shape, self.dtype)
