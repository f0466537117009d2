"""The source whose episodes are the elements of a user's random-access source."""

import collections
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot import limits
from grain_robot.core.field import Field
from grain_robot.errors import ConfigError, DatasetError, describe
from grain_robot.formats.elements.columns import ElementColumn, field_of
from grain_robot.formats.elements.elements import Elements, RandomAccess
from grain_robot.formats.elements.ids import id_of
from grain_robot.sources import lasting_ids
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.column import Column
from grain_robot.sources.composed import ColumnSource
from grain_robot.sources.identity import ELEMENTS_FORMAT, evenly_spaced
from grain_robot.sources.info import absent_fields

_ELEMENTS_LOOKED_AT = 24


def has_elements(given: Any) -> bool:
    """Whether something that stands for a dataset is a random-access source, and not a path or a list of datasets."""
    if isinstance(given, list | tuple):
        return bool(given) and isinstance(given[0], Mapping)
    return isinstance(given, RandomAccess) and not isinstance(given, str | bytes | os.PathLike | EpisodeSource)


class ElementSource(ColumnSource):
    def __init__(self, given: RandomAccess) -> None:
        name = type(given).__name__
        count = _count_of(given, name)
        self._elements = Elements(given)
        self._models: dict[str, int] = {}
        self._ids: dict[int, str] = {}
        fields: dict[str, Field] = {}
        unsupported = {}
        for key, values in self._some_values(name, count).items():
            try:
                fields[key], self._models[key] = field_of(values)
            except (ValueError, DatasetError) as error:
                unsupported[key] = (
                    f"{name}: {key!r} cannot be a field: in element {min(values)}, {describe(error)}. Turn it into "
                    "numbers or text with grain.MapDataset.source(source).map(function)."
                )
        super().__init__(fields, np.ones(count, np.int64), name=name)
        self._set_info(format=ELEMENTS_FORMAT, absent=absent_fields(unsupported), unsupported=frozenset(unsupported))

    def _some_values(self, name: str, count: int) -> dict[str, dict[int, Any]]:
        """Each key's values in a few elements. Those that cannot be read are reported in their turn."""
        values: dict[str, dict[int, Any]] = collections.defaultdict(dict)
        faults = []
        for number in sorted({0, *evenly_spaced(count, _ELEMENTS_LOOKED_AT).tolist()}):
            try:
                element = self._elements[number]
            except ValueError as error:
                faults.append(f"Element {number}: {describe(error)}.")
                continue
            except OSError as error:  # Another try might see more, and then give other fields.
                raise _unreadable(name, number, error) from error
            for key, value in element.items():
                if value is not None:
                    values[key][number] = value
        if not values:
            raise DatasetError(f"{name} gives no dict with a value in it. {''.join(faults[:1])}".strip())
        return values

    def _make_column(self, name: str) -> Column:
        return ElementColumn(self._elements, name, self._fields[name], self._models[name])

    def _lasting_ids(self, episodes: Sequence[int]) -> list[str]:
        """Equal elements share an id."""
        for number in episodes:
            if number not in self._ids:
                self._ids[number] = self._id_of(number)
        return [self._ids[number] for number in episodes]

    def _id_of(self, number: int) -> str:
        try:
            return id_of(self._elements[number])
        except ValueError:
            return lasting_ids.UNKNOWN
        except OSError as error:
            raise _unreadable(self.source_info.name, number, error) from error

    def metadata_column(self, key: str) -> list[Any]:
        return [None] * len(self._lengths)


def _unreadable(name: str, number: int, error: OSError) -> DatasetError:
    return DatasetError(f"Cannot read element {number} of {name}: {describe(error)}.")


def _count_of(given: RandomAccess, name: str) -> int:
    if isinstance(given, Mapping):
        raise ConfigError(f"A {name} is no dataset. Give one of its entries, such as ['train'], or a list of dicts.")
    count = len(given)
    if not count:
        raise ConfigError(f"This {name} has no elements.")
    if count > limits.ELEMENTS:
        raise ConfigError(
            f"This {name} has {count} elements, over the limit of {limits.ELEMENTS}. If it is endless, leave out its "
            "repeat(): the loader repeats and shuffles."
        )
    return count
