"""Reads a table of labels in pieces: a dict of columns, or a parquet file. Bad content raises ValueError."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np

from grain_robot import threads
from grain_robot.errors import import_extra
from grain_robot.sources.labels.cells import Cells, factorized, text_cells

Piece: TypeAlias = dict[str, Cells]
FILE_RULE = "a table must be parquet or CSV, and a CSV file must be UTF-8, with commas, semicolons or tabs"
_ROWS_AT_ONCE = 1 << 19


class Table(Protocol):
    names: list[str]

    def pieces(self, as_text: Collection[str], as_numbers: Collection[str]) -> Iterator[Piece]:
        """The rows. A table whose cells have no types of their own is told those of some columns."""


class WidenedError(Exception):
    """A CSV column's first rows gave it too narrow a type. The table has widened it, and must be read again."""


class DictTable:
    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns = {name: _as_array(name, column) for name, column in columns.items()}
        if len(set(lengths := [len(column) for column in self._columns.values()])) > 1:
            raise ValueError(f"its columns differ in length: {dict(zip(columns, lengths, strict=True))}")
        self.names = list(columns)

    def pieces(self, as_text: Collection[str], as_numbers: Collection[str]) -> Iterator[Piece]:
        for piece in threads.pieces(max(map(len, self._columns.values()), default=0), _ROWS_AT_ONCE):
            yield {name: _cells_of_array(name, column[piece]) for name, column in self._columns.items()}


def _as_array(name: str, column: Any) -> np.ndarray:
    is_text = isinstance(column, list | tuple) and any(isinstance(each, str | bytes) for each in column)
    try:
        array = np.asarray(column, object if is_text else None)
    except ValueError as error:
        raise ValueError(f"the rows of {name!r} differ in shape") from error
    if not array.ndim:
        raise ValueError(f"{name!r} must be a list or an array with a value for each row, not {column!r:.80}")
    return array


def _cells_of_array(name: str, values: np.ndarray) -> Cells:
    if values.dtype.kind in "biuf":
        return Cells(values)
    if values.dtype.kind in "OSU" and values.ndim == 1:
        first = next((each for each in values if each is not None), "")
        if isinstance(first, str | bytes):
            texts, codes = factorized(values)
            if all(text is None or isinstance(text, str | bytes) for text in texts):
                return text_cells([text.decode() if isinstance(text, bytes) else text for text in texts], codes)
        else:  # Numbers among which some are None.
            is_empty = np.array([each is None for each in values])
            numbers = np.array([first if each is None else each for each in values])
            if numbers.dtype.kind in "biuf":
                return Cells(numbers, None, is_empty)
    raise ValueError(f"{name!r} must hold only numbers or only text")


class ParquetTable:
    def __init__(self, path: str) -> None:
        self._path = path
        self._parquet = import_extra("pyarrow.parquet", "labels")
        self.names = self._parquet.read_schema(path).names

    def pieces(self, as_text: Collection[str], as_numbers: Collection[str]) -> Iterator[Piece]:
        schema = self._parquet.read_schema(self._path)
        # Written out, a path in each of 27 million rows would take gigabytes.
        texts = [each.name for each in schema if "string" in str(each.type) and not each.type.num_fields]
        options = {"pre_buffer": False, "buffer_size": 1 << 20, "page_checksum_verification": True}
        with self._parquet.ParquetFile(self._path, read_dictionary=texts, **options) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                yield {name: cells_of_arrow(name, batch.column(name)) for name in self.names}


def cells_of_arrow(name: str, column: Any) -> Cells:
    from grain_robot.sources import parquet

    types = parquet.pa.types
    is_empty = column.is_null().to_numpy(zero_copy_only=False) if column.null_count else None
    kind = column.type.value_type if types.is_dictionary(column.type) else column.type
    if types.is_string(kind) or types.is_large_string(kind) or types.is_null(kind):
        coded = (column.cast("string") if types.is_null(kind) else column).dictionary_encode()
        return text_cells([*coded.dictionary.to_pylist(), None], coded.indices.fill_null(-1).to_numpy())
    try:
        known = column.drop_null()
        values = parquet.to_numpy(known, parquet.field_of(known, []))
    except ValueError as error:
        raise ValueError(f"{name!r} cannot be a field: {error}") from error
    if is_empty is None:
        return Cells(values)
    padded = np.zeros((len(column), *values.shape[1:]), values.dtype)
    padded[~is_empty] = values
    return Cells(padded, None, is_empty)
