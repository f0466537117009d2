"""Which byte ranges are worth fetching in one request, together with the bytes between them."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from grain_robot.storage.location import Range

Joining: TypeAlias = Callable[[Sequence[Range]], Iterator[tuple[Range, list[int]]]]

_MOST_BYTES = 8 << 20  # Past this, a request's delay is small beside its transfer.
_FREE_GAP = 1024  # Fewer bytes than a request's own headers, such as those between neighbouring records.
# Wider gaps are crossed only in a dense cluster, such as a run of frames of which each sample draws one camera in two.
# Ranges that are near each other by chance, in a shuffle, make no such cluster.
_WIDEST_GAP_IN_RANGES = 12
_FEWEST_IN_A_CLUSTER = 4
_MOST_FETCHED_FOR_ONE_USED = 4


def coalesced(ranges: Sequence[Range]) -> Iterator[tuple[Range, list[int]]]:
    """Yields the range of each request, with the numbers of the given ranges that lie in it."""
    in_order = sorted(range(len(ranges)), key=ranges.__getitem__)
    for whole, numbers in _joined(ranges, in_order, lambda size: max(_WIDEST_GAP_IN_RANGES * size, _FREE_GAP)):
        used = sum(ranges[number][2] for number in numbers)
        if len(numbers) >= _FEWEST_IN_A_CLUSTER and whole[2] <= _MOST_FETCHED_FOR_ONE_USED * used:
            yield whole, numbers
        else:
            yield from _joined(ranges, numbers, lambda size: _FREE_GAP)


def touching(ranges: Sequence[Range]) -> Iterator[tuple[Range, list[int]]]:
    """As `coalesced`, but no byte is fetched that was not asked for."""
    return _joined(ranges, sorted(range(len(ranges)), key=ranges.__getitem__), lambda size: 0)


def _joined(
    ranges: Sequence[Range], in_order: list[int], widest_gap: Callable[[int], int]
) -> Iterator[tuple[Range, list[int]]]:
    file = ""
    start = 0
    stop = 0
    numbers = list[int]()
    for number in in_order:
        name, offset, size = ranges[number]
        if numbers and (name != file or offset - stop > widest_gap(size) or offset + size - start > _MOST_BYTES):
            yield (file, start, stop - start), numbers
            numbers = []
        if not numbers:
            file = name
            start = offset
            stop = offset
        numbers.append(number)
        stop = max(stop, offset + size)
    if numbers:
        yield (file, start, stop - start), numbers
