"""Which dataset fills each position of a mixture, at the same cost for any position."""

from collections.abc import Mapping, Sequence

import numpy as np

from grain_robot import threads
from grain_robot.core.randomness import hash_of, keyed
from grain_robot.core.rows import block_of, groups
from grain_robot.core.stage import ENDLESS, Stage
from grain_robot.order.shares import USUAL_BLOCK, TightShares, UsualShares

_SLOTS_AT_ONCE = 1 << 18


class _Stretch:
    """The positions from the start of a mixture, or from a change of its weights, on."""

    def __init__(self, start: int, weights: Sequence[int], seed: int, block: int, drawn_before: np.ndarray) -> None:
        self.start = start
        self._seed = seed
        self._block = block
        self._shares = UsualShares(weights) if block == USUAL_BLOCK else TightShares(weights, block)
        # Blocks of a chosen size stay in step with the batches, so a change may fall inside its first one.
        self._origin = start if block == USUAL_BLOCK else start - start % block
        self._offsets = drawn_before
        if self._origin < start:
            self._offsets = 2 * drawn_before - self.drawn(start)

    def _blocks(self, numbers: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """For each slot of these blocks, its dataset and that dataset's draws before it."""
        counts_after = {number: self._shares.after(number) for number in {*numbers, *(n + 1 for n in numbers)}}
        before = np.array([counts_after[number] for number in numbers])
        counts = np.array([counts_after[number + 1] for number in numbers]) - before
        shape = len(numbers), self._block
        in_order = np.repeat(np.tile(np.arange(counts.shape[1]), len(numbers)), counts.ravel()).reshape(shape)
        first_slots = counts.cumsum(axis=1) - counts
        rows = np.arange(len(numbers))[:, None]
        salts = np.array([hash_of(self._seed, "mix", self.start, number) for number in numbers])
        datasets = in_order[rows, np.argsort(keyed(salts[:, None], np.arange(self._block)), kind="stable")]
        ranks = np.empty(shape, np.int64)
        ranks[rows, np.argsort(datasets, kind="stable")] = np.arange(self._block)
        return datasets, (self._offsets + before - first_slots)[rows, datasets] + ranks

    def drawn(self, position: int) -> np.ndarray:
        number, slot = divmod(position - self._origin, self._block)
        datasets, _ = self._blocks([number])
        in_block = np.bincount(datasets[0, :slot], minlength=len(self._offsets))
        return self._offsets + self._shares.after(number) + in_block

    def take(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        blocks, slots = np.divmod(positions - self._origin, self._block)
        numbers, places = np.unique(blocks, return_inverse=True)
        datasets = np.empty_like(positions)
        draws = np.empty_like(positions)
        for piece in threads.pieces(len(numbers), max(1, _SLOTS_AT_ONCE // self._block)):
            where = np.flatnonzero((places >= piece.start) & (places < piece.stop))
            owners, drawn = self._blocks(numbers[piece].tolist())
            datasets[where] = owners[places[where] - piece.start, slots[where]]
            draws[where] = drawn[places[where] - piece.start, slots[where]]
        return datasets, draws


class Mix(Stage):
    """Maps a position to its dataset, and to the number of draws from that dataset before it.

    Positions are cut into blocks, each of which holds every dataset's share in a keyed order, so that no row or host is
    tied to a dataset. After a change of weights the draws count on, so no dataset repeats a sample.

    Example:
        datasets, draws = Mix([7, 3], seed=0).take(np.arange(256))
    """

    def __init__(
        self,
        weights: Sequence[int],
        seed: int,
        changes: Mapping[int, Sequence[int]] | None = None,
        block: int = USUAL_BLOCK,
    ) -> None:
        super().__init__(ENDLESS)
        self._stretches = [_Stretch(0, weights, seed, block, np.zeros(len(weights), np.int64))]
        for start, later_weights in sorted((changes or {}).items()):
            self._stretches.append(_Stretch(start, later_weights, seed, block, self._stretches[-1].drawn(start)))
        self._starts = np.array([stretch.start for stretch in self._stretches])
        self._drawn_at_edits: dict[int, list[int]] = {}

    def drawn(self, position: int) -> np.ndarray:
        """Each dataset's draws before a position."""
        return self._stretches[int(block_of(self._starts, np.array(position)))].drawn(position)

    def drawn_before_edit(self, position: int) -> list[int]:
        """The same, for a position that will be asked for again."""
        if position not in self._drawn_at_edits:
            self._drawn_at_edits[position] = self.drawn(position).tolist()
        return self._drawn_at_edits[position]

    def take(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        datasets = np.empty_like(indices)
        draws = np.empty_like(indices)
        for number, inside in groups(block_of(self._starts, indices)):
            datasets[inside], draws[inside] = self._stretches[number].take(indices[inside])
        return datasets, draws
