"""Each step's task, and the table of tasks that LeRobot's rows point into."""

import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from grain_robot.core.field import objects
from grain_robot.errors import DatasetError, abridged
from grain_robot.formats.lerobot.schema import text_name_of
from grain_robot.sources.base import EpisodeSource

_log = logging.getLogger("grain_robot")
_NAMES = ("task", "prompt", "language_instruction", "natural_language_instruction", "instruction")
_LAST_WORD = re.compile(r"(?:.*[/.])??(\w+)(?:\.data)?")  # A ROS message holds its text in `data`.


class Tasks:
    """Tasks are numbered as they first appear. Those of a LeRobot dataset keep their order."""

    def __init__(
        self, source: EpisodeSource, metadata: Iterable[Mapping[str, Any]], is_lerobot: bool, fallback: str
    ) -> None:
        """`fallback` is the task of the steps that have no text."""
        self._source = source
        self._fallback = fallback
        texts = [name for name, field in source.fields.items() if field.kind == "text" and field.shape in ((), (1,))]
        self._field = _named_as_task(texts)
        keys: set[str] = set()
        for entries in metadata:
            keys.update(key for key, value in entries.items() if isinstance(value, str | bytes))
        self._key = _named_as_task(keys)  # Of the metadata. It is used if no field holds the task.
        # For each field that points into the source's own table, the field with its text.
        self.codes = _codes_of(source) if is_lerobot else {}
        self._has_old_numbers = is_lerobot and "task_index" in source.fields
        self._ranks: dict[str, float] = {}
        self._numbers: dict[str, int] = {}

    @property
    def covered(self) -> list[str]:
        """The fields that need no column, as the table holds their text."""
        return [*self.codes.values(), *(["task"] if self._field == "task" else [])]

    @property
    def table(self) -> list[str]:
        return list(self._numbers)

    def of_episode(self, episode: int) -> np.ndarray:
        """The text of each step."""
        rows = self._source._rows_of_episode(episode)
        if self._field is not None:
            texts = self._source._read_by_column(self._field, rows).ravel()
        else:
            text = self._source.episode_metadata(episode).get(self._key) if self._key else None
            texts = objects([text if isinstance(text, str | bytes) else ""] * len(rows))
        texts = as_text(texts, f"{self._source._label_of_episode(episode)}: its task")
        return np.where(texts == "", self._fallback, texts)

    def note(self, episode: int) -> np.ndarray:
        """Takes an episode's texts into the table, and returns its steps' tasks."""
        rows = self._source._rows_of_episode(episode)
        tasks = self.of_episode(episode)
        old = self._source._read_by_column("task_index", rows) if self._has_old_numbers else np.full(len(rows), np.inf)
        pairs = [(tasks, old)]
        for code, text in self.codes.items():
            pairs.append((self._source._read_by_column(text, rows), self._source._read_by_column(code, rows)))
        for texts, ranks in pairs:
            self._ranks.update(zip(texts.tolist(), ranks.ravel().tolist(), strict=True))
        return tasks

    def finish(self) -> None:
        """Numbers the tasks, once every episode has been noted."""
        self._numbers = {text: number for number, text in enumerate(sorted(self._ranks, key=self._ranks.__getitem__))}
        if self.table == [""]:
            texts = [name for name, field in self._source.fields.items() if field.kind == "text"]
            other_way = f", or derive a field 'task' from {abridged(texts)}" if texts else ""
            name = self._source.source_info.name
            _log.warning("%s has no task text, so every task is empty. Give one with task=%s.", name, other_way)

    def numbers(self, texts: np.ndarray) -> np.ndarray:
        return np.array([self._numbers[text] for text in texts.tolist()], np.int64)


def as_text(values: np.ndarray, owner: str) -> np.ndarray:
    """Parquet's text is UTF-8. Any other is refused."""
    try:
        texts = {value: value.decode() if isinstance(value, bytes) else str(value) for value in set(values.tolist())}
        "".join(texts.values()).encode()
    except UnicodeError as error:
        raise DatasetError(
            f"{owner} is not UTF-8, which LeRobot cannot hold. Replace it with gr.transforms.Derive, or leave it out."
        ) from error
    return objects([texts[value] for value in values.tolist()])


def _named_as_task(names: Iterable[str]) -> str | None:
    """The one with the likeliest name. Of two with the same, it is the one that lies in fewer groups."""
    ranked = []
    for name in names:
        match = _LAST_WORD.fullmatch(name)
        if match and match[1] in _NAMES:
            ranked.append((_NAMES.index(match[1]), len(name), name))
    return min(ranked)[-1] if ranked else None


def _codes_of(source: EpisodeSource) -> dict[str, str]:
    codes = {}
    for name in source.fields:
        text = text_name_of(name)
        if text and text in source.source_info.named_only and source.fields[text].kind == "text":
            codes[name] = text
    return codes
