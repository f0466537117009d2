"""The pipeline, and the calls by which a batch goes through it: pick, read, decode, transform and merge."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from grain_robot import threads
from grain_robot.batch.fill import FillMissing
from grain_robot.core.corrections import Correction
from grain_robot.core.spec import Spec
from grain_robot.core.tally import Tally
from grain_robot.core.tree import Flat
from grain_robot.errors import ConfigError, no_stopping
from grain_robot.order.base import Order
from grain_robot.order.picks import Ask, Picks, picks_of_all
from grain_robot.pipeline.batch import Batch, Decode
from grain_robot.pipeline.branch import Branch
from grain_robot.pipeline.damage import read_past_damage
from grain_robot.pipeline.dataset import Dataset
from grain_robot.pipeline.decoding import BLANK, OnCpu
from grain_robot.pipeline.layout import Layout
from grain_robot.pipeline.merging import Merge
from grain_robot.pipeline.names import default_names, label_of, naming, number_of
from grain_robot.pipeline.steps import Call, Step, Widen, run_steps
from grain_robot.pipeline.unseen import Unseen


class Seeds(NamedTuple):
    """The first seed given in a chain serves all of it. A `later` one serves the stages from there on."""

    first: int | None = None
    later: int | None = None

    def given(self, seed: int | None) -> tuple["Seeds", int | None]:
        """Takes the `seed` argument of one stage. Returns the new seeds, and the stage's own or None for the first."""
        first = seed if self.first is None else self.first
        own = self.later if seed is None else seed
        return Seeds(first, self.later), None if own == first else own


class AsOneDataset(NamedTuple):
    """A pipeline as a step that is added to just one of its datasets sees it."""

    pipeline: "Pipeline"
    number: int

    @property
    def spec(self) -> Spec:
        return self.pipeline.spec

    @property
    def datasets(self) -> Sequence[Dataset]:
        return [self.pipeline.datasets[self.number]]

    def stored_samples(self, dataset: int, numbers: np.ndarray, decode: Decode | None = None) -> Batch:
        return self.pipeline.stored_samples(self.number, numbers, decode)


class Meeting(NamedTuple):
    """Where the datasets of a mixture or a concatenation come together.

    Attributes:
        layout: What they share. One dataset alone has none.
        steps: What is done to the merged batch.
        calls: The operators from the mixture on.
    """

    names: tuple[str, ...]
    layout: Layout | None
    steps: tuple[Step, ...] = ()
    calls: tuple[Call, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Pipeline:
    """What a config or a chain stands for. It holds no state, and threads share it.

    Attributes:
        branches: One for each dataset.
        meeting: None unless it is a mixture or a concatenation.
        is_joined: Whether its next transform would come after a mixture, or an order with transforms of its own.
        draw_names: The names under which the transforms since the last of those draw.
        corrections: The mended defaults that decided which steps it has.
    """

    order: Order
    branches: tuple[Branch, ...]
    meeting: Meeting | None = None
    seeds: Seeds = dataclasses.field(default_factory=Seeds)
    is_joined: bool = False
    draw_names: tuple[str, ...] = ()
    corrections: tuple[Correction, ...] = ()

    def pick(self, positions: np.ndarray, end: int | None = None, is_in_turn: bool = False) -> list[Picks]:
        """Which samples stand at these positions, by dataset. Those from `end` on only fill up a last batch."""
        valid = np.ones(len(positions), bool) if end is None else positions < end
        with no_stopping():
            return self.order.pick(Ask(positions, valid, self.seed, is_in_turn=is_in_turn))

    def read(self, picks: Picks, decode: Decode, report: Tally) -> Batch:
        """One dataset's numbers and text. Its images stay pending, unless a step needs them to go on reading."""
        batch = Batch.at_anchors(picks, report)
        steps = self.branch_of(picks).reading
        if (unseen := self._unseen[picks.dataset]) is None:
            return run_steps(steps, batch, decode)
        needed = unseen.needed(picks)
        for step in steps:
            batch = unseen.left_out(run_steps([step], batch, decode), needed)
        return batch

    @functools.cached_property
    def _unseen(self) -> list[Unseen | None]:
        return [Unseen.if_any([*branch.steps, *self.joined_steps]) for branch in self.branches]

    @functools.cached_property
    def decode(self) -> Decode:
        """Gives a batch its stored images."""
        caches = tuple(branch.frame_cache for branch in self.branches)
        return OnCpu(caches, tuple(branch.decodes_in_full for branch in self.branches))

    def transform(self, batch: Batch) -> Batch:
        """Runs the transforms of one dataset on a batch that is decoded."""
        return run_steps(self.branch_of(batch.picks).transforming, batch, self.decode)

    def transform_merged(self, batch: Batch) -> Batch:
        """Runs the transforms that come after a mixture."""
        with no_stopping():
            return batch if self.meeting is None else run_steps(self.meeting.steps, batch, self.decode)

    def part(self, picks: Picks, decode: Decode, report: Tally, read: Callable[..., Batch] | None = None) -> Batch:
        """One dataset's samples: read, decoded and transformed. `read` takes the place of the method of that name."""
        branch = self.branch_of(picks)
        read_some = functools.partial(read or self.read, decode=decode, report=report)
        with naming(None if self.meeting is None else self.meeting.names[picks.dataset]), no_stopping():
            if branch.redraws is None:
                return self.transform(decode(read_some(picks)))
            return self.transform(read_past_damage(branch, picks, read_some, decode, report))

    def merged(self, parts: Sequence[Picks], part_of: Callable[[Picks], Batch], report: Tally) -> Batch:
        """One batch from the parts of all datasets. Threads call `part_of`, and copy each result at once."""
        layout = None if self.meeting is None else self.meeting.layout
        if len(parts) == 1:
            only = part_of(parts[0])
            if layout is None or only.is_dropped:
                return only
        merge = Merge(sum(picks.size for picks in parts), layout)
        drawn: list[Picks] = []  # A damaged sample may have been drawn again.

        def put(picks: Picks) -> None:
            part = only if len(parts) == 1 else part_of(picks)
            merge.put(picks.slots, part)
            drawn.append(part.picks)

        threads.for_each(put, parts)
        return merge.finished(picks_of_all(drawn), report)

    def batch(self, parts: Sequence[Picks], decode: Decode | None = None, report: Tally | None = None) -> Batch:
        """The finished batch of some picks. A caller that passes no `report` has the damage logged here."""
        tally = report or Tally()
        part_of = functools.partial(self.part, decode=decode or self.decode, report=tally)
        batch = self.transform_merged(self.merged(parts, part_of, tally))
        for case in tally.damage if report is None else ():
            self.datasets[case.dataset].log_damage(case.error)
        return batch

    def one_epoch(self, dataset: int, keeps_slices: bool = True) -> "Pipeline":
        """The same pipeline over one dataset's samples as they are stored, each once."""
        return dataclasses.replace(self, order=self.order.one_epoch(dataset, keeps_slices))

    def stored_samples(self, dataset: int, numbers: np.ndarray, decode: Decode | None = None) -> Batch:
        """These samples of one dataset's epoch, whatever is shuffled or sliced."""
        return self.batch(self.one_epoch(dataset, keeps_slices=False).pick(numbers), decode)

    def example(self, dataset: int = 0) -> Flat:
        """A batch of one with blank images."""
        return self.datasets[dataset].first_readable(lambda number: self.stored_samples(dataset, number, BLANK).flat())

    def steps_of(self, dataset: int) -> list[Step]:
        """All the steps that one dataset's samples pass. Merging counts as one, as it may widen their types."""
        merging = [] if self.meeting is None else [Widen(self, self.merged_spec)]
        return [*self.branches[dataset].steps, *merging, *self.joined_steps]

    def lacking_keys(self, dataset: int) -> set[str]:
        """The keys of a batch that are only filled in for one dataset, as far as its steps declare that."""
        lacking: set[str] = set()
        for step in [*self.branches[dataset].steps, *self.joined_steps]:
            writes = step.writes()
            if writes is None:
                lacking = set()
                continue
            made_of_nothing = {key for key, read in writes.items() if read and lacking.issuperset(read)}
            lacking = lacking.difference(writes) | made_of_nothing
            if isinstance(step.stage, FillMissing):
                lacking |= step.stage.lacking
        return lacking

    def blank_samples_after(self, step: Step, dataset: int, numbers: np.ndarray) -> Flat:
        """These samples of one dataset's epoch as one of its own steps gives them, with blank images."""
        steps = self.branches[dataset].steps
        (picks,) = self.one_epoch(dataset, keeps_slices=False).pick(numbers)
        return BLANK(run_steps(steps[: steps.index(step) + 1], Batch.at_anchors(picks, Tally()), BLANK)).flat()

    def verify(self) -> None:
        """The checks that need data, which a loader runs before it starts."""
        for step in reversed(self.joined_steps):
            step.verify()
        for branch in self.branches:
            branch.verify()

    def branch_of(self, picks: Picks) -> Branch:
        return self.branches[picks.dataset].in_era(picks.era)

    @property
    def joined_steps(self) -> Sequence[Step]:
        return () if self.meeting is None else self.meeting.steps

    @functools.cached_property
    def every_step(self) -> tuple[Step, ...]:
        return (*(step for branch in self.branches for step in branch.steps), *self.joined_steps)

    @property
    def merged_spec(self) -> Spec:
        """That of a batch after the datasets' own steps."""
        if self.meeting is None or self.meeting.layout is None:
            return self.branches[0].spec
        return self.meeting.layout.spec

    @property
    def spec(self) -> Spec:
        return self.joined_steps[-1].spec if self.joined_steps else self.merged_spec

    @functools.cached_property
    def datasets(self) -> Sequence[Dataset]:
        return [branch.dataset for branch in self.branches]

    @property
    def names(self) -> Sequence[str]:
        """The name of each dataset."""
        return default_names([self.datasets[0].name]) if self.meeting is None else self.meeting.names

    def number_with_samples(self, dataset: str | int) -> int:
        """The number of the dataset that a user gave by name or by number."""
        number = number_of(dataset, self.names)
        if self.datasets[number].is_waiting:
            raise ConfigError(f"The dataset {self.label(number)} has no samples yet. Name another that is like it.")
        return number

    def label(self, dataset: int) -> str:
        """A dataset's number, name and path, for messages."""
        return label_of(dataset, None if self.meeting is None else self.names[dataset], self.datasets[dataset].name)

    @property
    def seed(self) -> int:
        return self.seeds.first or 0

    @property
    def total(self) -> int | None:
        """The samples in a finite run."""
        return None if self.order.is_endless else self.order.length

    @functools.cached_property
    def is_remote(self) -> bool:
        return any(dataset.source.source_info.remote for dataset in self.datasets)

    @property
    def has_frame_cache(self) -> bool:
        return any(branch.frame_cache for branch in self.branches)

    @property
    def last_call(self) -> str:
        return (self.branches[0] if self.meeting is None else self.meeting).calls[-1].text

    def __str__(self) -> str:
        """The operators that made it."""
        chains = [".".join(call.text for call in branch.calls) for branch in self.branches]
        if self.meeting is None:
            return chains[0]
        return ".".join([f"[{', '.join(chains)}]", *(call.text for call in self.meeting.calls)])
