"""What differs between the Open X-Embodiment datasets, as Octo standardises them, and Octo's named mixtures."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot import arguments
from grain_robot.configs._open_x import columns
from grain_robot.configs._open_x.columns import (
    Columns,
    clipped,
    clipped_and_inverted,
    euler_angles,
    inverted,
    joined,
    open_or_closed,
    wrapped,
)
from grain_robot.errors import ConfigError, unknown
from grain_robot.recipes import Recipe
from grain_robot.transforms import ActionsFromStates, BinarizeGripper, Derive, GripperFromCommands

VIEWS = ("primary", "secondary", "wrist")
ACTION = "action"
PROPRIO = "proprio"
INSTRUCTION = "language_instruction"


@dataclasses.dataclass(frozen=True)
class Entry:
    """One dataset. `register_open_x` describes the first fields, and the others serve `corrected`.

    Attributes:
        wraps_angles: The stages that bring differences of angles between -pi and pi.
        decides_gripper: The stages that open or close a gripper that an episode left half closed.
        blanked: The field of the instructions, if Octo blanks them.
        bgr: The cameras that were published in BGR, each with its published size.
        has_failures: Whether its episodes' `success` may be False.
        version: The version to read, if the newest is broken.
    """

    recipe: Recipe
    cameras: Mapping[str, str]
    depth: Mapping[str, str] = dataclasses.field(default_factory=dict)
    grippers: Sequence[int] = (-1,)
    dropped_at_end: int = 0
    wraps_angles: Sequence[Derive] = ()
    decides_gripper: Sequence[Derive] = ()
    blanked: str | None = None
    bgr: Mapping[str, tuple[int, int]] = dataclasses.field(default_factory=dict)
    has_failures: bool = False
    version: str | None = None


def register_open_x(
    name: str,
    recipe: Recipe,
    cameras: Mapping[str, str],
    *,
    depth: Mapping[str, str] | None = None,
    grippers: Sequence[int] = (-1,),
    dropped_at_end: int = 0,
) -> None:
    """Adds a dataset to those that `open_x` and `open_x_mix` know, or replaces what they know about one.

    Args:
        name: The name of the dataset's folder under the root. The dataset may be in any format.
        recipe: The dataset's own stages. After its `derived` stages there must be the vector fields `action` and
            `proprio`, and the text field `language_instruction`. A stored field of such a name needs no stage. The
            recipe's other stages run too.
        cameras: For each of the views `primary`, `secondary` and `wrist` that the dataset has, the field of its images.
        depth: For each view that has depth images, the field of those.
        grippers: The columns of the action that are not normalised.
        dropped_at_end: The number of steps at the end of each episode that count as not being there.

    Example:
        ```python
        recipe = R.Recipe(derived=[T.Derive("proprio", ["observation/state"], np.copy)])
        gr.configs.register_open_x("my_robot", recipe, {"primary": "observation/image_0"})
        batch = gr.make_loader(gr.configs.open_x({"my_robot": "data/bridge"}, "my_robot")).batch(0)
        ```
    """
    if not isinstance(recipe, Recipe):
        raise ConfigError(f"recipe must be a gr.recipes.Recipe, not {recipe!r:.80}.")
    _ENTRIES[arguments.name("name", name)] = Entry(
        recipe,
        _fields_by_view("cameras", cameras),
        _fields_by_view("depth", depth),
        [arguments.integer("Each of grippers", each, None) for each in arguments.as_tuple(grippers)],
        arguments.integer("dropped_at_end", dropped_at_end),
    )


def _fields_by_view(setting: str, given: Any) -> dict[str, str]:
    listed = arguments.mapping(setting, given).items()
    return {arguments.choice("view", view, VIEWS): arguments.name(setting, field) for view, field in listed if field}


def entry_of(name: Any) -> Entry:
    if arguments.name("A dataset's name", name) not in _ENTRIES:
        raise ConfigError(f"{unknown('Open X dataset', name, _ENTRIES)} gr.configs.register_open_x adds another.")
    return _ENTRIES[name]


def places_in_table(name: str, stages: Iterable[object]) -> list[int] | None:
    """The place of each stage among those that the built-in table has for a dataset. None if any is a user's."""
    entry = _BUILT_IN.get(name)
    if entry is None or entry is not entry_of(name):
        return None
    own = [*entry.recipe.derived, *entry.wraps_angles, *entry.decides_gripper]
    place_of_stage = {id(stage): place for place, stage in enumerate(own)}
    try:
        return [place_of_stage[id(stage)] for stage in stages]
    except KeyError:
        return None


def _observed(**names: str) -> dict[str, str]:
    return {view: f"observation/{name}" for view, name in names.items()}


def _action(*parts: Any) -> Derive:
    return joined(ACTION, *parts)


def _proprio(*parts: Any) -> Derive:
    return joined(PROPRIO, *parts)


def _derived(*stages: Any) -> Recipe:
    return Recipe(derived=stages)


_RLDS = "_converted_externally_to_rlds"
_STATE = "observation/state"
_CLOSEDNESS = "action/gripper_closedness_action"
_MOTION = "action/world_vector", "action/rotation_delta"
_COMMANDS = GripperFromCommands(_CLOSEDNESS)
_COMMANDED_ACTION = _COMMANDS, _action(*_MOTION, _CLOSEDNESS)
_CLOSEDNESS_ACTION = _action(*_MOTION, Columns(_CLOSEDNESS, then=clipped_and_inverted))
_AUSTIN_ACTION = _action(Columns(ACTION, 0, 6), Columns(ACTION, -1, None, clipped_and_inverted))
_INVERTED_ACTION = _action(Columns(ACTION, 0, 6), Columns(ACTION, 6, 7, inverted))
_EULER_MOTION = Columns(ACTION, 0, 3), Columns(ACTION, 3, 7, euler_angles)
_OBSERVED = "observation/natural_language_instruction"
_OBSERVED_TEXT = Derive(INSTRUCTION, [_OBSERVED], np.copy)
_ONE_CAMERA = _observed(primary="image")
_TWO_CAMERAS = _observed(primary="image", wrist="wrist_image")

_BUILT_IN = {
    "fractal20220817_data": Entry(
        _derived(
            *_COMMANDED_ACTION,
            _proprio("observation/base_pose_tool_reached", "observation/gripper_closed"),
            _OBSERVED_TEXT,
        ),
        _ONE_CAMERA,
    ),
    "kuka": Entry(
        _derived(
            *_COMMANDED_ACTION,
            _proprio("observation/clip_function_input/base_pose_tool_reached", "observation/gripper_closed"),
        ),
        _ONE_CAMERA,
        blanked=_OBSERVED,
        has_failures=True,
    ),
    "bridge_dataset": Entry(
        _derived(BinarizeGripper(ACTION), ActionsFromStates(ACTION, _STATE, 6), _proprio(_STATE)),
        _observed(primary="image_0", secondary="image_1"),
        dropped_at_end=1,
        wraps_angles=[_action(Columns(ACTION, 0, 3), Columns(ACTION, 3, 6, wrapped), Columns(ACTION, 6, 7))],
        decides_gripper=[_action(Columns(ACTION, 0, 6), Columns(ACTION, 6, 7, open_or_closed))],
    ),
    "taco_play": Entry(
        _derived(
            _action(Columns("action/rel_actions_world", 0, 6), Columns("action/rel_actions_world", -1, None, clipped)),
            _proprio(Columns("observation/robot_obs", 0, 6), Columns("observation/robot_obs", 7, 8)),
            _OBSERVED_TEXT,
        ),
        _observed(primary="rgb_static", wrist="rgb_gripper"),
        _observed(primary="depth_static", wrist="depth_gripper"),
    ),
    "jaco_play": Entry(
        _derived(
            _COMMANDS,
            _action("action/world_vector", [0, 0, 0], _CLOSEDNESS),
            _proprio("observation/end_effector_cartesian_pos"),
            _OBSERVED_TEXT,
        ),
        _observed(primary="image", wrist="image_wrist"),
    ),
    "berkeley_cable_routing": Entry(
        _derived(_action(*_MOTION, [0]), _proprio("observation/robot_state")),
        _observed(primary="image", secondary="top_image", wrist="wrist45_image"),
        blanked=_OBSERVED,
    ),
    "roboturk": Entry(
        _derived(_CLOSEDNESS_ACTION, _proprio([0])),
        _observed(primary="front_rgb"),
        blanked=_OBSERVED,
    ),
    "nyu_door_opening_surprising_effectiveness": Entry(
        _derived(*_COMMANDED_ACTION, _proprio([0])),
        _observed(wrist="image"),
        blanked=_OBSERVED,
    ),
    "viola": Entry(
        _derived(_CLOSEDNESS_ACTION, _proprio("observation/joint_states", "observation/gripper_states")),
        _observed(primary="agentview_rgb", wrist="eye_in_hand_rgb"),
        blanked=_OBSERVED,
    ),
    "berkeley_autolab_ur5": Entry(
        _derived(*_COMMANDED_ACTION, _proprio(Columns("observation/robot_state", 6, 14)), _OBSERVED_TEXT),
        _observed(primary="image", wrist="hand_image"),
        _observed(primary="image_with_depth"),
        bgr={"observation/hand_image": (480, 640)},
    ),
    "toto": Entry(
        _derived(_action(*_MOTION, "action/open_gripper"), _proprio(_STATE)),
        _ONE_CAMERA,
        blanked=_OBSERVED,
    ),
    "language_table": Entry(
        _derived(
            _action(ACTION, [0, 0, 0, 0, 1]),
            _proprio("observation/effector_translation"),
            Derive(INSTRUCTION, ["observation/instruction"], columns.text_of_code_points),
        ),
        _observed(primary="rgb"),
    ),
    f"stanford_hydra_dataset{_RLDS}": Entry(
        _derived(_INVERTED_ACTION, _proprio(Columns(_STATE, 0, 3), Columns(_STATE, 7, 10), Columns(_STATE, -3, -2))),
        _TWO_CAMERAS,
        blanked=INSTRUCTION,
        bgr=dict.fromkeys(_TWO_CAMERAS.values(), (240, 320)),
    ),
    f"austin_buds_dataset{_RLDS}": Entry(
        _derived(_AUSTIN_ACTION, _proprio(Columns(_STATE, 0, 8))),
        _TWO_CAMERAS,
        blanked=INSTRUCTION,
    ),
    f"austin_sailor_dataset{_RLDS}": Entry(
        _derived(_AUSTIN_ACTION, _proprio(_STATE)),
        _TWO_CAMERAS,
        blanked=INSTRUCTION,
    ),
    f"austin_sirius_dataset{_RLDS}": Entry(
        _derived(_AUSTIN_ACTION, _proprio(_STATE)),
        _TWO_CAMERAS,
        blanked=INSTRUCTION,
    ),
    "utaustin_mutex": Entry(
        _derived(_AUSTIN_ACTION, _proprio(Columns(_STATE, 0, 8))),
        _TWO_CAMERAS,
        blanked=INSTRUCTION,
        bgr=dict.fromkeys(_TWO_CAMERAS.values(), (128, 128)),
    ),
    f"nyu_franka_play_dataset{_RLDS}": Entry(
        _derived(_action(Columns(ACTION, -8, -2), Columns(ACTION, -2, -1, clipped)), _proprio(Columns(_STATE, -6))),
        _observed(primary="image", secondary="image_additional_view"),
        _observed(primary="depth", secondary="depth_additional_view"),
        blanked=INSTRUCTION,
    ),
    f"furniture_bench_dataset{_RLDS}": Entry(
        _derived(
            _action(*_EULER_MOTION, Columns(ACTION, -1, None, clipped_and_inverted)),
            _proprio(Columns(_STATE, 0, 7), Columns(_STATE, -1)),
        ),
        _TWO_CAMERAS,
    ),
    f"ucsd_kitchen_dataset{_RLDS}": Entry(
        _derived(_action(Columns(ACTION, 0, -1)), _proprio(Columns(_STATE, 0, 7))), _ONE_CAMERA
    ),
    "bc_z": Entry(
        _derived(
            _action(
                Columns("action/future/xyz_residual", 0, 3),
                Columns("action/future/axis_angle_residual", 0, 3),
                Columns("action/future/target_close", 0, 1, inverted),
            ),
            _proprio("observation/present/xyz", "observation/present/axis_angle", "observation/present/sensed_close"),
            _OBSERVED_TEXT,
        ),
        _ONE_CAMERA,
        version="0.1.0",
    ),
    f"dlr_edan_shared_control{_RLDS}": Entry(_derived(_INVERTED_ACTION, _proprio(_STATE)), _ONE_CAMERA),
    f"iamlab_cmu_pickup_insert{_RLDS}": Entry(
        _derived(_action(*_EULER_MOTION, Columns(ACTION, 7, 8)), _proprio(Columns(_STATE, 0, 8))), _TWO_CAMERAS
    ),
    "berkeley_fanuc_manipulation": Entry(
        _derived(_action(ACTION, Columns(_STATE, 6, 7, inverted)), _proprio(Columns(_STATE, 0, 7))),
        _TWO_CAMERAS,
        bgr=dict.fromkeys(_TWO_CAMERAS.values(), (224, 224)),
    ),
    "cmu_stretch": Entry(
        _derived(_action(Columns(ACTION, 0, -1)), _proprio(Columns(_STATE, 0, 3), [0, 0, 0], Columns(_STATE, -1))),
        _ONE_CAMERA,
    ),
}
_ENTRIES = dict(_BUILT_IN)  # With those that users register.

_GOOGLE_AND_BRIDGE = {"fractal20220817_data": 0.54087122203, "kuka": 0.8341046294, "bridge_dataset": 1.0}
# Saved states depend on the order of the datasets.
MIXES: dict[str, dict[str, float]] = {
    "bridge": {"bridge_dataset": 1},
    "rtx": _GOOGLE_AND_BRIDGE
    | {
        "taco_play": 2,
        "jaco_play": 2,
        "berkeley_cable_routing": 3,
        "roboturk": 1,
        "nyu_door_opening_surprising_effectiveness": 5,
        "viola": 2,
        "berkeley_autolab_ur5": 1,
        "toto": 1,
    },
    "oxe_magic_soup": _GOOGLE_AND_BRIDGE
    | {
        "taco_play": 2,
        "jaco_play": 1,
        "berkeley_cable_routing": 1,
        "roboturk": 2,
        "nyu_door_opening_surprising_effectiveness": 1,
        "viola": 2,
        "berkeley_autolab_ur5": 2,
        "toto": 1,
        "language_table": 0.1,
        f"stanford_hydra_dataset{_RLDS}": 2,
        f"austin_buds_dataset{_RLDS}": 1,
        f"nyu_franka_play_dataset{_RLDS}": 3,
        f"furniture_bench_dataset{_RLDS}": 0.1,
        f"ucsd_kitchen_dataset{_RLDS}": 2,
        f"austin_sailor_dataset{_RLDS}": 1,
        f"austin_sirius_dataset{_RLDS}": 1,
        "bc_z": 0.2,
        f"dlr_edan_shared_control{_RLDS}": 1,
        f"iamlab_cmu_pickup_insert{_RLDS}": 1,
        "utaustin_mutex": 1,
        "berkeley_fanuc_manipulation": 2,
        "cmu_stretch": 1,
    },
}
