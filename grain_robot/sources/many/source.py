"""The source over several datasets, one after another."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot import threads
from grain_robot.core.corrections import Correction
from grain_robot.core.field import step_bytes
from grain_robot.core.rows import block_of, groups, starts_of
from grain_robot.errors import ConfigError, abridged
from grain_robot.sources import lasting_ids
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.blocks import RememberedColumn
from grain_robot.sources.column import Column, ComposedColumn, Part
from grain_robot.sources.composed import ColumnSource, StoredSource
from grain_robot.sources.info import absent_fields
from grain_robot.sources.many import agreement, dimensions
from grain_robot.sources.timed.dimensions import ChosenDimensions

_log = logging.getLogger("grain_robot")
_FEWEST_REMEMBERED = 4  # datasets
_SMALL_STEP = 4096  # bytes
_ROWS_IN_A_BLOCK = 1 << 14
_JOINTS_BY_NAME = Correction(
    "joints_by_name", "A list of datasets gives each one's named dimensions in the order of the first one's."
)


class ListColumn(ComposedColumn):
    """Columns, one after another."""

    def __init__(self, parts: Sequence[Column], first_rows: np.ndarray, is_remote: bool) -> None:
        self.field = parts[0].field
        self.parts = parts
        self._first_rows = first_rows
        self._is_remote = is_remote

    def is_remote(self) -> bool:
        return self._is_remote  # Every read asks, and there may be thousands of parts.

    def route(self, rows: np.ndarray) -> list[Part]:
        numbers = block_of(self._first_rows, rows)
        own_rows = rows - self._first_rows[numbers]
        return [Part(self.parts[number], places, own_rows[places]) for number, places in groups(numbers)]


class _ReorderedColumn(ChosenDimensions):
    def corrections(self) -> list[Correction]:
        return [*super().corrections(), _JOINTS_BY_NAME]


class ManySource(ColumnSource):
    def __init__(self, members: Sequence[EpisodeSource], waits: bool = False) -> None:
        """`waits` says that a dataset may have to download what it reads."""
        self._members = members
        self._sources_shown = members
        infos = [member.source_info for member in members]
        is_remote = any(info.remote for info in infos)
        self._waits = waits or is_remote
        fields, disagreements, fps = agreement.agreed(members)
        self._dimensions = dimensions.matched(members, list(fields))
        disagreements |= self._dimensions.disagreements
        fields = {name: field for name, field in fields.items() if name not in disagreements}
        lengths = np.concatenate([member.episode_lengths for member in members])
        super().__init__(fields, lengths, fps, abridged((info.name for info in infos), 1))
        self._first_episodes = starts_of([len(member.episode_lengths) for member in members])
        self._first_rows = self._starts[self._first_episodes]
        absent: dict[str, Any] = {}
        left_out = {}
        named_only: set[str] = set()
        for info in infos:
            absent.update(info.absent)
            named_only.update(info.named_only)
            for name, reason in info.left_out.items():
                left_out[f"{info.name}: {name}"] = reason
        if unread := sorted(disagreements.keys() - named_only):
            _log.warning(
                "The listed datasets disagree on %s, which are left out. %s", abridged(unread), disagreements[unread[0]]
            )
        self._set_info(
            format=" and ".join(dict.fromkeys(info.format for info in infos)),
            remote=is_remote,
            splits=agreement.joined_splits(members, self._first_episodes),
            videos=frozenset.intersection(*(frozenset(info.videos) for info in infos)),
            absent=absent | absent_fields(disagreements),
            lost=self._renumbered([info.lost for info in infos]),
            left_out=left_out,
            unsupported=frozenset(disagreements).union(*(info.unsupported for info in infos)),
            named_only=frozenset(fields).intersection(named_only),
            missing={name: self._renumbered([info.missing.get(name, {}) for info in infos]) for name in fields},
            dimension_names=self._dimensions.names,
        )

    def _renumbered(self, by_member: Sequence[Mapping[int, str]]) -> dict[int, str]:
        renumbered = {}
        for first, reasons in zip(self._first_episodes.tolist(), by_member, strict=False):
            for episode, reason in reasons.items():
                renumbered[first + episode] = reason
        return renumbered

    def _make_column(self, name: str) -> Column:
        parts = []
        for number, member in enumerate(self._members):
            part = member._column_of(name)
            order = self._dimensions.orders.get((number, name))
            parts.append(part if order is None else _ReorderedColumn(part, order))
        column = ListColumn(parts, self._first_rows, self.source_info.remote)
        # A shuffled batch has a row or two of each dataset, and asking each for those costs far more than the rows do.
        is_small = column.field.kind in ("array", "text") and step_bytes(column.field) <= _SMALL_STEP
        are_stored = all(isinstance(member, StoredSource) for member in self._members)
        if is_small and are_stored and len(parts) >= _FEWEST_REMEMBERED:
            return RememberedColumn(column, self._block_starts(), self._waits)
        return column

    def _make_side_column(self, name: str) -> Column | None:
        """Metadata, or what every dataset has beside its fields, such as LeRobot's scores."""
        if column := super()._make_side_column(name):
            return column
        with contextlib.suppress(ConfigError):
            parts = [member._column_of(name) for member in self._members]
            if len({part.field for part in parts}) == 1:
                return ListColumn(parts, self._first_rows, self.source_info.remote)
        return None

    def _block_starts(self) -> np.ndarray:
        """The first rows of a column's blocks. Over a network each is one episode, so no unused one is fetched."""
        if self._waits:
            return self._starts
        regular = self._starts[block_of(self._starts, np.arange(0, len(self), _ROWS_IN_A_BLOCK))]
        return np.union1d(self._first_rows, regular)

    def _member_of(self, episode: int) -> tuple[int, int]:
        episode = self._episode_number(episode)
        number = int(block_of(self._first_episodes, np.array(episode)))
        return number, episode - int(self._first_episodes[number])

    def without_split(self, split: str) -> list[str]:
        """The names of the datasets that do not have this split."""
        return [member.source_info.name for member in self._members if split not in member.source_info.splits]

    def _origin(self, number: int) -> dict[str, Any]:
        return {"dataset": self._members[number].source_info.name, "dataset_index": number}

    def episode_metadata(self, episode: int) -> dict[str, Any]:
        number, own = self._member_of(episode)
        return self._members[number].episode_metadata(own) | self._origin(number)

    def _all_metadata(self, episode: int) -> dict[str, Any]:
        number, own = self._member_of(episode)
        return self._members[number]._all_metadata(own) | self._origin(number)

    def metadata_column(self, key: str) -> list[Any]:
        is_origin = key in self._origin(0)
        values = []
        for number, member in enumerate(self._members):
            if is_origin:
                values += [self._origin(number)[key]] * len(member.episode_lengths)
            else:
                values += member.metadata_column(key)
        return values

    def _lasting_ids(self, episodes: Sequence[int]) -> list[str]:
        wanted = np.array(episodes, np.int64)
        ids = np.empty(len(wanted), object)

        def ask(task: tuple[int, np.ndarray]) -> None:
            number, places = task
            ids[places] = lasting_ids.ids_of(self._members[number], wanted[places] - self._first_episodes[number])

        threads.for_each(ask, groups(block_of(self._first_episodes, wanted)), self._waits)
        return ids.tolist()

    def _recording_numbers(self) -> np.ndarray:
        numbers = []
        first = 0
        for member in self._members:
            numbers.append(first + member._recording_numbers())
            first = int(numbers[-1].max(initial=first)) + 1
        return np.concatenate(numbers)

    def _check(self, episode: int) -> list[str]:
        number, own = self._member_of(episode)
        return self._members[number]._check(own)
