"""The parts of the drop-in that only read a training config, and so run where openpi is not installed."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import orbax.checkpoint as ocp
import pytest

import grain_robot as gr
from grain_robot.integrations._openpi_fetching import open_repo_id
from grain_robot.integrations._openpi_loader import resume_point
from grain_robot.integrations.openpi import compute_norm_stats, create_data_loader
from tests.integrations.stand_ins import training_config
from tests.writers.lerobot import write_lerobot


def assert_same_stats(found, config, state, actions):
    expected = gr.compute_stats(config, [state, actions])
    for ours, theirs in (("state", state), ("actions", actions)):
        np.testing.assert_allclose(found[ours].mean, expected[theirs].mean, rtol=1e-6)
        np.testing.assert_allclose(found[ours].q99, expected[theirs].q99, rtol=1e-6)


def test_a_repo_id_is_found_in_lerobots_home(data, monkeypatch):
    monkeypatch.setenv("HF_LEROBOT_HOME", str(data.root))

    def repack(sample):
        assert sample["action"].shape == (3, 2)
        return {"state": sample["observation.state"], "actions": sample["action"][0]}

    config = training_config(repack, repo_id="lerobot", action_sequence_keys=("action",))
    assert_same_stats(compute_norm_stats(config), gr.configs.lerobot(data.lerobot), "observation.state", "action")
    with pytest.raises(gr.DatasetError, match="hf download lab/absent"):
        compute_norm_stats(training_config(repack, repo_id="lab/absent"))


def test_droid_is_found_by_its_name_and_version(data):
    def repack(sample):
        assert sample["actions"].shape == (3, 8)
        return {"state": sample["observation"]["joint_position"], "actions": sample["actions"][0]}

    dataset = SimpleNamespace(name=data.root.name, version="droid", filter_dict_path=None)
    config = training_config(repack, rlds_data_dir=str(data.root.parent), action_space=None, datasets=[dataset])
    plain = gr.configs.droid(data.droid, action_horizon=1)
    assert_same_stats(compute_norm_stats(config), plain, "observation/joint_position", "actions")


def test_missing_statistics_are_a_value_error_as_in_openpi():
    with pytest.raises(ValueError, match="stats not found"):
        create_data_loader(training_config(None, repo_id="lerobot"))


@pytest.mark.parametrize(("framework", "first"), [("jax", 8), ("pytorch", 7)])
def test_the_first_step_follows_the_latest_checkpoint(tmp_path, framework, first):
    config = SimpleNamespace(resume=True, checkpoint_dir=tmp_path / "run")
    assert resume_point(config, framework) == (0, None)
    with ocp.CheckpointManager(config.checkpoint_dir) as manager:
        for step in (2, 7):
            manager.save(step, args=ocp.args.JsonSave({}))
    assert resume_point(config, framework) == (first, tmp_path / "run/7")
    config.resume = False
    assert resume_point(config, framework) == (0, None)


def test_a_run_whose_only_checkpoint_is_of_step_0_starts_anew_as_in_openpi(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=ocp.args.JsonSave({}))
    assert resume_point(SimpleNamespace(resume=True, checkpoint_dir=tmp_path), "jax") == (0, None)


def test_a_missing_repo_id_is_fetched_into_lerobots_home(hub, data, tmp_path):
    root = write_lerobot(tmp_path / "cups", [5, 6], "v2.1")
    hub.push("lab/cups", root, "v2.1")
    hub.push("lab/cups", data.lerobot, "main", "v3.0")
    home, video = tmp_path / "hf/lerobot/lab/cups", next(root.rglob("*1.mp4")).relative_to(root)
    config = training_config(
        lambda s: {"state": s["action"][0], "actions": s["action"]},
        repo_id="lab/cups",
        action_sequence_keys=("action",),
    )
    assert compute_norm_stats(config)["state"].count == 11
    assert (home / video).read_bytes() == (root / video).read_bytes() and not (home / video).is_symlink()
    hub.requests.clear()
    compute_norm_stats(config)
    assert not hub.requests
    (home / video).unlink()
    compute_norm_stats(config)
    assert hub.downloads() == [str(video)]


def test_ranks_that_start_together_fetch_each_file_once(hub, data):
    commit = hub.push("lab/cups", data.lerobot, "v3.0")
    hub.tamper = lambda request, reply: reply._replace(pause=0.005) if "/resolve/" in request.path else None
    with ThreadPoolExecutor(3) as pool:
        sources = list(pool.map(open_repo_id, ["lab/cups"] * 3))
    assert hub.downloads() == sorted(hub.commits[commit])
    assert [len(source.episode(4)["action"]) for source in sources] == [16] * 3
