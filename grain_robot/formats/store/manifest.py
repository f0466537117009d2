"""The manifest: the one JSON file that says what a store holds, written last."""

import dataclasses
import json
import math
from typing import Any

import numpy as np

from grain_robot.core.field import Field, named_dtype
from grain_robot.errors import DatasetError
from grain_robot.storage import documents
from grain_robot.storage.location import Location
from grain_robot.storage.requests import OutageError

MANIFEST = "manifest.json"
TABLES = "tables.bin"
UNFINISHED = "unfinished"  # The folder that holds a conversion's work until its manifest is written.
_FORMAT = "grain_robot.store"
_NEWEST_VERSION = 3
ADDED = "added"  # The key that says that the store has the files of added episodes.

RANGE = np.dtype([("offset", "<u8"), ("size", "<u4"), ("crc", "<u4")])
STRING_ID = np.dtype("<u4")
NO_STRING = 0xFFFFFFFF
RECORD_ENCODINGS = ("image", "raw", "zlib", "varints", "example")
_ENCODINGS_SINCE_VERSION_2 = ("varints", "example")
# A step of numbers this large gets a record of its own, and stays out of the tables.
RECORD_STEP_BYTES = 8192


@dataclasses.dataclass(frozen=True)
class StoredField:
    """How one field is stored.

    The tables hold, for each step, the value (`numbers`), string ids (`text`, and `json` for ragged values), or the
    byte range of a record (`image`, `raw`, `zlib`, and in an index `varints` and `example`).
    """

    field: Field
    encoding: str
    stored: np.dtype  # The type of the numbers on disk, which is narrower where that loses nothing.
    is_bgr: bool = False  # Its image files are decoded as OpenCV does it.

    @property
    def cell(self) -> tuple[np.dtype, tuple[int, ...]]:
        """The type and shape of one step's entry in the tables."""
        if self.encoding in RECORD_ENCODINGS:
            return RANGE, ()
        if self.encoding == "numbers":
            return self.stored.newbyteorder("<"), self.field.shape
        return STRING_ID, self.field.shape if self.encoding == "text" else ()

    @property
    def cell_bytes(self) -> int:
        return self.cell[0].itemsize * math.prod(self.cell[1])

    def to_json(self) -> dict[str, Any]:
        field = {"kind": self.field.kind, "shape": list(self.field.shape), "dtype": self.field.dtype.name}
        return {
            **field,
            "encoding": self.encoding,
            "stored": self.stored.name,
            **({"bgr": True} if self.is_bgr else {}),
        }

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "StoredField":
        field = Field(entry["shape"], named_dtype(entry["dtype"]), entry["kind"])
        return cls(field, entry["encoding"], named_dtype(entry["stored"]), entry.get("bgr", False))


def table_column(field: Field, stored: np.dtype | None = None) -> StoredField:
    """The column of a field that needs no records."""
    encoding = {"array": "numbers", "text": "text", "ragged": "json"}[field.kind]
    return StoredField(field, encoding, stored or field.dtype)


def write_manifest(folder: Location, content: dict[str, Any]) -> None:
    """Writes the manifest as the oldest version whose readers get nothing in it wrong."""
    encodings = {column["encoding"] for column in content["fields"].values()}
    is_newer = (
        {"named_only", "subsets"}.intersection(content)
        or "file" in content.get("tables", {})
        or encodings.intersection(_ENCODINGS_SINCE_VERSION_2)
        or any("bgr" in column for column in content["fields"].values())
    )
    has_bfloat16 = any(column["dtype"] == "bfloat16" for column in content["fields"].values())
    version = 3 if ADDED in content or has_bfloat16 else 2 if is_newer else 1
    content = {"format": _FORMAT, "version": version, **content}
    folder.write(MANIFEST, json.dumps({**content, "checksum": documents.digest(content)}, indent=1).encode())


def is_converted(manifest: dict[str, Any]) -> bool:
    """Whether the store has shards and tables. One that a writer made has only added episodes."""
    return "tables" in manifest


def has_added_files(manifest: dict[str, Any]) -> bool:
    return ADDED in manifest


def content_of(manifest: dict[str, Any]) -> dict[str, Any]:
    """What a manifest says of the converted episodes, which adding others does not change."""
    return {key: value for key, value in manifest.items() if key not in ("format", "version", ADDED)}


def is_foreign(folder: Location) -> bool:
    """Whether the folder's `manifest.json` seems to be another program's. Ours name their format first."""
    (start,) = folder.read_ranges([(MANIFEST, 0, 64)])
    if isinstance(start, OutageError):
        raise start
    return isinstance(start, bytes) and _FORMAT.encode() not in start


def read_manifest(folder: Location) -> dict[str, Any]:
    file = folder / MANIFEST
    content = documents.read_json(file)
    with documents.parsing(file):
        if not isinstance(content, dict) or content.get("format") != _FORMAT:
            raise ValueError("it is not the manifest of a grain_robot dataset")
        if content["version"] > _NEWEST_VERSION:
            raise DatasetError(
                f"{file} has format version {content['version']}, and this grain_robot reads up to {_NEWEST_VERSION}. "
                "Upgrade grain_robot."
            )
        if content.pop("checksum") != documents.digest(content):
            raise ValueError("it does not match its checksum, so it was damaged or edited")
    return content
