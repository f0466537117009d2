import json

import numpy as np
import pytest

import grain_robot as gr
from grain_robot.codecs import images
from grain_robot.sample_data.arm import arm_episode
from tests.support import assert_same, difference, everything, take

PROMPTS = ["language_instruction", "language_instruction_2", "language_instruction_3"]


@pytest.mark.parametrize("space", ["joint_position", "joint_velocity"])
def test_the_batch(data, space):
    rows, source = (
        everything(gr.configs.droid(data.droid, action_space=space, action_horizon=4)),
        gr.open_source(data.droid),
    )
    assert set(rows["origin/episode"]) == set(range(9))  # The tenth is a failure.
    cameras, prompts = [], []
    for i, (e, t) in enumerate(zip(rows["origin/episode"].tolist(), rows["origin/step"], strict=True)):
        if not t:
            written, read = arm_episode(e, int(source.episode_lengths[e]), (2, 2)), source.episode(e)
            actions = np.hstack([written[f"steps/action_dict/{name}"] for name in (space, "gripper_position")]).astype(
                "f4"
            )
        assert (rows["actions"][i] == actions[np.minimum(t + np.arange(4), len(actions) - 1)]).all()
        assert (rows["masks/actions"][i] == (t + np.arange(4) < len(actions))).all()
        assert rows["step_id"][i] == f"demo/success/{e:04d}/recordings/MP4--demo/success/{e:04d}/trajectory.h5--{t}"
        assert (rows["observation/wrist_image"][i] == read["observation/wrist_image_left"][t]).all()
        views = [read[f"observation/exterior_image_{n}_left"][t].tobytes() for n in (1, 2)]
        cameras.append(views.index(rows["observation/image"][i].tobytes()))
        prompts.append([read[name][t] for name in PROMPTS].index(rows["prompt"][i]))
    assert np.abs(np.bincount(cameras) / len(cameras) - 1 / 2).max() < 0.12
    assert np.abs(np.bincount(prompts) / len(prompts) - 1 / 3).max() < 0.12


def test_the_camera_not_drawn_is_never_read(data, monkeypatch):
    decoded, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda *args: decoded.append(1) or decode(*args))
    gr.make_loader(gr.configs.droid(data.droid)).batch(0)
    assert len(decoded) == 2 * 32


@pytest.mark.parametrize(
    ("name", "ranges", "space", "horizon"),
    [("position", "keep_ranges.json", "joint_position", 16), ("velocity_nofilter", None, "joint_velocity", 10)],
)
def test_openpis_own_rows_in_place_and_converted(shared, tmp_path, name, ranges, space, horizon):
    folder = shared / "reference/droid"
    gr.convert(folder / "droid/1.0.1", tmp_path / "store")
    configs = [
        gr.configs.droid(p, ranges and folder / ranges, space, horizon)
        for p in (folder / "droid/1.0.1", tmp_path / "store")
    ]
    assert_same(*(take(config, 20) for config in configs))
    rows, expected = everything(configs[0]), np.load(folder / f"expected.{name}.npz")
    rows = {key: value[np.argsort(rows["step_id"])] for key, value in rows.items()}
    assert rows["step_id"].tolist() == expected["step_id"].tolist()
    exact = ["actions", "observation/joint_position", "observation/gripper_position"]
    assert_same(*({key: each[key] for key in exact} for each in (rows, expected)))
    assert difference(rows["observation/wrist_image"], expected["observation/wrist_image"]).max() <= 4
    errors = [difference(rows["observation/image"], expected[f"exterior_{n}"]).max(axis=(1, 2, 3)) for n in (1, 2)]
    assert np.minimum(*errors).max() <= 4
    assert (rows["prompt"][:, None] == expected["prompts"]).any(axis=1).all()


def test_openpis_own_non_idle_ranges(shared):
    folder = shared / "reference/droid"
    ranges = json.loads((folder / "nonidle.expected.json").read_text())
    expected = [
        f"{name}--{t}" for name, spans in ranges.items() if "success" in name for span in spans for t in range(*span)
    ]
    assert sorted(everything(gr.configs.droid(folder / "droid/1.0.1", "non_idle"))["step_id"]) == sorted(expected)
