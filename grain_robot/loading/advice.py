"""What to tell a user whose state is refused because a dataset has gained or lost episodes."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from grain_robot.order.anchors import digest_of
from grain_robot.order.edits import Edits, Grow
from grain_robot.pipeline.dataset import Dataset
from grain_robot.pipeline.pipeline import Pipeline

_MOST_CANDIDATES = 32


def advice_on_edits(saved: Mapping[str, Any], ours: Mapping[str, Any], pipeline: Pipeline) -> Iterator[str]:
    """Lines to add to the error, each after a line break."""
    position = ours["position"]
    for number, (was, now) in enumerate(zip(saved["datasets"], ours["datasets"], strict=False)):
        if was is None or now is None or was["anchors_digest"] == now["anchors_digest"]:
            continue
        dataset = pipeline.datasets[number]
        whose = f"the config of dataset {number}" if len(pipeline.datasets) > 1 else "its config"
        had = episodes_before_growth(dataset, was["anchors"], was["anchors_digest"])
        if had is not None:
            coming = [(at, edit) for at, edit in dataset.edits.listed if at >= position and not isinstance(edit, Grow)]
            edits = Edits([*Edits.from_state(was.get("edits", [])).listed, *coming, (position, Grow(had))])
            yield f"\nIt seems that {dataset.name} has gained episodes. To go on with them, set this on {whose}:"
            yield f"\n    config.edits = {edits}"
        elif len(dataset.anchors) < was["anchors"]:
            yield (
                f"\nIf episodes of {dataset.name} were deleted or left out, restore them, and exclude them instead, on "
                f"{whose}: config.edits = {{{position}: R.Exclude(episodes)}}"
            )
        else:
            yield (
                f"\nIf {dataset.name} has gained episodes, R.Grow cannot go on with them, as the earlier episodes or "
                "their anchors have changed. New episodes must come last, and only T.Split with stable=True, its "
                "default, keeps the old ones in their part. To go on without the new ones, give the run only the data "
                "that it had."
            )


def episodes_before_growth(dataset: Dataset, count: int, digest: str) -> int | None:
    """The fewest first episodes that have exactly the saved anchors, and that no split has moved since."""
    anchors, episodes = dataset.anchors, len(dataset.source.episode_lengths)
    totals = np.cumsum(np.bincount(anchors.episodes, anchors.counts, episodes))
    candidates = (1 + np.flatnonzero(totals == count)).tolist()[:_MOST_CANDIDATES]
    if not candidates or digest_of(anchors.in_episodes(np.arange(candidates[0]))) != digest:
        return None
    return next((had for had in candidates if not dataset.growth_moves_episodes(had)), None)
