"""The columns of a store."""

from collections.abc import Callable

import numpy as np

from grain_robot import threads
from grain_robot.codecs import images
from grain_robot.codecs.encoded import Encoded, ImageFile
from grain_robot.codecs.sink import FrameSink
from grain_robot.core.field import Field, empty_rows, objects
from grain_robot.errors import DatasetError, describe
from grain_robot.formats.store.arrays import decode_array
from grain_robot.formats.store.contents import Readable
from grain_robot.formats.store.tables import BlockError
from grain_robot.formats.store.values import decode_values
from grain_robot.sources.column import Column, EncodedColumn, RowFault, Sampling
from grain_robot.storage.location import Location

_RECORDS_A_TASK = 16


class StoreColumn(Column):
    def __init__(self, contents: Readable, name: str, field: Field) -> None:
        self.field = field
        self.length = contents.length
        self._contents = contents
        self._name = name
        self._stored = contents.stored_fields[name]

    def is_remote(self) -> bool:
        return self._contents.root.remote

    def stamp(self) -> str:
        return f"{self._contents.stamp}/{self._name}"

    def file_of(self, row: int) -> Location:
        return self._contents.file_of(row)

    def samplings(self) -> set[Sampling]:
        manifest = self._contents.manifest
        return {Sampling(rule, manifest["fps"]) for rule in manifest.get("tick_rules", {}).get(self._name, [])}

    def size_in_rlds(self) -> tuple[int, ...] | None:
        size = self._contents.rlds_sizes.get(self._name)
        return None if size is None else tuple(size)


class NumberColumn(StoreColumn):
    """The tables hold each step's value."""

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self._contents.cells(self._name, rows).astype(self.field.dtype, copy=False)


class StringColumn(StoreColumn):
    """The tables hold ids of strings, which are text, or the JSON of ragged values."""

    def read(self, rows: np.ndarray) -> np.ndarray:
        cells = self._contents.cells(self._name, rows)
        ids, inverse = np.unique(cells.ravel(), return_inverse=True)
        try:
            texts = objects(self._contents.strings(ids))[inverse]
        except BlockError as error:
            place = int(np.argmax(inverse == error.index)) // cells[0].size
            raise RowFault(place, self._contents.tables.file, error.cause) from error
        if self._stored.encoding == "text":
            return texts.reshape(cells.shape)
        return objects(decode_values(texts.tolist()))


class ArrayColumn(StoreColumn):
    """Each step is a record of numbers. Float colour images are among these, as they have no image format."""

    def codec(self) -> str | None:
        return "zlib" if self._stored.encoding == "zlib" else None

    def read(self, rows: np.ndarray) -> np.ndarray:
        out = empty_rows(self.field, len(rows))
        self._decode(rows, out.__setitem__)
        return out

    def fill(self, rows: np.ndarray, sink: FrameSink) -> None:
        self._decode(rows, sink.put)

    def _decode(self, rows: np.ndarray, put: Callable[[int, np.ndarray], None]) -> None:
        # A bucket gets all requests at once, to hide its latency. A disk is read piece by piece, just before use.
        fetched = self._contents.records(self._name, rows) if self.is_remote() else None

        def read_piece(piece: slice) -> None:
            try:
                records = self._contents.records(self._name, rows[piece]) if fetched is None else fetched[piece]
            except RowFault as fault:
                raise fault.among(range(piece.start, piece.stop)) from None
            for place, record in enumerate(records, piece.start):
                try:
                    values = decode_array(record, self._stored.encoding, self._stored.stored, self.field.shape)
                except ValueError as error:
                    raise RowFault(place, self.file_of(rows[place]), error) from error
                put(place, values.astype(self.field.dtype, copy=False))

        threads.for_each(read_piece, threads.pieces(len(rows), _RECORDS_A_TASK))


class ImageColumn(StoreColumn, EncodedColumn):
    """Each step is a record that is an image file."""

    def fetch(self, rows: np.ndarray) -> Encoded:
        records = self._contents.records(self._name, rows)
        return Encoded.of_stills([ImageFile(record, self._stored.is_bgr) for record in records])

    def codec(self) -> str | None:
        return self.codec_at(0) if self.length else None

    def codec_at(self, row: int) -> str:
        try:
            (record,) = self._contents.records(self._name, np.array([row]))
        except RowFault as fault:
            raise DatasetError(f"Cannot read {fault.file}: {describe(fault.cause)}.", file=str(fault.file)) from None
        return images.codec_of(record) + (images.IN_BGR if self._stored.is_bgr else "")


BY_ENCODING: dict[str, type[StoreColumn]] = {
    "numbers": NumberColumn,
    "text": StringColumn,
    "json": StringColumn,
    "raw": ArrayColumn,
    "zlib": ArrayColumn,
    "varints": ArrayColumn,
    "image": ImageColumn,
}
