"""A run: a config, what it has taken in of each dataset so far, and the pipeline that those two give."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from grain_robot import arguments
from grain_robot.configs._settings import copied, expanded, members_of, preset_of, with_members, with_settings
from grain_robot.errors import MALFORMED, ConfigError, DatasetError, StateError
from grain_robot.formats.opening import opened_again
from grain_robot.loading import state as states
from grain_robot.loading.advice import episodes_before_growth
from grain_robot.loading.build import Built, build_pipeline, checked_pipeline
from grain_robot.order.history import History
from grain_robot.pipeline import editing
from grain_robot.pipeline.pipeline import Pipeline
from grain_robot.recipes.batches import Batches
from grain_robot.recipes.chain import Chain, chain_in
from grain_robot.sources import lasting_ids
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.identity import evenly_spaced, numeric_digest


@dataclasses.dataclass(frozen=True)
class Run:
    """It never changes. A refresh gives another.

    Attributes:
        config: A copy of the user's, in which each dataset has a config or a place in a chain that is its own.
        built: Its datasets' pipelines, so that those which do not change are opened only once.
    """

    config: ConfigDict
    pipeline: Pipeline
    histories: tuple[History, ...]
    built: Built

    @classmethod
    def start(cls, config: ConfigDict) -> "Run":
        own = copied(expanded(config))
        built: Built = {}
        pipeline = checked_pipeline(own, built)
        return cls(own, pipeline, tuple(History(dataset.episode_count) for dataset in pipeline.datasets), built)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"built": {}}  # It goes by the ids of objects.

    @property
    def has_refreshed(self) -> bool:
        return any(history.refreshes for history in self.histories)

    def source_now(self, number: int) -> EpisodeSource:
        """A dataset's source with the episodes that it has at this moment."""
        config, place = list(_homes(self.config))[number]
        if config.preset == "from_dataset":
            return opened_again(chain_in(config.dataset)._pipeline.datasets[place].stored)  # type: ignore[return-value]
        return preset_of(config).open(_with_data_opened_again(config))

    def with_histories(self, histories: Sequence[History]) -> "Run":
        if tuple(histories) == self.histories:
            return dataclasses.replace(self, histories=tuple(histories))  # Their marks may differ.
        changed = {}
        for number, (home, _) in enumerate(_homes(self.config)):
            # Any dataset that will be opened again must be held to the episodes that the run has.
            is_kept = id(home) in self.built or home.preset == "from_dataset"
            if not is_kept or histories[number] != self.histories[number]:
                changed[number] = histories[number]
        config = _with_histories(self.config, changed, iter(range(len(histories))))
        own_ids = {id(home) for home, _ in _homes(config)}
        built = {key: entry for key, entry in self.built.items() if key in own_ids}
        pipeline = build_pipeline(config, built)
        pipeline.verify()
        return Run(config, pipeline, tuple(histories), built)

    def state_at(self, position: int) -> dict[str, Any]:
        """It holds a history for every dataset once the run has refreshed, and until then for stores with writers."""
        state = states.state_at(self.pipeline, position)
        saved = []
        for dataset, history in zip(self.pipeline.datasets, self.histories, strict=True):
            saved.append(history.to_json() if self.has_refreshed or dataset.stored._has_writers() else None)
        return state | {"version": states.WITH_HISTORIES, "histories": saved} if any(saved) else state

    def restored(self, state: Mapping[str, Any], accepted: Sequence[str]) -> tuple["Run", int]:
        """The run that a state was saved by, and its position. Raises a StateError if this cannot be that run."""
        try:
            states.require_known_version(state)
            histories = [self._saved_history(state, number) for number in range(len(self.histories))]
        except MALFORMED as error:
            raise states.not_a_state(error) from error
        try:
            run = self.with_histories(histories)
        except ConfigError as error:
            raise StateError(f"The state's episodes and weights cannot be taken in. {error}") from error
        position = states.position_in(run.pipeline, state, accepted)
        for number, history in enumerate(histories):
            require_mark(run.pipeline.datasets[number].stored, history, StateError)
        return run, position

    def _saved_history(self, state: Mapping[str, Any], number: int) -> History:
        dataset = self.pipeline.datasets[number]
        saved = state.get("histories") or []
        history = History.from_json(saved[number]) if number < len(saved) and saved[number] else None
        is_grown_by_hand = any(
            at >= state["position"] for at, _ in dataset.edits.growths[: dataset.edits.listed_growths]
        )
        if history is not None and (history.refreshes or not is_grown_by_hand):
            return history
        was = state["datasets"][number] if number < len(state["datasets"]) else None
        if was and dataset.stored._has_writers() and not dataset.is_waiting and not dataset.edits.listed_growths:
            # The state was saved before a writer first added to this store.
            had = episodes_before_growth(dataset, was["anchors"], was["anchors_digest"])
            if had is not None:
                return History(had)
        return History(self.histories[number].start)


def mark_of(stored: EpisodeSource, count: int) -> str | None:
    """A digest of some actions of the last of a source's first episodes. None if there are none to read."""
    names = lasting_ids.telling_fields(stored._usual_fields)
    if not names or not 0 < count <= len(stored.episode_lengths):
        return None
    rows = stored.episode_starts[count - 1] + evenly_spaced(int(stored.episode_lengths[count - 1]), 4)
    try:
        return f"{names[0]} {numeric_digest(stored, names[0], np.asarray(rows))}"
    except DatasetError:
        return None


def require_mark(stored: EpisodeSource, history: History, kind: type[Exception]) -> None:
    """A new episode that sorts before an old one shifts it, which episodes of one length would not show otherwise."""
    found = None if history.mark is None else mark_of(stored, history.latest.episodes)
    if found and history.mark and found.split()[:-1] == history.mark.split()[:-1] and found != history.mark:
        raise other_episode(stored, history.latest.episodes - 1, kind)


def other_episode(stored: EpisodeSource, episode: int, kind: type[Exception]) -> Exception:
    return kind(
        f"Episode {episode} of {stored.source_info.name} is another one than the run took in. New episodes must come "
        "after the old ones, which must stay as they were. So give new files names that sort last. In a list of "
        "datasets only the last may grow, and in a mixture any."
    )


def _dataset_count(config: ConfigDict) -> int:
    return len(chain_in(config.dataset)._pipeline.datasets) if config.preset == "from_dataset" else 1


def _homes(config: ConfigDict) -> Iterator[tuple[ConfigDict, int]]:
    """For each dataset, the config that opens it, and its place among that one's datasets."""
    members = members_of(config)
    for member in members:
        yield from _homes(member)
    if not members:
        yield from ((config, place) for place in range(_dataset_count(config)))


def _with_data_opened_again(config: ConfigDict) -> ConfigDict:
    return with_settings(config, {"path": opened_again(config.path)} if "path" in config else {})


def _with_histories(config: ConfigDict, changed: Mapping[int, History], numbers: Iterator[int]) -> ConfigDict:
    """`numbers` gives those of the config's datasets in turn. The config of one that does not change is kept."""
    if members := members_of(config):
        return with_members(config, [_with_histories(member, changed, numbers) for member in members])
    own_numbers = [next(numbers) for _ in range(_dataset_count(config))]
    if changed.keys().isdisjoint(own_numbers):
        return config
    if config.preset != "from_dataset":
        edits = arguments.mapping("edits", config.edits)
        at_the_start = [edit for edit in arguments.as_tuple(edits.get(0)) if not isinstance(edit, History)]
        edits[0] = [*at_the_start, changed[own_numbers[0]]]
        return with_settings(_with_data_opened_again(config), {"edits": edits})
    pipeline = chain_in(config.dataset)._pipeline
    for place, number in enumerate(own_numbers):
        if number in changed:
            stored: Any = opened_again(pipeline.datasets[place].stored)
            pipeline = editing.over_source(pipeline, place, stored, changed[number])
    chain: Any = Chain(pipeline)
    if isinstance(config.dataset, Batches):
        chain = chain.batch(config.dataset._size, drop_remainder=config.dataset._drop_remainder)
    return with_settings(config, {"dataset": chain})
