"""One dataset of a run: its source, and the anchors that its filters kept."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from grain_robot import arguments
from grain_robot.core.corrections import Correction
from grain_robot.core.rows import without
from grain_robot.core.stage import LAST_POSITION
from grain_robot.episodes.base import Filter, kept_by
from grain_robot.episodes.derive import Derivation
from grain_robot.episodes.filters import Episodes, listed_episodes
from grain_robot.episodes.splits import Split
from grain_robot.errors import ConfigError, DamagedRowError, DatasetError, abridged, with_advice
from grain_robot.formats.opening import is_damage, refuse_lost
from grain_robot.order.anchors import Anchors, at_every_step
from grain_robot.order.draws import Draws
from grain_robot.order.edits import Edits
from grain_robot.order.samplers import Sampler
from grain_robot.order.stored import Stored
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.identity import evenly_spaced
from grain_robot.sources.views import SourceView
from grain_robot.warn_once import WarnOnce

T = TypeVar("T")
_log = logging.getLogger("grain_robot")


class NoSamplesError(ConfigError):
    """A dataset has no anchor. A mixture waits for one that writers may yet add to."""

    def __init__(self, message: str, stored: EpisodeSource | None = None) -> None:
        super().__init__(message)
        self.stored = stored

    def __reduce__(self) -> tuple[Any, ...]:
        return NoSamplesError, self.args


class Stage(NamedTuple):
    """One step on the way to a dataset's anchors, and what was left after it."""

    kind: str  # `open`, `derive`, `filter` or `sample`
    label: str
    episodes: int
    anchors: int


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    stored: EpisodeSource
    source: EpisodeSource  # with derived fields
    anchors: Anchors
    stages: Sequence[Stage]  # From the opening on: derived fields, filters and the sampler.
    draws: Draws | None = None
    sampler: Sampler | None = None  # What made `draws`.
    batch_size: int = 32  # A function that fails on a batch of one is tried on a batch of this size.
    edits: Edits = dataclasses.field(default_factory=Edits)
    earlier: Sequence["Dataset"] = ()  # The dataset as it was before each `Grow`.
    on_damage: str | None = None  # `mask`, `redraw`, or None to raise.
    max_damage: float = 0.0
    splits: Sequence[Split] = ()  # The filters that are splits.
    lost: Sequence[int] = ()  # The chosen episodes that were known to be unreadable when the source was opened.
    applied: Sequence[tuple[Derivation | Filter, EpisodeSource]] = ()  # Each of these stages, and the source it got.
    preset_corrections: Sequence[Correction] = ()
    preset_derived: Sequence[Derivation] = ()  # The stages among `applied` that the user did not add.
    is_waiting: bool = False  # It has no samples yet, and all but `stored` is borrowed from another dataset.

    @classmethod
    def open(cls, stored: EpisodeSource, episodes: Any = None, edits: Any = None) -> "Dataset":
        """An anchor at every step of all episodes, or of those that the setting `episodes` lists."""
        name, lengths = stored.source_info.name, stored.episode_lengths
        stages = [Stage("open", name, len(lengths), len(stored))]
        listed = None if episodes is None else listed_episodes(episodes, stored)
        dataset = cls(stored, stored, at_every_step(lengths), stages, edits=Edits.checked(edits, name, len(lengths)))
        count = dataset.episode_count
        wanted = range(count) if listed is None else sorted(episode for episode in listed if episode < count)
        lost = sorted(
            episode for episode in stored.source_info.lost if episode < count and (listed is None or episode in listed)
        )
        dataset = dataclasses.replace(dataset, anchors=at_every_step(lengths[:count]), lost=lost)
        if not any(lengths[episode] for episode in wanted):
            refuse_lost(stored, wanted)
            cause = (
                f"the {len(wanted)} episodes chosen from {name} have no steps"
                if count
                else f"{name} has no episodes yet. Until it has, it can only be in a mixture"
            )
            raise NoSamplesError(f"No sample is left: {cause}.", stored)
        return dataset if listed is None else dataset.filtered(Episodes(listed))

    @property
    def name(self) -> str:
        return (self.stored if self.is_waiting else self.source).source_info.name

    @property
    def episode_count(self) -> int:
        """The episodes that the run has taken in. Its source may have gained more since."""
        history = self.edits.history
        return len(self.stored.episode_lengths) if history is None else history.latest.episodes

    @property
    def report(self) -> str:
        """What each filter kept."""
        verbs = {"open": ":", "filter": " kept"}
        shown = (each for each in self.stages if each.kind in verbs)
        return "; ".join(f"{e.label}{verbs[e.kind]} {e.episodes} episodes and {e.anchors} steps" for e in shown)

    def __len__(self) -> int:
        """The number of samples in an epoch."""
        return len(self.anchors if self.draws is None else self.draws)

    @property
    def spared(self) -> set[int]:
        """The episodes that start-up and the checks of states do not read, as their files may be unreadable."""
        return self.edits.excluded.union(self.lost)

    def guarded(self, on_damage: str | None = None, max_damage: float = 0.0) -> "Dataset":
        """Refuses the lost episodes that are neither excluded nor left to `on_damage`."""
        reasons, lost = self.stored.source_info.lost, sorted(set(self.lost) - self.edits.excluded)
        refuse_lost(self.stored, [each for each in lost if on_damage is None or not is_damage(reasons[each])])
        if lost:
            _log.warning("%s The episodes %s count as damaged.", reasons[lost[0]], abridged(lost))
        return dataclasses.replace(self, on_damage=on_damage, max_damage=max_damage)

    def log_damage(self, error: DatasetError) -> None:
        """Logs an error, but only once for each damaged record or lost episode."""
        case = (error.field, error.episode, error.step) if isinstance(error, DamagedRowError) else error.episode
        outcome = "masked" if self.on_damage == "mask" else "drawn again"
        self._warn_once("%s Such samples are %s.", error, outcome, about=[case])

    def some_samples(self, count: int) -> np.ndarray:
        """The numbers of a few samples of an epoch, to try stages on."""
        if self.spared and self.draws is None:
            numbers = evenly_spaced(len(self), 64 * count)
            if len(usable := numbers[~np.isin(self.anchors.take(numbers)[0], list(self.spared))]):
                return usable[evenly_spaced(len(usable), count)]
        return evenly_spaced(len(self), count)

    def derived(self, derivations: Sequence[Derivation]) -> "Dataset":
        source, used = self.source, self.anchors.distinct_episodes()
        never_drawn = [*self.lost, *np.flatnonzero(self.edits.excluded_from(len(source.episode_lengths)) == 0)]
        is_needed = np.zeros(len(source.episode_lengths), bool)
        is_needed[without(used, never_drawn)] = True
        readable = without(used, self.spared)
        if not len(readable):
            readable = used
        examples = readable[[0, *evenly_spaced(len(readable), 4)]].tolist()
        applied = list(self.applied)
        for each in derivations:
            applied.append((each, source))
            source = each._applied(source, is_needed, examples)
        stages = [Stage("derive", repr(each), len(used), len(self.anchors)) for each in derivations]
        return dataclasses.replace(self, source=source, stages=[*self.stages, *stages], applied=applied)

    def with_only(self, count: int) -> "Dataset":
        """The dataset as it was with its first episodes, before any sampler."""
        first = np.arange(count)
        anchors = self.anchors.in_episodes(first)
        if not len(anchors):
            raise ConfigError(f"{self.name}: R.Grow(had={count}) leaves no sample before the growth. {self.report}.")
        return dataclasses.replace(self, source=SourceView(self.source, first), anchors=anchors, draws=None, earlier=())

    def growth_moves_episodes(self, had: int) -> bool:
        """Whether growing from `had` episodes moves any of those to the other part of a split."""
        first = np.arange(had)
        before = SourceView(self.source, first)
        for split in self.splits:
            if not np.array_equal(split._in_part(before, first), split._in_part(self.source, first)):
                return True
        return False

    def at(self, position: int) -> "Dataset":
        """The dataset as a state at this position describes it."""
        growths = self.edits.era_in_a_state(position)
        return self.earlier[growths] if growths < len(self.earlier) else self

    @contextlib.contextmanager
    def before_the_run(self, stage: str) -> Iterator[None]:
        """Wraps a stage that reads whole fields at start-up, to explain why damage cannot be passed over there."""
        try:
            yield
        except DatasetError as error:
            if not self.on_damage and not self.spared:
                raise
            raise with_advice(
                error,
                f"This was read for {stage}, which decides the whole stream, so neither on_damage nor Exclude can pass "
                "over it. Repair the file, or start a new run without the episode, by setting `episodes`.",
            ) from error

    def filtered(self, filter_: Filter) -> "Dataset":
        with self.before_the_run(filter_._label()):
            kept = kept_by(filter_, self.anchors, self.source)
        stages = [*self.stages, Stage("filter", filter_._label(), len(kept.distinct_episodes()), len(kept))]
        splits = [*self.splits, filter_] if isinstance(filter_, Split) else self.splits
        applied = [*self.applied, (filter_, self.source)]
        dataset = dataclasses.replace(self, anchors=kept, stages=stages, splits=splits, applied=applied)
        if not len(kept):
            remedy = (
                "Change its fraction or seed"
                if isinstance(filter_, Split)
                else "Loosen that filter, or shorten the window"
            )
            raise NoSamplesError(f"No sample is left. {dataset.report}. {remedy}.", self.stored)
        return dataset

    def sampled(self, sampler: Sampler) -> "Dataset":
        with self.before_the_run(repr(sampler)):
            draws = sampler.bind(self.anchors, self.source)
        if not isinstance(draws, Draws) or isinstance(draws, np.ndarray):
            raise ConfigError(
                f"{sampler!r}: bind() must return an object with __len__ and take(numbers, keys), not {draws!r:.80}."
            )
        arguments.integer(f"The length of an epoch of {sampler!r}", len(draws), 1, LAST_POSITION)
        stage = Stage("sample", repr(sampler), self.stages[-1].episodes, len(draws))
        return dataclasses.replace(self, draws=draws, sampler=sampler, stages=[*self.stages, stage])

    @property
    def order(self) -> Stored:
        return Stored(self.name, self.anchors, self.draws)

    def first_readable(self, use: Callable[[np.ndarray], T]) -> T:
        """Calls `use([number])` on a few samples until one can be read, so that damage keeps no run from starting."""
        errors = []
        for number in self.some_samples(4)[:, None]:
            try:
                return use(number)
            except DatasetError as error:
                errors.append(error)
        raise errors[0]

    def log(self) -> None:
        _log.info("%s.", self.report)

    @functools.cached_property
    def _warn_once(self) -> WarnOnce:
        return WarnOnce()


def growth_in_a_slice(dataset: Dataset) -> ConfigError:
    return ConfigError(
        f"{dataset.name} cannot have a Grow: its chain has a slice or drops its last batch, and so would hold other "
        "samples after the growth. Choose its episodes with gr.transforms.Split, or its steps with a filter."
    )
