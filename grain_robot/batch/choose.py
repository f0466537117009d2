"""Takes one of several keys for each sample, such as one of its prompts or cameras."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from grain_robot import arguments, threads
from grain_robot.batch import masks
from grain_robot.batch.base import RandomTransform, Writes
from grain_robot.batch.builtin import KnowsItsInput
from grain_robot.batch.dropout import emptied, marked_absent, require_data_keys, with_presence
from grain_robot.core.randomness import Keys
from grain_robot.core.spec import MASK_GROUPS, Mask, Spec, blank_batch, common_offsets, fitted, mask_for
from grain_robot.core.tree import Flat, get
from grain_robot.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Choose(KnowsItsInput, RandomTransform):
    """Draws one of several keys for each sample. It never draws empty text or a missing camera if there is another.

    A camera is decoded only where it is drawn, unless a function of yours sees it first. `gr.serving` takes the first
    key that the robot's dataset has.

    Args:
        keys: The keys to draw from.
        into: The key that takes their place, which they must then have one shape for. With None they all stay, and
            those that were not drawn are dropped, as by `Dropout`.
        weights: A non-negative number for each key. None gives all the same chance.

    Example:
        ```python
        config = gr.configs.chunks("data/droid", {"language_instruction": 0, "language_instruction_2": 0})
        config.transforms = (T.Choose(["language_instruction", "language_instruction_2"], "prompt", weights=[3, 1]),)
        assert gr.make_loader(config).batch(0)["prompt"].all()
        ```
    """

    keys: Sequence[str]
    into: str | None = None
    weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        keys = arguments.names("Choose's keys", self.keys)
        object.__setattr__(self, "keys", keys)
        if not keys or len(set(keys)) < len(keys):
            raise ConfigError(f"Choose needs a list of different keys, not {list(keys)}.")
        if self.into is not None:
            arguments.name("Choose's into", self.into)
        if self.weights is not None:
            weights = tuple(arguments.number("Choose's weights", one, 0) for one in arguments.as_tuple(self.weights))
            object.__setattr__(self, "weights", weights)
            if len(weights) != len(keys) or not any(weights):
                raise ConfigError(f"Choose needs a weight for each of {list(keys)}, and not all 0, not {weights}.")

    def draw_name(self) -> str:
        return f"Choose {self.keys[0]}"

    def with_spec(self, spec: Spec) -> tuple[Self, Spec]:
        self._check(spec)
        if self.into is None:
            return self._knowing(spec), with_presence(spec, self.keys)
        new_masks = self._new_masks(spec)
        model = spec[self.keys[0]]
        names = model.names if all(spec[key].names == model.names for key in self.keys) else ()
        offsets = common_offsets(spec[key] for key in self.keys)
        every_mask = (*new_masks, *self._shared_masks(spec))
        meanings = {**spec, self.into: dataclasses.replace(model, masks=every_mask, names=names, offsets=offsets)}
        meanings |= {mask.key: dataclasses.replace(model, masks=()) for mask in new_masks if mask.over == "time"}
        example = self._taken(blank_batch(spec), spec, np.zeros(1, np.int64))
        return self._knowing(spec), {key: fitted(meanings.get(key), value) for key, value in example.items()}

    def _check(self, spec: Spec) -> None:
        require_data_keys(self, spec, self.keys)
        if self.into is None:
            return
        if self.into in spec and self.into not in self.keys:
            raise ConfigError(f"{self} would put two arrays under one key. Drop {self.into!r} first.")
        first = spec[self.keys[0]]
        for key in self.keys:
            is_alike = (spec[key].shape, spec[key].field.kind) == (first.shape, first.field.kind)
            if not is_alike or (first.field.kind == "image" and spec[key].dtype != first.dtype):
                raise ConfigError(
                    f"{self} needs keys of one shape and kind, but {self.keys[0]!r} is {first} and {key!r} is "
                    f"{spec[key]}. Give them one window, and cameras one image_size."
                )

    def _drawn(self, is_available: np.ndarray, keys: Keys) -> np.ndarray:
        """Each sample's key, from flags `[B, keys]`. If no available key has a weight, it is the first available."""
        reach = (is_available * np.array(self.weights or 1.0)).cumsum(axis=1)
        drawn = (reach <= keys.uniform("choose")[:, None] * reach[:, -1:]).sum(axis=1)
        return np.where(drawn < len(self.keys), drawn, is_available.argmax(axis=1))

    def apply(self, batch: Flat, keys: Keys) -> Flat:
        spec = self._input_spec(batch)
        is_available = np.stack([_is_available(batch, spec, key) for key in self.keys], axis=1)
        return self._taken(batch, spec, self._drawn(is_available, keys))

    def at_serving(self, batch: Flat) -> Flat:
        return self._taken(batch, self._input_spec(batch), self._firsts(batch))

    def _firsts(self, batch: Flat) -> np.ndarray:
        """For each sample, the first key that its dataset has."""
        spec = self._input_spec(batch)
        is_there = np.ones((len(get(batch, self.keys[0])), len(self.keys)), bool)
        for number, key in enumerate(self.keys):
            if spec[key].field.kind != "text":
                is_there[:, number] = _is_available(batch, spec, key)
            elif (is_absent := masks.absent_samples(batch, spec, key)) is not None:  # A robot may give empty text.
                is_there[:, number] = ~is_absent
        return is_there.argmax(axis=1)

    def _taken(self, batch: Flat, spec: Spec, choices: np.ndarray) -> Flat:
        if self.into is None:
            out = dict(batch)
            for number, key in enumerate(self.keys):
                out = marked_absent(out, spec, [key], choices != number)
                out[key] = emptied(batch[key], choices != number)
            return out
        chosen = {self.into: _picked([batch[key] for key in self.keys], choices)}
        for mask in self._new_masks(spec):
            found = [_real_by_all_masks(batch, spec, key, mask.over) for key in self.keys]
            all_real = next(np.ones_like(flags) for flags in found if flags is not None)
            chosen[mask.key] = _picked([all_real if flags is None else flags for flags in found], choices)
        gone = {*self.keys, *(mask.key for mask in masks.own_masks(spec, self.keys))}
        gone -= {mask.key for mask in self._shared_masks(spec)}
        return {key: value for key, value in batch.items() if key not in gone} | chosen

    def _shared_masks(self, spec: Spec) -> list[Mask]:
        """Those that all the keys have, and which the result therefore keeps."""
        return [mask for mask in spec[self.keys[0]].masks if all(mask in spec[key].masks for key in self.keys)]

    def _new_masks(self, spec: Spec) -> list[Mask]:
        assert self.into is not None
        shared = self._shared_masks(spec)
        kinds = {mask.over for key in self.keys for mask in spec[key].masks if mask not in shared}
        return [mask_for(self.into, over) for over in MASK_GROUPS if over in kinds]

    def _bound_writes(self) -> Writes:
        return {key: [key] for key in self.keys} if self.into is None else {self.into: self.keys}

    def _writes_at_serving(self, batch: Flat) -> Writes:
        first = self.keys[self._firsts(batch)[0]]
        if self.into is None:
            return {key: [] for key in self.keys if key != first}
        spec = self._input_spec(batch)
        writes = {self.into: [first]}
        for new in self._new_masks(spec):
            writes[new.key] = [mask.key for mask in spec[first].masks if mask.over == new.over]
        return writes

    def undo(self, prediction: Flat, before: Flat) -> Flat:
        """For `gr.serving`: a predicted `into` stands for the key that was taken."""
        first = self.keys[self._firsts(before)[0]]
        return {first if key == self.into else key: value for key, value in prediction.items()}


def _is_available(batch: Flat, spec: Spec, key: str) -> np.ndarray:
    values = get(batch, key)
    is_available = np.ones(len(values), bool)
    if values.dtype.kind in "OU":
        has_words = np.array(list(map(bool, map(str.strip, values.ravel().tolist()))))
        is_available = has_words.reshape(len(values), -1).any(axis=1)
    for over in ("sample", "camera", "time"):
        if (is_real := _real_by_all_masks(batch, spec, key, over)) is not None:
            is_available &= is_real.reshape(len(values), -1).any(axis=1)
    return is_available


def _real_by_all_masks(batch: Flat, spec: Spec, key: str, over: str) -> np.ndarray | None:
    """Open X has a second mask of time, which says whether the dataset has that camera."""
    found = [np.asarray(batch[mask.key], bool) ^ mask.true_is_pad for mask in spec[key].masks if mask.over == over]
    return np.logical_and.reduce(found) if found else None


def _picked(candidates: Sequence[np.ndarray], choices: np.ndarray) -> np.ndarray:
    out = threads.empty(candidates[0].shape, np.result_type(*candidates))
    if out.ndim > 3:  # An index array would copy each picture twice.
        for sample, choice in enumerate(choices.tolist()):
            out[sample] = candidates[choice][sample]
        return out
    for number, values in enumerate(candidates):
        out[choices == number] = values[choices == number]
    return out
