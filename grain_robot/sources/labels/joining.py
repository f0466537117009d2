"""Puts the rows of a table at the steps or episodes that they name. Bad content raises ValueError."""

import collections
import dataclasses
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot.core.field import objects
from grain_robot.core.rows import block_of, groups, starts_of
from grain_robot.errors import abridged, unknown
from grain_robot.sources.labels.cells import Cells
from grain_robot.sources.labels.frames import FRAME_INDEX
from grain_robot.sources.labels.matching import ELSEWHERE, EpisodeNames
from grain_robot.sources.labels.names import TELLING_APART
from grain_robot.sources.labels.segments import Segments, bound_columns
from grain_robot.sources.labels.tables import FILE_RULE, Piece, Table, WidenedError
from grain_robot.sources.labels.values import Gathered, Labels, require_columns_of
from grain_robot.sources.lasting_ids import as_name

_log = logging.getLogger("grain_robot")
STEP_COLUMNS = ("step", FRAME_INDEX)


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


class _Joining:
    """Labels are placed by a source's row, by its piece if they are for segments, or else by their episode's name."""

    def __init__(self, names: Sequence[str], episodes: Episodes) -> None:
        self._episodes = episodes
        self._starts = starts_of(episodes.lengths)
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
        self._named = EpisodeNames(episodes.on, episodes.keys)
        self._is_ambiguous = np.isin(self._named.first_episode, list(episodes.ambiguous))
        self._is_seen = np.zeros(len(self._named) if self._step_column is None else self._starts[-1], bool)
        self._columns: dict[str, Gathered] = {}

    def find_segments(self, table: Table) -> None:
        """A first pass, which gives a table of segments its places."""
        if not self._bound_columns:
            return
        for piece in table.pieces(self.text_keys, self.number_keys):
            used, numbers = self._named_rows(piece)
            starts, ends = (_steps_in(name, piece[name], used) for name in self._bound_columns)
            self._segments.add(self._named.first_episode[numbers], starts, ends)
        self._edges = self._segments.edges()
        self._is_seen = np.zeros(len(self._edges) - 1, bool)

    def _named_rows(self, piece: Piece) -> tuple[np.ndarray, np.ndarray]:
        """The rows that are for this source, and the number of each one's name."""
        for name in self.number_keys:
            if piece[name].values.ndim > 1:
                raise ValueError(f"{name!r} must have one value in each row")
        is_blank = self._blank_rows(piece)
        numbers = self._named.numbers_in([piece[name] for name in self._key_columns], is_blank)
        used = np.flatnonzero(numbers != ELSEWHERE)
        self._refuse_ambiguous(numbers[used])
        return used, numbers[used]

    def add(self, piece: Piece) -> None:
        used, places = self._named_rows(piece)
        if self._edges is not None:
            steps = piece[self._bound_columns[0]].values[used].astype(np.int64)
            places = block_of(self._edges, self._starts[self._named.first_episode[places]] + steps)
        elif self._step_column is not None:
            places = self._rows(places, piece[self._step_column], used)
            used = used[places != ELSEWHERE]
            places = places[places != ELSEWHERE]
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
                self._columns[name] = Gathered(len(self._is_seen), piece[name])
            self._columns[name].put(name, places, piece[name], used)

    def _blank_rows(self, piece: Piece) -> np.ndarray:
        """Spreadsheets save rows with nothing in them. Any other row must name its episode and step."""
        is_blank = np.ones(len(piece[self._names[0]].values), bool)
        for cells in piece.values():
            if cells.texts is not None:
                is_blank &= (cells.texts == "")[cells.values]
            else:
                is_blank &= False if cells.is_empty is None else cells.is_empty
        for name in self.number_keys:
            if (lacking := piece[name].is_empty) is not None and (lacking & ~is_blank).any():
                raise ValueError(f"a row has no {name!r}")
        return is_blank

    def _refuse_ambiguous(self, numbers: np.ndarray) -> None:
        """A row may label a whole group of episodes, but not one step of each."""
        is_wrong = self._is_ambiguous if self._is_by_episode else self._named.episode_count > 1
        if len(shared := numbers[is_wrong[numbers]]):
            name = self._episodes.name(self._named.first_episode[shared[0]])
            what = "its row is" if self._is_by_episode else "its steps are"
            raise ValueError(
                f"{self._named.episode_count[shared[0]]} episodes have {name}, so {what} ambiguous. {TELLING_APART}"
            )

    def _rows(self, numbers: np.ndarray, cells: Cells, used: np.ndarray) -> np.ndarray:
        """The source's row for each of the table's, or ELSEWHERE for one that no sample can show."""
        episodes = self._named.first_episode[numbers]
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
        return np.where(is_inside, self._starts[episodes] + steps, ELSEWHERE).astype(np.int64)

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
        shown = places[:5]
        more = (len(places) if count is None else count) - len(shown)
        if self._edges is not None:
            names = [self._segments.described(*self._edges[place : place + 2]) for place in shown.tolist()]
        elif self._step_column is None:
            names = [self._episodes.name(episode) for episode in self._named.first_episode[shown].tolist()]
        else:
            names = []
            for row, episode in zip(shown.tolist(), block_of(self._starts, shown).tolist(), strict=True):
                step = row - self._starts[episode]
                frames = self._episodes.frames.get(episode)
                place = f"step {step}" if frames is None else f"frame_index {frames[step]}"
                names.append(f"{self._episodes.name(episode)}, {place}")
        return "; ".join(names) + (f" and {more} more" if more else "")

    def _check_for_strangers(self, has_fill: bool) -> None:
        """Refuses or mentions a table whose rows name other episodes than the dataset has."""
        has_stranger = self._named.stranger is not None
        stranger = ", ".join(self._named.stranger or ())
        if not self._is_seen.any():
            ours = self._episodes.name(0)
            if not (has_fill and has_stranger):
                theirs = f"its names are such as {stranger}" if has_stranger else "it has no rows"
                raise ValueError(f"it names no episode of the dataset, which has such as {ours}; {theirs}")
            # Another split may rightly have no labels, so this is not an error.
            _log.warning(
                "No row of the labels names an episode of this dataset, so every label is the fill. The dataset has "
                "such as %s, and the labels are for episodes outside this dataset, such as %s.",
                ours,
                stranger,
            )
        elif has_stranger:
            # If places are also filled, the table may name its episodes in another way than the dataset does.
            level = logging.WARNING if has_fill and not self._is_seen.all() else logging.INFO
            _log.log(level, "Labels for episodes outside this dataset, such as %s, are not used.", stranger)

    def finish(self, fill: Any) -> dict[str, Labels]:
        self._check_for_strangers(has_fill=fill is not None)
        names = [name.strip() for name in self._names]
        require_columns_of(fill, names)
        is_by_step = self._step_column is not None
        labels = {}
        for name, column in zip(names, self._columns.values(), strict=True):
            lacking = ~self._is_seen if column.is_empty is None else ~self._is_seen | column.is_empty
            value = fill.get(name) if isinstance(fill, Mapping) else fill
            if value is not None:
                column.fill(name, lacking, value, isinstance(fill, Mapping))
            elif lacking.any():
                self._refuse_missing(name, lacking)
            values = column.values[self._named.number_of_episode] if self._is_by_episode else column.values
            texts = None if column.texts is None else objects(list(column.texts))
            labels[name] = Labels(values, texts, is_by_step, self._edges)
        return labels

    def _refuse_missing(self, name: str, lacking: np.ndarray) -> None:
        if self._edges is not None:
            lacking &= self._episodes.is_needed[block_of(self._starts, self._edges[:-1])]
        elif self._step_column is None:
            lacking &= np.isin(np.arange(len(lacking)), self._named.number_of_episode[self._episodes.is_needed])
        else:
            lacking &= np.repeat(self._episodes.is_needed, self._episodes.lengths)
        if count := int(lacking.sum()):
            first = int(np.argmax(lacking))
            described = self._described(first + np.flatnonzero(lacking[first : first + (1 << 16)]), count)
            raise ValueError(f"it has no {name!r} for {described}. Add those rows, or give Join a `fill`")
