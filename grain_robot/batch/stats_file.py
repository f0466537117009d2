"""Statistics in files: ours and openpi's `norm_stats.json`, and those of lerobot, OpenVLA and Octo."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from grain_robot.batch.stats import ARRAYS, RULES, ByDataset, ByKey, MaskedStats, Stats, is_by_dataset, rule_of
from grain_robot.errors import ConfigError, DatasetError, describe
from grain_robot.storage import documents
from grain_robot.storage.location import Location, PathLike
from grain_robot.storage.paths import locate

FILE = "norm_stats.json"
_FILES_IN_A_FOLDER = (FILE, "dataset_statistics.json", "stats.json", "meta/stats.json")
# openpi's own files have no version, and are read as 1, whose keys all have the rule `openpi`. Version 3 adds
# statistics for each step and for each dataset, and masks. A file that has none of those is still written as 2.
_PLAIN_VERSION = 2
_NEWEST_VERSION = 3
_OCTOS_QUANTILES = {"q01": "p01", "q99": "p99"}
# lerobot also describes its counters, flags, and the codes that stand for text.
_LEROBOTS_BOOKKEEPING = re.compile(r"(episode_|frame_|\w*task_)?index|timestamp|next\.(done|success)|annotation\..*")


def _is_a_file(location: Location) -> bool:
    return location.name.lower().endswith(".json") or location.size() is not None


def save_stats(stats: ByKey | ByDataset, path: PathLike) -> None:
    """Writes statistics, with their rule, in the format of openpi's `norm_stats.json`.

    Args:
        stats: The statistics of each key, or those of each dataset by name, such as from `gr.compute_stats`.
        path: A `.json` file, or a folder to write `norm_stats.json` in.

    Example:
        ```python
        config = gr.configs.droid("data/droid")
        gr.save_stats(gr.compute_stats(config, ["actions"]), "assets/droid")
        ```
    """
    text = text_of(stats)
    try:
        location = locate(path)
        file = location if _is_a_file(location) else location / FILE
        file.parent.write(file.name, text.encode())
    except OSError as error:
        raise ConfigError(f"Cannot write statistics to {path}: {describe(error)}.") from error


def text_of(stats: Mapping[str, Any]) -> str:
    content: dict[str, Any]
    if is_by_dataset(stats):
        content = {"version": _NEWEST_VERSION, "datasets": {name: _entries_of(own) for name, own in stats.items()}}
    else:
        entries = _entries_of(stats)
        is_plain = all("mask" not in entry and np.ndim(entry["mean"]) < 2 for entry in entries.values())
        content = {"version": _PLAIN_VERSION if is_plain else _NEWEST_VERSION, "norm_stats": entries}
    return json.dumps(content, indent=2)


def _entries_of(stats: ByKey) -> dict[str, dict[str, Any]]:
    return {key: _entry_of(own) for key, own in stats.items()}


def _entry_of(stats: Stats) -> dict[str, Any]:
    entry: dict[str, Any] = {"count": None if stats.count is None else int(stats.count)}
    for name in ARRAYS:
        values = getattr(stats, name)
        entry[name] = None if values is None else np.asarray(values).tolist()
    entry["rule"] = rule_of(stats)
    if entry["rule"] != "openpi":
        entry["corrected"] = stats._is_corrected
    if isinstance(stats, MaskedStats):
        entry["mask"] = np.asarray(stats.mask, bool).tolist()
    return entry


def load_stats(path: PathLike) -> dict[str, Any]:
    """Reads the statistics that `gr.save_stats`, openpi, lerobot, OpenVLA or Octo wrote.

    Of lerobot's, it leaves out what is not to be normalised: pictures, counters such as `index`, the flags `next.done`
    and `next.success`, and the codes under `annotation`.

    Args:
        path: A `.json` file, or a folder that holds `norm_stats.json`, `dataset_statistics.json` or `meta/stats.json`.

    Returns:
        The statistics of each key. A file of several datasets gives such a dict for each name.

    Example:
        ```python
        config = gr.configs.droid("data/droid")
        gr.save_stats(gr.compute_stats(config, ["actions"]), "assets/droid")
        config.transforms = (T.Normalize(gr.load_stats("assets/droid")),)
        ```
    """
    file = _file_to_read(locate(path))
    content = documents.read_json(file)
    with documents.parsing(file):
        is_ours = bool(content.keys() & {"version", "norm_stats"})
        stats = _of_ours(content, file) if is_ours else _of_another_tool(content)
    if is_by_dataset(stats) and len(stats) == 1 and not is_ours:  # OpenVLA names even a lone dataset.
        return next(iter(stats.values()))
    return stats


def _file_to_read(location: Location) -> Location:
    with documents.parsing(location):
        if _is_a_file(location):
            return location
        for name in _FILES_IN_A_FOLDER:
            if (location / name).size() is not None:
                return location / name
    raise DatasetError(
        f"Cannot read {location / FILE}: the file is missing, and so are {', '.join(_FILES_IN_A_FOLDER[1:])}. "
        "gr.compute_stats makes statistics from a dataset.",
        file=str(location / FILE),
    )


def _of_ours(content: Mapping[str, Any], file: Location) -> dict[str, Any]:
    version = _whole_number("the version", content.get("version", 1))
    if version > _NEWEST_VERSION:
        raise DatasetError(f"{file} has version {version}, newer than {_NEWEST_VERSION}. Upgrade grain_robot.")
    if "datasets" in content:
        return {name: _of_keys(entries) for name, entries in content["datasets"].items()}
    return _of_keys(content["norm_stats"])


def _of_keys(entries: Mapping[str, Any]) -> dict[str, Stats]:
    return {key: _stats_of(key, entry) for key, entry in entries.items()}


def _of_another_tool(content: Mapping[str, Any]) -> dict[str, Any]:
    """OpenVLA's file has the keys under each dataset's name, lerobot's has them at the top, and Octo's has either."""
    if _describes_keys(content):
        return _of_foreign_keys(content)
    if not content or not all(isinstance(own, Mapping) and _describes_keys(own) for own in content.values()):
        raise ValueError("'norm_stats' is missing, and it is no file of lerobot's, OpenVLA's or Octo's either")
    return {name: _of_foreign_keys(own) for name, own in content.items()}


def _describes_keys(content: Mapping[str, Any]) -> bool:
    return any(isinstance(entry, Mapping) and entry.keys() & set(ARRAYS) for entry in content.values())


def _of_foreign_keys(content: Mapping[str, Any]) -> dict[str, Stats]:
    found = {}
    for key, entry in content.items():
        if not isinstance(entry, Mapping) or _LEROBOTS_BOOKKEEPING.fullmatch(key):
            continue
        if _numbers(f"the mean of {key!r}", entry.get("mean")).shape[1:] == (1, 1):  # Of a picture's channels.
            continue
        quantiles = {ours: entry.get(octos) for ours, octos in _OCTOS_QUANTILES.items()}
        found[key] = _stats_of(key, {"rule": "guarded", "count": content.get("num_transitions"), **quantiles, **entry})
    return found


def _stats_of(key: str, entry: Mapping[str, Any]) -> Stats:
    arrays = {}
    for name in ARRAYS:
        if entry.get(name) is not None:
            arrays[name] = _numbers(f"the {name} of {key!r}", entry[name])
    if not {"mean", "std"} <= arrays.keys() or len({array.shape for array in arrays.values()}) > 1:
        raise ValueError(f"{key!r} needs a mean and a std, and all its lists of one length")
    if not all(np.isfinite(array).all() for array in arrays.values()) or (arrays["std"] < 0).any():
        raise ValueError(f"{key!r} holds a null, a NaN, an infinity or a negative std")
    rule = entry.get("rule", "openpi")
    if rule not in RULES:
        raise ValueError(f"{key!r} has the rule {rule!r:.40}, which is none of {list(RULES)}")
    count = None if entry.get("count") is None else _whole_number(f"the count of {key!r}", entry["count"])
    if entry.get("mask") is not None:
        arrays["mask"] = _numbers(f"the mask of {key!r}", entry["mask"]).astype(bool)
        if arrays["mask"].shape != arrays["mean"].shape[-1:]:
            raise ValueError(f"the mask of {key!r} needs one entry for each dimension")
    kind = MaskedStats if "mask" in arrays else Stats
    return kind(count=count, rule=rule, _is_corrected=bool(entry.get("corrected")), **arrays)


def _numbers(label: str, given: Any) -> np.ndarray:
    """NumPy also reads numbers that were saved as text."""
    try:
        return np.array(given, np.float64, ndmin=1)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{label} must be numbers, not {given!r:.60}") from error


def _whole_number(label: str, given: Any) -> int:
    numbers = _numbers(label, given)
    if numbers.size != 1 or not numbers.item().is_integer():
        raise ValueError(f"{label} must be a whole number, not {given!r:.60}")
    return int(numbers.item())
