"""Where a dataset is under the root, and which of its episodes Octo trains on."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from grain_robot.errors import ConfigError, DatasetError, describe
from grain_robot.sources import access
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.finding import is_dataset
from grain_robot.sources.splits import select_split
from grain_robot.sources.store.manifest import UNFINISHED
from grain_robot.sources.views import SourceView
from grain_robot.storage.location import Location
from grain_robot.storage.paths import locate

_TRAINING_PERCENT = 95


def find_datasets(root: Any, names: Iterable[str]) -> dict[str, Any]:
    """The path or source of each dataset. One error names all that are missing."""
    if isinstance(root, Mapping | ConfigDict):
        given, where = dict(root.items()), "The dict given as root"
        found: dict[str, Any] = {name: given.get(name) for name in names}
        found |= {name: _newest(locate(each)) or each for name, each in found.items() if _is_one_path(each)}
    else:
        where, found = str(locate(root)), {name: _newest(locate(root) / name) for name in names}
    if missing := [name for name, each in found.items() if each is None]:
        is_too_deep = _is_one_path(root) and _newest(locate(root)) is not None
        raise DatasetError(
            f"{where} lacks {len(missing)} of the {len(found)} datasets: {', '.join(missing)}. Each belongs in "
            "<root>/<name>/<version>, or in <root>/<name>. "
            + (
                "This root is itself a dataset; give the folder that holds it."
                if is_too_deep
                else "Download them, or give a dict of weights that leaves them out."
            )
        )
    return found


def _is_one_path(value: Any) -> bool:
    return value is not None and not isinstance(value, EpisodeSource | Mapping | ConfigDict | list | tuple)


def _newest(folder: Location) -> Location | None:
    """The highest version in a dataset's folder, as TFDS chooses it, or else the folder itself."""
    try:
        inside = folder.folders()
    except OSError as error:
        raise DatasetError(f"Cannot list {folder}: {describe(error)}.") from error
    versions = [name for name in inside if re.fullmatch(r"\d+\.\d+\.\d+", name)]
    versions.sort(key=lambda name: [int(part) for part in name.split(".")], reverse=True)
    candidates = [*(folder / name for name in versions), folder]
    # Opening an unfinished conversion says how to finish it.
    return next((each for each in candidates if is_dataset(each) or UNFINISHED in each.folders()), None)


def octo_split(whole: EpisodeSource, split: str | None) -> EpisodeSource:
    """Without a stored `val` split, `train` and `val` are the first 95% of the training episodes and the rest."""
    splits = access.info_of(whole).splits
    if split not in (None, "train", "val") or "val" in splits or "train" not in splits:
        return select_split(whole, split)
    episodes = np.concatenate(list(splits["train"]))
    cut = round(len(episodes) * _TRAINING_PERCENT / 100)  # This is TFDS's rounding. Importing TFDS would take a second.
    if split == "val" and cut == len(episodes):
        raise ConfigError(
            f"{access.name_of(whole)} has no val split, and the last 5% of its {cut} training episodes are none. "
            "Give a slice instead, such as split='train[-1:]', and train on the others."
        )
    return SourceView(whole, episodes[cut:] if split == "val" else episodes[:cut])
