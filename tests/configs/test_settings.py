import copy
import pickle

import pytest
from ml_collections import ConfigDict

import grain_robot as gr
from tests.support import PRESETS, assert_same, having, take


@pytest.mark.parametrize("name", PRESETS)
def test_a_config_is_a_locked_config_dict_that_copies_and_prints(data, name):
    config = having(PRESETS[name](data), batch_size=2)
    assert isinstance(config, ConfigDict) and config.is_locked and "batch_size: 2" in str(config)
    assert_same(take(pickle.loads(pickle.dumps(copy.deepcopy(config))), 1), take(config, 1))


def test_an_unknown_setting_suggests_the_nearest(data):
    config = gr.configs.droid(data.droid)
    with pytest.raises(gr.ConfigError, match="Did you mean 'batch_size'"):
        config.batchsize = 3
    with config.unlocked():
        config.sed = 1
    with pytest.raises(gr.ConfigError, match="Did you mean 'seed'"):
        gr.make_loader(config)


def test_a_changed_argument_takes_effect(data):
    config = having(gr.configs.droid("nowhere"), path=data.droid, action_horizon=3, action_space="JOINT_VELOCITY")
    assert_same(take(config, 1), take(gr.configs.droid(data.droid, None, "joint_velocity", 3), 1))
    config = gr.configs.chunks(data.lerobot, {"action": 0})
    config.windows = {"observation.state": [0, 1]}
    assert take(config, 1)["observation.state"].shape == (32, 2, 2)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("batch_size", 0),
        ("batch_size", 2.5),
        ("batch_size", 10**12),
        ("seed", None),
        ("shuffle", "no"),
        ("num_epochs", 0),
        ("num_threads", 0),
        ("num_workers", -1),
        ("action_space", "cartesian"),
        ("action_horizon", 10**9),
        ("image_size", 224),
        ("image_size", (10**6, 10**6)),
        ("split", "test"),
        ("filters", (print,)),
        ("derived", (print,)),
        ("transforms", (gr.transforms.Trim(),)),
    ],
)
def test_a_bad_value_names_its_setting(data, setting, value):
    with pytest.raises(gr.ConfigError, match=setting):
        gr.make_loader(having(gr.configs.droid(data.droid), **{setting: value}))
