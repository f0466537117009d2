"""What datasets must have in common to be opened as one."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from grain_robot.core.field import Field
from grain_robot.errors import DatasetError, abridged
from grain_robot.sources.base import EpisodeSource

_USE_A_MIXTURE = "To train on different robots together, use gr.configs.mix."


def _difference(members: Sequence[EpisodeSource], value_of: Callable[[EpisodeSource], Any]) -> str | None:
    """Describes which datasets have which value, for a message. Returns None if they all agree."""
    having = collections.defaultdict(list)
    for member in members:
        having[value_of(member)].append(member.source_info.name)
    found = (f"{'absent' if value is None else value} in {abridged(names, 2)}" for value, names in having.items())
    return " but ".join(found) if len(having) > 1 else None


def agreed(members: Sequence[EpisodeSource]) -> tuple[dict[str, Field], dict[str, str], float | None]:
    """Returns the common fields, the reason for each field that is left out, and the frame rate."""
    for member in members:
        if not member.fields and member._has_writers():
            raise DatasetError(
                f"{member.source_info.name} has no episodes yet. Until it has, it can only be in a mixture."
            )
    fields = {}
    differences = {}
    for name in sorted({name for member in members for name in member.fields}):
        difference = _difference(members, lambda member: member.fields.get(name))  # noqa: B023
        if difference is None:
            fields[name] = members[0].fields[name]
        else:
            differences[name] = f"{name!r} is {difference}"
    problems = [] if fields else list(differences.values())
    timed = [member for member in members if member.fps is not None]
    if difference := _difference(timed, lambda member: f"{member.fps:g}"):
        problems.append(f"the frame rate is {difference}")
    if problems:
        more = f"; and {len(problems) - 12} more" if len(problems) > 12 else ""
        raise DatasetError(
            f"These datasets cannot be opened as one: {'; '.join(problems[:12])}{more}. {_USE_A_MIXTURE}"
        )
    left_out = {name: f"{difference}. {_USE_A_MIXTURE}" for name, difference in differences.items()}
    return fields, left_out, members[0].fps if len(timed) == len(members) else None


def joined_splits(members: Sequence[EpisodeSource], firsts: np.ndarray) -> dict[str, list[np.ndarray]]:
    """A split has the episodes of every dataset that has it. `firsts` are the datasets' first episodes."""
    parts: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    for member, first in zip(members, firsts.tolist(), strict=False):
        for name, shards in member.source_info.splits.items():
            parts[name] += [shard + first for shard in shards]
    splits = {name: [np.concatenate([np.zeros(0, np.int64), *shards])] for name, shards in parts.items()}
    return splits | {"all": [np.arange(firsts[-1])]} if "all" in splits else splits
