"""The base class of the built-in transforms, which know the spec of their input and may take lists of keys."""

import abc
import copy
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, Self

from grain_robot import arguments
from grain_robot.batch.base import Transform, Writes
from grain_robot.batch.guess import guess_spec
from grain_robot.core.spec import KeySpec, Spec, blank_batch, fitted, without_lost_masks
from grain_robot.core.tree import Flat
from grain_robot.errors import ConfigError


def one_or_several(stage: object, setting: str) -> tuple[str, ...]:
    """Checks a frozen transform's setting that is a key or a list of keys. A list of one becomes that key."""
    label = f"{type(stage).__name__}'s {setting}"
    keys = arguments.names(label, getattr(stage, setting))
    if not keys or len(set(keys)) < len(keys):
        raise ConfigError(f"{label} must be a key, or a list of different keys, not {getattr(stage, setting)!r}.")
    object.__setattr__(stage, setting, keys if len(keys) > 1 else keys[0])
    return keys


class KnowsItsInput:
    """A transform that keeps the spec which `with_spec` was given, and so knows each key's masks and time axis."""

    _spec: Spec | None = None

    def _knowing(self, spec: Spec) -> Self:
        bound = copy.copy(self)
        object.__setattr__(bound, "_spec", spec)
        return bound

    def _input_spec(self, batch: Flat) -> Spec:
        is_described = self._spec is not None and self._spec.keys() == batch.keys()
        return self._spec if self._spec and is_described else guess_spec(batch, self._spec)


class SpecTransform(KnowsItsInput, Transform):
    """A built-in transform. The shapes and types of its output are those that it gives a blank sample."""

    _bound_parts: Sequence["SpecTransform"] = ()
    # The settings that may be lists, one entry for each key. Such a transform runs as one transform for each.
    _LISTED: ClassVar[tuple[str, ...]] = ()

    def _check_lists(self) -> None:
        given = [name for name in self._LISTED if getattr(self, name) is not None or name == self._LISTED[0]]
        if len({len(one_or_several(self, name)) for name in given}) > 1:
            raise ConfigError(f"{self} needs as many entries in `{given[1]}` as in `{given[0]}`.")

    def _parts(self) -> Sequence["SpecTransform"]:
        """One transform for each key of a list, in the order to run them in. A transform of one key has none."""
        lists = {name: getattr(self, name) for name in self._LISTED if isinstance(getattr(self, name), tuple)}
        if not lists or self._bound_parts:
            return self._bound_parts
        parts = [copy.copy(self) for _ in lists[self._LISTED[0]]]
        for part, entries in zip(parts, zip(*lists.values(), strict=True), strict=True):
            part.__dict__.update(zip(lists, entries, strict=True))
        return sorted(parts, key=lambda part: part._changes_its_reference())

    def _changes_its_reference(self) -> bool:
        """Whether it overwrites a key that the other keys of its list are measured against, and so must run last."""
        return False

    @abc.abstractmethod
    def _apply(self, batch: Flat, spec: Spec) -> Flat: ...

    @abc.abstractmethod
    def _written(self, spec: Spec) -> Writes:
        """For each key that `_apply` adds or changes, the keys whose values it reads for that."""

    def _references(self, predicted: Collection[str]) -> Collection[str]:
        """The keys of `before` whose values `_undo` reads, for a prediction that has these keys."""
        return ()

    def _meanings(self, spec: Spec) -> Mapping[str, KeySpec]:
        """For each key that it adds or changes, a spec that has the right time axis, masks and kind."""
        return {}

    def _example(self, spec: Spec) -> Flat:
        return blank_batch(spec)

    def apply(self, batch: Flat) -> Flat:
        parts = self._parts()
        for part in parts:
            batch = SpecTransform.apply(part, batch)
        return batch if parts else self._apply(batch, self._input_spec(batch))

    def _undo(self, prediction: Flat, before: Flat) -> Flat:
        """By default there is no inverse, so a prediction passes only if the transform leaves its keys alone."""
        is_changed = prediction.keys() & self._meanings(self._input_spec(before))
        return super().undo(prediction, before) if is_changed else prediction

    def undo(self, prediction: Flat, before: Flat) -> Flat:
        parts = self._parts() or [self]
        inputs = [before]
        for part in parts[:-1]:
            inputs.append(SpecTransform.apply(part, inputs[-1]))
        for part in reversed(parts):
            prediction = part._undo(prediction, inputs.pop())
        return prediction

    def _writes(self, batch: Flat) -> Writes:
        bound, _ = self.with_spec(self._input_spec(batch))
        return bound._bound_writes()

    def _bound_writes(self) -> Writes:
        writes: dict[str, Collection[str]] = {}
        for part in self._parts() or [self]:
            assert part._spec is not None
            earlier = dict(writes)  # A part may read what an earlier one wrote.
            for key, read in part._written(part._spec).items():
                writes[key] = set().union(*(earlier.get(name, [name]) for name in read))
        return writes

    def _read_to_undo(self, predicted: Collection[str]) -> Collection[str]:
        return set().union(*(part._references(predicted) for part in self._parts() or [self]))

    def with_spec(self, spec: Spec) -> tuple[Self, Spec]:
        bound = self._knowing(spec)
        bound_parts = []
        for part in self._parts():
            bound_part, spec = SpecTransform.with_spec(part, spec)
            bound_parts.append(bound_part)
        if bound_parts:
            object.__setattr__(bound, "_bound_parts", bound_parts)
            return bound, spec
        example = self._apply(self._example(spec), spec)
        meanings = {**spec, **self._meanings(spec)}
        timed: set[str] = set()
        for meaning in meanings.values():
            if meaning.steps:
                timed.update(mask.key for mask in meaning.masks if mask.over == "time")
        for key in (timed & example.keys()) - meanings.keys():
            meanings[key] = KeySpec(fitted(None, example[key]).field, steps=1)
        return bound, without_lost_masks({key: fitted(meanings.get(key), value) for key, value in example.items()})


@dataclasses.dataclass(frozen=True)
class KeysTransform(SpecTransform):
    """A built-in transform of a list of keys, which it gets all at once."""

    keys: Sequence[str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "keys", arguments.names(f"{type(self).__name__}'s keys", self.keys))
