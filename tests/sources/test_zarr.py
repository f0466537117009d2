import pickle
import zipfile

import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs

import grain_robot as gr
from tests.support import assert_same, assert_same_source, difference, edit_json
from tests.writers import pictures
from tests.writers.replay_buffer import JPEG_2000, JPEG_XL, write_buffer, zip_folder

LENGTHS = [9, 0, 11]
ARRAYS = {
    "img": np.random.default_rng(0).integers(256, size=(20, 10, 12, 3), dtype="u1"),
    "obs/state": np.arange(20 * 3, dtype="f8").reshape(20, 3),
}


def everything_in(path):
    source = gr.open_source(path)
    return {name: source.read(name, np.arange(len(source))) for name in source.fields}


@pytest.mark.parametrize(
    ("zarr_format", "options"),
    [
        (2, {}),
        (2, {"chunks": (3, 4, 5, 2), "order": "F", "compressors": numcodecs.Zlib()}),
        (2, {"chunks": (1, 10, 12, 3), "compressors": None, "chunk_key_encoding": {"name": "v2", "separator": "/"}}),
        (2, {"chunks": (64, 10, 12, 3), "compressors": numcodecs.LZ4(), "filters": [numcodecs.Delta("u1")]}),
        (2, {"compressors": numcodecs.Zstd()}),
        (3, {}),
        (3, {"compressors": [codecs.BloscCodec(), codecs.Crc32cCodec()]}),
        (3, {"filters": [codecs.TransposeCodec(order=(2, 0, 3, 1))], "compressors": codecs.GzipCodec()}),
        (3, {"chunks": (2, 5, 12, 3), "shards": (8, 10, 12, 3)}),
    ],
)
def test_any_layout_as_folder_and_zip(tmp_path, zarr_format, options):
    big_endian = {"obs/state": ARRAYS["obs/state"].astype(">f8")} if zarr_format == 2 else {}
    folder = write_buffer(tmp_path / "x.zarr", ARRAYS | big_endian, LENGTHS, zarr_format, {"img": options})
    (folder / "data/.DS_Store").write_text("x")
    zips = (
        zip_folder(folder, tmp_path / "a.zarr.zip"),
        zip_folder(folder, tmp_path / "B.ZIP", "x.zarr/", zipfile.ZIP_DEFLATED),
    )
    for path in (folder, *zips):
        assert_same(everything_in(path), ARRAYS)


@pytest.mark.parametrize("codec", [JPEG_XL, JPEG_2000])
def test_image_codecs_need_no_set_up(tmp_path, codec):
    frames = pictures.frames(1, 20)
    path = write_buffer(
        tmp_path / "x.zarr", {"img": frames}, LENGTHS, 2, {"img": {"chunks": (1, 32, 48, 3), "compressors": codec}}
    )
    assert_same(everything_in(path), {"img": zarr.open_array(path / "data/img")[:]})
    assert difference(everything_in(path)["img"], frames).mean() < 2
    gr.convert(path, tmp_path / "store")
    assert_same_source(gr.open_source(tmp_path / "store"), gr.open_source(path))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_text_and_episode_arrays(tmp_path, zarr_format):
    texts = np.array(["öffne"] * 9 + ["close"] * 11, object)
    path = write_buffer(tmp_path / "x.zarr", {"task": texts}, LENGTHS, zarr_format)
    zarr.open_group(path / "meta").create_array("success", shape=(3,), dtype=bool)[:] = [True, False, True]
    assert_same(everything_in(path), {"task": texts})
    assert gr.open_source(path).episode_metadata(1) == {"success": False}


@pytest.mark.parametrize("options", [{}, {"chunks": (1, 10, 12, 3), "compressors": JPEG_XL}])
def test_a_missing_image_chunk_is_never_a_black_frame(tmp_path, options):
    path = write_buffer(tmp_path / "x.zarr", ARRAYS, LENGTHS, 2, {"img": options})
    (path / "data/img/2.0.0.0").unlink()
    with pytest.raises(gr.DatasetError, match=r"img/2.0.0.0: cannot read 'img' at episode \d, step \d.*missing"):
        everything_in(path)


def test_a_missing_chunk_of_numbers_is_the_fill_value_with_a_warning(tmp_path, caplog):
    reward = (np.arange(20) == 19).astype("f4")
    path = write_buffer(tmp_path / "x.zarr", {"reward": reward}, LENGTHS, 3)
    assert_same(everything_in(path), {"reward": reward})
    assert "reward/c/0 is missing" in caplog.text


def test_floats_become_bytes_only_if_that_loses_nothing(tmp_path):
    whole = ARRAYS["img"].astype("f4")
    arrays = {"whole": whole, "unit": whole / 255, "depth": whole[..., :1]}
    path = write_buffer(tmp_path / "x.zarr", arrays, LENGTHS)
    assert_same(everything_in(path), arrays | {"whole": ARRAYS["img"]})
    gr.convert(path, tmp_path / "store")
    assert_same_source(gr.open_source(tmp_path / "store"), gr.open_source(path))
    zarr.open_array(path / "data/whole")[19, 0, 0, 0] = 0.5
    with pytest.raises(gr.DatasetError, match="whole values"):
        everything_in(path)


@pytest.mark.parametrize(
    ("arrays", "lengths", "message"),
    [
        (ARRAYS | {"short": np.zeros(19)}, LENGTHS, "data/short has 19"),
        (ARRAYS, [9, 12], "episode_ends ends at 21"),
        (ARRAYS, [15, -5, 10], "goes backwards at episode 1"),
    ],
)
def test_counts_that_disagree_are_named(tmp_path, arrays, lengths, message):
    with pytest.raises(gr.DatasetError, match=message):
        gr.open_source(write_buffer(tmp_path / "x.zarr", arrays, lengths))


def test_a_pickle_codec_is_refused(tmp_path):
    path = write_buffer(tmp_path / "x.zarr", ARRAYS, LENGTHS)
    edit_json(path / "data/img/.zarray", lambda array: array.update(compressor={"id": "pickle"}))
    (path / "data/img/0.0.0.0").write_bytes(pickle.dumps(1))
    with pytest.raises(gr.DatasetError, match="'pickle' is not supported"):
        gr.open_source(path)


def test_real_pusht_equals_zarr(shared):
    path = shared / "real/zarr/pusht/pusht_cchi_v7_replay.zarr"
    source = gr.open_source(path)
    assert (len(source), len(source.episode_lengths), source.fields["img"].dtype) == (25_650, 206, np.uint8)
    for name, values in source.episode(205).items():
        np.testing.assert_array_equal(values, zarr.open_array(path / "data" / name, mode="r")[-len(values) :])
