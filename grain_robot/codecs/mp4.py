"""Where the packets of a plain MP4 file lie, from its sample tables.

FFmpeg knows this too, but opening a file with it costs several small frames, and it tells when a reordered frame is
shown only by reading the whole file. A file that is unusual or damaged in any way is left to FFmpeg.
"""

import bisect
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from grain_robot import limits
from grain_robot.codecs.orientation import Orientation, orientation_of

Read: TypeAlias = Callable[[int, int], bytes]  # Takes an offset and a size.

# For each kind of sample description: FFmpeg's decoder, and the box that configures it.
_CODECS = {
    b"avc1": ("h264", b"avcC"),
    b"hvc1": ("hevc", b"hvcC"),
    b"hev1": ("hevc", b"hvcC"),
    b"av01": ("libdav1d", b"av1C"),
}
_WITHOUT_EFFECT = {b"pasp", b"btrt", b"fiel"}  # These boxes of a description do not change the pixels.
_MOST_BOXES = 64
_MOST_REORDERED = 16
_MOST_TABLE_BYTES = 256 << 20
_MOST_PACKETS = 1 << 24


class Format(NamedTuple):
    """All that a decoder is told before its first packet."""

    decoder: str
    extradata: bytes
    size: tuple[int, int]
    colours: tuple[int, int, int, int]  # The primaries, transfer, matrix and range, by FFmpeg's numbers.
    delay: int  # How many frames it must hold back to give them in order.


class Index(NamedTuple):
    """Packets are numbered in the order of decoding, and each holds one frame."""

    format: Format
    tick: float  # seconds
    offsets: np.ndarray
    sizes: np.ndarray
    times: np.ndarray  # When each packet's frame is shown, in ticks.
    order: np.ndarray  # The packets, by ascending time.
    keys: np.ndarray  # The packets at which decoding can begin.
    orientation: Orientation


class Packets(NamedTuple):
    """All that a decoder needs for some frames."""

    format: Format
    runs: list[list[tuple[int, bytes]]]  # Each begins at a key frame, and has the time and the bytes of its packets.


def runs_for(index: Index, times: Sequence[int]) -> list[slice]:
    """The stretches of packets that are decoded for the frames at ascending times. No packet is in two."""
    runs: list[list[int]] = []  # The first and the last packet of each.
    time_of = index.times.item
    for time in times:
        packet = index.order.item(bisect.bisect_right(index.order, time, key=time_of) - 1)
        if not runs or packet > runs[-1][1] + 1:
            key = index.keys.item(bisect.bisect_right(index.keys, time, key=time_of) - 1)
            if not runs or key > runs[-1][1] + 1:
                runs.append([key, packet])
        runs[-1][1] = max(runs[-1][1], packet)
    return [slice(first, last + 1) for first, last in runs]


def next_key_time(index: Index, time: int) -> int:
    """The time of the first key frame after this time, or else one after all frames."""
    place = bisect.bisect_right(index.keys, time, key=index.times.item)
    if place == len(index.keys):
        return index.times.item(index.order.item(-1)) + 1
    return index.times.item(index.keys.item(place))


def spans_of(index: Index, runs: Sequence[slice]) -> list[tuple[int, int]]:
    """The offset and size of each packet of these runs."""
    spans: list[tuple[int, int]] = []
    for run in runs:
        spans += zip(index.offsets[run].tolist(), index.sizes[run].tolist(), strict=True)
    return spans


def packets_of(index: Index, runs: Sequence[slice], contents: Iterable[bytes]) -> Packets:
    """`contents` are the bytes at `spans_of` these runs."""
    remaining = iter(contents)
    return Packets(index.format, [list(zip(index.times[run].tolist(), remaining, strict=False)) for run in runs])


def index_in(data: bytes) -> Index | None:
    """Does what `index_of` does for a file in memory."""
    return index_of(lambda offset, size: data[offset : offset + size], len(data))


def packets_in(data: bytes, index: Index, times: Sequence[int]) -> Packets:
    """The packets for the frames at ascending times, of a file in memory."""
    runs = runs_for(index, times)
    return packets_of(index, runs, [data[offset : offset + size] for offset, size in spans_of(index, runs)])


def index_of(read: Read, size: int) -> Index | None:
    """The index of a file's first video, or None if the file is not plain."""
    try:
        return _index(_movie(read, size), size)
    except (ValueError, LookupError, struct.error):
        return None


def _require(is_plain: object) -> None:
    if not is_plain:
        raise ValueError("the file is not a plain MP4 file")


def _movie(read: Read, size: int) -> bytes:
    start = 0
    for _ in range(_MOST_BOXES):
        header = read(start, 16)
        length, kind = struct.unpack_from(">I4s", header)
        _require(start or kind == b"ftyp")
        if kind == b"moov":
            _require(8 < length <= min(size - start, _MOST_TABLE_BYTES))
            return read(start + 8, length - 8)
        start += struct.unpack_from(">Q", header, 8)[0] if length == 1 else length
        _require(length and start < size)
    raise ValueError("the file has too many boxes")


def _each_box(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    start = 0
    while start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        _require(8 <= length <= len(data) - start)
        yield kind, data[start + 8 : start + length]
        start += length


def _after_dates(header: bytes) -> int:
    """The ticks in a second, which a movie's or a track's header gives after two dates."""
    (ticks,) = struct.unpack_from(">i", header, 20 if header[0] == 1 else 12)
    _require(ticks > 0)
    return ticks


def _matrix(header: bytes, start: int) -> np.ndarray:
    """The display matrix of a movie or a track. It lies at `start`, or later if the header has 64-bit times."""
    start += 12 if header[0] == 1 else 0
    return np.frombuffer(header, ">i4", 9, start).reshape(3, 3) / [1 << 16, 1 << 16, 1 << 30]


def _table(box: bytes, columns: int, dtype: str = ">i4", start: int = 4) -> np.ndarray:
    (count,) = struct.unpack_from(">I", box, start)
    return np.frombuffer(box, dtype, count * columns, start + 4).astype(np.int64).reshape(count, columns)


def _expanded(box: bytes, count: int) -> np.ndarray:
    """One value for each packet, from runs of equal ones."""
    runs = _table(box, 2)
    _require(runs.min() >= 0 and runs[:, 0].sum() == count)
    return runs[:, 1].repeat(runs[:, 0])


def _index(data: bytes, file_size: int) -> Index:
    movie = dict(_each_box(data))
    _require(b"mvex" not in movie)  # It announces fragments, which have tables of their own.
    for track in (dict(_each_box(box)) for kind, box in _each_box(data) if kind == b"trak"):
        media = dict(_each_box(track[b"mdia"]))
        if media[b"hdlr"][8:12] == b"vide":
            break
    else:
        raise ValueError("the file has no video")
    tables = dict(_each_box(dict(_each_box(media[b"minf"]))[b"stbl"]))
    rate = _after_dates(media[b"mdhd"])
    offsets, sizes = _places(tables, file_size)
    count = len(sizes)
    durations = _expanded(tables[b"stts"], count)
    times = durations.cumsum() - durations
    if b"ctts" in tables:
        times += _expanded(tables[b"ctts"], count)
    order = times.argsort(kind="stable")
    shown = times[order]
    first = int(shown[0])
    last = int(shown[-1])
    delay = int((order - np.arange(count)).max())
    _require(order[0] == 0 and delay <= _MOST_REORDERED and (shown[1:] > shown[:-1]).all())
    if b"edts" in track:
        _require_all_shown(dict(_each_box(track[b"edts"]))[b"elst"], first, last, rate, _after_dates(movie[b"mvhd"]))
        times -= first
    keys = _table(tables[b"stss"], 1)[:, 0] - 1 if b"stss" in tables else np.arange(count)
    key_times = times[keys]
    _require(keys[0] == 0 and keys.min() == 0 and (key_times[1:] > key_times[:-1]).all())
    # Every video's index is kept in memory, so each array takes the narrowest type that holds it.
    arrays = ((offsets, file_size), (sizes, file_size), (times, last), (order, count), (keys, count))
    offsets, sizes, times, order, keys = (values.astype(np.min_scalar_type(most)) for values, most in arrays)
    orientation = orientation_of(_matrix(track[b"tkhd"], 40) @ _matrix(movie[b"mvhd"], 36))
    return Index(_format(tables[b"stsd"], delay), 1 / rate, offsets, sizes, times, order, keys, orientation)


def _require_all_shown(edits: bytes, first: int, last: int, rate: int, movie_rate: int) -> None:
    """The usual edit list only moves the first frame to the time 0."""
    count, duration, start, speed = struct.unpack_from(">Iqqi" if edits[0] == 1 else ">IIii", edits, 4)
    _require(count == 1 and speed == 1 << 16 and start == first and last - first < duration * rate // movie_rate)


def _places(tables: dict[bytes, bytes], file_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The packets' offsets and sizes. Packets lie in chunks, one after another."""
    common_size, count = struct.unpack_from(">II", tables[b"stsz"], 4)
    _require(0 < count <= _MOST_PACKETS and common_size * count <= file_size)
    sizes = np.full(count, common_size) if common_size else _table(tables[b"stsz"], 1, start=8)[:, 0]
    chunks = (_table(tables[b"co64"], 1, ">i8") if b"co64" in tables else _table(tables[b"stco"], 1, ">u4"))[:, 0]
    runs = _table(tables[b"stsc"], 3)  # The first chunk from 1, the packets in each chunk, and their description.
    offsets = sizes.cumsum() - sizes
    if len(chunks) == 1:
        _require(runs.tolist() == [[1, count, 1]])
        offsets += chunks[0]
    else:
        lengths = np.diff(runs[:, 0], append=len(chunks) + 1)
        _require(runs[0, 0] == 1 and lengths.min() > 0 and runs[:, 1].min() > 0 and (runs[:, 2] == 1).all())
        packets = runs[:, 1].repeat(lengths)
        _require(packets.sum() == count)
        offsets += (chunks - offsets[packets.cumsum() - packets]).repeat(packets)
    _require(sizes.min() > 0 and offsets.min() >= 0 and (offsets <= file_size - sizes).all())
    return offsets, sizes


def _format(descriptions: bytes, delay: int) -> Format:
    ((kind, description),) = _each_box(descriptions[8:])
    decoder, configuration = _CODECS[kind]
    width, height = struct.unpack_from(">HH", description, 24)
    boxes = dict(_each_box(description[78:]))
    _require(0 < height * width * 3 <= limits.STEP_BYTES and boxes.keys() <= {configuration, b"colr", *_WITHOUT_EFFECT})
    colours = (2, 2, 2, 0)  # unspecified
    if b"colr" in boxes:
        kind, primaries, transfer, matrix, flags = struct.unpack_from(">4sHHHB", boxes[b"colr"])
        _require(kind == b"nclx" and primaries <= 12 and transfer <= 18 and matrix <= 14)
        colours = (primaries, transfer, matrix, 2 if flags & 0x80 else 1)
    return Format(decoder, boxes[configuration], (height, width), colours, delay)
