"""A config's transforms for one observation on a robot, and their inverses for one prediction."""

import dataclasses
import difflib
import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from grain_robot import arguments
from grain_robot.batch.affine import Affine
from grain_robot.batch.stats import Stats
from grain_robot.configs._open_x.stages import AsDepth
from grain_robot.core.spec import Spec, is_own_key, show
from grain_robot.core.tree import Flat, flatten, sample_at
from grain_robot.episodes.derive import ByFormula
from grain_robot.errors import ConfigError, abridged, unknown
from grain_robot.inference import replaced
from grain_robot.inference.flow import Flow
from grain_robot.inference.observed import Observed, named_array, names_an_action
from grain_robot.inference.steps import Step, run_backward, run_forward
from grain_robot.warn_once import WarnOnce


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

    def __init__(
        self,
        steps: list[Step],
        observed: dict[str, Observed],
        examples: list[Flat],
        spec: Spec,
        actions: Any,
        fps: float | None,
        windows: Mapping[str, tuple[float, ...]],
    ) -> None:
        self._fps = fps
        self._windows = windows
        self._refusal = ""  # Why the chain cannot serve at all.
        self._refusals: Mapping[str, str] = {}  # For some keys, why an observation must not have them.
        cameras = [key for key, read in observed.items() if read.spec.field.kind == "image"]
        flow = Flow(steps, examples, cameras)
        for depth in (step.transform for step in steps if isinstance(step.transform, AsDepth)):
            observed[depth.key] = dataclasses.replace(observed[depth.key], has_any_size=depth.size is not None)
        self._steps = steps
        self._placeholders = examples[0]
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
        actions = {key for key, observed in self._observed.items() if observed.is_action}
        renamed: set[str] = set()  # A key also counts if a transform gives it an action's name.
        for made, sources in self._sources.items():
            if names_an_action(made) and made not in self._masks and not sources & actions:
                renamed.update(key for key in sources if len(sources) == 1 or self._observed[key].is_later)
        return actions | renamed

    @property
    def _masks(self) -> set[str]:
        return self._masks_of(self._spec)

    def _masks_of(self, keys: Iterable[str]) -> set[str]:
        masks: set[str] = set()
        for key in keys:
            masks.update(mask.key for mask in self._spec[key].masks)
        return masks

    @property
    def _prompts(self) -> set[str]:
        """The texts that may be missing, although a transform makes numbers from them, such as tokens."""
        numbers = (sources for key, sources in self._sources.items() if self._spec[key].field.kind != "text")
        return (self._texts & set().union(*numbers)) - self._required

    @property
    def _texts(self) -> set[str]:
        """Those that reach the model in any form."""
        return {key for key in set().union(*self._sources.values()) if self._observed[key].spec.field.kind == "text"}

    def _required_keys(self, actions: set[str]) -> set[str]:
        """The cameras and vectors that reach the model, and whatever a transform combines them with."""
        sensed = {key for key, observed in self._observed.items() if observed.is_sensed}
        later = {key for key, observed in self._observed.items() if observed.is_later}
        unknowable = actions | (later - sensed)
        required: set[str] = set()
        for sources in self._sources.values():
            if sources & sensed and not sources & unknowable:
                required |= sources
        return required

    @property
    def stats(self) -> dict[str, Stats]:
        """The statistics that the chain normalises with, by key, as `gr.save_stats` takes them."""
        stats: dict[str, Stats] = {}
        for step in self._steps:
            if isinstance(step.transform, Affine):
                stats.update(step.transform.stats)
        return stats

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
                its steps on the first axis, in the window's order. It needs every camera and vector that the model
                sees. Actions, goals, text and single numbers may be missing. A missing mask marks every step as real.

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
        missing |= self._masks - self._masks_of(self._spec.keys() - missing)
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
        given = {}
        for key, observed in self._observed.items():
            is_wanted = with_images or key in required or observed.spec.field.kind != "image"
            if key in flat and is_wanted:
                given[key] = observed.prepared(flat[key])
        return given

    def _note_unused(self, key: str, observation: Flat, is_for_inputs: bool) -> None:
        """A misspelt prompt or mask would change what the model gets, so that is an error. Other keys do no harm."""
        usable = [name for name, observed in self._observed.items() if not is_own_key(name) and not observed.is_action]
        meant = []
        if is_for_inputs and isinstance(observation[key], str | bytes):
            has_no_text = self._texts.isdisjoint(observation)
            meant = sorted(self._texts if has_no_text else self._prompts - observation.keys())
        elif is_for_inputs and any(word in key for word in ("mask", "pad")):
            masks = [name for name in usable if self._observed[name].real is not None]
            closest = difflib.get_close_matches(key, masks, n=1, cutoff=0.8)
            meant = [name for name in closest if name not in observation]
        if meant:
            raise ConfigError(
                f"The observation has {key!r}, which is not used, and lacks {' or '.join(map(repr, meant))}. Give it "
                "under that key, or leave it out."
            )
        self._warn_once("The observation has a key that is not used. %s", unknown("key", key, usable), about=[key])

    def _completed(self, given: Flat) -> Flat:
        """Adds placeholders for the missing keys, so that every transform gets the keys that it got in training."""
        masks = {}
        for key, observed in self._observed.items():
            if observed.real is not None:
                masks[key] = np.full((1, *observed.spec.shape), observed.real)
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
