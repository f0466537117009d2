"""Reads an episode's pictures as they are to be written."""

from collections.abc import Iterator

import numpy as np

from grain_robot import threads
from grain_robot.core.field import empty_rows, step_bytes
from grain_robot.core.ids import resize_for
from grain_robot.exporting.lerobot.features import Feature
from grain_robot.exporting.lerobot.plan import Plan
from grain_robot.exporting.lerobot.stats import PixelSample

_PIECE_BYTES = 32 << 20


def frames_of(
    plan: Plan, camera: Feature, episode: int, steps: np.ndarray, sample: PixelSample
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields some of these steps' rows at a time, with their frames. The sample sees them all."""
    stored = plan.source.fields[camera.field_name]
    rows = plan.rows_of(episode)[steps]
    for piece in threads.pieces(len(rows), max(1, _PIECE_BYTES // step_bytes(stored))):
        frames = plan.source._read_by_column(camera.field_name, rows[piece])
        if plan.resize and camera.is_resized:
            resized = empty_rows(camera.field, len(frames))
            for frame, out in zip(frames, resized, strict=True):
                resize_for(camera.field_name, stored, plan.resize).scale(frame, out)
            frames = resized
        sample.add(steps[piece], frames)
        yield rows[piece], frames
