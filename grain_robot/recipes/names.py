"""The names of the datasets in a mixture. No saved state holds them, so they may change in the middle of a run."""

import collections
import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from grain_robot import arguments
from grain_robot.errors import ConfigError, DamagedRowError, Error, unknown


def given_names(members: Any) -> list[str] | None:
    """The keys, if the members of a mixture were given as a dict."""
    if not isinstance(members, Mapping):
        return None
    names = list(arguments.names("the datasets' names", list(members)))
    if numbers := [name for name in names if name.isdecimal()]:
        raise ConfigError(f"The name {numbers[0]!r} could be taken for a dataset's number. Put a letter in it.")
    return names


def default_names(paths: Sequence[str]) -> list[str]:
    """Each dataset's folder, above any folder of a version. Datasets that would share a name get their number too."""
    names = []
    for path in paths:
        folders = [part for part in path.split("/") if not re.fullmatch(r"[\d.]*", part)]
        names.append(re.sub(r"(\.zarr)?(\.zip)?$|\.h(df)?5$|@[0-9a-f]{40}$", "", folders[-1]) if folders else "")
    counts = collections.Counter(names)
    is_usable = [counts[name] == 1 and not re.fullmatch(r"\d*", name) for name in names]
    return [name if is_usable[number] else f"{name}#{number}" for number, name in enumerate(names)]


def number_of(dataset: Any, names: Sequence[str]) -> int:
    """The number of the dataset that a user gave by name or by number."""
    if not isinstance(dataset, str):
        return arguments.integer("dataset", dataset, 0, len(names) - 1)
    if dataset not in names:
        raise ConfigError(unknown("dataset", dataset, names))
    return names.index(dataset)


@contextlib.contextmanager
def naming(dataset: str | int) -> Iterator[None]:
    """Makes our errors say which dataset of a mixture they are about."""
    try:
        yield
    except Error as error:
        remark = f" (In the dataset {dataset!r}.)"
        if isinstance(error, DamagedRowError):
            error.advice += "" if remark in error.advice else remark
        elif remark not in str(error):
            error.args = (f"{error}{remark}",)
        raise
