"""The files of the episodes that were added to a store one by one. They only ever grow.

An episode's records, tables and checksums are written first, and its entry in the index last. An episode is in the
store once its entry is whole, and whatever lies past the ends that the last entry names is a killed writer's.
"""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import google_crc32c
import numpy as np

from grain_robot.core.rows import starts_of
from grain_robot.formats.store.manifest import StoredField
from grain_robot.formats.store.parts import packed
from grain_robot.formats.store.tables import BLOCK
from grain_robot.formats.store.values import encode_values
from grain_robot.storage import documents
from grain_robot.storage.location import Location

# The index comes first in the alphabet. So a copy that is made in that order while writers run lacks nothing it names.
INDEX = "added.index"
CHECKSUMS = "added.sums"  # One for each whole block of the tables.
TABLES = "added.tables"
RECORDS_A_FILE = 256 << 20  # bytes. A file of records takes no further episode once it has these.
STRING_PLACE = 16  # bytes: a distance and a size

ENTRY = np.dtype(
    [
        ("tables_end", "<i8"),
        ("records_end", "<i8"),
        ("records_file", "<u4"),
        ("length", "<u4"),
        ("tail_crc", "<u4"),  # Of the tables after their last whole block.
        ("digest", "V32"),  # Of this episode and all before it.
        ("crc", "<u4"),
    ]
)
# Any bytes followed by their own checksum have this checksum. An entry's starts from it, so one call checks them all.
_RESIDUE = 0x48674BC7


def records_name(number: int) -> str:
    return f"added.records-{number:05d}"


def columns_of(manifest: Mapping[str, Any]) -> dict[str, StoredField]:
    """How added episodes are stored: as the manifest says, but never in a narrower type, which may lose values."""
    columns = {}
    for name, entry in sorted(manifest["fields"].items()):
        column = StoredField.from_json(entry)
        columns[name] = dataclasses.replace(column, stored=column.field.dtype)
    return columns


def tables_of(
    columns: Mapping[str, StoredField], values: Mapping[str, np.ndarray], metadata: Mapping[str, Any]
) -> bytes:
    """One episode's stretch of the tables: each column's cells, where each string is, and the strings.

    The metadata is a string before those that the cells count. A string's place is its distance from where that
    distance is written, and its size. So the stretch is the same wherever it comes to lie.
    """
    cells, texts = packed(columns, values)
    strings = [text.encode(errors="surrogatepass") for text in (encode_values(dict(metadata)), *texts)]
    sizes = [len(string) for string in strings]
    distances = STRING_PLACE * np.arange(len(strings), 0, -1) + starts_of(sizes)[:-1]
    return b"".join([*cells, np.stack([distances, sizes], axis=1).astype("<i8").tobytes(), *strings])


def entry_before_any(identity: str) -> np.void:
    """What the first episode follows, in a store with this identity."""
    entry = np.zeros(1, ENTRY)[0]
    entry["digest"] = hashlib.sha256(identity.encode()).digest()
    return entry


def place_of_records(last: np.void) -> tuple[int, int]:
    """The number of the file for the next episode's records, and their offset in it."""
    if last["records_end"] >= RECORDS_A_FILE:
        return int(last["records_file"]) + 1, 0
    return int(last["records_file"]), int(last["records_end"])


def following(last: np.void, length: int, tables: bytes, records: Sequence[bytes]) -> tuple[bytes, bytes]:
    """The next episode's entry, and the checksums of the blocks that its tables complete."""
    start = int(last["tables_end"])
    checksums = []
    crc = int(last["tail_crc"])
    done = 0
    for edge in range(BLOCK - start % BLOCK, len(tables) + 1, BLOCK):
        checksums.append(google_crc32c.extend(crc, tables[done:edge]))
        crc = 0
        done = edge
    entry = np.zeros(1, ENTRY)[0]
    entry["tables_end"] = start + len(tables)
    entry["tail_crc"] = google_crc32c.extend(crc, tables[done:])
    entry["records_file"], offset = place_of_records(last)
    entry["records_end"] = offset + sum(map(len, records))
    entry["length"] = length
    entry["digest"] = hashlib.sha256(last["digest"].tobytes() + tables).digest()
    entry["crc"] = google_crc32c.extend(_RESIDUE, entry.tobytes()[:-4])
    return entry.tobytes(), np.array(checksums, "<u4").tobytes()


def entries_in(data: bytes) -> np.ndarray:
    """The whole entries in the end of an index, or in all of it. Damage is a ValueError."""
    count = len(data) // ENTRY.itemsize
    # A power cut can leave the room for an entry without its bytes. That episode's `add` had not returned.
    if count and not any(data[(count - 1) * ENTRY.itemsize : count * ENTRY.itemsize]):
        count -= 1
    if google_crc32c.extend(_RESIDUE, data[: count * ENTRY.itemsize]) != _RESIDUE:
        raise ValueError("checksum mismatch")
    return np.frombuffer(data, ENTRY, count)


def read_entries(root: Location, count: int | None = None) -> np.ndarray:
    """The entries of the first `count` added episodes, or of all that there are now."""
    with documents.decoding(root / INDEX):
        size = (root / INDEX).size() if count is None else count * ENTRY.itemsize
        if size is None:
            raise FileNotFoundError(INDEX)
        return entries_in((root / INDEX).bytes_at(0, size) if size else b"")


def has_episodes(root: Location) -> bool:
    """Whether any episode was added. It costs the same however many were."""
    size = (root / INDEX).size() or 0
    return size >= ENTRY.itemsize and bool(len(read_entries(root, min(size // ENTRY.itemsize, 2))))
