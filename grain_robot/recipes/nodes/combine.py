"""The nodes that join several datasets' chains: a mixture, and a concatenation."""

import abc
import copy
import dataclasses
import functools
import logging
import threading
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from grain_robot import threads
from grain_robot.core.field import computed_field
from grain_robot.core.randomness import hash_of
from grain_robot.core.spec import KeySpec, Spec, sample_bytes, show
from grain_robot.core.stage import ENDLESS
from grain_robot.core.tree import Flat
from grain_robot.errors import ConfigError, abridged
from grain_robot.order.mix import Mix
from grain_robot.order.shuffle import Shuffle
from grain_robot.readers.base import Reader
from grain_robot.recipes.names import naming
from grain_robot.recipes.nodes.base import Node, Request, Samples, draw_positions
from grain_robot.recipes.nodes.pooled import pool_in
from grain_robot.recipes.nodes.read import ReadNode
from grain_robot.recipes.nodes.spans import Part, Spans
from grain_robot.sources.rows import block_of, groups, starts_of

_log = logging.getLogger("grain_robot")
_FEWEST_MEMBERS_READ_AHEAD = 4


class CombineNode(Node, abc.ABC):
    """Its seed serves its members too, and their random keys come from its positions."""

    def __init__(self, members: Sequence[Node], names: Sequence[str] | None, seed: int | None) -> None:
        seeds = list(dict.fromkeys(member.seed for member in members if member.seed is not None))
        if seed is None and seeds:
            seed = seeds[0] if len(seeds) == 1 else int(hash_of("seeds", *seeds)) >> 32
        self.seed, self.datasets = seed, tuple(member.datasets[0] for member in members)
        self.own_names = names or self.names
        self.frame_caches = tuple(member.frame_caches[0] if member.frame_caches else None for member in members)
        # A pooled member reads ahead by itself.
        self._reads_ahead = len(members) >= _FEWEST_MEMBERS_READ_AHEAD and not any(map(pool_in, members))
        self._set_members(members)

    def _set_members(self, members: Sequence[Node]) -> None:
        self.own_members, self.is_bare = tuple(members), all(member.is_bare for member in members)
        self._spec = self._agreed() if len(members) > 1 else None

    @abc.abstractmethod
    def _picks(self, positions: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """For each position, a dataset and an index into that dataset's chain."""

    def _draws_before(self, seed: int, dataset: int, position: int) -> int:
        raise AssertionError("Only a mixture may have a dataset that grows.")

    @abc.abstractmethod
    def shares(self, position: int) -> list[tuple[int, list[float]]]:
        """The datasets' shares from the start, and from each change before a position."""

    @abc.abstractmethod
    def epochs(self, position: int, seed: int) -> list[float]:
        """Each dataset's epochs before a position."""

    @functools.cached_property
    def spec(self) -> Spec:
        return self._spec or self.own_members[0].spec

    def evaluate(self, indices: np.ndarray, request: Request) -> Samples:
        if request.turn is not None and self._reads_ahead:
            spans = request.turn.ahead.held_by(self, functools.partial(self._spans, len(indices)))
            if (samples := spans.take(request)) is not None:
                return samples
        parts = self.parts(indices, request)
        return self._assembled(parts, lambda number: parts[number].read())

    def _spans(self, slots: int) -> Spans:
        """A transform may make a sample much smaller than it was when it was read."""
        specs = [self.spec, *(node.spec for node in self.every_node() if isinstance(node, ReadNode))]
        return Spans(self, len(self.own_members), slots, max(sample_bytes(spec.values()) for spec in specs))

    def parts(self, indices: np.ndarray, request: Request) -> list[Part]:
        if request.target is None:
            datasets, draws = self._picks(indices, request.seed)
        else:
            datasets, draws = np.full(len(indices), request.dataset), indices
        positions = draw_positions(indices, request)

        def read(dataset: int, where: np.ndarray) -> Samples:
            own = dataclasses.replace(
                request,
                dataset=dataset,
                shuffle_number=dataset,
                laps=None,
                positions=positions[where],
                valid=request.valid[where],
                draws_before=functools.partial(self._draws_before, request.seed, dataset),
            )
            with naming(self.own_names[dataset]):
                return self.own_members[dataset].evaluate(draws[where], own)

        return [Part(dataset, where, functools.partial(read, dataset, where)) for dataset, where in groups(datasets)]

    def joined(self, parts: Sequence[Part], found: list[Samples]) -> Samples:
        """One batch from what its parts gave. It empties `found`, to free each part once it is copied."""
        waiting = dict(enumerate(found))
        found.clear()
        return self._assembled(parts, waiting.pop)

    def _assembled(self, parts: Sequence[Part], samples_of: Callable[[int], Samples]) -> Samples:
        """Each part is copied as soon as it is there, so that the parts of a batch are never all in memory."""
        if len(parts) == 1:
            only = samples_of(0)
            if self._spec is None or only.is_dropped:
                return only
            samples_of = [only].pop
        labels, lock = np.empty(sum(len(part.where) for part in parts), np.int64), threading.Lock()
        batch: Flat = {}
        model = 0  # The dataset whose part came first, and gave the batch its keys and shapes.

        def place(number: int) -> None:
            nonlocal model
            samples, (dataset, where, _) = samples_of(number), parts[number]
            labels[where], own = samples.labels, samples.as_batch()
            with lock:
                if not batch:
                    model = dataset
                    batch.update(self._room_for(own, len(labels)))
            self._copy(own, batch, where, model, dataset)

        threads.for_each(place, range(len(parts)))
        return Samples({key: batch[key] for key in self.spec if key in batch} | batch, labels)

    def _room_for(self, part: Flat, size: int) -> Flat:
        return {
            key: threads.empty((size, *value.shape[1:]), self.spec[key].dtype if key in self.spec else value.dtype)
            for key, value in part.items()
        }

    def _copy(self, part: Flat, batch: Flat, where: np.ndarray, first: int, dataset: int) -> None:
        if part.keys() != batch.keys() or any(value.shape[1:] != batch[key].shape[1:] for key, value in part.items()):
            layouts = [
                {key: show(value.shape[1:], value.dtype) for key, value in each.items()} for each in (batch, part)
            ]
            keys = [key for key in {*batch, *part} if layouts[0].get(key) != layouts[1].get(key)]
            raise self._disagreement(first, dataset, keys, *layouts)
        for key, value in part.items():
            if not np.can_cast(value.dtype, batch[key].dtype):
                raise ConfigError(
                    f"{key!r} was {batch[key].dtype}, and is now {value.dtype}. Give it one type with Cast."
                )
            batch[key][where] = value

    def _agreed(self) -> Spec:
        """Refuses datasets that differ in layout. Each key gets a type that is wide enough for them all."""
        first, *_ = specs = [member.spec for member in self.own_members]
        for number, spec in enumerate(specs):
            if keys := [key for key in {*first, *spec} if not _can_share(first.get(key), spec.get(key))]:
                shown = ({key: _shown(each) for key, each in one.items()} for one in (first, spec))
                raise self._disagreement(0, number, keys, *shown)
        return {key: _shared([spec[key] for spec in specs]) for key in first}

    def _disagreement(
        self, first: int, second: int, keys: list[str], one: Mapping[str, str], other: Mapping[str, str]
    ) -> ConfigError:
        lines = (f"{key!r} is {one.get(key, 'absent')} against {other.get(key, 'absent')}" for key in sorted(keys))
        return ConfigError(
            f"Dataset {self.label(first)} and dataset {self.label(second)} "
            f"disagree: {abridged(lines, 12)}. Bring them to one layout with image_size, and with Rename, Select, "
            "PadDimensions and FillCamera in each one's `transforms`."
        )

    def _members_described(self) -> str:
        return ", ".join(member.describe_chain() for member in self.own_members)


def _is_scalar_window(spec: KeySpec) -> bool:
    return spec.steps is not None and not spec.field.shape


def _shown(spec: KeySpec) -> str:
    return f"{spec} over time" if _is_scalar_window(spec) else str(spec)


def _can_share(one: KeySpec | None, other: KeySpec | None) -> bool:
    """Numbers may widen. But text stays text, pixels stay bytes, and steps in time do not become dimensions."""
    if one is None or other is None or one.shape != other.shape or one.dtype.hasobject != other.dtype.hasobject:
        return False
    if len(one.shape) > 2 and (one.dtype == np.uint8) != (other.dtype == np.uint8):
        return False
    is_guessed = type(one) is not KeySpec or type(other) is not KeySpec
    return is_guessed or _is_scalar_window(one) == _is_scalar_window(other)


def _shared(specs: Sequence[KeySpec]) -> KeySpec:
    """The most that any of the datasets knows about a key."""
    model = max(specs, key=lambda each: (type(each) is KeySpec, each.field.kind == "image", each.steps is not None))
    field = computed_field(model.field.shape, np.result_type(*{each.dtype for each in specs}), model.field.kind)
    masks = tuple(dict.fromkeys(mask for each in specs for mask in each.masks))
    names = model.names if all(each.names == model.names for each in specs) else ()
    return dataclasses.replace(model, field=field, masks=masks, names=names)


class MixNode(CombineNode):
    """Each dataset runs through its own epochs. One dataset alone is the same stream as a mixture of one."""

    length, epoch_length = ENDLESS, None

    def __init__(
        self,
        members: Sequence[Node],
        names: Sequence[str],
        weights: Sequence[int],
        changes: Mapping[int, Sequence[int]],
        seed: int | None,
    ) -> None:
        super().__init__(members, names, seed)
        self._weights, self._changes = weights, changes
        self._segments = [(0, weights), *sorted(changes.items())]
        self._orders: dict[int, Mix] = {}  # by seed, which a later stage may be the first to give
        self._drawn: dict[tuple[int, int], np.ndarray] = {}  # by seed, and the position of a dataset's growth

    def _order(self, seed: int) -> Mix:
        if seed not in self._orders:
            self._orders[seed] = Mix(self._weights, seed, self._changes)
        return self._orders[seed]

    def _picks(self, positions: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        return (np.zeros_like(positions), positions) if len(self.datasets) == 1 else self._order(seed).take(positions)

    def shares(self, position: int) -> list[tuple[int, list[float]]]:
        segments = [self._segments[0], *(each for each in self._segments[1:] if each[0] < position)]
        return [(start, [weight / sum(weights) for weight in weights]) for start, weights in segments]

    def epochs(self, position: int, seed: int) -> list[float]:
        drawn = self._order(seed).drawn(position).tolist()
        return [
            epochs_in(member, drawn[number], functools.partial(self._draws_before, seed, number))
            for number, member in enumerate(self.own_members)
        ]

    def _draws_before(self, seed: int, dataset: int, position: int) -> int:
        if (seed, position) not in self._drawn:
            self._drawn[seed, position] = self._order(seed).drawn(position)
        return int(self._drawn[seed, position][dataset])

    def log(self) -> None:
        lines = []
        for start, shares in self.shares(ENDLESS):
            lines += [
                f"Mixture from position {start}:",
                f"{'':>3} {'anchors':>12} {'share':>8} {'epochs/million':>15}  dataset",
            ]
            for number, (member, share) in enumerate(zip(self.own_members, shares, strict=True)):
                count, name = samples_in_a_pass(member), f"{self.own_names[number]} ({member.datasets[0].name})"
                lines.append(f"{number:>3} {count:>12} {share:>8.2%} {1e6 * share / count:>15.4g}  {name}")
        _log.info("\n".join(lines))

    def __str__(self) -> str:
        return f"mix(weights={list(self._weights)}{f', changes={dict(self._changes)}' if self._changes else ''})"

    def full_description(self) -> str:
        return f"[{self._members_described()}].{self}"


class ConcatNode(CombineNode):
    """Several datasets end to end, shuffled as one."""

    def __init__(self, members: Sequence[Node], names: Sequence[str] | None, seed: int, shuffle: bool) -> None:
        super().__init__(members, names, seed)
        if grown := [dataset.name for dataset in self.datasets if dataset.earlier]:
            raise ConfigError(
                f"{grown[0]} cannot have a Grow in a concatenation, whose epochs are of all its datasets."
            )
        self._sizes = [samples_in_a_pass(member) for member in members]
        self._starts, self.shuffles = starts_of(self._sizes), shuffle
        self.length = self.epoch_length = sum(self._sizes)
        self._order = Shuffle(self.length, seed)

    def _picks(self, positions: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        numbers = self._order.take(positions) if self.shuffles else positions % self.length
        datasets = block_of(self._starts, numbers)
        return datasets, numbers - self._starts[datasets]

    def shares(self, position: int) -> list[tuple[int, list[float]]]:
        return [(0, [size / self.length for size in self._sizes])]

    def epochs(self, position: int, seed: int) -> list[float]:
        whole, rest = divmod(position, self.length)
        if self.shuffles:  # On average: the exact count would take a pass over the epoch.
            return [position / self.length] * len(self._sizes)
        return (whole + np.clip((rest - self._starts[:-1]) / self._sizes, 0, 1)).tolist()

    def __str__(self) -> str:
        return f"concat(seed={self.seed}, shuffle={self.shuffles})"

    def full_description(self) -> str:
        return f"[{self._members_described()}].{self}"


def read_in_members(node: Node, reader: Reader) -> Node:
    """A copy of a mixture, and of the seeds and slices after it, in which each dataset also runs this reader."""
    other = copy.copy(node)
    vars(other).pop("spec", None)
    if isinstance(other, CombineNode):
        other._set_members([ReadNode(member, [reader]) for member in other.own_members])
    else:
        assert node.parent is not None
        other.parent, other.is_bare = read_in_members(node.parent, reader), False
    return other


def epochs_in(member: Node, draws: int, draws_before: Callable[[int], int] = int) -> float:
    """The epochs in a dataset's first draws. If it has grown, each draw counts by the dataset's size at its time."""
    dataset, epochs, start = member.datasets[0], 0.0, 0
    for (position, _), earlier in zip(dataset.edits.growths, dataset.earlier, strict=True):
        stop = min(draws_before(position), draws)
        epochs, start = epochs + (stop - start) / len(earlier), stop
    return epochs + (draws - start) / samples_in_a_pass(member)


def samples_in_a_pass(member: Node) -> int:
    assert member.epoch_length is not None, "A member is the chain of one dataset."
    return member.epoch_length
