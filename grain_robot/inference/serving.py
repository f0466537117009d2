"""`serving`: takes from a config what it does to a sample, for use on a robot."""

import contextlib
import functools
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from grain_robot import arguments
from grain_robot.configs._open_x.stages import OctoNormalize
from grain_robot.core.tree import Flat
from grain_robot.errors import ConfigError, DatasetError, abridged, with_advice
from grain_robot.inference import replaced
from grain_robot.inference.chain import ServingChain
from grain_robot.inference.observed import Observed, observed_keys
from grain_robot.inference.steps import steps_of
from grain_robot.loading.build import build_pipeline
from grain_robot.pipeline.branch import Branch
from grain_robot.pipeline.pipeline import Pipeline
from grain_robot.readers.chunk import Chunk

_EXAMPLES = 24


def serving(
    config: ConfigDict,
    dataset: str | int | None = None,
    *,
    actions: Sequence[str] | None = None,
    as_derived: Sequence[str] = (),
) -> ServingChain:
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
    observed = _observed_keys(branch, examples[0])
    fps = branch.dataset.source.fps
    chain = ServingChain(steps, observed, examples, pipeline.spec, actions, fps, _windows_of(branch))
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
        raise ConfigError("This config reads nothing, so there is nothing to serve.")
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
        for bound in step.readers:
            example |= {key: batch[key] for key in bound.spec}
    return example
