"""Reads a table of labels in pieces: a dict of columns, or a parquet or CSV file. Bad content raises ValueError."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from grain_robot import threads
from grain_robot.core.field import objects
from grain_robot.errors import import_extra
from grain_robot.sources.labels.cells import Cells, factorized, text_cells, tidied

Piece: TypeAlias = dict[str, Cells]
FILE_RULE = (
    "a table must be parquet or CSV, and a CSV file must be UTF-8 with commas, and begin with the columns' names"
)
_ROWS_AT_ONCE = 1 << 19
_CSV_BYTES_AT_ONCE = 4 << 20
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
_NO_NUMBER = ["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None"]


class WidenedError(Exception):
    """A CSV column's first rows gave it too narrow a type. The table has widened it, and must be read again."""


class DictTable:
    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns = {name: _as_array(name, column) for name, column in columns.items()}
        if len(set(lengths := [len(column) for column in self._columns.values()])) > 1:
            raise ValueError(f"its columns differ in length: {dict(zip(columns, lengths, strict=True))}")
        self.names = list(columns)

    def pieces(self, as_text: Collection[str]) -> Iterator[Piece]:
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
        self._path, self._parquet = path, import_extra("pyarrow.parquet", "labels")
        self.names = self._parquet.read_schema(path).names

    def pieces(self, as_text: Collection[str]) -> Iterator[Piece]:
        schema = self._parquet.read_schema(self._path)
        # Written out, a path in each of 27 million rows would take gigabytes.
        texts = [each.name for each in schema if "string" in str(each.type) and not each.type.num_fields]
        options = {"pre_buffer": False, "buffer_size": 1 << 20, "page_checksum_verification": True}
        with self._parquet.ParquetFile(self._path, read_dictionary=texts, **options) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                yield {name: _cells_of_arrow(name, batch.column(name)) for name in self.names}


class CsvTable:
    def __init__(self, path: str) -> None:
        self._path, self._csv = path, import_extra("pyarrow.csv", "labels")
        self._types: dict[str, str] = {}
        try:
            with self._opened() as reader:
                self.names, self._types = reader.schema.names, {e.name: _csv_type(e.type) for e in reader.schema}
        except ValueError as error:
            raise ValueError(f"{FILE_RULE}, unlike this one ({str(error)!r:.200})") from error

    def _opened(self) -> Any:
        return self._csv.open_csv(
            self._path,
            self._csv.ReadOptions(use_threads=False, block_size=_CSV_BYTES_AT_ONCE),
            self._csv.ParseOptions(newlines_in_values=True),
            self._csv.ConvertOptions(
                column_types=self._types,
                null_values=_NO_NUMBER,
                true_values=_spellings("true"),
                false_values=_spellings("false"),
            ),
        )

    def pieces(self, as_text: Collection[str]) -> Iterator[Piece]:
        """The columns `as_text` are not taken for numbers, so that a name such as 007 stays as it is."""
        self._types |= dict.fromkeys(as_text, "string")
        try:
            with self._opened() as reader:
                for batch in reader:
                    piece = {name: _trimmed(_cells_of_arrow(name, batch.column(name))) for name in self.names}
                    for name in piece.keys() - as_text:
                        _refuse_spoilt_numbers(name, piece[name])
                    yield piece
        except ValueError as error:
            if not (found := re.search(r"column #(\d+).*conversion error to int64", str(error))):
                raise
            self._types[self.names[int(found[1])]] = "double"
            raise WidenedError from error


def _spellings(word: str) -> list[str]:
    return [space + each for space in ("", " ") for each in (word, word.title(), word.upper())]


def _trimmed(cells: Cells) -> Cells:
    return cells if cells.texts is None else cells._replace(texts=objects(list(map(tidied, cells.texts))))


def _refuse_spoilt_numbers(name: str, cells: Cells) -> None:
    """One cell such as `#DIV/0!` or `1,250` would make a column of scores text."""
    if cells.texts is None or not len(cells.values):
        return
    is_number = np.array([bool(_NUMBER.fullmatch(text)) for text in cells.texts])[cells.values]
    is_odd = ~is_number & np.array([text not in _NO_NUMBER for text in cells.texts])[cells.values]
    if 0 < is_odd.sum() <= is_number.sum():
        odd = cells.texts[cells.values[is_odd]]
        raise ValueError(
            f"{name!r} is mostly numbers, but has {odd[0]!r:.40}. Correct that, or use parquet if the column is text"
        )


def _csv_type(inferred: Any) -> str:
    """Dates and the like stay text. A column that starts empty is taken for numbers."""
    return {"int64": "int64", "double": "double", "bool": "bool", "null": "double"}.get(str(inferred), "string")


def _cells_of_arrow(name: str, column: Any) -> Cells:
    from grain_robot.sources.lerobot import parquet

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


Table: TypeAlias = DictTable | ParquetTable | CsvTable


def open_table(path: str) -> Table:
    return (ParquetTable if path.lower().endswith((".parquet", ".pq")) else CsvTable)(path)
