"""An order for recurrent policies, in which each row of the batch follows an episode."""

import numpy as np

from grain_robot.core.chance import hash_of, keyed
from grain_robot.core.stage import ENDLESS, Stage
from grain_robot.errors import ConfigError
from grain_robot.order.anchors import Anchors
from grain_robot.sources.rows import block_of, groups, starts_of


class Contiguous(Stage):
    """A position to `(anchor number, is_first, is_new)`.

    Each epoch lays the runs of anchors end to end in a keyed order, and cuts that tape into one stretch for each row.
    So an epoch needs nothing from those before it, at the price that a row may join its first episode part-way.
    The last stretch is filled up from the tape's start; `is_new` is False there.

    Example:
        numbers, is_first, _ = Contiguous(anchors, rows=8, seed=0).take(np.arange(16))  # two batches
    """

    def __init__(self, anchors: Anchors, rows: int, seed: int, shuffle: bool = True) -> None:
        super().__init__(ENDLESS)
        if rows > len(anchors):
            raise ConfigError(f"A contiguous order needs a window for each of {rows} rows, and has {len(anchors)}.")
        self._anchors, self._rows, self._seed, self._shuffle = anchors, rows, seed, shuffle
        self._batches = -(-len(anchors) // rows)
        self.epoch_length = self._batches * rows
        self._last_tape: tuple[int, np.ndarray, np.ndarray] | None = None

    def _tape(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        tape = self._last_tape
        if tape is None or tape[0] != epoch:
            runs = np.arange(len(self._anchors.counts))
            if self._shuffle:
                runs = np.argsort(keyed(hash_of(self._seed, "contiguous", epoch), runs), kind="stable")
            tape = self._last_tape = epoch, runs, starts_of(self._anchors.counts[runs])
        return tape[1:]

    def take(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        epochs, inside = np.divmod(indices, self.epoch_length)
        batches, rows = np.divmod(inside, self._rows)
        laps, places = np.divmod(rows * self._batches + batches, len(self._anchors))
        numbers, is_first = np.empty_like(indices), batches == 0
        for epoch, where in groups(epochs):
            runs, starts = self._tape(epoch)
            slots = block_of(starts, places[where])
            numbers[where] = self._anchors.starts[runs[slots]] + places[where] - starts[slots]
            is_first[where] |= places[where] == starts[slots]
        return numbers, is_first, laps == 0
