"""The general preset: any fields of any source, in any windows."""

from collections.abc import Mapping, Sequence

from ml_collections import ConfigDict

from grain_robot import arguments
from grain_robot.configs._settings import Preset, make_config, register
from grain_robot.configs._sized import ImageSize, Sized, image_sizes
from grain_robot.errors import ConfigError
from grain_robot.formats.opening import DatasetPath
from grain_robot.readers.seconds import Seconds
from grain_robot.readers.window import Window
from grain_robot.recipes import Chunk, Recipe
from grain_robot.sources.base import EpisodeSource
from grain_robot.storage.location import PathLike


def chunks(
    path: DatasetPath,
    windows: Mapping[str, int | Sequence[float] | Window | Seconds],
    split: str | None = None,
    episodes: Sequence[int] | PathLike | None = None,
    image_size: ImageSize = None,
) -> ConfigDict:
    """Cuts a sample at every step of any dataset, with a window of steps from each of some fields.

    No other field is read. A field with a time axis also gets `masks/<field>`, which is True on the real steps.

    Args:
        path: The dataset's path or URL, or a source from `gr.open_source`.
        windows: For each field to read, a list of offsets from the anchor, in steps, or a `gr.transforms.Window` or
            `Seconds`. Past the ends of the episode, its first or last step repeats. A single offset gives no time axis.
        split: The name of a split, or a slice such as `train[:95%]`. None is `train` if the dataset has splits, and
            otherwise all episodes.
        episodes: The numbers of the episodes to keep, or a JSON file that lists them. None keeps all.
        image_size: The (height, width) to resize images to, keeping their aspect and padding with black. A dict gives
            each camera its own size. None keeps the stored size.

    Returns:
        A locked config for `gr.make_loader`, which holds these arguments and settings such as `batch_size`.

    Example:
        ```python
        windows = {"observation/image_0": [-1, 0], "action": range(16), "language_instruction": 0}
        batch = gr.make_loader(gr.configs.chunks("data/bridge", windows)).batch(0)
        assert batch["action"].shape == (32, 16, 7)
        ```
    """
    return make_config("chunks", locals())


def _recipe(config: ConfigDict, source: EpisodeSource) -> Recipe:
    windows = arguments.mapping("windows", config.windows)
    if not windows and not config.readers:
        raise ConfigError(f"windows is empty. {source.source_info.name} has the fields {list(source.fields)}.")
    readers = []
    sizes = image_sizes(config, windows)
    for name, window in windows.items():
        try:
            window = window if isinstance(window, Window | Seconds) else Window(window)
        except ConfigError as error:
            raise ConfigError(f"windows[{name!r}]: {error}") from error
        readers.append(Sized(Chunk(name, window=window), sizes[name]))
    return Recipe(readers=readers)


register(Preset(chunks, _recipe))
