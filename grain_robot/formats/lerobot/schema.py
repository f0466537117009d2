"""A LeRobot dataset's fields: what `info.json` declares, corrected by what its files hold."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from grain_robot.codecs import images, tiff
from grain_robot.core.field import Field
from grain_robot.errors import DatasetError, describe
from grain_robot.formats.lerobot import depth, language
from grain_robot.formats.lerobot.cameras import LeRobotCamera
from grain_robot.formats.lerobot.columns import INTEGER, TEXT
from grain_robot.formats.lerobot.meta import Meta
from grain_robot.formats.lerobot.stills import image_bytes
from grain_robot.formats.lerobot.tables import Tables
from grain_robot.sources import parquet
from grain_robot.storage import documents

_MOST_FILES_TRIED = 8
_CODE_OF_TEXT = re.compile(r"annotation\..+|(coarse_task|atomic_task|(coarse_)?quality|operating_hand)_index")


def text_name_of(code: str) -> str | None:
    """For a column that may point into the task table, the name of the field with its text."""
    if not _CODE_OF_TEXT.fullmatch(code):
        return None
    return code.removesuffix("_index") if code.endswith("_index") else f"{code}.text"


def _declared_image(feature: dict[str, Any]) -> Field:
    shape = feature["shape"] if len(feature["shape"]) == 3 else [*feature["shape"], 1, 1, 1][:3]
    height, width, channels = (*shape[1:], shape[0]) if shape[0] in (1, 3) and shape[2] > 4 else shape
    return Field((height or 1, width or 1, channels if channels in (1, 4) else 3), np.uint8, "image")


def _is_size_credible(feature: dict[str, Any], size: tuple[int, ...]) -> bool:
    """Whether a camera's declared size agrees with what lerobot noted down from its first video."""
    details = depth.details_of(feature)
    return min(size) > 4 and (details.get("video.height", size[0]), details.get("video.width", size[1])) == size


@dataclasses.dataclass
class Schema:
    """Collects the fields."""

    meta: Meta
    fields: dict[str, Field] = dataclasses.field(default_factory=dict)
    absent: dict[str, tuple[Field, str]] = dataclasses.field(default_factory=dict)
    unsupported: set[str] = dataclasses.field(default_factory=set)
    codecs: dict[str, str] = dataclasses.field(default_factory=dict)
    messages: dict[str, tuple[str, str | None]] = dataclasses.field(default_factory=dict)  # The column, and the style.
    codes: dict[str, str] = dataclasses.field(default_factory=dict)  # For some text, the column of its task indices.
    cameras: dict[str, LeRobotCamera] = dataclasses.field(default_factory=dict)
    unseen: set[str] = dataclasses.field(default_factory=set)  # The cameras of which no video has been looked at.
    depth_codes: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def add_columns(self, tables: Tables, wanted_episode: int) -> None:
        """Takes each column's type and shape from the first data file that opens.

        Rather than download a file for that alone, it takes one that is here, or that of the wanted episode.
        """
        errors = []
        candidates = [*tables.named_files.tolist(), *range(len(tables.files))]
        present = list(dict.fromkeys(filter(tables.exists, candidates)))
        here = (file for file in present if not self.meta.snapshot.needs_download(tables.files[file].path))
        wanted = filter(tables.exists, [tables.named_file_of(wanted_episode)])
        tried = list(itertools.islice(here, _MOST_FILES_TRIED)) or [*wanted, *present][:_MOST_FILES_TRIED]
        for file in tried or candidates[:1]:
            try:
                with documents.decoding(tables.files[file]), tables.opened(file) as table:
                    self._add_table(table, str(tables.files[file]))
                return
            except DatasetError as error:
                if isinstance(error.__cause__, OSError):  # It may be temporary, and the next file's types may differ.
                    raise
                errors.append(error)
        raise errors[0]

    def _add_table(self, table: Any, file: str) -> None:
        stored = table.schema_arrow.names
        for name, feature in self.meta.features.items():
            if feature["dtype"] != "video" and name not in stored:
                self.absent[name] = INTEGER, f"meta/info.json declares {name!r}, but {file} has no such column."
            elif feature["dtype"] != "video":
                self._add_column(name, feature, table, file)
        # Where `info.json` leaves out `frame_index`, it has always been counted.
        for name in sorted(set(stored) - self.meta.features.keys() - {"frame_index", "task"}):
            is_image = parquet.holds_images(table, name)
            kind = "language" if name.startswith("language_") and parquet.holds_messages(table, name) else ""
            self._add_column(name, {"dtype": "image" if is_image else kind, "shape": []}, table, file)
        # The rows' own text is better than the episode list's, which cannot say when the task changes.
        if "task" in stored and "task_index" not in stored and parquet.holds_text(table, "task"):
            self.fields.setdefault("task", TEXT)
        if language.PERSISTENT in self.messages:
            for style in [style for style in language.STYLES if style not in self.fields]:
                self._add_messages(style, language.PERSISTENT, style)

    def _add_messages(self, name: str, column: str, style: str | None) -> None:
        self.fields[name], self.messages[name] = TEXT, (column, style)

    def _add_column(self, name: str, feature: dict[str, Any], table: Any, file: str) -> None:
        first = next(table.iter_batches(1, columns=[name], use_threads=False), None)
        if first is None:
            raise ValueError("it has no rows")
        try:
            if feature["dtype"] == "language":
                self._add_messages(name, name, None)
            elif feature["dtype"] == "image":
                self.fields[name] = self._image_field(name, feature, image_bytes(first.column(name)[0].as_py()))
            else:
                self.fields[name] = parquet.field_of(first.column(name), feature["shape"])
        except (ValueError, DatasetError) as error:
            self._leave_out(name, INTEGER, f"{file}: cannot read {name!r}: {describe(error)}.")

    def _leave_out(self, name: str, field: Field, reason: str) -> None:
        self.absent[name] = field, reason
        self.unsupported.add(name)

    def _image_field(self, name: str, feature: dict[str, Any], data: bytes) -> Field:
        if tiff.is_tiff(data):
            pixels = tiff.decode(data, depth.is_in_metres(feature))  # Only its size and type are needed.
            self.codecs[name] = "tiff"
            return Field(pixels.shape, pixels.dtype, "image")
        is_deep = images.is_deep_png(data)
        channels = 1 if is_deep else _declared_image(feature).shape[2] if feature["shape"] else 3
        self.codecs[name] = images.codec_of(data)
        return Field((*images.declared_size(data), channels), np.uint16 if is_deep else np.uint8, "image")

    def add_camera(self, name: str, timestamps: Callable[[np.ndarray], list[np.ndarray | None]]) -> None:
        feature = self.meta.features[name]
        meta = self.meta
        field = _declared_image(feature)
        declared = f"{meta.root}: meta/info.json declares the camera {name!r}, but"
        is_depth = depth.is_marked(feature.get("info")) or depth.is_marked(feature.get("video_info"))
        if not meta.info.get("video_path"):
            self.absent[name] = field, f"{declared} video_path is not set."
            return
        try:
            camera = LeRobotCamera(meta, name, timestamps)
            if is_depth:
                self.depth_codes[name] = depth.millimetres_of_codes(depth.details_of(feature))
        except DatasetError as error:
            self.absent[name] = field, str(error)
            return
        except ValueError as error:
            self._leave_out(name, field, f"{declared} {describe(error)}.")
            return
        meta.snapshot.add(file.path for file in camera.locations)
        present = [number for number, file in enumerate(camera.locations) if meta.snapshot.size(file.path) is not None]
        if not present:
            self.absent[name] = field, f"{declared} it has no files, such as {camera.locations[0]}."
            return
        size, self.codecs[name], pixels = field.shape[:2], "video", depth.PIXEL_FORMAT
        example = next(
            (file for file in present if not meta.snapshot.needs_download(camera.locations[file].path)), None
        )
        if example is None and not _is_size_credible(feature, size):
            example = present[0]
        if example is None:
            self.unseen.add(name)
        else:
            with contextlib.suppress(ValueError):  # Damage is reported to those who read the camera.
                size, codec = camera.size_and_codec(example)
                self.codecs[name] = f"{codec} video"
                pixels = camera.stored_pixel_format(example) if is_depth else pixels
        if pixels != depth.PIXEL_FORMAT:
            self._leave_out(name, field, f"{declared} its depth is stored as {pixels}, not {depth.PIXEL_FORMAT}.")
            return
        self.fields[name] = Field((*size, 1), np.float32, "image") if is_depth else Field((*size, 3), np.uint8, "image")
        self.cameras[name] = camera

    def add_texts_of_codes(self) -> None:
        """Galaxea's and GR00T's columns point into the task table, as `task_index` does."""
        for name, field in list(self.fields.items()):
            text_name = text_name_of(name)
            is_one_number = field.dtype.kind in "iu" and field.shape in ((), (1,))
            if text_name and is_one_number and text_name not in self.fields and self.meta.tasks:
                self.fields[text_name] = TEXT
                self.codes[text_name] = name

    def named_only(self) -> frozenset[str]:
        """The fields that do not go into a batch unasked: depth, messages, and what `info.json` does not declare."""
        found = set(self.messages)
        for name in self.fields.keys() - {"task"}:
            feature = self.meta.features.get(name)
            if feature is None or self.codecs.get(name) == "tiff":
                found.add(name)
                continue
            is_depth = name in self.cameras and depth.is_marked(feature.get("info") or feature.get("video_info"))
            if is_depth:
                found.add(name)
        return frozenset(found)
