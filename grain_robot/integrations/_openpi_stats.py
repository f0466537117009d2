"""Statistics of what openpi's input transforms give, and openpi's normalisation by them."""

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from grain_robot.batch.stats import ARRAYS, Stats
from grain_robot.errors import ConfigError
from grain_robot.integrations._openpi_absent import Sample
from grain_robot.integrations._openpi_attach import attach
from grain_robot.integrations._openpi_configs import openpi_module
from grain_robot.integrations._openpi_samples import Transforms
from grain_robot.loading.build import build_pipeline
from grain_robot.statistics.compute import compute_stats

_KEYS = ("state", "actions")


def normalizer(config: Any, data_config: Any, stats: Mapping[str, Any]) -> Any:
    shape = np.shape(getattr(stats.get("actions"), "mean", ()))
    if len(shape) > 1 and shape[0] != config.model.action_horizon:
        raise ConfigError(
            f"The statistics of 'actions' are for each of {shape[0]} steps, and the model's action_horizon is "
            f"{config.model.action_horizon}. Compute them again for this model."
        )
    return openpi_module("transforms").Normalize(stats, use_quantiles=data_config.use_quantile_norm)


def without_stats(data_config: Any) -> Any:
    """A copy, from which no checkpoint can get statistics that the run did not use."""
    bare = copy.copy(data_config)
    object.__setattr__(bare, "norm_stats", None)
    return bare


def norm_stats_of(
    ours: ConfigDict, inputs: Sequence[Any], data_config: Any, per_step: bool, widest: int | None
) -> dict[str, Any]:
    """With `widest`, they are for each dataset. Its keys are padded to that on the way, as robots differ in width."""
    attach(ours, Transforms(inputs, of_the_model=[functools.partial(_described, widest)]), data_config)
    stats = compute_stats(ours, _KEYS, rule="openpi", per_step=per_step, per_dataset=widest is not None)
    if widest is not None:
        pipeline = build_pipeline(ours)
        for name, own in stats.items():
            example = pipeline.example(pipeline.names.index(name))
            own.update({key: _cut(own[key], int(example[f"widths/{key}"][0])) for key in own})
    return stats


def _described(widest: int | None, data: Sample) -> Sample:
    kept = {"present": data.get("present", dict.fromkeys(_KEYS, True)), "widths": {}}
    for key in _KEYS:
        kept[key] = values = np.asarray(data[key])
        if widest is not None:
            kept["widths"][key] = values.shape[-1]
            kept[key] = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, max(widest - values.shape[-1], 0))])
    return kept


def _cut(stats: Stats, width: int) -> Stats:
    return dataclasses.replace(stats, **{name: getattr(stats, name)[..., :width] for name in ARRAYS})
