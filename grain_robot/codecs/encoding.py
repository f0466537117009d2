"""Encodes frames as video, with the settings that lerobot has by default."""

import contextlib
import io
import os
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import av
import numpy as np

_PIXEL_FORMAT = "yuv420p"
_SMALLEST_SIDE = 64  # In a smaller picture the encoder passes over motion, so a frame may look like the one before it.
_LARGEST_SIDE = 8192
# At a constant quality the rate decides nothing, and the encoders refuse some rates. `remuxing` sets the real one.
_RATE = 30
# For each codec, its encoder and options. A key frame at every other frame makes any frame quick to read.
_ENCODERS = {
    "av1": ("libsvtav1", {"g": "2", "crf": "30", "preset": "12", "svtav1-params": "fast-decode=0:lp={threads}"}),
    "h264": ("libx264", {"g": "2", "crf": "23", "bf": "0", "threads": "{threads}"}),
    "hevc": ("libx265", {"g": "2", "crf": "23", "x265-params": "bframes=0:open-gop=0:pools={threads}:log-level=error"}),
}
CODECS = tuple(_ENCODERS)
# lerobot's AV1 preset may leave a block as it was in the frame before. In a small picture that is much of it.
_SIDE_OF_SMALL = 224
_PRESET_OF_SMALL = "9"


def can_encode(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Colour is kept for each square of four pixels, so both sides must be even."""
    height, width, channels = shape
    fits = all(_SMALLEST_SIDE <= side <= _LARGEST_SIDE and side % 2 == 0 for side in (height, width))
    return fits and channels == 3 and dtype == np.uint8


def encode(frames: Iterable[np.ndarray], size: tuple[int, ...], codec: str, threads: int) -> bytes:
    """An MP4 file of RGB frames."""
    encoder, options = _ENCODERS[codec]
    options = {name: value.format(threads=threads) for name, value in options.items()}
    if codec == "av1" and min(size) < _SIDE_OF_SMALL:
        options["preset"] = _PRESET_OF_SMALL
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream: Any = container.add_stream(encoder, rate=_RATE, options=options)
        stream.codec_context.height = size[0]
        stream.codec_context.width = size[1]
        stream.codec_context.pix_fmt = _PIXEL_FORMAT
        with _without_banner():
            container.start_encoding()
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts = number
            frame.time_base = Fraction(1, _RATE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


@contextlib.contextmanager
def _without_banner() -> Iterator[None]:
    """SVT-AV1 prints twenty lines each time that it starts, unless the environment asks for errors alone."""
    was_set = "SVT_LOG" in os.environ
    os.environ.setdefault("SVT_LOG", "1")
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop("SVT_LOG", None)
