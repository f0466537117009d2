"""`compute_stats`: two passes over every anchor of a config, with no image read."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from grain_robot import arguments
from grain_robot.batch.layout import with_dimensions
from grain_robot.batch.normalize import warn_if_constant
from grain_robot.batch.stats import Stats
from grain_robot.core.spec import Spec, sample_bytes
from grain_robot.core.tree import Flat
from grain_robot.errors import ConfigError, DatasetError, abridged, unknown
from grain_robot.loading.build import build_chain
from grain_robot.loading.prefetch import Prefetch
from grain_robot.loading.producer import thread_count
from grain_robot.loading.stream import Stream
from grain_robot.progress import progress_bar
from grain_robot.recipes.nodes.read import ReadNode
from grain_robot.recipes.nodes.transform import ChangeNode
from grain_robot.statistics.accumulators import Histogram, Moments

_MOST_DIMENSIONS = 8192
_MOST_SAMPLES = 8192
_BATCH_BYTES = 32 << 20


def compute_stats(config: ConfigDict, keys: Sequence[str], *, dataset: int | None = None) -> dict[str, Stats]:
    """Statistics of the batch's keys, as the model sees them: after filters, chunking and transforms.

    Every anchor counts once, or with a sampler every draw of one epoch, with all the steps of its window, padding
    included. Excluded episodes and damaged samples do not count. No stored image is read; transforms get black ones, so
    a key computed from pixels describes those. The mean and std are exact. A quantile is within `min(max - min, 20 std)
    / 8192` of the true one.

    Args:
        config: Any config. A mixture's datasets count by the weights that it starts with.
        keys: Keys of the batch, such as `observation/state`.
        dataset: In a mixture or concatenation, describes this one alone.

    Example:
        stats = gr.compute_stats(config, ["actions", "observation/joint_position"])
    """
    stream, keys = Stream(build_chain(config)._node), arguments.names("keys", keys)
    if not keys:
        raise ConfigError("keys is empty. Name the keys to describe, such as ['actions'].")
    for key in keys:
        _check_key(stream.spec, key, abridged(each.name for each in stream.datasets))
    shares = dict(enumerate([each for start, each in stream.shares(1) if start == 0][-1]))
    if dataset is not None:
        shares = {arguments.integer("dataset", dataset, 0, len(shares) - 1): 1.0}
    weights = {number: share / stream.epoch_of(number)[1] for number, share in shares.items() if share}
    size = thread_count(config)
    with progress_bar("Statistics", 2 * sum(stream.epoch_of(number)[1] for number in weights), "sample") as bar:

        def feed(accumulators: dict[str, Any]) -> None:
            for number, weight in weights.items():
                for count, batch in _batches(stream, number, keys, min(size, 4)):
                    for key, vectors in batch.items():
                        accumulators.setdefault(key, Moments(vectors.shape[1])).add(vectors, weight)
                    bar.update(count)

        moments: dict[str, Moments] = {}
        feed(moments)
        if not moments:
            raise DatasetError(
                f"Every sample of {abridged(each.name for each in stream.datasets)} is damaged or excluded."
            )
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
    spec = build_chain(config)._node.spec
    return [key for key, each in spec.items() if each.dtype.kind == "f" and each.field.kind == "array"]


def _check_key(spec: Spec, key: str, name: str) -> None:
    if key not in spec:
        raise ConfigError(f"{name}: {unknown('key', key, spec)}")
    if spec[key].field.kind != "array" or spec[key].field.shape[-1:] > (_MOST_DIMENSIONS,):
        raise ConfigError(
            f"{key!r} is text, an image, or has over {_MOST_DIMENSIONS} dimensions, so it has no statistics."
        )


def _samples_at_once(stream: Stream, number: int) -> int:
    """Blank images cost nothing until they are touched, which a user's own transform may do."""
    nodes = [*stream.node.members[number].lineage(), *stream.node.lineage()]
    is_touched = any(isinstance(node, ChangeNode) and node.runs_user_code for node in nodes)
    specs = [stream.spec, *(node.spec for node in nodes if isinstance(node, ReadNode))]
    all_bytes = max(sample_bytes(spec.values()) for spec in specs)
    number_bytes = max(sample_bytes(each for each in spec.values() if each.field.kind != "image") for spec in specs)
    most = _BATCH_BYTES // (all_bytes if is_touched else number_bytes)
    return max(1, min(_MOST_SAMPLES, most, (2 << 30) // all_bytes))


def _batches(stream: Stream, number: int, keys: Sequence[str], size: int) -> Iterator[tuple[int, Flat]]:
    (target, count), at_once = stream.epoch_of(number), _samples_at_once(stream, number)

    def make(start: int) -> tuple[int, Flat]:
        numbers = np.arange(start, min(start + at_once, count))
        batch = stream.node.take(numbers, dataset=number, blank_images=True, target=target).as_batch()
        if not (valid := batch["valid"]).all():  # Samples that are damaged, or of an excluded episode.
            batch = {key: value[valid] for key, value in batch.items() if key in keys or value.ndim < 4}
        name = stream.datasets[number].name
        return len(numbers), {key: _vectors(batch, stream.spec, key, name) for key in keys if valid.any()}

    starts = range(0, count, at_once)
    prefetch = Prefetch(make, starts, size, size + 1)
    try:
        for _ in starts:
            yield prefetch.peek()
            prefetch.advance()
    finally:
        prefetch.close(wait=False)


def _vectors(batch: Flat, spec: Spec, key: str, name: str) -> np.ndarray:
    """`[N, D]`: all axes but the last are pooled. A field of one number a step has one dimension."""
    value = with_dimensions(batch, spec, key)
    vectors = value.reshape(-1, value.shape[-1]).astype(np.float64)
    if not np.isfinite(vectors).all():
        sample = int(np.argmin(np.isfinite(vectors.reshape(len(value), -1)).all(axis=1)))
        raise DatasetError(
            f"{name}: {key!r} holds a NaN or infinity in the sample at episode {batch['origin/episode'][sample]}, step "
            f"{batch['origin/step'][sample]}. Leave that episode out with `episodes`."
        )
    return vectors
