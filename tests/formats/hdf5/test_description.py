"""Layouts that the user describes: `files`, videos as streams, `times` and `channels`."""

import pickle
import textwrap

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grain_robot as gr
from grain_robot import recipes as R
from grain_robot import transforms as T
from tests.formats.hdf5.test_known import assert_tell_their_steps
from tests.support import assert_same, assert_same_source, everything, take
from tests.writers import hdf5, layouts, pictures
from tests.writers.hdf5 import numbers
from tests.writers.lerobot import STILL, VIDEO

Stream = gr.sources.Stream
FILES = "logs/{task}/take_{episode}.h5"
FRONT = "videos/{task}/{episode}/front.mp4"
STREAMS = {"state": "arm/q", "front": FRONT, "force": Stream("wrist/force", times="wrist/time")}


def opened(root, streams=STREAMS, **given):
    return gr.open_source(root, **{"files": FILES, "stored_fps": 10, "streams": streams} | given)


@pytest.fixture
def lab(tmp_path):
    return layouts.lab(tmp_path / "lab", [9, 14, 6])


@pytest.mark.parametrize("rate", [10, 30])
def test_a_lab_s_own_layout(rate, tmp_path):
    source = opened(layouts.lab(tmp_path / "lab", [9, 14, 6], rate))
    assert source.episode_lengths.tolist() == [9, 14, 6]
    assert [source.episode_metadata(2)[key] for key in ("task", "episode", "file")] == [
        "pour",
        "2",
        "logs/pour/take_2.h5",
    ]
    windows = {"state": 0, "front": 0, "force": T.Seconds([-0.02, 0]), "task": 0}
    rows = everything(gr.configs.chunks(source, windows), shuffle=True)
    first, step = 100 * rows["origin/episode"], rows["origin/step"]
    assert rows["state"][:, 0].tolist() == (first + step).tolist()
    assert rows["force"][:, :, 0].T.tolist() == [
        (first + np.maximum(5 * step - 1, 0)).tolist(),
        (first + 5 * step).tolist(),
    ]
    assert_tell_their_steps(rows["front"], first + step * rate // 10)
    gr.convert(source, tmp_path / "store", num_workers=1)
    assert_same_source(gr.open_source(tmp_path / "store"), pickle.loads(pickle.dumps(source)))


def test_videos_go_through_workers_the_frame_cache_and_the_pooled_order(lab, tmp_path):
    def config(**settings):
        made = gr.configs.chunks(opened(lab), {"front": [0, 1], "state": 0}, image_size=(16, 24))
        made.update(settings)
        return made

    expected = take(config(), 2)
    assert_same(take(config(num_workers=1), 2), expected)
    assert_same(take(config(frame_cache=tmp_path / "frames"), 2), expected)
    with iter(gr.make_loader(config(frame_cache=tmp_path / "frames"))) as it:
        next(it)
        assert it.metrics()["frame_cache_hit_rate"] == 1
    pooled = everything(gr.experimental.pooled(config(), run=4, lanes=4), shuffle=True)
    np.testing.assert_array_equal(pooled["front"][np.argsort(pooled["state"][:, 0])], everything(config())["front"])


@settings(max_examples=20)
@given(st.integers(5, 20), st.sampled_from([10, 15, 24, 60]), st.integers(-1, 1), st.sampled_from([None, 10]))
def test_a_video_with_a_frame_for_each_row_is_counted_whatever_its_rate(tmp_path_factory, count, rate, more, fps):
    root = tmp_path_factory.mktemp("counted")
    layouts.write(root / "0.h5", {"action": numbers(0, count, 2)})
    layouts.write_video(root / "0.mp4", 0, count + more, rate)
    episode = gr.open_source(root, stored_fps=fps, streams={"image": "{name}.mp4", "action": "action"}).episode(0)
    assert len(episode["action"]) == count + min(more, 0)
    assert_tell_their_steps(episode["image"], episode["action"][:, 0])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: layouts.write_video(path, 1, 8, 10), "has 8 frames in 0.70 s, which do not fit its episode's 14"),
        (lambda path: layouts.write_video(path, 1, 16, 7), "has 16 frames"),
        (lambda path: layouts.write_video(path, 1, 42, 10), "has 42 frames"),
        (lambda path: layouts.write_video(path, 1, 14, 10, (16, 16)), r"has frames of \[16, 16\]"),
    ],
    ids=["missing", "short", "another rate", "long", "size"],
)
def test_a_video_that_does_not_fit_stops_only_who_reads_it(spoil, message, lab):
    spoil(lab / "videos/fold/1/front.mp4")
    source = opened(lab)
    assert len(everything(gr.configs.chunks(source, {"state": 0}))["state"]) == 29
    assert len(everything(gr.configs.chunks(source, {"front": 0}, episodes=[0, 2]))["front"]) == 15
    with pytest.raises(gr.DatasetError, match=f"1/front.mp4 {message}"):
        gr.make_loader(gr.configs.chunks(source, {"front": 0}))
    with pytest.raises(gr.DatasetError, match="1/front.mp4"):
        source.episode(1)


def test_a_warm_cache_never_serves_another_description(tmp_path):
    root = tmp_path / "data"
    arrays = {
        f"{side}_{n}": np.array(layouts.plain_jpegs(n + 2 * (side == "b"), 10)) for side in "ab" for n in range(2)
    }
    layouts.write(root / "0.h5", arrays | {f"action_{n}": numbers(0, 10, 2) for n in range(2)})
    for n in range(2):
        layouts.write_video(root / f"{n}.mp4", n, 20, 20)
    cameras = ["a_{n}", "b_{n}", Stream("a_{n}", channels="bgr"), Stream("a_{n}", channels="rgb"), "{n}.mp4"]
    for camera, rate in [*((camera, 10) for camera in cameras), ("{n}.mp4", 12)]:
        source = gr.open_source(root, stored_fps=rate, streams={"image": camera, "action": "action_{n}"})
        config = gr.configs.chunks(source, {"image": 0})
        assert_same(everything(config, frame_cache=None), everything(config, frame_cache=tmp_path / "frames"))


def test_a_video_begins_at_its_first_frame_whatever_that_one_s_time(tmp_path):
    layouts.write(tmp_path / "0.h5", {"action": numbers(0, 6, 2)})
    (tmp_path / "0.mp4").write_bytes(pictures.video(hdf5.frames(0, 11), rate=20, times=range(8, 19)))
    source = gr.open_source(tmp_path, stored_fps=10, streams={"image": "{name}.mp4"})
    assert_tell_their_steps(source.episode(0)["image"], np.arange(0, 11, 2))


def test_a_damaged_video_and_a_dropped_frame_are_damage(lab):
    (lab / "videos/fold/0/front.mp4").write_bytes(b"no video" * 99)
    kept = [0, 1, 2, 4, 5]
    (lab / "videos/pour/2/front.mp4").write_bytes(pictures.video(hdf5.frames(2, 6)[kept], rate=10, times=kept))
    config = gr.configs.chunks(opened(lab), {"front": 0, "state": 0})
    rows = everything(config, recipe=R.Recipe(on_damage="mask"))
    assert rows["state"][:, 0].tolist() == [*range(100, 114), *(200 + step for step in kept)]
    assert_tell_their_steps(rows["front"], rows["state"][:, 0])


def test_all_streams_may_have_times_of_any_one_clock(tmp_path):
    start = 1_700_000_000
    arrays = {"q": numbers(0, 50, 2), "q_ns": start * 10**9 + np.arange(50) * 20_000_000}
    layouts.write(tmp_path / "0.h5", arrays | {"shot": start + 0.105 + np.array([0, 1, 2, 3, 7.5, 8.5]) / 10})
    layouts.write_video(tmp_path / "0.mp4", 0, 6)
    streams = {"q": Stream("q", times="q_ns", time_unit="ns"), "image": Stream("{name}.mp4", times="shot")}
    source = gr.open_source(tmp_path, fps=10, streams=streams)
    assert [source.episode(part)["q"][:, 0].tolist() for part in range(2)] == [[5, 10, 15, 20, 25, 30, 35], [45]]
    assert_tell_their_steps(source.read("image", np.arange(8)), np.array([0, 1, 2, 3, 3, 3, 3, 4]))
    with pytest.raises(gr.ConfigError, match="Give the steps in a second as fps"):
        gr.open_source(tmp_path, streams=streams)


def test_times_work_in_other_formats_too(data):
    source = gr.open_source(data.lerobot, streams={"action": Stream("action", times="timestamp")})
    assert_same(source.episode(2), gr.open_source(data.lerobot).episode(2, ["action"]))


@pytest.mark.parametrize(
    ("change", "unit", "message"),
    [
        (lambda times: times + 1.7e9, None, "give every stream its own times="),
        (lambda times: times * 1000, None, "Check time_unit"),
        (lambda times: (times * 1000).astype(int), "ns", "Check time_unit"),
        (lambda times: (times * 1000).astype(int), None, "are integers. Give their time_unit"),
        (lambda times: times[:-1], None, "there are 65 of them for 66 rows"),
        (lambda times: times[::-1], None, "do not ascend"),
        (lambda times: np.where(times > 1, np.nan, times), None, "NaN"),
    ],
)
def test_times_that_do_not_fit_are_refused(change, unit, message, tmp_path):
    root = layouts.lab(tmp_path, [14])
    with h5py.File(root / "logs/fold/take_0.h5", "a") as file:
        file["other"] = change(file["wrist/time"][()].astype(float))
    with pytest.raises(gr.Error, match=message):
        opened(root, {"state": "arm/q", "force": Stream("wrist/force", times="other", time_unit=unit)})


@pytest.mark.parametrize(("unit", "factor"), [("ms", 1), ("us", 1000), ("ns", 10**6)])
def test_integer_times_give_the_same(unit, factor, lab):
    for path in lab.rglob("*.h5"):
        with h5py.File(path, "a") as file:
            file["wrist/count"] = factor * file["wrist/ms"][()]
    in_integers = STREAMS | {"force": Stream("wrist/force", times="wrist/count", time_unit=unit)}
    assert_same_source(opened(lab, in_integers), opened(lab))


@pytest.mark.parametrize("lengths", [(5, 5), (5, 8)])
def test_numbered_arrays_are_episodes_or_arms_as_the_user_says(lengths, tmp_path, cli):
    arrays = {f"{name}_{e}": numbers(e, n, 2) for e, n in enumerate(lengths) for name in ("actions", "states")}
    path = layouts.write(tmp_path / "all.h5", arrays)
    with pytest.raises(gr.DatasetError, match=r"two episodes, or two arms.*'actions_\{episode\}'"):
        gr.open_source(path)
    source = gr.open_source(path, streams={"action": "actions_{n}", "state": "states_{n}"})
    assert (source.episode_lengths.tolist(), source.metadata_column("n")) == (list(lengths), ["0", "1"])
    np.testing.assert_array_equal(source.episode(1)["state"], arrays["states_1"])
    assert gr.open_source(path, streams={"left": "actions_0"}).episode_lengths.tolist() == [5]
    assert described(cli("inspect", path).out).episode_lengths.tolist() == list(lengths)


def test_groups_of_any_names_with_their_attributes_and_their_faults(tmp_path, cli, caplog):
    path = tmp_path / "all.h5"
    for episode, (name, count) in enumerate({"mon": 6, "tue": 0, "wed": 9, "zed": 7}.items()):
        arrays = {"act": numbers(episode, count, 2), "obs/q": numbers(episode, count + 1, 2)}
        arrays |= {"obs/v": numbers(episode, count + 1, 2)} | ({"touch": np.ones(count)} if name != "wed" else {})
        layouts.write(
            path, {f"runs/{name}/{key}": rows for key, rows in arrays.items()}, {f"runs/{name}/lang": name * 2}
        )
    with pytest.raises(gr.DatasetError, match=r"'runs/\{episode\}/act'"):
        gr.open_source(path)
    source = described(cli("inspect", path).out)
    assert "all.h5 (tue), as it has no steps" in caplog.text
    rows = everything(gr.configs.chunks(source, {"act": 0, "obs/q": 0, "lang": 0}))
    assert rows["act"].tolist() == rows["obs/q"].tolist() and len(rows["act"]) == 22
    assert list(dict.fromkeys(rows["lang"])) == ["monmon", "wedwed", "zedzed"]
    with pytest.raises(gr.DatasetError, match=r"all.h5 \(wed\) has no 'runs/\{episode\}/touch'"):
        gr.make_loader(gr.configs.chunks(source, {"touch": 0}))
    assert len(everything(gr.configs.chunks(source, {"touch": 0}, episodes=["mon", "zed"]))["touch"]) == 13


def test_videos_that_no_field_reads_are_mentioned(tmp_path, caplog):
    layouts.write(tmp_path / "0.h5", {"action": numbers(0, 6, 2)})
    layouts.write_video(tmp_path / "0.mp4", 0, 6)
    gr.open_source(tmp_path)
    assert "0.mp4, which are read only if streams= names them" in caplog.text


def test_a_part_of_the_path_may_name_an_array(tmp_path):
    for episode, serial in enumerate(["17", "23"]):
        layouts.write(
            tmp_path / f"{serial}.h5", {f"arm_{serial}/q": numbers(episode, 6, 2), "arm_0/q": np.ones((6, 2))}
        )
    source = gr.open_source(tmp_path, files="{serial}.h5", streams={"q": "arm_{serial}/q"})
    assert source.read("q", np.array([0, 6]))[:, 0].tolist() == [0, 100]


def test_a_state_after_the_last_step_is_left_out_if_the_stream_is_named(tmp_path):
    layouts.write(tmp_path / "0.h5", {"action": numbers(0, 6, 2), "seen": numbers(0, 7, 2)})
    with pytest.raises(gr.DatasetError, match="name it in streams="):
        gr.open_source(tmp_path).episode(0, ["seen"])
    assert gr.open_source(tmp_path, streams={"a": "action", "s": "seen"}).episode(0)["s"][:, 0].tolist() == [*range(6)]


def described(printed, **changes):
    code = textwrap.dedent(printed.partition("To describe this layout, edit:\n")[2].partition("Start from:")[0])
    for name, value in changes.items():
        code = code.replace(f"{name}=None", f"{name}={value!r}")
    names = {"gr": gr}
    exec(code, names)
    return names["source"]


def test_inspect_prints_a_description_that_opens_an_unknown_layout(lab, cli):
    for path in lab.rglob("*.h5"):
        with h5py.File(path, "a") as file:
            del file["wrist/ms"]
    source = described(cli("inspect", lab).out, stored_fps=10)
    assert list(source.fields) == ["arm/q", "arm/target", "front", "wrist/force"]
    assert list(map(np.ndarray.tolist, source.episode(2, ["arm/q", "front", "wrist/force"]).values())) == list(
        map(np.ndarray.tolist, opened(lab).episode(2, ["state", "front", "force"]).values())
    )


@pytest.mark.parametrize(
    ("name", "camera"), [("aloha", hdf5.CAMERA), ("lerobot", VIDEO), ("lerobot", STILL), ("pusht", "img")]
)
def test_channels_works_for_files_video_and_pixels_of_any_format(name, camera, data, tmp_path):
    streams = {order: Stream(camera, channels=order) for order in ("rgb", "bgr")} | {"own": camera}
    config = gr.configs.chunks(gr.open_source(getattr(data, name), streams=streams), dict.fromkeys(streams, 0))
    for _ in range(2):
        rows = everything(config, frame_cache=tmp_path)
        np.testing.assert_array_equal(rows["bgr"], rows["rgb"][..., ::-1])
        np.testing.assert_array_equal(rows["own"], rows["bgr" if name == "aloha" else "rgb"])


def test_channels_exchanges_a_video_s_colours(lab):
    exchanged = opened(lab, {"front": Stream(FRONT, channels="bgr"), "state": "arm/q"}).episode(1)
    assert_tell_their_steps(exchanged["front"][..., ::-1], exchanged["state"][:, 0])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"files": "{task}/take_{episode}.h5"}, "No file .* It has files such as logs/fold/take_0.h5"),
        ({"files": "../lab/logs/*/*.h5"}, "below the dataset's folder"),
        ({"streams": {"a": "/etc/{episode}.mp4"}}, "below the dataset's folder"),
        ({"streams": {"a": "videos/{task}/{epsiode}/front.mp4"}}, "Did you mean 'episode'"),
        ({"streams": {"a": "videos/{task}/0/front.mp4"}}, "2 episodes the same video"),
        ({"streams": {"a": "videos/{task}/{episode}/top.mp4"}}, "no video for .*fold/0/top.mp4"),
        ({"streams": {"a": "arm/p"}}, "Did you mean 'arm/q'"),
        ({"streams": {"a": "arm/q", "b": "wrist/force"}}, "steps, but .* times="),
        ({"streams": {"a": Stream("arm/q", channels="bgr")}}, "for colour pictures"),
        ({"streams": {"a": "arm/q", "b": Stream("wrist/force", times="wrist/tim")}}, "Did you mean 'wrist/time'"),
        ({"stored_fps": None}, "stored_fps"),
    ],
)
def test_a_description_that_does_not_fit_is_named(given, message, lab):
    with pytest.raises(gr.Error, match=message):
        opened(lab, **given)


def test_files_is_only_for_folders_of_episodes(data):
    with pytest.raises(gr.ConfigError, match="files= is for a folder of HDF5 files or recordings"):
        gr.open_source(data.lerobot, files="*.h5")


def test_inspect_finds_videos_named_after_their_files_and_takes_no_folder_for_a_task(tmp_path, cli):
    for day, trial in [("2026-03-01", 0), ("2026-03-01", 1), ("2026-03-02", 0)]:
        layouts.write(tmp_path / day / f"trial00{trial}.h5", {"action": numbers(trial, 6, 2)})
        for camera in ("top", "side"):
            video = pictures.video(pictures.frames(trial, 6, (64, 96)), rate=10)
            (tmp_path / day / f"trial00{trial}_{camera}.mp4").write_bytes(video)
    source = described(cli("inspect", tmp_path).out, stored_fps=10)
    assert set(source.fields) == {"action", "top", "side"}
    assert pictures.read_back(source.episode(1)["top"])[0].tolist() == [1] * 6
    assert "task" not in source.episode_metadata(0)


@pytest.mark.parametrize(
    ("group", "streams"), [("", None), ("data/demo_{}/", None), ("runs/x{}/", {"action": "runs/{n}/action"})]
)
def test_the_attributes_of_a_group_inside_an_episode_are_its_metadata(tmp_path, group, streams):
    for episode in range(2):
        with h5py.File(tmp_path / f"{0 if group else episode}.h5", "a") as file:
            file[f"{group.format(episode)}action"] = numbers(episode, 6, 2)
            file.create_group(f"{group.format(episode)}meta").attrs["instruction"] = f"wipe plate {episode}"
    source = gr.open_source(tmp_path, streams=streams)
    rows = everything(gr.configs.chunks(source, {"action": 0, "meta/instruction": 0}))
    assert sorted(rows["meta/instruction"]) == ["wipe plate 0"] * 6 + ["wipe plate 1"] * 6
    assert [key for key in source.episode_metadata(1) if "/" in key] == ["meta/instruction"]


def test_a_part_called_episode_is_not_taken_for_the_episodes_number(tmp_path):
    for task, number in [("fold", 1), ("fold", 2), ("pour", 1)]:
        layouts.write(tmp_path / f"in/{task}/take_00{number}.h5", {"action": numbers(number, 6, 2)})
    source = gr.open_source(tmp_path / "in", files="{task}/take_{episode}.h5")
    (tmp_path / "labels.csv").write_text("task,episode,score\nfold,001,5\npour,001,7\n")
    config = gr.configs.chunks(source, {"score": 0})
    config.derived = [T.Join(tmp_path / "labels.csv", on=["task", "episode"], fill=0)]
    assert everything(config, shuffle=False)["score"][::6].tolist() == [5, 0, 7]
    config.derived = [T.Join({"episode": [1], "score": [5]}, on="episode", fill=0)]
    with pytest.raises(gr.ConfigError, match="could mean two things"):
        gr.make_loader(config)
    config = gr.configs.chunks(source, {"action": 0})
    config.filters = [T.KeepRanges({1: [[0, 2]]}, on="episode")]
    with pytest.raises(gr.ConfigError, match="could mean two things"):
        gr.make_loader(config)


def test_inspect_does_not_send_its_user_to_inspect(tmp_path, cli):
    layouts.write(tmp_path / "0.h5", {"leader/goal": numbers(0, 6, 2)})
    done = cli("inspect", tmp_path)
    assert "leader/goal" in done.out and "the description above" in done.err and "inspect`" not in done.err
