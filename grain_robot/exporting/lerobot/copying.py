"""Finds what of a camera can be written as it is stored."""

import numpy as np
import simplejpeg

from grain_robot.codecs import images, remuxing
from grain_robot.codecs.encoded import ImageFile
from grain_robot.core.rows import expand
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.column import RowFault

_RGB_OF_BYTES = b"\x08\x02"  # The depth and the colour type in a PNG's header.


def runs_of(source: EpisodeSource, name: str, episodes: np.ndarray) -> list[range]:
    """Cuts these episodes into runs, by their places. The video of a run can only be copied as one.

    An episode joins the run before it if it goes on with that run's frames, and does not begin at a key frame.
    """
    if name not in source.source_info.videos:
        return [range(place, place + 1) for place in range(len(episodes))]
    column = source._column_of(name)
    firsts = []
    following = None  # The stored column and row that come after the last episode's.
    for place, episode in enumerate(episodes.tolist()):
        rows = source._rows_of_episode(episode)
        stored, *others = column.located(rows)
        is_steady = not others and bool((np.diff(stored.rows) == 1).all())
        goes_on = is_steady and following == (stored.column, stored.rows[0])
        with source._wording_faults(name, rows):
            if not (goes_on and remuxing.needs_earlier_frames(column.fetch(rows[:1]))):
                firsts.append(place)
        following = (stored.column, stored.rows[-1] + 1) if is_steady else None
    return list(map(range, firsts, [*firsts[1:], len(episodes)]))


def copied_pieces(source: EpisodeSource, name: str, episodes: np.ndarray) -> list[remuxing.Piece] | None:
    """A run's video, or None if it is no video, is changed, or cannot be cut from the frames around it."""
    if name not in source.source_info.videos:
        return None
    rows = expand(source.episode_starts[episodes], source.episode_lengths[episodes])
    column = source._column_of(name)
    with source._wording_faults(name, rows):
        try:
            return remuxing.pieces_of(column.fetch(rows))
        except ValueError:  # If that is damage, decoding says at which step.
            return None
        except OSError as error:
            raise RowFault(0, source._file_of_row(name, int(rows[0])), error) from error


def codec_of_whole_copy(source: EpisodeSource, name: str) -> str | None:
    """The camera's codec, if it has only one and every episode can be copied."""
    episodes = np.flatnonzero(source.episode_lengths)
    codecs = set()
    for run in runs_of(source, name, episodes):
        pieces = copied_pieces(source, name, episodes[run])
        if not pieces:
            return None
        codecs.add(pieces[0].codec)
    return codecs.pop() if len(codecs) == 1 else None


def copied_files(source: EpisodeSource, name: str, rows: np.ndarray, codec: str | None) -> list[bytes | None]:
    """For each row of a colour camera, its stored file if lerobot would see in that what we do."""
    files = source._image_files_of(name, rows)
    if files is None:
        return [None] * len(rows)
    return [file.data if _is_plain(file, codec) else None for file in files]


def _is_plain(file: ImageFile, codec: str | None) -> bool:
    """lerobot takes the channels from the file, and turns a picture as its Exif data says."""
    if file.is_bgr:
        return False
    if images.codec_of(file.data) == "jpeg":
        colours = simplejpeg.decode_jpeg_header(file.data)[2]
        return colours in ("YCbCr", "RGB") and b"Exif\0" not in file.data
    is_png = images.codec_of(file.data) == "png"
    return is_png and codec == "png" and file.data[24:26] == _RGB_OF_BYTES and b"eXIf" not in file.data
