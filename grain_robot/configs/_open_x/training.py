"""The episodes that statistics and balanced weights count."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from grain_robot.configs._open_x.corrections import corrects_all
from grain_robot.configs._open_x.finding import octo_episodes, octo_split
from grain_robot.configs._settings import added_recipe
from grain_robot.episodes.splits import Split
from grain_robot.errors import ConfigError
from grain_robot.order.edits import Edits
from grain_robot.pipeline.dataset import Dataset
from grain_robot.recipes import Filter, Recipe
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.splits import episodes_of_split
from grain_robot.sources.views import SourceView


def counted_episodes(config: ConfigDict, whole: EpisodeSource, own: Recipe) -> np.ndarray:
    """Their numbers among all splits: those that training draws from at its start, or as in Octo, all.

    A config of held-out episodes gets those of the training config that goes with it. `own` is the entry's recipe.
    """
    if not corrects_all(config):
        _refuse_refresh(config, whole)
        return np.arange(len(whole.episode_lengths))
    chosen = octo_episodes(whole, config.split)
    others = _training_beside(whole, chosen)
    if others is None:
        dataset = Dataset.open(octo_split(whole, config.split), config.episodes, config.edits)
        return chosen[_kept(config, dataset, own)]
    try:
        return others[_kept(config, Dataset.open(SourceView(whole, others)), own)]
    except ConfigError as error:
        raise ConfigError(
            f"The split {config.split!r} is normalised and weighted by the training episodes, on which its filters "
            f"fail. Give it the training run's `stats`, and in a mixture set balance=False. {error}"
        ) from error


def _refuse_refresh(config: ConfigDict, whole: EpisodeSource) -> None:
    """Octo's statistics count every episode, so new ones would change the batches that the run has had."""
    if not config.edits:
        return
    count = len(octo_episodes(whole, config.split))
    history = Edits.checked(config.edits, config.name, count).history
    if history is not None and history.start != count:
        raise ConfigError(
            f"{config.name} has new episodes, which with corrected={config.corrected!r} would change its statistics. "
            "Give it the run's `stats`."
        )


def _training_beside(whole: EpisodeSource, chosen: np.ndarray) -> np.ndarray | None:
    """The training episodes, if the chosen ones are held out: another split, or a minor slice from later in `train`."""
    if "train" not in whole.source_info.splits:
        return None
    stored = episodes_of_split(whole, "train")
    is_chosen = np.isin(stored, chosen)
    if not is_chosen.any():
        return octo_episodes(whole, "train")
    if not is_chosen[0] and 2 * is_chosen.sum() <= len(stored) + 1:
        return stored[~is_chosen]
    return None


def _kept(config: ConfigDict, dataset: Dataset, own: Recipe) -> np.ndarray:
    """The dataset's episodes that the filters leave a sample of, and that were there before any growth."""
    settings = Recipe(derived=config.derived, filters=config.filters)
    dataset = dataset.derived(settings.derived)
    recipe = own + added_recipe(config, dataset.source)
    filters = _for_training([*recipe.filters, *settings.filters])
    if filters:
        dataset = dataset.derived(recipe.derived)
    for stage in filters:
        dataset = dataset.filtered(stage)
    kept = np.union1d(dataset.anchors.distinct_episodes(), np.array(dataset.lost, np.int64))
    if dataset.edits.growths:
        _, first_count = dataset.edits.growths[0]
        kept = kept[kept < first_count]
    return kept


def _for_training(filters: Sequence[Filter]) -> list[Filter]:
    return [dataclasses.replace(stage, part="train") if isinstance(stage, Split) else stage for stage in filters]
