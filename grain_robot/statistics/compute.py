"""`compute_stats`: two passes over every anchor of a config."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from grain_robot import arguments
from grain_robot.batch.accumulators import Histogram, Moments
from grain_robot.batch.normalize import warn_if_constant
from grain_robot.batch.stats import ARRAYS, RULES, Stats
from grain_robot.core.spec import sample_bytes
from grain_robot.errors import ConfigError, DatasetError, abridged, unknown
from grain_robot.loading.build import build_pipeline
from grain_robot.loading.concurrency import thread_count
from grain_robot.loading.prefetch import prefetched
from grain_robot.order.counts import shares_before
from grain_robot.pipeline.decoding import BLANK
from grain_robot.pipeline.pipeline import Pipeline
from grain_robot.progress import progress_bar
from grain_robot.statistics.counting import Counted, Counting
from grain_robot.statistics.pixels import keys_made_from_pixels

_MOST_DIMENSIONS = 8192
_MOST_SAMPLES = 8192
_BATCH_BYTES = 32 << 20


def compute_stats(
    config: ConfigDict,
    keys: Sequence[str],
    *,
    dataset: int | str | None = None,
    padding: bool | None = None,
    rule: str = "guarded",
    per_step: bool = False,
    per_dataset: bool = False,
) -> dict[str, Any]:
    """Computes the statistics of a batch's keys as the model sees them, after filters, windows and transforms.

    Every anchor counts once, with all the real steps of its window. With a sampler, every draw of one epoch counts.
    What a key's masks call padding does not count, nor do excluded episodes and damaged samples. Images are read only
    if one of the keys is computed from them. The mean and the standard deviation are exact. A quantile is within
    `min(max - min, 20 * std) / 8192` of the true one.

    Args:
        config: Any config. The datasets of a mixture count by the weights that it starts with.
        keys: The flat keys to describe, such as `observation/state`.
        dataset: The name or number of the one dataset to describe, in a mixture or a concatenation. None describes all
            of them together.
        padding: Whether the steps that pad a window count. None is False, but True with the rule `openpi`.
        rule: The rule that the statistics carry; see `gr.Stats`. `openpi` also computes them as openpi does: padded
            steps and dimensions count, and transforms get black images.
        per_step: Whether a key that has a time axis gets statistics `[T, D]`, for each step by itself.
        per_dataset: Whether to describe each dataset of a mixture by itself, for the keys that it has.

    Returns:
        The statistics of each key. With `per_dataset`, such a dict for each dataset's name.

    Example:
        ```python
        config = gr.configs.droid("data/droid")
        stats = gr.compute_stats(config, ["actions", "observation/joint_position"])
        assert stats["actions"].mean.shape == (8,)
        ```
    """
    pipeline = build_pipeline(config)
    keys = arguments.names("keys", keys)
    rule = arguments.choice("rule", rule, RULES)
    is_openpis = rule == "openpi"
    counting = Counting(
        padded_steps=is_openpis if padding is None else arguments.flag("padding", padding),
        padded_dimensions=is_openpis,
        per_step=arguments.flag("per_step", per_step),
        borrows_masks=not is_openpis,
    )
    if not keys:
        raise ConfigError("keys is empty. Name the keys to describe, such as ['actions'].")
    for key in keys:
        _check_key(pipeline, key, counting)
    describe = functools.partial(_described, pipeline, keys, counting, rule, padding is None, thread_count(config))
    if arguments.flag("per_dataset", per_dataset):
        if dataset is not None:
            raise ConfigError("Give either dataset= for one dataset, or per_dataset=True for each, not both.")
        numbers = [number for number, own in enumerate(pipeline.datasets) if not own.is_waiting]
        return {pipeline.names[number]: describe({number: 1.0}) for number in numbers}
    _, first_shares = shares_before(pipeline.order, 1)[-1]
    shares = {number: share for number, share in enumerate(first_shares) if share}
    if dataset is not None:
        shares = {pipeline.number_with_samples(dataset): 1.0}
    stats = describe(shares)
    if lacking := [key for key in keys if key not in stats]:
        names = abridged(repr(pipeline.names[number]) for number in shares)
        raise ConfigError(f"{lacking[0]!r} has no statistics: no sample of {names} has it.")
    return stats


def _described(
    pipeline: Pipeline,
    keys: Sequence[str],
    counting: Counting,
    rule: str,
    padding_is_default: bool,
    threads: int,
    shares: Mapping[int, float],
) -> dict[str, Stats]:
    """The statistics of some datasets together, for those of the keys that any of them has."""
    numbers = [number for number in shares if not pipeline.lacking_keys(number).issuperset(keys)]
    sizes = {number: pipeline.one_epoch(number).order.length for number in numbers}
    from_pixels: dict[int, set[str]] = {}
    for number in numbers:
        from_pixels[number] = set() if rule == "openpi" else keys_made_from_pixels(pipeline, number, keys)
    corrected = set().union(*from_pixels.values())
    with progress_bar("Statistics", 2 * sum(sizes.values()), "sample") as bar:

        def feed(accumulators: dict[str, Any]) -> None:
            for number in numbers:
                for count, batch in _batches(pipeline, number, keys, counting, bool(from_pixels[number]), threads):
                    for key, counted in batch.items():
                        if counted.hides_values or (counted.hides_steps and padding_is_default):
                            corrected.add(key)
                        if len(counted.rows):
                            accumulator = accumulators.setdefault(key, Moments(counted.rows.shape[1]))
                            accumulator.add(counted.rows, shares[number] / sizes[number], counted.is_real)
                    bar.update(count)

        moments: dict[str, Moments] = {}
        feed(moments)
        for key in keys:
            if key not in moments and not any(mask.over == "sample" for mask in pipeline.spec[key].masks):
                names = abridged(pipeline.datasets[number].name for number in numbers)
                masked = "" if counting.padded_steps else f", or has only padding in {key!r}"
                raise DatasetError(f"Every sample of {names} is damaged or excluded{masked}.")
        histograms = {key: Histogram(own) for key, own in moments.items()}
        feed(histograms)
    stats = {}
    for key in filter(moments.__contains__, keys):
        is_partly_padding = not np.isin(moments[key].counts, [0, moments[key].count]).all()
        flat = histograms[key].stats(rule)
        arrays = {name: getattr(flat, name).reshape(counting.shape_of(pipeline.spec[key])) for name in ARRAYS}
        stats[key] = dataclasses.replace(flat, _is_corrected=key in corrected or is_partly_padding, **arrays)
        warn_if_constant(key, stats[key], stats[key].std)
    return stats


def float_keys(config: ConfigDict) -> list[str]:
    """The keys that have statistics worth computing."""
    spec = build_pipeline(config).spec
    return [key for key, each in spec.items() if each.dtype.kind == "f" and each.field.kind == "array"]


def _check_key(pipeline: Pipeline, key: str, counting: Counting) -> None:
    spec = pipeline.spec
    if key not in spec:
        raise ConfigError(f"{abridged(dataset.name for dataset in pipeline.datasets)}: {unknown('key', key, spec)}")
    if spec[key].field.kind != "array" or spec[key].field.shape[-1:] > (_MOST_DIMENSIONS,):
        raise ConfigError(
            f"{key!r} is text, an image, or has over {_MOST_DIMENSIONS} dimensions, so it has no statistics."
        )
    if math.prod(counting.shape_of(spec[key])) > _MOST_DIMENSIONS:
        raise ConfigError(
            f"{key!r} is {spec[key]}, over the limit of {_MOST_DIMENSIONS} numbers for per_step. Describe it before it "
            "is padded, or without per_step."
        )


def _samples_at_once(pipeline: Pipeline, number: int, reads_images: bool) -> int:
    """Blank images cost nothing until they are touched, which a user's own transform may do."""
    steps = pipeline.steps_of(number)
    is_touched = reads_images or any(step.runs_user_code for step in steps)
    specs = [pipeline.spec, *(step.spec for step in steps if step.readers)]
    all_bytes = max(sample_bytes(spec.values()) for spec in specs)
    number_bytes = max(sample_bytes(each for each in spec.values() if each.field.kind != "image") for spec in specs)
    most = _BATCH_BYTES // (all_bytes if is_touched else number_bytes)
    return max(1, min(_MOST_SAMPLES, most, (2 << 30) // all_bytes))


def _batches(
    pipeline: Pipeline, number: int, keys: Sequence[str], counting: Counting, reads_images: bool, threads: int
) -> Iterator[tuple[int, dict[str, Counted]]]:
    epoch = pipeline.one_epoch(number)
    count = epoch.order.length
    at_once = _samples_at_once(pipeline, number, reads_images)
    size = threads if reads_images else min(threads, 4)

    def make(start: int) -> tuple[int, dict[str, Counted]]:
        numbers = np.arange(start, min(start + at_once, count))
        batch = epoch.batch(epoch.pick(numbers), None if reads_images else BLANK).flat()
        name = pipeline.datasets[number].name
        return len(numbers), {key: counting.of(batch, pipeline.spec, key, name) for key in keys}

    yield from prefetched(make, range(0, count, at_once), size, size + 1)
