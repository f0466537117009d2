"""One key of a source's elements, and how its field is learnt from a few of them."""

import contextlib
import os
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from grain_robot import limits, threads
from grain_robot.codecs import images, photos
from grain_robot.codecs.encoded import ImageFile
from grain_robot.codecs.sink import AnySizeSink, FrameSink
from grain_robot.core.field import Field, empty_rows, holds_pictures
from grain_robot.core.spec import show
from grain_robot.formats.elements.elements import Elements
from grain_robot.sources.column import Column, RowFault

_PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_ELEMENTS_A_TASK = 16


def field_of(values: Mapping[int, Any]) -> tuple[Field, int]:
    """The field of a key that has these values, by element, and the element that it is taken from.

    The first decides, and the others may only widen its type of numbers, or show that its pictures vary in size.
    Raises ValueError for values that no field can hold.
    """
    pictures = {number: value for number, value in values.items() if _is_a_picture(value)}
    if pictures:
        shapes = set()
        for value in pictures.values():
            with contextlib.suppress(ValueError, OSError):  # It is reported when it is read.
                shapes.add(photos.pixels_of(_photo(value)).shape)
        if len(shapes) == 1:
            return Field(shapes.pop(), np.uint8, "image"), min(pictures)
        return Field((None, None, 3), np.uint8, "ragged"), min(pictures)
    first = _array(values[min(values)])
    dtype = first.dtype
    for value in values.values():
        with contextlib.suppress(ValueError):
            other = _array(value)
            dtype = dtype if other.dtype.hasobject else np.result_type(dtype, other)
    return Field(first.shape, dtype), min(values)


def _is_a_picture(value: Any) -> bool:
    if isinstance(value, str | os.PathLike):
        return str(value).lower().endswith(_PHOTO_SUFFIXES) and os.path.isfile(value)
    return photos.is_photo(value)


def _photo(value: Any) -> photos.Photo:
    if isinstance(value, bytes | Image.Image):
        return value
    if not isinstance(value, str | os.PathLike):
        return np.asarray(value)
    if os.path.getsize(value) > limits.STEP_BYTES:
        raise ValueError(f"{value} is over the limit of {limits.STEP_BYTES} bytes")
    return pathlib.Path(value).read_bytes()


def _array(value: Any) -> np.ndarray:
    """Numbers, or text as `str` objects."""
    array = np.asarray(value, object if isinstance(value, str | bytes) else None)
    if array.dtype.kind in "biuf":
        return array
    texts = array.astype(object)
    for index, text in np.ndenumerate(texts):
        if not isinstance(text, str | bytes | os.PathLike):
            raise ValueError(f"it holds a {type(text).__name__}, and not numbers, text or a picture")
        texts[index] = text.decode() if isinstance(text, bytes) else str(text)
    return texts


class ElementColumn(Column):
    def __init__(self, elements: Elements, key: str, field: Field, model: int) -> None:
        """`model` is the element that the field was taken from."""
        self.field = field
        self._elements = elements
        self._key = key
        self._model = model

    def _for_each(self, rows: np.ndarray, use: Callable[[int, Any], None]) -> None:
        """Calls `use(place, value)` for each row."""
        numbers = rows.tolist()

        def use_piece(piece: slice) -> None:
            for place in range(piece.start, piece.stop):
                try:
                    value = self._elements[numbers[place]].get(self._key)
                    if value is None:
                        raise self._disagreement(numbers[place], "no such value")
                    use(place, value)
                except (ValueError, OSError) as error:
                    raise RowFault(place, None, error) from error

        threads.for_each(use_piece, threads.pieces(len(numbers), _ELEMENTS_A_TASK))

    def _disagreement(self, number: int, found: str, remedy: str = "All elements must agree") -> ValueError:
        expected = show(self.field.shape, self.field.dtype) if self.field.kind != "ragged" else "a picture"
        return ValueError(f"element {number} has {found}, and element {self._model} has {expected}. {remedy}")

    def read(self, rows: np.ndarray) -> np.ndarray:
        out = empty_rows(self.field, len(rows))
        is_text = self.field.kind == "text" and not self.field.shape

        def put(place: int, value: Any) -> None:
            if is_text and type(value) is str:
                out[place] = value
            elif holds_pictures(self.field):
                out[place] = self._sized(int(rows[place]), photos.pixels_of(_photo(value)))
            else:
                out[place, ...] = self._fitting(int(rows[place]), _array(value))

        self._for_each(rows, put)
        return out

    def _fitting(self, number: int, value: np.ndarray) -> np.ndarray:
        dtype = self.field.dtype
        fits = value.shape == self.field.shape and value.dtype.hasobject == dtype.hasobject
        with np.errstate(invalid="ignore"):
            if not fits or (dtype.kind in "biu" and not np.array_equal(value.astype(dtype), value)):
                raise self._disagreement(number, show(value.shape, value.dtype))
        return value

    def _sized(self, number: int, pixels: np.ndarray) -> np.ndarray:
        if self.field.kind == "image" and pixels.shape != self.field.shape:
            raise self._disagreement(number, show(pixels.shape, pixels.dtype), "Give the config an image_size")
        return pixels

    def fill(self, rows: np.ndarray, sink: FrameSink) -> None:
        """Only a few pictures were looked at for the field, so any other may have another size."""
        if sink.resize is not None and sink.resize.mode != "fit":
            sink = AnySizeSink(3, self.field.dtype, sink.places, sink.resize)

        def put(place: int, value: Any) -> None:
            photo = _photo(value)
            takes_any_size = isinstance(sink, AnySizeSink)
            if isinstance(photo, bytes) and photos.is_plain_jpeg(photo):  # noqa: SIM102
                if takes_any_size or images.declared_size(photo) == self.field.shape[:2]:
                    sink.decode(place, photo)
                    return
            pixels = photos.pixels_of(photo)
            sink.put(place, pixels if takes_any_size else self._sized(int(rows[place]), pixels))

        self._for_each(rows, put)

    def image_files(self, rows: np.ndarray) -> list[ImageFile] | None:
        files: dict[int, ImageFile] = {}

        def keep(place: int, value: Any) -> None:
            photo = _photo(value)
            if not isinstance(photo, bytes) or not photos.is_plain_jpeg(photo):
                return
            if self.field.kind == "ragged" or images.declared_size(photo) == self.field.shape[:2]:
                files[place] = ImageFile(photo)

        if holds_pictures(self.field):
            self._for_each(rows, keep)
        return [files[place] for place in range(len(rows))] if len(files) == len(rows) else None
