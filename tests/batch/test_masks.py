"""Transforms go by what readers declare, not by names and shapes that happen to look like masks."""

import numpy as np
import pytest

import grain_robot as gr
from grain_robot.core.tree import flatten
from tests.support import PRESETS, Numbers, everything, having, take

R, T = gr.recipes, gr.transforms
STATE = np.arange(12.0).reshape(4, 3) * [1, 10, 100]
FLAGS = np.arange(12).reshape(4, 3) % 2 == 0


def source():
    return Numbers(
        [4], state=STATE, more=-STATE, mask=FLAGS, state_mask=FLAGS, image_mask=FLAGS[:, :2], reward=STATE[:, 0]
    )


def chunks(windows, *transforms):
    return having(gr.configs.chunks(source(), windows), transforms=transforms)


def unchanged(batch):
    return batch


@pytest.mark.parametrize("before", [(), (unchanged,), (T.PerSample(unchanged),)], ids=["", "function", "per sample"])
@pytest.mark.parametrize("bystander", ["mask", "state_mask"])
def test_a_field_that_is_named_like_a_mask_is_only_a_field(bystander, before):
    windows = {"state": 0, "more": 0, bystander: 0}
    np.testing.assert_allclose(gr.compute_stats(chunks(windows, *before), ["state"])["state"].std, STATE.std(axis=0))
    joined = everything(chunks(windows, *before, T.Concatenate(["state", "more"], "x")))
    assert (joined["x"] == np.hstack([STATE, -STATE])).all() and (joined[bystander] == FLAGS).all()
    assert "masks/x" not in joined
    assert bystander in everything(chunks(windows, *before, T.Rename({"state": "s"}), T.Drop(["s"])))
    assert bystander not in everything(chunks(windows, *before, T.Select(["state"])))


def test_that_holds_under_grains_own_map_too():
    config, concatenate = chunks({"state": 0, "more": 0, "state_mask": 0}), T.Concatenate(["state", "more"], "x")
    assert next(iter(gr.make_loader(config).map(concatenate)))["x"].shape == (32, 6)
    assert gr.make_dataset(config).batch(3).map(concatenate)[0]["x"].shape == (3, 6)
    assert concatenate.map(gr.make_loader(config).batch(0))["x"].shape == (32, 6)


def test_the_spec_is_handed_on_from_one_map_of_a_loader_to_the_next():
    loader = gr.make_loader(chunks({"reward": [0, 1, 2]}))
    assert next(iter(loader.map(T.Drop(["masks"])).map(T.PadDimensions("reward", 8))))["reward"].shape == (32, 3, 8)


def test_dropping_an_image_leaves_a_field_called_image_mask():
    assert "image_mask" in everything(chunks({"image": [0, 1], "image_mask": 0}, T.Drop(["image"])))


@pytest.mark.parametrize(
    "lose", [T.Drop(["masks"]), lambda batch: {"renamed": batch["reward"], "reward": batch["reward"]}]
)
def test_a_window_of_scalars_that_lost_its_mask_is_still_one_dimension(lose):
    config = chunks({"reward": [0, 1, 2]}, lose)
    keys = [key for key in ("reward", "renamed") if key in gr.make_loader(config).element_spec]
    assert {each.mean.shape for each in gr.compute_stats(config, keys).values()} == {(1,)}


def test_a_window_of_scalars_is_padded_and_shifted_in_its_one_dimension():
    plain = everything(chunks({"reward": [0, 1, 2]}))["reward"]
    padded = everything(chunks({"reward": [0, 1, 2]}, T.PadDimensions("reward", 5)))
    assert (padded["reward"] == np.pad(plain[..., None], [(0, 0), (0, 0), (0, 4)])).all()
    assert padded["dimension_masks/reward"].tolist() == [[True] + [False] * 4] * 4
    delta = everything(chunks({"reward": [0, 1, 2], "row": 0}, T.DeltaActions([True], "reward", "row")))
    assert (delta["reward"] == plain - np.arange(4)[:, None]).all()


def test_a_vector_is_never_joined_to_a_window_as_if_it_were_one():
    with pytest.raises(gr.ConfigError, match="'more', which has a time axis, and 'state', which has none"):
        gr.make_loader(chunks({"more": [0, 1, 2], "state": 0}, T.Concatenate(["more", "state"], "x")))


def test_concatenating_joins_the_masks_of_dimensions():
    found = everything(
        chunks({"state": 0, "more": 0}, T.PadDimensions("state", 4), T.Concatenate(["state", "more"], "x"))
    )
    assert found["dimension_masks/x"].tolist() == [[True] * 3 + [False] + [True] * 3] * 4
    assert "dimension_masks/state" not in found


def test_minestudios_masks_follow_their_keys(data):
    def keys(*transforms):
        batch = take(having(PRESETS["minestudio"](data), batch_size=2, transforms=transforms), 1)
        return {key for key in batch if key.endswith("mask") and "/" not in key}

    assert keys(T.Select(["agent_action"])) == keys(T.Select(["env_action/jump"])) == {"action_mask", "mask"}
    assert keys(T.Rename({"image": "view"}), T.Select(["view", "meta_info"])) == {"view_mask", "meta_info_mask"}
    assert keys() - keys(T.Drop(["image", "env_action"])) == {"image_mask"}
    stats = gr.compute_stats(PRESETS["minestudio"](data), ["env_action/jump", "env_prev_action/jump", "timestamp"])
    assert {each.mean.shape for each in stats.values()} == {(1,)}


def test_lerobots_masks_follow_their_keys():
    numbers = source()
    numbers.fps = 10
    config = gr.configs.lerobot(numbers, {"image": [-0.1, 0], "state": [0, 0.1]}, fields=[])
    config.transforms = (T.FillCamera("wrist", like="image"), T.Concatenate(["state"], "x"))
    found = everything(config)
    assert found["wrist_is_pad"].shape == (4, 2) and found["wrist_is_pad"].all()
    assert found["masks/x"][:, 1].tolist() == [True, True, True, False] and "state_is_pad" not in found


def test_a_prediction_without_valid_is_a_batch():
    found = T.AbsoluteActions([True] * 3).map({"actions": np.zeros((4, 2, 3)), "state": STATE})
    assert (flatten(found)["actions"] == STATE[:, None]).all()
