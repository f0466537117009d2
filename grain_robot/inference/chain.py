"""`serving`: what a config does to a sample, for one observation on a robot."""

import contextlib
import dataclasses
import difflib
import functools
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np
from ml_collections import ConfigDict

from grain_robot import arguments
from grain_robot.batch.affine import Affine
from grain_robot.batch.stats import Stats
from grain_robot.configs._open_x.stages import AsDepth, OctoNormalize
from grain_robot.core.spec import Spec, is_own_key, show
from grain_robot.core.tree import Flat, flatten, sample_at
from grain_robot.episodes.derive import ByFormula
from grain_robot.errors import ConfigError, DatasetError, abridged, unknown, with_advice
from grain_robot.inference import replaced
from grain_robot.inference.flow import Flow
from grain_robot.inference.observed import Observed, named_array, names_an_action, observed_keys
from grain_robot.inference.steps import Step, run_backward, run_forward, steps_of
from grain_robot.loading.build import build_pipeline
from grain_robot.pipeline.branch import Branch
from grain_robot.pipeline.pipeline import Pipeline
from grain_robot.readers.chunk import Chunk
from grain_robot.warn_once import WarnOnce

_EXAMPLES = 24


def serving(
    config: ConfigDict,
    dataset: str | int | None = None,
    *,
    actions: Sequence[str] | None = None,
    as_derived: Sequence[str] = (),
) -> "ServingChain":
    """Takes a config's transforms out of it, to run them on the robot: forwards for inputs, and backwards for actions.

    This opens the dataset to learn the shapes, but decodes no image. The result needs no dataset, so pickle it beside
    the checkpoint, and load it on the robot.

    Args:
        config: The config that the policy was trained with.
        dataset: In a mixture, the name or number of the dataset whose robot is being served.
        actions: The keys that the policy predicts, as the readers name them. None is those that have `action` in their
            name or in their field's.
        as_derived: The keys whose field a `derived` stage replaces, and which your robot's code gives or takes in
            that derived form.

    Returns:
        An object with the methods `inputs` and `outputs`, and the properties `stats`, `fps` and `windows`.

    Raises:
        ConfigError: A transform changes an action, and has no inverse. Or a `derived` stage replaces a field that
            the robot gives or takes, and its key is not in `as_derived`.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"observation/state": 0, "action": range(4)})
        config.transforms = (T.Normalize(gr.compute_stats(config, ["observation/state", "action"])),)
        chain = gr.serving(config)

        observation = {"observation": {"state": np.zeros(7)}}
        inputs = chain.inputs(observation)
        prediction = {"action": np.zeros((4, 7))}  # This stands for what the policy makes of `inputs`.
        command = chain.outputs(prediction, observation)["action"]
        ```
    """
    try:
        pipeline = build_pipeline(config)
    except DatasetError as error:
        advice = "gr.serving learns the shapes from the dataset. Call it where the data is, and pickle the result."
        raise with_advice(error, advice) from error
    names = pipeline.names
    if dataset is None and len(names) > 1:
        raise ConfigError(f"This config has several datasets. Give dataset= one of: {abridged(names, 40)}.")
    number = 0 if dataset is None else pipeline.number_with_samples(dataset)
    branch = pipeline.branches[number]
    examples = _examples(pipeline, number)
    steps = list(steps_of(branch.anchor_spec, pipeline.steps_of(number)))
    chain = ServingChain(steps, _observed_keys(branch, examples[0]), examples, pipeline.spec, actions)
    chain._fps = branch.dataset.source.fps
    chain._windows = _windows_of(branch)
    chain._note_replaced(replaced.replacing_stages(branch), arguments.names("as_derived", as_derived))
    # A preset that computes its own statistics hands them out through the chain, which is then refused only in use.
    if chain._refusal and not any(isinstance(step.transform, OctoNormalize) for step in chain._steps):
        raise ConfigError(chain._refusal)
    return chain


def _observed_keys(branch: Branch, example: Flat) -> dict[str, Observed]:
    found: dict[str, Observed] = {}
    for step in branch.steps:
        for bound in step.readers:
            for observed in observed_keys(bound, branch.dataset, example["origin/episode"], example["origin/step"]):
                if found.setdefault(observed.key, observed) is not observed:
                    raise ConfigError(
                        f"Two readers give the key {observed.key!r}. To serve, give one of them another key."
                    )
    return found


def _windows_of(branch: Branch) -> dict[str, tuple[float, ...]]:
    source = branch.dataset.source
    windows = {}
    for step in branch.steps:
        for bound in step.readers:
            if source.fps and isinstance(bound.reader, Chunk) and bound.reader.at is None:
                offsets = np.array(bound.reader._offsets_in(source)) / source.fps
                windows[bound.reader.key] = tuple(np.round(offsets, 9).tolist())
    return windows


def _examples(pipeline: Pipeline, number: int) -> list[Flat]:
    """A few samples as they are before any transform, with blank images."""
    branch = pipeline.branches[number]
    if not branch.reading:
        raise ConfigError("This chain reads nothing, so there is nothing to serve.")
    as_read = functools.partial(_as_read, pipeline, number)
    examples = [branch.dataset.first_readable(as_read)]
    # Blank images are large and all alike, so the examples share them.
    images: Flat = {}
    for step in branch.steps:
        for bound in step.readers:
            images |= {key: examples[0][key] for key, spec in bound.spec.items() if spec.field.kind == "image"}
    for sample in branch.dataset.some_samples(_EXAMPLES)[:, None]:
        with contextlib.suppress(DatasetError):  # One example is needed. The others may be damaged.
            examples.append(as_read(sample) | images)
    return examples


def _as_read(pipeline: Pipeline, number: int, sample: np.ndarray) -> Flat:
    """The keys that all readers give for the sample of this number."""
    first, *later = [step for step in pipeline.branches[number].steps if step.readers]
    example = pipeline.blank_samples_after(first, number, sample)
    for step in later:
        batch = pipeline.blank_samples_after(step, number, sample)
        example |= {key: batch[key] for bound in step.readers for key in bound.spec}
    return example


class ServingChain:
    """The transforms of a training config without its dataset, as `gr.serving` returns them.

    It can be pickled, and threads may share it. Printing it lists what an observation must have.

    Example:
        ```python
        import pickle

        config = gr.configs.chunks("data/bridge", {"observation/state": 0, "action": range(4)})
        chain = pickle.loads(pickle.dumps(gr.serving(config)))
        ```
    """

    _fps: float | None = None
    _windows: Mapping[str, tuple[float, ...]] = {}
    _refusal = ""  # Why the chain cannot serve at all.
    _refusals: Mapping[str, str] = {}  # For some keys, why an observation must not have them.

    def __init__(
        self, steps: list[Step], observed: dict[str, Observed], examples: list[Flat], spec: Spec, actions: Any
    ) -> None:
        flow = Flow(steps, examples, [key for key, each in observed.items() if each.spec.field.kind == "image"])
        for depth in (step.transform for step in steps if isinstance(step.transform, AsDepth)):
            observed[depth.key] = dataclasses.replace(observed[depth.key], has_any_size=depth.size is not None)
        self._steps, self._placeholders = steps, examples[0]
        self._spec = {key: spec[key] for key in flow.batches[-1] if key in spec}
        # Keys that the loader gives, such as `origin/step`, count as observed too. `origin/dataset` and `valid` do not,
        # because their values are known.
        others = [key for key in examples[0] if key not in observed and key not in ("origin/dataset", "valid")]
        self._observed = observed | {key: Observed(key, spec[key]) for key in others if key in spec}
        data = [key for key, each in self._observed.items() if each.real is None]
        self._sources: dict[str, set[str]] = {key: set() for key in self._spec}
        for key in data:
            for made in flow.keys_made_from(key) & self._sources.keys():
                self._sources[made].add(key)
        chosen = self._actions(actions)
        self._observed |= {key: dataclasses.replace(self._observed[key], is_sensed=False) for key in chosen}
        self._required = self._required_keys(chosen)
        self._predicted = {key for key in data if key not in self._required or self._observed[key].is_later}
        flow.note_kept_keys([key for key in self._predicted if self._observed[key].spec.field.kind == "array"])
        flow.check_random_steps(chosen)
        prediction = flow.require_inverses(chosen)
        self._references = flow.keys_needed_to_undo(prediction, set(data) - chosen)
        self._action_keys = sorted(prediction)
        self._warn_once = WarnOnce()
        self._read_actions = chosen

    def _note_replaced(self, stages_of_key: dict[str, list[ByFormula]], accepted: Sequence[str]) -> None:
        """A replaced key that a robot is sure to use rules the chain out. Any other does if an observation has it."""
        if strays := [key for key in accepted if key not in self._observed]:
            raise ConfigError(f"as_derived must be keys that readers give. {unknown('key', strays[0], self._observed)}")
        used = set().union(*self._sources.values(), self._references) - set(accepted)
        keys = used & replaced.without_harmless(stages_of_key, self._read_actions).keys()
        texts = {key for key in keys if self._observed[key].spec.field.kind == "text"}
        if sure := keys & (self._required | self._references | self._read_actions | texts):
            self._refusal = replaced.refusal(stages_of_key, sure, accepted)
        self._refusals = {key: replaced.refusal(stages_of_key, [key], accepted) for key in keys}

    def _actions(self, given: Any) -> set[str]:
        if given is not None:
            if strays := [key for key in arguments.names("actions", given) if key not in self._observed]:
                raise ConfigError(
                    f"actions must be keys that readers give. {unknown('key', strays[0], self._observed)}"
                )
            return set(arguments.as_tuple(given))
        # A key also counts if a transform gives it an action's name.
        renamed = (sources for key, sources in self._sources.items() if names_an_action(key) and key not in self._masks)
        return {key for key, each in self._observed.items() if each.is_action} | {
            key
            for sources in renamed
            for key in sources
            if not any(self._observed[each].is_action for each in sources)
            and (len(sources) == 1 or self._observed[key].is_later)
        }

    @property
    def _masks(self) -> set[str]:
        return {mask.key for each in self._spec.values() for mask in each.masks}

    @property
    def _prompts(self) -> set[str]:
        """The texts that may be missing, although a transform makes numbers from them, such as tokens."""
        numbers = (sources for key, sources in self._sources.items() if self._spec[key].field.kind != "text")
        return {key for key in set().union(*numbers) - self._required if self._observed[key].spec.field.kind == "text"}

    def _required_keys(self, actions: set[str]) -> set[str]:
        """The cameras and vectors that reach the model, and whatever a transform combines them with."""
        unknowable = actions | {key for key, each in self._observed.items() if each.is_later and not each.is_sensed}
        inputs = [sources for sources in self._sources.values() if not sources & unknowable]
        return set().union(*(sources for sources in inputs if any(self._observed[key].is_sensed for key in sources)))

    @property
    def stats(self) -> dict[str, Stats]:
        """The statistics that the chain normalises with, by key, as `gr.save_stats` takes them."""
        scalers = (step.transform for step in self._steps if isinstance(step.transform, Affine))
        return {key: stats for each in scalers for key, stats in each.stats.items()}

    @property
    def fps(self) -> float | None:
        """The steps in a second that the policy was trained at, or None if the dataset has no rate."""
        return self._fps

    @property
    def windows(self) -> dict[str, tuple[float, ...]]:
        """For each of the readers' keys, the seconds from now at which its steps lie. It is empty without a rate."""
        return dict(self._windows)

    def inputs(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        """Resizes and transforms one raw observation as training did, but without augmentation.

        Args:
            observation: A flat or nested dict under the readers' keys, without a batch axis. A key with a window has
                its steps on the first axis, in the window's order. It
                needs every camera and vector that the model sees. Actions, goals, text
                and single numbers may be missing. A missing mask marks every step as real.

        Returns:
            The sample for the model, as a nested dict. Keys that are made from missing ones are left out.

        Example:
            ```python
            chain = gr.serving(gr.configs.chunks("data/bridge", {"observation/image_0": 0}, image_size=(64, 64)))
            inputs = chain.inputs({"observation/image_0": np.zeros((480, 640, 3), np.uint8)})
            assert inputs["observation"]["image_0"].shape == (64, 64, 3)
            ```
        """
        given = self._given(observation, self._required, with_images=True)
        for key in self._prompts - given.keys():
            made = abridged(repr(each) for each, sources in self._sources.items() if key in sources)
            self._warn_once("The observation lacks the text %r, so the inputs lack %s.", key, made, about=[key])
        batch = run_forward(self._steps, self._completed(given))[-1]
        missing = {key for key, sources in self._sources.items() if sources - given.keys()}
        needed = {mask.key for key, each in self._spec.items() if key not in missing for mask in each.masks}
        missing |= self._masks - needed
        return sample_at({key: batch[key] for key in self._spec if key not in missing and not is_own_key(key)}, 0)

    def outputs(self, prediction: Mapping[str, Any], observation: Mapping[str, Any]) -> dict[str, Any]:
        """Turns one prediction into the robot's own units, by undoing every transform in reverse order.

        Args:
            prediction: A flat or nested dict under the batch's keys, without a batch axis, such as `{"actions": ...}`.
            observation: The raw observation that the prediction was made from. It needs only the keys that the actions
                are relative to.

        Returns:
            A nested dict under the readers' keys. Keys that were not targets in training stay as they are.

        Example:
            ```python
            config = gr.configs.chunks("data/bridge", {"action": range(4)})
            config.transforms = (T.PadDimensions("action", 32),)
            assert gr.serving(config).outputs({"action": np.zeros((4, 32))}, {})["action"].shape == (4, 7)
            ```
        """
        values = {key: named_array(key, value).copy()[None] for key, value in _flat("prediction", prediction).items()}
        targets = {key for key in values.keys() - self._masks if self._sources.get(key, set()) & self._predicted}
        targets = {key for key in targets if not is_own_key(key)}
        if not targets:
            raise ConfigError(
                f"The prediction has {abridged(map(repr, values)) or 'no keys'}, and none of them is a target in "
                f"training. The actions are {abridged(map(repr, self._action_keys)) or 'not known: pass actions='}."
            )
        for key in targets:
            self._check_prediction(key, values[key][0, ...])
            if values[key].dtype.name in ("float16", "bfloat16"):  # These are too coarse to add a position to.
                values[key] = values[key].astype(np.float32)
        batches = run_forward(self._steps, self._completed(self._given(observation, self._references, False)))
        undone = run_backward(self._steps, {key: values.pop(key) for key in sorted(targets)}, batches)
        return sample_at(values | undone, 0)

    def _check_prediction(self, key: str, value: np.ndarray) -> None:
        """A model may predict fewer steps than it was trained on, but no other dimensions."""
        spec = self._spec[key]
        has_shape = value.ndim <= len(spec.shape) and (not spec.field.shape or value.shape[-1:] == spec.shape[-1:])
        if not has_shape or value.dtype.hasobject != spec.dtype.hasobject:
            raise ConfigError(
                f"The prediction's {key!r} is {show(value.shape, value.dtype)}, and in training it is {spec}. Give one "
                "sample, without a batch axis."
            )

    def _given(self, observation: Any, required: set[str], with_images: bool) -> Flat:
        if self._refusal:
            raise ConfigError(self._refusal)
        flat = _flat("observation", observation)
        if missing := sorted(required - flat.keys()):
            shown = abridged((f"{key!r} ({self._observed[key].spec})" for key in missing), 12)
            raise ConfigError(f"The observation lacks {shown}. It has {abridged(map(repr, flat), 12) or 'no keys'}.")
        if refused := sorted(flat.keys() & self._refusals.keys()):
            raise ConfigError(self._refusals[refused[0]])
        for key in flat.keys() - self._observed.keys():
            if not is_own_key(key):
                self._note_unused(key, flat, with_images)
        return {
            key: each.prepared(flat[key])
            for key, each in self._observed.items()
            if key in flat and (with_images or key in required or each.spec.field.kind != "image")
        }

    def _note_unused(self, key: str, observation: Flat, is_for_inputs: bool) -> None:
        """A misspelt prompt or mask would change what the model gets, so that is an error. Other keys do no harm."""
        usable = [name for name, observed in self._observed.items() if not is_own_key(name) and not observed.is_action]
        meant = []
        if is_for_inputs and isinstance(observation[key], str | bytes):
            meant = sorted(self._prompts - observation.keys())
        elif is_for_inputs and any(word in key for word in ("mask", "pad")):
            masks = [name for name in usable if self._observed[name].real is not None]
            closest = difflib.get_close_matches(key, masks, n=1, cutoff=0.8)
            meant = [name for name in closest if name not in observation]
        if meant:
            raise ConfigError(
                f"The observation has {key!r}, which is not used, and lacks {meant[0]!r}. Give it under that key, or "
                "leave it out."
            )
        self._warn_once("The observation has a key that is not used. %s", unknown("key", key, usable), about=[key])

    def _completed(self, given: Flat) -> Flat:
        """Adds placeholders for the missing keys, so that every transform gets the keys that it got in training."""
        masks = {
            key: np.full((1, *each.spec.shape), each.real)
            for key, each in self._observed.items()
            if each.real is not None
        }
        for key, value in given.items():
            spec = self._observed[key].spec
            for mask in spec.masks:
                if spec.steps and mask.over == "time":  # A window may have been cut short.
                    masks[mask.key] = masks[mask.key][:, : value.shape[1]]
        return self._placeholders | masks | given

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(vars(self))  # Plain pickle refuses a lambda among the transforms.

    def __setstate__(self, state: bytes) -> None:
        try:
            vars(self).update(pickle.loads(state))
        except ModuleNotFoundError as error:
            raise ConfigError(
                f"This serving chain uses code from the module {error.name!r}, which a pickle holds only by name. "
                "Install or copy that module to this machine."
            ) from error

    def __repr__(self) -> str:
        keys = sorted(self._required | self._references | self._prompts)
        needs = ", ".join(f"{key} {self._observed[key].spec}" for key in keys)
        rate = f", at {self._fps:g} steps a second" if self._fps else ""
        return f"<Serving chain from {needs or 'nothing'} to {', '.join(self._action_keys) or 'no actions'}{rate}>"


def _flat(name: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ConfigError(f"The {name} must be a dict of arrays by key, not a {type(given).__name__}.")
    return flatten(given)
