"""Looks for new episodes and weights, and describes them as an edit that every host can apply."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from grain_robot.errors import MALFORMED, ConfigError, DatasetError, StateError, abridged, describe
from grain_robot.loading.run import Run, mark_of, other_episode, require_mark
from grain_robot.order.anchors import digest_of
from grain_robot.order.history import History, Refresh, Weights
from grain_robot.order.samplers import ByField
from grain_robot.pipeline.dataset import Dataset
from grain_robot.pipeline.names import number_of
from grain_robot.sources.annotations import manifest
from grain_robot.sources.annotations.layout import Layout
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.lasting_ids import UNKNOWN, ids_of
from grain_robot.storage import documents
from grain_robot.storage.location import PathLike

_log = logging.getLogger("grain_robot")
_VERSION = 1


def refreshed(
    run: Run, position: int, weights: PathLike | None, dataset: str | int | None
) -> tuple[Run, dict[str, Any] | None]:
    """The run that takes in what is new from a position on, and the edit that says so, if anything is."""
    numbers = list(range(len(run.histories))) if dataset is None else [number_of(dataset, run.pipeline.names)]
    so_far = [history.until(position) for history in run.histories]
    found = {}
    for number in numbers:
        stored = run.source_now(number)
        history = so_far[number]
        mark = history.mark or mark_of(run.pipeline.datasets[number].stored, history.latest.episodes)
        require_mark(stored, dataclasses.replace(history, mark=mark), DatasetError)
        count = len(stored.episode_lengths)
        if count < history.latest.episodes:
            name = stored.source_info.name
            raise DatasetError(f"{name} had {history.latest.episodes} episodes, and has only {count}. Restore them.")
        _require_same_store(run.pipeline.datasets[number].stored, stored, history.latest.episodes)
        if count > history.latest.episodes:
            found[number] = Refresh(position, count, history.latest.weights), mark_of(stored, count)
    later = run.with_histories(_with_refreshes(run, position, found)) if found else run
    for number in list(found):
        if not _gains_samples(run.pipeline.datasets[number], later.pipeline.datasets[number], so_far[number]):
            del found[number]
    if weights is not None:
        new_weights = Weights(manifest.local_folder(weights).path, manifest.digest_of(weights))
        for number in _weighted_by(later, numbers, new_weights):
            refresh, mark = found.get(number, (so_far[number].latest, so_far[number].mark))
            if refresh.weights != new_weights:
                found[number] = Refresh(position, refresh.episodes, new_weights), mark
    if not found:
        return run, None
    later = later.with_histories(_with_refreshes(run, position, found))
    for number, (refresh, _) in found.items():
        _log.info("From position %d, %s has %d episodes.", position, run.pipeline.names[number], refresh.episodes)
    return later, _edit(run, later, position, list(found))


def _require_same_store(old: EpisodeSource, new: EpisodeSource, count: int) -> None:
    """A store that was made anew leaves no actions to compare. An added episode's id covers all those before it."""
    if not count or not old._has_writers():
        return
    (had,) = ids_of(old, [count - 1])
    if had != UNKNOWN and ids_of(new, [count - 1]) != [had]:
        raise other_episode(new, count - 1, DatasetError)


def _with_refreshes(run: Run, position: int, found: Mapping[int, tuple[Refresh, str | None]]) -> list[History]:
    """The stream goes another way from here, so any refreshes that it had further on no longer hold."""
    histories = [history.until(position) for history in run.histories]
    for number, (refresh, mark) in found.items():
        histories[number] = histories[number].with_refresh(refresh, mark)
    return histories


def _gains_samples(old: Dataset, new: Dataset, history: History) -> bool:
    """Also refuses a growth that changes the anchors which the run has had."""
    if new.is_waiting or old.is_waiting:
        return not new.is_waiting
    had = np.arange(history.latest.episodes)
    anchors = new.anchors.in_episodes(had)
    if digest_of(anchors) != digest_of(old.anchors.in_episodes(had)):
        raise DatasetError(
            f"The first {len(had)} episodes of {new.name} now have other samples than the run had. New episodes must "
            "come after the old ones, and only T.Split with stable=True, its default, keeps the old ones in their part."
        )
    return len(new.anchors) > len(anchors)


def _weighted_by(run: Run, numbers: list[int], weights: Weights) -> list[int]:
    """Those of the datasets whose sampler goes by a column of a folder that has scored some of their episodes."""
    columns = manifest.columns_of(weights.folder)
    datasets = {number: run.pipeline.datasets[number] for number in numbers}
    fields = {
        number: dataset.sampler.field
        for number, dataset in datasets.items()
        if isinstance(dataset.sampler, ByField) and not dataset.is_waiting
    }
    if not fields:
        raise ConfigError(
            "weights= needs a dataset that is drawn by a field. Set config.sampler = R.Weighted(field), "
            "and give the field its first values when the episodes are written, or with T.Derive."
        )
    fitting = [number for number, field in fields.items() if field in columns]
    if not fitting:
        raise ConfigError(
            f"{weights.folder} has the columns {columns}, and the sampler goes by "
            f"{abridged(map(repr, fields.values()))}. Have the function that gr.annotate calls return that."
        )
    scored = set(Layout.load(manifest.local_folder(weights.folder)).steps.ids)
    fitting = [number for number in fitting if not scored.isdisjoint(ids_of(datasets[number].stored))]
    if not fitting:
        raise ConfigError(f"{weights.folder} was made from other data, and has none of this run's episodes.")
    return fitting


def _edit(earlier: Run, run: Run, position: int, numbers: list[int]) -> dict[str, Any]:
    changes = []
    for number in numbers:
        history = run.histories[number]
        _, episodes, weights = history.latest
        changes.append(
            {"dataset": number, "episodes": episodes, "weights": weights and list(weights), "mark": history.mark}
        )
    starts = [history.start for history in run.histories]
    return {
        "version": _VERSION,
        "position": position,
        "starts": starts,
        "follows": _digest_until(earlier, position - 1),
        "replaces": _digest_until(earlier, position),  # It may be the second edit between two batches.
        "changes": changes,
    }


def _digest_until(run: Run, position: int) -> str:
    """A digest of the refreshes up to a position, and at it."""
    return documents.digest([history.until(position).refreshes for history in run.histories])


def _has_taken_in(history: History, refresh: Refresh) -> bool:
    """Whether a history has all that is new in a refresh. A second one at its position may have brought more."""
    own = history.until(refresh.position)
    old_weights = history.until(refresh.position - 1).latest.weights
    if not own.refreshes or own.latest.position != refresh.position:
        return False
    return own.latest.episodes >= refresh.episodes and refresh.weights in (own.latest.weights, old_weights)


def applied(run: Run, edit: Mapping[str, Any], reached: int | None) -> Run:
    """The run with another host's edit. `reached` is its position, or None if it has given no batch yet."""
    try:
        if edit["version"] > _VERSION:
            raise StateError(f"The edit has version {edit['version']}, newer than {_VERSION}. Upgrade grain_robot.")
        position = int(edit["position"])
        starts = list(map(int, edit["starts"]))
        follows = edit["follows"] == _digest_until(run, position - 1)
        is_next = edit["replaces"] == _digest_until(run, position)
        found = {}
        for change in edit["changes"]:
            weights = change["weights"] and Weights(*change["weights"])
            found[range(len(starts))[change["dataset"]]] = (
                Refresh(position, int(change["episodes"]), weights),
                change["mark"],
            )
    except MALFORMED as error:
        raise StateError(f"This is not an edit from refresh(): {describe(error)}.") from error
    own_starts = [history.start for history in run.histories]
    if not is_next:
        is_of_this_run = follows and starts == own_starts
        if is_of_this_run and all(_has_taken_in(run.histories[number], found[number][0]) for number in found):
            return run
        raise StateError("The edit is of another run, or this host has missed an earlier one. Apply each in its turn.")
    if reached is not None and starts != own_starts:
        raise StateError(
            f"This host began with {own_starts} episodes, and the edit's with {starts}, so their batches have not been "
            "those of one stream. Before the first batch, give every host the first one's state with set_state()."
        )
    if reached is not None and reached > position:
        raise StateError(
            f"The edit holds from position {position}, and this host has gone on to {reached}. Apply it before the "
            f"next batch, or go back with seek(position={position})."
        )
    histories = []
    for start, history in zip(starts, _with_refreshes(run, position, found), strict=True):
        histories.append(dataclasses.replace(history, start=start))
    try:
        later = run.with_histories(histories)
    except ConfigError as error:
        raise StateError(f"This host cannot take in the edit's episodes and weights. {error}") from error
    for number in found:
        require_mark(later.pipeline.datasets[number].stored, histories[number], StateError)
    return later
