import os
import pickle
import zipfile

import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs

import grain_robot as gr
from tests.support import assert_same, assert_same_source, difference, edit_json, flip, older_state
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


@pytest.mark.parametrize(("zarr_format", "options"), [(2, {}), (3, {}), (3, {"shards": (14,)})])
def test_a_missing_chunk_of_numbers_needs_the_setting(tmp_path, monkeypatch, zarr_format, options):
    reward = (np.arange(20) == 19).astype("f4")
    path = write_buffer(tmp_path / "x.zarr", {"reward": reward}, LENGTHS, zarr_format, {"reward": options})
    with pytest.raises(gr.DatasetError, match="reward/(c/)?0: .*step 0.*GRAIN_ROBOT_ZARR_MISSING_CHUNKS=fill"):
        everything_in(path)
    state = older_state(gr.configs.chunks(path, {"reward": 0}))
    with pytest.raises(gr.StateError, match="GRAIN_ROBOT_ZARR_MISSING_CHUNKS=fill"):
        iter(gr.make_loader(gr.configs.chunks(path, {"reward": 0}))).set_state(state)
    monkeypatch.setenv("GRAIN_ROBOT_ZARR_MISSING_CHUNKS", "fill")
    assert_same(everything_in(path), {"reward": reward})
    iter(gr.make_loader(gr.configs.chunks(path, {"reward": 0}))).set_state(state)


def test_a_missing_chunk_of_metadata_is_not_zeros(tmp_path):
    path = write_buffer(tmp_path / "x.zarr", ARRAYS, LENGTHS, 3)
    zarr.open_group(path).create_array("meta/score", shape=(len(LENGTHS),), dtype="f8")[:] = 1
    (path / "meta/score/c/0").unlink()
    with pytest.raises(gr.DatasetError, match="score/c/0.*missing"):
        gr.open_source(path).episode_metadata(0)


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


class Planted:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def test_a_pickle_codec_is_left_out_and_never_run(tmp_path, caplog):
    path = write_buffer(tmp_path / "x.zarr", ARRAYS, LENGTHS)
    edit_json(path / "data/img/.zarray", lambda array: array.update(compressor={"id": "pickle"}))
    (path / "data/img/0.0.0.0").write_bytes(pickle.dumps(Planted(tmp_path / "ran")))
    assert_same(everything_in(path), {"obs/state": ARRAYS["obs/state"]})
    assert caplog.text.count("'pickle' is not supported") == 1
    with pytest.raises(gr.Error, match="'pickle' is not supported"):
        gr.make_loader(gr.configs.chunks(path, {"img": 0}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("zarr_format", "change"),
    [
        (2, {"dtype": "<M8[ns]"}),
        (2, {"dtype": [["x", "<f4"], ["y", "<f4"]], "fill_value": None}),
        (3, {"data_type": "complex64", "fill_value": [0, 0]}),
        (3, {"data_type": "int4"}),
        (3, {"chunk_grid": {"name": "rectilinear", "configuration": {"kind": "inline", "chunk_shapes": [[9, 11]]}}}),
        (3, {"storage_transformers": [{"name": "chunk-manifest-json"}]}),
    ],
)
def test_an_unsupported_array_is_left_out_with_one_warning(tmp_path, caplog, zarr_format, change):
    path = write_buffer(tmp_path / "x.zarr", {"a": np.arange(20), "odd": np.arange(20)}, LENGTHS, zarr_format)
    edit_json(path / "data/odd" / (".zarray" if zarr_format == 2 else "zarr.json"), lambda array: array.update(change))
    source = pickle.loads(pickle.dumps(gr.open_source(path)))  # As a worker gets it.
    assert source[19] == {"a": 19} and caplog.text.count("data/odd") == 1
    with pytest.raises(gr.Error, match="data/odd"):
        gr.make_loader(gr.configs.chunks(path, {"odd": 0}))


@pytest.mark.parametrize(("zarr_format", "options"), [(3, {}), (2, {"compressors": JPEG_2000})])
def test_a_black_frame_that_zarr_left_out_needs_the_setting(tmp_path, monkeypatch, zarr_format, options):
    frames = pictures.frames(1, 20)
    frames[4] = 0
    options = {"img": {"chunks": (1, *frames.shape[1:]), **options}}
    path = write_buffer(tmp_path / "x.zarr", {"img": frames}, LENGTHS, zarr_format, options)
    with pytest.raises(gr.DatasetError, match="step 4.*GRAIN_ROBOT_ZARR_MISSING_CHUNKS=fill"):
        everything_in(path)
    monkeypatch.setenv("GRAIN_ROBOT_ZARR_MISSING_CHUNKS", "fill")
    gr.convert(path, tmp_path / "store", num_workers=1)
    for each in (path, tmp_path / "store"):
        assert_same(everything_in(each), {"img": zarr.open_array(path / "data/img")[:]})
    monkeypatch.delenv("GRAIN_ROBOT_ZARR_MISSING_CHUNKS")
    with pytest.raises(gr.DatasetError, match="missing"):  # The filled frame is not served from the cache.
        everything_in(path)


def test_a_missing_chunk_of_numbers_is_an_error_if_its_writer_left_none_out(tmp_path, monkeypatch):
    path = write_buffer(tmp_path / "x.zarr", {"a": np.arange(20)}, LENGTHS)
    edit_json(path / "data/a/.zarray", lambda array: array.pop("dimension_separator"))  # As zarr-python 2 wrote it.
    (path / "data/a/1").unlink()
    with pytest.raises(gr.DatasetError, match="a/1: .*step 7.*finish the download"):
        everything_in(path)
    monkeypatch.setenv("GRAIN_ROBOT_ZARR_MISSING_CHUNKS", "fill")
    assert everything_in(path)["a"].tolist() == [*range(7), *[0] * 7, *range(14, 20)]


@pytest.mark.parametrize(
    ("zarr_format", "dtype", "options"),
    [(2, object, {}), (2, "U5", {}), (3, object, {}), (3, object, {"shards": (14,)})],
)
def test_text_that_was_left_out_is_the_fill_value(tmp_path, monkeypatch, zarr_format, dtype, options):
    monkeypatch.setenv("GRAIN_ROBOT_ZARR_MISSING_CHUNKS", "fill")
    texts = np.array(["open"] * 7 + ["wait"] * 13, dtype)
    options = {"task": {"fill_value": "wait", **options}}
    path = write_buffer(tmp_path / "x.zarr", {"task": texts}, LENGTHS, zarr_format, options)
    assert everything_in(path)["task"].tolist() == texts.tolist()


def test_text_of_any_length_that_is_declared_with_a_width(tmp_path):
    texts = np.array(["öffne"] * 9 + ["zu"] * 11, object)
    path = write_buffer(tmp_path / "x.zarr", {"task": texts}, LENGTHS)
    edit_json(path / "data/task/.zarray", lambda array: array.update(dtype="<U5", fill_value=""))
    assert_same(everything_in(path), {"task": texts})


def sharded(shape, *inner):
    return codecs.ShardingCodec(chunk_shape=shape, codecs=inner or [codecs.BytesCodec(), codecs.ZstdCodec()])


@pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed` codec")
@pytest.mark.parametrize(
    "options",
    [
        {"serializer": sharded((2, 3)), "compressors": [codecs.GzipCodec(), codecs.Crc32cCodec()]},
        {"serializer": sharded((1, 1)), "compressors": None, "filters": [codecs.TransposeCodec(order=(1, 0))]},
        {"serializer": sharded((4, 3), sharded((2, 1))), "compressors": None},
    ],
    ids=["codecs after", "codecs before", "nested"],
)
def test_codecs_around_and_inside_shards(tmp_path, options):
    state = np.where(np.arange(20)[:, None] // 2 == 1, 5, ARRAYS["obs/state"])  # An inner chunk is never written.
    config = {"write_empty_chunks": zarr.__version__.startswith("3.0.")}  # That release fails to leave one out here.
    options = {"state": {"chunks": (8, 3), "fill_value": 5, "config": config, **options}}
    assert_same(
        everything_in(write_buffer(tmp_path / "x.zarr", {"state": state}, LENGTHS, 3, options)), {"state": state}
    )


@pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed` codec")
def test_a_compressed_shard_that_is_mostly_its_index(tmp_path):
    flags = {"flag": np.ones(128, bool)}
    options = {"flag": {"chunks": (128,), "serializer": sharded((1,)), "compressors": codecs.ZstdCodec()}}
    assert_same(everything_in(write_buffer(tmp_path / "x.zarr", flags, [128], 3, options)), flags)


def test_a_checksum_at_the_start_of_a_chunk(tmp_path):
    options = {"obs/state": {"compressors": numcodecs.CRC32C(location="start")}}
    path = write_buffer(tmp_path / "x.zarr", ARRAYS, LENGTHS, 2, options)
    assert_same(everything_in(path), ARRAYS)
    flip(path / "data/obs/state/1.0")
    with pytest.raises(gr.DatasetError, match="state/1.0.*checksum"):
        everything_in(path)


def test_real_pusht_equals_zarr(shared):
    path = shared / "real/zarr/pusht/pusht_cchi_v7_replay.zarr"
    source = gr.open_source(path)
    assert (len(source), len(source.episode_lengths), source.fields["img"].dtype) == (25_650, 206, np.uint8)
    for name, values in source.episode(205).items():
        np.testing.assert_array_equal(values, zarr.open_array(path / "data" / name, mode="r")[-len(values) :])


@pytest.mark.parametrize("setting", ["auto", "fill"])
def test_float_pictures_are_bytes_even_if_the_first_chunk_is_missing(data, copy, monkeypatch, setting):
    root = copy(data.pusht)
    (root / "data/img/0.0.0.0").unlink()
    monkeypatch.setenv("GRAIN_ROBOT_ZARR_MISSING_CHUNKS", setting)
    assert_same(gr.open_source(root).episode(2), gr.open_source(data.pusht).episode(2))


def test_float_pictures_open_though_the_first_chunk_is_damaged(data, copy):
    root = copy(data.pusht)
    first = root / "data/img/0.0.0.0"
    first.write_bytes(first.read_bytes()[:20])
    assert_same(gr.open_source(root).episode(2), gr.open_source(data.pusht).episode(2))
    with pytest.raises(gr.DamagedRowError, match="img/0.0.0.0"):
        gr.open_source(root).episode(0)
