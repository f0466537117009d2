"""ReWiND's recipe for training a progress model."""

from ml_collections import ConfigDict

from grain_robot import arguments, limits
from grain_robot.configs._rewind.clips import SHORTEST_CLIP, ProgressClip
from grain_robot.configs._settings import Preset, make_config, register
from grain_robot.configs._sized import ImageSize, image_sizes
from grain_robot.episodes.filters import Trim
from grain_robot.errors import ConfigError
from grain_robot.order.samplers import ByEpisode
from grain_robot.recipes import Recipe
from grain_robot.sources import access
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.opening import DatasetPath

_PROMPTS = ("task", "language_instruction", "natural_language_instruction", "instruction", "prompt")


def rewind(
    path: DatasetPath,
    camera: str,
    max_length: int = 32,
    random_start: bool = False,
    rewind_probability: float = 0.0,
    mismatch_probability: float = 0.0,
    *,
    prompt: str | None = None,
    draws_per_epoch: int | None = 6400,
    image_size: ImageSize = None,
    split: str | None = None,
) -> ConfigDict:
    """Clips with progress targets: a uniform episode of 3 or more steps, then a uniform end, which is the anchor.

    Gives `video`, `frames` (the steps shown), `progress`, `matched`, and `prompt` where the dataset has one. The draws
    are random whatever `shuffle` is.

    Args:
        path: Any dataset.
        camera: The field to show: images, or embeddings of them.
        max_length: Slots in a clip. A longer clip is evenly subsampled; a shorter one repeats its last frame.
        random_start: Starts at a uniform step at least two before the end, not at the episode's start.
        rewind_probability: The chance that a clip goes on backwards from its end.
        mismatch_probability: The chance that the prompt is another task's, with `progress` 0 and `matched` False.
        prompt: The text field of instructions. None looks for the usual names.
        draws_per_epoch: What `num_epochs` counts. None visits every anchor once, or leaves that to your own sampler.
        image_size: Resizes images to (height, width), with padding. A dict gives each camera its own size.
        split: A split's name, or a slice such as `train[:95%]`.

    Example:
        gr.configs.rewind(path, "observation/image_0", rewind_probability=0.8, mismatch_probability=0.2)
    """
    return make_config("rewind", locals())


def _recipe(config: ConfigDict, source: EpisodeSource) -> Recipe:
    texts = {
        name.rpartition("/")[2]: name
        for name, field in source.fields.items()
        if field.kind == "text" and not field.shape
    }
    prompt = config.prompt or next((texts[name] for name in _PROMPTS if name in texts), None)
    if prompt is not None and (
        access.declared_field(source, prompt).kind,
        access.declared_field(source, prompt).shape,
    ) != ("text", ()):
        raise ConfigError(
            f"prompt must name a field of one text a step, and {prompt!r} is {access.declared_field(source, prompt)}."
        )
    clip = ProgressClip(
        config.camera,
        arguments.integer("max_length", config.max_length, 1, limits.WINDOW_STEPS),
        arguments.flag("random_start", config.random_start),
        arguments.number("rewind_probability", config.rewind_probability, 0, 1),
        image_sizes(config, [config.camera])[config.camera],
        prompt,
        arguments.number("mismatch_probability", config.mismatch_probability, 0, 1),
    )
    draws = config.draws_per_epoch
    sampler = None if draws is None else ByEpisode(arguments.integer("draws_per_epoch", draws, 1))
    return Recipe(filters=[Trim(start=SHORTEST_CLIP - 1)], sampler=sampler, readers=[clip])


register(Preset(rewind, _recipe))
