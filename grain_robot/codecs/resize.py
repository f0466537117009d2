"""Resizing one image into its place in a batch."""

import dataclasses
import functools
import math
from typing import Literal

import cv2
import numpy as np

cv2.setNumThreads(0)  # We run one image on each core; a pool underneath would only fight ours.


def fitted_size(size: tuple[int, ...], target: tuple[int, int]) -> tuple[int, int]:
    """The size of an image fitted into `target`. openpi's order of operations, which can leave a side one short."""
    ratio = max(size[1] / target[1], size[0] / target[0])
    return max(int(size[0] / ratio), 1), max(int(size[1] / ratio), 1)


@dataclasses.dataclass(frozen=True)
class Resize:
    """`pad` keeps the aspect and centres the picture on black; `fit` leaves the black out. Both antialias.

    `stretch` is plain bilinear sampling to the full size, as MineStudio does it.
    """

    size: tuple[int, int]
    mode: Literal["pad", "fit", "stretch"] = "pad"

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*(fitted_size(shape, self.size) if self.mode == "fit" else self.size), shape[2])

    def content(self, shape: tuple[int, ...]) -> tuple[slice, slice]:
        """Where in the output the picture goes."""
        height, width = self.size if self.mode == "stretch" else fitted_size(shape, self.size)
        top, left = ((self.size[0] - height) // 2, (self.size[1] - width) // 2) if self.mode == "pad" else (0, 0)
        return slice(top, top + height), slice(left, left + width)

    def clear_borders(self, shape: tuple[int, ...], out: np.ndarray, index: np.ndarray | slice) -> None:
        """Blackens the padding of the images `out[index]`."""
        rows, columns = self.content(shape)
        out[index, : rows.start] = 0
        out[index, rows.stop :] = 0
        out[index, :, : columns.start] = 0
        out[index, :, columns.stop :] = 0

    def scale(self, image: np.ndarray, out: np.ndarray) -> None:
        """Fills `out`, which is the `content` part of an output image."""
        if image.shape == out.shape:
            out[...] = image
            return
        method = cv2.INTER_LINEAR
        if image.shape[2] == 1 and image.dtype != np.uint8:
            method = cv2.INTER_NEAREST_EXACT  # A blend of two depths is a surface that is not there.
        elif self.mode != "stretch" and (image.shape[0] > out.shape[0] or image.shape[1] > out.shape[1]):
            across, down = _prefilter(image.shape[1], out.shape[1]), _prefilter(image.shape[0], out.shape[0])
            image = cv2.sepFilter2D(image, -1, across, down, borderType=cv2.BORDER_REFLECT)
        if out.flags.c_contiguous:
            cv2.resize(image, out.shape[1::-1], dst=out, interpolation=method)
        else:
            out[...] = cv2.resize(image, out.shape[1::-1], interpolation=method).reshape(out.shape)


@functools.lru_cache(256)
def _prefilter(before: int, after: int) -> np.ndarray:
    """The short blur that, followed by bilinear sampling, comes closest to Pillow's antialiased bilinear filter.

    That filter is what openpi trains and serves with, and it costs four times as much. The blur is fitted by least
    squares over the phases at which this change of size samples the image.
    """
    scale = before / after
    if scale <= 1:
        return np.ones(1, np.float32)
    radius = max(1, math.ceil(scale - 1))
    phases = (((np.arange(min(after, 256)) + 0.5) * scale - 0.5) % 1)[:, None]
    distance = np.arange(-radius - 1, radius + 3) - phases  # [phases, pixels]

    def triangle(x: np.ndarray) -> np.ndarray:
        return np.maximum(1 - np.abs(x), 0)

    wanted = triangle(distance / scale)
    wanted /= wanted.sum(1, keepdims=True)
    # Each unknown moves weight from the centre to a pair of taps, so the blur is symmetric and sums to one.
    plain = triangle(distance)
    moves = [triangle(distance - tap) + triangle(distance + tap) - 2 * plain for tap in range(1, radius + 1)]
    side = np.linalg.lstsq(np.stack(moves, -1).reshape(-1, radius), (wanted - plain).ravel(), rcond=None)[0]
    side = np.round(side * 256) / 256  # OpenCV then filters in exact fixed point, the same on every processor.
    return np.concatenate([side[::-1], [1 - 2 * side.sum()], side]).astype(np.float32)
