"""The samples of a config that stand for the rows of a folder of annotations."""

import dataclasses
from collections.abc import Generator, Iterator, Sequence

import numpy as np

from grain_robot import threads
from grain_robot.core.rows import block_of, groups, starts_of
from grain_robot.core.tree import Flat
from grain_robot.errors import ConfigError, DatasetError
from grain_robot.loading.prefetch import prefetched
from grain_robot.order.base import with_root
from grain_robot.pipeline.dataset import Dataset
from grain_robot.pipeline.pipeline import Pipeline
from grain_robot.sources.annotations.layout import Steps
from grain_robot.sources.identity import evenly_spaced
from grain_robot.sources.lasting_ids import UNKNOWN, ids_of

_AT_ONCE = 1 << 18
_BATCHES_AHEAD = 3


class Samples:
    """One for each step at which a config has an anchor, whatever its order and its sampler are.

    Attributes:
        steps: Those steps. If some were given, they are the same, and episodes that have come since are left out.
        new_episodes: How many were left out for that reason.
    """

    def __init__(self, pipeline: Pipeline, batch_size: int, given: Steps | None = None) -> None:
        """Raises ValueError if the config's anchors are not at the given steps."""
        numbers = [number for number, dataset in enumerate(pipeline.datasets) if not dataset.is_waiting]
        datasets = [pipeline.datasets[number] for number in numbers]
        self._pipelines = [_over_anchors(pipeline, number) for number in numbers]
        self._batch_size = batch_size
        self._first_anchors = starts_of([one.order.length for one in self._pipelines])
        self.new_episodes = 0
        ids = [ids_of(dataset.stored) for dataset in datasets]
        episodes = _episodes_of(datasets, ids) if given is None else given
        places: list[np.ndarray] = []
        for number, dataset in enumerate(datasets):
            places += self._places(number, dataset, ids[number], episodes)
        distinct, anchors = np.unique(np.concatenate(places), return_index=True)
        self._anchor_of_row = anchors[distinct >= 0]
        distinct = distinct[distinct >= 0]
        if given is not None and not np.array_equal(distinct, given.places()):
            raise ValueError(f"it is for {len(given)} steps, and this config has other data or other anchors")
        if not len(distinct):
            raise ConfigError("There is nothing to annotate: every episode is excluded or lost.")
        run_starts = np.flatnonzero(np.diff(distinct, prepend=-2) != 1)
        counts = np.diff(run_starts, append=len(distinct))
        self.steps = dataclasses.replace(episodes, firsts=distinct[run_starts], counts=counts)

    def _places(self, number: int, dataset: Dataset, ids: Sequence[str], known: Steps) -> Iterator[np.ndarray]:
        """The place of each of a dataset's anchors, or -1 for one that gets no row."""
        lengths = dataset.stored.episode_lengths
        numbers = known.find(ids, lengths, dataset.stored.fps)
        is_used = np.zeros(len(ids), bool)
        is_used[dataset.anchors.distinct_episodes()] = True
        is_used[list(dataset.spared)] = False
        for episode in np.flatnonzero(is_used & (numbers < 0)).tolist():
            if ids[episode] != UNKNOWN:
                self.new_episodes += 1
            elif dataset.on_damage is None:
                raise DatasetError(
                    f"The actions of {dataset.stored._label_of_episode(episode)} are damaged, so it has no lasting id. "
                    "Leave it out with config.episodes; `grain-robot validate --good-episodes` writes the list.",
                    episode=episode,
                )
        is_used &= numbers >= 0
        pipeline = self._pipelines[number]
        for piece in threads.pieces(pipeline.order.length, _AT_ONCE):
            (picks,) = pipeline.pick(np.arange(piece.start, piece.stop))
            is_a_step = is_used[picks.episodes] & (picks.steps >= 0) & (picks.steps < lengths[picks.episodes])
            yield np.where(is_a_step, known.episode_starts[numbers[picks.episodes]] + picks.steps, -1)

    def in_batches(self, rows: np.ndarray) -> list[np.ndarray]:
        """Cuts rows into batches, each of one dataset."""
        batches = []
        for _, places in groups(block_of(self._first_anchors, self._anchor_of_row[rows])):
            own = rows[places]
            batches += [own[piece] for piece in threads.pieces(len(own), self._batch_size)]
        return batches

    def read(self, batches: Sequence[np.ndarray], thread_count: int) -> Generator[Flat, None, None]:
        """The samples of each batch of rows. Close the iterator when you are done."""
        numbers = range(len(batches))
        return prefetched(lambda number: self._batch(batches[number]), numbers, thread_count, _BATCHES_AHEAD)

    def _batch(self, rows: np.ndarray) -> Flat:
        """A short batch is filled up with samples that are not valid, so that a compiled model sees one shape."""
        anchors = np.pad(self._anchor_of_row[rows], (0, self._batch_size - len(rows)), "edge")
        dataset = int(block_of(self._first_anchors, anchors[0]))
        pipeline = self._pipelines[dataset]
        (picks,) = pipeline.pick(anchors - self._first_anchors[dataset])
        return pipeline.batch([picks._replace(valid=np.arange(self._batch_size) < len(rows))]).flat()


def _over_anchors(pipeline: Pipeline, number: int) -> Pipeline:
    """The pipeline over one dataset's anchors in storage order. A sampler would miss some, and repeat others."""
    dataset = pipeline.datasets[number]
    if dataset.draws is None:
        return pipeline.one_epoch(number)
    epoch = pipeline.one_epoch(number, keeps_slices=False).order
    return dataclasses.replace(pipeline, order=with_root(epoch, dataclasses.replace(dataset, draws=None).order))


def _episodes_of(datasets: Sequence[Dataset], ids: Sequence[Sequence[str]]) -> Steps:
    """All the episodes, each once, and none of their steps."""
    holders: dict[str, tuple[Dataset, int]] = {}
    for dataset, own_ids in zip(datasets, ids, strict=True):
        for episode, lasting_id in enumerate(own_ids):
            if lasting_id in holders:
                _require_same(*holders[lasting_id], dataset, episode)
            elif lasting_id != UNKNOWN:
                holders[lasting_id] = dataset, episode
    lengths = [int(dataset.stored.episode_lengths[episode]) for dataset, episode in holders.values()]
    rates = [float(dataset.stored.fps or 0) or None for dataset, _ in holders.values()]
    return Steps(list(holders), lengths, rates, np.zeros(0, np.int64), np.zeros(0, np.int64))


def _require_same(first: Dataset, first_episode: int, second: Dataset, second_episode: int) -> None:
    """Episodes with one id share their rows, which is right only if one is a copy of the other."""
    if first_episode in first.spared or second_episode in second.spared:
        return
    one = first.stored._rows_of_episode(first_episode)
    other = second.stored._rows_of_episode(second_episode)
    steps = evenly_spaced(len(one), 2)
    is_same = len(one) == len(other)
    for name, field in first.stored._usual_fields.items():
        if is_same and field.kind != "ragged" and second.stored.fields.get(name) == field:
            values = first.stored._read_by_column(name, one[steps])
            other_values = second.stored._read_by_column(name, other[steps])
            is_same = np.array_equal(values, other_values, equal_nan=field.dtype.kind == "f")
    if not is_same:
        raise ConfigError(
            f"{first.stored._label_of_episode(first_episode)} and {second.stored._label_of_episode(second_episode)} "
            "differ, but have the same actions and so the same lasting id. Annotate their datasets into two folders."
        )
