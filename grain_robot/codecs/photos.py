"""Pictures as people have them, of any size and in any common format, as a viewer shows them in RGB.

A *photo* is an image file's bytes, a Pillow image, or an array of uint8. Wrong bytes raise ValueError.
"""

import io
import threading
from typing import TypeAlias

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps

from grain_robot import limits

Photo: TypeAlias = bytes | Image.Image | np.ndarray

# Pillow would run another program for some of its other formats.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "JPEG2000")
_LONGEST_JPEG_HEADER = 1 << 17
_PILLOWS_ERRORS = (OSError, SyntaxError, EOFError, Image.DecompressionBombError)
_loading = [threading.Lock() for _ in range(61)]  # Two threads must not load one lazy Pillow image at once.


def is_photo(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] in (1, 3, 4) and value.size > 0
    if not isinstance(value, bytes):
        return isinstance(value, Image.Image)
    try:
        _opened(value)
    except ValueError:
        return False
    return True


def _opened(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except _PILLOWS_ERRORS as error:
        raise ValueError(f"the bytes are no image in one of the formats {', '.join(_FORMATS)}") from error


def is_plain_jpeg(photo: Photo) -> bool:
    """Whether our own decoder gives what a viewer shows. It neither turns a picture nor knows a printer's colours."""
    if not isinstance(photo, bytes) or not photo.startswith(b"\xff\xd8"):
        return False
    if simplejpeg.decode_jpeg_header(photo)[2] in ("CMYK", "YCCK"):
        return False
    has_exif = photo.find(b"Exif\0\0", 0, _LONGEST_JPEG_HEADER) >= 0
    return not has_exif or _opened(photo).getexif().get(ExifTags.Base.Orientation, 1) == 1


def pixels_of(photo: Photo) -> np.ndarray:
    """`[H, W, 3]` of uint8. Grey becomes colour, and transparency is dropped."""
    if isinstance(photo, np.ndarray):
        pixels = photo[..., None] if photo.ndim == 2 else photo
        if not is_photo(pixels):
            raise ValueError(f"it is {photo.dtype}{list(photo.shape)}, and a picture is uint8 [height, width, 3]")
        return np.ascontiguousarray(pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels[..., :3])
    image = _opened(photo) if isinstance(photo, bytes) else photo
    if image.width * image.height * 3 > limits.STEP_BYTES:
        raise ValueError(f"it has {image.height}x{image.width} pixels, over the limit of {limits.STEP_BYTES} bytes")
    if image.mode.startswith(("I", "F")):
        raise ValueError(f"its pixels have more than 8 bits (Pillow's mode {image.mode}), so it is no photograph")
    if isinstance(photo, bytes) and is_plain_jpeg(photo):
        return simplejpeg.decode_jpeg(photo, "RGB")
    try:
        with _loading[id(image) % len(_loading)]:
            image.load()
        upright = ImageOps.exif_transpose(image)
        return np.asarray(upright.convert("RGBA" if upright.mode == "P" else "RGB"))[..., :3].copy()
    except _PILLOWS_ERRORS as error:
        raise ValueError(f"the image is damaged ({error})") from error
