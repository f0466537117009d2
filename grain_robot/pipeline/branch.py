"""One dataset's part of a pipeline."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from grain_robot.core import lazy
from grain_robot.core.spec import OWN_KEYS, Spec
from grain_robot.order.excluding import Redraws
from grain_robot.pipeline.dataset import Dataset
from grain_robot.pipeline.steps import Call, Read, Step
from grain_robot.readers.frame_cache import FrameCache


@dataclasses.dataclass(frozen=True, eq=False)
class Branch:
    """A dataset, and the steps that its samples pass before they meet those of other datasets.

    Attributes:
        anchor_spec: That of its samples before any step.
        calls: The operators that made it.
        later_seed: In a mixture, the second seed of its own chain, which serves the readers that are added to it.
        frame_cache: The cache that its images are read through.
        may_be_cached: Whether an iterator may give it the automatic frame cache, if it has no other.
        cache_cap: The cap of that cache in bytes, if the user gave one.
        redraws: Draws a sample again, if the dataset has exclusions or `on_damage`.
        earlier: The branch as it was before each growth of the dataset.
    """

    dataset: Dataset
    steps: tuple[Step, ...] = ()
    anchor_spec: Spec = dataclasses.field(default_factory=lambda: OWN_KEYS)
    calls: tuple[Call, ...] = ()
    later_seed: int | None = None
    frame_cache: FrameCache | None = None
    may_be_cached: bool = True
    cache_cap: int | None = None
    decodes_in_full: bool = False
    redraws: Redraws | None = None
    earlier: Sequence["Branch"] = ()

    @property
    def spec(self) -> Spec:
        return self.steps[-1].spec if self.steps else self.anchor_spec

    @functools.cached_property
    def reading(self) -> Sequence[Step]:
        """The steps up to the last that reads. `on_damage` covers these."""
        readers = [number for number, step in enumerate(self.steps) if step.readers]
        return self.steps[: readers[-1] + 1] if readers else ()

    @functools.cached_property
    def transforming(self) -> Sequence[Step]:
        return self.steps[len(self.reading) :]

    @property
    def read_spec(self) -> Spec:
        return self.reading[-1].spec if self.reading else self.anchor_spec

    def fields_read(self) -> list[str]:
        return [name for step in self.steps for name in step.fields_read()]

    def in_era(self, era: int | None) -> "Branch":
        return self if era is None or era == len(self.earlier) else self.earlier[era]

    @property
    def chunk_seconds(self) -> dict[str, float]:
        """For each key that is read with a time axis, the time that it covers, with that of its last step."""
        fps = self.dataset.source.fps
        covered = {}
        for step in self.steps:
            for bound in step.readers:
                for key, spec in bound.spec.items():
                    offsets = sorted(spec.offsets)
                    if fps and offsets and not math.isnan(sum(offsets)):
                        last_step = offsets[-1] - offsets[-2] if len(offsets) > 1 else 1
                        covered[key] = (offsets[-1] - offsets[0] + last_step) / fps
        return covered

    def with_step(self, step: Step, replaces_last: bool = False) -> "Branch":
        """The step is added in every era. One that reads is bound to the dataset of each."""
        steps = self.steps[:-1] if replaces_last else self.steps
        earlier = lazy.mapped(functools.partial(_era_with_step, step, replaces_last), self.earlier)
        return dataclasses.replace(self, steps=(*steps, step), earlier=earlier)

    def over(self, dataset: Dataset) -> "Branch":
        """The same steps, bound to the dataset as it is at another time."""
        with dataset.before_the_run("a reader's own set-up"):
            steps = tuple(step.of(dataset) if isinstance(step, Read) else step for step in self.steps)
        return dataclasses.replace(self, dataset=dataset, steps=steps)

    def with_calls(self, *calls: Call) -> "Branch":
        return dataclasses.replace(self, calls=(*self.calls, *calls))

    def verify(self) -> None:
        if self.redraws is not None:
            self.redraws.require_weight_left()
        for step in reversed(self.steps):
            step.verify()
            if isinstance(step, Read):
                step.require_data(self.dataset)


def _era_with_step(step: Step, replaces_last: bool, era: Branch) -> Branch:
    return era.with_step(step.of(era.dataset) if isinstance(step, Read) else step, replaces_last)
