"""A config's chain, stage by stage."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

from grain_robot.core.spec import KeySpec
from grain_robot.core.stage import ENDLESS
from grain_robot.order.counts import epochs_in, is_cut, shares_before
from grain_robot.pipeline.dataset import Dataset
from grain_robot.pipeline.pipeline import Pipeline
from grain_robot.pipeline.steps import Call

_SAMPLES = 1_000_000


def describe_chain(pipeline: Pipeline, batch_size: int) -> dict[str, Any]:
    """Plain JSON. The epochs are those of a finite run, or else of the first million samples."""
    samples = _SAMPLES if pipeline.total is None else pipeline.total
    # A change of weights at the very start leaves the first weights no position.
    shares_from = dict(shares_before(pipeline.order, ENDLESS))
    epochs = epochs_in(pipeline.order, samples, pipeline.seed)
    datasets = []
    for number, branch in enumerate(pipeline.branches):
        dataset = branch.dataset
        description = {
            "name": pipeline.names[number],
            "path": dataset.name,
            "fps": dataset.source.fps,
            "chunk_seconds": branch.chunk_seconds,
            "stages": _anchor_stages(dataset) + _later_stages(branch.calls),
            "edits": [f"{edit!r} at position {position:,}" for position, edit in dataset.edits.listed],
            "samples_in_an_epoch": pipeline.one_epoch(number).order.length,
            "shares": [{"from": start, "share": shares[number]} for start, shares in shares_from.items()],
            "epochs": None if is_cut(pipeline.order) else epochs[number],
        }
        datasets.append(description)
    return {
        "datasets": datasets,
        "stages": [] if pipeline.meeting is None else _later_stages(pipeline.meeting.calls),
        "samples": samples,
        "is_endless": pipeline.total is None,
        "batch_size": batch_size,
        "batch": {key: _described(spec, batch_size) for key, spec in pipeline.spec.items()},
    }


def _anchor_stages(dataset: Dataset) -> list[dict[str, Any]]:
    found = []
    before = dataset.stages[0].anchors
    for kind, label, episodes, anchors in dataset.stages:
        counts = {} if kind == "derive" else {"episodes": episodes, "anchors": anchors}
        removed = {"removed": before - anchors} if kind == "filter" else {}
        found.append({"stage": "every step" if kind == "open" else _shortened(f"{kind} {label}"), **counts, **removed})
        before = anchors
    return found


def _later_stages(calls: Sequence[Call]) -> list[dict[str, Any]]:
    found = []
    for call in calls:
        for listed in call.listed:
            found.append({"stage": listed if isinstance(listed, str) else f"transform {_shortened(repr(listed))}"})
    return found


def _shortened(text: str) -> str:
    """A stage's settings on one line, without the addresses of functions."""
    return textwrap.shorten(re.sub(r" at 0x[0-9a-f]+", "", text), 120, placeholder=" ...")


def _described(spec: KeySpec, batch_size: int) -> dict[str, Any]:
    dtype = "str" if spec.dtype.hasobject else spec.dtype.name
    return {"dtype": dtype, "shape": [batch_size, *spec.shape], "masks": [mask.key for mask in spec.masks]}
