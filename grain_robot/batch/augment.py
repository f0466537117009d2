"""Seeded augmentation. Each sample gets one draw, which all frames of its clip share."""

import dataclasses
import math
from typing import Self

import numpy as np

from grain_robot import arguments, threads
from grain_robot.batch.base import RandomTransform
from grain_robot.codecs.resize import cv2
from grain_robot.core.field import computed_field
from grain_robot.core.randomness import Keys
from grain_robot.core.spec import Spec, show, spec_of
from grain_robot.core.tree import Flat, get
from grain_robot.errors import ConfigError

_LUMA = np.array([0.299, 0.587, 0.114])
_TO_YIQ = np.array([_LUMA, [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_FROM_YIQ = np.linalg.inv(_TO_YIQ)


@dataclasses.dataclass(frozen=True)
class ImageTransform(RandomTransform):
    """It changes no shape, and nothing but the pixels of one key."""

    key: str

    def __post_init__(self) -> None:
        arguments.name(f"{type(self).__name__}'s key", self.key)

    def _require_rgb(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        if len(shape) < 3 or shape[-1] != 3 or dtype != np.uint8:
            raise ConfigError(f"{self} needs uint8 RGB images, and {self.key!r} is {show(shape, dtype)}.")

    def _clips(self, batch: Flat) -> np.ndarray:
        """`[B, T, H, W, 3]`, whether or not the key has a time axis."""
        images = get(batch, self.key)
        self._require_rgb(images.shape[1:], images.dtype)
        return np.ascontiguousarray(images).reshape(len(images), -1, *images.shape[-3:])

    def with_spec(self, spec: Spec) -> tuple[Self, Spec]:
        self._require_rgb(spec_of(spec, self.key).field.shape, spec[self.key].dtype)
        return self, spec


@dataclasses.dataclass(frozen=True)
class RandomCrop(ImageTransform):
    """Crops to between `min_scale` and all of each side, keeping the aspect, and scales back to the same size.

    Example:
        RandomCrop("observation/image", min_scale=0.9)
    """

    min_scale: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.number("RandomCrop's min_scale", self.min_scale, 0, 1)

    def apply(self, batch: Flat, keys: Keys) -> Flat:
        clips = self._clips(batch)
        out, size = np.empty_like(clips), np.array(clips.shape[2:4])
        scales = 1 - keys.uniform("scale") * (1 - float(self.min_scale))
        sides = np.maximum(np.round(scales[:, None] * size), 1).astype(int)
        corners = (keys.uniform("corner", (2,)) * (size - sides + 1)).astype(int)

        def work(i: int) -> None:
            (top, left), (height, width) = corners[i], sides[i]
            for frame, target in zip(clips[i], out[i], strict=True):
                cv2.resize(frame[top : top + height, left : left + width], frame.shape[1::-1], dst=target)

        threads.for_each(work, range(len(clips)))
        return {**batch, self.key: out.reshape(batch[self.key].shape)}


@dataclasses.dataclass(frozen=True)
class ColorJitter(ImageTransform):
    """Scales brightness, contrast and saturation by 1 +- their setting, and turns the hue by +- that part of a turn.

    Frames where the key `mask` is False stay as they are.

    Example:
        ColorJitter("observation/image", brightness=0.2, hue=0.05)
    """

    brightness: float = 0.2
    contrast: float = 0.2
    saturation: float = 0.2
    hue: float = 0.05
    mask: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for setting in ("brightness", "contrast", "saturation", "hue"):
            arguments.number(f"ColorJitter's {setting}", getattr(self, setting), 0, 1)
        if self.mask is not None:
            arguments.name("ColorJitter's mask", self.mask)

    def with_spec(self, spec: Spec) -> tuple[Self, Spec]:
        frames = math.prod(spec_of(spec, self.key).shape[:-3])
        if self.mask is not None and (math.prod(spec_of(spec, self.mask).shape), spec[self.mask].dtype) != (
            frames,
            bool,
        ):
            raise ConfigError(f"{self} needs a mask of one bool for each of {frames} frames, not {spec[self.mask]}.")
        return super().with_spec(spec)

    def apply(self, batch: Flat, keys: Keys) -> Flat:
        clips = self._clips(batch)
        out = np.empty_like(clips)
        ranges = np.array([self.brightness, self.contrast, self.saturation, self.hue], np.float64)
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

    def __post_init__(self) -> None:
        arguments.name("AddNoise's key", self.key)
        arguments.number("AddNoise's std", self.std, 0)

    def with_spec(self, spec: Spec) -> tuple[Self, Spec]:
        given = spec_of(spec, self.key)
        if given.dtype.hasobject:
            raise ConfigError(f"{self} needs numbers, and {self.key!r} is text.")
        field = computed_field(
            given.field.shape, given.dtype if given.dtype.kind == "f" else np.float32, given.field.kind
        )
        return self, {**spec, self.key: dataclasses.replace(given, field=field)}

    def apply(self, batch: Flat, keys: Keys) -> Flat:
        value = get(batch, self.key)
        noisy = value + float(self.std) * keys.normal("noise", value.shape[1:])
        return {**batch, self.key: noisy.astype(value.dtype if value.dtype.kind == "f" else np.float32)}
