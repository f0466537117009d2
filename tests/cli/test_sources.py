"""The commands on every kind of source, and on config files."""

import sys

import numpy as np
import pytest

import grain_robot as gr
from tests.writers import hdf5


@pytest.fixture(params=["aloha", "robomimic", "many", "hub", "lerobot in a bucket", "zarr in a bucket"])
def paths(request, data):
    if request.param == "hub":
        request.getfixturevalue("hub").push("lab/cups", data.lerobot)
        return ["hf://datasets/lab/cups"]
    if "bucket" in request.param:
        return [
            request.getfixturevalue("fake").upload(data.pusht if "zarr" in request.param else data.lerobot, "robots/a")
        ]
    return [data.lerobot] * 2 if request.param == "many" else [getattr(data, request.param)]


def test_inspect_validate_and_preview(paths, cli, tmp_path):
    config = eval(cli("inspect", *paths).out.rpartition("config = ")[2])
    assert gr.make_loader(config).batch(0)["valid"].all()
    assert "Damage: 0" in cli("validate", *paths).out
    assert [cli("preview", *paths, "--out", tmp_path / name).code for name in ("a.html", "a.mp4")] == [0, 0]
    assert (tmp_path / "a.html").read_text().count("<img") >= 8


SIBLING = """
import numpy as np
import grain_robot as gr
from tests.writers import hdf5

class Camera(gr.sources.EpisodeSource):
    def __init__(self):
        super().__init__({"image": gr.sources.Field((32, 48, 3), np.uint8, "image")}, [5, 5])

    def read(self, field, rows):
        return hdf5.frames(0, 10)[rows]

    def read_encoded(self, field, rows):
        return [np.frombuffer(hdf5.jpegs(0, 10)[row], np.uint8) for row in rows]
"""


@pytest.mark.parametrize("returned", ["Camera()", "gr.configs.chunks(Camera(), {'image': 0})"])
def test_convert_takes_a_config_that_imports_its_sibling(cli, tmp_path, monkeypatch, returned):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_camera", raising=False)
    (tmp_path / "my_camera.py").write_text(SIBLING)
    config = tmp_path / "config.py"
    config.write_text(f"import grain_robot as gr\ndef get_config():\n from my_camera import Camera\n return {returned}")
    result = cli("convert", "--config", config, tmp_path / "store", "--num-workers", 1 + (returned == "Camera()"))
    assert result.code == 0, result.err
    assert gr.open_source(tmp_path / "store").read_encoded("image", np.arange(10)) == hdf5.jpegs(0, 10)
    assert "either SRC or --config" in cli("convert", tmp_path / "store").err
