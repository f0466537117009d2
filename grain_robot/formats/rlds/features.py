"""`features.json`, in all three spellings, as a flat list of leaves.

TFDS's own reader imports whatever module the file names, which is running code chosen by the dataset.
"""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from grain_robot import limits
from grain_robot.core.field import Field
from grain_robot.errors import DatasetError
from grain_robot.storage import documents
from grain_robot.storage.location import Location

_BODIES = ("featuresDict", "sequence", "tensor", "image", "text", "classLabel", "video")
_CHANNELS = ((1,), (3,), (4,))
_SMALLEST_PICTURE = 8
_TYPES = {"string", "str", "object", "bool", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_OLD_KINDS = {"FeaturesDict": "featuresDict", "Dataset": "sequence", "Scalar": "tensor", "ClassLabel": "classLabel"}


@dataclasses.dataclass(frozen=True)
class Leaf:
    key: str  # in the Example message
    shape: tuple[int | None, ...]
    dtype: np.dtype
    encoding: str  # none, bytes, zlib or image
    sequences: tuple[int | None, ...]  # The lengths of the sequences around it, outermost first.
    optional: bool = False

    @property
    def in_steps(self) -> bool:
        return bool(self.sequences) and self.key.startswith("steps/")

    @property
    def name(self) -> str:
        return self.key.removeprefix("steps/" if self.in_steps else "episode_metadata/")

    @property
    def field(self) -> Field:
        """What one step holds."""
        shape = (*self.sequences[1:], *self.shape)
        # Some datasets, such as VIMA, declare their pictures as tensors.
        is_picture = self.dtype.name in ("uint8", "uint16") and len(self.sequences) == 1 and self.shape[2:] in _CHANNELS
        is_picture = is_picture and min(size or 0 for size in self.shape[:2]) >= _SMALLEST_PICTURE
        kind = "image" if is_picture or (self.encoding == "image" and len(shape) == 3) else "array"
        return Field(shape, self.dtype, "ragged" if None in shape else kind)


class _Unsupported(NamedTuple):
    key: str
    reason: str


def read_features(file: Location) -> tuple[list[Leaf], dict[str, str]]:
    """The leaves that can be read, and for the name of each other one a sentence that says why not."""
    root = documents.read_json(file)
    with documents.parsing(file):
        found = sorted(_leaves(root, (), (), 0), key=lambda leaf: leaf.key)
        leaves = [each for each in found if isinstance(each, Leaf)]
        unsupported = {
            each.key.removeprefix("steps/"): f"{file}: {each.key} {each.reason}."
            for each in found
            if isinstance(each, _Unsupported)
        }
        if unsupported and not any(leaf.in_steps for leaf in leaves):
            raise DatasetError(f"No field can be read. {next(iter(unsupported.values()))}")
        if not any(leaf.in_steps for leaf in leaves):
            raise ValueError("it has no sequence named `steps`, so this TFDS dataset is not RLDS")
        for leaf in leaves:
            try:
                Field((*leaf.sequences, *leaf.shape), leaf.dtype, "ragged")
                _ = leaf.in_steps and leaf.field
            except DatasetError as error:
                raise ValueError(f"{leaf.key}: {error}") from error
    return leaves, unsupported


def _kind_and_body(node: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if "type" not in node:
        kind = next((body for body in _BODIES if body in node), node.get("pythonClassName", "?"))
        return kind, node.get(kind, {})
    name = node["type"].rpartition(".")[2]
    kind = _OLD_KINDS.get(name, name.lower())
    body = node["content"]
    if "proto_cls" in node:
        return kind, json.loads(body) if isinstance(body, str) else body
    return kind, {"features": body} if kind == "featuresDict" else body


def _size(size: Any) -> int | None:
    return None if size is None or int(size) == -1 else int(size)


def _leaves(
    node: Any, path: tuple[str, ...], sequences: tuple[int | None, ...], depth: int
) -> Iterator[Leaf | _Unsupported]:
    key = "/".join(path)
    if depth > limits.NESTING:
        raise ValueError(f"features are nested over the limit of {limits.NESTING} levels")
    kind, body = _kind_and_body(node)
    if kind == "featuresDict":
        for name, child in body.get("features", {}).items():
            yield from _leaves(child, (*path, name), sequences, depth + 1)
    elif kind == "sequence":
        yield from _leaves(body["feature"], path, (*sequences, _size(body.get("length")) or None), depth + 1)
    elif kind in ("text", "classLabel"):
        yield Leaf(key, (), np.dtype(object if kind == "text" else np.int64), "none", sequences)
    elif kind in ("tensor", "image", "video"):
        sizes = body.get("shape") or []
        shape = tuple(map(_size, sizes.get("dimensions", []) if isinstance(sizes, dict) else sizes))
        type_name = body.get("dtype", "uint8") if kind == "video" else body["dtype"]
        if type_name not in _TYPES:
            yield _Unsupported(key, f"is of the type {type_name!r}, which is not supported")
            return
        dtype = np.dtype(object if type_name in ("string", "str", "object") else type_name)
        encoding = (body.get("encoding") or "none").lower() if kind == "tensor" else "image"
        if kind == "video":
            sequences = (*sequences, shape[0])
            shape = shape[1:]
        if encoding not in ("none", "bytes", "zlib", "image") or (encoding == "image" and shape[2:] not in _CHANNELS):
            yield _Unsupported(key, f"has the encoding {encoding!r} and shape {shape}, which are not supported")
        elif encoding == "none" and sequences and None in shape:
            yield _Unsupported(key, "varies in size and was stored without its sizes, so TFDS cannot read it either")
        else:
            yield Leaf(key, shape, dtype, encoding, sequences, bool(body.get("optional")))
    else:
        yield _Unsupported(key, f"is of the feature kind {kind!r}, which is not supported")
