import shutil
import tracemalloc

import av
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import grain_robot as gr
from tests.support import assert_same_source, edit_json, everything
from tests.writers import pictures
from tests.writers.lerobot import STILL, TASKS, VIDEO, write_lerobot

LENGTHS = [13, 5, 20, 9]
EPISODES = "meta/episodes/chunk-000/file-000.parquet"


def assert_shows_itself(root):
    rows = everything(gr.configs.lerobot(root), shuffle=True, batch_size=7)
    origin = np.stack([rows["origin/episode"], rows["origin/step"]])
    assert (origin == rows["observation.state"].T).all() and (rows["frame_index"] == origin[1]).all()
    assert rows["task"].tolist() == [TASKS[episode % 2] for episode in origin[0]]
    for camera in (VIDEO, STILL):
        assert (np.stack(pictures.read_back(rows[camera])) == origin % [[8], [64]]).all()


def edit_table(file, change):
    pq.write_table(change(pq.read_table(file)), file)


def replace(name, function):
    return lambda table: table.set_column(table.column_names.index(name), name, [function(table[name].to_numpy())])


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
@pytest.mark.parametrize("codec", ["libx264", "libsvtav1"])
def test_every_step_gets_its_own_frame(tmp_path, version, codec):
    assert_shows_itself(write_lerobot(tmp_path, LENGTHS, version, codec))


@pytest.mark.parametrize("codec", ["libx264", "libsvtav1"])
def test_drifting_clocks_pick_no_wrong_frame(tmp_path, codec):
    root = write_lerobot(tmp_path, LENGTHS, codec=codec, times=[frame + frame // 4 for frame in range(40)])
    edit_table(root / EPISODES, replace(f"videos/{VIDEO}/from_timestamp", lambda seconds: seconds * 1.1))
    edit_table(root / "data/chunk-000/file-000.parquet", replace("timestamp", lambda seconds: seconds + 7))
    assert_shows_itself(root)


def test_rows_and_files_that_no_episode_lists_are_ignored(tmp_path):
    root = write_lerobot(tmp_path, LENGTHS)
    edit_table(root / EPISODES, lambda table: table.take([3, 2, 1]))
    shutil.copy(root / "data/chunk-000/file-000.parquet", root / "data/chunk-000/file-007.parquet")
    (root / "meta/episodes/chunk-000/._file-000.parquet").write_text("left by macOS")
    source = gr.open_source(root)
    for number, stored in enumerate([1, 2, 3]):
        episode = source.episode(number)
        assert (episode["observation.state"][:, 0] == stored).all()
        assert (np.stack(pictures.read_back(episode[VIDEO])) == episode["observation.state"].T).all()


def test_other_writers_quirks(tmp_path):
    root = write_lerobot(tmp_path, LENGTHS)
    for file in root.glob("data/*/*"):
        edit_table(file, lambda table: table.drop_columns("frame_index"))
    edit_table(root / EPISODES, lambda table: table.drop_columns(f"videos/{VIDEO}/from_timestamp"))
    edit_table(root / "meta/tasks.parquet", lambda table: table.rename_columns(["task_index", "task"]))
    (root / "meta/episodes.jsonl").write_text("left over from v2")
    edit_json(
        root / "meta/info.json",
        lambda info: info.update(
            data_path="data/chunk-{episode_chunk:03d}/file-{file_idx:03d}.parquet",
            total_episodes=99,
            fps=10.0,
            chunks_size=None,
        ),
    )
    assert_shows_itself(root)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (EPISODES, replace("length", lambda lengths: lengths + 1), "13 rows with episode_index 0, but meta/ lists 14"),
        ("data/chunk-000/file-000.parquet", lambda table: table[13:], "0 rows with episode_index 0"),
        (EPISODES, lambda table: table.drop_columns("data/file_index"), "no 'data/file_index'"),
        (EPISODES, lambda table: pa.concat_tables([table, table[:1]]), "listed twice"),
        (EPISODES, replace(f"videos/{VIDEO}/file_index", lambda files: 1 - files), "mp4.*frames"),
        ("meta/tasks.parquet", lambda table: table[:1], "tasks.parquet.*no task_index 0"),
    ],
)
def test_wrong_metadata_is_named(tmp_path, file, change, message):
    edit_table(write_lerobot(tmp_path, LENGTHS) / file, change)
    with pytest.raises(gr.DatasetError, match=message):
        gr.open_source(tmp_path).episode(0)


def test_a_miscounted_episode_spares_the_others_in_its_files(tmp_path):
    edit_table(
        write_lerobot(tmp_path, LENGTHS) / EPISODES, replace("length", lambda lengths: np.add(lengths, [1, 0, 0, 0]))
    )
    rows = everything(gr.configs.lerobot(tmp_path, episodes=[1, 2]))
    assert (np.stack(pictures.read_back(rows[VIDEO])) == rows["observation.state"].T).all()
    for name in ("action", STILL, VIDEO):
        with pytest.raises(gr.DatasetError, match="episode 0.*13 (rows|frames)"):
            gr.open_source(tmp_path).episode(0, [name])


def test_rows_are_found_in_whichever_files_hold_them(tmp_path):
    root = write_lerobot(tmp_path, LENGTHS)
    edit_table(root / EPISODES, replace("data/file_index", lambda files: 1 - files))
    file = root / "data/chunk-000/file-001.parquet"
    pq.write_table(pq.read_table(file)[11:], file.with_name("file-002.parquet"))
    edit_table(file, lambda table: table[:11])
    assert_shows_itself(root)


def test_a_short_video_spoils_only_the_steps_that_it_lacks(tmp_path):
    root = write_lerobot(tmp_path, LENGTHS, "v2.1")
    next(root.rglob("episode_000000.mp4")).write_bytes(pictures.video(pictures.frames(0, 12, (64, 96)), rate=10))
    with pytest.raises(gr.DatasetError, match="episode_000000.mp4.*step 12.*12 frames"):
        gr.open_source(root)[12]
    rows = everything(gr.configs.lerobot(root, episodes=[0]), filters=(gr.transforms.Trim(end=1),))
    assert pictures.read_back(rows[VIDEO])[1].tolist() == list(range(12))


def test_converting_a_short_video_says_to_give_a_trimmed_config(tmp_path):
    root = write_lerobot(tmp_path / "short", LENGTHS, "v2.1")
    next(root.rglob("episode_000000.mp4")).write_bytes(pictures.video(pictures.frames(0, 12, (64, 96)), rate=10))
    with pytest.raises(gr.DatasetError, match=r"Trim\(end=1\).*give convert that config in place of the path"):
        gr.convert(root, tmp_path / "whole", num_workers=1)
    config = gr.configs.lerobot(root)
    config.filters = [gr.transforms.Trim(end=1)]
    gr.convert(config, tmp_path / "trimmed", num_workers=1)
    assert gr.open_source(tmp_path / "trimmed").episode_lengths[0] == 12


def test_a_to_timestamp_that_names_the_last_frame_loses_no_step(tmp_path):
    stops = pa.array([1.2, 1.7, 3.7, 0.8])
    edit_table(
        write_lerobot(tmp_path, LENGTHS) / EPISODES,
        lambda table: table.append_column(f"videos/{VIDEO}/to_timestamp", stops),
    )
    assert_shows_itself(tmp_path)


def test_a_slower_video_gives_the_nearest_frame(tmp_path):
    root = write_lerobot(tmp_path, [5, 4])
    next(root.rglob("*.mp4")).write_bytes(pictures.video(pictures.frames(0, 5, (64, 96)), rate=5))
    assert pictures.read_back(gr.open_source(root).read(VIDEO, np.arange(9)))[1].tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4]


@pytest.mark.parametrize("late", [7, 29])
def test_a_frame_that_is_stamped_20_ms_late_is_still_its_steps(tmp_path, late):
    root = write_lerobot(tmp_path, [30], "v2.1")
    times = [5 * frame + (frame == late) for frame in range(30)]
    movie = pictures.video(pictures.frames(0, 30, (64, 96)), rate=50, times=times, g=12, bf=3)
    next(root.rglob("*.mp4")).write_bytes(movie)
    assert_shows_itself(root)


def test_hevc_episodes_of_a_few_frames(tmp_path):
    root = write_lerobot(tmp_path, [1, 2, 3], "v2.1")
    for episode, file in enumerate(sorted(root.rglob("*.mp4"))):
        with av.open(file, "w") as container:
            stream = container.add_stream("libx265", rate=10, options={"x265-params": "log-level=none"})
            context = stream.codec_context
            context.height, context.width, context.pix_fmt = 64, 96, "yuv420p"
            frames = [av.VideoFrame.from_ndarray(each) for each in pictures.frames(episode, episode + 1, (64, 96))]
            packets = [packet for frame in [*frames, None] for packet in stream.encode(frame)]
            for number, packet in enumerate(packets):
                packet.dts = 2 * number - 6  # For so few frames, x265 gives arbitrary ones, which may not even mux.
                container.mux(packet)
    assert_shows_itself(root)


def test_a_missing_video_is_refused_before_training_unless_it_is_not_used(tmp_path):
    root = write_lerobot(tmp_path, [2, 2], "v2.1")
    next(root.rglob("episode_000001.mp4")).unlink()
    with pytest.raises(gr.DatasetError, match="episode_000001.mp4 is missing"):
        gr.make_loader(gr.configs.lerobot(root))
    assert len(everything(gr.configs.lerobot(root, episodes=[0]))[VIDEO]) == 2
    assert len(everything(gr.configs.lerobot(root, fields=["action"]))["action"]) == 4


def test_episodes_are_chosen_by_their_own_numbers_across_a_gap(tmp_path):
    root = write_lerobot(tmp_path, [2] * 4)
    edit_table(root / EPISODES, lambda table: table.take([0, 2, 3]))

    def chosen(**settings):
        return set(everything(gr.configs.lerobot(root, fields=["episode_index"]), **settings)["episode_index"].tolist())

    assert chosen(filters=(gr.transforms.Where(lambda metadata: metadata["episode_index"] == 2),)) == {2}
    assert chosen(episodes=[0]) == {0}
    assert chosen(episodes=[2]) == {2}


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("info.json", '"fps": 10', '"fps": null', "info.json.*null for 'fps'"),
        ("info.json", '"fps"', '"storage_format": "lance", "fps"', "info.json.*storage_format is 'lance'"),
        ("episodes.jsonl", '"length": 3', '"length": null', "episodes.jsonl.*episode 0 has null for 'length'"),
        ("episodes.jsonl", '"length": 3', '"length" 3', "episodes.jsonl.*line 2"),
    ],
)
def test_a_fault_in_json_names_its_key_or_line(tmp_path, file, old, new, message):
    file = write_lerobot(tmp_path, [3, 2], "v2.1") / "meta" / file
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(gr.DatasetError, match=message):
        gr.open_source(tmp_path)


def test_a_huge_wrong_length_is_refused_before_memory_is_set_aside(tmp_path):
    file = write_lerobot(tmp_path, [3, 2], "v2.1") / "meta/episodes.jsonl"
    file.write_text(file.read_text().replace('"length": 3', f'"length": {2**28}'))
    tracemalloc.start()
    try:
        with pytest.raises(gr.DatasetError, match=f"3 rows with episode_index 0, but meta/ lists {2**28}"):
            gr.make_loader(gr.configs.lerobot(tmp_path)).batch(0)
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


def test_a_camera_without_files_fails_only_those_who_ask(data, copy, caplog):
    root = copy(data.lerobot)
    shutil.rmtree(root / "videos")
    assert VIDEO not in everything(gr.configs.lerobot(root)) and "left out" in caplog.text
    with pytest.raises(gr.DatasetError, match=f"'{VIDEO}', but it has no files"):
        gr.make_loader(gr.configs.lerobot(root, {VIDEO: [0]}))


def test_named_splits(data, copy):
    root = copy(data.lerobot)
    edit_json(root / "meta/info.json", lambda info: info.update(splits={"train": "0:3", "val": "3:5"}))
    assert_same_source(gr.open_source(root, "val"), gr.open_source(data.lerobot, "train[3:]"))
    assert len(gr.open_source(root).episode_lengths) == 3


def test_open_decoders_are_bounded(tmp_path):
    assert_shows_itself(write_lerobot(tmp_path, [2] * 45, "v2.1"))
    # A decoder holds two descriptors: FFmpeg's, and one that shows whether the file has changed.
    assert 0 < sum(file.path.endswith(".mp4") for file in psutil.Process().open_files()) <= 2 * 32


@pytest.mark.parametrize("name", ["agilex_v21", "gr1_picknplace_v20", "pusht_scripted_v30"])
def test_real_datasets(shared, name):
    root = shared / "real/lerobot" / name
    source = gr.open_source(root)
    config = gr.configs.lerobot(root, {"action": [0, 1 / source.fps]})
    config.batch_size = 2
    assert gr.make_loader(config).batch(0)["action"].shape[:2] == (2, 2)
    for camera in [name for name, field in source.fields.items() if field.kind == "image"][:1]:
        steps = np.array([0, 249, 251, source.episode_lengths[0] - 1, 120])
        with av.open(next(root.glob(f"videos/*/{camera}/episode_000000.mp4"))) as video:
            frames = {
                i: frame.to_ndarray(format="rgb24") for i, frame in enumerate(video.decode(video=0)) if i in steps
            }
        assert (source.read(camera, steps) == np.stack([frames[step] for step in steps])).all()
