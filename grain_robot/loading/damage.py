"""An iterator's count of the damaged samples that it has met, and the limit on their share."""

from collections.abc import Sequence

import numpy as np

from grain_robot.core.tally import Damage
from grain_robot.core.tree import Flat
from grain_robot.errors import DatasetError, abridged
from grain_robot.pipeline.dataset import Dataset

_FEWEST_SAMPLES = 1000  # The limit is a share of at least this many, so that early bad luck does not end a run.


class DamageCount:
    def __init__(self, datasets: Sequence[Dataset]) -> None:
        self.follow(datasets)
        self._episodes: list[set[int]] = [set() for _ in datasets]
        self.damaged, self._samples = np.zeros(len(datasets), np.int64), np.zeros(len(datasets), np.int64)

    def follow(self, datasets: Sequence[Dataset]) -> None:
        """Counts on, for the datasets as they are after a refresh."""
        self._datasets = datasets
        self.is_counting = any(dataset.on_damage for dataset in datasets)

    def add(self, batch: Flat, damage: Sequence[Damage]) -> None:
        """Logs and counts a batch's damage. If that passes a limit, it raises, and the batch does not count."""
        if not self.is_counting:
            return
        samples = self._samples + np.bincount(batch["origin/dataset"], minlength=len(self._datasets))
        damaged = self.damaged.copy()
        for case in damage:
            self._datasets[case.dataset].log_damage(case.error)
            self._episodes[case.dataset].add(case.error.episode or 0)
        by_position = {case.position: case for case in damage}  # A sample counts once, however often it is drawn.
        for case in by_position.values():
            damaged[case.dataset] += 1
            dataset, error = self._datasets[case.dataset], case.error
            if damaged[case.dataset] > dataset.max_damage * max(int(samples[case.dataset]), _FEWEST_SAMPLES):
                raise DatasetError(
                    f"{dataset.name}: {damaged[case.dataset]} of this process's {samples[case.dataset]} samples were "
                    f"damaged, which is over max_damage={dataset.max_damage:g}. They were in the episodes "
                    f"{abridged(sorted(self._episodes[case.dataset]), 40)}. Repair the data, exclude those with "
                    f"`edits`, or raise config.max_damage. The last: {error}",
                    file=error.file,
                    episode=error.episode,
                    step=error.step,
                )
        self.damaged, self._samples = damaged, samples
