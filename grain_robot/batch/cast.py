"""Changing the type of keys."""

import dataclasses

import numpy as np
import numpy.typing as npt

from grain_robot.batch.base import Writes
from grain_robot.batch.builtin import KeysTransform
from grain_robot.core.spec import Spec, spec_of
from grain_robot.core.tree import Flat, get
from grain_robot.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Cast(KeysTransform):
    """Changes the type of some keys.

    Args:
        keys: The keys to convert.
        dtype: Their new NumPy type.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        config.transforms = (T.Cast(["action"], np.float16),)
        assert gr.make_loader(config).batch(0)["action"].dtype == np.float16
        ```
    """

    dtype: npt.DTypeLike

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            np.dtype(self.dtype)
        except TypeError as error:
            raise ConfigError(f"Cast's dtype must be a NumPy type, such as np.float32, not {self.dtype!r}.") from error

    def _written(self, spec: Spec) -> Writes:
        return {key: [key] for key in self.keys}

    def _apply(self, batch: Flat, spec: Spec) -> Flat:
        try:
            return batch | {key: get(batch, key).astype(self.dtype) for key in self.keys}
        except ValueError as error:
            raise ConfigError(f"{self} cannot convert text that is not a number: {error}.") from error

    def _undo(self, prediction: Flat, before: Flat) -> Flat:
        restored = dict(prediction)
        for key in prediction.keys() & self.keys:
            is_rounded = before[key].dtype.kind in "biu" and prediction[key].dtype.kind not in "biu"
            value = np.rint(prediction[key].astype(np.float64)) if is_rounded else prediction[key]
            restored[key] = value.astype(before[key].dtype)
        return restored

    def _example(self, spec: Spec) -> Flat:
        blank = super()._example(spec)  # Text may hold numbers, which the empty text of a blank sample does not.
        return blank | {
            key: np.full(blank[key].shape, "0", object) for key in self.keys if spec_of(spec, key).dtype.hasobject
        }
