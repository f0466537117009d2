"""Looks up values in an LMDB file, with plain reads.

The LMDB library maps the file into memory and trusts it, so a file that is damaged, or cut short during a run, kills
the process. The file is a B+ tree of pages, and a lookup needs only one page for each level.
"""

import bisect
import contextlib
import struct
from collections.abc import Callable, Iterator

from grain_robot.storage.files import OpenFile
from grain_robot.storage.location import Location
from grain_robot.storage.snapshot import Snapshot

_MAGIC = struct.pack("<I", 0xBEEFC0DE)
_HEADER_SIZES = {1: 16, 3: 24}  # Of a page, for the format versions of LMDB 0.9 and 1.0.
# A meta page: the magic, the format version, the page size, the main tree's root, the last page and the transaction.
_META = struct.Struct("<4sI16xI84xQQQ")
_PAGE = struct.Struct("<HH2x")  # The end of a page's header: its kind, and where its list of nodes ends.
_NODE = struct.Struct("<IHH")  # The value's size or the child's page, the flags, and the key's size.
_BRANCH = 1
_LEAF = 2
_VALUE_ON_OWN_PAGES = 1
_NO_ROOT = 2**64 - 1
_MOST_LEVELS = 32


class LookupFailed(ValueError):
    pass


@contextlib.contextmanager
def reading(file: Location, snapshot: Snapshot) -> Iterator[Callable[[str], bytes]]:
    """Gives a function from a key to its value. Damage and missing keys raise ValueError."""
    with snapshot.opened(file.path) as opened:
        yield _Tree(opened).get


class _Tree:
    def __init__(self, file: OpenFile) -> None:
        self._file = file
        first = self._read(0, max(_HEADER_SIZES.values()) + _META.size)
        self._header = first.find(_MAGIC)
        version = int.from_bytes(first[self._header + 4 : self._header + 8], "little")
        if self._header != _HEADER_SIZES.get(version):
            raise ValueError("the database is damaged, or was not written by a 64-bit LMDB 0.9 or 1.0")
        self._is_aligned = version == 3  # There, keys are padded to even sizes, and offsets leave out the header.
        metas = [_META.unpack_from(first, self._header)]
        self._page_size = metas[0][2]
        metas.append(_META.unpack(self._read(self._page_size + self._header, _META.size)))
        if metas[0][:3] != metas[1][:3] or not 256 <= self._page_size <= 1 << 16:
            raise ValueError("the database is damaged in its first pages")
        # A sound file may end before its last page, if the pages from there on are free.
        *_, self._root, _, _ = max(metas, key=lambda meta: meta[-1])

    def _read(self, offset: int, size: int) -> bytes:
        data = self._file.read(offset, size) if offset + size <= self._file.size else b""
        if len(data) < size:
            raise ValueError("the file is cut short or damaged")
        return data

    def _page(self, number: int, size: int) -> bytes:
        """The start of a page, which begins with its own number."""
        page = self._read(number * self._page_size, size)
        if int.from_bytes(page[:8], "little") != number:
            raise ValueError(f"the database is damaged at page {number}")
        return page

    def get(self, key: str) -> bytes:
        try:
            value = None if self._root == _NO_ROOT else self._find(key.encode())
        except (struct.error, IndexError) as error:
            raise ValueError(f"the database is damaged on the way to the key {key}") from error
        if value is None:
            raise LookupFailed(f"it has no key {key}")
        return value

    def _find(self, key: bytes) -> bytes | None:
        number = self._root
        for _ in range(_MOST_LEVELS):
            page = self._page(number, self._page_size)
            kind, node, found = self._last_node_up_to(page, key)
            if kind == _LEAF:
                return self._value(page, node) if found == key else None
            if kind != _BRANCH:
                break
            low, high, _ = _NODE.unpack_from(page, node)
            number = high << 32 | low
        raise ValueError(f"the database is damaged at page {number}")

    def _last_node_up_to(self, page: bytes, key: bytes) -> tuple[int, int, bytes]:
        """The page's kind, and the offset and key of its last node whose key is no greater, or else of its first."""
        flags, end = _PAGE.unpack_from(page, self._header - _PAGE.size)
        base = self._header if self._is_aligned else 0
        offsets = struct.unpack_from(f"<{(base + end - self._header) // 2}H", page, self._header)

        def key_at(offset: int) -> bytes:
            start = base + offset + _NODE.size
            return page[start : start + _NODE.unpack_from(page, base + offset)[2]]

        offset = offsets[bisect.bisect_right(offsets, key, 1, key=key_at) - 1]
        return flags & (_BRANCH | _LEAF), base + offset, key_at(offset)

    def _value(self, page: bytes, node: int) -> bytes:
        size, flags, key_size = _NODE.unpack_from(page, node)
        start = node + _NODE.size + key_size + (key_size % 2 if self._is_aligned else 0)
        if not flags & _VALUE_ON_OWN_PAGES:
            return struct.unpack_from(f"{size}s", page, start)[0]
        (number,) = struct.unpack_from("<Q", page, start)
        self._page(number, self._header)
        return self._read(number * self._page_size + self._header, size)
