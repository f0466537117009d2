"""What a run has taken in of one dataset, and when."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from grain_robot.core.stage import LAST_POSITION


class Weights(NamedTuple):
    """A finished folder of annotations, and the digest of its content."""

    folder: str
    digest: str


class Refresh(NamedTuple):
    """From a position of the whole run on, the dataset is its first `episodes`, drawn by these weights or its own."""

    position: int
    episodes: int
    weights: Weights | None


@dataclasses.dataclass(frozen=True)
class History:
    """A run's own record, which takes the place of an `R.Grow` for each refresh.

    Attributes:
        start: The episodes that the run began with.
        mark: A digest of the last episode that was taken in, by which a shift of the episodes shows.
    """

    start: int
    refreshes: tuple[Refresh, ...] = ()
    mark: str | None = dataclasses.field(default=None, compare=False)

    def __repr__(self) -> str:
        return f"<{len(self.refreshes)} refreshes, from {self.start} to {self.latest.episodes} episodes>"

    @property
    def latest(self) -> Refresh:
        return self.refreshes[-1] if self.refreshes else Refresh(0, self.start, None)

    def until(self, position: int) -> "History":
        """Without the refreshes after a position."""
        if self.latest.position <= position:
            return self
        return History(self.start, tuple(refresh for refresh in self.refreshes if refresh.position <= position))

    def with_refresh(self, refresh: Refresh, mark: str | None) -> "History":
        """It takes the place of any at its position or later."""
        return History(self.start, (*self.until(refresh.position - 1).refreshes, refresh), mark)

    def to_json(self) -> dict[str, Any]:
        """Each refresh takes a few characters, as only its distance from the one before is written."""
        steps = list(itertools.pairwise([Refresh(0, self.start, None), *self.refreshes]))
        return {
            "start": self.start,
            "after": " ".join(str(later.position - earlier.position) for earlier, later in steps),
            "gained": " ".join(str(later.episodes - earlier.episodes) for earlier, later in steps),
            "weights": [
                [later.position, *later.weights]
                for earlier, later in steps
                if later.weights and later.weights != earlier.weights
            ],
            "mark": self.mark,
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "History":
        """Raises one of `errors.MALFORMED` for anything that `to_json` cannot have given."""
        weights_from = {position: Weights(str(folder), str(digest)) for position, folder, digest in saved["weights"]}
        latest = Refresh(0, _whole(saved["start"]), None)
        refreshes = []
        for distance, gain in zip(saved["after"].split(), saved["gained"].split(), strict=True):
            position = _whole(latest.position + _whole(distance))
            latest = Refresh(position, latest.episodes + _whole(gain), weights_from.get(position, latest.weights))
            refreshes.append(latest)
        return cls(_whole(saved["start"]), tuple(refreshes), saved["mark"])


def _whole(given: Any) -> int:
    if not 0 <= int(given) <= LAST_POSITION:
        raise ValueError(f"{given} is no count")
    return int(given)
