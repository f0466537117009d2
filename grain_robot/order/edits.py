"""Changes to one dataset in the middle of a run, which leave the stream before them as it was."""

import bisect
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from grain_robot import arguments
from grain_robot.core.stage import LAST_POSITION
from grain_robot.errors import ConfigError
from grain_robot.order.history import History, Weights


@dataclasses.dataclass(frozen=True)
class Exclude:
    """Stops using some episodes in the middle of a run. It goes in a config's `edits`, under a position.

    From that position on, a sample that would come from one of the episodes is drawn again. No other sample moves, so a
    state that was saved up to there can still be restored.

    Args:
        episodes: The numbers of the episodes, as in `origin/episode` and in a `gr.DatasetError`.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        config.edits = {320: R.Exclude([3, 4])}
        assert not np.isin(gr.make_loader(config).batch(10)["origin"]["episode"], [3, 4]).any()
        ```
    """

    episodes: Sequence[int]

    def __post_init__(self) -> None:
        numbers = {arguments.integer("Each episode to exclude", each) for each in arguments.as_tuple(self.episodes)}
        object.__setattr__(self, "episodes", tuple(sorted(numbers)))

    def __repr__(self) -> str:
        return f"R.Exclude({list(self.episodes)})"


@dataclasses.dataclass(frozen=True)
class Grow:
    """Takes in the episodes that a dataset gained during a run. It goes in a config's `edits`, under a position.

    Before that position, samples come only from the earlier episodes. At that position a new epoch starts, over all
    episodes. The new episodes must come last in the dataset.

    Args:
        had: The number of episodes that the dataset had before it grew.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        config.edits = {320: R.Grow(had=10)}
        assert (gr.make_loader(config).batch(9)["origin"]["episode"] < 10).all()
        ```
    """

    had: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "had", arguments.integer("Grow's had", self.had, 1))

    def __repr__(self) -> str:
        return f"R.Grow(had={self.had})"


class Edits:
    """One dataset's edits, in the order of their positions, which are those of the whole run.

    Attributes:
        listed: Those that the user gave.
        history: The run's own record of its refreshes, which come after all of those growths.
        growths: The position of each growth or refresh, and the episodes before it. They part the run into *eras*.
        weights: Those of each era, if they are not the dataset's own.
        first_position: Before this, the dataset had no samples.
    """

    def __init__(
        self, listed: Iterable[tuple[int, Exclude | Grow]] = (), history: History | None = None, first_position: int = 0
    ) -> None:
        self.listed = sorted(listed, key=lambda each: (each[0], isinstance(each[1], Exclude)))
        self.exclusions = [(position, edit.episodes) for position, edit in self.listed if isinstance(edit, Exclude)]
        self.growths = [(position, edit.had) for position, edit in self.listed if isinstance(edit, Grow)]
        self.history = history
        self.first_position = first_position
        self.listed_growths = len(self.growths)
        self.weights: list[Weights | None] = [None] * (self.listed_growths + 1)
        if history is not None:
            had = history.start
            for refresh in history.refreshes:
                self.growths.append((refresh.position, had))
                self.weights.append(refresh.weights)
                had = refresh.episodes

    def from_first_sample(self, episode: int) -> "Edits":
        """Without the eras that lack this episode, which is the first to have a sample."""
        if self.history is None or self.history.start > episode or self.listed_growths:
            return self
        first, *later = [refresh for refresh in self.history.refreshes if refresh.episodes > episode]
        edits = Edits(self.listed, History(first.episodes, tuple(later)), first.position)
        edits.weights[0] = first.weights
        return edits

    @classmethod
    def checked(cls, setting: Any, name: str, count: int) -> "Edits":
        """The `edits` of a config whose dataset has this name and number of episodes."""
        listed = []
        history = None
        for position, given in arguments.mapping("edits", setting).items():
            for edit in arguments.as_tuple(given):
                if isinstance(edit, History):
                    history = edit
                    continue
                if not isinstance(edit, Exclude | Grow):
                    raise ConfigError(
                        f"edits[{position}] must be R.Exclude(episodes) or R.Grow(had), not {edit!r:.80}."
                    )
                listed.append((arguments.integer("A position in edits", position, 0, LAST_POSITION), edit))
        edits = cls(listed, history)
        if (highest := max(edits.excluded, default=-1)) >= count:
            raise ConfigError(
                f"edits exclude episode {highest}, but {name} has episodes 0 to {count - 1}. If it was deleted, "
                "restore it."
            )
        positions, sizes = [position for position, _ in edits.growths], [had for _, had in edits.growths]
        most = max(sizes, default=0) if history is None else history.latest.episodes
        if most > count:
            raise ConfigError(f"edits say that {name} had {most} episodes, but it has only {count}. Restore them.")
        if sizes != sorted(sizes) or positions != sorted(set(positions)):
            raise ConfigError(
                f"Each Grow needs a position of its own, and no fewer episodes than the one before: {edits}. A "
                "refresh can come only after the last."
            )
        return edits

    @property
    def excluded(self) -> set[int]:
        """The episodes that are excluded at any position."""
        return {episode for _, episodes in self.exclusions for episode in episodes}

    def era_in_a_state(self, position: int) -> int:
        """That of the sample before a position. A state also holds a refresh at its very position, so that counts."""
        starts = [start for start, _ in self.growths]
        listed = bisect.bisect_left(starts, position, 0, self.listed_growths)
        return listed if listed < self.listed_growths else bisect.bisect_right(starts, position, listed)

    def excluded_from(self, count: int) -> np.ndarray:
        """For each episode, the first position at which it is excluded."""
        firsts = np.full(count, np.iinfo(np.int64).max)
        for position, episodes in reversed(self.exclusions):
            firsts[[episode for episode in episodes if episode < count]] = position
        return firsts

    def require_episodes_left(self, name: str, episodes: np.ndarray) -> None:
        """Refuses edits that exclude all of `episodes`, which are the episodes that have anchors."""
        if not self.exclusions:
            return
        firsts = self.excluded_from(int(episodes.max()) + 1)
        for end, had in [*self.growths, (LAST_POSITION + 1, len(firsts))]:
            if len(present := episodes[episodes < had]) and (last := firsts[present].max()) < end:
                raise ConfigError(
                    f"edits exclude every episode of {name} that has samples, at position {last}. To stop using one "
                    "dataset of a mixture, give it the weight 0 with `changes`."
                )

    def before(self, position: int) -> list[dict[str, Any]]:
        """The edits before a position, in the form in which a saved state holds them."""
        growths = [
            {"from": start, "had": had} for start, had in self.growths[: self.listed_growths] if start < position
        ]
        excluded: dict[int, set[int]] = {}
        for start, episodes in self.exclusions:
            excluded.setdefault(start, set()).update(episodes)
        return growths + [
            {"from": at, "exclude": sorted(each)} for at, each in excluded.items() if at < position and each
        ]

    @classmethod
    def from_state(cls, saved: Iterable[Any]) -> "Edits":
        return cls((each["from"], Grow(each["had"]) if "had" in each else Exclude(each["exclude"])) for each in saved)

    def __str__(self) -> str:
        """The edits as a user would type them."""
        by_position: dict[int, list[Exclude | Grow]] = {}
        for position, edit in self.listed:
            by_position.setdefault(position, []).append(edit)
        return repr({position: edits if len(edits) > 1 else edits[0] for position, edits in by_position.items()})
