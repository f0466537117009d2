"""The rows of a table that label a stretch of steps each. Bad content raises ValueError."""

from collections.abc import Callable, Sequence

import numpy as np

from grain_robot.core.rows import block_of
from grain_robot.sources.lasting_ids import as_name

BOUND_COLUMNS = ("start", "end")


class Segments:
    """Cuts a source's rows into *pieces*: the table's segments, and the gaps between them."""

    def __init__(self, episode_starts: np.ndarray, name_of: Callable[[int], str]) -> None:
        """`name_of` gives an episode's name for messages."""
        self._episode_starts = episode_starts
        self._name_of = name_of
        self._found = [np.zeros((0, 3), np.int64)]  # Each segment's episode, first row, and the row after its last.

    def add(self, episodes: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
        first_rows = self._episode_starts[episodes]
        lengths = self._episode_starts[episodes + 1] - first_rows
        faults = [
            ((starts % 1 != 0) | (ends % 1 != 0), "is not in whole steps. Multiply seconds by the fps, and round"),
            (ends <= starts, "has no steps. Its end must be the first step after it"),
            ((starts < 0) | (ends > lengths), "lies outside that episode's {} steps, which count from 0"),
        ]
        for is_wrong, fault in faults:
            if len(wrong := np.flatnonzero(is_wrong)):
                row = wrong[0]
                segment = f"{as_name(starts[row])} to {as_name(ends[row])} of {self._name_of(episodes[row])}"
                raise ValueError(f"the segment {segment} {fault.format(lengths[row])}")
        self._found.append(np.stack([episodes, first_rows + starts, first_rows + ends], axis=1).astype(np.int64))

    def edges(self) -> np.ndarray:
        """The first row of each piece, followed by the number of rows. Refuses segments that overlap."""
        found = np.concatenate(self._found)
        episodes, firsts, ends = found[np.argsort(found[:, 1], kind="stable")].T
        if len(overlaps := np.flatnonzero(firsts[1:] < ends[:-1])):
            pair = slice(overlaps[0], overlaps[0] + 2)
            episode = int(episodes[overlaps[0]])
            (start, later_start), (end, later_end) = (
                np.stack([firsts[pair], ends[pair]]) - self._episode_starts[episode]
            )
            more = f", as do {len(overlaps) - 1} more" if len(overlaps) > 1 else ""
            raise ValueError(
                f"the segments {start} to {end} and {later_start} to {later_end} of {self._name_of(episode)} "
                f"overlap{more}. A step can be in only one; put another level of labels in a table of its own"
            )
        return np.unique(np.concatenate([self._episode_starts, firsts, ends]))

    def described(self, first_row: int, end_row: int) -> str:
        episode = int(block_of(self._episode_starts, np.array(first_row)))
        first = first_row - self._episode_starts[episode]
        return f"{self._name_of(episode)}, steps {first} to {first + end_row - first_row - 1}"


def bound_columns(names: Sequence[str], naming: Sequence[str]) -> list[str]:
    """The columns `start` and `end`, if a table has both, and labels beside them and the columns `naming`."""
    folded = {name.strip().casefold(): name for name in names if name not in naming}
    has_segments = folded.keys() > set(BOUND_COLUMNS)
    return [folded[name] for name in BOUND_COLUMNS] if has_segments else []
