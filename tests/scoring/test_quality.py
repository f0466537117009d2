import json

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import grain_robot as gr
from grain_robot import transforms as T
from grain_robot.inspection.validation import validate
from grain_robot.scoring.measures.signals import changes_of
from tests.scoring import faulty
from tests.scoring.faulty import COPY, FROZEN, IDLE, JUMP, LATE, InMemory
from tests.support import Numbers, everything


def reported(path, **roles):
    """Each episode that is named, with what is said of it."""
    return {episode: problem.message for problem in validate(path, **roles).problems for episode in problem.episodes}


def standing_out(scores):
    return {
        "frozen": np.flatnonzero(scores["frozen_share"] > 0.1).tolist(),
        "jump": np.flatnonzero(scores["largest_jump"] > 12).tolist(),
        "lag": {episode: lag for episode, lag in enumerate(scores["lag"].tolist()) if lag != 1},
        "idle": np.flatnonzero(scores["idle_share"] > 0.3).tolist(),
        "copy": {episode: first for episode, first in enumerate(scores["duplicate_of"].tolist()) if first != -1},
    }


PLANTED = {"frozen": [FROZEN], "jump": [JUMP], "lag": {LATE: 6}, "idle": [IDLE], "copy": {COPY: 2}}


@pytest.mark.parametrize(
    ("write", "kind"),
    [
        (faulty.as_rlds, "delta"),
        (faulty.as_zarr, "velocity"),
        (faulty.as_hdf5, "target"),
        (faulty.as_lerobot, "target"),
    ],
)
def test_each_planted_fault_is_scored_reported_and_left_out(cli, tmp_path, write, kind):
    path = write(tmp_path / "robot", faulty.with_faults(kind))
    scores = gr.quality(path)
    assert list(scores) == ["episode", "frozen_share", "largest_jump", "lag", "idle_share", "duplicate_of"]
    assert standing_out(scores) == PLANTED
    assert scores["frozen_share"][FROZEN] == pytest.approx(27 / 52, abs=0.1)
    assert scores["idle_share"][IDLE] == pytest.approx(42 / 59, abs=0.07)
    done = cli("validate", path, "--good-episodes", tmp_path / "good.json")
    assert done.code == 0 and json.loads((tmp_path / "good.json").read_text()) == [0, 2, 5, 7, 9]
    words = {FROZEN: "front' is frozen for", JUMP: "jumps by", LATE: "by 6 steps", IDLE: "is idle", COPY: "(8 = 2)"}
    for episode, expected in words.items():
        (line,) = [line for line in done.out.splitlines() if line.endswith(f"episode {episode}]")]
        assert expected in line


@hypothesis.settings(max_examples=15)
@hypothesis.given(st.integers(0, 1000), st.sampled_from(["target", "delta", "velocity"]))
def test_only_planted_faults_are_reported_whatever_the_motion(seed, kind):
    assert reported(InMemory(faulty.with_faults(kind, seed, has_pictures=False))).keys() == {JUMP, LATE, IDLE, COPY}


def test_the_scores_are_joined_and_filter_and_each_frame_is_read_once():
    source = InMemory(faulty.with_faults())
    validate(source)
    assert source.frames_read == 2 * len(source)
    config = gr.configs.chunks(source, {"action": 0})
    filters = [T.Keep("lag", lambda lag: lag < 3), T.Keep("duplicate_of", lambda first: first < 0)]
    kept = everything(config, derived=[T.Join(gr.quality(source), on="episode")], filters=filters)
    assert set(kept["origin/episode"]) == set(range(10)) - {LATE, COPY}


def test_a_lag_that_all_episodes_have_is_measured_and_no_fault():
    source = InMemory([faulty.episode(seed, lag=4, has_pictures=False) for seed in range(6)])
    assert gr.quality(source)["lag"].tolist() == [4] * 6 and not reported(source)


def test_a_slow_camera_and_one_that_is_often_absent_are_no_faults_but_one_that_fails_once_is():
    episodes = [faulty.episode(seed, steps=30) for seed in range(8)]
    for number, episode in enumerate(episodes):
        episode["absent"] = episode["front"] * np.uint8(number < 4)
        episode["front"] = episode["front"][np.arange(30) // 3 * 3] * np.uint8(number != 5)
    assert not gr.quality(InMemory(episodes))["frozen_share"].any()
    assert reported(InMemory(episodes)) == {5: "InMemory: 'front' is black in every frame."}


def test_the_same_numbers_with_other_pictures_are_no_duplicate():
    first = faulty.episode(0)
    episodes = [first, first | {"front": 255 - first["front"]}, first | {"front": first["front"] | 1}]
    assert gr.quality(InMemory(episodes))["duplicate_of"].tolist() == [-1, -1, 0]


@pytest.mark.parametrize(
    "values",
    [
        [[3.1], [-3.1]],
        [[0.02], [6.27]],
        [[-179.98], [179.98]],
        [[0, 0.6, 0, 0.8], [0, -0.62, 0, -0.79]],
        [[0, 3.1, 0], [0, -3.12, 0]],
    ],
)
def test_a_rotation_that_is_written_in_another_way_is_no_jump(values):
    assert np.abs(changes_of(np.array(values))).max() < 0.1
    assert np.abs(changes_of(np.array(values) * 0.7)).max() > 1


def test_fields_with_other_names_are_named(cli, tmp_path, caplog):
    episodes = [{"sent": one["action"], "seen": one["state"]} for one in faulty.with_faults(has_pictures=False)]
    path = faulty.as_zarr(tmp_path / "robot", episodes)
    with pytest.raises(gr.ConfigError, match="seen, sent. Name them with action= and state="):
        gr.quality(path)
    with pytest.raises(gr.ConfigError, match="'snet'. Did you mean 'sent'"):
        gr.quality(path, action="snet")
    assert not gr.quality(path, action="sent")["lag"].any() and "Pass state=" in caplog.text
    assert standing_out(gr.quality(path, action="sent", state=["seen"])) == PLANTED | {"frozen": []}
    assert "Give --action" in cli("validate", path).out
    assert "by 6 steps" in cli("validate", path, "--action", "sent", "--state", "seen").out


@pytest.mark.filterwarnings("error")
def test_tiny_episodes_and_nan_get_finite_scores():
    action = np.arange(80.0).reshape(40, 2)
    action[[5, 20]] = [[np.nan], [np.inf]]
    scores = gr.quality(Numbers([0, 1, 2, 7, 30], action=action, state=action * np.nan))
    assert all(len(column) == 5 and np.isfinite(column).all() for column in scores.values())


@pytest.mark.parametrize(
    "name", ["droid", "store", "pusht", "umi", "minestudio", "aloha", "robomimic", "bags", "lerobot"]
)
def test_sound_data_of_each_format_is_not_reported(data, name):
    assert not reported(getattr(data, name))
    path = getattr(data, name)
    assert gr.quality(path)["episode"].tolist() == list(range(len(gr.open_source(path).episode_lengths)))


REAL = [
    "rlds/bridge/1.0.0",
    "rlds/mt_opt/1.0.0",
    "lerobot/gr1_picknplace_v20",
    "lerobot/agilex_v21",
    "robomimic/lift_ph",
]


@pytest.mark.parametrize("name", REAL)
def test_real_episodes_are_good(shared, name):
    named = [problem for problem in validate(shared / "real" / name).problems if problem.episodes]
    assert all("appear in two splits" in problem.message for problem in named)


def test_the_camera_on_a_real_arm_at_rest_is_not_frozen(shared):
    source = gr.open_source(shared / "real/lerobot/agilex_v21")
    fields = ["action", "observation.qpos", "observation.images.cam_right_wrist"]
    assert gr.quality(gr.sources.SourceView(source, fields=fields))["frozen_share"].tolist() == [0]


def test_faults_in_real_teleoperation_are_found_and_nothing_else(shared):
    source = gr.open_source(shared / "real/zarr/pusht/pusht_cchi_v7_replay.zarr")
    episodes = [source.episode(number, ["action", "state"]) for number in range(206)]
    episodes[JUMP]["action"][40, 0] += 400
    episodes[LATE]["state"] = episodes[LATE]["state"][np.maximum(np.arange(159) - 4, 0)]
    for values in episodes[IDLE].values():
        values[25:] = values[25]
    episodes[COPY] = episodes[2]
    assert reported(InMemory(episodes)).keys() == {JUMP, LATE, IDLE, COPY}
