"""What a source knows about itself, apart from its fields and episodes."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from grain_robot.core.field import Field


class NotThere(str):
    """The reason for a lost episode whose file is missing or was replaced. That may pass, so it is not damage."""


class ByModality(str):
    """The reason for an episode that other modalities would not leave out. Only names then say which is which."""


class AboutTheDataset(str):
    """A note from `_check` that is no fault of the episode which it comes with."""


@dataclasses.dataclass(frozen=True, eq=False)
class SourceInfo:
    """Describes where a source's data is, how it is split, and what is missing from it.

    Every source has one as its `source_info`. It is frozen, so a source of your own changes it with
    `dataclasses.replace`.

    Attributes:
        name: The dataset's name in messages; for a stored dataset, its path.
        format: The format's name, such as `RLDS`.
        remote: Whether reads wait on a network. If so, a loader keeps more of them in flight.
        splits: For each split, the episodes of each of its shards. If one is called `all` and holds every episode
            in order, the others may overlap.
        videos: The image fields that were recorded as video.
        absent: The declared fields that have no data, each with the reason.
        lost: The episodes that were known at opening to be unreadable, each with the reason.
        unsupported: Those of the absent fields that have data of a kind that cannot be read.
        named_only: The fields that are read only when they are named, and not as part of all the fields.
        missing: For some fields, the episodes that were known at opening to lack them, each with the reason.
        left_out: The names of stored episodes that got no number, each with the reason.
        dimension_names: For some fields, a name for each dimension of the last axis: `<group>/<name>` in a group.

    Example:
        ```python
        info = gr.open_source("data/lerobot").source_info
        print(info.format, list(info.splits), sorted(info.videos))
        ```
    """

    name: str
    format: str = "custom"
    remote: bool = False
    splits: Mapping[str, Sequence[np.ndarray]] = dataclasses.field(default_factory=dict, repr=False)
    videos: frozenset[str] = frozenset()
    absent: Mapping[str, tuple[Field, str]] = dataclasses.field(default_factory=dict)
    lost: Mapping[int, str] = dataclasses.field(default_factory=dict)
    left_out: Mapping[str, str] = dataclasses.field(default_factory=dict)
    unsupported: frozenset[str] = frozenset()
    named_only: frozenset[str] = frozenset()
    missing: Mapping[str, Mapping[int, str]] = dataclasses.field(default_factory=dict)
    dimension_names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict, repr=False)


def absent_fields(reasons: Mapping[str, str]) -> dict[str, tuple[Field, str]]:
    """Makes the entries of `SourceInfo.absent` for fields whose shape and type are not known."""
    return {name: (Field((), np.int64), reason) for name, reason in reasons.items()}
