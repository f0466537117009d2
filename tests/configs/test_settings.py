import copy
import dataclasses
import pickle

import pytest
from ml_collections import ConfigDict

import grain_robot as gr
from tests.support import PRESETS, assert_same, having, take
from tests.writers.lerobot import STILL, VIDEO


@pytest.mark.parametrize("name", PRESETS)
def test_a_config_is_a_locked_config_dict_that_copies_and_prints(data, name):
    config = having(PRESETS[name](data), batch_size=2)
    assert isinstance(config, ConfigDict) and config.is_locked and "batch_size=2" in str(config)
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
        ("decode_in_full", "no"),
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


def test_an_image_size_for_each_camera(data):
    batch = gr.make_loader(gr.configs.droid(data.droid, image_size={"wrist_image": (4, 6)})).batch(0)["observation"]
    assert (batch["image"].shape[1:3], batch["wrist_image"].shape[1:3]) == ((18, 32), (4, 6))
    config = gr.configs.lerobot(data.lerobot)
    config.image_size = {VIDEO: (8, 8), STILL: (2, 3)}
    batch = gr.make_loader(config).batch(0)
    assert (batch[VIDEO].shape[1:3], batch[STILL].shape[1:3]) == ((8, 8), (2, 3))
    config.image_size = {"top": (8, 8)}
    with pytest.raises(gr.ConfigError, match="Did you mean 'observation.images.top'"):
        gr.make_loader(config)


def test_stages_can_be_added_as_lists_or_tuples():
    first, second, third = (gr.transforms.Trim(end=steps) for steps in (1, 2, 3))
    config = gr.configs.chunks("nowhere", {"action": 0})
    config.filters += [second]
    config.filters += (third,)
    config.filters = [first] + config.filters  # noqa: RUF005
    assert config.filters == (first, second, third)


def test_a_config_sets_whatever_a_recipe_can(data):
    R = gr.recipes
    settings = {"sampler": R.Weighted("reward"), "readers": [R.StepsToEnd()], "on_damage": "redraw", "max_damage": 0.5}
    assert {field.name for field in dataclasses.fields(R.Recipe)} <= set(gr.configs.droid(data.droid))
    by_settings = having(gr.configs.chunks(data.bridge, {}), **settings)
    by_recipe = gr.configs.custom(data.bridge, R.Recipe(**settings))
    first, second = (iter(gr.make_loader(config)) for config in (by_settings, by_recipe))
    assert_same(next(first), next(second))
    assert first.get_state() == second.get_state() and "damaged_samples" in first.metrics()
    with pytest.raises(gr.ConfigError, match="on_damage is set on the config and in its recipe"):
        gr.make_loader(having(by_recipe, on_damage="mask"))
    mixture = having(gr.configs.open_x_mix(data.open_x, {"jaco_play": 1}), on_damage="mask")
    assert "damaged_samples" in iter(gr.make_loader(mixture)).metrics()
