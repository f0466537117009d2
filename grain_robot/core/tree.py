"""A batch as nested dicts, and as one flat dict whose keys join the nesting with `/`."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from grain_robot.errors import ConfigError, unknown

Flat: TypeAlias = dict[str, np.ndarray]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Flat:
    flat: Flat = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}/") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, name = key.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {}) if isinstance(node, dict) else node
        if not isinstance(node, dict) or name in node:
            raise ConfigError(
                f"The key {key!r} collides with another: one name cannot hold both an array and more keys."
            )
        node[name] = value
    return tree


def get(batch: Flat, key: str) -> np.ndarray:
    if key not in batch:
        raise ConfigError(f"A transform cannot find its input. {unknown('key', key, batch)}")
    return batch[key]
