"""Puts the rows of a table at the steps or episodes that they name. Bad content raises ValueError."""

import collections
import dataclasses
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot.core.field import Field, objects
from grain_robot.core.rows import block_of, groups, starts_of
from grain_robot.errors import abridged, unknown
from grain_robot.sources.labels.cells import Cells, factorized, tidied
from grain_robot.sources.labels.frames import FRAME_INDEX
from grain_robot.sources.labels.names import BY_NUMBER, TELLING_APART
from grain_robot.sources.labels.segments import Segments, bound_columns
from grain_robot.sources.labels.tables import FILE_RULE, Piece, Table, WidenedError
from grain_robot.sources.lasting_ids import as_name

_log = logging.getLogger("grain_robot")
STEP_COLUMNS = ("step", FRAME_INDEX)
_ELSEWHERE = -1


@dataclasses.dataclass
class Labels:
    """One joined column, with a value for each row of a source, each episode, or each piece between `edges`."""

    values: np.ndarray
    texts: np.ndarray | None  # If there are any, `values` are numbers into them.
    is_by_step: bool
    edges: np.ndarray | None = None  # The first row of each segment, and of each gap between segments.

    @property
    def field(self) -> Field:
        return Field(self.values.shape[1:], self.values.dtype if self.texts is None else str)

    def read(self, starts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        firsts = starts if self.edges is None else self.edges
        values = self.values.take(rows if self.is_by_step else block_of(firsts, rows), axis=0)
        return values if self.texts is None else self.texts[values]


@dataclasses.dataclass(frozen=True)
class Episodes:
    """What a join needs to know of a source."""

    on: Sequence[str]
    keys: Sequence[Sequence[Any]]  # For each of `on`, its value in each episode.
    lengths: np.ndarray
    is_needed: np.ndarray  # False for an episode that no sample will come from.
    ambiguous: Collection[int] = ()  # The episodes whose name also stands for another.
    # For a table that goes by `frame_index`, the episodes' own where that is not 0, 1, 2 and so on. None if unread.
    frames: Mapping[int, np.ndarray | None] = dataclasses.field(default_factory=dict)

    def name(self, episode: int) -> str:
        return ", ".join(f"{key} {as_name(each[episode])}" for key, each in zip(self.on, self.keys, strict=True))


def step_column(names: Sequence[str]) -> str | None:
    """The column that says which step a row is for, if a table has one."""
    folded = {name.strip().casefold(): name for name in names}
    return next((folded[name] for name in STEP_COLUMNS if name in folded), None)


def has_segments(names: Sequence[str], on: Sequence[str]) -> bool:
    return bool(_bound_columns(names, on))


def _bound_columns(names: Sequence[str], on: Sequence[str]) -> list[str]:
    if step_column(names) is not None:
        return []
    naming = [name for name in names if _is_unnamed(name) or name.strip().casefold() in map(str.casefold, on)]
    return bound_columns(names, naming)


def _is_unnamed(name: str) -> bool:
    """pandas writes its row numbers under these names."""
    return not name.strip() or name.startswith(("__index_level_", "Unnamed: "))


def join(table: Table, episodes: Episodes, fill: Any) -> dict[str, Labels]:
    """`fill` is None, one value, or a value for each of some columns."""
    while True:
        joining = _Joining(table.names, episodes)
        try:
            joining.find_segments(table)
            for piece in table.pieces(joining.text_keys, joining.number_keys):
                joining.add(piece)
        except WidenedError:
            continue
        return joining.finish(fill)


def _steps_in(name: str | None, cells: Cells, used: np.ndarray) -> np.ndarray:
    if cells.texts is not None or cells.values.dtype.kind == "b":
        raise ValueError(f"{name!r} must hold whole numbers, which count an episode's steps")
    return cells.values[used].astype(np.float64)


class _Column:
    def __init__(self, size: int, first: Cells) -> None:
        self.values = np.zeros((size, *first.values.shape[1:]), first.values.dtype if first.texts is None else np.int32)
        self.texts: dict[str, int] | None = None if first.texts is None else {"": 0}
        self.is_empty: np.ndarray | None = None

    def put(self, name: str, places: np.ndarray, cells: Cells, used: np.ndarray) -> None:
        values = cells.values[used]
        if values.shape[1:] != self.values.shape[1:] or (cells.texts is None) != (self.texts is None):
            raise ValueError(f"the rows of {name!r} differ in shape or type")
        if self.texts is not None and cells.texts is not None:
            values = np.array([self.texts.setdefault(text, len(self.texts)) for text in cells.texts], np.int32)[values]
        self.values = self.values.astype(np.result_type(self.values, values), copy=False)
        self.values[places] = values
        if cells.is_empty is not None:
            self.is_empty = np.zeros(len(self.values), bool) if self.is_empty is None else self.is_empty
            self.is_empty[places] = cells.is_empty[used]

    def fill(self, name: str, lacking: np.ndarray, value: Any, is_own: bool) -> None:
        """Fills the cells that are lacking. A number that is not this column's own fill leaves text empty."""
        if self.texts is not None:
            if is_own and not isinstance(value, str):
                raise ValueError(f"{name!r} is text, so its fill cannot be {value!r}")
            self.values[lacking] = self.texts.setdefault(value, len(self.texts)) if isinstance(value, str) else 0
            return
        if isinstance(value, str):
            raise ValueError(f"{name!r} holds numbers, so its fill cannot be {value!r}; give fill as a dict by column")
        with np.errstate(invalid="ignore"):  # The type is widened even if no cell is lacking, so it is predictable.
            if self.values.dtype.kind != "f" and np.array(value).astype(self.values.dtype) != value:
                self.values = self.values.astype(np.float64 if isinstance(value, float | np.floating) else np.int64)
        self.values[lacking] = value


class _Joining:
    """Labels are placed by a source's row, by its piece if they are for segments, or else by their episode's name."""

    def __init__(self, names: Sequence[str], episodes: Episodes) -> None:
        self._episodes, self._starts = episodes, starts_of(episodes.lengths)
        folded = {name.strip().casefold(): name for name in names}
        if twice := [name for name, count in collections.Counter(map(str.strip, names)).items() if name and count > 1]:
            raise ValueError(f"it has two columns named {twice[0]!r}")
        if absent := [key for key in episodes.on if key.casefold() not in folded]:
            rename = f" The column that names the episodes must be called {absent[0]!r}, as `on` is."
            hint = f" Note that {FILE_RULE}." if len(set(filter(str.strip, names))) < 2 else rename
            raise ValueError(f"{unknown('column', absent[0], names)}{hint}".rstrip("."))
        self._key_columns = [key if key in names else folded[key.casefold()] for key in episodes.on]
        self._step_column = step_column(names)
        self._bound_columns = _bound_columns(names, episodes.on)
        self._segments = Segments(self._starts, episodes.name)
        self._edges: np.ndarray | None = None
        self._is_by_episode = self._step_column is None and not self._bound_columns
        # These columns say where a row belongs.
        self.number_keys = [*self._key_columns, *filter(None, [self._step_column]), *self._bound_columns]
        self._names = [name for name in names if name not in self.number_keys and not _is_unnamed(name)]
        if not self._names:
            raise ValueError(f"it has no column of labels beside {abridged(names)}")
        by_key = zip(self._key_columns, episodes.keys, strict=True)
        self.text_keys = [name for name, values in by_key if any(isinstance(each, str | bytes) for each in values)]
        self._numbers: dict[tuple[str, ...], int] = {}  # of the distinct names
        named = (tuple(tidied(as_name(value)) for value in each) for each in zip(*episodes.keys, strict=True))
        self._name_of_episode = np.array([self._numbers.setdefault(each, len(self._numbers)) for each in named])
        _, self._first_named, self._times_named = np.unique(
            self._name_of_episode, return_index=True, return_counts=True
        )
        self._is_ambiguous = np.isin(self._first_named, list(episodes.ambiguous))
        self._is_seen = np.zeros(len(self._numbers) if self._step_column is None else self._starts[-1], bool)
        self._columns: dict[str, _Column] = {}
        self._stranger: tuple[str, ...] | None = None  # A name in the table that no episode has.

    def find_segments(self, table: Table) -> None:
        """A first pass, which gives a table of segments its places."""
        if not self._bound_columns:
            return
        for piece in table.pieces(self.text_keys, self.number_keys):
            used, numbers = self._named_rows(piece)
            starts, ends = (_steps_in(name, piece[name], used) for name in self._bound_columns)
            self._segments.add(self._first_named[numbers], starts, ends)
        self._edges = self._segments.edges()
        self._is_seen = np.zeros(len(self._edges) - 1, bool)

    def _named_rows(self, piece: Piece) -> tuple[np.ndarray, np.ndarray]:
        """The rows that are for this source, and the number of each one's name."""
        for name in self.number_keys:
            if piece[name].values.ndim > 1:
                raise ValueError(f"{name!r} must have one value in each row")
        is_blank = self._blank_rows(piece)
        numbers = np.where(
            is_blank, _ELSEWHERE, self._name_numbers([piece[name] for name in self._key_columns], is_blank)
        )
        used = np.flatnonzero(numbers != _ELSEWHERE)
        self._refuse_ambiguous(numbers[used])
        return used, numbers[used]

    def add(self, piece: Piece) -> None:
        used, places = self._named_rows(piece)
        if self._edges is not None:
            steps = piece[self._bound_columns[0]].values[used].astype(np.int64)
            places = block_of(self._edges, self._starts[self._first_named[places]] + steps)
        elif self._step_column is not None:
            places = self._rows(places, piece[self._step_column], used)
            used = used[places != _ELSEWHERE]
            places = places[places != _ELSEWHERE]
        ordered = places if (places[1:] > places[:-1]).all() else np.sort(places)
        twice = np.union1d(ordered[1:][ordered[1:] == ordered[:-1]], places[self._is_seen[places]])
        if len(twice):
            hint = (
                ""
                if self._step_column
                else " Labels for single steps need a column `step`, and for segments `start` and `end`."
            )
            raise ValueError(f"it has more than one row for {self._described(twice)}.{hint}".rstrip("."))
        self._is_seen[places] = True
        for name in self._names:
            if name not in self._columns:
                self._columns[name] = _Column(len(self._is_seen), piece[name])
            self._columns[name].put(name, places, piece[name], used)

    def _blank_rows(self, piece: Piece) -> np.ndarray:
        """Spreadsheets save rows with nothing in them. Any other row must name its episode and step."""
        is_empty = {
            name: (cells.texts == "")[cells.values] if cells.texts is not None else cells.is_empty
            for name, cells in piece.items()
        }
        is_blank = np.ones(len(piece[self._names[0]].values), bool)
        for each in is_empty.values():
            is_blank &= False if each is None else each
        for name in self.number_keys:
            if (lacking := piece[name].is_empty) is not None and (lacking & ~is_blank).any():
                raise ValueError(f"a row has no {name!r}")
        return is_blank

    def _name_numbers(self, keys: list[Cells], is_blank: np.ndarray) -> np.ndarray:
        """The number of each row's name among the source's, or _ELSEWHERE for an episode of another split."""
        names: list[tuple[str, ...]] = [()]
        codes = np.zeros(len(is_blank), np.int64)
        for cells in keys:
            values, own = cells.distinct()
            pairs, codes = factorized(codes * len(values) + own % len(values))
            names = [(*names[pair // len(values)], tidied(as_name(values[pair % len(values)]))) for pair in pairs]
        numbers = np.array([self._numbers.get(name, _ELSEWHERE) for name in names], np.int64)[codes]
        if len(strangers := np.flatnonzero((numbers == _ELSEWHERE) & ~is_blank)):
            self._stranger = names[codes[strangers[0]]]
            if list(self._episodes.on) == [BY_NUMBER]:
                last = len(self._episodes.lengths) - 1
                raise ValueError(
                    f"it names episode {self._stranger[0]}, but the episodes are 0 to {last}. Numbers count within the "
                    "split; to use one table for several splits, name episodes by a key of their metadata"
                )
        return numbers

    def _refuse_ambiguous(self, numbers: np.ndarray) -> None:
        """A row may label a whole group of episodes, but not one step of each."""
        is_wrong = self._is_ambiguous if self._is_by_episode else self._times_named > 1
        if len(shared := numbers[is_wrong[numbers]]):
            name = self._episodes.name(self._first_named[shared[0]])
            what = "its row is" if self._is_by_episode else "its steps are"
            raise ValueError(
                f"{self._times_named[shared[0]]} episodes have {name}, so {what} ambiguous. {TELLING_APART}"
            )

    def _rows(self, numbers: np.ndarray, cells: Cells, used: np.ndarray) -> np.ndarray:
        """The source's row for each of the table's, or _ELSEWHERE for one that no sample can show."""
        episodes = self._first_named[numbers]
        steps = _steps_in(self._step_column, cells, used)
        is_unread = np.zeros(len(steps), bool)
        if self._episodes.frames:
            for episode, where in groups(episodes):
                if (frames := self._episodes.frames.get(episode)) is not None:
                    steps[where] = self._steps_of_frames(episode, frames, steps[where])
                elif episode in self._episodes.frames:
                    is_unread[where] = True
        lengths = self._episodes.lengths[episodes]
        is_inside = (steps >= 0) & (steps < lengths) & (steps % 1 == 0)
        if len(wrong := np.flatnonzero(~is_inside & ~is_unread)):
            raise ValueError(
                f"it has a row for step {as_name(steps[wrong[0]])} of {self._episodes.name(episodes[wrong[0]])}, whose "
                f"steps are 0 to {lengths[wrong[0]] - 1}"
            )
        return np.where(is_inside, self._starts[episodes] + steps, _ELSEWHERE).astype(np.int64)

    def _steps_of_frames(self, episode: int, frames: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        order = np.argsort(frames)
        firsts = np.searchsorted(frames[order], wanted, "left")
        counts = np.searchsorted(frames[order], wanted, "right") - firsts
        if len(wrong := np.flatnonzero(counts != 1)):
            raise ValueError(
                f"it has a row for frame_index {as_name(wanted[wrong[0]])} of {self._episodes.name(episode)}, but "
                f"{counts[wrong[0]]} steps there have that one; they run from {frames.min()} to {frames.max()}. To "
                "count an episode's steps from 0, call the column `step`"
            )
        return order[firsts]

    def _described(self, places: np.ndarray, count: int | None = None) -> str:
        """Names the first few of `count` places."""
        shown, more = places[:5], (len(places) if count is None else count) - len(places[:5])
        if self._edges is not None:
            names = [self._segments.described(*self._edges[place : place + 2]) for place in shown.tolist()]
        elif self._step_column is None:
            names = [self._episodes.name(episode) for episode in self._first_named[shown].tolist()]
        else:
            names = []
            for row, episode in zip(shown.tolist(), block_of(self._starts, shown).tolist(), strict=True):
                step = row - self._starts[episode]
                frames = self._episodes.frames.get(episode)
                place = f"step {step}" if frames is None else f"frame_index {frames[step]}"
                names.append(f"{self._episodes.name(episode)}, {place}")
        return "; ".join(names) + (f" and {more} more" if more else "")

    def finish(self, fill: Any) -> dict[str, Labels]:
        if not self._is_seen.any() and (fill is None or self._stranger is None):
            theirs = (
                "it has no rows" if self._stranger is None else f"its names are such as {', '.join(self._stranger)}"
            )
            raise ValueError(
                f"it names no episode of the dataset, which has such as {self._episodes.name(0)}; {theirs}"
            )
        if not self._is_seen.any():  # Another split may rightly have no labels, so this is not an error.
            _log.warning(
                "No row of the labels names an episode of this dataset, so every label is the fill. The dataset has "
                "such as %s, and the labels are for episodes outside this dataset, such as %s.",
                self._episodes.name(0),
                ", ".join(self._stranger or ()),
            )
        elif self._stranger is not None:
            # If places are also filled, the table may name its episodes in another way than the dataset does.
            level = logging.WARNING if fill is not None and not self._is_seen.all() else logging.INFO
            _log.log(
                level, "Labels for episodes outside this dataset, such as %s, are not used.", ", ".join(self._stranger)
            )
        names = [name.strip() for name in self._names]
        if isinstance(fill, Mapping) and (strays := sorted(fill.keys() - set(names))):
            raise ValueError(f"fill is for a column that it lacks. {unknown('column', strays[0], names)}".rstrip("."))
        labels, is_by_step = {}, self._step_column is not None
        for name, column in zip(names, self._columns.values(), strict=True):
            lacking = ~self._is_seen if column.is_empty is None else ~self._is_seen | column.is_empty
            value = fill.get(name) if isinstance(fill, Mapping) else fill
            if value is not None:
                column.fill(name, lacking, value, isinstance(fill, Mapping))
            elif lacking.any():
                self._refuse_missing(name, lacking)
            values = column.values[self._name_of_episode] if self._is_by_episode else column.values
            texts = None if column.texts is None else objects(list(column.texts))
            labels[name] = Labels(values, texts, is_by_step, self._edges)
        return labels

    def _refuse_missing(self, name: str, lacking: np.ndarray) -> None:
        if self._edges is not None:
            lacking &= self._episodes.is_needed[block_of(self._starts, self._edges[:-1])]
        elif self._step_column is None:
            lacking &= np.isin(np.arange(len(lacking)), self._name_of_episode[self._episodes.is_needed])
        else:
            lacking &= np.repeat(self._episodes.is_needed, self._episodes.lengths)
        if count := int(lacking.sum()):
            first = int(np.argmax(lacking))
            described = self._described(first + np.flatnonzero(lacking[first : first + (1 << 16)]), count)
            raise ValueError(f"it has no {name!r} for {described}. Add those rows, or give Join a `fill`")
