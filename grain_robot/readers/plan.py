"""The anchors of one batch, and reads around them."""

import dataclasses
import functools

import numpy as np

from grain_robot import arguments
from grain_robot.codecs.resize import Resize
from grain_robot.core.randomness import Keys
from grain_robot.errors import ConfigError
from grain_robot.readers.gather import FrameReader, Gather, batchable_field
from grain_robot.sources import access
from grain_robot.sources.base import EpisodeSource


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """The anchors of a batch, as readers get them. Every array is `[B]` and read-only.

    Attributes:
        episodes: Each anchor's episode.
        steps: Each anchor's step in its episode.
        lengths: The number of steps in each anchor's episode.
        keys: One random key for each sample, from which every draw must come.

    Example:
        R.Computed("done", lambda plan: plan.steps == plan.lengths - 1, gr.sources.Field((), bool))
    """

    source: EpisodeSource
    episodes: np.ndarray
    steps: np.ndarray
    labels: np.ndarray  # What a preset marked each anchor with, such as its event.
    keys: Keys
    blank_images: bool = False  # Images come as zeros, unread: for statistics, and to learn what a function returns.
    _read_frames: FrameReader = dataclasses.field(default=access.read_frames, repr=False)  # Or a frame cache's.

    def __post_init__(self) -> None:
        for name in ("episodes", "steps", "labels"):  # All the readers of a batch share them.
            object.__setattr__(self, name, _read_only(getattr(self, name)))

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return _read_only(self.source.episode_lengths[self.episodes])

    @functools.cached_property
    def first_rows(self) -> np.ndarray:
        return _read_only(access.episode_starts(self.source)[self.episodes])

    def _new_gather(self) -> Gather:
        return Gather(self.source, self.blank_images, self._read_frames)

    def read(self, field: str, steps: np.ndarray, image_size: tuple[int, int] | None = None) -> np.ndarray:
        """Reads a field at whole steps `[B]` or `[B, ...]` of each anchor's episode, into a new array.

        A step outside the episode gives the episode's first or last step. `image_size` resizes images with padding.
        """
        steps = np.asarray(steps)
        if steps.shape[:1] != self.steps.shape or steps.dtype.kind not in "iu":
            raise ConfigError(
                f"plan.read({field!r}, steps) needs whole steps for each of {len(self.steps)} samples, not "
                f"{steps.dtype}{list(steps.shape)}."
            )
        resize = None if image_size is None else Resize(arguments.image_size(image_size))
        batchable_field(self.source, field, resize)
        by_sample = (-1, *[1] * (steps.ndim - 1))
        inside = np.clip(steps.astype(np.int64), 0, self.lengths.reshape(by_sample) - 1)
        gather = self._new_gather()
        values = gather.add([field], self.first_rows.reshape(by_sample) + inside, resize=resize)
        gather.finish()
        return values


def future_step(plan: Plan) -> np.ndarray:
    """For each anchor, a uniform step from the anchor to the episode's last step, both included.

    Every reader that uses this gets the same step for a sample, so a goal's images and state belong together.

    Example:
        R.Chunk("goal", "observation/image_0", at=R.future_step)
    """
    first = np.minimum(plan.steps, plan.lengths - 1)
    return first + plan.keys.integers("future step", plan.lengths - first)
