"""How many distinct episodes a batch of 256 has, and ten batches in a row, in three orders. No data is read.

openpi's order is simulated: whole episodes in a random order, a few of them interleaved, through its shuffle buffer of
250,000 steps.
"""

import itertools
from collections.abc import Iterator

import numpy as np

import grain_robot as gr

_BATCH, _BATCHES, _BUFFER, _INTERLEAVED = 256, 2000, 250_000, 16


class _Lengths(gr.sources.EpisodeSource):
    def __init__(self, lengths: np.ndarray) -> None:
        super().__init__({"row": gr.sources.Field((), np.int64)}, lengths)

    def read(self, field: str, rows: np.ndarray) -> np.ndarray:
        return rows.copy()


def ours(lengths: np.ndarray, is_pooled: bool) -> np.ndarray:
    config = gr.configs.chunks(_Lengths(lengths), {"row": 0})
    chain = gr.make_dataset(gr.experimental.pooled(config) if is_pooled else config)
    return chain.take(np.arange(_BATCH * _BATCHES))["origin"]["episode"]


def openpi(lengths: np.ndarray) -> np.ndarray:
    rng = np.random.default_rng(0)
    episodes = itertools.chain.from_iterable(rng.permutation(len(lengths)).tolist() for _ in itertools.count())

    def reader() -> Iterator[int]:
        for episode in episodes:
            yield from [episode] * lengths[episode]

    steps = itertools.chain.from_iterable(zip(*(reader() for _ in range(_INTERLEAVED)), strict=True))
    buffer, drawn = list(itertools.islice(steps, _BUFFER)), []
    for place in rng.integers(_BUFFER, size=4 * _BUFFER + _BATCH * _BATCHES).tolist():
        drawn.append(buffer[place])
        buffer[place] = next(steps)
    return np.array(drawn[4 * _BUFFER :])  # By then the buffer has the mix of ages that it keeps.


def main() -> None:
    for count in (76_000, 1000):  # DROID's size, and a large fine-tuning set.
        lengths = 156 + np.arange(count) * 7919 % 400
        orders = {"global shuffle": ours(lengths, False), "pooled": ours(lengths, True), "openpi": openpi(lengths)}
        for name, episodes in orders.items():
            one, ten = (
                np.mean([len(set(each)) for each in episodes.reshape(-1, n * _BATCH).tolist()]) for n in (1, 10)
            )
            print(f"{count:6} episodes, {name:15}{one:7.1f} in a batch {ten:7.0f} in ten")


if __name__ == "__main__":
    main()
