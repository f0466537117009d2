"""Every container and encoding gives the same steps."""

import logging
import shutil

import numpy as np
import pytest
import zstandard
from mcap.writer import IndexType

import grain_robot as gr
from tests.support import assert_same, assert_same_source, everything, flip
from tests.writers import recordings as writer
from tests.writers.recordings import START, STREAMS, arm, numbers_in


def assert_is_the_arm(path, steps=41):
    source = gr.open_source(path, streams=STREAMS | {"prompt": "/task.data"})
    assert (source.fps, source.episode_lengths.tolist()) == (20, [steps])
    episode = source.episode(0)
    ticks = np.arange(steps)
    assert episode["time_ns"].tolist() == (START + ticks * 50_000_000).tolist()
    assert numbers_in(episode["image"]).tolist() == ticks.tolist()
    assert episode["image"][0, -1, 0].argmax() == 0, "red must stay red"
    assert episode["state"].tolist() == (5 * ticks[:, None] + [0, 0.25, 0.5]).tolist()
    assert episode["action"][:, 0].tolist() == (5 * ticks // 2).tolist()
    assert set(episode["prompt"]) == {"task 0"}
    return source


@pytest.mark.parametrize("container", writer.CONTAINERS)
def test_each_container(container, tmp_path):
    path = writer.write(container, tmp_path, arm())
    before = sorted(tmp_path.rglob("*"))
    assert_same(assert_is_the_arm(path).episode(0), assert_is_the_arm(tmp_path).episode(0))
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "lz4"},
        {"compression": "none"},
        {"use_chunking": False},
        {"chunk_size": 1 << 20},
        {"enable_crcs": False, "enable_data_crcs": True},
        {"index_types": IndexType.NONE, "repeat_channels": False, "use_statistics": False},
    ],
    ids=str,
)
def test_the_ways_to_write_mcap(options, tmp_path):
    assert_is_the_arm(writer.write_mcap(tmp_path / "a.mcap", arm(), **options))


@pytest.mark.parametrize("compression", ["bz2", "lz4"])
def test_compressed_ros_1_bags(compression, tmp_path):
    assert_is_the_arm(writer.write_ros1_bag(tmp_path / "a.bag", arm(), compression))


@pytest.mark.parametrize("storage", ["sqlite3", "mcap"])
def test_messages_that_are_compressed_one_by_one(storage, tmp_path):
    assert_is_the_arm(writer.write_bag_folder(tmp_path / "a", arm(), storage, "message"))


def test_messages_that_are_stored_out_of_order(tmp_path):
    messages = arm()
    shuffled = [messages[number] for number in np.random.default_rng(0).permutation(len(messages))]
    assert_is_the_arm(writer.write_mcap(tmp_path / "a.mcap", shuffled))


def test_a_split_bag_is_one_recording_with_or_without_its_yaml(tmp_path):
    folder = writer.write_split_bag(tmp_path / "run", arm(), 12)
    assert_is_the_arm(folder)
    (folder / "metadata.yaml").unlink()
    assert_is_the_arm(tmp_path)


def test_a_split_bag_that_lacks_a_file_is_refused(tmp_path):
    folder = writer.write_split_bag(tmp_path / "run", arm(), 3)
    (folder / "run_1.mcap").unlink()
    with pytest.raises(gr.DatasetError, match="run_1.mcap"):
        gr.open_source(folder)


@pytest.mark.parametrize(("apart", "outcomes"), [(0, "aa"), (60, "aa"), (2.01, "ab")])
def test_recordings_that_are_only_named_as_a_split_bag_are_not_merged(apart, outcomes, tmp_path):
    for number, outcome in enumerate(outcomes):
        messages = [message._replace(seconds=message.seconds + number * apart) for message in arm(number)]
        writer.write_mcap(tmp_path / f"pick/pick_{number}.mcap", messages, metadata={"episode": {"outcome": outcome}})
    source = gr.open_source(tmp_path / "pick")
    assert source.metadata_column("file") == ["pick_0.mcap", "pick_1.mcap"]
    assert source.metadata_column("outcome") == list(outcomes)


def test_a_pattern_chooses_recordings_and_gives_metadata(tmp_path):
    for number, name in enumerate(["fold/1.mcap", "fold/1-calibration.mcap", "pour/7.mcap"]):
        writer.write_mcap(tmp_path / name.replace("1-calibration", "more/1"), arm(number))
    source = gr.open_source(tmp_path, files="{task}/*.mcap", streams=STREAMS)
    assert source.metadata_column("task") == ["fold", "pour"]


def test_one_bad_recording_can_be_left_out_of_a_source_with_streams(data, copy, caplog):
    root = copy(data.bags)
    (root / "episode_1.mcap").write_bytes(b"")
    writer.write_mcap(root / "episode_3.mcap", [])
    source = gr.open_source(root, streams=STREAMS)
    assert "episode_1.mcap" in caplog.text and "episode_3.mcap, as it ends before" in caplog.text
    with pytest.raises(gr.DatasetError, match="episode_1.mcap.*good-episodes"):
        gr.make_loader(gr.configs.chunks(source, {"action": 0}))
    assert len(everything(gr.configs.chunks(source, {"action": 0}, episodes=[0, 2]))["action"]) == 41 + 61


def test_the_text_false_is_not_taken_for_true(data):
    config = gr.configs.chunks(data.bags, {"time_ns": 0})
    config.filters = (gr.transforms.Where(lambda metadata: metadata["success"]),)
    with pytest.raises(gr.ConfigError, match="gave the text 'false' for episode 1"):
        gr.make_loader(config)


def test_a_tree_of_recordings_comes_in_numeric_order_without_strays(tmp_path):
    for number, name in enumerate(["day_2/run_2.mcap", "day_2/run_10.MCAP", "day_10/a.mcap"]):
        writer.write_mcap(tmp_path / name, arm(number, 0.5))
    writer.write_bag_folder(tmp_path / "day_10/b", arm(3, 0.5))
    for stray in (".DS_Store", "day_2/._run_2.mcap", "day_2/notes.txt", "__MACOSX/day_2/run_2.mcap"):
        (tmp_path / stray).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / stray).write_bytes(b"stray")
    source = gr.open_source(tmp_path, streams=STREAMS)
    assert source.metadata_column("file") == ["day_2/run_2.mcap", "day_2/run_10.MCAP", "day_10/a.mcap", "day_10/b"]
    assert source.read("action", source.episode_starts[:4])[:, 0].tolist() == [0, 1000, 2000, 3000]


def test_a_list_of_files_is_the_same_as_their_folder(data):
    listed = gr.open_source(sorted(data.bags.iterdir()), streams=STREAMS)
    assert_same_source(listed, gr.open_source(data.bags, streams=STREAMS))


def test_metadata_records_become_episode_metadata(data, tmp_path):
    source = gr.open_source(data.bags)
    expected = {"operator": "B", "success": "false", "file": "episode_1.mcap", "part": 0, "truncated": False}
    assert source.episode_metadata(1) == expected
    folder = writer.write_bag_folder(tmp_path / "a", arm(), custom_data={"scene": "007"})
    assert gr.open_source(folder).episode_metadata(0)["scene"] == "007"
    records = {"robot": {"name": "left", "file": "urdf"}, "task": {"name": "fold"}}
    found = gr.open_source(writer.write_mcap(tmp_path / "b.mcap", arm(), metadata=records)).episode_metadata(0)
    assert [found[key] for key in ("robot/name", "task/name", "robot/file", "file")] == [
        "left",
        "fold",
        "urdf",
        "b.mcap",
    ]


@pytest.mark.parametrize("container", ["cdr", "bag"])
@pytest.mark.parametrize("share", [0.3, 0.55, 0.8])
def test_a_cut_file_gives_its_complete_chunks_with_one_warning(container, share, tmp_path, caplog):
    path = writer.write(container, tmp_path, arm())
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with caplog.at_level(logging.WARNING, "grain_robot"):
        steps = len(gr.open_source(path, streams=STREAMS))
    (warning,) = caplog.messages
    assert f"{path} was cut short" in warning and "are no complete chunk" in warning
    assert 41 * (share - 0.25) < steps <= 41
    assert_is_the_arm(path, steps)


def test_a_recording_that_was_cut_before_its_first_chunk_is_left_out_by_name(data, copy, caplog):
    root = copy(data.bags)
    (root / "episode_1.mcap").write_bytes((root / "episode_1.mcap").read_bytes()[:200])
    source = gr.open_source(root, streams=STREAMS)
    assert source.metadata_column("file") == ["episode_0.mcap", "episode_2.mcap"]
    assert "episode_1.mcap, as it ends before" in caplog.text


def test_a_recording_that_is_compressed_whole_says_how_to_unpack_it(tmp_path):
    folder = writer.write_bag_folder(tmp_path / "a", arm(), compression="file")
    with pytest.raises(gr.DatasetError, match="compressed as a whole.*zstd -d a.db3.zstd"):
        gr.open_source(folder)
    with (folder / "a.db3.zstd").open("rb") as packed, (folder / "a.db3").open("wb") as unpacked:
        shutil.copyfileobj(zstandard.open(packed), unpacked)
    assert_is_the_arm(folder)


@pytest.mark.parametrize("name", ["a.mcap", "a.bag", "a.db3"])
@pytest.mark.parametrize("content", [b"", b"some other file" * 100], ids=["empty", "foreign"])
def test_a_file_that_is_no_recording_is_named(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(gr.DatasetError, match=name):
        gr.open_source(tmp_path)


def test_a_damaged_chunk_costs_only_the_steps_that_show_its_messages(tmp_path):
    path = writer.write_mcap(tmp_path / "a.mcap", arm(), compression="none")
    frame = writer.jpeg(1, 20).value["data"]
    flip(path, path.read_bytes().index(frame) + len(frame) - 20)
    source = gr.open_source(path, streams=STREAMS)
    assert numbers_in(source.read("image", np.array([0, 40]))).tolist() == [0, 40]
    with pytest.raises(gr.DamagedRowError, match="a.mcap"):
        source.read("image", np.array([20]))


def test_listed_folders_name_their_recordings_as_the_folder_above_does(tmp_path):
    for day in ("day1", "day2"):
        writer.write_mcap(tmp_path / day / "take.mcap", arm())
    listed = gr.open_source([tmp_path / "day1", tmp_path / "day2/take.mcap"], streams=STREAMS)
    assert listed.metadata_column("file") == ["day1/take.mcap", "day2/take.mcap"]
    assert gr.open_source(tmp_path, streams=STREAMS).metadata_column("file") == listed.metadata_column("file")


def test_a_topic_that_one_recording_lacks_is_not_dropped_without_a_word(tmp_path, caplog):
    writer.write_mcap(tmp_path / "a.mcap", arm())
    writer.write_mcap(tmp_path / "b.mcap", [message for message in arm() if message.topic != "/joint_states"])
    assert "joint_states.position" not in gr.open_source(tmp_path).fields
    (warning,) = [line for line in caplog.messages if "/joint_states" in line]
    assert "b.mcap" in warning
