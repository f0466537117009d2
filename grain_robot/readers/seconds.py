"""A window in seconds, which reads a stream's own messages."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from grain_robot import arguments, limits
from grain_robot.core.field import Field
from grain_robot.errors import ConfigError
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.timed import rules
from grain_robot.sources.timed.moments import Moments
from grain_robot.sources.timed.track import snapped

_LONGEST_IN_SHORT_EPISODES = 15  # seconds


@dataclasses.dataclass(frozen=True, init=False)
class Seconds:
    """A window in seconds from the anchor, for any source that has a rate. It goes wherever a `Window` does.

    It reads the stream's own messages, so a history at 200 Hz is there at 30 steps a second. Its mask is False before
    the episode's first step and after its last.

    Args:
        offsets: A list of offsets from the anchor, in seconds. A single number gives no time axis.
        rule: How the messages give the value at each offset, as for `gr.sources.Stream`. `sum` adds the messages up to
            the next offset, and for the last one over as long a time again.
        padding: `edge` gives the value at the episode's first or last step, and `zero` gives zeros.
        within: The name of a field whose segments the window keeps to, as for `Window`.

    Example:
        ```python
        config = gr.configs.chunks("data/lerobot", {"action": T.Seconds([0, 0.05, 0.1], rule="linear")})
        assert gr.make_loader(config).batch(0)["action"].shape[:2] == (32, 3)
        ```
    """

    offsets: float | tuple[float, ...]
    rule: rules.Rule
    padding: str
    within: str | None = dataclasses.field(default=None, repr=False)

    def __init__(self, offsets: Any, rule: Any = "latest", padding: str = "edge", *, within: str | None = None) -> None:
        offsets = offsets.tolist() if isinstance(offsets, np.ndarray) else offsets
        seconds = []
        for offset in arguments.as_tuple(offsets, limits.WINDOW_STEPS, "A window"):
            seconds.append(arguments.number("A window's offset", offset, -limits.SECONDS, limits.SECONDS))
        if not seconds:
            raise ConfigError("A window needs at least one offset.")
        object.__setattr__(self, "offsets", tuple(seconds) if isinstance(offsets, Iterable) else seconds[0])
        object.__setattr__(self, "rule", rules.checked_rule(rule))
        object.__setattr__(self, "padding", arguments.choice("padding", padding, ("edge", "zero")))
        object.__setattr__(self, "within", None if within is None else arguments.name("within", within))
        if rules.adds(self.rule) and (np.diff(seconds) <= 0).any():
            raise ConfigError("The rule 'sum' adds the messages from each offset up to the next, so they must ascend.")

    def _in_steps(self, source: EpisodeSource) -> np.ndarray:
        if not source.fps:
            raise ConfigError(
                f"{source.source_info.name} does not say how many steps it has in a second, which T.Seconds needs. "
                "Open it with gr.open_source(path, stored_fps=...)."
            )
        return snapped(np.atleast_1d(self.offsets), source.fps)

    def _field_of(self, source: EpisodeSource, name: str, field: Field) -> Field:
        """What the window gives of a field. Refuses one that it cannot read, or that has lost its messages."""
        # An anchor is some whole number of steps into its episode, so one step must fit a copy's rows too.
        seconds = np.append(self._in_steps(source), 1) / (source.fps or 1)
        dataset = source.source_info.name
        longest = source.episode_lengths.max(initial=0) / (source.fps or 1)
        if (reach := np.abs(self.offsets).max()) > max(2 * longest, _LONGEST_IN_SHORT_EPISODES):
            raise ConfigError(
                f"{dataset}: T.Seconds reaches {reach:g} s from its anchor, and the longest episode has "
                f"{longest:.3g} s. Its offsets are seconds, not milliseconds."
            )
        try:
            field = rules.field_under(self.rule, field)
        except ConfigError as error:
            raise ConfigError(f"{dataset}: T.Seconds cannot read {name!r}: {error}") from error
        for sampling in source._column_of(name).samplings():
            if sampling.kept_fps is None:
                continue
            kept_fps = sampling.kept_fps or source.fps or 1
            if (snapped(seconds, kept_fps) % 1).any():
                reason = f"reads at times that are no multiples of 1/{kept_fps:g} s"
            elif sampling.rule != rules.in_words(self.rule):
                reason = f"has the rule {rules.in_words(self.rule)!r}, while the steps were taken by {sampling.rule!r}"
            else:
                continue
            raise ConfigError(
                f"{dataset} has {name!r} only at its steps, and this T.Seconds needs the messages between them: it "
                f"{reason}. A converted or derived field keeps no messages. Read the original, or give the source a "
                "stream for each offset, with its `delay`. A window in steps reads the steps as they are."
            )
        return field

    def _spans(self, source: EpisodeSource) -> np.ndarray:
        """In steps, how far `sum` reaches from each offset."""
        spacing = np.diff(self._in_steps(source))
        return np.append(spacing, spacing[-1] if len(spacing) else 1)

    def _moments(
        self, source: EpisodeSource, centres: np.ndarray, first: np.ndarray, last: np.ndarray
    ) -> tuple[np.ndarray, Moments, np.ndarray]:
        """For each sample and offset: the step at or before it, the moment after that step, and whether it is real.

        `first` and `last` are `[B, 1]`, and give the steps that each sample may reach.
        """
        offsets = self._in_steps(source)
        spans = self._spans(source)
        whole_offsets = np.floor(offsets)
        steps = centres[:, None] + whole_offsets.astype(np.int64)
        fractions = offsets - whole_offsets
        real = (steps >= first) & (steps + (fractions > 0) <= last)
        steps = np.clip(steps, first, last)
        fractions = np.where(real, fractions, 0)
        return steps, Moments(fractions, np.minimum(spans, last + 1 - steps - fractions), self.rule), real
