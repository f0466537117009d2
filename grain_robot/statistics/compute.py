"""`compute_stats`: two passes over every anchor of a config, with no image read."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from grain_robot import arguments, threads
from grain_robot.batch.base import RandomTransform, Transform, is_pictures, is_scalar
from grain_robot.batch.normalize import warn_if_constant
from grain_robot.batch.per_sample import PerSample
from grain_robot.batch.stats import Stats
from grain_robot.core.randomness import keys_at
from grain_robot.core.tree import Flat
from grain_robot.errors import ConfigError, DatasetError, unknown
from grain_robot.loading.build import build_stream
from grain_robot.loading.prefetch import Prefetch
from grain_robot.loading.stream import Stream
from grain_robot.progress import progress_bar
from grain_robot.statistics.accumulators import Histogram, Moments

_MOST_DIMENSIONS = 8192
_MOST_ROWS = 8192
_BATCH_BYTES = 32 << 20


def compute_stats(config: ConfigDict, keys: Sequence[str], *, dataset: int | None = None) -> dict[str, Stats]:
    """Statistics of the batch's keys, as the model sees them: after filters, chunking and transforms.

    Every anchor counts once, with all the steps of its window, padding included. No image is read; transforms get
    black ones. The mean and std are exact. A quantile is within `min(max - min, 20 std) / 8192` of the true one.

    Args:
        config: Any config. A mixture's datasets count by the weights that it starts with.
        keys: Keys of the batch, such as `observation/state`.
        dataset: In a mixture or concatenation, describes this one alone.

    Example:
        stats = gr.compute_stats(config, ["actions", "observation/joint_position"])
    """
    stream, keys = build_stream(config), arguments.as_tuple(keys)
    if not keys:
        raise ConfigError("keys is empty. Name the keys to describe, such as ['actions'].")
    shares = dict(enumerate([each for start, each in stream.order.shares(1) if start == 0][-1]))
    if dataset is not None:
        shares = {arguments.integer("dataset", dataset, 0, len(shares) - 1): 1.0}
    weights = {number: share / len(stream.datasets[number]) for number, share in shares.items() if share}
    size = (
        threads.usable_cores()
        if config.num_threads is None
        else arguments.integer("num_threads", config.num_threads, 1)
    )
    with progress_bar("Statistics", 2 * sum(len(stream.datasets[number]) for number in weights), "sample") as bar:

        def feed(accumulators: dict[str, Any]) -> None:
            for number, weight in weights.items():
                for count, batch in _batches(stream, number, keys, min(size, 4)):
                    for key, rows in batch.items():
                        accumulators.setdefault(key, Moments(rows.shape[1])).add(rows, weight)
                    bar.update(count)

        moments: dict[str, Moments] = {}
        feed(moments)
        histograms = {key: Histogram(each) for key, each in moments.items()}
        feed(histograms)
    stats = {}
    for key, each in moments.items():
        warn_if_constant(key, each.std)
        quantiles = {"q01": histograms[key].quantile(0.01), "q99": histograms[key].quantile(0.99)}
        stats[key] = Stats(count=each.count, mean=each.mean, std=each.std, min=each.min, max=each.max, **quantiles)
    return stats


def float_keys(config: ConfigDict) -> list[str]:
    """The keys that have statistics worth computing."""
    stream = build_stream(config)
    example = stream.finish(stream.example(0), keys_at(0, np.zeros(1, np.int64)), blank_images=True)
    return [key for key, value in example.items() if value.dtype.kind == "f" and not is_pictures(value)]


def _batches(stream: Stream, number: int, keys: Sequence[str], size: int) -> Iterator[tuple[int, Flat]]:
    dataset = stream.datasets[number]
    # Blank images cost nothing until they are touched, which a user's own transform may do.
    ours = (Transform, RandomTransform)
    touched = any(
        isinstance(t, PerSample) or not isinstance(t, ours) for t in (*dataset.transforms, *stream.transforms)
    )
    example = stream.example(number).values()
    row_bytes = sum(value.nbytes for value in example if touched or not is_pictures(value))
    all_bytes = sum(value.nbytes for value in example)
    rows = max(1, min(_MOST_ROWS, _BATCH_BYTES // row_bytes, (2 << 30) // all_bytes))

    def make(start: int) -> tuple[int, Flat]:
        numbers = np.arange(start, min(start + rows, len(dataset)))
        row_keys = keys_at(stream.seed, numbers)
        batch = stream.finish(stream.blank_samples(number, numbers, row_keys), row_keys, blank_images=True)
        return len(numbers), {key: _rows(batch, key, dataset.name) for key in keys}

    starts = range(0, len(dataset), rows)
    prefetch = Prefetch(make, starts, size, size + 1)
    try:
        for _ in starts:
            yield prefetch.peek()
            prefetch.advance()
    finally:
        prefetch.close(wait=False)


def _rows(batch: Flat, key: str, name: str) -> np.ndarray:
    """`[N, D]`: all axes but the last are pooled. A field of one number a step has one dimension."""
    if key not in batch:
        raise ConfigError(f"{name}: {unknown('key', key, batch)}")
    value = batch[key]
    if value.dtype.hasobject or is_pictures(value) or (value.ndim > 1 and value.shape[-1] > _MOST_DIMENSIONS):
        raise ConfigError(
            f"{key!r} is text, an image, or has over {_MOST_DIMENSIONS} dimensions, so it has no statistics."
        )
    rows = value.reshape(-1, 1 if is_scalar(batch, key) else value.shape[-1]).astype(np.float64)
    if not np.isfinite(rows).all():
        row = int(np.argmin(np.isfinite(rows.reshape(len(value), -1)).all(axis=1)))
        raise DatasetError(
            f"{name}: {key!r} holds a NaN or infinity in the sample at episode {batch['origin/episode'][row]}, step "
            f"{batch['origin/step'][row]}. Leave that episode out with `episodes`."
        )
    return rows
