"""A long list whose items are made when they are needed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
_MOST_KEPT = 8


class Lazy(Sequence[T]):
    """`make(number)` gives an item. The latest are kept, so making one again must give an item that acts the same."""

    def __init__(self, length: int, make: Callable[[int], T]) -> None:
        self._length = length
        self._make = make
        self._item = functools.lru_cache(_MOST_KEPT)(make)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lazy, (self._length, self._make)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, number: Any) -> Any:
        numbers = range(self._length)[number]
        return list(map(self._item, numbers)) if isinstance(numbers, range) else self._item(numbers)


def mapped(function: Callable[[Any], T], items: Sequence[Any]) -> Sequence[T]:
    return Lazy(len(items), functools.partial(_applied, function, items)) if items else ()


def _applied(function: Callable[[Any], T], items: Sequence[Any], number: int) -> T:
    return function(items[number])
