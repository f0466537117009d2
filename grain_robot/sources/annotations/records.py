"""The bytes of a part, which is what one call of `annotate` stored. Nothing here may change within a version.

A part has a file for each column, with one row after another: numbers as they are in memory, and text as JSON. Its log
has a record for each of those rows, and is written after them.
"""

import functools
import json
import math
import zlib
from collections.abc import Mapping

import numpy as np

from grain_robot.core.field import Field

LOG = "log"
_ODD = np.uint64(0x9E3779B97F4A7C15)


def kinds_of_files(fields: Mapping[str, Field]) -> list[int | str]:
    """The endings of a part's files, in the order in which they are written."""
    return [*range(len(fields)), LOG]


def record_type(fields: Mapping[str, Field]) -> np.dtype:
    """`row` is the folder's row, and `content` a CRC of all its values. A blank row stands for a damaged sample."""
    entries = [("row", "<i8"), ("content", "<u4"), ("is_blank", "u1")]
    for number, field in enumerate(fields.values()):
        entries.append((f"checksum {number}", "<u8"))
        if field.kind == "text":
            entries.append((f"end {number}", "<i8"))
    return np.dtype(entries)


def bytes_of_numbers(values: np.ndarray) -> np.ndarray:
    """`[rows, bytes]`"""
    return np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)


def bytes_of_texts(values: np.ndarray) -> list[bytes]:
    return [f"{json.dumps(row)}\n".encode() for row in values.tolist()]


def sums_of(stored: np.ndarray | list[bytes]) -> np.ndarray:
    """One for each row. Numbers get a weighted sum and no CRC, which NumPy computes at the speed of memory."""
    if isinstance(stored, list):
        return np.array([zlib.crc32(row) for row in stored], np.uint64)
    words = stored.view(f"<u{math.gcd(stored.shape[1], 8)}")
    return np.einsum("ij,j->i", words, _weights(words.shape[1]))


def checksums(sums: np.ndarray, log: np.ndarray) -> np.ndarray:
    """The checksums of one column's rows, from the sums of their bytes and what their records say of them."""
    about = (log["content"].astype(np.uint64) << np.uint64(8)) + log["is_blank"]
    return sums + (log["row"] + 1).astype(np.uint64) * _ODD + about


def are_sound(column: int, sums: np.ndarray, log: np.ndarray) -> np.ndarray:
    return checksums(sums, log) == log[f"checksum {column}"]


@functools.lru_cache(16)
def _weights(count: int) -> np.ndarray:
    """They are odd, so a change of any one word changes the sum."""
    return np.arange(3, 2 * count + 3, 2, dtype=np.uint64) * _ODD
