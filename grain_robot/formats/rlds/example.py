"""The `tf.train.Example` message, parsed so that each item's place in the record is known.

Malformed bytes raise ValueError.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from grain_robot.formats.store.arrays import decode_varints

BYTES = 1
FLOATS = 2
INTEGERS = 3


@dataclasses.dataclass(frozen=True)
class Feature:
    """One key's list: `record[start:stop]`."""

    record: bytes
    kind: int  # 0 where the list is empty and has no type
    start: int
    stop: int

    def spans(self, kind: int) -> list[tuple[int, int]]:
        """Where each item of a bytes list lies, or each run of packed numbers."""
        if self.kind != kind and self.start < self.stop:
            raise ValueError("it is stored as another type than features.json declares")
        record = self.record
        spans = []
        for number, start, stop in _fields(record, self.start, self.stop):
            if number == 1:
                spans.append((start, stop))
        return spans

    def items(self) -> list[bytes]:
        first = next(_fields(self.record, self.start, self.stop), None)
        if first and self.kind == BYTES:  # An instruction is usually one string repeated for every step.
            entry = self.record[self.start : first[2]]
            count, rest = divmod(self.stop - self.start, len(entry))
            if not rest and self.record.startswith(entry * count, self.start):
                return [self.record[first[1] : first[2]]] * count
        return [self.record[start:stop] for start, stop in self.spans(BYTES)]

    def floats(self) -> np.ndarray:
        return np.frombuffer(self._packed(FLOATS), "<f4")

    def integers(self) -> np.ndarray:
        return decode_varints(self._packed(INTEGERS))

    def integer_spans(self, count: int) -> list[tuple[int, int]]:
        """Where each group of `count` packed integers lies."""
        spans: list[tuple[int, int]] = []
        for start, stop in self.spans(INTEGERS):
            ends = start + 1 + np.flatnonzero(np.frombuffer(self.record, np.uint8, stop - start, start) < 0x80)
            if len(ends) % count:
                raise ValueError("its numbers are not packed in whole steps; use `grain-robot convert`")
            spans += itertools.pairwise([start, *ends[count - 1 :: count].tolist()])
        return spans

    def _packed(self, kind: int) -> bytes:
        return b"".join(self.record[start:stop] for start, stop in self.spans(kind))


def parse_example(record: bytes) -> dict[str, Feature]:
    features = {}
    for _, table_start, table_stop in _fields(record, 0, len(record)):
        for _, entry_start, entry_stop in _fields(record, table_start, table_stop):
            entry = {number: span for number, *span in _fields(record, entry_start, entry_stop)}
            key_start, key_stop = entry.get(1, (0, 0))
            value_start, value_stop = entry.get(2, (0, 0))
            kind, start, stop = next(_fields(record, value_start, value_stop), (0, 0, 0))
            features[record[key_start:key_stop].decode()] = Feature(record, kind, start, stop)
    return features


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        try:
            byte = data[at]
        except IndexError:
            break
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise ValueError("an integer is malformed")


def _fields(data: bytes, at: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Each field's number and the span of its value. An unpacked number comes as a packed run of one."""
    while at < stop:
        tag, at = _varint(data, at)
        if tag & 7 == 2:
            size, at = _varint(data, at)
        elif tag & 7 == 0:
            size = _varint(data, at)[1] - at
        elif tag & 7 == 5:
            size = 4
        else:
            raise ValueError("the record is not an Example message")
        if at + size > stop:
            raise ValueError("the record is not an Example message")
        yield tag >> 3, at, at + size
        at += size
