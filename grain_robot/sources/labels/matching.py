"""Finds the episodes that a table's rows name. Bad content raises ValueError."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from grain_robot.sources.labels.cells import Cells, factorized, tidied
from grain_robot.sources.labels.names import BY_NUMBER
from grain_robot.sources.lasting_ids import as_name

ELSEWHERE = -1  # In place of a number, for a row that is not for this source.


class EpisodeNames:
    """Numbers the distinct names of a source's episodes. A name has one value for each key of `on`."""

    def __init__(self, on: Sequence[str], keys: Sequence[Sequence[Any]]) -> None:
        self._are_episode_numbers = list(on) == [BY_NUMBER]
        self._numbers: dict[tuple[str, ...], int] = {}
        numbers = []
        for values in zip(*keys, strict=True):
            name = tuple(tidied(as_name(value)) for value in values)
            numbers.append(self._numbers.setdefault(name, len(self._numbers)))
        self.number_of_episode = np.array(numbers)
        # These two go by a name's number.
        _, self.first_episode, self.episode_count = np.unique(
            self.number_of_episode, return_index=True, return_counts=True
        )
        self.stranger: tuple[str, ...] | None = None  # A name in the table that no episode has.

    def __len__(self) -> int:
        return len(self._numbers)

    def numbers_in(self, keys: Sequence[Cells], is_blank: np.ndarray) -> np.ndarray:
        """The number of each row's name, or ELSEWHERE for a blank row or an episode of another split."""
        names: list[tuple[str, ...]] = [()]
        codes = np.zeros(len(is_blank), np.int64)
        for cells in keys:
            values, own = cells.distinct()
            pairs, codes = factorized(codes * len(values) + own % len(values))
            names = [(*names[pair // len(values)], tidied(as_name(values[pair % len(values)]))) for pair in pairs]
        numbers = np.array([self._numbers.get(name, ELSEWHERE) for name in names], np.int64)[codes]
        if len(strangers := np.flatnonzero((numbers == ELSEWHERE) & ~is_blank)):
            self.stranger = names[codes[strangers[0]]]
            if self._are_episode_numbers:
                last = len(self.number_of_episode) - 1
                raise ValueError(
                    f"it names episode {self.stranger[0]}, but the episodes are 0 to {last}. Numbers count within the "
                    "split; to use one table for several splits, name episodes by a key of their metadata"
                )
        return np.where(is_blank, ELSEWHERE, numbers)
