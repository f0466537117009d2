"""Which images hold ids, such as a segmentation mask. A blend of two ids would be an object that is not there."""

import dataclasses
import functools
import re

import numpy as np

from grain_robot.codecs.resize import Resize
from grain_robot.core.field import Field

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MASK_WORDS = re.compile(r"(seg|segm|segmap|segmask|segment|segmentation|mask|label|instance|semantic|panoptic)s?|ids")
_CAMERA_WORDS = re.compile(r"(image|img|cam|camera|frame|pixel)s?|rgb|gr[ae]y(scale)?|mono|ir|infrared|thermal")
_DEPTH = re.compile(r"depth(?!.*[/.](rgb|colou?r))", re.IGNORECASE)  # A depth camera has a colour picture too.


def _has_word(name: str, words: re.Pattern[str]) -> bool:
    return any(words.fullmatch(word.lower()) for word in _WORD.findall(name))


def is_named_as_mask(name: str) -> bool:
    return _has_word(name, _MASK_WORDS)


def holds_ids(name: str, field: Field) -> bool:
    """Whether an image is named as a mask, or has one channel of bytes and is not named as a camera."""
    is_one_byte = field.shape[2:] == (1,) and field.dtype == np.uint8
    return is_named_as_mask(name) or (is_one_byte and not _has_word(name, _CAMERA_WORDS))


def must_be_exact(name: str, field: Field) -> bool:
    """Whether an image's numbers are no colours, so that no lossy codec may have it. Depth may be packed into bytes."""
    return holds_ids(name, field) or bool(_DEPTH.search(name))


@functools.lru_cache(1024)
def resize_for(name: str, field: Field, resize: Resize) -> Resize:
    """The way in which this image is brought to the size of `resize`."""
    return dataclasses.replace(resize, is_nearest=True) if holds_ids(name, field) else resize
