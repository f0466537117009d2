import pytest

import grain_robot as gr
from grain_robot import limits
from grain_robot.formats.recordings.names import recordings_in
from grain_robot.formats.trees import files_below
from grain_robot.storage.snapshot import Snapshot


def touch(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def recordings(root):
    found = recordings_in(str(root), Snapshot().children, lambda path: True)
    return [recording.path.removeprefix(f"{root}/") for recording in found]


def test_files_and_folders_take_turns_unlike_in_other_trees(tmp_path):
    names = ["run_1.mcap", "run_2/a.mcap", "run_2.mcap", "run_10/a.mcap", "run_11.mcap"]
    touch(tmp_path, names)
    assert recordings(tmp_path) == names
    files_first = files_below(str(tmp_path), Snapshot().children, bool)
    assert list(files_first) == [f"{tmp_path}/{names[number]}" for number in (0, 2, 4, 1, 3)]


def test_nothing_below_a_bags_folder_is_another_recording(tmp_path):
    touch(tmp_path, ["bag/metadata.yaml", "bag/x.mcap", "bag/old/x.mcap", "cut/cut_0.mcap", "cut/old/x.mcap"])
    assert recordings(tmp_path) == ["bag", "cut"]


def test_a_recording_that_lies_too_deep_is_refused_and_not_passed_over(tmp_path):
    touch(tmp_path, ["top.mcap", "d/" * (limits.NESTING + 1) + "deep.mcap"])
    with pytest.raises(gr.ConfigError, match="lies deeper"):
        recordings(tmp_path)
