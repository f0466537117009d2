"""The transforms that only the MineStudio presets need."""

import numpy as np

from grain_robot.batch.base import Transform
from grain_robot.batch.layout import Cast
from grain_robot.core.tree import Flat


class NarrowFloats(Transform):
    """Makes every float64 key float32, but for `meta_info`, which MineStudio keeps in lists."""

    def apply(self, batch: Flat) -> Flat:
        wide = [key for key, value in batch.items() if value.dtype == np.float64 and not key.startswith("meta_info/")]
        return Cast(wide, np.float32).apply(batch)
