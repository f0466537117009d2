"""The parts of the drop-in that only read a training config, and so run where openpi is not installed."""

from types import SimpleNamespace

import numpy as np
import orbax.checkpoint as ocp
import pytest

import grain_robot as gr
from grain_robot.integrations.openpi import _resumed_step, compute_norm_stats, create_data_loader


def training_config(transform, **settings):
    groups = {"repack_transforms": SimpleNamespace(inputs=[]), "data_transforms": SimpleNamespace(inputs=[transform])}
    defaults = {"rlds_data_dir": None, "repo_id": None, "prompt_from_task": False, "norm_stats": None}
    data_config = SimpleNamespace(**groups | defaults | settings)
    factory = SimpleNamespace(create=lambda *_: data_config)
    return SimpleNamespace(data=factory, assets_dirs=None, model=SimpleNamespace(action_horizon=3))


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
    assert _resumed_step(config, framework) == 0
    with ocp.CheckpointManager(config.checkpoint_dir) as manager:
        for step in (2, 7):
            manager.save(step, args=ocp.args.JsonSave({}))
    assert _resumed_step(config, framework) == first
    config.resume = False
    assert _resumed_step(config, framework) == 0
