"""Episodes in DROID's shape: a drawn arm reaches for a ball, so the actions can be learnt from what is seen."""

from typing import Any

import numpy as np

from grain_robot.codecs import images
from grain_robot.codecs.resize import cv2

_BALLS = {"red": (220, 60, 50), "green": (60, 170, 80), "blue": (60, 100, 220)}
_CAMERAS = {  # The background's colour, and the direction of x.
    "exterior_image_1_left": ((235, 230, 220), 1),
    "exterior_image_2_left": ((215, 225, 235), 1),
    "wrist_image_left": ((200, 200, 200), -1),
}


def _points(joints: np.ndarray) -> np.ndarray:
    """The base, elbow and tip of a two-link arm, in picture heights."""
    angles = np.cumsum(joints[:2])
    return np.cumsum([[0, 0], *(0.42 * np.stack([np.sin(angles), -np.cos(angles)], -1))], axis=0)


def _draw(joints: np.ndarray, goal: np.ndarray, ball: str, camera: str, size: tuple[int, int]) -> bytes:
    background, direction = _CAMERAS[camera]
    picture = np.full((*size, 3), background, np.uint8)
    arm, target = (
        np.round(_points(each) * [direction * size[0], size[0]] + [size[1] / 2, size[0] * 0.95]).astype(np.int32)
        for each in (joints, goal)
    )
    cv2.circle(picture, target[-1].tolist(), max(2, size[0] // 12), _BALLS[ball], -1, cv2.LINE_AA)
    cv2.polylines(picture, [arm], False, (50, 50, 60), max(1, size[0] // 20), cv2.LINE_AA)
    return images.encode(picture, "jpeg")


def arm_episode(number: int, steps: int, size: tuple[int, int] = (72, 128)) -> dict[str, Any]:
    """Every tenth episode is marked as a failure."""
    rng = np.random.default_rng(number)
    start = rng.uniform(-0.6, 0.6, 2)
    reach = rng.uniform(-1, 1)
    start, goal = (np.resize(each, 7) for each in (start, [reach, 0.6 * reach]))
    path = goal + (start - goal) * 0.93 ** np.arange(steps + 1)[:, None]
    gripper = np.clip(1 - 3 * np.abs(path - goal).max(axis=1, keepdims=True), 0, 1)
    ball = list(_BALLS)[number % len(_BALLS)]
    folder = f"demo/{'failure' if number % 10 == 9 else 'success'}/{number:04d}"
    return {
        **{f"steps/observation/{name}": [_draw(at, goal, ball, name, size) for at in path[:-1]] for name in _CAMERAS},
        "steps/observation/joint_position": path[:-1],
        "steps/observation/gripper_position": gripper[:-1],
        "steps/action_dict/joint_position": path[1:],
        "steps/action_dict/joint_velocity": np.diff(path, axis=0) * 15,
        "steps/action_dict/gripper_position": gripper[1:],
        "steps/language_instruction": [f"reach the {ball} ball"] * steps,
        "steps/language_instruction_2": [f"touch the {ball} ball"] * steps,
        "steps/language_instruction_3": [f"go to the {ball} one"] * steps,
        "episode_metadata/file_path": f"{folder}/trajectory.h5",
        "episode_metadata/recording_folderpath": f"{folder}/recordings/MP4",
    }
