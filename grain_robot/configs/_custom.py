"""The preset that has no recipe of its own."""

from collections.abc import Callable, Sequence

from ml_collections import ConfigDict

from grain_robot.configs._settings import Preset, make_config, register
from grain_robot.recipes import Recipe
from grain_robot.sources import EpisodeSource
from grain_robot.sources.opening import DatasetPath
from grain_robot.storage.location import PathLike


def custom(
    path: DatasetPath,
    recipe: Recipe | Callable[[EpisodeSource], Recipe],
    *,
    split: str | None = None,
    episodes: Sequence[int] | PathLike | None = None,
) -> ConfigDict:
    """The samples that your own recipe cuts from any dataset. It mixes like any other config.

    Args:
        path: A dataset's path or URL, or a source.
        recipe: A `gr.recipes.Recipe`, or a function that makes one from the opened source.
        split: A split's name, or a slice such as `train[:95%]`.
        episodes: The episodes to keep, or a JSON file that lists them.

    Example:
        gr.configs.custom(path, R.Recipe(readers=[R.Chunk("state"), R.Chunk("next_state", "state", window=1)]))
    """
    return make_config("custom", locals())


register(Preset(custom, lambda config, source: Recipe()))
