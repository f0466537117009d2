"""From the weights that a user gives a mixture, by place or by name, to its pipeline."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from grain_robot import arguments, limits
from grain_robot.core.stage import ENDLESS, LAST_POSITION
from grain_robot.errors import ConfigError, abridged, unknown
from grain_robot.order.counts import size_at
from grain_robot.order.shares import whole_weights
from grain_robot.pipeline import combining
from grain_robot.pipeline.pipeline import Pipeline

_LARGEST_WEIGHT = 1e100

Weights: TypeAlias = Sequence[float] | Mapping[str, float]


def mixture(
    members: Sequence[Pipeline],
    names: Sequence[str] | None,
    weights: Any,
    changes: Any,
    seed: int | None,
    *,
    block: Any,
    fill_missing: Any,
    size_power: float = 0,
) -> Pipeline:
    member_names = names or combining.member_names(members)

    def scaled(setting: str, given: Any, position: int) -> list[int]:
        products = []
        for weight, member in zip(checked_weights(setting, given, member_names), members, strict=True):
            has_samples = _first_position(member) <= position
            products.append(has_samples * weight * size_at(member.order, position) ** size_power)
        if not any(products):
            raise ConfigError(f"{setting}: every dataset with a weight has no samples yet. Give another one a weight.")
        return whole_weights(products)

    given_from = {}
    for position, given in arguments.mapping("changes", changes).items():
        given_from[arguments.integer("A position in changes", position, 0, LAST_POSITION)] = given
    for first in map(_first_position, members):  # A dataset gets its weight with its first samples.
        if 0 < first <= LAST_POSITION:
            earlier = [start for start in given_from if start <= first]
            given_from[first] = given_from[max(earlier)] if earlier else weights
    later = {start: scaled(f"changes[{start}]", given, start) for start, given in given_from.items()}
    block = arguments.integer("block", block, 1, limits.MIXTURE_BLOCK)
    fills_missing = arguments.flag("fill_missing", fill_missing)
    return combining.mixture(members, names, scaled("weights", weights, 0), later, seed, block, fills_missing)


def _first_position(member: Pipeline) -> int:
    """Where a member of a mixture begins to have samples."""
    return min(ENDLESS if dataset.is_waiting else dataset.edits.first_position for dataset in member.datasets)


def checked_weights(setting: str, given: Any, names: Sequence[str]) -> list[float]:
    count = len(names)
    if hasattr(given, "items"):
        by_name = dict(given.items())
        if strays := [name for name in by_name if name not in names]:
            raise ConfigError(f"{setting}: {unknown('dataset', strays[0], names)}")
        if missing := [name for name in names if name not in by_name]:
            raise ConfigError(f"{setting} has no weight for {abridged(missing)}. Give 0 to leave a dataset out.")
        given = [by_name[name] for name in names]
    numbers = [arguments.number(setting, weight, 0, _LARGEST_WEIGHT) for weight in arguments.as_tuple(given)]
    if len(numbers) != count or not any(numbers):
        raise ConfigError(f"{setting} must be {count} numbers, one for each dataset and not all 0, not {given}.")
    return numbers
