"""`EpisodeWriter`: adds episodes to a store while others read it and add theirs."""

import logging
from collections.abc import Mapping
from typing import Any, Self

import google_crc32c

from grain_robot import arguments, limits
from grain_robot.conversion.adding import Destination, Encoded
from grain_robot.conversion.encoding import Encoder, column_for, wants_jpeg
from grain_robot.conversion.given import GivenEpisode, checked_metadata
from grain_robot.core import tree
from grain_robot.errors import ConfigError, DatasetError, describe
from grain_robot.formats.minestudio.union import MODALITIES_KEY
from grain_robot.formats.store import log, manifest
from grain_robot.storage.local import Local
from grain_robot.storage.location import PathLike
from grain_robot.storage.paths import locate

_log = logging.getLogger("grain_robot")


class EpisodeWriter:
    """Adds episodes to a store, which `gr.open_source` and every preset can read at any time.

    Any number of processes may add to one store at once, and threads and forks may share a writer. Readers see whole
    episodes only, in an order that never changes. A kill or a full disk loses only the episode in hand.

    Args:
        path: A new or empty folder, which becomes an empty store, or a store that a writer or `gr.convert` made. It
            must be on a disk, or on a mount that has file locks.
        fps: The steps in a second. For a store that exists, it must be that store's, or None.
        image_format: `jpeg` stores colour images as JPEG, which is lossy and the fastest to write and read. None stores
            every image exactly.

    Example:
        ```python
        frames = np.zeros((20, 48, 64, 3), np.uint8)
        actions = np.ones((20, 7), np.float32)
        with gr.EpisodeWriter("rollouts", fps=30) as writer:
            writer.add({"image": frames, "action": actions, "task": "fold"}, metadata={"success": True})
        print(gr.open_source("rollouts").episode_lengths)
        ```
    """

    def __init__(self, path: PathLike, fps: float | None = None, *, image_format: str | None = None) -> None:
        root = locate(path)
        if not isinstance(root, Local):
            raise ConfigError(
                f"Cannot add episodes to {root}, since writers need file locks. Write to a disk or a shared mount, and "
                "copy that folder there for reading."
            )
        if fps is not None:
            fps = arguments.number("fps", fps, limits.LOWEST_RATE, limits.HIGHEST_RATE)
        self._jpeg = wants_jpeg(image_format)
        self._is_closed = False
        try:
            self._destination = Destination(root, fps)
            content = self._destination.manifest()
        except OSError as error:
            raise DatasetError(f"Cannot make a store in {root}: {describe(error)}.") from error
        if fps is None or fps == content["fps"]:
            return
        if content["fps"] is not None or not manifest.is_converted(content):
            raise ConfigError(f"{root} has fps={content['fps']}, not {fps}. Give the store's, or begin another store.")
        _log.warning("%s was converted without a frame rate, and keeps none. Open it with stored_fps=%g.", root, fps)

    def add(self, episode: Mapping[str, Any], metadata: Mapping[str, Any] | None = None) -> None:
        """Adds one episode, and returns when it is safely on the disk. A bad one is refused before anything is written.

        Args:
            episode: For each field, an array or list `[steps, ...]`, or one number or text that holds for every step.
                The names of nested dicts are joined with `/`. A store's first episode sets its fields, with their
                shapes and types. `[steps, height, width, 1, 3 or 4]` of uint8, uint16 or float32 is a camera.
            metadata: What is kept once for the episode: numbers, text, lists, dicts or arrays. The keys may differ
                from one episode to the next.

        Example:
            ```python
            writer = gr.EpisodeWriter("scripted")
            writer.add({"observation": {"state": np.zeros((5, 3))}, "reward": [0.0, 0.0, 0.0, 0.0, 1.0]}, {"seed": 7})
            ```
        """
        root = self._destination.root
        if self._is_closed:
            raise ConfigError(f"This writer of {root} is closed. Open another.")
        try:
            while not self._destination.add(self._encoded(episode, metadata)):
                pass  # Another writer's first episode has set the fields, against which this one is now checked.
        except OSError as error:
            raise DatasetError(
                f"Cannot add the episode to {root}: {describe(error)}. The earlier episodes are safe, and the store "
                "takes more once that is mended."
            ) from error

    def close(self) -> None:
        """Refuses further episodes. Nothing is lost without this call, as `add` leaves nothing to finish.

        Example:
            ```python
            gr.EpisodeWriter("empty").close()
            ```
        """
        self._is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _encoded(self, episode: Any, metadata: Any) -> Encoded:
        """This is most of the work, and needs no lock."""
        columns = self._destination.columns()
        expected = {name: column.field for name, column in (columns or {}).items()}
        try:
            given = GivenEpisode(episode, expected)
            metadata = checked_metadata(metadata)
        except ValueError as error:
            raise ConfigError(f"Cannot add the episode to {self._destination.root}: {describe(error)}.") from error
        if columns is None:
            tree.nest(given.fields)  # No batch could hold a field that has the name of a group.
            columns = {name: column_for(field) for name, field in given.fields.items()}
        if MODALITIES_KEY in self._destination.manifest().get("tables", {}).get("metadata", {}):
            metadata[MODALITIES_KEY] = sorted({name.partition("/")[0] for name in columns})
        records = _Records()
        values = Encoder(given.fields, columns, self._jpeg).encode(given, records.write)
        return Encoded(columns, given.length, log.tables_of(columns, values, metadata), records.pieces)


class _Records:
    """One episode's records, in memory."""

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self._end = 0

    def write(self, record: bytes) -> tuple[int, int, int]:
        self.pieces.append(record)
        self._end += len(record)
        return self._end - len(record), len(record), google_crc32c.value(record)
