"""Samplers draw anchors in place of a visit to each one. Their `bind` is the only code in this folder that reads."""

import abc
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from grain_robot import arguments, threads
from grain_robot.core.field import is_float
from grain_robot.errors import ConfigError
from grain_robot.order.anchors import Anchors
from grain_robot.order.draws import Draws, EpisodeDraws, WeightedDraws
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.labels.cells import factorized

_AT_ONCE = 1 << 18


class Sampler(abc.ABC):
    """The base class of samplers, which choose how often each anchor is drawn. A subclass implements `bind`.

    Without a sampler, an epoch visits every anchor once.

    Example:
        ```python
        class UniformDraws:
            def __init__(self, count):
                self.count = count

            def __len__(self):
                return self.count

            def take(self, numbers, keys):
                return keys.integers("anchor", self.count)

        class WithReplacement(R.Sampler):
            def bind(self, anchors, source):
                return UniformDraws(len(anchors))

        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        config.sampler = WithReplacement()
        batch = gr.make_loader(config).batch(0)
        ```
    """

    @abc.abstractmethod
    def bind(self, anchors: Anchors, source: EpisodeSource) -> Draws:
        """Prepares the draws for one dataset, before any batch is read. The example of the class shows how.

        Args:
            anchors: The anchors that the filters kept.
            source: The dataset, with its derived fields.

        Returns:
            An object with two methods. `__len__()` gives the number of samples in an epoch. `take(numbers, keys)` gets
                each sample's number in its epoch and its random key, and returns an anchor's number for each.
        """


@dataclasses.dataclass(frozen=True)
class ByEpisode(Sampler):
    """`count` times an epoch, draws a uniform episode, whatever its length, and then a uniform anchor in it."""

    count: int

    def bind(self, anchors: Anchors, source: EpisodeSource) -> Draws:
        edges = anchors.starts[np.flatnonzero(np.diff(anchors.episodes, prepend=-1, append=-1))]
        return EpisodeDraws(self.count, edges)


@dataclasses.dataclass(frozen=True)
class ByField(Sampler):
    """Weights each anchor by a field, and draws as many times an epoch as there are anchors."""

    field: str

    def __post_init__(self) -> None:
        arguments.name(f"{type(self).__name__}'s field", self.field)

    def _values(self, anchors: Anchors, source: EpisodeSource, kinds: str) -> Iterator[tuple[slice, np.ndarray]]:
        """Yields slices of the anchors, each with the field's values there."""
        field = source._readable_column(self.field).field
        if field.shape not in ((), (1,)) or not (field.dtype.kind in kinds or is_float(field.dtype)):
            raise ConfigError(
                f"{self!r} needs one {'value' if 'O' in kinds else 'number'} for each step, and {self.field!r} of "
                f"{source.source_info.name} is {field}. Make such a field with gr.transforms.Derive."
            )
        for piece, rows in anchors._rows(source.episode_starts):
            yield piece, source._read_by_column(self.field, rows).ravel()

    def _refusal(self, anchors: Anchors, source: EpisodeSource, number: int, value: Any, rule: str) -> ConfigError:
        episode, step, _ = anchors[number]
        return ConfigError(
            f"{self!r}: {self.field!r} is {value} at episode {episode}, step {step} of {source.source_info.name}. "
            f"{rule} Correct it, or drop such steps with gr.transforms.Keep."
        )


class Weighted(ByField):
    """Draws anchors in proportion to a field, with replacement. An epoch has as many draws as there are anchors.

    Args:
        field: A stored, derived or joined field with one number for each step. An anchor whose weight is 0 is never
            drawn. A weight that is negative, infinite or NaN is an error.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"reward": 0})
        config.sampler = R.Weighted("reward")
        assert (gr.make_loader(config).batch(0)["reward"] > 0).all()
        ```
    """

    def bind(self, anchors: Anchors, source: EpisodeSource) -> Draws:
        weights = np.empty(len(anchors))
        for piece, values in self._values(anchors, source, "biuf"):
            if len(wrong := np.flatnonzero(~((values >= 0) & np.isfinite(values)))):
                rule = "A weight must be a finite number, and not negative."
                raise self._refusal(anchors, source, piece.start + wrong[0], values[wrong[0]], rule)
            weights[piece] = values
        if not weights.max():
            raise ConfigError(f"{self!r}: {self.field!r} is 0 at every anchor of {source.source_info.name}.")
        return WeightedDraws(weights)


class Balanced(ByField):
    """Gives each distinct value of a field, such as a task or an operator, an equal share of the draws.

    It draws with replacement. An epoch has as many draws as there are anchors.

    Args:
        field: A stored, derived or joined field with one number or one text for each step.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        config.sampler = R.Balanced("language_instruction")
        batch = gr.make_loader(config).batch(0)
        ```
    """

    def bind(self, anchors: Anchors, source: EpisodeSource) -> Draws:
        weights = np.empty(len(anchors))
        # To save memory, `weights` holds the number of each anchor's group until the weights are known.
        groups, numbers = weights.view(np.int64), dict[Any, int]()
        for piece, values in self._values(anchors, source, "biufO"):
            if is_float(values.dtype) and len(wrong := np.flatnonzero(np.isnan(values))):
                raise self._refusal(anchors, source, piece.start + wrong[0], "NaN", "That belongs to no group.")
            distinct, codes = factorized(values)
            groups[piece] = np.array([numbers.setdefault(value, len(numbers)) for value in distinct])[codes]
        shares = 1 / np.bincount(groups)
        for piece in threads.pieces(len(weights), _AT_ONCE):
            weights[piece] = shares[groups[piece]]
        return WeightedDraws(weights)
