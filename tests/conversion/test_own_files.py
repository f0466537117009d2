"""A store gives what its source's `read` gives, whatever files `read_encoded` hands over."""

import numpy as np
import pytest

import grain_robot as gr
from grain_robot.codecs import images
from tests.support import difference
from tests.writers import hdf5

FRAMES, ROWS = hdf5.frames(0, 6), np.arange(6)
FILES = {
    "sound": [images.encode(frame, "jpeg") for frame in FRAMES],
    "from OpenCV": hdf5.jpegs(0, 6),
    "another size": hdf5.jpegs(0, 6, (16, 16)),
    "other pictures": [images.encode(255 - frame, "jpeg") for frame in FRAMES],
}


class Camera(gr.sources.EpisodeSource):
    def __init__(self, files):
        super().__init__({"image": gr.sources.Field(FRAMES.shape[1:], np.uint8, "image")}, [2, 4])
        self.files = files

    def read(self, field, rows):
        return FRAMES[rows]

    def read_encoded(self, field, rows):
        return [self.files[row] for row in rows]


@pytest.mark.parametrize("kind", FILES)
def test_files_are_kept_only_if_they_show_the_frames(tmp_path, caplog, kind):
    gr.convert(Camera(FILES[kind]), tmp_path / "store", num_workers=1)
    store = gr.open_source(tmp_path / "store")
    assert difference(store.read("image", ROWS), FRAMES).mean() < 8
    is_kept = kind in ("sound", "from OpenCV")
    assert (store.read_encoded("image", ROWS) == FILES[kind]) == is_kept == ("not used" not in caplog.text)
