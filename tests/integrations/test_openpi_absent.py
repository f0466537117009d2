"""Dropout and statistics for each dataset under openpi's stand-in. `test_openpi.py` has the same with the real one."""

import json
import sys
import types

import numpy as np
import pytest

import grain_robot as gr
from grain_robot.integrations.openpi import compute_norm_stats, create_data_loader
from tests.integrations import stand_ins
from tests.support import Numbers, having, take

R, T = gr.recipes, gr.transforms


def inputs(sample):
    """Like openpi's own, it sets every mask, and writes into the actions."""
    sample["action"] -= sample["joints"]
    images = {"base": sample["image"], "wrist": sample["wrist"], "padding": np.zeros_like(sample["image"])}
    return {
        "image": images,
        "image_mask": dict.fromkeys(images, np.True_),
        "state": np.concatenate([sample["joints"], sample["grip"]]),
        "actions": sample["action"],
    }


def normalize(stats, use_quantiles):
    return lambda data: data | {key: (data[key] - own.mean) / own.std for key, own in stats.items()}


@pytest.fixture
def config(monkeypatch):
    stand_ins.install(monkeypatch)
    monkeypatch.setitem(sys.modules, "openpi.transforms", types.SimpleNamespace(Normalize=normalize))
    shift = {"state": gr.Stats(mean=np.ones(3), std=np.ones(3))}
    config = stand_ins.training_config(inputs, repack=["image", "wrist", "joints", "grip", "action"], norm_stats=shift)
    config.batch_size = 64
    config.model.action_dim = 8
    return config


def robot(*transforms, offset=0, width=2):
    values = np.random.default_rng(offset).normal(offset + 9, 1, (30, 2 * width + 1)).astype(np.float32)
    source = Numbers([30], joints=values[:, :width], action=2 * values[:, width:-1], grip=values[:, -1:])
    readers = [
        R.Chunk("wrist", "image", 1),
        R.Chunk("action", window=range(3)),
        *map(R.Chunk, ["image", "joints", "grip"]),
    ]
    return having(gr.configs.custom(source, R.Recipe(readers=readers)), transforms=transforms)


def first_batch(config, data, **options):
    return next(iter(create_data_loader(config, data=data, **options)))[0]


@pytest.mark.parametrize("stage", [T.Dropout("wrist", 0.5), T.Choose(["image", "wrist"])])
def test_only_a_camera_that_was_taken_away_is_masked(config, stage):
    kept = take(having(robot(stage), batch_size=64, seed=42, shuffle=False), 1)
    masks = first_batch(config, robot(stage))["image_mask"]
    assert 10 < kept["present/wrist"].sum() < 54 and (masks["wrist"] == kept["present/wrist"]).all()
    assert (masks["base"] == kept.get("present/image", True)).all() and masks["padding"].all()


def test_a_dropped_state_is_zeros_after_the_actions_were_made_relative_to_it(config):
    plain = first_batch(config, robot())
    dropping = first_batch(config, gr.configs.mix([robot(T.Dropout("joints", 0.5)), robot()], [1, 0]))
    kept = np.asarray(dropping["present"]["state"])
    expected = np.array(plain["state"])
    expected[~kept, :2] = 0
    assert (
        10 < kept.sum() < 54
        and (dropping["state"] == expected).all()
        and (dropping["actions"] == plain["actions"]).all()
    )
    with pytest.raises(gr.ConfigError, match="Put that Dropout last"):
        first_batch(config, robot(T.Dropout("joints", 0.5), T.Cast("grip", np.float32)))


def test_what_a_dataset_lacks_is_masked_or_zeros(config, caplog):
    captions = gr.configs.chunks([{"image": np.ones((2, 2, 3), np.uint8)}], {"image": 0})
    batch = first_batch(config, gr.configs.mix([robot(), captions], [1, 1], fill_missing=True))
    is_robot = np.asarray(batch["origin"]["dataset"]) == 0
    assert (batch["image_mask"]["wrist"] == is_robot).all() and batch["image_mask"]["base"].all()
    assert (batch["state"].any(axis=1) == is_robot).all() and (batch["actions"].any(axis=(1, 2)) == is_robot).all()
    assert "rows without actions" in caplog.text


@pytest.mark.parametrize("transforms", [(), (T.Dropout("wrist", 0.5),)])
def test_each_dataset_is_normalised_by_its_own_statistics_which_the_checkpoint_keeps(config, transforms, tmp_path):
    inner = having(gr.configs.mix({"near": robot(), "far": robot(offset=100)}, [1, 1]), transforms=transforms)
    data = gr.configs.mix({"first": robot(offset=50), "arms": inner}, [1, 2])
    stats = compute_norm_stats(config, data=data, per_step=True, per_dataset=True)
    assert list(stats) == ["first", "arms/near", "arms/far"] and stats["first"]["actions"].mean.shape == (3, 2)
    loader = create_data_loader(config, data=data, dataset_stats=stats, shuffle=True)
    batch, actions = next(iter(loader))
    assert (
        np.abs(batch["state"]).max() < 4
        and np.abs(actions).max() < 4
        and len(set(batch["origin"]["dataset"].tolist())) == 3
    )
    loader.write_state(tmp_path, 1)
    assert (gr.load_stats(tmp_path / "assets/arms/far")["state"].mean > 100).all()
    assert loader.data_config().norm_stats is None


def test_robots_of_other_widths_have_statistics_of_their_own_width(config):
    stats = compute_norm_stats(
        config, data=gr.configs.mix({"a": robot(), "b": robot(width=5)}, [1, 1]), per_dataset=True
    )
    assert [own["state"].q99.shape for own in stats.values()] == [(3,), (6,)]


def test_statistics_for_another_horizon_are_refused(config):
    stats = compute_norm_stats(config, data=robot(), per_step=True, per_dataset=True)
    config.model.action_horizon = 4
    with pytest.raises(gr.ConfigError, match="each of 3 steps, and the model's action_horizon is 4"):
        first_batch(config, robot(), dataset_stats=stats)


def test_an_empty_store_is_taken_in_by_a_refresh_and_the_checkpoint_holds_that(config, tmp_path):
    source = robot().path
    with gr.EpisodeWriter(tmp_path / "rollouts") as writer:
        rollouts = having(robot(T.Dropout("wrist", 1)), path=tmp_path / "rollouts")
        data = gr.configs.mix([robot(), rollouts], [1, 1], block=64)
        loader, other = (create_data_loader(config, data=data) for _ in range(2))
        batches = iter(loader)
        assert next(batches)[0]["image_mask"]["wrist"].all()
        writer.add(source.episode(0))
        other.apply(loader.refresh())
        loader.write_state(tmp_path, 1)
        writer.add(source.episode(0))
    batch, actions = next(batches)
    assert batch["image_mask"]["wrist"].sum() == 32
    resumed = create_data_loader(config, data=data)
    resumed.iterator.set_state(json.loads((tmp_path / "assets/grain_robot_state.json").read_text()))
    other.iterator.seek(1)
    assert all((next(iter(again))[1] == actions).all() for again in (resumed, other))


def test_datasets_of_one_preset_may_fill_in_each_others_cameras(data, monkeypatch):
    stand_ins.install(monkeypatch)

    def with_wrist(sample):
        wrist = sample["observation"]["wrist_image"]
        return {"image": {"wrist": wrist}, "image_mask": {"wrist": np.True_}, "actions": sample["actions"]}

    members = [gr.configs.droid(data.droid), having(gr.configs.droid(data.droid), cameras=["image"])]
    config = stand_ins.training_config(with_wrist)
    mixture = gr.configs.mix(members, [1, 1], fill_missing=True, block=config.batch_size)
    batch = next(iter(create_data_loader(config, data=mixture, skip_norm_stats=True)))[0]
    assert (batch["image_mask"]["wrist"] == (batch["origin"]["dataset"] == 0)).all()
    assert batch["image_mask"]["wrist"].mean() == 0.5


def test_dropped_actions_are_zeros_and_not_minus_the_state(config):
    batch = first_batch(config, robot(T.Dropout("action", 0.5)))
    kept = np.asarray(batch["present"]["actions"])
    assert 10 < kept.sum() < 54 and (np.asarray(batch["actions"]).any(axis=(1, 2)) == kept).all()
