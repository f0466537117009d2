"""What to tell a user whose state is refused because a dataset has gained or lost episodes."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from grain_robot.loading.stream import Stream
from grain_robot.order.anchors import Anchors
from grain_robot.recipes.edits import Edits, Grow


def advice_on_edits(saved: Mapping[str, Any], ours: Mapping[str, Any], stream: Stream) -> Iterator[str]:
    """Lines to add to the error, each after a line break."""
    position = ours["position"]
    for number, (was, now) in enumerate(zip(saved["datasets"], ours["datasets"], strict=False)):
        if was is None or now is None or was["anchors_digest"] == now["anchors_digest"]:
            continue
        dataset = stream.datasets[number]
        whose = f"the config of dataset {number}" if len(stream.datasets) > 1 else "its config"
        if had := _episodes_before_growth(dataset.anchors, was["anchors"], was["anchors_digest"]):
            kept = [(at, edit) for at, edit in dataset.edits.listed if at < position or not isinstance(edit, Grow)]
            yield f"\n{dataset.name} has gained episodes. To go on with them, set this on {whose}:"
            yield f"\n    config.edits = {Edits([*kept, (position, Grow(had))])}"
        elif len(dataset.anchors) < was["anchors"]:
            yield (
                f"\nIf episodes of {dataset.name} were deleted or left out, restore them, and exclude them instead, on "
                f"{whose}: config.edits = {{{position}: R.Exclude(episodes)}}"
            )
        else:
            yield (
                f"\nIf {dataset.name} has gained episodes, R.Grow cannot go on with them, as the earlier episodes or "
                "their anchors have changed. New episodes must come last, and only a Split with stable=True keeps the "
                "old ones."
            )


def _episodes_before_growth(anchors: Anchors, count: int, digest: str) -> int | None:
    """The fewest first episodes that have exactly the saved anchors, if any do."""
    had = 1 + int(np.searchsorted(np.cumsum(np.bincount(anchors.episodes, anchors.counts)), count))
    return had if anchors.in_episodes(np.arange(had)).digest() == digest else None
