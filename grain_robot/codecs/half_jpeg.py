"""Decodes a JPEG at half its size, where the frame that is made from it stays close to Pillow's.

At half size libjpeg gives the mean of each 2x2 pixels. That turns the finest detail into coarse patterns, which no
later filter can take out: smooth pictures end up within 0.3 of Pillow's, and noise, text or stripes up to 10 away.
Two measures tell them apart, and both depend on the file alone:

- The *roughness* of the half-size picture shows noise and hard edges.
- Stripes of under three pixels leave no roughness there, but they take Huffman codes that photographs rarely need. In
  the standard tables those start with many ones, so they show as *rare bytes* in the file.

The constants were fitted to measurements. `benchmarks.half_jpeg` tries them on new pictures.
"""

import collections
import math
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg

from grain_robot.codecs import scratch

# The most detail that keeps the mean distance from Pillow under 1 of 255, from each ratio of shrinking on.
_MOST_DETAIL = {5.5: 35, 2.75: 20, 2.45: 13, 2: 7}
_WEIGHT_OF_SUBSAMPLING = {"Gray": 1, "444": 1, "420": 1, "422": 1.5}  # At half size, 4:2:2 loses half of its colour.
_SMALLEST_SIDE = 64  # A smaller picture has too few blocks to judge by.
_FIRST_RARE_BYTE = 0xFC
_BASELINE = 0xC0
_HUFFMAN_TABLES = 0xC4
_SCAN = 0xDA
_QUANTISERS = 0xDB
# How the standard's table for the detail of brightness starts: its id, the codes of each length, and the first symbols.
_STANDARD_TABLE = bytes.fromhex("10 0002010303020403050504040000017d 01020300041105122131410613516107")


class _Scan(NamedTuple):
    coded: np.ndarray
    quantiser: float  # The mean step between the values of a coefficient of brightness.


def most_detail(shape: tuple[int, ...], new_shape: tuple[int, ...]) -> float:
    """What `decode` may allow for a picture that is then shrunk so. With 0, none may be decoded at half size."""
    height, width, channels = shape
    # Half of an odd side would be rounded up, which moves the picture.
    if height % 2 or width % 2 or min(height, width) < _SMALLEST_SIDE or channels not in (1, 3):
        return 0
    ratio = min(height / new_shape[0], width / new_shape[1])
    return next((detail for least, detail in _MOST_DETAIL.items() if ratio >= least), 0)


def decode(data: bytes, shape: tuple[int, ...], is_bgr: bool, allowed_detail: float) -> np.ndarray | None:
    """The picture of this shape at half its size, in scratch memory. Damage raises ValueError.

    Returns None for a file that must be decoded in full, as one of another format or size must be.
    """
    scan = _standard_scan(data)
    if scan is None:
        return None
    height, width, stored_colours, subsampling = simplejpeg.decode_jpeg_header(data)
    if (height, width) != shape[:2] or stored_colours not in ("YCbCr", "Gray"):
        return None
    allowed_detail /= _WEIGHT_OF_SUBSAMPLING.get(subsampling, math.inf)
    blocks = height * width / 64
    rare_bytes = np.count_nonzero(scan.coded >= _FIRST_RARE_BYTE) / blocks
    all_bytes = cv2.countNonZero(scan.coded) / blocks  # Zeros may pad the file.
    stripes = 60 * max(rare_bytes - 0.01 * all_bytes, 0) * max(scan.quantiser, 5) ** 0.25  # A few are there by chance.
    # A photograph's bytes foretell its roughness, so most of those that are too rough are not decoded twice.
    likely_roughness = max(0.21 * all_bytes, 10.4 * rare_bytes**0.66) * scan.quantiser**0.6
    if math.hypot(likely_roughness, stripes) >= allowed_detail:
        return None
    half = scratch.frame((height // 2, width // 2, shape[2]))
    colours = "GRAY" if shape[2] == 1 else "BGR" if is_bgr else "RGB"
    simplejpeg.decode_jpeg(data, colours, min_height=height // 2, min_width=width // 2, buffer=half)
    return half if math.hypot(_roughness(half), stripes) < allowed_detail else None


def _standard_scan(data: bytes) -> _Scan | None:
    """None unless it is a baseline JPEG with the standard Huffman tables, which most encoders write by default."""
    if data[:2] != b"\xff\xd8":
        return None
    segments = collections.defaultdict(list)
    at = 2
    while _SCAN not in segments:
        if at + 4 > len(data) or data[at] != 0xFF:
            return None
        end = at + 2 + (data[at + 2] << 8 | data[at + 3])
        segments[data[at + 1]].append(data[at + 4 : end])
        at = end
    tables = b"".join(segments[_HUFFMAN_TABLES])  # A webcam leaves the standard ones out.
    quantisers = b"".join(segments[_QUANTISERS])
    if at >= len(data) or _BASELINE not in segments:
        return None
    if (tables and _STANDARD_TABLE not in tables) or quantisers[:1] != b"\x00":
        return None
    return _Scan(np.frombuffer(data, np.uint8)[at:], sum(quantisers[1:65]) / 64)


def _roughness(image: np.ndarray) -> float:
    """The root mean square of the second differences, down and across. Sums of first differences give it faster."""
    total = 0.0
    for step, weight in ((1, 4), (2, -1)):
        total += weight * cv2.norm(image[step:], image[:-step], cv2.NORM_L2SQR)
        total += weight * cv2.norm(image[:, step:], image[:, :-step], cv2.NORM_L2SQR)
    return math.sqrt(max(total, 0) / image.size)
