"""A faster way through the plain PNG files that datasets hold.

libpng spends about half of its time inflating with zlib. libdeflate inflates much faster but knows nothing of PNG, so
its output is wrapped as an uncompressed PNG for spng to finish.
"""

import struct

import imagecodecs
import numpy as np

from grain_robot.codecs import heap

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # By the number of channels.
_MOST_COMPRESSION = 16  # A flatter picture inflates in less time than the wrapping takes.
# Any chunk followed by its own checksum has this checksum. Starting from it, `_NEXT_CHUNK` leads to the checksum of
# the four bytes "IDAT", so that one call checks all chunks. A call for each would give up the GIL every 8 KiB.
_RESIDUE = 0x2144DF1C
_NEXT_CHUNK = (int.from_bytes(b"IDAT", "little") ^ _RESIDUE).to_bytes(4, "little")


def decode_plain(data: bytes, out: np.ndarray) -> bool:
    """Fills `out` from an intact 8-bit PNG that has no extra chunks. For any other file, it returns False."""
    height, width, channels = out.shape
    if out.dtype != np.uint8 or channels not in _COLOUR_TYPES or len(data) * _MOST_COMPRESSION < out.nbytes:
        return False
    header = struct.pack(">IIBB3x", width, height, 8, _COLOUR_TYPES[channels])
    start = _SIGNATURE + _chunk(b"IHDR", header)
    end = _chunk(b"IEND", b"")
    at = len(start)
    view = memoryview(data)
    pieces = []
    checked: list[bytes | memoryview] = []
    while data[at + 4 : at + 8] == b"IDAT":
        stop = at + 8 + int.from_bytes(data[at : at + 4])
        pieces.append(view[at + 8 : stop])
        checked += _NEXT_CHUNK, pieces[-1], data[stop : stop + 4][::-1]
        at = stop + 4
    if not data.startswith(start) or data[at:] != end:
        return False
    if imagecodecs.deflate_crc32(b"".join(checked), _RESIDUE) != _RESIDUE:
        return False
    size = out.nbytes + height  # Each row starts with the number of its filter.
    heap.keep_freed(4 * size)
    try:
        rows = imagecodecs.deflate_decode(b"".join(pieces), out=size)
        if len(rows) != size:
            return False
        plain = b"".join([start, _chunk(b"IDAT", imagecodecs.deflate_encode(rows, level=0)), end])
        imagecodecs.spng_decode(plain, out=out[..., 0] if channels == 1 else out)
    except RuntimeError:
        return False
    return True


def _chunk(kind: bytes, content: bytes) -> bytes:
    checksum = imagecodecs.deflate_crc32(content, imagecodecs.deflate_crc32(kind))
    return b"".join([len(content).to_bytes(4), kind, content, checksum.to_bytes(4)])
