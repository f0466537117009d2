"""Normalisation statistics, and their file: openpi's `norm_stats.json`."""

import dataclasses
import json
from collections.abc import Mapping

import numpy as np

from grain_robot.errors import ConfigError, DatasetError, describe
from grain_robot.storage import documents
from grain_robot.storage.location import Location, PathLike
from grain_robot.storage.paths import locate

_FILE = "norm_stats.json"
_VERSION = 1  # openpi's own files have none, and are read as this one.
_ARRAYS = ("mean", "std", "min", "max", "q01", "q99")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Stats:
    """Holds the statistics of one key. Each array has one float64 for each dimension of the key's last axis.

    A value that a loaded file leaves out is None.

    Args:
        mean: The mean.
        std: The standard deviation of the population.
        count: The number of vectors that the statistics describe.
        min: The smallest value.
        max: The largest value.
        q01: The 1% quantile.
        q99: The 99% quantile.

    Example:
        ```python
        stats = gr.compute_stats(gr.configs.chunks("data/bridge", {"action": 0}), ["action"])["action"]
        assert isinstance(stats, gr.Stats) and stats.mean.shape == (7,)
        ```
    """

    mean: np.ndarray
    std: np.ndarray  # of the population
    count: int | None = None
    min: np.ndarray | None = None
    max: np.ndarray | None = None
    q01: np.ndarray | None = None
    q99: np.ndarray | None = None


def _file_at(path: PathLike) -> Location:
    location = locate(path)
    return location if location.name.lower().endswith(".json") or location.size() is not None else location / _FILE


def save_stats(stats: Mapping[str, Stats], path: PathLike) -> None:
    """Writes statistics in the format of openpi's `norm_stats.json`.

    Args:
        stats: The statistics of each key, such as from `gr.compute_stats`.
        path: A `.json` file, or a folder to write `norm_stats.json` in.

    Example:
        ```python
        config = gr.configs.droid("data/droid")
        gr.save_stats(gr.compute_stats(config, ["actions"]), "assets/droid")
        ```
    """
    entries = {
        key: {"count": None if each.count is None else int(each.count)}
        | {name: None if getattr(each, name) is None else np.asarray(getattr(each, name)).tolist() for name in _ARRAYS}
        for key, each in stats.items()
    }
    try:
        file = _file_at(path)
        file.parent.write(file.name, json.dumps({"version": _VERSION, "norm_stats": entries}, indent=2).encode())
    except OSError as error:
        raise ConfigError(f"Cannot write statistics to {path}: {describe(error)}.") from error


def load_stats(path: PathLike) -> dict[str, Stats]:
    """Reads the statistics that `gr.save_stats` or openpi wrote.

    Args:
        path: A `.json` file, or a folder that holds `norm_stats.json`.

    Returns:
        The statistics of each key.

    Example:
        ```python
        config = gr.configs.droid("data/droid")
        gr.save_stats(gr.compute_stats(config, ["actions"]), "assets/droid")
        config.transforms = (T.Normalize(gr.load_stats("assets/droid")),)
        ```
    """
    with documents.parsing(locate(path)):
        file = _file_at(path)
    content = documents.read_json(file)
    with documents.parsing(file):
        if content.get("version", _VERSION) > _VERSION:
            raise DatasetError(f"{file} has version {content['version']}, newer than {_VERSION}. Upgrade grain_robot.")
        stats = {}
        for key, entry in content["norm_stats"].items():
            arrays = {
                name: np.array(entry[name], np.float64, ndmin=1) for name in _ARRAYS if entry.get(name) is not None
            }
            if not {"mean", "std"} <= arrays.keys() or len({array.shape for array in arrays.values()}) > 1:
                raise ValueError(f"{key!r} needs a mean and a std, and all its lists of one length")
            if not all(np.isfinite(array).all() for array in arrays.values()) or (arrays["std"] < 0).any():
                raise ValueError(f"{key!r} holds a null, a NaN, an infinity or a negative std")
            stats[key] = Stats(count=entry.get("count"), **arrays)
    return stats
