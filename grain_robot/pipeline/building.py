"""How a pipeline grows, one operator at a time. Each function returns a new one."""

import dataclasses
import logging
import re
from collections.abc import Callable, Sequence
from typing import Any

from grain_robot.batch import adapters
from grain_robot.batch.base import BatchStage, RandomTransform
from grain_robot.core.spec import FLAG, OWN_KEYS, KeySpec
from grain_robot.episodes.base import Filter
from grain_robot.order.base import Keyed, Order, unwrapped, wrapped
from grain_robot.order.combined import with_each_dataset
from grain_robot.order.contiguous import Contiguous
from grain_robot.order.lanes import InLanes
from grain_robot.order.picks import DrawSite
from grain_robot.order.repeated import ForEpochs, Repeated
from grain_robot.order.samplers import Sampler
from grain_robot.order.shuffled import Shuffled
from grain_robot.order.sliced import Sliced
from grain_robot.pipeline.branch import Branch
from grain_robot.pipeline.combining import layout_of, with_joined_steps
from grain_robot.pipeline.dataset import Dataset
from grain_robot.pipeline.names import naming
from grain_robot.pipeline.pipeline import AsOneDataset, Pipeline
from grain_robot.pipeline.steps import BlankMasked, Call, Read, Step
from grain_robot.pipeline.transforms import Drawing, OnBatch, OnEachSample, is_ours
from grain_robot.readers.base import Reader
from grain_robot.readers.chunk import Chunk

_log = logging.getLogger("grain_robot")


def start(dataset: Dataset) -> Pipeline:
    return Pipeline(dataset.order, (Branch(dataset, calls=(Call(f"anchors({dataset.name!r})"),)),))


def is_at_the_anchors(pipeline: Pipeline) -> bool:
    """Whether nothing but filters and seeds has been applied."""
    is_plain = pipeline.order is pipeline.order.root and pipeline.meeting is None
    return is_plain and not pipeline.every_step and pipeline.datasets[0].draws is None


def filtered(pipeline: Pipeline, filter_: Filter) -> Pipeline:
    return _with_dataset(pipeline, pipeline.datasets[0].filtered(filter_), f"filter({type(filter_).__name__})")


def sampled(pipeline: Pipeline, sampler: Sampler) -> Pipeline:
    dataset = pipeline.datasets[0].sampled(sampler)
    return _with_dataset(pipeline, dataset, f"sample({type(sampler).__name__}, {len(dataset)})")


def _with_dataset(pipeline: Pipeline, dataset: Dataset, text: str) -> Pipeline:
    """A pipeline that is still at its anchors, with those of the dataset after a filter or a sampler."""
    branch = dataclasses.replace(pipeline.branches[0], dataset=dataset)
    return with_call(dataclasses.replace(pipeline, order=dataset.order, branches=(branch,)), Call(text))


def with_call(pipeline: Pipeline, call: Call) -> Pipeline:
    if pipeline.meeting is None:
        return dataclasses.replace(pipeline, branches=(pipeline.branches[0].with_calls(call),))
    return dataclasses.replace(pipeline, meeting=pipeline.meeting._replace(calls=(*pipeline.meeting.calls, call)))


def _in_order(pipeline: Pipeline, order: Order, text: str, listed: str | None = None) -> Pipeline:
    return with_call(dataclasses.replace(pipeline, order=order), Call(text, [listed or text]))


def seeded(pipeline: Pipeline, seed: int) -> Pipeline:
    seeds, own = pipeline.seeds.given(seed)
    return with_call(dataclasses.replace(pipeline, seeds=seeds._replace(later=own)), Call(f"seed({seed})"))


def shuffled(pipeline: Pipeline, seed: int | None) -> Pipeline:
    seeds, own = pipeline.seeds.given(seed)
    order = Shuffled(pipeline.order, own, is_before_stages=not pipeline.every_step)
    return _in_order(dataclasses.replace(pipeline, seeds=seeds), order, f"shuffle({_seed_argument(seed)})")


def repeated(pipeline: Pipeline, times: int | None, reseeds: bool = True) -> Pipeline:
    text = f"repeat({times}{'' if reseeds else ', reseed_each_epoch=False'})"
    order = Repeated(pipeline.order, times, reseeds)
    return _in_order(pipeline, order, text, "repeat without end" if order.is_endless else None)


def for_epochs(pipeline: Pipeline, epochs: int | None) -> Pipeline:
    return _in_order(pipeline, ForEpochs(pipeline.order, epochs), f"for_epochs({epochs})")


def sliced(pipeline: Pipeline, part: slice, drops_remainder: bool = False, keeps_edits: bool = False) -> Pipeline:
    order = Sliced(pipeline.order, part, pipeline.seed, drops_remainder, keeps_edits_in_place=keeps_edits)
    stop = None if order.is_endless else order.kept.stop
    return _in_order(pipeline, order, f"slice({order.kept.start}, {stop}, {order.kept.step})")


def in_lanes(pipeline: Pipeline, batch_size: int, shuffles: bool, is_finite: bool) -> Pipeline:
    """Each slot of the batch follows an episode. This comes directly after the anchors and the seed."""
    layout = Contiguous(pipeline.datasets[0].anchors, batch_size, pipeline.seed, shuffles)
    branch = dataclasses.replace(pipeline.branches[0], anchor_spec={**OWN_KEYS, "is_first": KeySpec(FLAG)})
    order = InLanes(pipeline.order, layout, batch_size, shuffles, is_finite)
    text = f"contiguous({batch_size}, shuffle={shuffles})"
    return _in_order(dataclasses.replace(pipeline, branches=(branch,)), order, text)


def after_a_join(pipeline: Pipeline) -> Pipeline:
    """Marks where a dataset's own transforms end, in an order that has transforms of its own."""
    return with_call(dataclasses.replace(pipeline, is_joined=True, draw_names=()), Call("joined()", ["joined()"]))


def can_read(pipeline: Pipeline) -> bool:
    """Whether readers can be added. A mixture's transforms end that."""
    return all(isinstance(step, BlankMasked) for step in pipeline.joined_steps)


def with_readers(pipeline: Pipeline, readers: Sequence[Reader]) -> Pipeline:
    """After a mixture, which must have no transforms yet, each dataset runs the readers for itself."""
    branches = list(pipeline.branches)

    def add_to_dataset(number: int, order: Order) -> Order:
        branch = branches[number]
        last = branch.steps[-1] if branch.steps else None
        # Readers that come one after another share a step, and so their reads.
        if isinstance(last, Read) and branch.calls[-1].is_readers:
            branches[number] = branch.with_step(last.with_readers(readers), replaces_last=True)
        else:
            site = DrawSite(is_readers=True)
            before = pipeline if pipeline.meeting is None else Pipeline(order, (branch,), seeds=pipeline.seeds)
            seed = pipeline.seeds.later if pipeline.meeting is None else branch.later_seed
            branches[number] = branch.with_step(Read(before, branch.dataset, site, seed).with_readers(readers))
            order = Keyed(order, site)
        added = branches[number].steps[-1].readers[-len(readers) :]
        branches[number] = branches[number].with_calls(*(_call_of(bound.reader) for bound in added))
        return order

    order = with_each_dataset(pipeline.order, add_to_dataset)
    if pipeline.meeting is None:
        return dataclasses.replace(pipeline, order=order, branches=tuple(branches))
    # A shuffle of the mixture now comes after stages too.
    wrappers, root = unwrapped(order)
    for number, wrapper in enumerate(wrappers):
        if isinstance(wrapper, Shuffled):
            wrappers[number] = dataclasses.replace(wrapper, is_before_stages=False)
    meeting = pipeline.meeting._replace(layout=layout_of(branches, pipeline.names))
    longer = dataclasses.replace(pipeline, order=wrapped(wrappers, root), branches=tuple(branches), meeting=meeting)
    if not meeting.steps:
        return longer
    # The one step that a mixture without transforms can have is made anew, as its spec must have the new keys.
    unblanked = dataclasses.replace(longer, meeting=meeting._replace(steps=()))
    return _with_step(unblanked, BlankMasked(unblanked))


def _call_of(reader: Reader) -> Call:
    """A chunk's settings count too, but not the address of its `at`, which differs between processes."""
    label = adapters.label_of(reader)
    described = re.sub(r" at 0x[0-9a-f]+", "", repr(reader) if type(reader) is Chunk else label)
    return Call(f"map({described})", [f"read {label}"], is_readers=True)


def with_transform(pipeline: Pipeline, stage: BatchStage, seed: int | None = None) -> Pipeline:
    stage = stage if stage._for_input is None else stage._for_input(pipeline.spec)
    if (own_stages := stage._for_datasets(pipeline.names)) is not None:
        return _with_one_for_each_dataset(pipeline, own_stages)
    draw_name = stage.draw_name() if isinstance(stage, RandomTransform) else None
    drawing_pipeline, drawing = _with_drawing(pipeline, stage, draw_name, seed)
    return _with_change(drawing_pipeline, OnBatch(pipeline, stage, drawing), seed)


def _with_one_for_each_dataset(pipeline: Pipeline, stages: Sequence[BatchStage]) -> Pipeline:
    """The datasets are then merged only after these, so each takes the mixture's earlier steps by itself."""
    if pipeline.meeting is None:
        return with_transform(pipeline, stages[0])
    branches = []
    for number, (branch, stage) in enumerate(zip(pipeline.branches, stages, strict=True)):
        with naming(pipeline.names[number]):
            step = OnBatch(AsOneDataset(pipeline, number), stage, None)
        branches.append(with_joined_steps(branch, pipeline).with_step(step))
    meeting = pipeline.meeting._replace(layout=layout_of(branches, pipeline.names), steps=())
    text = f"map({adapters.label_of(stages[0])} for each dataset)"
    return with_call(dataclasses.replace(pipeline, branches=tuple(branches), meeting=meeting), Call(text, [text]))


def with_function(
    pipeline: Pipeline, stage: object, function: Callable[..., Any], is_random: bool, seed: int | None
) -> Pipeline:
    """`function` is called on each sample. It is `stage` itself, or one of its methods."""
    draw_name = adapters.draw_name_of(stage) if is_random else None
    drawing_pipeline, drawing = _with_drawing(pipeline, stage, draw_name, seed)
    return _with_change(drawing_pipeline, OnEachSample(pipeline, stage, function, drawing), seed)


def with_masked_samples_blank(pipeline: Pipeline) -> Pipeline:
    """Ends a pipeline with zeros in its masked samples, whatever the transforms have made of them."""
    last_steps = pipeline.branches[0].steps if pipeline.meeting is None else pipeline.joined_steps
    if last_steps and isinstance(last_steps[-1], BlankMasked):
        return pipeline
    if all(dataset.on_damage != "mask" for dataset in pipeline.datasets):
        return pipeline
    return with_call(_with_step(pipeline, BlankMasked(pipeline)), Call("blank_masked()", ["blank_masked()"]))


def _with_drawing(
    pipeline: Pipeline, stage: object, draw_name: str | None, seed: int | None
) -> tuple[Pipeline, Drawing | None]:
    """Draws are named for what a stage is, not for its place, so that adding another kind of stage changes none."""
    if draw_name is None:
        return pipeline, None
    number = 1 + pipeline.draw_names.count(draw_name)
    if number > 1 and isinstance(stage, adapters.RandomMapLike) and not is_ours(stage):
        _log.warning(
            "%d random transforms draw under the name %r, and are told apart by their order alone: another put in "
            "front of them would change their draws. To prevent that, override draw_name().",
            number,
            draw_name.strip(),
        )
    seeds, own_seed = pipeline.seeds.given(seed)
    purpose = f"{draw_name} {number}"
    purposes = ("joined", purpose) if pipeline.is_joined else (purpose,)
    drawing = Drawing(DrawSite(is_joined=pipeline.is_joined), purposes, own_seed, seed)
    order = Keyed(pipeline.order, drawing.site)
    return dataclasses.replace(
        pipeline, order=order, seeds=seeds, draw_names=(*pipeline.draw_names, draw_name)
    ), drawing


def _with_change(pipeline: Pipeline, step: Step, seed: int | None) -> Pipeline:
    arguments = ", ".join(filter(None, [adapters.label_of(step.stage), _seed_argument(seed)]))
    text = f"{'map' if step.site is None else 'random_map'}({arguments})"
    return with_call(_with_step(pipeline, step), Call(text, [text if step.runs_user_code else step.stage]))


def _with_step(pipeline: Pipeline, step: Step) -> Pipeline:
    if pipeline.meeting is None:
        return dataclasses.replace(pipeline, branches=(pipeline.branches[0].with_step(step),))
    return dataclasses.replace(pipeline, meeting=pipeline.meeting._replace(steps=(*pipeline.meeting.steps, step)))


def _seed_argument(seed: int | None) -> str:
    return "" if seed is None else f"seed={seed}"
