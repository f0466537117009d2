"""The general preset: any fields of any source, in any windows."""

from collections.abc import Mapping, Sequence

from ml_collections import ConfigDict

from grain_robot import arguments
from grain_robot.configs._settings import Preset, make_config, register
from grain_robot.configs._sized import ImageSize, Sized, image_sizes
from grain_robot.errors import ConfigError
from grain_robot.readers.window import Window
from grain_robot.recipes import Chunk, Recipe
from grain_robot.sources import access
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.opening import DatasetPath
from grain_robot.storage.location import PathLike


def chunks(
    path: DatasetPath,
    windows: Mapping[str, int | Sequence[float] | Window],
    split: str | None = None,
    episodes: Sequence[int] | PathLike | None = None,
    image_size: ImageSize = None,
) -> ConfigDict:
    """A sample at every step, holding the fields in `windows`. No other field is read.

    Args:
        path: A dataset's path or URL, or a source.
        windows: Each field's step offsets (edges repeat), one offset (no time axis), or a `gr.transforms.Window`.
        split: A split's name, or a slice such as `train[:95%]`.
        episodes: The episodes to keep, or a JSON file that lists them.
        image_size: Resizes images to (height, width), with padding. A dict gives each camera its own size.

    Example:
        gr.configs.chunks(path, {"observation/image_0": [-1, 0], "action": range(16), "language_instruction": 0})
    """
    return make_config("chunks", locals())


def _recipe(config: ConfigDict, source: EpisodeSource) -> Recipe:
    windows = arguments.mapping("windows", config.windows)
    if not windows:
        raise ConfigError(f"windows is empty. {access.name_of(source)} has the fields {list(source.fields)}.")
    readers, sizes = [], image_sizes(config, windows)
    for name, window in windows.items():
        try:
            window = window if isinstance(window, Window) else Window(window)
        except ConfigError as error:
            raise ConfigError(f"windows[{name!r}]: {error}") from error
        readers.append(Sized(Chunk(name, window=window), sizes[name]))
    return Recipe(readers=readers)


register(Preset(chunks, _recipe))
