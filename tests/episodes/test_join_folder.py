import os
import pickle
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest

import grain_robot as gr
from grain_robot import recipes as R
from grain_robot import transforms as T
from grain_robot.core.tree import flatten
from grain_robot.loading.build import build_pipeline
from grain_robot.loading.processes import portable
from grain_robot.sources.annotations.manifest import digest_of
from tests.scoring.support import LENGTHS, Model, assert_right, config, joining, outputs, source
from tests.support import ROOT, assert_same, edit_json, everything, flip, having, take

JOINTS = "observation/joint_position"


@pytest.fixture(params=[1, 2], ids=["one part", "two parts"])
def folder(tmp_path, request):
    for host in range(request.param):
        gr.annotate(config(), Model(), tmp_path / "out", host, request.param)
    return tmp_path / "out"


def doubled(path, folder, field=JOINTS, **settings):
    given = having(gr.configs.chunks(path, {field: 0}), **settings)
    gr.annotate(given, lambda batch: {"twice": 2 * flatten(batch)[field]}, folder)


def assert_doubled(path, folder, field=JOINTS):
    found = everything(gr.configs.chunks(path, {field: 0, "twice": 0}), derived=[T.Join(folder)])
    assert (found["twice"] == 2 * found[field]).all()


def test_rows_follow_their_episodes_into_splits_lists_and_copies(data, tmp_path):
    doubled(gr.open_source(data.droid, "all"), tmp_path / "out")
    shutil.move(tmp_path / "out", tmp_path / "moved")
    backwards = gr.sources.SourceView(gr.open_source(data.droid), [7, 2, 0])
    for path in (data.droid, data.store, gr.open_source(data.store, "val"), [backwards, gr.open_source(data.store)]):
        assert_doubled(path, tmp_path / "moved")


def test_other_data_is_refused_even_with_a_fill_but_another_split_is_not(data, tmp_path):
    doubled(data.droid, tmp_path / "out")
    with pytest.raises(gr.ConfigError, match="made from other data"):
        gr.make_loader(joining(tmp_path / "out", data.lerobot, 0, {"twice": 0}))
    held_out = gr.open_source(data.droid, "val")
    assert (everything(joining(tmp_path / "out", held_out, 7, {"twice": 0}))["twice"] == 7).all()
    with pytest.raises(gr.DatasetError, match=r"has no rows for .*episode 0.*`fill`"):
        gr.make_loader(joining(tmp_path / "out", held_out, None, {"twice": 0}))


def test_another_rate_is_refused(data, tmp_path):
    doubled(data.lerobot, tmp_path / "out", "action")
    with pytest.raises(gr.ConfigError, match="made at 10 steps a second, and the dataset has 5"):
        assert_doubled(gr.open_source(data.lerobot, fps=5), tmp_path / "out", "action")
    doubled(data.droid, tmp_path / "no rate")
    with pytest.raises(gr.ConfigError, match="at another fps: episode 0 had 5 steps"):
        assert_doubled(gr.open_source(data.droid, stored_fps=10, fps=5), tmp_path / "no rate")


def test_episodes_that_came_later_need_a_fill_only_if_they_are_used(folder):
    grown = source([*LENGTHS, 3])
    with pytest.raises(gr.DatasetError, match=r"has no rows for .*episode 5"):
        gr.make_loader(joining(folder, grown))
    assert_right(folder, grown, episodes=range(5))
    assert_right(folder, grown, filters=[T.Where(lambda metadata: metadata["lab"] == "A")])
    weighted = R.Recipe(sampler=R.Weighted("score"))
    assert take(joining(folder, grown, edits={0: R.Exclude([5])}, recipe=weighted), 3)["row"].max() < 44
    found = everything(joining(folder, grown, {"score": np.nan, "latent": 2, "caption": "none"}))
    assert np.isnan(found["score"]).tolist() == [False] * 44 + [True] * 3
    assert (found["latent"][44:] == 2).all() and found["caption"][-1] == "none"


def test_a_step_without_a_row_is_an_error_only_if_it_is_read(tmp_path):
    every_other = [T.EveryNth(2)]
    gr.annotate(config(filters=every_other), Model(), tmp_path)
    assert assert_right(tmp_path, filters=every_other)[:6] == [0, 2, 4, 6, 7, 9]
    masking = R.Recipe(on_damage="mask", max_damage=1)
    for reading in (
        joining(tmp_path, recipe=masking),
        joining(tmp_path, windows={"score": [0, 1]}, filters=every_other),
    ):
        with pytest.raises(gr.ConfigError, match=r"has no '\w+' for episode 0, step 1 of numbers"):
            everything(reading)
    found = everything(joining(tmp_path, fill=-1))
    assert found["score"][:3].tolist() == [0, -1, 0.5] and found["caption"][1] == ""


def test_a_fill_widens_integers_and_must_suit_its_column(tmp_path):
    gr.annotate(config(episodes=[0]), lambda batch: {"n": batch["row"].astype(np.uint8)}, tmp_path)
    for fill, dtype in [(9, np.uint8), (-1, np.int64), (0.5, np.float64)]:
        found = everything(joining(tmp_path, fill=fill, windows={"n": 0}))["n"]
        assert found.dtype == dtype and found[6:8].tolist() == [6, fill]
    for fill, message in [("x", "its fill cannot be 'x'"), ({"m": 0}, "Unknown column 'm'")]:
        with pytest.raises(gr.ConfigError, match=message):
            gr.make_loader(joining(tmp_path, fill=fill, windows={"n": 0}))
    with pytest.raises(gr.ConfigError, match="Leave out `on`"):
        gr.make_loader(config(derived=[T.Join(tmp_path, on="episode")]))


def test_windows_of_bfloat16_reach_numpy_and_jax_and_decode_no_picture(folder):
    dataset = source()
    windows = {"latent": T.Window([-1, 0, 0.5], padding="zero"), "caption": [0, 1]}
    reading = joining(folder, dataset, windows=windows, shuffle=False, batch_size=8)
    batch = gr.make_loader(reading).batch(0)
    assert batch["latent"].dtype == ml_dtypes.bfloat16 and batch["latent"].shape == (8, 3, 2, 3)
    assert batch["latent"][[1, 7], :, 0, 0].tolist() == [[0, 1, 1.5], [0, 7, 7.5]]
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.sharding.PartitionSpec("data"))
    placed = gr.make_loader(reading, sharding).batch(0)["latent"]
    assert placed.dtype == ml_dtypes.bfloat16 and placed.tolist() == batch["latent"].tolist()
    assert not dataset.pictures_read


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_columns_filter_and_weight(tmp_path, dtype):
    gr.annotate(config(), lambda batch: {"score": (batch["row"] % 4).astype(dtype)}, tmp_path)
    reading = joining(tmp_path, windows={"row": 0}, batch_size=1000, filters=[T.Keep("score", lambda x: x != 2)])
    counts = np.bincount(take(having(reading, recipe=R.Recipe(sampler=R.Weighted("score"))), 2)["row"] % 4)
    assert counts[0] == counts[2] == 0 and 2.5 < counts[3] / counts[1] < 3.5


def test_other_processes_get_the_same_batches_from_a_pickle_without_the_values(data, tmp_path):
    def encode(batch):
        return {"latent": np.tile(batch["action"], 20_000).astype(ml_dtypes.bfloat16)}

    gr.annotate(gr.configs.chunks(data.lerobot, {"action": 0}), encode, tmp_path)
    reading = joining(tmp_path, data.lerobot, windows={"latent": [-1, 0]}, batch_size=8)
    pipeline = build_pipeline(reading)
    expected = pipeline.batch(pipeline.pick(np.arange(8))).flat()
    pickled = portable.whole_pipeline(pipeline)
    assert len(pickled) < 40_000  # One row has twice that.
    helpers = pickle.loads(pickled)
    assert_same(helpers.batch(helpers.pick(np.arange(8))).flat(), expected)
    assert_same(take(having(reading, num_workers=1), 1), expected)


def test_bfloat16_is_converted_with_the_other_fields(folder, tmp_path):
    gr.convert(build_pipeline(joining(folder)).datasets[0].source, tmp_path / "store", num_workers=1)
    found = gr.open_source(tmp_path / "store").read("latent", np.arange(44))
    assert found.dtype == ml_dtypes.bfloat16 and found.tolist() == outputs(np.arange(44))["latent"].tolist()


def cut(file):
    os.truncate(file, file.stat().st_size // 2)


def change(file):
    flip(file, file.stat().st_size // 3)


@pytest.mark.parametrize("damage", [change, cut, os.unlink])
def test_any_damaged_file_is_an_error(folder, tmp_path, damage):
    files = [file for file in folder.rglob("*") if file.is_file() and file.name != "receipt.json"]
    for number, file in enumerate(files):
        copy = shutil.copytree(folder, tmp_path / str(number))
        damage(copy / file.relative_to(folder))
        with pytest.raises(gr.DatasetError, match=str(copy)):
            assert_right(copy)


@pytest.mark.parametrize("damage", [change, cut])
def test_a_file_that_changes_during_a_run_is_an_error(folder, damage):
    loader = gr.make_loader(joining(folder, batch_size=44))
    loader.batch(0)
    file = next(folder.rglob("part-*.1"))
    damage(file)
    os.utime(file, (1, 1))  # A file system's clock may be too coarse to tell so quick a change.
    with pytest.raises(gr.DamagedRowError, match=f"{file.name}.*has changed"):
        loader.batch(0)


def test_a_large_column_is_checked_once_its_file_was_touched(tmp_path):
    latents = np.ones((4, 200_000))
    gr.annotate(config(), lambda batch: {"latent": latents * batch["row"][:, None]}, tmp_path)
    reading = joining(tmp_path, windows={"latent": 0}, shuffle=False, batch_size=4)
    (file,) = tmp_path.rglob("part-*.0")
    assert (gr.make_loader(reading).batch(1)["latent"].T == [4, 5, 6, 7]).all()
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(6 * latents[0].nbytes)
        stream.write(b"!")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (gr.make_loader(reading).batch(0)["latent"].T == [0, 1, 2, 3]).all()
    with pytest.raises(gr.DamagedRowError, match="episode 0, step 6: its checksum fails"):
        gr.make_loader(reading).batch(1)


def test_the_stored_sample_opens_and_a_later_version_is_refused(tmp_path):
    stored = ROOT / "tests/stored/annotations_v1"
    gr.annotate(config(), Model(), tmp_path / "new")
    assert len(assert_right(stored)) == 44 and digest_of(stored) == digest_of(tmp_path / "new")
    edit_json(tmp_path / "new/finished.json", lambda content: content.update(version=2))
    with pytest.raises(gr.DatasetError, match=r"version 2.*upgrade"):
        assert_right(tmp_path / "new")
