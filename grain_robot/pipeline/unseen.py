"""Works out, before decoding, which pictures a later `Dropout` or `Choose` will throw away.

Draws are hashes of a sample's position, so they are known ahead. Each picture is followed through the steps by what
they declare. One that a step may look at is decoded.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from grain_robot.batch.augment import ImageTransform
from grain_robot.batch.choose import Choose
from grain_robot.batch.dropout import Dropout
from grain_robot.batch.layout import Rename
from grain_robot.core.spec import Spec
from grain_robot.order.picks import Picks
from grain_robot.pipeline.batch import Batch
from grain_robot.pipeline.steps import Step
from grain_robot.pipeline.transforms import OnBatch
from grain_robot.readers.base import BoundReader
from grain_robot.readers.chunk import Chunk

# For each key of a batch, the samples in which it shows each key that was read.
_Shown: TypeAlias = dict[str, dict[str, np.ndarray]]


class Unseen:
    """For the steps of one dataset."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._writes = {step: step.writes() for step in steps}
        self._steps = [step for step in steps if self._concerns_pictures(step)]
        self._new_pictures = {step: _new_pictures(step) for step in self._steps if self._writes[step] is not None}
        readers = [bound for step in steps for bound in step.readers]
        self._maybe_padding = {key for bound in readers for key in bound.spec if _may_be_all_padding(bound, key)}
        self._moves = {
            step: step.stage._moves(step.before.spec)
            for step in steps
            if isinstance(step.stage, Rename) and self._writes[step] is not None
        }

    def _concerns_pictures(self, step: Step) -> bool:
        writes = self._writes[step]
        if writes is None:
            return True
        touched = {*writes, *(key for read in writes.values() for key in read)}
        before = _pictures(step.before.spec)
        return before != _pictures(step.spec) or not touched.isdisjoint(before)

    @classmethod
    def if_any(cls, steps: Sequence[Step]) -> "Unseen | None":
        dropping = [number for number, step in enumerate(steps) if _drops_pictures(step)]
        return cls(steps[: dropping[-1] + 1]) if dropping else None

    def left_out(self, batch: Batch, needed: Mapping[str, np.ndarray]) -> Batch:
        """The same batch, which wants its pending pictures only where they are needed."""
        if not batch.pending:
            return batch
        pending = {key: wanted.only_in(needed[key]) for key, wanted in batch.pending.items() if key in needed}
        return batch.with_arrays(batch.arrays | pending, {**batch.pending, **pending})

    def needed(self, picks: Picks) -> dict[str, np.ndarray]:
        """For each picture that is read, the samples in which it may be seen."""
        shown: _Shown = {}
        needed: dict[str, np.ndarray] = {}

        def stop_following(keys: Collection[str]) -> None:
            for key in keys:
                for read, is_shown in shown.pop(key, {}).items():
                    needed[read] |= is_shown

        for step in self._steps:
            writes = self._writes[step]
            if step.readers:
                for key in self._new_pictures[step]:
                    needed.setdefault(key, np.zeros(picks.size, bool))
                    shown[key] = {key: np.ones(picks.size, bool)}
                stop_following([key for key in self._new_pictures[step] if _may_be_missing(step, key)])
            elif writes is None:
                stop_following(list(shown))
            elif step in self._moves:
                moved = {self._moves[step].get(key, key): reads for key, reads in shown.items()}
                shown.clear()
                shown.update(moved)
            elif isinstance(step.stage, Dropout):
                assert isinstance(step, OnBatch)
                is_kept = ~step.stage._dropped(step.keys_for(picks))
                for key in shown.keys() & step.stage._keys:
                    shown[key] = _only_in(shown[key], is_kept)
            elif isinstance(step.stage, Choose) and self._can_foresee(step.stage, step.before.spec, shown):
                assert isinstance(step, OnBatch)
                _follow_choice(step.stage, step, picks, shown)
            elif not isinstance(step.stage, ImageTransform):
                stop_following({*writes, *(key for read in writes.values() for key in read)})
                for key in shown.keys() - step.spec.keys():
                    del shown[key]
                filled_in = self._new_pictures[step].difference(writes)
                shown.update({key: {} for key in filled_in})
        stop_following(list(shown))
        return needed

    def _can_foresee(self, stage: Choose, spec: Spec, shown: _Shown) -> bool:
        """Whether the masks that `Choose` goes by offer it each key just where that shows a picture."""
        for key in stage.keys:
            if key not in shown or not self._maybe_padding.isdisjoint(shown[key]):
                return False
            is_always_shown = np.any(list(shown[key].values()), axis=0).all()
            if not is_always_shown and not any(mask.over == "sample" for mask in spec[key].masks):
                return False
        return True


def _drops_pictures(step: Step) -> bool:
    if not isinstance(step.stage, Dropout | Choose) or step.runs_user_code:
        return False
    keys = step.stage._keys if isinstance(step.stage, Dropout) else step.stage.keys
    return any(step.before.spec[key].field.kind == "image" for key in keys)


def _pictures(spec: Spec) -> set[str]:
    return {key for key, key_spec in spec.items() if key_spec.field.kind == "image"}


def _new_pictures(step: Step) -> set[str]:
    return _pictures(step.spec).difference(step.before.spec)


def _may_be_missing(step: Step, key: str) -> bool:
    """Whether its reader says in which samples it is real, which decides what `Choose` draws."""
    return any(mask.over in ("camera", "sample") for mask in step.spec[key].masks)


def _may_be_all_padding(bound: BoundReader, key: str) -> bool:
    has_the_anchor = isinstance(bound.reader, Chunk) and bound.reader.at is None and 0 in bound.spec[key].offsets
    return not has_the_anchor and any(mask.over == "time" for mask in bound.spec[key].masks)


def _only_in(reads: Mapping[str, np.ndarray], samples: np.ndarray) -> dict[str, np.ndarray]:
    return {read: is_shown & samples for read, is_shown in reads.items()}


def _follow_choice(stage: Choose, step: OnBatch, picks: Picks, shown: _Shown) -> None:
    is_available = np.zeros((picks.size, len(stage.keys)), bool)
    for number, key in enumerate(stage.keys):
        for is_shown in shown[key].values():
            is_available[:, number] |= is_shown
    choices = stage._drawn(is_available, step.keys_for(picks))
    chosen: _Shown = {}
    for number, key in enumerate(stage.keys):
        reads = chosen.setdefault(stage.into or key, {})
        for read, is_shown in _only_in(shown.pop(key), choices == number).items():
            reads[read] = is_shown | reads.get(read, False)
    shown.update(chosen)
