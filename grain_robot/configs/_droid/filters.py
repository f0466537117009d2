"""How openpi names DROID's episodes, and its choice of the successful ones."""

import dataclasses

import numpy as np

from grain_robot.episodes.steps import OPENPI_NAMES
from grain_robot.recipes import Anchors, Filter
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.labels.names import metadata_values


def recording_names(source: EpisodeSource) -> np.ndarray:
    """openpi's name for each episode."""
    folders, files = (metadata_values(source, key) for key in OPENPI_NAMES)
    return np.array([f"{folder}--{file}" for folder, file in zip(folders, files, strict=True)], object)


@dataclasses.dataclass(frozen=True)
class Contains(Filter):
    """Keeps the episodes whose metadata contains a word, under one key."""

    key: str
    word: str

    def keep(self, anchors: Anchors, source: EpisodeSource) -> Anchors:
        texts = metadata_values(source, self.key)
        return anchors.in_episodes([episode for episode, text in enumerate(texts) if self.word in (text or "")])

    def _label(self) -> str:
        return f"{self.word!r} in {self.key}"
