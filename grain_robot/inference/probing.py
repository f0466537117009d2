"""Learns what a chain's steps do by running them on a few samples, and on those samples with some values changed.

A user's function declares nothing, so this is the one way that works for every transform.
"""

import warnings
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from grain_robot.core.randomness import keys_at
from grain_robot.core.tree import Flat
from grain_robot.errors import ConfigError, abridged
from grain_robot.inference.steps import Step, run_backward, run_forward

_FLOAT_CHANGES, _INTEGER_CHANGES = (0.1, 1e4, -1e4), (1, -1, 1000)  # Large ones show clipping.


def _are_equal(one: np.ndarray, other: np.ndarray) -> bool:
    return np.array_equal(one, other, equal_nan=one.dtype.kind == other.dtype.kind == "f")


def _differing(one: Flat, other: Flat) -> set[str]:
    return {key for key, value in one.items() if key not in other or not _are_equal(value, other[key])}


def _changed(key: str, value: np.ndarray, way: int) -> np.ndarray:
    if value.dtype.hasobject:
        return value + " again" * (way + 1)
    if value.dtype.kind == "b":
        return ~value
    # A short pattern tells neighbouring values apart, and costs little for a large image.
    pattern = np.resize(keys_at(way, np.zeros(1, np.int64)).uniform(key, (251,)), value.shape)
    if value.dtype.kind == "f":
        return (np.nan_to_num(value) + _FLOAT_CHANGES[way] * (1 + pattern)).astype(value.dtype)
    return (value.astype(np.int64) + _INTEGER_CHANGES[way] * (1 + (way * pattern).astype(np.int64))).astype(value.dtype)


class Probe:
    def __init__(self, steps: Sequence[Step], examples: Sequence[Flat]) -> None:
        self._steps, self._examples = steps, examples
        self.batches = run_forward(steps, examples[0])
        for step, once, twice in zip(steps, self.batches[1:], run_forward(steps, examples[0])[1:], strict=True):
            if keys := _differing(once, twice):
                raise ConfigError(
                    f"{step.transform!r} gives other values of {abridged(sorted(keys))} each time. If it augments, "
                    "make it a gr.transforms.RandomTransform, which serving leaves out."
                )

    def _runs(self, keys: Collection[str]) -> Iterator[list[Flat]]:
        """Forward runs in which only these keys have other values."""
        first, *others = self._examples
        changes = [{key: example[key] for key in keys} for example in others]
        changes += [{key: _changed(key, first[key], way) for key in keys} for way in range(len(_FLOAT_CHANGES))]
        for change in changes:
            if _differing(change, first):
                try:
                    with warnings.catch_warnings(action="ignore"):
                        batches = run_forward(self._steps, first | change)
                except Exception:  # A transform need not accept values that its dataset does not have.
                    continue
                yield batches

    def keys_made_from(self, key: str) -> set[str]:
        """The keys of the model's input that change with one key of the observation."""
        found = [_differing(self.batches[-1], batches[-1]) for batches in self._runs([key])]
        if found:
            return set().union(*found)
        # No other value was accepted, so it is not known. All that is not plainly another key may come from this one.
        others = [value for name, value in self._examples[0].items() if name != key]
        return {name for name, value in self.batches[-1].items() if not any(_are_equal(value, each) for each in others)}

    def note_kept_keys(self, varied: Collection[str]) -> None:
        """Finds the keys that each transform without an inverse leaves as they are, perhaps under another name."""
        runs = [self.batches, *self._runs(varied)]
        runs += [batches for key in varied for batches in self._runs([key])] if len(runs) < 4 else []
        for number, step in enumerate(self._steps):
            if not step.has_inverse:
                pairs = [(batches[number], batches[number + 1]) for batches in runs]
                origins = {key: _origin(key, pairs) for key in self.batches[number + 1]}
                step.kept = {key: origin for key, origin in origins.items() if origin is not None}

    def require_inverses(self, actions: Collection[str]) -> Flat:
        """Refuses a step that keeps the actions from being restored. Returns a prediction that can be turned back."""
        runs = [batches for key in actions for batches in self._runs([key])]
        from_actions = [
            set().union(*(_differing(batch, each[number]) for each in runs))
            for number, batch in enumerate(self.batches)
        ]
        prediction = usable = {key: self.batches[-1][key] for key in sorted(from_actions[-1])}
        for number, step in reversed(list(enumerate(self._steps))):
            if not step.has_inverse and (stuck := prediction.keys() - step.kept.keys()):
                # A transform may add a key that is computed from the actions, if the actions themselves stay.
                if stuck == prediction.keys() or not from_actions[number] <= set(step.kept.values()):
                    raise step.refusal(sorted(stuck))
                prediction = {key: value for key, value in prediction.items() if key not in stuck}
                usable = {key: value for key, value in usable.items() if self._reaches(number, key, prediction)}
            undone = step.backward(prediction, self.batches[number])
            if any(_differing(undone, step.backward(prediction, each[number])) for each in runs):
                raise ConfigError(
                    f"{step.transform!r} has no inverse here, as undoing it needs the actions themselves. Measure them "
                    "against a key of the observation instead."
                )
            prediction = {key: value for key, value in undone.items() if key not in step.keys}
        return usable

    def _reaches(self, number: int, key: str, allowed: Collection[str]) -> bool:
        """Whether a final key, undone as far as after this step, is among the allowed keys there."""
        steps, batches = self._steps[number + 1 :], self.batches[number + 1 :]
        try:
            found = run_backward(steps, {key: self.batches[-1][key]}, batches)
        except ConfigError:  # It is undone only together with others, and so is judged by its name.
            return key in allowed or key not in batches[0]
        return all(each in allowed for each in found)

    def is_needed_to_undo(self, key: str, prediction: Flat) -> bool:
        undone = run_backward(self._steps, prediction, self.batches)
        return any(_differing(undone, run_backward(self._steps, prediction, each)) for each in self._runs([key]))


def _origin(key: str, pairs: Sequence[tuple[Flat, Flat]]) -> str | None:
    """The key before a step that has this key's values after it in every run, apart from a narrower type of floats."""

    def is_same(before: np.ndarray, after: np.ndarray | None) -> bool:
        if after is None or before.shape != after.shape:
            return False
        return _are_equal(before.astype(after.dtype) if before.dtype.kind == after.dtype.kind == "f" else before, after)

    candidates = sorted(pairs[0][0], key=lambda name: name != key)
    return next((name for name in candidates if all(is_same(one[name], other.get(key)) for one, other in pairs)), None)
