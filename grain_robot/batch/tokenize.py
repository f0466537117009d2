"""Text to tokens, with the user's tokeniser."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from grain_robot import arguments, limits
from grain_robot.batch.base import Keyed, SpecTransform
from grain_robot.core.spec import Mask, Spec
from grain_robot.core.tree import Flat, get
from grain_robot.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Tokenize(SpecTransform):
    """Replaces text by int32 tokens, cut or padded with 0 to `length`. `masks/<into>` is True on the real ones.

    `key` and `into` may be lists of the same length.

    Example:
        Tokenize(lambda text: list(text.encode()), length=48, key="prompt", into="tokens")
    """

    function: Callable[[str], Sequence[int]]
    length: int
    key: Keyed = "prompt"
    into: Keyed = "tokens"
    _LISTED = ("key", "into")

    def __post_init__(self) -> None:
        arguments.function("Tokenize's function", self.function)
        arguments.integer("Tokenize's length", self.length, 1, limits.DIMENSIONS)
        arguments.names("Tokenize's into", self.into or "")
        self._check_lists()

    def _example(self, spec: Spec) -> Flat:
        """It has no samples, so that the tokeniser is not asked for the empty text, which it may not know."""
        return {key: value[:0] for key, value in super()._example(spec).items()}

    def _meanings(self, spec: Spec) -> Spec:
        mask = Mask(f"masks/{self.into}", "dimension")
        others = (each for each in spec[self.key].masks if each.key != f"masks/{self.key}")
        return {self.into: dataclasses.replace(spec[self.key], masks=(mask, *others))}

    def _apply(self, batch: Flat, spec: Spec) -> Flat:
        texts = get(batch, self.key)
        if texts.dtype.kind not in "OU":
            raise ConfigError(f"Tokenize needs text, and {self.key!r} is {texts.dtype}.")
        distinct, inverse = np.unique(texts.ravel(), return_inverse=True)
        tokens = np.zeros((len(distinct), self.length), np.int32)
        mask = np.zeros(tokens.shape, bool)
        for i, text in enumerate(distinct.tolist()):
            found = self.function(text)[: self.length]
            tokens[i, : len(found)], mask[i, : len(found)] = found, True
        rest = {key: value for key, value in batch.items() if key not in (self.key, f"masks/{self.key}")}
        places = inverse.reshape(texts.shape)
        return {**rest, self.into: tokens[places], f"masks/{self.into}": mask[places]}
