"""A piece of one column of a table, and the numbering of its distinct values."""

import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from grain_robot.core.field import objects


class Cells(NamedTuple):
    """Text is held as numbers into `texts`, as a column repeats few texts many times."""

    values: np.ndarray
    texts: np.ndarray | None = None
    is_empty: np.ndarray | None = None  # None if no cell is.

    def distinct(self) -> tuple[list[Any], np.ndarray]:
        """Some values, and which of them each cell has."""
        return factorized(self.values) if self.texts is None else (self.texts.tolist(), self.values)


def factorized(values: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The distinct values of an array `[N]`, and each element's number among them. Runs of one value cost little."""
    heads = np.flatnonzero(np.append(True, values[1:] != values[:-1]))[: len(values)]
    if values.dtype.hasobject:
        numbers: dict[Any, int] = {}
        codes = np.array([numbers.setdefault(each, len(numbers)) for each in values[heads].tolist()], np.int64)
        distinct = list(numbers)
    else:
        unique, codes = np.unique(values[heads], return_inverse=True)
        distinct = unique.tolist()
    return distinct, np.repeat(codes, np.diff(heads, append=len(values)))


def tidied(text: str) -> str:
    """Without spaces around it, and with one spelling for each accent, as macOS writes them in another way."""
    return unicodedata.normalize("NFC", text.strip())


def text_cells(texts: Sequence[str | None], codes: np.ndarray) -> Cells:
    """None is an empty cell."""
    is_none = np.array([text is None for text in texts], bool)
    return Cells(codes, objects([text or "" for text in texts]), is_none[codes] if is_none.any() else None)
