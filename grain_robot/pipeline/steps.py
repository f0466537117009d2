"""The steps that samples pass after they are picked. This file has those that read, and the pipeline's own."""

import abc
import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from grain_robot.core.corrections import Correction
from grain_robot.core.spec import OWN_KEYS, Spec
from grain_robot.core.tree import Flat
from grain_robot.errors import DatasetError, abridged
from grain_robot.order.picks import DrawSite
from grain_robot.pipeline.batch import Batch, Decode
from grain_robot.pipeline.dataset import Dataset
from grain_robot.readers.base import BoundReader, Reader, bind_reader, wanted_by
from grain_robot.readers.gather import Wanted, read_numbers
from grain_robot.readers.plan import Plan


class Before(Protocol):
    """The pipeline up to a step. A step that declares nothing is tried on a few of its samples."""

    @property
    def spec(self) -> Spec: ...

    @property
    def datasets(self) -> Sequence[Dataset]: ...

    def stored_samples(self, dataset: int, numbers: np.ndarray, decode: Decode | None = None) -> Batch: ...


class Step(abc.ABC):
    """One thing that is done to a batch. It treats each sample alone.

    Attributes:
        before: The pipeline that it was added to.
        site: Where its random keys come from, if it draws.
        readers: Its readers, if it reads.
        stage: The transform or function that it runs, if it has one.
        function: The function that it calls on each sample, if it works that way.
        is_declared: Whether its spec is known without running it.
    """

    before: Before
    site: DrawSite | None = None
    readers: Sequence[BoundReader] = ()
    stage: object = None
    function: Any = None
    runs_user_code = False
    is_declared = True

    @property
    @abc.abstractmethod
    def spec(self) -> Spec:
        """That of its output."""

    @abc.abstractmethod
    def run(self, batch: Batch, decode: Decode) -> Batch:
        """Only a step that reads may get, or give, a batch with pending images. It alone has a use for `decode`."""

    def verify(self) -> None:  # noqa: B027
        """The checks that need data, which a loader runs before it starts."""

    def corrections(self) -> list[Correction]:
        """The mended defaults that change what this step gives."""
        return []

    def writes(self) -> Mapping[str, Collection[str]] | None:
        """For each key whose values it adds or changes, the keys that they come from. None if that is not declared."""
        return {}

    def fields_read(self) -> list[str]:
        return [name for bound in self.readers for name in bound.reader._fields_read()]


class Read(Step):
    """Runs neighbouring readers on one dataset. `seed` is their own, or None for the chain's."""

    site: DrawSite

    def __init__(self, before: Before, dataset: Dataset, site: DrawSite, seed: int | None) -> None:
        self.before = before
        self.dataset = dataset
        self.site = site
        self.seed = seed
        self.given: Sequence[Reader] = ()  # The readers as they were before they were bound to the dataset.
        self._spec = dict(before.spec)

    def with_readers(self, readers: Sequence[Reader]) -> "Read":
        longer = Read(self.before, self.dataset, self.site, self.seed)
        longer.given = (*self.given, *readers)
        longer.readers = self.readers
        longer._spec = dict(self._spec)
        for reader in readers:
            bound = bind_reader(reader, self.dataset.anchors, self.dataset.source, longer._spec)
            longer.readers = (*longer.readers, bound)
            longer._spec |= bound.spec
        return longer

    def of(self, dataset: Dataset) -> "Read":
        """The same readers, bound to the dataset as it was at another time."""
        return Read(self.before, dataset, self.site, self.seed).with_readers(self.given)

    @property
    def spec(self) -> Spec:
        return self._spec

    def run(self, batch: Batch, decode: Decode) -> Batch:
        picks = batch.picks
        keys = picks.key_sources[self.site].keys(self.seed)
        pixels_now = functools.partial(self.pixels_now, batch, decode)
        earlier = batch.flat()
        plan = Plan(self.dataset.source, picks.episodes, picks.steps, picks.labels, keys, pixels_now)
        arrays, pending = read_numbers(wanted_by(self.readers, plan))
        return batch.with_arrays(earlier | arrays, {**batch.pending, **pending})

    @staticmethod
    def pixels_now(batch: Batch, decode: Decode, pending: Mapping[str, Wanted]) -> Flat:
        """For a reader that needs some images to go on, as one does that calls `plan.read`."""
        return decode(Batch(batch.picks, dict(pending), batch.report, pending)).arrays

    def require_data(self, dataset: Dataset) -> None:
        """Refuses a field that has no data for an episode which `dataset`, with its edits, draws from."""
        for name in self.fields_read():
            dataset.source._readable_column(name)
            missing = dataset.source.source_info.missing.get(name, {})
            wanted = sorted(missing.keys() - dataset.edits.excluded)
            if wanted and (used := np.intersect1d(wanted, dataset.anchors.episodes).tolist()):
                raise DatasetError(
                    f"{missing[used[0]]} The episodes numbered {abridged(used)} lack {name!r}. Mend the data, "
                    "or train without them: `grain-robot validate PATH --good-episodes good.json` writes the "
                    "list for `config.episodes`. A run that has begun takes R.Exclude in `config.edits` instead.",
                    episode=used[0],
                )

    def corrections(self) -> list[Correction]:
        return [found for bound in self.readers for found in bound.reader._corrections(self.dataset.source)]


class Widen(Step):
    """Gives each key the type that it has in a mixture, where that mixture is no longer merged by itself."""

    def __init__(self, before: Before, spec: Spec) -> None:
        self.before = before
        self._spec = spec

    @property
    def spec(self) -> Spec:
        return self._spec

    def run(self, batch: Batch, decode: Decode) -> Batch:
        arrays = dict(batch.flat())
        for key in arrays.keys() & self._spec.keys():
            arrays[key] = arrays[key].astype(self._spec[key].dtype, copy=False)
        return batch.with_arrays(arrays)


class BlankMasked(Step):
    """Comes after transforms, and zeroes the masked samples again: a transform may make NaN of zeros."""

    is_declared = False

    def __init__(self, before: Before) -> None:
        self.before = before

    @functools.cached_property
    def spec(self) -> Spec:
        return self.before.spec

    def run(self, batch: Batch, decode: Decode) -> Batch:
        is_masked = batch.picks.valid & ~batch.arrays["valid"]
        if not is_masked.any():
            return batch
        arrays = dict(batch.flat())
        for key in arrays.keys() - {*OWN_KEYS, "is_first"}:
            arrays[key] = arrays[key].copy()  # A transform may have returned an array that it keeps.
            arrays[key][is_masked] = "" if arrays[key].dtype.hasobject else 0
        return batch.with_arrays(arrays)


def run_steps(steps: Sequence[Step], batch: Batch, decode: Decode) -> Batch:
    """Images stay pending for as long as only readers follow."""
    for step in steps:
        if batch.is_dropped:
            break
        batch = step.run(batch if step.readers or not batch.pending else decode(batch), decode)
    return batch


@dataclasses.dataclass(frozen=True)
class Call:
    """One operator of a chain, for people to read.

    Attributes:
        text: As it would be typed. It is the same in every process.
        listed: What `grain-robot inspect` lists for it. A transform stands for its own description.
    """

    text: str
    listed: Sequence[object] = ()
    is_readers: bool = False
