"""Seeded augmentation. Each sample gets one draw, which all frames of its clip share."""

import dataclasses

import numpy as np

from grain_robot import arguments, threads
from grain_robot.batch.base import RandomTransform
from grain_robot.codecs.resize import cv2
from grain_robot.core.randomness import Keys
from grain_robot.core.tree import Flat, get
from grain_robot.errors import ConfigError

_LUMA = np.array([0.299, 0.587, 0.114])
_TO_YIQ = np.array([_LUMA, [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_FROM_YIQ = np.linalg.inv(_TO_YIQ)


def _clips(batch: Flat, key: str) -> np.ndarray:
    """`[B, T, H, W, 3]`, whether or not the key has a time axis."""
    images = get(batch, key)
    if images.ndim < 4 or images.shape[-1] != 3 or images.dtype != np.uint8:
        raise ConfigError(f"{key!r} is {images.dtype}{images.shape}, not a batch of RGB images.")
    return np.ascontiguousarray(images).reshape(len(images), -1, *images.shape[-3:])


@dataclasses.dataclass(frozen=True)
class RandomCrop(RandomTransform):
    """Crops to between `min_scale` and all of each side, keeping the aspect, and scales back to the same size.

    Example:
        RandomCrop("observation/image", min_scale=0.9)
    """

    key: str
    min_scale: float = 0.9
    _images_only = True

    def apply(self, batch: Flat, keys: Keys) -> Flat:
        clips = _clips(batch, self.key)
        out, size = np.empty_like(clips), np.array(clips.shape[2:4])
        scales = 1 - keys.uniform("scale") * (1 - arguments.number("min_scale", self.min_scale, 0, 1))
        sides = np.maximum(np.round(scales[:, None] * size), 1).astype(int)
        corners = (keys.uniform("corner", (2,)) * (size - sides + 1)).astype(int)

        def work(i: int) -> None:
            (top, left), (height, width) = corners[i], sides[i]
            for frame, target in zip(clips[i], out[i], strict=True):
                cv2.resize(frame[top : top + height, left : left + width], frame.shape[1::-1], dst=target)

        threads.for_each(work, range(len(clips)))
        return {**batch, self.key: out.reshape(batch[self.key].shape)}


@dataclasses.dataclass(frozen=True)
class ColorJitter(RandomTransform):
    """Scales brightness, contrast and saturation by 1 +- their setting, and turns the hue by +- that part of a turn.

    Frames where the key `mask` is False stay as they are.

    Example:
        ColorJitter("observation/image", brightness=0.2, hue=0.05)
    """

    key: str
    brightness: float = 0.2
    contrast: float = 0.2
    saturation: float = 0.2
    hue: float = 0.05
    mask: str | None = None
    _images_only = True

    def apply(self, batch: Flat, keys: Keys) -> Flat:
        clips = _clips(batch, self.key)
        out = np.empty_like(clips)
        ranges = [arguments.number(n, getattr(self, n), 0, 1) for n in ("brightness", "contrast", "saturation", "hue")]
        draws = (2 * keys.uniform("colour", (4,)) - 1) * ranges

        def work(i: int) -> None:
            (brightness, contrast, saturation), angle = 1 + draws[i, :3], 2 * np.pi * draws[i, 3]
            cosine, sine = saturation * np.cos(angle), saturation * np.sin(angle)
            matrix = brightness * contrast * _FROM_YIQ @ [[1, 0, 0], [0, cosine, -sine], [0, sine, cosine]] @ _TO_YIQ
            affine = np.column_stack([matrix, np.full(3, 128 * (1 - contrast))])
            tall = (-1, *clips.shape[3:])
            cv2.transform(clips[i].reshape(tall), affine, dst=out[i].reshape(tall))

        threads.for_each(work, range(len(clips)))
        if self.mask is not None:
            padding = ~get(batch, self.mask).reshape(clips.shape[:2])
            out[padding] = clips[padding]
        return {**batch, self.key: out.reshape(batch[self.key].shape)}


@dataclasses.dataclass(frozen=True)
class AddNoise(RandomTransform):
    """Adds Gaussian noise to every number of a key.

    Example:
        AddNoise("observation/state", std=0.01)
    """

    key: str
    std: float

    def apply(self, batch: Flat, keys: Keys) -> Flat:
        value = get(batch, self.key)
        noisy = value + arguments.number("The noise's std", self.std, 0) * keys.normal("noise", value.shape[1:])
        return {**batch, self.key: noisy.astype(value.dtype if value.dtype.kind == "f" else np.float32)}
