"""What a writer takes, what it refuses, and the stores that it opens."""

import json
import shutil
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import grain_robot as gr
from grain_robot.formats.opening import open_whole
from grain_robot.sample_data.rlds import write_rlds
from grain_robot.sources.lasting_ids import ids_of
from tests.support import ROOT, Numbers, assert_same, assert_same_source
from tests.writers import minestudio
from tests.writers.rollouts import add_rollouts, assert_holds, contents_of, rollout


def test_every_kind_of_value_comes_back_as_it_was_given(tmp_path):
    random = np.random.default_rng(0)
    arrays = {
        "observation/image": random.integers(256, size=(3, 9, 12, 3), dtype=np.uint8),
        "observation/rgba16": random.integers(1 << 16, size=(3, 9, 12, 4), dtype=np.uint16),
        "depth": random.normal(size=(3, 9, 12, 1)).astype(">f4"),
        "normals": random.normal(size=(3, 9, 12, 3)).astype(np.float32),
        "points": random.normal(size=(3, 2048, 3)),
        "poses": random.normal(size=(3, 2, 4, 4)).astype(np.float32)[::-1],
        "nothing": np.zeros((3, 0)),
    }
    episode = {name: value for name, value in arrays.items() if "/" not in name} | {
        "observation": {"image": list(arrays["observation/image"]), "rgba16": arrays["observation/rgba16"]},
        "action": jnp.arange(6.0).reshape(3, 2),
        "reward": [0, 0.5, 1],
        "words": [["a", "é\0"], ["", "a"], [b"b", "c"]],
        "task": "fold",
        "round": np.int16(4),
    }
    metadata = {"success": True, "seed": jnp.int32(3), "info": {"tags": ["x", None]}, "goal": np.eye(2)}
    with gr.EpisodeWriter(tmp_path / "deep/store", fps=30) as writer:
        writer.add(episode, metadata)
        writer.add(episode)
    source = gr.open_source(tmp_path / "deep/store")
    expected = arrays | {
        "depth": arrays["depth"].astype(np.float32),
        "action": np.arange(6, dtype=np.float32).reshape(3, 2),
        "reward": np.array([0, 0.5, 1]),
        "words": np.array([["a", "é\0"], ["", "a"], ["b", "c"]], object),
        "task": np.array(["fold"] * 3, object),
        "round": np.full(3, 4, np.int16),
    }
    assert_same(source.episode(0), expected)
    assert_same(source.episode(1), expected)
    assert_same(source.episode_metadata(0), metadata)
    assert (source.episode_metadata(1), source.metadata_column("success"), source.fps) == ({}, [True, None], 30)
    cameras = [name for name, field in source.fields.items() if field.kind == "image"]
    assert cameras == ["depth", "normals", "observation/image", "observation/rgba16"]
    with pytest.raises(gr.ConfigError, match="closed"):
        writer.add(episode)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.data(), st.sampled_from(["?", "u1", "u2", "i8", "f2", "f4", "f8"]), st.lists(st.integers(1, 700), max_size=3))
def test_any_rows_of_any_arrays_and_text_read_back(tmp_path_factory, data, dtype, lengths):
    shape = data.draw(st.sampled_from([(), (7,), (8, 8, 1), (8, 8, 3), (2, 3)]))
    root = tmp_path_factory.mktemp("store")
    writer = gr.EpisodeWriter(root)
    episodes = []
    for length in [1, *lengths]:
        texts = np.resize(np.array(data.draw(st.lists(st.text(), min_size=1, max_size=4)), object), length)
        episodes.append({"x": data.draw(hnp.arrays(dtype, (length, *shape))), "text": texts})
        writer.add(episodes[-1])
    source = gr.open_source(root)
    rows = np.array(data.draw(st.lists(st.integers(0, len(source) - 1), min_size=1)))
    expected = {name: np.concatenate([episode[name] for episode in episodes])[rows] for name in ("x", "text")}
    assert_same({name: source.read(name, rows) for name in expected}, expected)


def test_jpeg_is_only_for_colour_pictures_and_has_the_bytes_that_convert_writes(tmp_path):
    episode = rollout(1) | {"mask": rollout(1)["image"], "depth": rollout(1)["image"][..., :1].astype(np.uint16)}
    gr.EpisodeWriter(tmp_path / "exact").add(episode)
    gr.EpisodeWriter(tmp_path / "jpeg", image_format="jpeg").add(episode)
    gr.convert(tmp_path / "exact", tmp_path / "converted", num_workers=1, image_format="jpeg")
    source, converted = gr.open_source(tmp_path / "jpeg"), gr.open_source(tmp_path / "converted")
    rows = np.arange(len(source))
    assert source.read_encoded("image", rows) == converted.read_encoded("image", rows)
    assert source.read_encoded("image", rows)[0].startswith(b"\xff\xd8")
    assert_same(source.episode(0, ["mask", "depth"]), {"mask": episode["mask"], "depth": episode["depth"]})


def test_pythons_numbers_take_the_stores_type_if_it_holds_them(tmp_path):
    writer = gr.EpisodeWriter(tmp_path)
    writer.add({"reward": np.zeros(2, np.float32), "count": np.zeros(2, np.uint8)})
    writer.add({"reward": [1, 0.1], "count": 7})
    expected = {"reward": np.float32([1, 0.1]), "count": np.uint8([7, 7])}
    assert_same(gr.open_source(tmp_path).episode(1), expected)
    for misfit in ({"count": 256}, {"count": [0.5, 1]}, {"count": -1}, {"reward": 1e60}):
        with pytest.raises(gr.ConfigError, match="in the store"):
            writer.add(expected | misfit)


GOOD = rollout(1)
BAD = {
    "lacks the store's 'action'": {name: value for name, value in GOOD.items() if name != "action"},
    "has 'extra', unlike the store": GOOD | {"extra": 1},
    r"'action' is array float64\[3\], and array float32\[3\] in the store. Cast it to float32": GOOD
    | {"action": GOOD["action"].astype(np.float64)},
    r"'image' is image uint8\[4, 8, 3\]": GOOD | {"image": GOOD["image"][:, :4]},
    "'task' is array int64": GOOD | {"task": 3},
    "unequal lengths: 2 in 'action'": GOOD | {"action": GOOD["action"][:2]},
    "has 0 steps": {name: value[:0] for name, value in GOOD.items()},
    "'task' cannot be stored: a field is all numbers or all text": GOOD | {"task": None},
    "'note' cannot be stored: .* holds 1": GOOD | {"note": ["a", 1, "b", "c"]},
    "steps differ in shape": GOOD | {"action": [[1.0], [1.0, 2.0]]},
    "it is float8": GOOD | {"action": jnp.asarray(GOOD["action"], jnp.float8_e5m2)},
    "has 'a/b' twice": GOOD | {"a/b": 1, "a": {"b": 2}},
    "3 cannot be the name": GOOD | {3: 1},
    "must be a dict": [GOOD],
}


def test_a_bad_episode_is_refused_before_anything_is_written(tmp_path):
    writer = add_rollouts(tmp_path, [0])
    before = contents_of(tmp_path)
    for message, episode in BAD.items():
        with pytest.raises(gr.ConfigError, match=message):
            writer.add(episode)
    for metadata in ({"_lasting_id": "x"}, {"policy": object()}, [1], {"score": jnp.zeros(2, jnp.bfloat16)}):
        with pytest.raises(gr.ConfigError, match="metadata"):
            writer.add(GOOD, metadata)
    assert contents_of(tmp_path) == before


def test_a_refused_first_episode_sets_no_fields(tmp_path):
    writer = gr.EpisodeWriter(tmp_path)
    before = contents_of(tmp_path)
    for episode in ({"a": [1], "b": [1, 2]}, {"task": "fold"}, {}, {"a": [1], "a/b": [1]}, {"lasting_id": ["x"]}):
        with pytest.raises(gr.ConfigError):
            writer.add(episode)
    assert contents_of(tmp_path) == before


def test_an_empty_store_opens(tmp_path):
    gr.EpisodeWriter(tmp_path, fps=5)
    source = gr.open_source(tmp_path)
    assert (len(source), source.episode_lengths.tolist(), dict(source.fields), source.fps) == (0, [], {}, 5)


def test_only_our_own_folders_are_written_to(tmp_path, data, copy):
    (tmp_path / "foreign").mkdir()
    (tmp_path / "foreign/manifest.json").write_text('{"name": "an app"}')
    index = next(copy(ROOT / "tests/stored/v1/indexes").iterdir())
    for folder in (copy(data.droid), tmp_path / "foreign", index):
        before = contents_of(folder)
        with pytest.raises(gr.Error, match=r"not empty|not the manifest|index of an RLDS"):
            gr.EpisodeWriter(folder)
        assert contents_of(folder) == before
    with pytest.raises(gr.DatasetError, match="Cannot make a store"):
        gr.EpisodeWriter(tmp_path / "foreign/manifest.json")
    (tmp_path / "new").mkdir()
    (tmp_path / "new/.DS_Store").touch()
    add_rollouts(tmp_path / "new", [0])
    with pytest.raises(gr.ConfigError, match="already holds a dataset"):
        gr.convert(Numbers([3]), tmp_path / "new", num_workers=1)


def test_a_bucket_and_another_rate_are_refused(tmp_path, fake):
    with pytest.raises(gr.ConfigError, match="file locks"):
        gr.EpisodeWriter("s3://bucket/rollouts")
    gr.EpisodeWriter(tmp_path / "store", fps=30)
    with pytest.raises(gr.ConfigError, match=r"fps=30\.0, not 15"):
        gr.EpisodeWriter(tmp_path / "store", fps=15)
    add_rollouts(tmp_path / "store", [0], fps=None)
    assert gr.open_source(tmp_path / "store").fps == 30


STORES = [
    "v1/store",
    "v2/store",
    "v2/bgr",
    "v2/subsets",
    "v2/rlds_sizes",
    "recordings_v1/store",
    "lasting_ids/from_rlds",
]


@pytest.mark.parametrize("name", STORES)
def test_a_store_of_an_earlier_release_takes_episodes_and_keeps_its_own(copy, name):
    root = copy(ROOT / "tests/stored" / name)
    old = {split: gr.open_source(ROOT / "tests/stored" / name, split) for split in (None, "all")}
    before = contents_of(root)
    writer = gr.EpisodeWriter(root)
    assert contents_of(root) == before
    episode = old[None].episode(0, old[None].fields)
    writer.add(episode, {"again": True})
    assert json.loads((root / "manifest.json").read_text())["version"] == 3
    for split, source in old.items():
        grown = gr.open_source(root, split)
        count = len(source.episode_lengths)
        assert_same_source(gr.sources.SourceView(grown, range(count)), source)
        assert_same(grown.episode(count, grown.fields), episode)
        assert grown.episode_metadata(count) == {"again": True}
        assert ids_of(grown)[:count] == ids_of(source) and len(set(ids_of(grown))) == count + 1


def test_a_converted_minestudio_store_takes_episodes(tmp_path):
    minestudio.write_store(tmp_path / "set", {"day": minestudio.episode(0, 12)})
    gr.convert(tmp_path / "set", tmp_path / "store", num_workers=1)
    episode = gr.open_source(tmp_path / "store").episode(0)
    gr.EpisodeWriter(tmp_path / "store").add(episode)
    assert_same(gr.open_source(tmp_path / "store").episode(1), episode)


def test_numbers_that_convert_stored_in_a_narrower_type_are_added_in_full(tmp_path):
    write_rlds(tmp_path / "set", "set", {"train": [[{"steps/action": np.ones((2, 3))}]]})
    gr.convert(tmp_path / "set", tmp_path / "store", num_workers=1)
    assert json.loads((tmp_path / "store/manifest.json").read_text())["fields"]["action"]["stored"] == "float32"
    episode = gr.open_source(tmp_path / "store").episode(0) | {"action": np.full((2, 3), 0.1)}
    gr.EpisodeWriter(tmp_path / "store").add(episode)
    assert_same(gr.open_source(tmp_path / "store").episode(1), episode)


def test_converts_append_never_moves_or_loses_added_episodes(tmp_path):
    add_rollouts(tmp_path / "set", [0])
    store = tmp_path / "store"
    gr.convert(tmp_path / "set", store, num_workers=1)
    writer = gr.EpisodeWriter(store)
    add_rollouts(tmp_path / "set", [1])
    gr.convert(tmp_path / "set", store, num_workers=1, append=True)  # Nothing has been added yet.
    writer.add(rollout(7), {"number": 7})
    gr.convert(tmp_path / "set", store, num_workers=1, append=True)  # There is nothing to append.
    add_rollouts(tmp_path / "set", [2])
    before = contents_of(store)
    with pytest.raises(gr.ConfigError, match="must keep their places"):
        gr.convert(tmp_path / "set", store, num_workers=1, append=True)
    with pytest.raises(gr.ConfigError, match="which an EpisodeWriter made"):
        gr.convert(store, tmp_path / "set", num_workers=1, append=True)
    assert contents_of(store) == before
    assert_holds(gr.open_source(store), [0, 1, 7])


def test_a_writer_follows_a_store_that_was_deleted_and_made_again(tmp_path):
    writer = add_rollouts(tmp_path / "store", [0, 1])
    shutil.rmtree(tmp_path / "store")
    with pytest.raises(gr.DatasetError, match="missing"):
        writer.add(rollout(2))
    gr.EpisodeWriter(tmp_path / "store").add({"other": [1]})
    with pytest.raises(gr.ConfigError, match="lacks the store's 'other'"):
        writer.add(rollout(2))
    assert len(open_whole(tmp_path / "store")) == 1


def test_an_empty_store_is_not_converted(tmp_path):
    gr.EpisodeWriter(tmp_path / "empty")
    with pytest.raises(gr.ConfigError, match="no episodes or fields yet"):
        gr.convert(tmp_path / "empty", tmp_path / "out")


@pytest.mark.parametrize("width", [2, 1 << 16])
def test_bfloat16_is_written_converted_and_added_to_the_copy(tmp_path, width):
    latents = np.random.default_rng(0).normal(size=(3, width)).astype(jnp.bfloat16)
    gr.EpisodeWriter(tmp_path / "first").add({"latent": jnp.asarray(latents), "score": latents[:, 0]})
    gr.convert(tmp_path / "first", tmp_path / "copy", num_workers=1)
    assert json.loads((tmp_path / "copy/manifest.json").read_text())["version"] == 3
    gr.EpisodeWriter(tmp_path / "copy").add({"latent": latents, "score": 0.3})
    source = gr.open_source(tmp_path / "copy")
    found = source.read("latent", np.arange(6))
    assert found.dtype == latents.dtype and found.tolist() == 2 * latents.tolist()
    assert source.episode(1)["score"].tolist() == [float(jnp.bfloat16(0.3))] * 3
    without_jax = "import sys, grain_robot as gr; gr.open_source(sys.argv[1]).episode(0)"
    subprocess.run([sys.executable, "-c", without_jax, tmp_path / "copy"], check=True)
