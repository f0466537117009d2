"""A folder of annotations while it is written: what is stored so far, and how it becomes finished.

Hosts never write to the same file. Each call adds a part to its host's own subfolder. When all of a host's rows are
stored, in parts of any earlier call, it leaves a receipt that says where. The host that finds all receipts finishes.
"""

import hashlib
import json
import os
import pathlib
import uuid
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from grain_robot import threads
from grain_robot.conversion.claiming import require_empty
from grain_robot.core.field import step_bytes
from grain_robot.core.tree import Flat
from grain_robot.sources.annotations import records
from grain_robot.sources.annotations.layout import LAYOUT, Layout
from grain_robot.sources.annotations.manifest import MANIFEST, Manifest
from grain_robot.sources.annotations.parts import Parts, file_of
from grain_robot.storage import documents
from grain_robot.storage.local import Local
from grain_robot.storage.location import Location
from grain_robot.storage.stamps import Stamp

_RECEIPT = "receipt.json"
_LONGEST_TURN = 8192  # rows
_TURNS_A_HOST = 8
_CHECKED_BYTES = 16 << 20
_NOWHERE = -1


class Host(NamedTuple):
    number: int
    total: int

    @property
    def name(self) -> str:
        return f"host-{self.number}-of-{self.total}"

    def rows(self, count: int) -> np.ndarray:
        """Its share of so many rows. Hosts take turns, so what is left after a kill is shared evenly too."""
        turn = max(1, min(count // (self.total * _TURNS_A_HOST), _LONGEST_TURN))
        rows = (np.arange(self.number * turn, count, self.total * turn)[:, None] + np.arange(turn)).ravel()
        return rows[rows < count]


def is_finished(folder: Location) -> bool:
    return (folder / MANIFEST).size() is not None


def layout_in(folder: Location) -> Layout | None:
    """None if nothing is stored yet. Refuses a folder that holds anything else."""
    names = os.listdir(folder.path) if os.path.exists(folder.path) else []
    if (folder / LAYOUT).size() is not None:  # Asked second, as another host writes it before anything else.
        return Layout.load(folder)
    require_empty(folder, sorted(names))
    return None


def claim(folder: Location, layout: Layout) -> Layout:
    """Gives the folder this layout, unless another host has given it one. Returns the one that it has."""
    with Local(folder.path).locked():
        if (folder / LAYOUT).size() is None:
            _publish(folder / LAYOUT, layout.save)
    return Layout.load(folder)


def _publish(file: Location, write: Callable[[pathlib.Path], object]) -> None:
    with file.parent.scratch() as scratch:
        write(pathlib.Path(scratch, file.name))
        file.publish(pathlib.Path(scratch, file.name))


def _parts_in(folder: Location, layout: Layout) -> Iterator[tuple[str, Parts]]:
    for log in sorted(pathlib.Path(folder.path).glob(f"host-*/part-*.{records.LOG}")):
        stem = f"{log.parent.name}/{log.stem}"
        try:
            yield stem, Parts([folder / stem], layout.fields)
        except FileNotFoundError:  # Its rows are computed again.
            continue


def _sound(part: Parts, layout: Layout, offsets: np.ndarray) -> np.ndarray:
    """Those of the offsets at which every column is as it was written."""
    is_sound = np.ones(len(offsets), bool)
    for column, field in enumerate(layout.fields.values()):
        for piece in threads.pieces(len(offsets), 1 + _CHECKED_BYTES // max(step_bytes(field), 64)):
            some = offsets[piece]
            is_sound[piece] &= records.are_sound(column, records.sums_of(part.stored(column, some)), part.log[some])
    return offsets[is_sound]


def some_stored(folder: Location, layout: Layout, count: int) -> tuple[np.ndarray, Flat] | None:
    """Up to so many rows that were stored together, with their values. None if there are none."""
    for _, part in _parts_in(folder, layout):
        for start in range(0, len(part.log), count):
            offsets = _sound(part, layout, np.arange(start, min(start + count, len(part.log))))
            offsets = offsets[part.log["is_blank"][offsets] == 0]
            if len(offsets):
                columns = {}
                for column, name in enumerate(layout.fields):
                    columns[name] = part.values(column, part.stored(column, offsets))
                return part.log["row"][offsets], columns
    return None


class Share:
    """One host's rows, and where each is stored. Hold the lock of `own_folder` while you use it."""

    def __init__(self, folder: Location, layout: Layout, host: Host) -> None:
        self._folder = folder
        self._layout = layout
        self._host = host
        self.own_folder = Local(f"{folder.path}/{host.name}")
        self.rows = host.rows(len(layout.steps))
        self._stems: list[str] = []
        self._part_of = np.full(len(self.rows), _NOWHERE, np.int32)
        self._offsets = np.zeros(len(self.rows), np.int64)
        self._new_stem = f"{host.name}/part-{uuid.uuid4().hex[:12]}"

    @property
    def new_part(self) -> Location:
        """The stem of the part that this call writes."""
        return self._folder / self._new_stem

    def find_stored(self) -> np.ndarray:
        """Looks through all parts for its rows, and returns those that are still to compute."""
        for stem, part in _parts_in(self._folder, self._layout):
            if len(self.rows):
                rows = part.log["row"]
                places = np.minimum(np.searchsorted(self.rows, rows), len(self.rows) - 1)
                is_wanted = (self.rows[places] == rows) & (self._part_of[places] == _NOWHERE)
                offsets = _sound(part, self._layout, np.flatnonzero(is_wanted))
                self._note(stem, places[offsets], offsets)
        return self.rows[self._part_of == _NOWHERE]

    def note_written(self, rows: np.ndarray) -> None:
        """Says that the new part holds these rows, in this order."""
        self._note(self._new_stem, np.searchsorted(self.rows, rows), np.arange(len(rows)))

    def _note(self, stem: str, places: np.ndarray, offsets: np.ndarray) -> None:
        self._part_of[places] = len(self._stems)
        self._offsets[places] = offsets
        self._stems.append(stem)

    def hand_in(self) -> None:
        """Leaves the receipt for all its rows, and finishes the folder if the other hosts have left theirs."""
        goes_on = (np.diff(self.rows) == 1) & (np.diff(self._offsets) == 1) & (np.diff(self._part_of) == 0)
        starts = np.flatnonzero(np.append(True, ~goes_on)[: len(self.rows)])
        runs = []
        for start in starts.tolist():
            runs.append([int(self.rows[start]), self._stems[self._part_of[start]], int(self._offsets[start])])
        changed = {}
        for stem in {stem for _, stem, _ in runs}:
            for name in _files_of(str(stem), self._layout):
                with (self._folder / name).stream() as file:
                    os.fsync(file.fileno())
                    changed[name] = Stamp.of(file.fileno()).changed
        receipt = json.dumps({"layout": self._layout.digest, "runs": runs, "changed": changed})
        _publish(self.own_folder / _RECEIPT, lambda file: file.write_text(receipt))
        _finish_if_complete(self._folder, self._layout, self._host.total)


def _files_of(stem: str, layout: Layout) -> list[str]:
    return [f"{stem}.{kind}" for kind in records.kinds_of_files(layout.fields)]


def _finish_if_complete(folder: Location, layout: Layout, host_count: int) -> None:
    runs = []
    changed: dict[str, int] = {}
    for number in range(host_count):
        file = folder / Host(number, host_count).name / _RECEIPT
        if file.size() is None:
            return
        receipt = documents.read_json(file)
        with documents.parsing(file):
            if receipt["layout"] != layout.digest:
                raise ValueError("that host annotated other steps or columns; call gr.annotate there again")
            runs += receipt["runs"]
            for name, time in receipt["changed"].items():
                changed[name] = min(time, changed.get(name, time))
    manifest = _manifest(folder, layout, sorted(runs), changed)
    with Local(folder.path).locked():
        if not is_finished(folder):
            _publish(folder / MANIFEST, manifest.save)


def _manifest(folder: Location, layout: Layout, runs: list[list], changed: dict[str, int]) -> Manifest:
    """Each run is its first row, the stem of its part, and its offset there."""
    parts = {stem: Parts([folder / stem], layout.fields) for stem in sorted({stem for _, stem, _ in runs})}
    ends = [first for first, _, _ in runs[1:]] + [len(layout.steps)]
    digest = hashlib.sha256(layout.digest.encode())
    has_blanks = False
    for (first, stem, offset), end in zip(runs, ends, strict=True):
        log = parts[stem].log[offset : offset + end - first]
        with documents.parsing(file_of(folder / stem, records.LOG)):
            if not np.array_equal(log["row"], np.arange(first, end)):
                raise ValueError("it has lost rows since they were stored; call gr.annotate again on every host")
        digest.update((log["content"].astype("<u8") << 8 | log["is_blank"]).astype("<u8").data)
        has_blanks |= bool(log["is_blank"].any())
    sizes = {name: (folder / name).size() or 0 for name in changed}
    number_of = {stem: number for number, stem in enumerate(parts)}
    numbered = [[first, number_of[stem], offset] for first, stem, offset in runs]
    columns = list(layout.fields)
    return Manifest(digest.hexdigest()[:32], layout.digest, columns, list(parts), numbered, sizes, changed, has_blanks)
