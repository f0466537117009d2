"""Finds what of a camera can be written as it is stored."""

import numpy as np
import simplejpeg

from grain_robot.codecs import images, remuxing
from grain_robot.codecs.encoded import ImageFile
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.column import RowFault

_RGB_OF_BYTES = b"\x08\x02"  # The depth and the colour type in a PNG's header.


def copied_pieces(source: EpisodeSource, name: str, episode: int) -> list[remuxing.Piece] | None:
    """An episode's video, or None if it is no video, is changed, or cannot be cut from the frames around it."""
    if name not in source.source_info.videos:
        return None
    rows = source._rows_of_episode(episode)
    column = source._column_of(name)
    with source._wording_faults(name, rows):
        try:
            return remuxing.pieces_of(column.fetch(rows))
        except ValueError:  # If that is damage, decoding says at which step.
            return None
        except OSError as error:
            raise RowFault(0, source._file_of_row(name, int(rows[0])), error) from error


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
