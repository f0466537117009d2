"""The messages of one stream across all the recordings of a catalog."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from grain_robot.caches.memory import memory
from grain_robot.core.field import Field, empty_rows
from grain_robot.core.rows import block_of, groups, starts_of
from grain_robot.formats.recordings.recording import Recording
from grain_robot.formats.recordings.values.selecting import Query, Selection, select
from grain_robot.sources.column import Column, RowFault
from grain_robot.sources.timed.track import Beat, Strand

DAMAGED = "its message is damaged"


@dataclasses.dataclass(eq=False)
class TopicStrand(Strand):
    recordings: Sequence[Recording]
    topics: Mapping[int, str]  # By recording, the topic's name. One that is lost or left out has none.
    clock: str
    field: Field
    beat: Beat
    starts: np.ndarray  # Each recording's first row.
    # Its values in memory go by this, as they would otherwise keep the whole source alive.
    key: object = dataclasses.field(default_factory=object, init=False)
    is_dear = True

    @abc.abstractmethod
    def _rows_and_numbers(self, recording: int) -> tuple[np.ndarray, np.ndarray]:
        """The stream's messages: their rows from the recording's first, and their numbers among those of the topic."""

    def file_of(self, row: int) -> str:
        return self.recordings[int(block_of(self.starts, np.array(row)))].path

    def messages(self, recording: int) -> tuple[np.ndarray, np.ndarray]:
        def load() -> tuple[np.ndarray, np.ndarray]:
            rows, numbers = self._rows_and_numbers(recording)
            times = self.recordings[recording].array(self.topics[recording], self.clock)[numbers]
            order = np.argsort(times, kind="stable")
            return times[order], self.starts[recording] + rows[order]

        return memory.get((self.key, "times", recording), load)


def message_numbers(recording: Recording, topic: str, selection: Selection) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of a stream's messages, and which are damaged. Those count, as nothing says that they do not."""
    damaged = recording.array(topic, "damaged")
    readable = np.delete(np.arange(recording.topic(topic).messages), damaged)
    numbers = np.sort(np.concatenate([readable[selection.messages], damaged]))
    return numbers, np.isin(numbers, damaged)


@dataclasses.dataclass(eq=False)
class ValueStrand(TopicStrand):
    """Numbers or text, which the index holds."""

    query: Query

    def make_column(self) -> Column:
        return _ValueColumn(self)

    def _rows_and_numbers(self, recording: int) -> tuple[np.ndarray, np.ndarray]:
        rows = np.arange(self.beat.messages[recording])
        if len(rows) == self.recordings[recording].topic(self.topics[recording]).messages:
            return rows, rows
        return rows, memory.get((self.key, "numbers", recording), lambda: self.loaded(recording)[0])

    def loaded(self, number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A recording's message numbers, which of them are damaged, and their values."""

        def load() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            recording = self.recordings[number]
            selection = select(recording.table(self.topics[number]), self.query)
            numbers, is_damaged = message_numbers(recording, self.topics[number], selection)
            values = np.zeros((len(numbers), *self.field.shape), self.field.dtype)
            values[~is_damaged] = selection.values.reshape(-1, *self.field.shape)
            return numbers, is_damaged, values

        return memory.get((self.key, "values", number), load)


class _ValueColumn(Column):
    def __init__(self, strand: ValueStrand) -> None:
        self.field = strand.field
        self._strand = strand

    def read(self, rows: np.ndarray) -> np.ndarray:
        out = empty_rows(self.field, len(rows))
        for recording, places in groups(block_of(self._strand.starts, rows)):
            _, is_damaged, values = self._strand.loaded(recording)
            own_rows = rows[places] - self._strand.starts[recording]
            if is_damaged[own_rows].any():
                place = int(places[np.argmax(is_damaged[own_rows])])
                raise RowFault(place, self._strand.recordings[recording].path, ValueError(DAMAGED))
            out[places] = values[own_rows]
        return out

    def file_of(self, row: int) -> str:
        return self._strand.file_of(row)


def beat_and_starts(beats: Mapping[int, Sequence[int]], rows: Mapping[int, int], count: int) -> tuple[Beat, np.ndarray]:
    """Puts the numbers of some of `count` recordings into arrays."""
    table = np.zeros((count, len(Beat._fields)), np.int64)
    table[list(beats)] = np.array(list(beats.values()), np.int64).reshape(-1, len(Beat._fields))
    counts = np.zeros(count, np.int64)
    counts[list(rows)] = list(rows.values())
    return Beat(*table.T), starts_of(counts)
