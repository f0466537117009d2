"""The statistics of every step of some episodes. Those of the built-in table are kept in the cache folder."""

import dataclasses
import hashlib
import logging
import pathlib
from collections.abc import Iterator, Sequence

import numpy as np

from grain_robot import threads
from grain_robot.batch.accumulators import Histogram, Moments
from grain_robot.batch.stats import Stats
from grain_robot.batch.stats_file import load_stats, save_stats
from grain_robot.caches import folder as cache_folder
from grain_robot.configs._open_x.table import ACTION, PROPRIO, entry_of, places_in_table
from grain_robot.core.rows import block_of, expand
from grain_robot.episodes.derive import ByFormula, Derivation
from grain_robot.errors import ConfigError, DatasetError, abridged
from grain_robot.pipeline.dataset import Dataset
from grain_robot.progress import progress_bar
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.composed import StoredSource
from grain_robot.sources.identity import evenly_spaced, numeric_digest
from grain_robot.storage import documents
from grain_robot.version import VERSION

_log = logging.getLogger("grain_robot")
FIELD_OF_KEY = {"action": ACTION, "observation/proprio": PROPRIO}
_METHOD = 2  # A change to how these statistics are computed needs a new number, so that cached ones are not used.
_EPISODES_AT_ONCE = 256


def standardised(whole: EpisodeSource, derivations: Sequence[Derivation], episodes: np.ndarray) -> EpisodeSource:
    """All splits of a dataset, with the actions and proprioception of these episodes."""
    dataset = Dataset.open(whole)
    dataset = dataclasses.replace(dataset, anchors=dataset.anchors.in_episodes(episodes))
    return dataset.derived(_needed(whole, derivations)).source


def _needed(whole: EpisodeSource, derivations: Sequence[Derivation]) -> list[Derivation]:
    """Leaves out the stages for other fields, such as a table of labels that covers only the training split."""
    wanted = set(FIELD_OF_KEY.values())
    needed = []
    for stage in reversed(derivations):
        if not isinstance(stage, ByFormula):
            if wanted - whole.fields.keys():  # It may be the stage that adds a field that is not stored.
                needed.append(stage)
        elif (formula := stage._formula()).output in wanted:
            wanted = (wanted - {formula.output}) | set(formula.inputs)
            needed.append(stage)
    return needed[::-1]


def statistics_of(
    name: str, whole: EpisodeSource, episodes: np.ndarray, derivations: Sequence[Derivation], rule: str
) -> dict[str, Stats]:
    dropped_at_end = entry_of(name).dropped_at_end
    source = standardised(whole, derivations, episodes)
    is_lost = np.isin(episodes, list(whole.source_info.lost))
    lost = episodes[is_lost].tolist()
    counts = np.where(is_lost, 0, np.maximum(source.episode_lengths[episodes] - dropped_at_end, 0))
    if lost:
        _log.warning(
            "The statistics of %s leave out its unreadable episodes %s.", whole.source_info.name, abridged(lost)
        )
    if not counts.any():
        raise ConfigError(f"{whole.source_info.name} has no steps to compute statistics from.")
    stages = places_in_table(name, _needed(whole, derivations))
    if stages is None or not isinstance(whole, StoredSource):  # Nothing tells when a user's code changes.
        return _computed(source, episodes, counts, rule)
    # A few results are in the key too, so that a change to the table is noticed even within one version.
    with_steps = episodes[counts > 0]
    rows = source.episode_starts[with_steps[evenly_spaced(len(with_steps), 4)]]
    results = [numeric_digest(source, field, rows) for field in FIELD_OF_KEY.values()]
    counted = hashlib.sha256(with_steps.astype("<i8").tobytes()).hexdigest()
    key = documents.digest([_METHOD, VERSION, rule, name, stages, whole._identity, counted, results])
    file = cache_folder.path_of("statistics") / f"{key}.json"
    stats = _load(file)
    if stats is None:
        stats = _computed(source, episodes, counts, rule)
        _save(stats, file)
    return stats


def _load(file: pathlib.Path) -> dict[str, Stats] | None:
    """None if the file is not there yet, or is damaged."""
    try:
        stats = load_stats(file)
    except DatasetError:
        return None
    cache_folder.mark_used(file)
    return stats if stats.keys() == FIELD_OF_KEY.keys() else None


def _save(stats: dict[str, Stats], file: pathlib.Path) -> None:
    try:
        save_stats(stats, file)
    except ConfigError as error:
        _log.warning("%s They will be computed again next time.", error)
    cache_folder.make_room()


def _computed(source: EpisodeSource, episodes: np.ndarray, counts: np.ndarray, rule: str) -> dict[str, Stats]:
    """The statistics of the first `counts[i]` steps of each of `episodes[i]`."""
    with progress_bar("Statistics", 2 * len(counts)) as bar:

        def tables() -> Iterator[tuple[str, np.ndarray]]:
            for piece in threads.pieces(len(counts), _EPISODES_AT_ONCE):
                rows = expand(source.episode_starts[episodes[piece]], counts[piece])
                if len(rows):
                    for key, field in FIELD_OF_KEY.items():
                        yield key, _finite(source, field, rows)
                bar.update(piece.stop - piece.start)

        moments = {key: Moments(source.fields[field].shape[0]) for key, field in FIELD_OF_KEY.items()}
        for key, values in tables():
            moments[key].add(values, 1)
        histograms = {key: Histogram(found) for key, found in moments.items()}
        for key, values in tables():
            histograms[key].add(values, 1)
    return {key: histogram.stats(rule) for key, histogram in histograms.items()}


def _finite(source: EpisodeSource, field: str, rows: np.ndarray) -> np.ndarray:
    values = source._read_by_column(field, rows).astype(np.float64)
    if not np.isfinite(values).all():
        row = rows[np.argmin(np.isfinite(values).all(axis=1))]
        episode = int(block_of(source.episode_starts, row))
        raise DatasetError(
            f"{source.source_info.name}: {field!r} holds a NaN or infinity in episode {episode} of all its splits. "
            "Leave that episode out with `episodes`. With corrected=False, also give `stats`."
        )
    return values
