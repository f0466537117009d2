"""Which files and groups are a dataset's episodes, and which arrays are its fields."""

import shutil
import tarfile

import numpy as np
import pytest

import grain_robot as gr
from tests.support import everything, older_state, restored
from tests.writers import layouts
from tests.writers.hdf5 import numbers


def episodes(root, *names, count=4):
    for episode, name in enumerate(names):
        layouts.write(root / name, {"action": numbers(episode, count, 2)})
    return root


def test_subfolders_come_after_a_folder_s_own_files(tmp_path, caplog):
    names = ["z_9.h5", "z_10.h5", "day_2/a.h5", "day_2/more/a.HDF5", "day_10/a.h5"]
    episodes(tmp_path, *names, ".trash/a.h5", "__MACOSX/a.h5")
    (tmp_path / "latest").symlink_to("day_10")
    (tmp_path / "day_2/up").symlink_to("..")
    layouts.write(tmp_path / "runs/stats.h5", {"action_mean": np.zeros(7)})
    layouts.write(tmp_path / "runs/model.h5", {"action_head/kernel": np.zeros((8, 8))})
    assert gr.open_source(tmp_path).metadata_column("file") == names
    (warning,) = caplog.messages
    assert "runs/model.h5" in warning and "runs/stats.h5" in warning


def test_an_earlier_state_is_told_how_to_leave_the_subfolders_out(tmp_path):
    state = older_state(gr.configs.chunks(episodes(tmp_path, "0.h5", "1.hdf5"), {"action": 0}))
    (tmp_path / "notes.txt").touch()
    episodes(tmp_path, "more/0.h5")
    with pytest.raises(gr.StateError, match=r"files='\*'"):
        restored(gr.configs.chunks(tmp_path, {"action": 0}), state)
    restored(gr.configs.chunks(gr.open_source(tmp_path, files="*"), {"action": 0}), state).close()


def test_folders_of_held_out_or_failed_episodes_are_splits(tmp_path):
    episodes(tmp_path, "a/train/0.h5", "a/Val/0.h5", "b/failure/0.h5", "b/success/0.h5", "test/0.h5")
    found = {split: gr.open_source(tmp_path, split).metadata_column("file") for split in (None, "val", "failed")}
    assert found == {None: ["a/train/0.h5", "b/success/0.h5"], "val": ["a/Val/0.h5"], "failed": ["b/failure/0.h5"]}
    assert len(gr.open_source(tmp_path / "test")) == len(gr.open_source(tmp_path, files="test/*.h5")) == 4


def test_folders_that_may_be_tasks_are_not_held_out_in_silence(tmp_path, caplog):
    assert len(gr.open_source(episodes(tmp_path / "tasks", "fold/0.h5", "test/0.h5"))) == 4
    assert "1 in 'test'" in caplog.text
    assert len(gr.open_source(episodes(tmp_path / "held", "val/0.h5", "test/0.h5"), "val")) == 4


def test_a_store_that_trains_on_failures_is_not_changed_by_an_append(tmp_path):
    root = episodes(tmp_path / "data", "a.h5", "a_other.h5")
    gr.convert(root, tmp_path / "store", num_workers=1)
    (root / "a_other.h5").rename(root / "a_failed.h5")
    with pytest.raises(gr.ConfigError, match="now in the split 'failed'"):
        gr.convert(root, tmp_path / "store", append=True, num_workers=1)


def test_a_file_without_arrays_is_left_out(tmp_path):
    layouts.isaac_lab(tmp_path / "a.hdf5", [6])
    layouts.write(tmp_path / "a_failed.hdf5", {}, {"data/total": 0})
    assert list(gr.open_source(tmp_path).source_info.left_out) == ["a_failed.hdf5"]


def test_numbers_of_several_types_are_widened(tmp_path):
    for episode, dtype in enumerate(["<f4", "<f8", ">f8", "<i2"]):
        layouts.write(tmp_path / f"{episode}.h5", {"action": np.full((3, 2), episode + 1, dtype)})
    assert gr.open_source(tmp_path).read("action", np.arange(0, 12, 3)).tolist() == [[1, 1], [2, 2], [3, 3], [4, 4]]


def test_an_episode_of_no_steps_gives_no_sample_and_moves_no_other(tmp_path, caplog):
    for episode, count in enumerate([3, 0, 2]):
        layouts.write(tmp_path / f"{episode}.h5", {"action": numbers(episode, count, 2), "matrix": np.eye(3)[:0]})
    assert everything(gr.configs.chunks(tmp_path, {"action": 0}))["origin/episode"].tolist() == [0, 0, 0, 2, 2]
    (warning,) = caplog.messages
    assert "1.h5, as it has no steps" in warning


def test_tasks_with_fields_of_their_own_give_those_that_they_share(tmp_path):
    for number, own in enumerate(["obs/pod", "obs/cube"]):
        arrays = {"actions": numbers(number, 6, 7), own: numbers(0, 6, 3), "obs/object": numbers(0, 6, 9 + number)}
        layouts.write(
            tmp_path / f"data/task{number}.hdf5", {f"data/demo_0/{name}": rows for name, rows in arrays.items()}
        )
    for path in (tmp_path / "data", sorted(tmp_path.glob("data/*"))):
        assert list(gr.open_source(path).fields) == ["actions"]
        with pytest.raises(gr.DatasetError, match=r"'obs/pod'.*task"):
            gr.make_loader(gr.configs.chunks(path, {"obs/pod": 0}))


@pytest.mark.parametrize("name", ["episode_{}/action", "rollouts/demo_{}/obs", "{}/actions"])
def test_numbered_groups_are_episodes(name, tmp_path):
    layouts.write(tmp_path / "a.h5", {name.format(e): numbers(e, 3 + e, 2) for e in (10, 2)})
    assert gr.open_source(tmp_path).episode_lengths.tolist() == [5, 13]


@pytest.mark.parametrize(
    ("name", "shapes", "lengths", "is_constant"),
    [
        ("camera/K", [(3, 3)], [20], True),
        ("joint_limits", [(7, 2)] * 2, [20, 20], True),
        ("offset", [(6,)] * 2, [20, 30], True),
        ("embedding", [(1, 2048)] * 2, [20, 20], True),
        ("gripper", [(5, 2)], [20], False),
        ("gripper", [(5, 2)] * 2, [20, 20], False),
        ("gripper", [(2, 2), (3, 2)], [20, 30], False),
        ("gripper_command", [(2, 2)] * 2, [20, 30], False),
        ("goal_pose", [(5, 7)], [20], False),
        ("wrist/force", [(6, 3)] * 2, [20, 30], False),
        ("slow", [(15, 2)] * 2, [20, 22], False),
    ],
)
def test_an_array_of_another_length_is_a_constant_only_if_it_can_only_be_one(
    name, shapes, lengths, is_constant, tmp_path
):
    for episode, (shape, count) in enumerate(zip(shapes, lengths, strict=True)):
        layouts.write(tmp_path / f"{episode}.h5", {"action": numbers(episode, count, 2), name: np.ones(shape)})
    config = gr.configs.chunks(tmp_path, {name: 0})
    if is_constant:
        assert everything(config)[name].shape == (sum(lengths), *shapes[0])
    else:
        with pytest.raises(gr.DatasetError, match=f"0.h5 has 20 steps, but {shapes[0][0]} of '{name}'.*times="):
            gr.make_loader(config)


@pytest.mark.parametrize("rows", [1, 3])
def test_an_array_with_a_clock_beside_it_is_no_constant(rows, tmp_path):
    for episode, count in enumerate([20, 30]):
        arrays = {"action": numbers(episode, count, 2), "grip/width": np.ones((rows, 3)), "grip/index": np.arange(rows)}
        layouts.write(tmp_path / f"{episode}.h5", arrays)
    with pytest.raises(gr.DatasetError, match="times='grip/index'"):
        gr.make_loader(gr.configs.chunks(tmp_path, {"grip/width": 0}))


@pytest.mark.parametrize("name", ["task.tar.gz", "day/task.tar", "task.tgz", "task.tar.gz.part-aa"])
def test_an_archive_says_to_unpack_it(name, data, tmp_path):
    with tarfile.open(tmp_path / "made", "w:gz") as archive:
        archive.add(data.lerobot, "task")
    (tmp_path / "data" / name).parent.mkdir(parents=True)
    shutil.move(tmp_path / "made", tmp_path / "data" / name)
    for path in (tmp_path / "data", tmp_path / "data" / name):
        with pytest.raises(gr.DatasetError, match=f"{name} is an archive.*Unpack it"):
            gr.open_source(path)


def test_a_last_row_that_only_some_episodes_have_is_not_sent_to_streams(tmp_path):
    for episode, extra in enumerate([1, 0]):
        layouts.write(tmp_path / f"{episode}.h5", {"action": numbers(episode, 20, 2), "q": numbers(0, 20 + extra, 2)})
    with pytest.raises(gr.DatasetError, match="20 steps, but 21 of 'q'") as raised:
        gr.make_loader(gr.configs.chunks(tmp_path, {"q": 0}))
    assert "after the last step" not in str(raised.value)
