"""Frames that cost a codec what photographs do: textured shapes under a moving camera, with sensor noise."""

from collections.abc import Iterator

import cv2
import numpy as np


def photo_frames(seed: int, count: int, size: tuple[int, int]) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(seed)
    height, width = size[0] * 3 // 2, size[1] * 3 // 2
    scene = np.full((height, width, 3), 128, np.float32)
    for _ in range(40):
        centre, axes = rng.integers((width, height)).tolist(), rng.integers(4, height // 4, 2).tolist()
        cv2.ellipse(scene, centre, axes, rng.uniform(0, 180), 0, 360, rng.uniform(50, 205, 3).tolist(), -1)
    for cell in (64, 32, 16, 8, 4, 2):  # Detail fades with its frequency, as in nature.
        grain = rng.normal(size=(height // cell + 2, width // cell + 2, 1)).astype(np.float32)
        scene += cv2.resize(grain, (width, height), interpolation=cv2.INTER_CUBIC)[..., None] * 6.3 * cell**0.4
    scene = cv2.GaussianBlur(scene, (3, 3), 0.7)
    noise = rng.normal(0, 1.5, (height, width, 3)).astype(np.float32)
    for step in range(count):
        top, left = (int(side / 4 * (1 + np.sin(step / period))) for side, period in zip(size, (37, 53), strict=True))
        y, x = rng.integers(size[0] // 2), rng.integers(size[1] // 2)
        frame = scene[top : top + size[0], left : left + size[1]] + noise[y : y + size[0], x : x + size[1]]
        yield frame.clip(0, 255).astype(np.uint8)
