"""Text to tokens, with the user's tokeniser."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from grain_robot import arguments
from grain_robot.batch.base import Transform
from grain_robot.core.tree import Flat, get
from grain_robot.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Tokenize(Transform):
    """Replaces text by int32 tokens, cut or padded with 0 to `length`. `masks/<into>` is True on the real ones.

    Example:
        Tokenize(lambda text: list(text.encode()), length=48, key="prompt", into="tokens")
    """

    function: Callable[[str], Sequence[int]]
    length: int
    key: str = "prompt"
    into: str = "tokens"

    def apply(self, batch: Flat) -> Flat:
        texts = get(batch, self.key)
        if texts.dtype.kind not in "OU":
            raise ConfigError(f"Tokenize needs text, and {self.key!r} is {texts.dtype}.")
        distinct, inverse = np.unique(texts.ravel(), return_inverse=True)
        tokens = np.zeros((len(distinct), arguments.integer("Tokenize's length", self.length, 1)), np.int32)
        mask = np.zeros(tokens.shape, bool)
        for i, text in enumerate(distinct.tolist()):
            found = self.function(text)[: self.length]
            tokens[i, : len(found)], mask[i, : len(found)] = found, True
        rest = {key: value for key, value in batch.items() if key not in (self.key, f"masks/{self.key}")}
        rows = inverse.reshape(texts.shape)
        return {**rest, self.into: tokens[rows], f"masks/{self.into}": mask[rows]}
