"""Parquet columns as NumPy arrays. Damage raises ValueError or OSError."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from grain_robot.caches.memory import memory
from grain_robot.core.field import Field
from grain_robot.errors import import_extra
from grain_robot.storage.files import Files, OpenFile, Piece

pa = import_extra("pyarrow", "lerobot")
pq = import_extra("pyarrow.parquet", "lerobot")

_IMAGES_AT_ONCE = 128
_SMALL_FILE, _LIKELY_FOOTER = 256 << 10, 64 << 10  # bytes


class _Table(pq.ParquetFile):  # type: ignore[name-defined]
    read_ahead: Callable[[list[str]], contextlib.AbstractContextManager[object]]


def _pieces(files: Files, path: str, spans: list[tuple[int, int]]) -> list[Piece]:
    pieces = []
    for (offset, _), data in zip(spans, files.fetch([(path, *span) for span in spans]), strict=True):
        if isinstance(data, OSError):
            raise data
        pieces.append((offset, data))
    return pieces


def _footer(file: OpenFile) -> list[Piece]:
    """The end of a file, which says where its columns are, or all of a small file."""
    start = 0 if file.size <= _SMALL_FILE else file.size - _LIKELY_FOOTER
    end = file.read(start, file.size - start)
    first = file.size - 8 - int.from_bytes(end[-8:-4], "little")
    return [(first, file.read(first, start - first) + end)] if 0 <= first < start else [(start, end)]


def _column_spans(table: _Table, names: list[str]) -> list[tuple[int, int]]:
    metadata = table.metadata
    numbers = [number for number, path in enumerate(table.reader.column_paths) if path[0] in names]
    spans = []
    for group in range(table.num_row_groups):
        for number in numbers:
            chunk = metadata.row_group(group).column(number)
            start = min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]))
            spans.append((start, chunk.total_compressed_size))
    return spans


@contextlib.contextmanager
def opened(files: Files, path: str) -> Iterator[Any]:
    with files.opened(path) as file:
        footer = (
            memory.get(("footer", files.digest_of([path])), functools.partial(_footer, file)) if files.is_ranged else []
        )

        def read_ahead(names: list[str]) -> contextlib.AbstractContextManager[object]:
            """Fetches these columns all at once, where Arrow would ask for each of each row group in turn."""
            spans = _column_spans(table, names) if footer and footer[0][0] else []
            return file.holding(_pieces(files, path, spans) if spans else [])

        with file.holding(footer), _table_in(file.for_library()) as table:
            table.read_ahead = read_ahead
            yield table


@contextlib.contextmanager
def _table_in(file: str | BinaryIO) -> Iterator[_Table]:
    try:
        with (
            pa.OSFile(file) if isinstance(file, str) else pa.PythonFile(file, "r") as stream,  # Faster than a path.
            _Table(stream, pre_buffer=False, page_checksum_verification=True) as table,
        ):
            yield table
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        # Arrow calls wrong bytes an OSError too.
        raise ValueError(f"the parquet file is cut short or damaged ({error})") from error


def _require(parquet: Any, names: list[str]) -> None:
    if absent := set(names).difference(parquet.schema_arrow.names):
        raise ValueError(f"it has no column {min(absent)!r}")


def columns(parquet: Any, names: list[str]) -> Any:
    _require(parquet, names)
    with parquet.read_ahead(names):
        return parquet.read_row_groups(range(parquet.num_row_groups), names, use_threads=False)


def column(parquet: Any, name: str) -> Any:
    return columns(parquet, [name]).column(name)


def image_files(parquet: Any, name: str, row_group: int) -> list[bytes | None]:
    """Each row's image file, or None. Arrow gets a few rows at a time, so that it never holds all the images."""
    _require(parquet, [name])
    cells = []
    is_struct = holds_images(parquet, name)
    for batch in parquet.iter_batches(_IMAGES_AT_ONCE, [row_group], [name], use_threads=False):
        values = batch.column(name)
        cells += (values.flatten()[values.type.get_field_index("bytes")] if is_struct else values).to_pylist()
    if len(cells) != parquet.metadata.row_group(row_group).num_rows:
        raise ValueError("the parquet file is damaged: a row group has another number of rows than it declares")
    found = (cell.get("bytes") if isinstance(cell, dict) else cell for cell in cells)
    return [cell if isinstance(cell, bytes) else None for cell in found]


def holds_images(parquet: Any, name: str) -> bool:
    kind = parquet.schema_arrow.field(name).type
    return pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0


def holds_text(parquet: Any, name: str) -> bool:
    return parquet.schema_arrow.field(name).type in (pa.string(), pa.large_string())


def holds_messages(parquet: Any, name: str) -> bool:
    kind = parquet.schema_arrow.field(name).type
    return (pa.types.is_list(kind) or pa.types.is_large_list(kind)) and pa.types.is_struct(kind.value_type)


def _flat(values: Any) -> tuple[Any, tuple[int, ...]]:
    """The innermost values of nested lists, and the shape of one row."""
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    shape: tuple[int, ...] = ()
    while True:
        if isinstance(values, pa.ExtensionArray):
            values = values.storage
        elif isinstance(values, pa.DictionaryArray):
            values = values.dictionary_decode()
        elif isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
            sizes = values.value_lengths().to_numpy(zero_copy_only=False)
            if values.null_count or (sizes != sizes[:1]).any():
                raise ValueError("its rows differ in length")
            values = values.flatten()
            shape = (*shape, int(sizes[0]) if len(sizes) else 0)
        else:
            return values, shape


def field_of(values: Any, declared: list[int]) -> Field:
    """The column's own type, which `info.json` often misstates, and its shape."""
    flat, shape = _flat(values)
    text = pa.types.is_string(flat.type) or pa.types.is_large_string(flat.type)
    if not (text or pa.types.is_integer(flat.type) or pa.types.is_floating(flat.type) or flat.type == pa.bool_()):
        raise ValueError(f"columns of {flat.type} are not supported")
    if len(shape) == 1 and len(declared) > 1 and math.prod(declared) == shape[0]:
        shape = tuple(declared)
    return Field(shape, str if text else flat[:0].to_numpy(zero_copy_only=False).dtype)


def to_numpy(values: Any, field: Field) -> np.ndarray:
    flat, shape = _flat(values)
    if math.prod(shape) != math.prod(field.shape):
        raise ValueError(f"its rows are {shape}, but {field.shape} in the first file")
    if flat.null_count and field.dtype.kind not in "fO":
        raise ValueError("it has empty cells")
    array = (flat.fill_null("") if field.kind == "text" else flat).to_numpy(zero_copy_only=False)
    if not np.can_cast(array.dtype, field.dtype, "same_kind"):
        raise ValueError(f"it is {array.dtype}, but {field.dtype} in the first file")
    return array.astype(field.dtype, copy=False).reshape(len(values), *field.shape)
