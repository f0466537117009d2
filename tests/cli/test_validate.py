import json
import os

import numpy as np
import pytest

import grain_robot as gr
from grain_robot.codecs import images
from grain_robot.sample_data.arm import arm_episode
from grain_robot.sample_data.rlds import write_rlds
from tests.support import everything, flip
from tests.writers import minestudio, pictures
from tests.writers.lerobot import write_lerobot


@pytest.mark.parametrize("name", ["droid", "store", "pusht", "umi", "minestudio", "lerobot"])
def test_sound_data_has_no_damage(data, cli, name):
    done = cli("validate", getattr(data, name))
    assert done.code == 0 and "Damage: 0" in done.out and "Validating: 100%" in done.err
    assert "frozen" not in done.out and "two splits" not in done.out


def test_every_warning_names_its_episode(cli, tmp_path):
    episodes = [
        arm_episode(number, 6, (18, 32)) | {"steps/still": np.tile([1.0, number], (6, 1))} for number in range(6)
    ]
    episodes[1]["steps/observation/joint_position"] = np.full((6, 7), np.nan)
    episodes[2]["steps/observation/wrist_image_left"][1:] = episodes[2]["steps/observation/wrist_image_left"][:1] * 5
    episodes[3]["steps/observation/wrist_image_left"][2] = images.encode(np.zeros((18, 32, 3), "u1"), "jpeg")
    episodes[4]["steps/language_instruction"] = [" "] * 6
    root = write_rlds(tmp_path / "data", "x", {"train": [episodes], "val": [episodes[5:]]})
    done = cli("validate", root, "--good-episodes", tmp_path / "good.json")
    assert done.code == 0 and json.loads((tmp_path / "good.json").read_text()) == [0, 5]
    for expected in (
        "00001: 'observation/joint_position' holds NaN or infinity. [train, episode 1]",
        "is frozen: one picture repeats. [train, episode 2]",
        "has black frames. [train, episode 3]",
        "'language_instruction' is an empty instruction. [train, episode 4]",
        "'still' is constant in dimensions 0.",
        "in 'val' they duplicate those of 'train' (0 = 5)",
    ):
        assert expected in done.out


def test_all_damage_is_listed_and_the_rest_trains(data, copy, cli, tmp_path):
    root = copy(data.droid)
    flip(root / "droid-train.tfrecord-00000-of-00002", 100)
    file = root / "droid-train.tfrecord-00001-of-00002"
    os.truncate(file, file.stat().st_size - 10)
    done = cli("validate", root, "--good-episodes", tmp_path / "good.json")
    assert (
        done.code == 1
        and done.out.count("DAMAGE") == 2
        and "[train, episode 0]" in done.out
        and "[train, episode 9]" in done.out
    )
    assert set(everything(gr.configs.droid(root), episodes=tmp_path / "good.json")["origin/episode"]) == set(
        range(1, 9)
    )
    assert "lies in the dataset" in cli("validate", root, "--good-episodes", root / "features.json").err


def test_good_minestudio_episodes_are_named_where_numbers_depend_on_modalities(cli, tmp_path):
    episodes = {name: minestudio.episode(e, 8) for e, name in enumerate("abc")}
    del episodes["a"]["segmentation"]
    root = minestudio.write_store(tmp_path / "store", episodes)
    assert cli("validate", root, "--good-episodes", tmp_path / "good.json").code == 0
    assert everything(gr.configs.minestudio(root, 8), episodes=tmp_path / "good.json")["episode"].tolist() == ["b", "c"]


def test_missing_and_short_videos_are_damage_and_surplus_frames_a_warning(cli, tmp_path):
    root = write_lerobot(tmp_path / "data", [4] * 4, "v2.1")
    videos = sorted(root.rglob("*.mp4"))
    videos[0].unlink()
    for episode, count in ((1, 3), (2, 6)):
        videos[episode].write_bytes(pictures.video(pictures.frames(episode, count, (64, 96)), rate=10))
    done = cli("validate", root, "--good-episodes", tmp_path / "good.json")
    assert done.code == 1 and json.loads((tmp_path / "good.json").read_text()) == [3]
    missing, short, surplus = ([line for line in done.out.splitlines() if str(file) in line] for file in videos[:3])
    assert len(missing) == len(short) == len(surplus) == 1 and str(videos[3]) not in done.out
    assert "DAMAGE" in missing[0] and "missing" in missing[0]
    assert "DAMAGE" in short[0] and "step 3: the video has 3 frames" in short[0]
    assert "DAMAGE" not in surplus[0] and "2 surplus frames of 6" in surplus[0]


SHARED = {
    "real/rlds/bridge/1.0.0": (0, "25 episodes appear in two splits"),
    "real/rlds/mt_opt/1.0.0": (0, ""),
    "real/zarr/pusht/pusht_cchi_v7_replay.zarr": (0, "'img' is stored as float32"),
    "real/lerobot/gr1_picknplace_v20": (1, "'observation.images.egoview', but it has no files"),
    "real/lerobot/pusht_scripted_v30": (0, ""),
    "reference/rlds_features/kitchen_sink/1.0.0": (0, "has no steps"),
    "reference/rlds_features/ragged/1.0.0": (0, ""),
    "reference/minestudio/store": (0, "frost-bee-20220407-160000 is left out"),
}


@pytest.mark.parametrize("name", SHARED)
def test_real_datasets_show_their_quirks(shared, cli, tmp_path, name):
    done = cli("validate", shared / name)
    assert done.code == SHARED[name][0] and SHARED[name][1] in done.out
    assert cli("inspect", shared / name).code == cli("preview", shared / name, "--out", tmp_path / "x.html").code == 0
