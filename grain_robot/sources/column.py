"""One field of one dataset, and the kinds of column that others are built on."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from grain_robot import threads
from grain_robot.codecs import decoding
from grain_robot.codecs.encoded import Encoded, ImageFile, Unit
from grain_robot.codecs.sink import FrameSink
from grain_robot.core.corrections import Correction
from grain_robot.core.field import Field, empty_rows
from grain_robot.errors import DamagedRowError, DatasetError
from grain_robot.storage.location import Location

T = TypeVar("T")
FRAMES_A_TASK = 32


class RowFault(Exception):
    """A row cannot be read. The source that was asked words this as a DamagedRowError, in its own numbering.

    `index` is a place in the rows that were asked for, so a view renumbers nothing. The cause gives the kind of fault:
    an OSError may pass, and any other means that the stored bytes are wrong. If the fault lies at another step of that
    row's episode, `offset` leads there.
    """

    def __init__(self, index: int, file: Location | str | None, cause: Exception, offset: int = 0) -> None:
        super().__init__(index, file, cause, offset)
        self.index = index
        self.file = file
        self.cause = cause
        self.offset = offset

    def among(self, places: Sequence[int] | np.ndarray) -> "RowFault":
        """The same fault among more rows, in which those that were asked for stand at `places`."""
        return RowFault(int(places[self.index]), self.file, self.cause, self.offset)


@contextlib.contextmanager
def reading(file: Location, index: int = 0) -> Iterator[None]:
    """Turns a failed read of a file, or its wrong bytes, into a RowFault."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise RowFault(index, file, error) from error


class Part(NamedTuple):
    """Those of some rows that one column gives: at `places` among them stand its own `rows`."""

    column: "Column"
    places: np.ndarray
    rows: np.ndarray

    def ask(self, method: Callable[[np.ndarray], T]) -> T:
        """Calls a method of this part's column with its rows."""
        try:
            return method(self.rows)
        except (RowFault, DamagedRowError) as error:
            raise self.fault(error) from None

    def fault(self, error: RowFault | DamagedRowError) -> RowFault:
        """What an error of this part's column means for all the rows."""
        if isinstance(error, RowFault):
            return error.among(self.places)
        # It names a row that was asked for, or another of the same episode that was needed for it.
        steps = self.rows - (error.row - error.step)
        is_named = self.rows == error.row
        index = np.argmax(is_named) if is_named.any() else np.argmin(np.where(steps < 0, np.inf, steps))
        return RowFault(int(self.places[index]), error.file, error, int(error.row - self.rows[index]))


class Sampling(NamedTuple):
    """Says that a column's rows were taken from messages at other times."""

    rule: str
    # If the messages are out of reach, the rate of the rows that are left: a converted copy's, or 0 for the source's.
    kept_fps: float | None = None


class StoredRows(NamedTuple):
    """All the rows of an array or a video, which need not be its episodes' steps."""

    column: "Column"
    starts: np.ndarray  # Each episode's first row, followed by the number of rows.


class Column(abc.ABC):
    """One field of one dataset. Threads may share it. Rows are int64 arrays, which are not empty and are in range.

    The methods that take rows raise RowFault. A column that reads through a source, such as a user's, lets that
    source's DamagedRowError pass.
    """

    field: Field
    length: int  # The number of rows. Only a column with a `stamp` needs it.
    parts: Sequence["Column"] = ()  # The columns whose values it gives unchanged.
    inputs: Sequence["Column"] = ()  # The columns that its values are computed from.

    @abc.abstractmethod
    def read(self, rows: np.ndarray) -> np.ndarray:
        """A new array `[len(rows), ...]` of the field's type."""

    def fetch(self, rows: np.ndarray) -> Encoded | None:
        """The frames as they are stored, or None if that is not as files or video."""
        return None

    def image_files(self, rows: np.ndarray) -> list[ImageFile] | None:
        """One file for each row, which a store can keep as it is, or None."""
        return None

    def fill(self, rows: np.ndarray, sink: FrameSink) -> None:
        """Puts the image of `rows[i]` as the sink's frame `i`. Call it through `frames.fill`."""

        def put_piece(piece: slice) -> None:
            try:
                frames = self.read(rows[piece])
            except RowFault as fault:
                raise fault.among(range(piece.start, piece.stop)) from None
            for i, frame in enumerate(frames, piece.start):
                sink.put(i, frame)

        threads.for_each(put_piece, threads.pieces(len(rows), FRAMES_A_TASK))

    def located(self, rows: np.ndarray) -> list[Part]:
        """The columns that hold these rows themselves, below all views and lists."""
        return [Part(self, np.arange(len(rows)), rows)]

    def stamp(self) -> str | None:
        """Changes when the stored data does. None if that cannot be known. Ask a column that `located` gives."""
        return None

    def is_stored(self) -> bool:
        """Whether it has a `stamp`. That may have to look at many files, and this does not."""
        return type(self).stamp is not Column.stamp

    def codec_at(self, row: int) -> str | None:
        """`codec`, of a column that `located` gives. One that must read a row to know it reads this one."""
        return self.codec()

    def ends_of_groups(self, rows: np.ndarray) -> list[int]:
        """In video, the last two rows before the key frame that follows each of these.

        To give those, a decoder makes all the frames of the group. With reordered frames, the last alone would not do.
        """
        return []

    def segment_marks(self, rows: np.ndarray) -> np.ndarray:
        """Values that change where one segment ends and another begins. Ask a column that `located` gives."""
        return self.read(rows)

    def file_of(self, row: int) -> Location | str | None:
        """The file that holds a row, or else its dataset. Ask a column that `located` gives."""
        return None

    # A format overrides these properties. Each says here how it follows from other columns, so views and lists have
    # no code for any of them.

    def is_remote(self) -> bool:
        """Whether every read waits for a network."""
        return any(part.is_remote() for part in self.parts)

    def codec(self) -> str | None:
        """How the values are compressed, in words for the user."""
        return _agreed(part.codec() for part in self.parts)

    def size_in_rlds(self) -> tuple[int, ...] | None:
        """The height and width of an image field in the RLDS files that it comes from, if those are known."""
        return _agreed(part.size_in_rlds() for part in self.parts)

    def samplings(self) -> set[Sampling]:
        """One for each way in which rows were made. It is empty for data that was stored with one row a step."""
        found = set().union(*(part.samplings() for part in self.parts))
        for column in self.inputs:
            found.update(Sampling(rule, kept_fps or 0) for rule, kept_fps in column.samplings())
        return found

    def is_derived(self) -> bool:
        return any(column.is_derived() for column in self._origins())

    def corrections(self) -> list[Correction]:
        """The mended defaults that change what this gives. Only the restore of an older state asks."""
        found = []
        for column in self._origins():
            found += column.corrections()
        return found

    def _origins(self) -> Sequence["Column"]:
        return [*self.parts, *self.inputs]


def _agreed(values: Iterable[T | None]) -> T | None:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


class EncodedColumn(Column):
    """Frames that are stored as image files or video. A format implements `fetch`, and this does the rest."""

    files_a_task = 16

    @abc.abstractmethod
    def fetch(self, rows: np.ndarray) -> Encoded: ...

    def pieces(self, rows: np.ndarray) -> Iterable[np.ndarray]:
        """The places of the rows that are fetched together from a disk, just before they are decoded."""
        places = np.argsort(rows, kind="stable")
        return [places[piece] for piece in threads.pieces(len(rows), self.files_a_task)]

    def read(self, rows: np.ndarray) -> np.ndarray:
        out = empty_rows(self.field, len(rows))
        if self.field.kind == "image":
            self.fill(rows, FrameSink(self.field.shape, self.field.dtype, out))
            return out
        for place, file in enumerate(self.image_files(rows) or ()):  # Their size varies, so they fit no sink.
            try:
                out[place] = decoding.pixels_of(file, self.field.shape, self.field.dtype)
            except ValueError as error:
                raise RowFault(place, self.file_of(int(rows[place])), error) from error
        return out

    def image_files(self, rows: np.ndarray) -> list[ImageFile] | None:
        files = [unit for unit in self.fetch(rows).units if isinstance(unit, ImageFile)]
        return files if len(files) == len(rows) else None

    def fill(self, rows: np.ndarray, sink: FrameSink) -> None:
        def fetch_and_decode(places: np.ndarray) -> None:
            try:
                decoding.decode(self.fetch(rows[places]), sink.part(places.tolist()))
            except RowFault as fault:
                raise fault.among(places) from None
            except decoding.FrameError as error:
                place = int(places[error.place])
                raise RowFault(place, self.file_of(int(rows[place])), error.cause) from None

        if self.is_remote():  # A network's delay is hidden only if all requests are out at once.
            fetch_and_decode(np.arange(len(rows)))
        else:
            threads.for_each(fetch_and_decode, self.pieces(rows))


class ComposedColumn(Column):
    """Rows of other columns, in another order. A subclass sets `parts`, and says in `route` where each row is."""

    @abc.abstractmethod
    def route(self, rows: np.ndarray) -> list[Part]: ...

    def located(self, rows: np.ndarray) -> list[Part]:
        found = []
        for part in self.route(rows):
            for inner in part.column.located(part.rows):
                found.append(Part(inner.column, part.places[inner.places], inner.rows))
        return found

    def read(self, rows: np.ndarray) -> np.ndarray:
        out = empty_rows(self.field, len(rows))

        def read_part(part: Part) -> None:
            out[part.places] = part.ask(part.column.read)

        threads.for_each(read_part, self.route(rows), self.is_remote())
        return out

    def fetch(self, rows: np.ndarray) -> Encoded | None:
        units: list[Unit] = []
        places = []
        for part in self.route(rows):
            encoded = part.ask(part.column.fetch)
            if encoded is None:
                return None
            units += encoded.units
            places += [part.places[list(own)].tolist() for own in encoded.places]
        return Encoded(units, places)

    def image_files(self, rows: np.ndarray) -> list[ImageFile] | None:
        by_place: dict[int, ImageFile] = {}
        for part in self.route(rows):
            files = part.ask(part.column.image_files)
            if files is None:
                return None
            by_place.update(zip(part.places.tolist(), files, strict=True))
        return [by_place[place] for place in range(len(rows))]


class ColumnsByName(dict[str, Column]):
    """The columns that a source has made so far. They may hold open files, so a pickle of it starts with none."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ColumnsByName, ()


class AbsentColumn(Column):
    """A field that is declared, but has no data."""

    def __init__(self, field: Field, reason: str) -> None:
        self.field = field
        self._reason = reason

    def read(self, rows: np.ndarray) -> np.ndarray:
        raise DatasetError(self._reason)
