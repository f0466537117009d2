"""Turns an episode into what a store keeps of it. `convert` and `EpisodeWriter` both write through this."""

import dataclasses
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Protocol

import numpy as np

from grain_robot import arguments
from grain_robot.codecs import decoding, images
from grain_robot.codecs.encoded import ImageFile
from grain_robot.codecs.resize import Resize
from grain_robot.core.field import Field, holds_pictures, step_bytes
from grain_robot.core.ids import must_be_exact, resize_for
from grain_robot.formats.store import manifest
from grain_robot.formats.store.manifest import RANGE, RECORD_ENCODINGS, StoredField


class Steps(Protocol):
    """The steps of one episode."""

    def values(self, name: str) -> np.ndarray: ...

    def images(self, name: str) -> Iterator[ImageFile | np.ndarray]: ...


def wants_jpeg(image_format: str | None) -> bool:
    return image_format is not None and bool(arguments.choice("image_format", image_format, ("jpeg", "jpg")))


def column_for(field: Field, stored: np.dtype | None = None) -> StoredField:
    """How a field is stored. `stored` is a narrower type for its numbers, if that loses nothing."""
    if field.kind == "image":
        encoding = "image" if images.can_encode(field.shape, field.dtype, "png") else "zlib"
        return StoredField(field, encoding, field.dtype)
    if field.kind == "array" and step_bytes(field) >= manifest.RECORD_STEP_BYTES:
        return StoredField(field, "zlib", stored or field.dtype)
    return manifest.table_column(field, stored)


@dataclasses.dataclass(frozen=True)
class Encoder:
    fields: Mapping[str, Field]  # As the episodes have them.
    columns: Mapping[str, StoredField]
    jpeg: bool
    resize: Resize | None = None
    videos: Collection[str] = ()

    def encode(self, episode: Steps, write: Callable[[bytes], tuple[int, int, int]]) -> dict[str, np.ndarray]:
        """Returns each field's values for the tables. `write` takes each record, and returns its range."""
        values = {}
        for name, column in self.columns.items():
            if column.encoding in RECORD_ENCODINGS:
                values[name] = np.array([write(record) for record in self._records(episode, name)], RANGE)
            else:
                values[name] = episode.values(name)
        return values

    def _records(self, episode: Steps, name: str) -> Iterator[bytes]:
        column = self.columns[name]
        if "image" in (column.field.kind, column.encoding):
            return self._image_records(episode, name)
        return (_deflate(values, column.stored) for values in episode.values(name))

    def _image_records(self, episode: Steps, name: str) -> Iterator[bytes]:
        before = self.fields[name]
        column = self.columns[name]
        varies = before.kind == "ragged" and holds_pictures(before)
        is_resized = column.field.shape != before.shape or (varies and self.resize is not None)
        can_jpeg = (before.kind == "image" or (varies and is_resized)) and images.can_encode(
            before.shape, before.dtype, "jpeg"
        )
        can_jpeg = can_jpeg and not must_be_exact(name, before)
        for frame in episode.images(name):
            was_jpeg = isinstance(frame, ImageFile) and images.codec_of(frame.data) == "jpeg"
            # By default, JPEG is used only for resized pictures that were JPEG or video, and so were lossy already.
            as_jpeg = can_jpeg and (self.jpeg or (is_resized and (was_jpeg or name in self.videos)))
            if isinstance(frame, ImageFile):
                fits_column = column.encoding == "image" and frame.is_bgr == column.is_bgr
                if fits_column and not is_resized and (was_jpeg or not as_jpeg):
                    yield frame.data
                    continue
                frame = decoding.pixels_of(frame, before.shape, before.dtype)
            if self.resize and is_resized:
                resized = np.empty(self.resize.output_shape(frame.shape), before.dtype)
                resize_for(name, before, self.resize).scale(frame, resized)
                frame = resized
            if column.is_bgr:
                frame = frame[..., ::-1]
            if column.encoding == "image":
                yield images.encode(frame, "jpeg" if as_jpeg else "png")
            else:
                yield _deflate(frame, column.stored)


def _deflate(array: np.ndarray, dtype: np.dtype) -> bytes:
    return zlib.compress(array.astype(dtype.newbyteorder("<")).tobytes(), 1)
