"""The stages between the readers and the model, taken out of a chain so that they run without its dataset."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from grain_robot.batch.base import RandomTransform, Transform, declares_its_inverse, has_a_serving_form, is_built_in
from grain_robot.batch.cast import Cast
from grain_robot.batch.per_sample import PerSample
from grain_robot.core.spec import OWN_KEYS, Spec
from grain_robot.core.tree import Flat, checked_batch
from grain_robot.errors import ConfigError, abridged, without_stopping
from grain_robot.inference.at_serving import served
from grain_robot.pipeline import steps as training


@dataclasses.dataclass
class Step:
    """Brings in some keys of the observation, as a reader does, and then perhaps runs a transform.

    Attributes:
        kept: For a transform without an `undo`, the keys that it gives unchanged, each with its key before.
        left_out: A random transform of the user's, which ran here in training.
    """

    keys: Sequence[str] = ()
    transform: Transform | None = None
    kept: Mapping[str, str] = dataclasses.field(default_factory=dict)
    left_out: RandomTransform | None = None

    @property
    def has_inverse(self) -> bool:
        return self.transform is None or declares_its_inverse(self.transform)

    def forward(self, batch: Flat, observation: Flat) -> Flat:
        batch = batch | {key: observation[key] for key in self.keys}
        if self.transform is None:
            return batch
        own = {key: value.copy() for key, value in batch.items()}  # A user's function may write into its input.
        result = checked_batch(self.transform, without_stopping(self.transform.apply, own), 1)
        return {key: batch[key] for key in OWN_KEYS} | result

    def backward(self, prediction: Flat, before: Flat) -> Flat:
        if self.transform is None or not prediction:
            return prediction
        if self.has_inverse:
            return self._undone(self.transform, prediction, before)
        if changed := sorted(prediction.keys() - self.kept.keys()):
            raise self.refusal(changed)
        return {self.kept[key]: value for key, value in prediction.items()}

    def _undone(self, transform: Transform, prediction: Flat, before: Flat) -> Flat:
        own = {key: value.copy() for key, value in prediction.items()}
        try:
            return checked_batch(transform, without_stopping(transform.undo, own, dict(before)), 1)
        except KeyError as error:
            raise ConfigError(f"{transform!r} cannot be undone without the key {error} in the prediction.") from error

    def refusal(self, keys: Sequence[str]) -> ConfigError:
        return ConfigError(
            f"{self.transform!r} changes {abridged(map(repr, keys))} and has no inverse, so a prediction cannot be "
            "turned back. Write it as a gr.transforms.Transform with the method undo(prediction, before), or, if the "
            "robot takes the changed values, move it into `derived`."
        )


def run_forward(steps: Sequence[Step], observation: Flat) -> list[Flat]:
    """The batch before each step, and after the last."""
    batches: list[Flat] = [{}]
    for step in steps:
        batches.append(step.forward(batches[-1], observation))
    return batches


def run_backward(steps: Sequence[Step], prediction: Flat, batches: Sequence[Flat]) -> Flat:
    """A key goes back as far as the reader that brought it in."""
    finished: Flat = {}
    for step, before in reversed(list(zip(steps, batches, strict=False))):
        prediction = dict(step.backward(prediction, before))
        finished |= {key: prediction.pop(key) for key in step.keys if key in prediction}
    return finished | prediction


def steps_of(anchor_spec: Spec, trained: Sequence[training.Step]) -> Iterator[Step]:
    """`trained` are the steps that one dataset's samples pass in training."""
    yield Step(list(anchor_spec))
    before = anchor_spec
    for step in trained:
        if step.readers:
            yield Step([key for key in step.spec if key not in before])
        elif step.stage is not None and step.site is None:
            yield Step(transform=step.stage if step.function is None else PerSample(step.function))  # type: ignore[arg-type]
        elif has_a_serving_form(step.stage):
            yield Step(transform=served(step.stage, before, step.spec))
        else:
            if step.stage is not None:
                _require_same_shapes(step, before)
            if isinstance(step.stage, RandomTransform) and not is_built_in(step.stage):
                yield Step(left_out=step.stage)
            yield from _casts(before, step.spec)
        before = step.spec


def _require_same_shapes(step: training.Step, before: Spec) -> None:
    """Augmentation is left out, which is right only if the model then gets the shapes that it was trained on."""
    after = step.spec
    if changed := [key for key, spec in before.items() if key not in after or after[key].shape != spec.shape]:
        raise ConfigError(
            f"{step.stage!r} is random, so serving leaves it out, but it also reshapes or removes "
            f"{abridged(map(repr, changed))}. Give it the method at_serving(batch), its form without chance."
        )


def _casts(before: Spec, after: Spec) -> Iterator[Step]:
    """The types that a mixture widens keys to, or that noise gives them."""
    for key, each in before.items():
        if key in after and after[key].dtype != each.dtype:
            yield Step(transform=Cast([key], np.dtype(after[key].dtype)))
