"""One Zarr array of format 2 or 3, read in blocks of rows."""

import functools
import itertools
import json
import math
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import zarr

from grain_robot import arguments, limits
from grain_robot.caches.memory import memory
from grain_robot.codecs.zarr_chunks import ChunkDecoder, Sharding, UnsupportedError, named
from grain_robot.errors import describe
from grain_robot.formats.zarr.files import ARRAY_DOCUMENTS, ZarrFiles
from grain_robot.storage.confirming import confirmed

_SUPPORTED_TYPE = re.compile(
    r"[<>|=]?[biufSUO]\d*|bool|u?int(8|16|32|64)|float(16|32|64)|string|fixed_length_utf32|null_terminated_bytes"
)


def read_document(files: ZarrFiles, key: str) -> dict[str, Any] | None:
    """The metadata of the array at `key`; None if there is none, as for a group."""
    for name in ARRAY_DOCUMENTS:
        data = files.read(f"{key}/{name}")
        if data is not None:
            document = json.loads(data)
            return None if document.get("node_type") == "group" else document
    return None


class ChunkError(ValueError):
    """A chunk cannot be read. Its `cause` is an OSError if the same read may succeed later."""

    def __init__(self, key: str, cause: Exception) -> None:
        super().__init__(describe(cause))
        self.key = key
        self.cause = cause


def fills_missing_chunks() -> bool:
    setting = os.environ.get("GRAIN_ROBOT_ZARR_MISSING_CHUNKS", "").strip() or "auto"
    return arguments.choice("GRAIN_ROBOT_ZARR_MISSING_CHUNKS", setting, ("auto", "fill")) == "fill"


def missing_chunk() -> ValueError:
    return ValueError(
        "the chunk is missing; finish the download and open the dataset again. If the copy is complete, its writer "
        "left the chunk out because it holds only the fill value, such as zeros or a black frame: set "
        "GRAIN_ROBOT_ZARR_MISSING_CHUNKS=fill before opening it"
    )


def _check_supported(document: dict[str, Any]) -> None:
    stored = document["dtype"] if document["zarr_format"] == 2 else document["data_type"]
    name = stored.get("name") if isinstance(stored, dict) else stored
    if not isinstance(name, str) or not _SUPPORTED_TYPE.fullmatch(name):
        raise UnsupportedError(f"its type {stored} is neither plain numbers nor text")
    if isinstance(stored, dict) and zarr.__version__.startswith("3.0."):
        raise UnsupportedError(f"its type {name} needs zarr 3.1 or later")
    if document["zarr_format"] == 2:
        return
    for part, known in (("chunk_grid", ("regular",)), ("chunk_key_encoding", ("default", "v2"))):
        if document[part]["name"] not in known:
            raise UnsupportedError(f"its {part} {document[part]['name']!r} is not supported")
    if document.get("storage_transformers"):
        raise UnsupportedError("its storage_transformers are not supported")


class Array:
    def __init__(self, files: ZarrFiles, key: str, document: dict[str, Any]) -> None:
        self._files = files
        self.key = key
        self._token = object()
        _check_supported(document)
        # Zarr interprets the metadata, but never sees the codecs: it would load any that the dataset names.
        plain: dict[str, Any]
        if document["zarr_format"] == 2:
            stored = [*(document.get("filters") or []), *filter(None, [document["compressor"]])]
            codecs = [(codec["id"], codec) for codec in stored]
            if document["order"] == "F":
                codecs.insert(0, ("transpose", {"order": range(len(document["shape"]))[::-1]}))
            plain = {"compressor": None, "filters": [{"id": "vlen-utf8"}] if document["dtype"] == "|O" else None}
        else:
            codecs = named(document["codecs"])
            serializer = {"name": "bytes", "configuration": {"endian": "little"}}
            text = {"name": "vlen-utf8", "configuration": {}}
            plain = {"codecs": [text if document["data_type"] == "string" else serializer]}
        array = zarr.Array.from_dict(zarr.storage.StorePath(zarr.storage.MemoryStore()), {**document, **plain})
        self.shape: tuple[int, ...] = array.shape
        self.chunks: tuple[int, ...] = array.chunks
        # Zarr-python 3.0 declares a fixed width for text that it stores at any length.
        is_text = array.dtype.kind in "OT" or any(name == "vlen-utf8" for name, _ in codecs)
        self.dtype = np.dtype(object) if is_text else array.dtype
        self._chunk_key = array.metadata.encode_chunk_key
        self.fill = (
            (str(array.fill_value) if isinstance(array.fill_value, str) else "") if is_text else array.fill_value
        )
        self.fill = self.dtype.type() if self.fill is None else self.fill
        # Zarr-python 3 leaves out a chunk that holds only the fill value, and always names the separator. Version 2,
        # which Diffusion Policy and UMI use, writes every chunk.
        self.may_omit_chunks = document["zarr_format"] != 2 or "dimension_separator" in document
        if 0 in self.chunks:
            raise ValueError("its chunks are empty")
        self._sharding: Sharding | None = None
        if [name for name, _ in codecs] == ["sharding_indexed"]:
            self._sharding = Sharding(codecs[0][1], self.chunks, self.dtype, self.fill)
            self.chunks = self._sharding.inner_shape
        if self.shape and min(self.chunks[0], self.shape[0]) * self._row_bytes > limits.RECORD_BYTES:
            raise ValueError(f"one chunk's rows are over the limit of {limits.RECORD_BYTES} bytes")
        self.decoder = (
            self._sharding.inner if self._sharding else ChunkDecoder(codecs, self.chunks, self.dtype, self.fill)
        )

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
        if self._sharding:
            tile = tuple(each // count for each, count in zip(tile, self._sharding.counts, strict=True))
        return f"{self.key}/{self._chunk_key(tile)}"

    def missing_files(self, block: int) -> list[str]:
        return [file for file in map(self.file_of, self._tiles(block)) if not self._files.has(file)]

    def lacks_files(self) -> bool:
        return any(self.missing_files(block) for block in range(-(-self.shape[0] // self.chunks[0])))

    def chunk_bytes(self, tile: tuple[int, ...]) -> bytes | None:
        """None for a chunk that its shard says was never written. Raises FileNotFoundError if there is no file."""
        file = self.file_of(tile)
        if not self._files.has(file):
            raise FileNotFoundError(file)
        if not (sharding := self._sharding):
            return self._files.read(file)
        index = memory.get(
            (self._token, file),
            lambda: sharding.index(self._files.read(file, sharding.index_offset, sharding.index_size)),
        )
        span = sharding.span(index, tuple(each % count for each, count in zip(tile, sharding.counts, strict=True)))
        return span and self._files.read(file, *span)

    def _chunk(self, tile: tuple[int, ...]) -> np.ndarray | None:
        data = self.chunk_bytes(tile)
        return None if data is None else self.decoder.decode(data)

    def block(self, block: int, must_exist: bool) -> np.ndarray:
        """The rows of one row of chunks. Without `must_exist`, a missing file is the fill value, as Zarr has it."""
        shape = (min(self.chunks[0], self.shape[0] - block * self.chunks[0]), *self.shape[1:])
        out = np.empty(shape, self.dtype)
        for tile in self._tiles(block):
            corner = (0, *(each * size for each, size in zip(tile[1:], self.chunks[1:], strict=True)))
            part = out[tuple(slice(at, at + size) for at, size in zip(corner, self.chunks, strict=True))]
            try:
                chunk = confirmed(functools.partial(self._chunk, tile))
                part[...] = self.fill if chunk is None else chunk[tuple(map(slice, part.shape))]
            except FileNotFoundError as error:
                if must_exist:
                    raise ChunkError(self.file_of(tile), missing_chunk()) from error
                part[...] = self.fill
            except (OSError, ValueError) as error:
                raise ChunkError(self.file_of(tile), error) from error
        return np.char.decode(out, errors="surrogateescape") if out.dtype.kind == "S" else out

    def whole(self, must_exist: bool) -> np.ndarray:
        if self.shape[0] * self._row_bytes > limits.RECORD_BYTES:
            raise ValueError(f"it is over the limit of {limits.RECORD_BYTES} bytes")
        blocks = [self.block(block, must_exist) for block in range(-(-self.shape[0] // self.chunks[0]))]
        return np.concatenate(blocks) if blocks else np.empty(self.shape, self.dtype)
