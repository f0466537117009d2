"""The source over a LeRobot dataset's parquet tables and videos."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from grain_robot import threads
from grain_robot.codecs import images
from grain_robot.core.field import Field, objects
from grain_robot.errors import MALFORMED, DatasetError, describe
from grain_robot.sources import access
from grain_robot.sources.base import DecodingSource
from grain_robot.sources.cache import BlockColumn, memory
from grain_robot.sources.frames import FrameSink
from grain_robot.sources.lerobot import parquet
from grain_robot.sources.lerobot.cameras import Camera
from grain_robot.sources.lerobot.meta import Meta
from grain_robot.sources.rows import block_of, expand, groups, starts_of
from grain_robot.storage import documents
from grain_robot.storage.location import Location

_log = logging.getLogger("grain_robot")
_INTEGER = Field((), np.int64)


def _declared_image(feature: dict[str, Any]) -> Field:
    shape = feature["shape"] if len(feature["shape"]) == 3 else [*feature["shape"], 1, 1, 1][:3]
    height, width, channels = (*shape[1:], shape[0]) if shape[0] in (1, 3) and shape[2] > 4 else shape
    return Field((height or 1, width or 1, channels if channels in (1, 4) else 3), np.uint8, "image")


class LeRobotSource(DecodingSource):
    def __init__(self, root: Location) -> None:
        self._root, self._meta = root, Meta(root)
        super().__init__({}, self._meta.lengths, self._meta.fps, str(root))
        splits = {name: [episodes] for name, episodes in self._meta.splits().items()}
        lost: dict[int, str] = {}
        self._absent: dict[str, tuple[Field, str]] = {}
        self._key = object()
        self._miscounted: dict[int, tuple[Location, str]] = {}
        for line in self._meta.disagreements():
            _log.warning(line)
        # A block is a run of episodes in one data file.
        paths = np.array(self._meta.paths())
        self._block_episodes = np.flatnonzero(np.concatenate([[True], paths[1:] != paths[:-1], [True]]))
        self._block_rows = self._starts[self._block_episodes]
        self._files = [root / path for path in paths[self._block_episodes[:-1]].tolist()]
        for block, file in enumerate(self._files):
            if file.size() is None:
                lost |= dict.fromkeys(range(*self._block_episodes[block : block + 2]), f"{file} is missing.")

        self._cameras: dict[str, Camera] = {}
        self._codecs: dict[str, str] = {}
        self._describe_tables()
        self._columns = {
            name: BlockColumn(field, self._block_rows, functools.partial(self._block, name))
            for name, field in self._fields.items()
            if field.kind != "image"
        }
        videos = [name for name, feature in self._meta.features.items() if feature["dtype"] == "video"]
        for name in videos:
            self._describe_camera(name, self._meta.features[name])
        derived = {"frame_index": _INTEGER} | ({"task": Field((), str)} if "task_index" in self._fields else {})
        self._fields = dict(sorted((derived | self._fields).items()))
        absent = {name: each for name, each in self._absent.items() if name not in self._fields}
        self._set_info(format="LeRobot", splits=splits, videos=frozenset(videos), absent=absent, lost=lost)

    def __reduce__(self) -> tuple[Any, ...]:
        return LeRobotSource, (self._root,)

    def _describe_tables(self) -> None:
        """Takes each column's type and shape from the first data file that opens."""
        errors = []
        for file in [file for file in self._files if file.size() is not None][:8] or self._files[:1]:
            try:
                with documents.parsing(file), parquet.opened(file) as table:
                    for name, feature in self._meta.features.items():
                        if feature["dtype"] != "video":
                            self._describe_column(name, feature, table, file)
                return
            except DatasetError as error:
                errors.append(error)
        raise errors[0]

    def _describe_column(self, name: str, feature: dict[str, Any], table: Any, file: Location) -> None:
        if name not in table.schema_arrow.names:
            self._absent[name] = _INTEGER, f"meta/info.json declares {name!r}, but {file} has no such column."
            return
        first = next(table.iter_batches(1, columns=[name], use_threads=False), None)
        if first is None:
            raise ValueError("it has no rows")
        try:
            if feature["dtype"] == "image":
                data = self._image_bytes(first.column(name)[0].as_py())
                deep = images.codec_of(data) == "png" and data[24:26] == b"\x10\x00"  # 16 bits, grey: a depth image
                shape = (*images.declared_size(data), 1 if deep else _declared_image(feature).shape[2])
                self._fields[name] = Field(shape, np.uint16 if deep else np.uint8, "image")
                self._codecs[name] = images.codec_of(data)
            else:
                self._fields[name] = parquet.field_of(first.column(name), feature["shape"])
        except ValueError as error:
            self._absent[name] = _INTEGER, f"{file}: cannot read {name!r}: {describe(error)}."

    def _describe_camera(self, name: str, feature: dict[str, Any]) -> None:
        field, reason = _declared_image(feature), None
        details = feature.get("info") or feature.get("video_info") or {}
        if details.get("is_depth_map") or details.get("video.is_depth_map"):
            reason = "it is a quantised depth video, which is not supported"
        elif not self._meta.info.get("video_path"):
            reason = "video_path is not set"
        else:
            try:
                camera = self._cameras[name] = Camera(self._meta, name)
            except DatasetError as error:
                self._absent[name] = field, str(error)
                return
            first = next((number for number, file in enumerate(camera.files) if file.size() is not None), None)
            if first is None:
                reason = f"it has no files, such as {camera.files[0]}"
            else:
                self._codecs[name] = "video"
                with contextlib.suppress(OSError, ValueError):  # Damage is reported to those who read the camera.
                    size, codec = camera.describe(first)
                    field, self._codecs[name] = Field((*size, 3), np.uint8, "image"), f"{codec} video"
        if reason:
            self._absent[name] = field, f"{self._root}: meta/info.json declares the camera {name!r}, but {reason}."
        else:
            self._fields[name] = field

    @contextlib.contextmanager
    def _reading(self, file: Location, name: str, row: int) -> Iterator[None]:
        try:
            yield
        except (OSError, *MALFORMED) as error:
            raise access.damaged_row(self, file, error, name, row, documents.explain(file, error)) from error

    def _places(self, block: int) -> np.ndarray:
        """The row in the block's file of each of its steps. Rows that no episode record covers are passed over."""

        def find() -> np.ndarray | int:
            episodes = np.arange(*self._block_episodes[block : block + 2])
            indices, lengths = self._meta.indices[episodes], self._lengths[episodes]
            with parquet.opened(self._files[block]) as table:
                if "episode_index" not in table.schema_arrow.names and len(indices) == 1:
                    stored = np.full(table.metadata.num_rows, indices[0])
                else:
                    stored = parquet.to_numpy(parquet.column(table, "episode_index"), _INTEGER)
            order = np.argsort(stored, kind="stable")
            firsts, stops = (np.searchsorted(stored[order], indices, side) for side in ("left", "right"))
            for i in np.flatnonzero(stops - firsts != lengths).tolist():
                counts = f"{stops[i] - firsts[i]} rows with episode_index {indices[i]}, but meta/ lists {lengths[i]}"
                self._miscounted[int(episodes[i])] = self._files[block], f"it has {counts}"
            places = order.take(expand(firsts, lengths), mode="clip")
            return int(places[0]) if (np.diff(places) == 1).all() else places  # Nearly always one run.

        found = memory.get((self._key, block), find)
        return found + np.arange(np.ptp(self._block_rows[block : block + 2])) if isinstance(found, int) else found

    def _refuse_miscounted(self, name: str, rows: np.ndarray) -> None:
        """Called once the rows' files have been looked at. The other episodes in those files stay readable."""
        for episode, where, _ in self.by_episode(rows) if self._miscounted else ():
            if episode in self._miscounted:
                file, reason = self._miscounted[episode]
                raise access.damaged_row(self, file, ValueError(reason), name, rows[where[0]])

    def _column(self, name: str, rows: np.ndarray) -> np.ndarray:
        values = self._columns[name].read(rows)
        self._refuse_miscounted(name, rows)
        return values

    def _block(self, name: str, block: int, row: int) -> np.ndarray:
        with self._reading(self._files[block], name, row):
            places = self._places(block)
            with parquet.opened(self._files[block]) as table:
                return parquet.to_numpy(parquet.column(table, name), self._fields[name])[places]

    def _values(self, name: str, rows: np.ndarray) -> np.ndarray:
        if name in self._columns:
            return self._column(name, rows)
        if name == "frame_index":
            return rows - self._starts[block_of(self._starts, rows)]
        indices, inverse = np.unique(self._column("task_index", rows).ravel(), return_inverse=True)
        for number, index in enumerate(indices.tolist()):
            if index not in self._meta.tasks:
                row = rows[np.argmax(inverse == number)]
                raise access.damaged_row(
                    self, self._meta.tasks_file, ValueError(f"it has no task_index {index}"), name, row
                )
        return objects([self._meta.tasks[index] for index in indices.tolist()])[inverse]

    def read_frames(self, field: str, rows: np.ndarray, sink: FrameSink) -> None:
        if field not in self._cameras:
            self._each_image(field, rows, sink.decode)
            return
        camera = self._cameras[field]

        def work(task: tuple[int, np.ndarray, np.ndarray]) -> None:
            episode, where, steps = task
            wanted = list(groups(steps))
            with contextlib.closing(camera.frames(episode, np.array([step for step, _ in wanted]))) as frames:  # type: ignore[type-var]
                for _, same in wanted:
                    with self._reading(camera.files[camera.file_of_episode[episode]], field, rows[where[same[0]]]):
                        frame = next(frames)
                        for i in where[same].tolist():
                            sink.put(i, frame)
                next(frames, None)  # Returns the decoder to the pool.

        threads.for_each(work, self.by_episode(rows))

    def read_encoded(self, field: str, rows: np.ndarray) -> list[bytes] | None:
        if field in self._cameras:
            return None
        found = [b""] * len(rows)
        self._each_image(field, rows, found.__setitem__)
        return found

    def _each_image(self, name: str, rows: np.ndarray, use: Callable[[int, bytes], None]) -> None:
        """Parquet gives no less than a row group, so each is read once for all the rows in it, and cached."""

        def group_starts(block: int) -> np.ndarray:
            with parquet.opened(self._files[block]) as table:
                return starts_of([table.metadata.row_group(i).num_rows for i in range(table.num_row_groups)])

        def load(block: int, group: int) -> list[Any]:
            with parquet.opened(self._files[block]) as table:
                return parquet.column(table, name, group).to_pylist()

        def work(task: tuple[int, int, np.ndarray, np.ndarray]) -> None:
            block, group, where, places = task
            with self._reading(self._files[block], name, rows[where[0]]):
                cells = memory.get((self._key, name, block, group), lambda: load(block, group))
            for i, place in zip(where.tolist(), places.tolist(), strict=True):
                with self._reading(self._files[block], name, rows[i]):
                    use(i, self._image_bytes(cells[place]))

        tasks = []
        for block, where in groups(block_of(self._block_rows, rows)):
            with self._reading(self._files[block], name, rows[where[0]]):
                places = self._places(block)[rows[where] - self._block_rows[block]]
                starts = memory.get((self._key, block, "groups"), functools.partial(group_starts, block))
            tasks += [(block, g, where[i], places[i] - starts[g]) for g, i in groups(block_of(starts, places))]
        self._refuse_miscounted(name, rows)
        threads.for_each(work, tasks)

    def _image_bytes(self, cell: Any) -> bytes:
        data = cell.get("bytes") if isinstance(cell, dict) else cell
        if not isinstance(data, bytes):
            raise ValueError("an image is not embedded in the table; save the dataset again with lerobot")
        return data

    def _codec(self, name: str) -> str | None:
        return self._codecs.get(name)

    def _check(self, episode: int) -> list[str]:
        return self._meta.disagreements() if episode == 0 else []

    def episode_metadata(self, episode: int) -> dict[str, Any]:
        record = self._meta.episodes[self._episode_number(episode)]
        return {key: value for key, value in record.items() if "/" not in key and not key.startswith("_")}
