"""The anchors of one batch, and reads around them."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from grain_robot import arguments
from grain_robot.codecs.resize import Resize
from grain_robot.core.randomness import Keys
from grain_robot.core.tree import Flat
from grain_robot.errors import ConfigError
from grain_robot.readers.frames import Pixels, decoded
from grain_robot.readers.gather import Wanted, batchable_field, read_numbers
from grain_robot.sources.base import EpisodeSource


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Holds the anchors of one batch, and reads fields around them. The loader makes one for its readers.

    Every array is `[B]` and read-only.

    Args:
        episodes: The episode of each anchor.
        steps: The step of each anchor in its episode.
        keys: One random key for each sample, from which all of a reader's draws must come.

    Example:
        ```python
        def progress(plan):
            return plan.steps / plan.lengths

        reader = R.Computed("progress", progress, gr.sources.Field((), np.float32))
        config = gr.configs.chunks("data/bridge", {"action": 0})
        config.readers = [reader]
        batch = gr.make_loader(config).batch(0)
        ```
    """

    _source: EpisodeSource
    episodes: np.ndarray
    steps: np.ndarray
    _labels: np.ndarray  # What a preset marked each anchor with, such as its event.
    keys: Keys
    _pixels: Pixels = dataclasses.field(default=decoded, repr=False)  # For a reader that needs its images at once.

    def __post_init__(self) -> None:
        for name in ("episodes", "steps", "_labels"):  # All the readers of a batch share them.
            object.__setattr__(self, name, _read_only(getattr(self, name)))

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """The number of steps in each anchor's episode."""
        return _read_only(self._source.episode_lengths[self.episodes])

    @functools.cached_property
    def _first_rows(self) -> np.ndarray:
        return _read_only(self._source.episode_starts[self.episodes])

    def _arrays(self, found: Mapping[str, np.ndarray | Wanted]) -> Flat:
        """The same keys, with everything that is only wanted read now."""
        arrays, pending = read_numbers(found)
        return arrays | self._pixels(pending)

    def read(self, field: str, steps: np.ndarray, image_size: tuple[int, int] | None = None) -> np.ndarray:
        """Reads a field at some steps of each anchor's episode.

        Args:
            field: The name of the field.
            steps: Whole steps, as an array `[B]` or `[B, ...]`. They count from the start of the episode. A step
                outside the episode gives its first or last step.
            image_size: The (height, width) to resize images to, keeping their aspect and padding with black.

        Returns:
            A new array, whose shape is that of `steps` followed by that of the field.

        Example:
            ```python
            def last_reward(plan):
                return plan.read("reward", plan.lengths - 1)

            config = gr.configs.chunks("data/bridge", {"action": 0})
            config.readers = [R.Computed("last_reward", last_reward, gr.sources.Field((), np.float32))]
            assert gr.make_loader(config).batch(0)["last_reward"].shape == (32,)
            ```
        """
        steps = np.asarray(steps)
        if steps.shape[:1] != self.steps.shape or steps.dtype.kind not in "iu":
            raise ConfigError(
                f"plan.read({field!r}, steps) needs whole steps for each of {len(self.steps)} samples, not "
                f"{steps.dtype}{list(steps.shape)}."
            )
        resize = None if image_size is None else Resize(arguments.image_size(image_size))
        batchable_field(self._source, field, resize)
        by_sample = (-1, *[1] * (steps.ndim - 1))
        inside = np.clip(steps.astype(np.int64), 0, self.lengths.reshape(by_sample) - 1)
        rows = self._first_rows.reshape(by_sample) + inside
        wanted = Wanted(self._source, self._source._column_of(field).field, [field], rows, resize=resize)
        return self._arrays({field: wanted})[field]


def future_step(plan: Plan) -> np.ndarray:
    """Draws a step for each anchor, uniformly from the anchor to the episode's last step, both included.

    Pass it as the `at` of a `Chunk` to read a goal. Every reader that uses it gets the same step for a sample, so a
    goal's images and state belong together.

    Args:
        plan: The anchors of a batch.

    Returns:
        The steps, as an int64 array `[B]`.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"observation/image_0": 0})
        config.readers = [R.Chunk("goal", "observation/image_0", at=R.future_step)]
        goals = gr.make_loader(config).batch(0)["goal"]
        ```
    """
    first = np.minimum(plan.steps, plan.lengths - 1)
    return first + plan.keys.integers("future step", plan.lengths - first)
