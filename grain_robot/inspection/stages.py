"""A config's chain, stage by stage."""

import re
import textwrap
from typing import Any

from grain_robot.batch.adapters import label_of
from grain_robot.core.spec import KeySpec
from grain_robot.core.stage import ENDLESS
from grain_robot.loading.stream import Stream
from grain_robot.recipes.dataset import Dataset
from grain_robot.recipes.nodes.anchors import AnchorNode, SeedNode
from grain_robot.recipes.nodes.base import Node
from grain_robot.recipes.nodes.guard import GuardNode
from grain_robot.recipes.nodes.read import ReadNode
from grain_robot.recipes.nodes.reorder import RepeatNode, SliceNode
from grain_robot.recipes.nodes.transform import TransformNode

_SAMPLES = 1_000_000


def describe_chain(node: Node, batch_size: int) -> dict[str, Any]:
    """Plain JSON. The epochs are those of a finite run, or else of the first million samples."""
    stream = Stream(node)
    samples = _SAMPLES if stream.total is None else stream.total
    # A change of weights at the very start leaves the first weights no position.
    shares = list(dict(stream.shares(ENDLESS)).items())
    epochs = stream.epochs(samples)
    # A slice of a mixture takes its samples from other positions than those that the epochs are counted at.
    is_cut = bool(node.root.own_members) and any(
        isinstance(each, SliceNode) and each.fingerprint() for each in node.lineage()
    )
    datasets = [
        {
            "name": node.names[number],
            "path": dataset.name,
            "stages": _anchor_stages(dataset) + _later_stages(node.members[number]),
            "edits": [f"{edit!r} at position {position:,}" for position, edit in dataset.edits.listed],
            "samples_in_an_epoch": stream.epoch_of(number)[1],
            "shares": [{"from": start, "share": each[number]} for start, each in shares],
            "epochs": None if is_cut else epochs[number],
        }
        for number, dataset in enumerate(node.datasets)
    ]
    return {
        "datasets": datasets,
        "stages": _later_stages(node) if node.root.own_members else [],
        "samples": samples,
        "is_endless": stream.total is None,
        "batch_size": batch_size,
        "batch": {key: _described(each, batch_size) for key, each in node.spec.items()},
    }


def _anchor_stages(dataset: Dataset) -> list[dict[str, Any]]:
    found, before = [], dataset.stages[0].anchors
    for kind, label, episodes, anchors in dataset.stages:
        counts = {} if kind == "derive" else {"episodes": episodes, "anchors": anchors}
        removed = {"removed": before - anchors} if kind == "filter" else {}
        found.append({"stage": "every step" if kind == "open" else _shortened(f"{kind} {label}"), **counts, **removed})
        before = anchors
    return found


def _later_stages(last: Node) -> list[dict[str, Any]]:
    found = []
    for node in reversed(list(last.lineage())):
        if isinstance(node, ReadNode):
            found += [f"read {label_of(each.reader)}" for each in node.readers]
        elif isinstance(node, RepeatNode):
            found.append("repeat without end" if node.is_endless else str(node))
        elif isinstance(node, TransformNode) and not node.runs_user_code:
            found.append(f"transform {_shortened(repr(node._stage))}")
        elif not isinstance(node, AnchorNode | SeedNode | GuardNode):
            found.append(str(node))
    return [{"stage": each} for each in found]


def _shortened(text: str) -> str:
    """A stage's settings on one line, without the addresses of functions."""
    return textwrap.shorten(re.sub(r" at 0x[0-9a-f]+", "", text), 120, placeholder=" ...")


def _described(spec: KeySpec, batch_size: int) -> dict[str, Any]:
    dtype = "str" if spec.dtype.hasobject else spec.dtype.name
    return {"dtype": dtype, "shape": [batch_size, *spec.shape], "masks": [mask.key for mask in spec.masks]}
