"""The base classes of batch transforms."""

import abc
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self, TypeAlias

import grain
import numpy as np

from grain_robot.batch.guess import guess_spec
from grain_robot.core.corrections import Correction
from grain_robot.core.randomness import Keys, keys_at
from grain_robot.core.sample import TrackedSample
from grain_robot.core.spec import ArraySpec, Spec, blank_batch
from grain_robot.core.tree import Flat, as_array, batch_of_one, batch_size_of, flatten, nest, sample_at
from grain_robot.errors import ConfigError, without_stopping

# A key, or a list of keys. A transform of several keys runs as one copy for each key, so its methods see only text.
Keyed: TypeAlias = str | Any

# For each key that a transform adds or changes, the keys whose values it is computed from.
Writes = Mapping[str, Collection[str]]


class BatchStage:
    """What `Transform` and `RandomTransform` share. The package runs either one through `call`."""

    # A transform that cannot declare its output may still have this method, which fits it to the spec of its input.
    _for_input: Any = None

    def with_spec(self, spec: Spec) -> tuple[Self, Spec]:
        """Says which keys this transform gives, before any data is read. Overriding this is optional.

        An override lets a transform refuse a wrong key when the loader is built, and say which of its keys are images,
        windows and masks. Without one, that is inferred from what the transform does to one sample.

        Args:
            spec: A `gr.recipes.KeySpec` for each flat key of the input.

        Returns:
            The transform to run, which is usually this one, and the spec of its output.

        Example:
            ```python
            spec = {"action": R.KeySpec(gr.sources.Field((7,), np.float32), steps=4)}
            _, padded = T.PadDimensions("action", 32).with_spec(spec)
            assert padded["action"].shape == (4, 32)
            ```
        """
        before = {key: as_array(value) for key, value in blank_batch(spec).items()}
        after = call(self, dict(before), keys_at(0, np.zeros(1, np.int64)))
        return self, guess_spec(flatten(after), spec, before)

    def output_spec(self, input_spec: Mapping[str, Any]) -> dict[str, Any]:
        """Works out the shapes and types of the output. Grain's `get_element_spec` calls this.

        Args:
            input_spec: A nested dict that has an object with a `shape` and a `dtype` for each array of the input.

        Returns:
            A dict of the same form for the output.

        Example:
            ```python
            assert T.PadDimensions("state", 8).output_spec({"state": np.zeros((2, 7))})["state"].shape == (2, 8)
            ```
        """
        given = flatten(input_spec)
        size = () if "valid" in given and not given["valid"].shape else next(iter(given.values())).shape[:1]
        blank = {key: np.broadcast_to(np.empty((), v.dtype), (1, *v.shape[len(size) :])) for key, v in given.items()}
        _, spec = self.with_spec(guess_spec(blank))
        return nest({key: ArraySpec((*size, *each.shape), each.dtype) for key, each in spec.items()})

    def _bound_writes(self) -> Writes | None:
        """What a built-in transform that `with_spec` returned writes, and from what. None if it does not say."""
        return None

    def _for_datasets(self, names: Sequence[str]) -> "Sequence[BatchStage] | None":
        """If it treats each dataset in its own way, the transform for each of these."""
        return None

    def _corrections(self, spec: Spec) -> list[Correction]:
        """The mended defaults that change what this makes of such input. Only the restore of an older state asks."""
        return []


def call(stage: Any, batch: Flat, random_keys: Any) -> Flat:
    return stage.apply(batch, random_keys) if isinstance(stage, RandomTransform) else stage.apply(batch)


def _on_element(
    stage: BatchStage, element: Mapping[str, Any], rng: np.random.Generator | Keys | None
) -> dict[str, Any]:
    flat = flatten(element)
    is_sample = "valid" in flat and not np.ndim(flat["valid"])
    batch = batch_of_one(flat) if is_sample else flat
    if isinstance(rng, np.random.Generator):
        rng = Keys(rng.integers(2**64, size=batch_size_of(batch), dtype="u8"))
    if not isinstance(element, TrackedSample):
        result = call(stage, batch, rng)
        return sample_at(flatten(result), 0) if is_sample else nest(result)
    spec = guess_spec(batch, element.provenance.spec)
    bound, declared = stage.with_spec(spec) if overrides_with_spec(stage) else (stage, spec)
    result = flatten(call(bound, batch, rng))
    provenance = dataclasses.replace(element.provenance, spec=guess_spec(result, declared, batch))
    return TrackedSample(sample_at(result, 0), provenance)


def is_built_in(stage: object) -> bool:
    return type(stage).__module__.startswith("grain_robot.")


def overrides_with_spec(stage: BatchStage) -> bool:
    return type(stage).with_spec is not BatchStage.with_spec


def declares_its_output(stage: BatchStage) -> bool:
    return overrides_with_spec(stage) and _matches_apply(stage, "with_spec")


def declares_its_inverse(stage: BatchStage) -> bool:
    has_undo = getattr(type(stage), "undo", Transform.undo) is not Transform.undo
    return has_undo and _matches_apply(stage, "undo")


def has_a_serving_form(stage: object) -> bool:
    return isinstance(stage, RandomTransform) and type(stage).at_serving is not RandomTransform.at_serving


def declared_writes(stage: "Transform", batch: Flat) -> Writes | None:
    """None for a user's transform. A subclass of a built-in one may do more than that declares."""
    return stage._writes(batch) if is_built_in(stage) else None


def _matches_apply(stage: BatchStage, method: str) -> bool:
    """False if a user's subclass overrides `apply` but inherits this method, which then covers only part of it."""
    nearest = next(each for each in type(stage).__mro__ if vars(each).keys() & {"apply", method})
    return method in vars(nearest) or nearest.__module__.startswith("grain_robot.")


class Transform(BatchStage, grain.transforms.Map):
    """The base class of transforms that make no random draws. A subclass implements `apply`.

    A transform works on a whole batch. It must treat each sample alone, because a host sees only its own samples, and
    it must not write into its input. It is a `grain.transforms.Map`, so Grain's operators take it too.

    Example:
        ```python
        class Halve(T.Transform):
            def apply(self, batch):
                return {**batch, "observation/state": batch["observation/state"] / 2}

        config = gr.configs.chunks("data/bridge", {"observation/state": 0})
        config.transforms = (Halve(),)
        batch = gr.make_loader(config).batch(0)
        ```
    """

    @abc.abstractmethod
    def apply(self, batch: Flat) -> Flat:
        """Transforms one batch. The example of the class shows an implementation.

        Args:
            batch: A flat dict of arrays `[B, ...]`, in whose keys `/` joins the levels of nesting.

        Returns:
            The new flat batch, with all the keys that are to be kept.
        """

    def map(self, element: Mapping[str, Any]) -> dict[str, Any]:
        """Runs the transform on a nested batch, or on one sample.

        Args:
            element: A nested dict. It is taken for one sample if it has a scalar `valid`, and for a batch otherwise.

        Returns:
            The transformed batch or sample, as a nested dict.

        Example:
            ```python
            assert T.PadDimensions("state", 8).map({"state": np.zeros((2, 7))})["state"].shape == (2, 8)
            ```
        """
        return without_stopping(_on_element, self, element, None)

    def undo(self, prediction: Flat, before: Flat) -> Flat:
        """Turns a model's prediction back into what this transform was given.

        `gr.serving` calls this. Only a transform that changes the actions needs to override it.

        Args:
            prediction: A flat batch that has only some of the keys that `apply` gives, such as the actions.
            before: The flat batch that `apply` gets for the same observation. Its actions are only placeholders.

        Returns:
            The prediction as a flat batch, with this transform undone.

        Example:
            ```python
            class InDegrees(T.Transform):
                def apply(self, batch):
                    return {**batch, "actions": np.degrees(batch["actions"])}

                def undo(self, prediction, before):
                    return {**prediction, "actions": np.radians(prediction["actions"])}
            ```
        """
        raise ConfigError(f"{self!r} has no inverse.")

    def _writes(self, batch: Flat) -> Writes | None:
        """What a built-in transform writes into such a batch, and from what. With None, serving has to try it out."""
        return None

    def _read_to_undo(self, predicted: Collection[str]) -> Collection[str]:
        """The keys of `before` whose values a built-in `undo` reads, for a prediction that has these keys."""
        return ()


class RandomTransform(BatchStage, grain.transforms.RandomMap):
    """The base class of transforms that make random draws. A subclass implements `apply`.

    All draws must come from the keys that `apply` is given, so that a resumed run repeats them. The transform must
    treat each sample alone, and must not write into its input. It is a `grain.transforms.RandomMap`, so Grain's
    operators take it too. `gr.serving` leaves it out, unless it has an `at_serving`.

    Example:
        ```python
        class Mirror(T.RandomTransform):
            def apply(self, batch, keys):
                signs = np.where(keys.uniform("mirror") < 0.5, -1, 1)
                return {**batch, "action": batch["action"] * signs[:, None]}

        config = gr.configs.chunks("data/bridge", {"action": 0})
        config.transforms = (Mirror(),)
        batch = gr.make_loader(config).batch(0)
        ```
    """

    @abc.abstractmethod
    def apply(self, batch: Flat, keys: Keys) -> Flat:
        """Transforms one batch. The example of the class shows an implementation.

        Args:
            batch: A flat dict of arrays `[B, ...]`, in whose keys `/` joins the levels of nesting.
            keys: One random key for each sample.

        Returns:
            The new flat batch, with all the keys that are to be kept.
        """

    def random_map(self, element: Mapping[str, Any], rng: np.random.Generator | Keys) -> dict[str, Any]:
        """Runs the transform on a nested batch, or on one sample.

        Args:
            element: A nested dict. It is taken for one sample if it has a scalar `valid`, and for a batch otherwise.
            rng: A NumPy generator to draw the samples' keys from, or the keys themselves.

        Returns:
            The transformed batch or sample, as a nested dict.

        Example:
            ```python
            noisy = T.AddNoise("state", 0.1).random_map({"state": np.zeros((2, 7))}, np.random.default_rng(0))
            ```
        """
        return without_stopping(_on_element, self, element, rng)

    def at_serving(self, batch: Flat) -> Flat:
        """Transforms one batch without chance, as on the robot. Overriding this is optional.

        `gr.serving` calls it in place of `apply`. If it changes the actions, the class also needs the method `undo`
        of a `Transform`.

        Args:
            batch: A flat dict of arrays `[B, ...]`, as for `apply`.

        Returns:
            A flat batch with the keys and shapes that `apply` gives. By default, the batch as it is.

        Example:
            ```python
            class Shift(T.RandomTransform):
                def apply(self, batch, keys):
                    lefts = keys.integers("left", 9)
                    return {**batch, "image": np.stack([one[:, x : x + 24] for one, x in zip(batch["image"], lefts)])}

                def at_serving(self, batch):
                    return {**batch, "image": batch["image"][:, :, 4:28]}
            ```
        """
        return batch

    def draw_name(self) -> str:
        """Gives the name that selects this transform's random draws. Overriding this is optional.

        Transforms of one name are numbered in their order, so putting one in front of another changes that one's draws.
        Override this to tell them apart, or to keep the draws when you rename the class.

        Returns:
            By default, the name of the class and its attribute `key`, if it has one.

        Example:
            ```python
            assert T.AddNoise("state", 0.1).draw_name() == "AddNoise state"
            ```
        """
        return default_draw_name(self)


def default_draw_name(transform: object) -> str:
    """Random draws are hashed from this name, so a change to it would change the stream of every saved run."""
    return f"{type(transform).__name__} {getattr(transform, 'key', '')}"
