"""The JAX/Grain input pipeline for robot learning.

A preset in `gr.configs` describes how samples are cut from a dataset, and `gr.make_loader` turns it into batches.

Example:
    ```python
    config = gr.configs.droid("data/droid", image_size=(224, 224))
    config.batch_size, config.num_epochs = 16, 1
    for batch in gr.make_loader(config):
        images, actions = batch["observation"]["image"], batch["actions"]
    ```
"""

import importlib
from typing import TYPE_CHECKING, Any

from grain_robot.errors import ConfigError, DamagedRowError, DatasetError, Error, StateError
from grain_robot.version import VERSION as _VERSION

if TYPE_CHECKING:
    from grain_robot import checkpoint, configs, experimental, integrations, recipes, sources, transforms
    from grain_robot.batch.stats import Stats
    from grain_robot.batch.stats_file import load_stats, save_stats
    from grain_robot.conversion.writer import EpisodeWriter
    from grain_robot.exporting.convert import convert
    from grain_robot.formats.opening import open_source
    from grain_robot.inference.serving import serving
    from grain_robot.loading.loader import make_dataset, make_loader
    from grain_robot.scoring.annotate import annotate
    from grain_robot.scoring.quality import quality
    from grain_robot.statistics.compute import compute_stats

__version__ = _VERSION

__all__ = [
    "ConfigError",
    "DamagedRowError",
    "DatasetError",
    "EpisodeWriter",
    "Error",
    "StateError",
    "Stats",
    "annotate",
    "checkpoint",
    "compute_stats",
    "configs",
    "convert",
    "experimental",
    "integrations",
    "load_stats",
    "make_dataset",
    "make_loader",
    "open_source",
    "quality",
    "recipes",
    "save_stats",
    "serving",
    "sources",
    "transforms",
]

# Importing Grain takes seconds, which the command line and conversion workers should not pay.
_HOMES = {
    "EpisodeWriter": "conversion.writer",
    "Stats": "batch.stats",
    "annotate": "scoring.annotate",
    "compute_stats": "statistics.compute",
    "convert": "exporting.convert",
    "load_stats": "batch.stats_file",
    "make_dataset": "loading.loader",
    "make_loader": "loading.loader",
    "open_source": "formats.opening",
    "quality": "scoring.quality",
    "save_stats": "batch.stats_file",
    "serving": "inference.serving",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
