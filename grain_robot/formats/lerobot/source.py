"""The source over a LeRobot dataset's parquet tables and videos."""

import contextlib
import functools
import logging
from typing import Any

import numpy as np

from grain_robot.core.rows import expand, starts_of
from grain_robot.errors import DamagedRowError
from grain_robot.formats.lerobot import columns
from grain_robot.formats.lerobot.dimensions import dimension_names
from grain_robot.formats.lerobot.episode_facts import episode_facts
from grain_robot.formats.lerobot.meta import Meta
from grain_robot.formats.lerobot.rows import Rows
from grain_robot.formats.lerobot.schema import Schema
from grain_robot.formats.lerobot.scores import score_column, score_names
from grain_robot.formats.lerobot.stills import StillColumn
from grain_robot.formats.lerobot.tables import Tables
from grain_robot.formats.lerobot.video_column import LeRobotVideoColumn
from grain_robot.formats.reopening import reopen
from grain_robot.sources.column import Column
from grain_robot.sources.composed import StoredSource
from grain_robot.sources.info import AboutTheDataset
from grain_robot.sources.lasting_ids import Facts
from grain_robot.storage.location import Location

_log = logging.getLogger("grain_robot")


class LeRobotSource(StoredSource):
    def __init__(self, root: Location, is_quiet: bool = False, share: float = 1, wanted_episode: int = 0) -> None:
        """`share` is passed to `Snapshot`. On the Hub, the fields' types are read from `wanted_episode`'s file."""
        meta = Meta(root, share)
        tables = Tables(meta)
        lost = tables.lost_episodes()
        schema = Schema(meta)
        schema.add_columns(tables, wanted_episode)
        schema.add_texts_of_codes()
        videos = [name for name, feature in meta.features.items() if feature["dtype"] == "video"]
        for name in videos:
            schema.add_camera(name, self._timestamps)
        self._root = root
        self._share = share
        self._meta = meta
        self._schema = schema
        is_declared = "task_index" in meta.features
        if "task_index" in schema.fields and is_declared:
            meta.require_tasks()
        self._has_task_index = "task_index" in schema.fields and (is_declared or bool(meta.tasks))
        fields = {"frame_index": columns.INTEGER}
        if self._has_task_index or any(record.get("tasks") for record in meta.episodes):
            fields["task"] = columns.TEXT
        super().__init__(fields | schema.fields, meta.lengths, meta.fps, str(root))
        self._dataset = Rows(meta, tables)
        absent = {name: entry for name, entry in schema.absent.items() if name not in self._fields}
        missing = {name: camera.missing_files() for name, camera in schema.cameras.items()}
        if "task" in fields and not self._has_task_index and "task" not in schema.fields:
            missing["task"] = meta.unclear_tasks()
        self._set_info(
            format="LeRobot",
            remote=meta.snapshot.is_ranged,
            splits={name: [episodes] for name, episodes in self._meta.splits().items()},
            videos=frozenset(videos),
            absent=absent,
            lost=lost,
            unsupported=frozenset(schema.unsupported & absent.keys()),
            named_only=schema.named_only(),
            dimension_names=dimension_names(self._meta, self._fields),
            missing=missing,
        )
        if not is_quiet:
            left_out = [f"{absent[name][1]} It is left out." for name in sorted(self.source_info.unsupported)]
            for line in [*self._meta.disagreements(), *left_out]:
                _log.warning("%s", line)

    @functools.cached_property
    def _identity(self) -> str:  # type: ignore[override]
        return self._meta.snapshot.digest()

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (str(self._root), self._identity, LeRobotSource, self._root, True, self._share)

    def _make_column(self, name: str) -> Column:
        schema = self._schema
        field = self._fields[name]
        if name in schema.cameras:
            return LeRobotVideoColumn(self._dataset, schema, name, self._episode_timestamps)
        if field.kind == "image":
            return StillColumn(self._dataset, name, field, schema.codecs[name])
        if name in schema.messages:
            return columns.MessageColumn(self._dataset, *schema.messages[name])
        if name in schema.codes:
            return columns.IndexedTasks(self._dataset, functools.partial(self._read_by_column, schema.codes[name]))
        if name in schema.fields:
            return columns.TableColumn(self._dataset, name, field)
        if name == "frame_index":
            return columns.CountedSteps(self._dataset)
        if self._has_task_index:
            return columns.IndexedTasks(self._dataset, functools.partial(self._read_by_column, "task_index"))
        return columns.ListedTasks(self._dataset, self.source_info.missing["task"])

    def _episode_timestamps(self, episodes: np.ndarray) -> list[np.ndarray]:
        lengths = self._lengths[episodes]
        rows = expand(self._starts[episodes], lengths)
        if "timestamp" in self._fields and self._fields["timestamp"].dtype.kind in "fiu" and len(rows):
            seconds = self._read_by_column("timestamp", rows).reshape(len(rows), -1)[:, 0].astype(np.float64)
        else:
            seconds = (rows - np.repeat(self._starts[episodes], lengths)) / self._meta.fps
        return np.split(seconds, starts_of(lengths)[1:-1])

    def _timestamps(self, episodes: np.ndarray) -> list[np.ndarray | None]:
        """Each episode's timestamps. Damaged rows give None, so that the video's other episodes stay readable."""
        try:
            return list(self._episode_timestamps(episodes))
        except DamagedRowError as error:
            if not error.permanent:
                raise
        if len(episodes) == 1:
            return [None]
        return [self._timestamps(alone)[0] for alone in episodes[:, None]]

    def _make_side_column(self, name: str) -> Column | None:
        return super()._make_side_column(name) or score_column(self._meta, str(name))

    def _side_names(self) -> list[str]:
        return [*super()._side_names(), *score_names(self._meta)]

    def _check(self, episode: int) -> list[str]:
        notes: list[str] = list(map(AboutTheDataset, self._meta.disagreements())) if episode == 0 else []
        for camera in self._schema.cameras.values():
            with contextlib.suppress(OSError, ValueError):  # Reading the camera reports that.
                notes += camera.notes(episode)
        return notes

    def _episode_facts(self) -> list[Facts]:
        return episode_facts(self._meta, self._usual_fields)

    def episode_metadata(self, episode: int) -> dict[str, Any]:
        record = self._meta.episodes[self._episode_number(episode)]
        return {key: value for key, value in record.items() if "/" not in key and not key.startswith("_")}
