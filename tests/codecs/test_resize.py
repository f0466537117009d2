import numpy as np
import pytest
from PIL import Image

import grain_robot as gr
from benchmarks.photos import photo_frames
from grain_robot.codecs.resize import fitted_size
from tests.support import difference


def resized(image, size):
    class One(gr.sources.EpisodeSource):
        def read(self, field, rows):
            return image[None]

    source = One({"image": gr.sources.Field(image.shape, image.dtype, "image")}, [1])
    return gr.make_dataset(gr.configs.chunks(source, {"image": 0}, image_size=size))[0]["image"]


@pytest.mark.parametrize("size", [(180, 320), (480, 640), (320, 180), (96, 96), (720, 1280)])
def test_it_stays_close_to_pillow_and_pads_with_black(size):
    image = next(photo_frames(0, 1, size)).clip(8)  # Only the padding is black.
    height, width = fitted_size(size, (224, 224))
    expected = Image.new("RGB", (224, 224))
    expected.paste(
        Image.fromarray(image).resize((width, height), Image.BILINEAR), ((224 - width) // 2, (224 - height) // 2)
    )
    found = resized(image, (224, 224))
    assert difference(found, np.asarray(expected)).mean() < 0.5
    assert (found.any(axis=-1) == np.asarray(expected).any(axis=-1)).all()


def test_fine_stripes_become_grey():
    stripes = np.broadcast_to((np.arange(640) % 2 * 255).astype("u1")[None, :, None], (640, 640, 3))
    assert difference(resized(stripes, (224, 224))[:, 2:-2], 127.5).max() < 20


def test_depths_are_not_blended():
    depth = np.where(np.arange(30 * 30).reshape(30, 30, 1) % 7 < 3, 1000, 60000).astype("u2")
    assert set(resized(depth, (12, 16)).flat) == {0, 1000, 60000}


@pytest.mark.parametrize("case", range(9))
def test_openpis_geometry(shared, case):
    cases = np.load(shared / "reference/droid/resize_with_pad.expected.npz")
    image, expected = (
        cases[f"{case}/{name}"].reshape(-1, *cases[f"{case}/{name}"].shape[-3:])[0] for name in ("input", "output")
    )
    found = resized(image, tuple(cases[f"{case}/size"]))
    assert (found.any(axis=-1) == expected.any(axis=-1)).all()
    assert difference(found, expected).mean() < 5  # Most of the inputs are pure noise.
