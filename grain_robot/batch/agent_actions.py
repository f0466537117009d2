"""Minecraft's keys and camera movement to MineStudio's two classes, and back."""

import dataclasses
import itertools

import numpy as np

from grain_robot import arguments
from grain_robot.batch import masks
from grain_robot.batch.base import Keyed, Writes
from grain_robot.batch.builtin import SpecTransform
from grain_robot.core.spec import Spec
from grain_robot.core.tree import Flat, get
from grain_robot.errors import ConfigError

# Each group is one digit of `buttons`, the highest first. A digit is 0 for nothing pressed, else 1 + the key's place.
_GROUPS = (
    tuple(f"hotbar.{slot}" for slot in range(1, 10)),
    ("forward", "back"),
    ("left", "right"),
    ("sprint", "sneak"),
    ("use",),
    ("drop",),
    ("attack",),
    ("jump",),
)
_BUTTONS = tuple(itertools.chain.from_iterable(_GROUPS))
_CANCELLING = ("forward", "left")
_INVENTORY = 8640
_BINS = 11
_STILL = 5
_MAX_DEGREES = 10
_BIN_SIZE = 2
_MU = 10


@dataclasses.dataclass(frozen=True)
class _Conversion(SpecTransform):
    key: Keyed
    into: Keyed
    _LISTED = ("key", "into")

    def __post_init__(self) -> None:
        arguments.names(f"{type(self).__name__}' into", self.into or "")
        self._check_lists()

    def _undone(self, prediction: Flat, before: Flat, inverse: "_Conversion") -> Flat:
        """Converts a prediction back. If it already has a key in the original form, that value is kept."""
        rest = {key: value for key, value in prediction.items() if not key.startswith(f"{self.into}/")}
        if len(rest) == len(prediction):
            return prediction
        converted = inverse._apply(prediction, {}).items()
        own = [(key, value) for key, value in converted if key.startswith(f"{self.key}/") and key in before]
        return {key: value.astype(before[key].dtype) for key, value in own} | rest

    def _input(self, batch: Flat, name: str, width: int) -> np.ndarray:
        value = get(batch, f"{self.key}/{name}")
        if np.shape(value)[-1:] != (width,):
            raise ConfigError(f"{self} needs a last axis of {width} in {self.key}/{name}, which is {np.shape(value)}.")
        return value

    def _meanings(self, spec: Spec) -> Spec:
        """The new keys have the camera's time axis, and the masks that it shares with other keys."""
        camera = spec[f"{self.key}/camera"]
        own = masks.masks_named_after(spec, self.key)
        model = dataclasses.replace(camera, masks=tuple(mask for mask in camera.masks if mask.key not in own))
        names = ["buttons", "camera", "inventory", *_BUTTONS]
        return {f"{self.into}/{name}": model for name in names}


@dataclasses.dataclass(frozen=True)
class AgentActions(_Conversion):
    """Turns Minecraft's buttons and camera movement into the two classes that a MineStudio agent predicts.

    It adds `<into>/buttons`, which has 8,641 classes, and `<into>/camera`, which has 121. Each is int64 `[..., 1]`.

    Args:
        key: The group of keys that holds `camera`, in degrees, and the buttons. A missing button counts as not pressed.
            It may be a list of groups.
        into: The group to put the classes in, or a list with one group for each entry of `key`.

    Example:
        ```python
        batch = {"env_action": {"camera": np.zeros((1, 4, 2)), "forward": np.ones((1, 4))}}
        assert T.AgentActions().map(batch)["agent_action"]["buttons"].shape == (1, 4, 1)
        ```
    """

    key: Keyed = "env_action"
    into: Keyed = "agent_action"

    def _undo(self, prediction: Flat, before: Flat) -> Flat:
        return self._undone(prediction, before, EnvActions(self.into, self.key))

    def _written(self, spec: Spec) -> Writes:
        camera = [f"{self.key}/camera", f"{self.key}/inventory"]
        buttons = [f"{self.key}/{name}" for name in _BUTTONS]
        return {f"{self.into}/camera": camera, f"{self.into}/buttons": [*camera, *buttons]}

    def _apply(self, batch: Flat, spec: Spec) -> Flat:
        x = np.clip(self._input(batch, "camera", 2), -_MAX_DEGREES, _MAX_DEGREES) / _MAX_DEGREES
        y = np.sign(x) * (np.log(1.0 + _MU * np.abs(x)) / np.log(1.0 + _MU)) * _MAX_DEGREES
        bins = np.round((y + _MAX_DEGREES) / _BIN_SIZE).astype(np.int64)

        def pressed(name: str) -> np.ndarray:
            return np.asarray(batch.get(f"{self.key}/{name}", 0)) != 0

        buttons = np.zeros(bins.shape[:-1], np.int64)
        for group in _GROUPS:
            digit = np.zeros_like(buttons)
            for place, name in enumerate(group, 1):
                digit = np.where(pressed(name), place, digit)
            if group[0] in _CANCELLING:
                digit = np.where(pressed(group[0]) & pressed(group[1]), 0, digit)
            buttons = buttons * (len(group) + 1) + digit
        buttons = np.where(pressed("inventory"), _INVENTORY, 2 * buttons + (bins != _STILL).any(axis=-1))
        camera = np.where(pressed("inventory"), _BINS * _STILL + _STILL, _BINS * bins[..., 0] + bins[..., 1])
        return {**batch, f"{self.into}/buttons": buttons[..., None], f"{self.into}/camera": camera[..., None]}


@dataclasses.dataclass(frozen=True)
class EnvActions(_Conversion):
    """Undoes `AgentActions`, by adding the twenty buttons and the camera's degrees that two classes stand for.

    Args:
        key: The group of keys that holds the classes `buttons` and `camera`, each `[..., 1]`. It may be a list of
            groups.
        into: The group to put the buttons and `camera` in, or a list with one group for each entry of `key`.

    Example:
        ```python
        prediction = {"agent_action": {"buttons": np.array([[8640]]), "camera": np.array([[60]])}}
        assert T.EnvActions().map(prediction)["env_action"]["inventory"].tolist() == [1]
        ```
    """

    key: Keyed = "agent_action"
    into: Keyed = "env_action"

    def _undo(self, prediction: Flat, before: Flat) -> Flat:
        return self._undone(prediction, before, AgentActions(self.into, self.key))

    def _written(self, spec: Spec) -> Writes:
        buttons = f"{self.key}/buttons"
        writes = {f"{self.into}/{name}": [buttons] for name in (*_BUTTONS, "inventory")}
        return writes | {f"{self.into}/camera": [buttons, f"{self.key}/camera"]}

    def _apply(self, batch: Flat, spec: Spec) -> Flat:
        buttons, camera = (self._input(batch, name, 1)[..., 0] for name in ("buttons", "camera"))
        inventory = buttons == _INVENTORY
        rest, moves = np.divmod(np.where(inventory, 1, buttons), 2)
        u = np.where(moves[..., None], np.stack(np.divmod(camera, _BINS), -1) * _BIN_SIZE / _MAX_DEGREES - 1, 0)
        actions = {
            "camera": _MAX_DEGREES * np.sign(u) * ((1 + _MU) ** np.abs(u) - 1) / _MU,
            "inventory": inventory.astype(np.int64),
        }
        for group in reversed(_GROUPS):
            rest, digit = np.divmod(rest, len(group) + 1)
            actions |= {name: (digit == place).astype(np.int64) for place, name in enumerate(group, 1)}
        return batch | {f"{self.into}/{name}": value for name, value in actions.items()}
