"""Joins several pipelines into a mixture or a concatenation. Their own mixtures are flattened into one list."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence

from grain_robot.batch.fill import fillers_for
from grain_robot.core.randomness import hash_of
from grain_robot.core.stage import ENDLESS
from grain_robot.episodes.derive import Derive
from grain_robot.errors import ConfigError
from grain_robot.order.base import Order
from grain_robot.order.combined import Concatenated, Mixed
from grain_robot.order.counts import own_orders, samples_in_a_pass, shares_before
from grain_robot.order.edits import Edits
from grain_robot.order.growing import Growing
from grain_robot.order.lanes import InLanes
from grain_robot.order.pooling import is_pooled
from grain_robot.order.repeated import Repeated
from grain_robot.order.shares import USUAL_BLOCK
from grain_robot.order.sliced import Sliced
from grain_robot.pipeline.branch import Branch
from grain_robot.pipeline.dataset import growth_in_a_slice
from grain_robot.pipeline.layout import Layout, require_one_order_of_joints
from grain_robot.pipeline.names import default_names, distinct, label_of
from grain_robot.pipeline.pipeline import Meeting, Pipeline, Seeds
from grain_robot.pipeline.steps import Call, Widen
from grain_robot.pipeline.transforms import OnBatch
from grain_robot.sources.base import EpisodeSource

_log = logging.getLogger("grain_robot")


def mixture(
    members: Sequence[Pipeline],
    names: Sequence[str] | None,
    weights: Sequence[int],
    changes: Mapping[int, Sequence[int]],
    seed: int | None,
    block: int,
    fills_missing: bool,
) -> Pipeline:
    """With no `seed`, it takes the one that its members share, or one made from their different seeds."""
    for member in members:
        cut = member.order.find(Sliced)
        if cut is not None and cut.keeps_edits_in_place and cut.find(Growing):  # A mixture repeats the slice.
            raise growth_in_a_slice(member.datasets[0])
    seeds = list(dict.fromkeys(member.seeds.first for member in members if member.seeds.first is not None))
    if seed is None and seeds:
        seed = seeds[0] if len(seeds) == 1 else int(hash_of("seeds", *seeds)) >> 32
    order = Mixed([member.order for member in members], weights, changes, block)
    settings = [f"weights={list(weights)}"]
    if changes:
        settings.append(f"changes={dict(changes)}")
    if block != USUAL_BLOCK:
        settings.append(f"block={block}")
    text = f"mix({', '.join(settings)})"
    pipeline = _combined(members, names, order, seed, text, fills_missing)
    _log_shares(pipeline)
    return pipeline


def concatenation(
    members: Sequence[Pipeline], names: Sequence[str] | None, seed: int, shuffles: bool, fills_missing: bool
) -> Pipeline:
    for member in members:
        if member.order.epoch_length is None:
            raise ConfigError(
                "A mixture is endless, so a concatenation cannot go through it once. Put the concatenation into the "
                "mixture instead, or slice the mixture's chain."
            )
        if shuffles and is_pooled(member.order):
            raise ConfigError("A concatenation's shuffle would undo a pooled order in it. Pool the concatenation.")
        if grown := [dataset.name for dataset in member.datasets if dataset.earlier]:
            raise ConfigError(
                f"{grown[0]} cannot have a Grow in a concatenation, or a refresh: its epochs are of all its datasets."
            )
    order = Concatenated([member.order for member in members], shuffles)
    return _combined(members, names, order, seed, f"concat(seed={seed}, shuffle={shuffles})", fills_missing)


def waiting(stored: EpisodeSource, like: Pipeline) -> Pipeline:
    """Keeps the place of a mixture's member that has no samples yet. Its layout is that of another member."""
    branch = _flattened(like)[0]
    dataset = dataclasses.replace(branch.dataset, stored=stored, edits=Edits(), earlier=(), is_waiting=True)
    branch = dataclasses.replace(branch, dataset=dataset, earlier=(), may_be_cached=False)
    return Pipeline(Repeated(like.order.one_epoch(0, keeps_slices=False), None), (branch,), seeds=like.seeds)


def member_names(members: Sequence[Pipeline]) -> list[str]:
    """The names of members that the user did not name."""
    return default_names([member.datasets[0].name if member.meeting is None else "" for member in members])


def layout_of(branches: Sequence[Branch], names: Sequence[str]) -> Layout | None:
    if len(branches) == 1:
        return None
    labels = [label_of(number, names[number], branch.dataset.name) for number, branch in enumerate(branches)]
    layout = Layout([branch.spec for branch in branches], labels)
    labelled = zip(labels, branches, strict=True)
    require_one_order_of_joints({label: branch.spec for label, branch in labelled if _keeps_names(branch)})
    return layout


def _keeps_names(branch: Branch) -> bool:
    """False if the user's own code has run, which may have moved dimensions away from their names."""
    is_derived = any(isinstance(stage, Derive) for stage, _ in branch.dataset.applied)
    return not is_derived and not any(step.runs_user_code for step in branch.steps)


def _combined(
    members: Sequence[Pipeline],
    names: Sequence[str] | None,
    order: Order,
    seed: int | None,
    text: str,
    fills_missing: bool,
) -> Pipeline:
    if any(member.order.find(InLanes) for member in members):
        raise ConfigError(
            "A contiguous order cannot be part of another: each slot of the batch must follow one episode, and a "
            "mixture would give it other datasets' samples in between. Open a list of paths as one dataset instead."
        )
    branches = []
    for member, filler in zip(members, fillers_for([member.spec for member in members], fills_missing), strict=True):
        for branch in _flattened(member):
            branches.append(branch if filler is None else branch.with_step(OnBatch(member, filler, None)))
    dataset_names = _dataset_names(members, names)
    meeting = Meeting(dataset_names, layout_of(branches, dataset_names), calls=(Call(text, [text]),))
    corrections = tuple(correction for member in members for correction in member.corrections)
    return Pipeline(order, tuple(branches), meeting, Seeds(seed), is_joined=True, corrections=corrections)


def _flattened(member: Pipeline) -> list[Branch]:
    """A member's branches. Every step treats each sample alone, so those of an inner mixture can go into each."""
    if member.meeting is None:
        return [dataclasses.replace(member.branches[0], later_seed=member.seeds.later)]
    branches = []
    for branch in member.branches:
        if member.meeting.steps:
            branch = with_joined_steps(branch, member)
        branches.append(branch.with_calls(*member.meeting.calls))
    return branches


def with_joined_steps(branch: Branch, pipeline: Pipeline) -> Branch:
    """One of a pipeline's branches, which also takes the steps that come after the merging."""
    for step in (Widen(pipeline, pipeline.merged_spec), *pipeline.joined_steps):
        branch = branch.with_step(step)
    return branch


def _dataset_names(members: Sequence[Pipeline], names: Sequence[str] | None) -> tuple[str, ...]:
    """A dataset of an inner mixture keeps its name there, after that mixture's own if the user gave it one."""
    if names is None and all(member.meeting is None for member in members):
        return tuple(member_names(members))
    found: list[str] = []
    for number, member in enumerate(members):
        if names is None:
            found += member.names
        elif member.meeting is None:
            found.append(names[number])
        else:
            found += [f"{names[number]}/{name}" for name in member.names]
    return tuple(distinct(found))


def _log_shares(pipeline: Pipeline) -> None:
    sizes = [samples_in_a_pass(order) for order in own_orders(pipeline.order)]
    lines = []
    for start, shares in shares_before(pipeline.order, ENDLESS):
        lines.append(f"Mixture from position {start}:")
        lines.append(f"{'':>3} {'anchors':>12} {'share':>8} {'epochs/million':>15} {'fps':>7} {'chunk':>8}  dataset")
        for number, (size, share) in enumerate(zip(sizes, shares, strict=True)):
            name = f"{pipeline.names[number]} ({pipeline.datasets[number].name})"
            times = _times_of(pipeline.branches[number])
            lines.append(f"{number:>3} {size:>12} {share:>8.2%} {1e6 * share / size:>15.4g} {times}  {name}")
    _log.info("\n".join(lines))


def _times_of(branch: Branch) -> str:
    """The rate, and the seconds that the longest chunk covers."""
    fps = branch.dataset.source.fps
    longest = max(branch.chunk_seconds.values(), default=None)
    return f"{f'{fps:g}' if fps else '?':>7} {f'{longest:.3g} s' if longest else '?':>8}"
