"""An export is read back with our own reader here, and with lerobot in test_lerobot_package.py."""

import subprocess
import sys

import hypothesis
import hypothesis.strategies as st
import ml_dtypes
import numpy as np
import pyarrow.parquet as pq
import pytest

import grain_robot as gr
from grain_robot import transforms as T
from grain_robot.core.field import objects
from grain_robot.exporting.lerobot import stats
from grain_robot.sources import Field, lasting_ids
from tests.exporting.support import (
    FORMATS,
    Arrays,
    assert_holds,
    everything_of,
    export,
    meta,
    odd_fields,
    pairs_of_names,
    tasks_of,
    with_a_rate,
)
from tests.support import having
from tests.writers import pictures
from tests.writers.lerobot import write_lerobot

ACTION = {"action": np.arange(12, dtype=np.float32).reshape(6, 2)}


@pytest.mark.parametrize(("name", "task"), FORMATS.items())
def test_every_format_keeps_its_numbers_tasks_and_frames(data, tmp_path, name, task):
    source = with_a_rate(getattr(data, name))
    found = export(source, tmp_path / "out")
    assert (found.episode_lengths.tolist(), found.fps) == (source.episode_lengths.tolist(), source.fps)
    assert everything_of(found, "task").tolist() == tasks_of(source, task)
    assert_holds(source, lambda name: everything_of(found, name))
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) in (["data", "meta"], ["data", "meta", "videos"])


def test_depth_masks_and_pictures_that_video_cannot_hold_stay_exact(tmp_path):
    source = odd_fields()
    found = export(source, tmp_path / "out")
    for field, name in pairs_of_names(source):
        values = everything_of(found, name)
        assert values.dtype == source.fields[field].dtype
        np.testing.assert_array_equal(values.reshape(source.arrays[field].shape), source.arrays[field])
    features = meta(tmp_path / "out")["features"]
    depth = [name for name, feature in features.items() if feature.get("info", {}).get("is_depth_map")]
    assert depth == ["observation.images.depth", "observation.images.metres"]


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ("actions obs/state obs/wrist_image", "action observation.state observation.images.wrist_image"),
        ("observations/qpos observations/images/image_1", "observation.state observation.images.image_1"),
        ("state image", "observation.state observation.images.image"),
        ("state proprio action actions", "state proprio action actions"),
        ("index a/b task", "source.index a.b source.task"),
    ],
)
def test_names_are_those_of_lerobots_policies_where_that_is_clear(tmp_path, fields, names):
    arrays = {name: pictures.frames(0, 2) if "image" in name else np.zeros(2) for name in fields.split()}
    assert dict(pairs_of_names(Arrays([2], arrays))).items() <= dict(zip(arrays, names.split(), strict=True)).items()
    assert set(names.split()) < set(export(Arrays([2], arrays), tmp_path / "out").fields)


@pytest.mark.parametrize(
    ("arrays", "declared", "words"),
    [
        ({"cloud": objects([np.zeros(1), np.zeros(2)])}, {"cloud": Field((None,), float, "ragged")}, "varies by step"),
        ({"words": np.array([["a", "b"]] * 2, object)}, {}, "several texts"),
        ({"deep": np.zeros((2,) + (1,) * 6)}, {}, "more than 5 axes"),
        ({"none": np.zeros((2, 0))}, {}, "is empty"),
        ({"normals": np.zeros((2, 4, 4, 3), np.float32)}, {}, "must be uint8"),
        ({"name": np.array(["a", "b\udcff"], object)}, {}, "episode 1: 'name' is not UTF-8"),
        ({"id": np.array([1, 2**63], np.uint64)}, {}, "above those of int64"),
        ({"a/b": np.zeros(2), "a.b": np.zeros(2)}, {}, "would both be 'a.b'"),
    ],
)
def test_what_lerobot_cannot_hold_is_refused_before_anything_is_written(tmp_path, arrays, declared, words):
    source = Arrays([1, 1], arrays | {"action": np.zeros(2)}, declared=declared)
    with pytest.raises(gr.Error, match=words):
        export(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert "action" in export(source, tmp_path / "out", fields=["action"]).fields


def test_a_rate_is_asked_for_and_splits_are_kept(data, tmp_path, caplog):
    with pytest.raises(gr.ConfigError, match="stored_fps"):
        export(data.droid, tmp_path / "out")
    export(data.droid, tmp_path / "out", stored_fps=15, fields=["action_dict"])
    assert meta(tmp_path / "out")["splits"] == {"train": "0:10", "val": "10:12"}
    assert "lerobot trains on all episodes" in caplog.text
    found = gr.open_source(tmp_path / "out", "val")
    assert found.metadata_column("file_path") == gr.open_source(data.droid, "val").metadata_column("file_path")


def test_splits_that_are_no_ranges_become_metadata(data, tmp_path):
    found = export(data.robomimic, tmp_path / "out", fields=["actions"])
    assert found.metadata_column("splits") == [["train"], ["train"], ["valid"], ["train"]]


def test_steps_without_text_get_the_given_task_and_a_task_may_change(tmp_path):
    prompts = np.array(["reach", "lift", "", "", "lift", "lift"], object)
    found = export(Arrays([3, 0, 3], ACTION | {"prompt": prompts}), tmp_path / "out", task="tidy")
    assert everything_of(found, "task").tolist() == ["reach", "lift", "tidy", "tidy", "lift", "lift"]
    assert found.metadata_column("tasks") == [["reach", "lift", "tidy"], ["tidy", "lift"]]


def test_metadata_of_any_kind_is_kept(tmp_path):
    metadata = [
        {"ok": np.True_, "pose": np.arange(2.0), "length": 0.5, "a/b": "x", "mixed": 1, "more": {"k": 1}},
        {"ok": False, "mixed": "two"},
    ]
    found = export(Arrays([2, 4], ACTION, metadata=metadata), tmp_path / "out")
    expected = {"ok": True, "pose": [0, 1], "source.length": 0.5, "a.b": "x", "mixed": "1", "more": '{"k": 1}'}
    assert {key: found.episode_metadata(0)[key] for key in expected} == expected
    assert (found.metadata_column("length"), found.metadata_column("ok")) == ([2, 4], [True, False])


def test_lasting_ids_are_kept_and_still_join(data, tmp_path):
    source = with_a_rate(data.aloha)
    export(source, tmp_path / "aloha", fields=["action"])
    assert lasting_ids.ids_of(gr.open_source(tmp_path / "aloha")) == lasting_ids.ids_of(source)
    scores = {"lasting_id": lasting_ids.ids_of(gr.open_source(data.lerobot)), "score": [10, 11, 12, 13, 14]}
    export(gr.configs.lerobot(data.lerobot, episodes=[1, 4]), tmp_path / "two", fields=["action"])
    config = having(gr.configs.chunks(tmp_path / "two", {"score": 0}), derived=[T.Join(scores, on="lasting_id")])
    assert set(gr.make_loader(config).batch(0)["score"].tolist()) == {11, 14}


def test_bfloat16_is_widened(tmp_path):
    source = Arrays([6], ACTION)
    source._fields["latent"] = gr.core.field.computed_field((2,), ml_dtypes.bfloat16, "array")
    source.arrays["latent"] = (ACTION["action"] / 7).astype(ml_dtypes.bfloat16)
    values = everything_of(export(source, tmp_path / "out"), "latent")
    assert values.dtype == np.float32 and (values == source.arrays["latent"].astype(np.float32)).all()


def test_statistics_are_those_of_compute_stats(data, tmp_path):
    source = with_a_rate(data.droid)
    export(source, tmp_path / "out", fields=["observation/joint_position", "observation/wrist_image_left"])
    found = meta(tmp_path / "out", "stats")
    key = "observation/joint_position"
    expected = gr.compute_stats(gr.configs.chunks(source, {key: 0}), [key])[key]
    for kind in ("min", "max", "mean", "std", "q01", "q99"):
        np.testing.assert_allclose(found["observation.joint_position"][kind], getattr(expected, kind), 1e-5, 1e-6)
    pixels = everything_of(source, "observation/wrist_image_left").reshape(-1, 3) / 255
    for kind in ("min", "max", "mean", "std"):
        of_camera = found["observation.images.wrist_image_left"][kind]
        np.testing.assert_allclose(of_camera, getattr(pixels, kind)(axis=0).reshape(3, 1, 1), atol=1e-9)


@hypothesis.given(st.lists(st.floats(-1e6, 1e6) | st.sampled_from([np.nan, np.inf]), max_size=30))
def test_an_episodes_statistics_are_numpys_of_its_finite_values(numbers):
    values = np.array([*numbers, 1.0])
    found = stats.of_numbers(values)
    finite = values[np.isfinite(values)]
    expected = [finite.min(), finite.max(), finite.mean(), finite.std(), len(values)]
    expected += np.quantile(finite, [0.01, 0.1, 0.5, 0.9, 0.99]).tolist()
    np.testing.assert_allclose([found[kind].item() for kind in stats.KINDS], expected, atol=1e-6)


def test_the_command_exports_with_workers_and_imports_neither_grain_nor_jax(data, tmp_path):
    program = (
        "import sys; from grain_robot.cli import main; assert main(sys.argv[1:]) == 0;"
        "assert not {'grain', 'jax'} & sys.modules.keys()"
    )
    words = ["convert", data.aloha, tmp_path / "out", "--format", "lerobot", "--stored-fps", "50", "--task", "fold"]
    done = subprocess.run([sys.executable, "-c", program, *words, "--num-workers", "2"], capture_output=True, text=True)
    assert done.returncode == 0 and "Exporting: 100%" in done.stderr, done.stderr
    found = gr.open_source(tmp_path / "out")
    assert (found.fps, found[0]["task"]) == (50, "fold")
    assert_holds(gr.open_source(data.aloha), lambda name: everything_of(found, name))


def test_columns_that_point_into_the_table_of_tasks_keep_their_text(tmp_path):
    root = write_lerobot(tmp_path / "in", [3, 4], "v2.1")
    for episode, file in enumerate(sorted(root.glob("data/*/*.parquet"))):
        table = pq.read_table(file)
        pq.write_table(table.append_column("annotation.validity", [[2 + episode] * len(table)]), file)
    with (root / "meta/tasks.jsonl").open("a") as file:
        file.write('{"task_index": 2, "task": "good"}\n{"task_index": 3, "task": "bad"}\n')
    whole = export(root, tmp_path / "whole")
    assert everything_of(whole, "annotation.validity").tolist() == [2] * 3 + [3] * 4
    second = export(gr.configs.lerobot(root, episodes=[1]), tmp_path / "second").episode(
        0, ["task", "annotation.validity.text"]
    )
    assert [texts[0] for texts in second.values()] == ["öffne die Tür", "bad"]


def test_with_fields_only_the_joined_columns_that_it_names_are_written(data, tmp_path):
    table = {"episode": [0], "score": [0.5], "comment": ["private"], "task": ["stack"]}
    config = gr.configs.chunks(data.aloha, {"action": 0}, episodes=[0])
    config.derived = [
        gr.transforms.Join(table, on="episode"),
        gr.transforms.Derive("twice", ["score"], lambda x: 2 * x),
    ]
    found = export(config, tmp_path / "out", fields=["action", "score"], stored_fps=10)
    assert {"score", "twice"} <= found.fields.keys() and "comment" not in found.fields
    assert set(found.episode(0, ["task"])["task"]) == {"stack"}
