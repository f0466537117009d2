"""The cached frames of one field at one size. Each row has a fixed slot, so that no index is needed.

A slot is a header and the pixels. The header has a checksum of the table's name, the row and the pixels. So a slot that
was never written, was written in part, or was damaged later, is simply a miss, and writers need no lock.
"""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence

import google_crc32c
import numpy as np

from grain_robot.sources.frame_cache.folder import Folder

_MARK = b"GRFC"  # Tells a header from the zeros of an unwritten slot.
_HEADER_BYTES = len(_MARK) + 4
_SEGMENT_BYTES = 64 << 20
_FEWEST_SEGMENTS = 256  # So that a cap far below the size of a small dataset is used too.
_SECONDS_BETWEEN_MARKS = 60


class Table:
    """No method raises when the disk fails: a frame is then not found, or not kept."""

    def __init__(
        self,
        folder: Folder,
        name: str,
        rows: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        may_evict: Callable[[], bool],
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self._folder, self._name, self._rows, self._may_evict = folder, name, rows, may_evict
        self._path = str(folder.path / name)
        self._slot_bytes = _HEADER_BYTES + math.prod(shape) * dtype.itemsize
        self._segment_rows = max(1, min(max(rows // _FEWEST_SEGMENTS, 8), _SEGMENT_BYTES // self._slot_bytes))
        self._marked_at = -math.inf

    def _header(self, row: int, pixels: np.ndarray) -> bytes:
        start = google_crc32c.value(f"{self._name} {row}".encode())
        return _MARK + google_crc32c.extend(start, pixels).to_bytes(4, "little")

    @contextlib.contextmanager
    def _slot(self, row: int, mode: int) -> Iterator[tuple[int, int]]:
        """The open segment of a row, and the offset of its slot."""
        segment, place = divmod(row, self._segment_rows)
        descriptor = os.open(f"{self._path}/{segment}", mode)
        try:
            yield descriptor, place * self._slot_bytes
        finally:
            os.close(descriptor)

    def mark_in_use(self) -> None:
        if time.monotonic() > self._marked_at + _SECONDS_BETWEEN_MARKS:
            self._marked_at = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(self._path)

    def load(self, row: int, out: np.ndarray) -> bool:
        """Fills `out` with a row's frame, if that is there and intact. If not, `out` may hold anything."""
        header, pixels = bytearray(_HEADER_BYTES), out if out.flags.c_contiguous else np.empty_like(out)
        try:
            with self._slot(row, os.O_RDONLY) as (descriptor, offset):
                count = os.preadv(descriptor, [header, pixels.data], offset)
        except OSError:
            return False
        if count < self._slot_bytes or not header.startswith(_MARK) or header != self._header(row, pixels):
            return False
        if pixels is not out:
            out[...] = pixels
        return True

    def is_vacant(self, row: int) -> bool:
        """Whether a row has not been kept, and there is room for it."""
        try:
            with self._slot(row, os.O_RDONLY) as (descriptor, offset):
                return self._folder.is_writable and os.pread(descriptor, len(_MARK), offset) != _MARK
        except OSError:
            return self._folder.may_have_room

    def keep(self, row: int, pixels: np.ndarray) -> None:
        pixels = np.ascontiguousarray(pixels)
        self._write(row, 0, [self._header(row, pixels), pixels.data])

    def keep_unconfirmed(self, row: int, pixels: np.ndarray) -> bytes | None:
        """Writes a frame that does not count until `confirm` gets the header that this returns."""
        return self._header(row, pixels) if self._write(row, _HEADER_BYTES, [pixels.data]) else None

    def confirm(self, row: int, header: bytes) -> None:
        self._write(row, 0, [header])

    def _write(self, row: int, start: int, parts: Sequence[bytes | memoryview]) -> bool:
        try:
            if not self._folder.is_writable or not self._has_segment(row // self._segment_rows):
                return False
            with self._slot(row, os.O_WRONLY) as (descriptor, offset):
                os.pwritev(descriptor, parts, offset + start)
        except FileNotFoundError:  # The cache is being deleted. The next write makes it anew.
            return False
        except OSError as error:
            self._folder.write_failed(error)
            return False
        return True

    def _has_segment(self, segment: int) -> bool:
        file, rows = f"{self._path}/{segment}", min(self._segment_rows, self._rows - segment * self._segment_rows)
        return os.path.exists(file) or (
            self._folder.may_have_room and self._folder.add_segment(file, rows * self._slot_bytes, self._may_evict())
        )
