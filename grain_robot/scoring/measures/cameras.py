"""Watches a camera's frames go by, and keeps only when its picture stood still."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from grain_robot.codecs import decoding
from grain_robot.codecs.encoded import ImageFile
from grain_robot.core.field import Field
from grain_robot.formats.scan import Episode

_BLACK = 8  # No pixel is brighter.
_BLOCKS = 32  # Along each side of a picture, if they then have `_SMALLEST_BLOCK` pixels a side.
_SMALLEST_BLOCK = 4
_ROUNDING = 1  # Of a block's colour.
_NOISE = 6  # What a codec makes of a block's brightness. It changes the colours more.
_SHORTEST_FREEZE = 5  # steps with motion
_MOST_STILLS = 32
_GLIMPSE = (4, 4)


class Stills(NamedTuple):
    """The longest stretches in which a camera's picture stood still while the robot moved.

    Attributes:
        travels: How far the robot moved in each, in usual steps.
        shares: Each one's share of the episode's steps with motion.
        usual_travel: How far it usually moved before the picture changed.
    """

    travels: np.ndarray
    shares: np.ndarray
    usual_travel: float


class Frozen(NamedTuple):
    exactly: Stills
    but_for_noise: Stills  # A working camera that sees nothing move looks like this too.
    is_one_picture: bool


class _Runs:
    """Cuts a camera's steps into runs in which no picture differs from the first by more than a tolerance."""

    def __init__(self, tolerance: int) -> None:
        self.firsts: list[int] = []  # For each step, the first of its run.
        self._tolerance = tolerance
        self._first_picture: np.ndarray | None = None

    def add(self, picture: np.ndarray) -> None:
        first = self._first_picture
        if first is not None and cv2.norm(picture, first, cv2.NORM_INF) <= self._tolerance:
            self.firsts.append(self.firsts[-1])
        else:
            self.firsts.append(len(self.firsts))
            self._first_picture = picture


class Watch:
    """One camera in one episode.

    Attributes:
        black_frames: How many it has.
        glimpses: Tiny copies of its first, middle and last frames.
    """

    def __init__(self, episode: Episode, name: str, field: Field) -> None:
        """Decodes every frame. Raises a DatasetError, or a ValueError for one that does not decode."""
        is_picture = field.dtype == np.uint8
        is_in_colour = is_picture and field.shape[2] >= 3
        self.black_frames = 0
        self.glimpses: list[np.ndarray] = []
        self._is_blank = True
        self._exactly = _Runs(_ROUNDING if is_picture else 0)
        self._but_for_noise = _Runs(_NOISE if is_picture else 0)
        for step, frame in enumerate(_frames(episode, name, field)):
            blocks = _blocks(frame)
            brightness = cv2.cvtColor(blocks, cv2.COLOR_RGB2GRAY) if is_in_colour else blocks
            is_black = is_in_colour and brightness.max() <= _BLACK and frame[..., :3].max() <= _BLACK
            self.black_frames += bool(is_black)
            self._is_blank = self._is_blank and bool(is_black or not blocks.any())
            self._exactly.add(blocks)
            self._but_for_noise.add(brightness)
            if is_picture and step in (0, episode.length // 2, episode.length - 1):
                self.glimpses.append(cv2.resize(blocks, _GLIMPSE, interpolation=cv2.INTER_AREA))

    def frozen(self, travel: np.ndarray) -> Frozen | None:
        """`travel` is the robot's from each step to the next. None if it has none, or if the camera is absent."""
        if self._is_blank or not travel.any():
            return None
        exactly = np.array(self._exactly.firsts)
        but_for_noise = np.array(self._but_for_noise.firsts)
        return Frozen(_stills(exactly, travel), _stills(but_for_noise, travel), is_one_picture=not exactly.any())


def _stills(runs: np.ndarray, travel: np.ndarray) -> Stills:
    """The step that ends a run counts toward its travel, as the picture changed somewhere on the way."""
    moves = travel > 0
    travels = np.bincount(runs[:-1], travel)
    steps = np.bincount(runs[:-1], moves & (runs[1:] == runs[:-1]))
    longest = np.argsort(steps)[-_MOST_STILLS:]
    longest = longest[steps[longest] >= _SHORTEST_FREEZE]
    usual = np.quantile(travels[travels > 0], 0.75, method="higher")
    return Stills(travels[longest], steps[longest] / moves.sum(), float(usual))


def _frames(episode: Episode, name: str, field: Field) -> Iterator[np.ndarray]:
    for step, frame in enumerate(episode.images(name)):
        try:
            yield decoding.pixels_of(frame, field.shape, field.dtype) if isinstance(frame, ImageFile) else frame
        except ValueError as error:
            raise ValueError(f"step {step}: {error}") from error


def _blocks(frame: np.ndarray) -> np.ndarray:
    """The means of blocks of pixels, in which noise cancels out and motion does not."""
    sides = [min(side, max(side // _BLOCKS, _SMALLEST_BLOCK)) for side in frame.shape[:2]]
    rows = frame.shape[0] // sides[0]
    columns = frame.shape[1] // sides[1]
    whole = frame[: rows * sides[0], : columns * sides[1]]  # OpenCV is much faster with whole blocks.
    means = cv2.resize(whole, (columns, rows), interpolation=cv2.INTER_AREA)
    return np.nan_to_num(means, posinf=0, neginf=0) if means.dtype.kind == "f" else means
