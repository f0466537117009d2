"""A black camera for a dataset that lacks one."""

import dataclasses

import numpy as np

from grain_robot import arguments
from grain_robot.batch import masks
from grain_robot.batch.base import Keyed, Writes
from grain_robot.batch.builtin import SpecTransform
from grain_robot.core.spec import Mask, Spec
from grain_robot.core.tree import Flat, get
from grain_robot.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class FillCamera(SpecTransform):
    """Adds a black camera if a dataset lacks it, so that datasets with different cameras fit one batch.

    It also adds `camera_masks/<key>`, a bool array `[B]` that is True where the camera is real. Give this transform to
    every dataset of a mixture, so that all have the mask. Every step of an added window counts as padding.

    Args:
        key: The key of the camera, or a list of such keys.
        like: The key of the camera whose shape and type a missing one gets.
        present: A key with one flag for each sample, or a list with one such key for each camera. The mask takes its
            place, and the camera is made black where the flag is False.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"observation/image_0": 0})
        config.transforms = (T.FillCamera("wrist_image", like="observation/image_0"),)
        assert not gr.make_loader(config).batch(0)["camera_masks"]["wrist_image"].any()
        ```
    """

    key: Keyed
    like: str
    present: Keyed | None = dataclasses.field(default=None, kw_only=True)
    _LISTED = ("key", "present")

    def __post_init__(self) -> None:
        arguments.name("FillCamera's like", self.like)
        self._check_lists()

    def _written(self, spec: Spec) -> Writes:
        if self.present is None:
            return {}  # It adds only constants, and only under keys that are not there.
        changed = [self.key, *self._own_time_masks(spec)]
        return {key: [key, self.present] for key in changed} | {f"camera_masks/{self.key}": [self.present]}

    def _apply(self, batch: Flat, spec: Spec) -> Flat:
        model = get(batch, self.like)
        if self.present is not None:
            return self._masked_by(self.present, batch, spec)
        added: Flat = {f"camera_masks/{self.key}": np.full(len(model), self.key in batch)}
        if self.key in batch and (is_absent := masks.absent_samples(batch, spec, self.key)) is not None:
            added[f"camera_masks/{self.key}"] = ~is_absent
        if self.key not in batch:
            added[self.key] = np.zeros(model.shape, model.dtype)
            for old, mask in masks.time_masks_for(spec, self.like, self.key).items():
                added[mask.key] = np.full(batch[old].shape, mask.true_is_pad)
        return added | batch

    def _undo(self, prediction: Flat, before: Flat) -> Flat:
        return prediction

    def _masked_by(self, present: str, batch: Flat, spec: Spec) -> Flat:
        flags = get(batch, present)
        images = get(batch, self.key).copy()
        if flags.size != len(flags) or flags.dtype.hasobject:
            raise ConfigError(f"{self} needs one number or bool a sample in {present!r}, not {spec[present]}.")
        is_there = flags.reshape(len(flags)).astype(bool)
        images[~is_there] = 0
        changed = {self.key: images, f"camera_masks/{self.key}": is_there}
        for key, mask in self._own_time_masks(spec).items():
            changed[key] = np.where(is_there[:, None], batch[key], mask.true_is_pad)
        return masks.without(batch, spec, [present]) | changed

    def _own_time_masks(self, spec: Spec) -> dict[str, Mask]:
        own = masks.masks_named_after(spec, self.key)
        return {mask.key: mask for mask in spec[self.key].masks if mask.over == "time" and mask.key in own}

    def _meanings(self, spec: Spec) -> Spec:
        own = spec[self.key].masks if self.key in spec else masks.time_masks_for(spec, self.like, self.key).values()
        every = tuple(dict.fromkeys([*own, Mask(f"camera_masks/{self.key}", "camera")]))
        return {self.key: dataclasses.replace(spec.get(self.key, spec[self.like]), masks=every)}
