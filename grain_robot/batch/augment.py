"""Seeded augmentation. Each sample gets one draw, which all frames of its clip share."""

import dataclasses
import itertools
import math
from typing import Self

import numpy as np

from grain_robot import arguments, threads
from grain_robot.batch import masks
from grain_robot.batch.base import Keyed, RandomTransform, Writes
from grain_robot.batch.builtin import KnowsItsInput, one_or_several
from grain_robot.codecs.resize import cv2
from grain_robot.core.corrections import Correction
from grain_robot.core.field import computed_field
from grain_robot.core.ids import is_named_as_mask
from grain_robot.core.randomness import Keys
from grain_robot.core.spec import Spec, show, spec_of
from grain_robot.core.tree import Flat, get
from grain_robot.errors import ConfigError

_LUMA = np.array([0.299, 0.587, 0.114])
_TO_YIQ = np.array([_LUMA, [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_FROM_YIQ = np.linalg.inv(_TO_YIQ)
_DRAWS_A_TASK = 1 << 15  # The arrays that so many draws take stay in a core's cache.


@dataclasses.dataclass(frozen=True)
class OfKeys(KnowsItsInput, RandomTransform):
    """A built-in random transform of one key, or of a list of keys."""

    key: Keyed

    def __post_init__(self) -> None:
        one_or_several(self, "key")

    @property
    def _keys(self) -> tuple[str, ...]:
        return arguments.as_tuple(self.key)

    def draw_name(self) -> str:
        """Names the draws after the first key alone, so that adding further keys does not change them."""
        return f"{type(self).__name__} {self._keys[0]}"

    def _bound_writes(self) -> Writes:
        return {key: [key] for key in self._keys}

    def _keeping_absent(self, batch: Flat, changed: Flat) -> Flat:
        """The batch with these new arrays, in which a sample that lacks a key still has zeros for it."""
        if self._spec is not None:
            for key, values in changed.items():
                if (is_absent := masks.absent_samples(batch, self._input_spec(batch), key)) is not None:
                    values[is_absent] = batch[key][is_absent]
        return batch | changed


class ImageTransform(OfKeys):
    """A random transform that changes only the pixels of its keys, and no shape."""

    def _frame_axes(self, key: str, shape: tuple[int, ...], dtype: np.dtype) -> int:
        """How many of the last axes are one frame. It refuses what this transform cannot work on."""
        if not _is_rgb(shape, dtype):
            raise ConfigError(f"{self} needs uint8 RGB images, and {key!r} is {show(shape, dtype)}.")
        return 3

    def _clips(self, batch: Flat, key: str) -> np.ndarray:
        """A key's images as `[B, T, H, W, ...]`, whether or not the key has a time axis."""
        images = get(batch, key)
        frame = images.shape[-self._frame_axes(key, images.shape[1:], images.dtype) :]
        return np.ascontiguousarray(images).reshape(len(images), -1, *frame)

    def with_spec(self, spec: Spec) -> tuple[Self, Spec]:
        for key in self._keys:
            self._frame_axes(key, spec_of(spec, key).field.shape, spec[key].dtype)
        return self._knowing(spec), spec


def _is_rgb(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    return len(shape) >= 3 and shape[-1] == 3 and dtype == np.uint8


@dataclasses.dataclass(frozen=True)
class RandomCrop(ImageTransform):
    """Crops images at random, keeping their aspect, and scales them back to the same size.

    All frames of one sample get the same crop.

    Args:
        key: The key of uint8 RGB images, or a list of keys that all get the first one's crop, whatever their sizes.
            After the first, a key may be a depth image or a mask, with one channel or none. Those are scaled by taking
            the nearest pixel, as is any image that is named as a mask.
        min_scale: The smallest share of each side that a crop keeps.

    Example:
        ```python
        config = gr.configs.droid("data/droid")
        config.transforms = (T.RandomCrop("observation/image", min_scale=0.9),)
        batch = gr.make_loader(config).batch(0)
        ```
    """

    min_scale: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.number("RandomCrop's min_scale", self.min_scale, 0, 1)

    def _frame_axes(self, key: str, shape: tuple[int, ...], dtype: np.dtype) -> int:
        if key == self._keys[0] or _is_rgb(shape, dtype):
            return super()._frame_axes(key, shape, dtype)
        axes = 3 if len(shape) >= 3 and shape[-1] == 1 else 2
        if len(shape) < axes or dtype.kind not in "biuf" or (axes == 2 and shape[-1] <= 4):
            raise ConfigError(f"{self} needs uint8 RGB or one-channel images, and {key!r} is {show(shape, dtype)}.")
        return axes

    def apply(self, batch: Flat, keys: Keys) -> Flat:
        every = {key: self._clips(batch, key) for key in self._keys}
        size = np.array(every[self._keys[0]].shape[2:4])
        scales = 1 - keys.uniform("scale") * (1 - float(self.min_scale))
        sides = np.maximum(np.round(scales[:, None] * size), 1).astype(int)
        corners = (keys.uniform("corner", (2,)) * (size - sides + 1)).astype(int)
        cropped = {}
        for key, clips in every.items():
            may_blend = _is_rgb(clips.shape[2:], clips.dtype) and not is_named_as_mask(key)
            crop = _blended_crops if may_blend else _nearest_crops
            cropped[key] = crop(clips, corners / size, sides / size).reshape(batch[key].shape)
        return batch | cropped

    def _corrections(self, spec: Spec) -> list[Correction]:
        of_ids = [key for key in self._keys if is_named_as_mask(key) and _is_rgb(spec[key].shape, spec[key].dtype)]
        return [Correction("nearest_ids", f"RandomCrop takes the nearest pixel of the mask {key!r}.") for key in of_ids]


def _blended_crops(clips: np.ndarray, corners: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Each sample's corner and sides `[B, 2]` are shares of the height and the width."""
    out = threads.empty(clips.shape, clips.dtype)
    steps, height, width = clips.shape[1:4]
    size = np.array([height, width])
    lengths = np.maximum(np.round(sides * size), 1).astype(int)
    starts = np.minimum(np.round(corners * size).astype(int), size - lengths)
    boxes = np.hstack([starts, starts + lengths]).tolist()

    def work(sample: int) -> None:
        top, left, bottom, right = boxes[sample]
        for step in range(steps):
            cv2.resize(clips[sample, step, top:bottom, left:right], (width, height), out[sample, step])

    threads.for_each(work, range(len(clips)))
    return out


def _nearest_crops(clips: np.ndarray, corners: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """As `_blended_crops`. A blend of two depths or ids would be a surface or an object that is not there."""
    out = threads.empty(clips.shape, clips.dtype)
    rows, columns = (
        (corners[:, [axis]] * count + (np.arange(count) + 0.5) * sides[:, [axis]]).astype(int)
        for axis, count in enumerate(clips.shape[2:4])
    )

    def work(sample: int) -> None:
        out[sample] = clips[sample].take(rows[sample], axis=1).take(columns[sample], axis=2)

    threads.for_each(work, range(len(clips)))
    return out


@dataclasses.dataclass(frozen=True)
class ColorJitter(ImageTransform):
    """Changes the brightness, contrast, saturation and hue of images at random.

    All frames of one sample get the same change.

    Args:
        key: The key of uint8 RGB images, or a list of keys that all get the same change.
        brightness: The brightness is scaled by a factor between 1 minus this and 1 plus this.
        contrast: The contrast is scaled by a factor between 1 minus this and 1 plus this.
        saturation: The saturation is scaled by a factor between 1 minus this and 1 plus this.
        hue: The hue is turned by up to this share of a whole turn, in either direction.
        mask: A key with one bool for each frame. Frames where it is False stay as they are.

    Example:
        ```python
        config = gr.configs.droid("data/droid")
        config.transforms = (T.ColorJitter("observation/image", brightness=0.2, hue=0.05),)
        batch = gr.make_loader(config).batch(0)
        ```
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
        if self.mask is not None:
            for key in self._keys:
                frames = math.prod(spec_of(spec, key).shape[:-3])
                mask = spec_of(spec, self.mask)
                if (math.prod(mask.shape), mask.dtype) != (frames, bool):
                    raise ConfigError(f"{self} needs a mask of one bool for each of {frames} frames, not {mask}.")
        return super().with_spec(spec)

    def apply(self, batch: Flat, keys: Keys) -> Flat:
        ranges = np.array([self.brightness, self.contrast, self.saturation, self.hue], np.float64)
        draws = (2 * keys.uniform("colour", (4,)) - 1) * ranges
        maps = _colour_maps(draws)
        return self._keeping_absent(batch, {key: self._jittered(batch, key, maps) for key in self._keys})

    def _jittered(self, batch: Flat, key: str, maps: np.ndarray) -> np.ndarray:
        clips = self._clips(batch, key)
        out = threads.empty(clips.shape, clips.dtype)
        tall = (len(clips), -1, *clips.shape[3:])  # A sample's frames, one above the other.
        pictures = clips.reshape(tall)
        targets = out.reshape(tall)
        threads.for_each(lambda sample: cv2.transform(pictures[sample], maps[sample], targets[sample]), range(len(out)))
        if self.mask is not None:
            padding = ~get(batch, self.mask).reshape(clips.shape[:2])
            out[padding] = clips[padding]
        return out.reshape(batch[key].shape)


def _colour_maps(draws: np.ndarray) -> np.ndarray:
    """Affine maps of RGB `[B, 3, 4]`, from the changes `[B, 4]` of brightness, contrast, saturation and hue."""
    brightness, contrast, saturation = 1 + draws[:, :3].T
    angles = 2 * np.pi * draws[:, 3]
    turns = np.zeros((len(draws), 3, 3))
    turns[:, 0, 0] = 1
    turns[:, 1, 1] = turns[:, 2, 2] = saturation * np.cos(angles)
    turns[:, 2, 1] = saturation * np.sin(angles)
    turns[:, 1, 2] = -turns[:, 2, 1]
    maps = np.empty((len(draws), 3, 4))
    maps[..., :3] = (brightness * contrast)[:, None, None] * _FROM_YIQ @ turns @ _TO_YIQ
    maps[..., 3] = 128 * (1 - contrast[:, None])
    return maps


@dataclasses.dataclass(frozen=True)
class AddNoise(OfKeys):
    """Adds Gaussian noise to every number of a key. A key of integers becomes float32.

    Args:
        key: The key, or a list of keys, each of which gets noise of its own.
        std: The standard deviation of the noise.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"observation/state": 0})
        config.transforms = (T.AddNoise("observation/state", std=0.01),)
        batch = gr.make_loader(config).batch(0)
        ```
    """

    std: float

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.number("AddNoise's std", self.std, 0)

    def with_spec(self, spec: Spec) -> tuple[Self, Spec]:
        noisy = dict(spec)
        for key in self._keys:
            given = spec_of(spec, key)
            if given.dtype.hasobject:
                raise ConfigError(f"{self} needs numbers, and {key!r} is text.")
            dtype = given.dtype if given.dtype.kind == "f" else np.float32
            noisy[key] = dataclasses.replace(given, field=computed_field(given.field.shape, dtype, given.field.kind))
        return self._knowing(spec), noisy

    def apply(self, batch: Flat, keys: Keys) -> Flat:
        noisy = {}
        for key in self._keys:
            noisy[key] = self._noisy(get(batch, key), keys, "noise" if key == self._keys[0] else f"noise of {key}")
        return self._keeping_absent(batch, noisy)

    def _noisy(self, values: np.ndarray, keys: Keys, purpose: str) -> np.ndarray:
        width = math.prod(values.shape[1:])
        flat = values.reshape(len(values), width)
        dtype = flat.dtype if flat.dtype.kind == "f" else np.dtype(np.float32)

        def noisy(samples: slice, span: slice) -> np.ndarray:
            return flat[samples, span] + float(self.std) * keys[samples]._normal_at(purpose, span)

        if flat.size <= _DRAWS_A_TASK or not isinstance(flat, np.ndarray):  # A JAX array stays on its devices.
            return noisy(slice(None), slice(0, width)).astype(dtype).reshape(values.shape)
        out = threads.empty(flat.shape, dtype)

        def work(block: tuple[slice, slice]) -> None:
            out[block] = noisy(*block)

        samples_a_task = math.ceil(_DRAWS_A_TASK / width)
        blocks = itertools.product(threads.pieces(len(flat), samples_a_task), threads.pieces(width, _DRAWS_A_TASK))
        threads.for_each(work, blocks)
        return out.reshape(values.shape)
