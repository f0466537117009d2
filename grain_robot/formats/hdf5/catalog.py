"""What each array is across all episodes: a field, a constant, or something that stops whoever reads it."""

import collections
import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from grain_robot.core.field import Field
from grain_robot.formats.hdf5.constants import Constant, judged
from grain_robot.formats.hdf5.episodes import Array
from grain_robot.formats.hdf5.kinds import Kind
from grain_robot.formats.hdf5.listing import Listing

_OPEN_APART = "To read it, open only the files that agree: as a list, or by files=."


@dataclasses.dataclass
class Stored:
    """An array that all episodes have alike, though its rows need not be their steps. Each list is by episode."""

    field: Field
    codec: str | None
    rows: np.ndarray
    chunk_rows: np.ndarray
    offsets: np.ndarray  # Where it lies in the file if it is one piece of the field's type, or else 0.
    is_encoded: np.ndarray  # Whether its rows are image files.
    is_bgr: np.ndarray  # Whether those are decoded as OpenCV does it.
    index: str | None = None  # The array that has the step of each row, if the layout says so.


class Catalog:
    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self.stored: dict[str, Stored] = {}
        self.fields: dict[str, Field] = {}
        self.constants: list[str] = []  # Arrays that are metadata.
        self.absent: dict[str, str] = {}
        self.missing: dict[str, dict[int, str]] = {}  # For a field that `streams` names, the episodes that lack it.
        self.empty: set[str] = set()  # Those of the absent that have no rows anywhere.
        self._kinds = listing.kinds_with_steps()
        having = collections.defaultdict(list)
        for kind in self._kinds:
            for name in (*kind.form.arrays, *kind.form.unsupported):
                having[name].append(kind)
        for name in sorted(having):
            if reason := self._add(name, having[name]):
                self.absent[name] = reason

    def _used(self, kind: Kind) -> np.ndarray:
        """Which of a kind's episodes have steps."""
        return self.listing.lengths[kind.episodes] > 0

    def _where(self, kind: Kind) -> str:
        return self.listing.where(int(kind.episodes[self._used(kind)][0]))

    def _add(self, name: str, kinds: Sequence[Kind]) -> str | None:
        """Returns why the array is no field, unless it is a constant."""
        for kind in kinds:
            if name in kind.form.unsupported:
                return f"{self._where(kind)}: cannot read {name!r}: {kind.form.unsupported[name]}."
        episodes = np.concatenate([kind.episodes[self._used(kind)] for kind in kinds])
        rows = np.concatenate([kind.rows_of(name)[self._used(kind)] for kind in kinds])
        lengths = self.listing.lengths[episodes]
        if not rows.any():
            self.empty.add(name)
            return f"{name!r} is empty in {self.listing.folder}."
        constant = judged(name, kinds, rows, lengths)
        if constant is not Constant.NO:
            self.constants.append(name)
        if constant is Constant.YES:
            return None
        if problem := self._store(name, kinds):
            return problem
        is_named = name in self.listing.description.with_a_row_a_step
        has_one_more = re.fullmatch(kinds[0].layout.one_more, name) or (is_named and (rows == lengths + 1).all())
        misfits = (rows != lengths) & ~(bool(has_one_more) & (rows == lengths + 1))
        if misfits.any():
            return self._misfit(name, int(episodes[misfits].min()), is_metadata=constant is Constant.PERHAPS)
        self.fields[name] = self.stored[name].field
        return None

    def _store(self, name: str, kinds: Sequence[Kind]) -> str | None:
        """Notes how the array is stored, or returns why it cannot be read at all."""
        if len(kinds) < len(self._kinds):
            lacking = [kind for kind in self._kinds if name not in kind.form.arrays]
            unlike = f"has no {name!r}, unlike {self._where(kinds[0])}."
            if name not in self.listing.description.with_a_row_a_step:
                advice = "To read it in the episodes that have it, name it in streams=, and leave the others out."
                return f"{self._where(lacking[0])} {unlike} {advice}"
            episodes = np.concatenate([kind.episodes[self._used(kind)] for kind in lacking]).tolist()
            self.missing[name] = {episode: f"{self.listing.where(episode)} {unlike}" for episode in episodes}
        kinds = [kind for kind in kinds if kind.rows_of(name).any()]  # An empty array may have any shape.
        arrays = [kind.form.arrays[name] for kind in kinds]
        picture = next((array.field for array in arrays if array.rows_are == "files"), None)
        if picture is None and any(array.rows_are == "bytes" for array in arrays):
            return f"{self._where(kinds[0])}: cannot read {name!r}: its rows are bytes that are neither JPEG nor PNG."
        fields = [picture if picture and array.rows_are in ("bytes", "either") else array.field for array in arrays]
        if problem := self._disagreement(name, kinds, fields):
            return problem
        count = len(self.listing.lengths)
        field = Field(fields[0].shape, np.result_type(*{each.dtype for each in fields}), fields[0].kind)
        stored = Stored(field, _codec_of(arrays), *np.zeros((3, count), np.int64), *np.zeros((2, count), bool))
        stored.chunk_rows[:] = 1
        for kind, array in zip(kinds, arrays, strict=True):
            stored.rows[kind.episodes] = np.maximum(kind.rows_of(name), 0)
            stored.chunk_rows[kind.episodes] = array.chunk_rows
            if array.field == field:
                stored.offsets[kind.episodes] = kind.offsets_of(name)
            if picture and array.rows_are != "values":
                stored.is_encoded[kind.episodes] = True
                if problem := self._note_channels(name, kind, stored):
                    return problem
        index = kinds[0].layout.index and f"{name.rpartition('/')[0]}/{kinds[0].layout.index}"
        stored.index = index if index != name and index in kinds[0].form.arrays else None
        self.stored[name] = stored
        return None

    def _note_channels(self, name: str, kind: Kind, stored: Stored) -> str | None:
        if stored.field.shape[-1] != 3 or not re.fullmatch(kind.layout.cameras, name):
            return None
        orders = [kind.layout.channels_at(self.listing.path_of(episode)) for episode in kind.episodes.tolist()]
        stored.is_bgr[kind.episodes] = [order == "bgr" for order in orders]
        if None not in orders or name in self.listing.description.with_channels:
            return None
        return (
            f"Some of {kind.layout.name}'s robots have red and blue exchanged in {name!r}, and neither "
            f"{self.listing.where(int(kind.episodes[orders.index(None)]))} nor its folders say which robot it is of. "
            f"Give streams={{'image': gr.sources.Stream({name!r}, channels='rgb')}} if a viewer shows the stored files "
            "correctly, and otherwise channels='bgr'."
        )

    def _disagreement(self, name: str, kinds: Sequence[Kind], fields: Sequence[Field]) -> str | None:
        def outline(field: Field) -> tuple[object, ...]:  # Numbers may differ in type.
            return field.shape, field.kind, field.dtype if field.kind == "image" else None

        counts: collections.Counter[object] = collections.Counter()
        for kind, field in zip(kinds, fields, strict=True):
            counts[outline(field)] += len(kind.episodes)
        if len(counts) == 1:
            return None
        ((usual, _),) = counts.most_common(1)
        is_usual = [outline(field) == usual for field in fields]
        odd, first = (f"{fields[n]} in {self._where(kinds[n])}" for n in (is_usual.index(False), is_usual.index(True)))
        return f"{name!r} is {odd}, but {first}. {_OPEN_APART}"

    def _misfit(self, name: str, episode: int, is_metadata: bool) -> str:
        stored = self.stored[name]
        length = self.listing.lengths[episode]
        found = f"{self.listing.where(episode)} has {length} steps, but {stored.rows[episode]} of {name!r}."
        if stored.index:
            return (
                f"{found} It has rows only for the steps in {stored.index!r}. Name it in streams=, which holds each "
                "row until the next, and begins an episode at its first."
            )
        clock = next(iter(self.listing.clocks_beside(name, episode)), "...")
        advice = f"If it has times of its own, name it in streams= as gr.sources.Stream({name!r}, times={clock!r})."
        has_rows = stored.rows > 0
        if (stored.rows[has_rows] == self.listing.lengths[has_rows] + 1).all():
            advice = "If its last row is the state after the last step, name it in streams=, which leaves that out."
        return f"{found} {advice} {'If it is one value, it is in the metadata.' if is_metadata else _OPEN_APART}"


def _codec_of(arrays: Sequence[Array]) -> str | None:
    has_files = any(array.rows_are == "files" for array in arrays)
    codecs = {array.codec for array in arrays if array.rows_are in ("files", "values") or not has_files}
    return codecs.pop() if len(codecs) == 1 else None
