"""The stage that runs openpi's transforms, and whether a state from before its corrections can go on with it."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np

from grain_robot.batch.per_sample import PerSample
from grain_robot.core.corrections import Correction
from grain_robot.core.spec import Spec
from grain_robot.core.tree import Flat
from grain_robot.errors import ConfigError, abridged
from grain_robot.integrations._openpi_absent import Absences
from grain_robot.integrations._openpi_samples import SampleTransforms, is_ours

_EVERY_CAMERA = Correction(
    "openpi_cameras",
    "openpi's transforms get every camera that the repack keeps. A camera that they used for only a few samples could "
    "be black. If they never use it, no sample changes.",
)
_CAMERA_MASKS = Correction("openpi_image_masks", "A camera that FillCamera made black has image_mask False.")
_CHANNELS_FIRST = Correction(
    "openpi_channels",
    "Transforms that were written for a LeRobot dataset get every dataset's images as LeRobot gives them: float32 with "
    "channels first. If they take both forms, no sample changes.",
)


@dataclasses.dataclass(frozen=True, eq=False)
class OpenpiTransforms(PerSample):
    """`example` is a batch of one sample. It is None if there are no images, or openpi's own transforms get them."""

    function: SampleTransforms
    is_lerobot: bool = dataclasses.field(default=False, repr=False)
    could_skip_cameras: bool = dataclasses.field(default=False, repr=False)
    example: Flat | None = dataclasses.field(default=None, repr=False)
    # If each dataset has statistics of its own, openpi's normalisation for each.
    normalizers: Sequence[Any] = dataclasses.field(default=(), repr=False)
    needed: Collection[str] | None = dataclasses.field(default=None, repr=False)  # The keys that a repack keeps.
    late_keys: Collection[str] = dataclasses.field(default=(), repr=False)

    def _for_input(self, spec: Spec) -> Self:
        """A store that is still empty has no keys yet, and a mixture gains keys when it gets its first episodes."""
        require_keys(spec, self.needed, self.function.prompt_from_task, "the data")
        used = [key for key in spec if self.needed is None or key in self.needed]
        cameras = [key for key in used if spec[key].field.kind == "image" and spec[key].dtype == "uint8"]
        absences = Absences.of(spec, used, self.late_keys)
        return dataclasses.replace(
            self, function=dataclasses.replace(self.function, cameras=cameras, absences=absences)
        )

    def _for_datasets(self, names: Sequence[str]) -> Sequence[Self] | None:
        stages = []
        for normalize in self.normalizers:
            transforms = self.function.transforms._replace(normalize=normalize)
            function = dataclasses.replace(self.function, transforms=transforms)
            stages.append(dataclasses.replace(self, function=function, normalizers=()))
        return stages or None

    def _corrections(self, spec: Spec) -> list[Correction]:
        found = [_CAMERA_MASKS] if self.function.absences.cameras else []
        if self.example is None or not self.function.cameras:
            return found
        if self.could_skip_cameras and self._ignores_a_camera(self.example):
            found.append(_EVERY_CAMERA)
        if self.function.channels_first and not self.is_lerobot:
            found.append(_CHANNELS_FIRST)
        return found

    def _ignores_a_camera(self, example: Flat) -> bool:
        """Version 2 states were saved by a loader that left a camera out only if, among others, this sample did so."""
        rng = np.random.default_rng(0)
        noisy = dict(example)
        for key in self.function.cameras:
            noisy[key] = rng.integers(256, size=example[key].shape, dtype=np.uint8)
        expected = self.apply(noisy)
        for key in self.function.cameras:
            found = self.apply(noisy | {key: np.zeros_like(noisy[key])})
            if all(name in found and np.array_equal(found[name], value) for name, value in expected.items()):
                return True
        return False


def require_keys(spec: Spec, needed: Collection[str] | None, prompt_from_task: bool, name: str) -> None:
    given = [key for key in spec if not is_ours(key)]
    missing = set(needed or ()) - {*given, *(["task"] if prompt_from_task and "prompt" in given else [])}
    if missing:
        raise ConfigError(
            f"The data config's repack_transforms need the keys {sorted(missing)}, but "
            f"{name} gives {abridged(given, 30)}. Read or Rename them in its "
            "config, or change repack_transforms."
        )
