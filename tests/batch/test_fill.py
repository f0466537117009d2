import numpy as np
import pytest

import grain_robot as gr
from tests.support import Numbers, assert_same, everything, having, take

R, T = gr.recipes, gr.transforms
rng = np.random.default_rng(0)


def robot(width=2, *transforms):
    source = Numbers([9, 6], state=rng.normal(9, 1, (15, width)), action=rng.normal(9, 1, (15, width)))
    config = gr.configs.chunks(source, {"image": 0, "state": 0, "action": range(3)})
    return having(config, transforms=(T.PadDimensions(["state", "action"], 4), *transforms))


def captions():
    elements = [{"image": np.full((2, 2, 3), number, np.uint8), "answer": f"no. {number}"} for number in range(7)]
    return gr.configs.chunks(elements, {"image": 0, "answer": 0})


def test_a_lacking_key_is_empty_and_its_masks_say_so():
    arm = robot()
    rows = take(gr.configs.mix([arm, captions()], [3, 1], fill_missing=True, block=32), 1)
    is_robot = rows["origin/dataset"] == 0
    assert is_robot.sum() == 24
    assert {key for key in rows if key.startswith("present/")} == {"present/state", "present/action", "present/answer"}
    assert (rows["present/action"] == is_robot).all() and (rows["present/answer"] == ~is_robot).all()
    assert (rows["answer"][is_robot] == "").all()
    for key, values in take(having(arm, batch_size=24), 1).items():
        assert (rows[key][is_robot] == values).all()
        assert "action" not in key or not rows[key][~is_robot].any()


def test_without_the_setting_the_error_names_it():
    with pytest.raises(gr.ConfigError, match="fill_missing=True"):
        gr.make_loader(gr.configs.mix([robot(), captions()], [3, 1]))


def test_a_mask_that_only_another_dataset_has_is_true_for_a_key_that_is_there():
    dropping = robot(2, T.Dropout("state", 1))
    rows = take(gr.configs.mix([dropping, robot()], [1, 1]), 1)
    assert (rows["present/state"] == rows["origin/dataset"]).all()
    unpadded = having(robot(4), transforms=())
    rows = take(gr.configs.mix([robot(), unpadded], [1, 1], fill_missing=True), 1)
    assert (rows["dimension_masks/state"].sum(axis=1) == 2 + 2 * rows["origin/dataset"]).all()


def test_a_mask_that_is_true_on_padding_is_true_where_its_key_is_lacking(data):
    rows = take(
        gr.configs.mix([gr.configs.lerobot(data.lerobot, {"action": [0, 0.1]}), captions()], [1, 1], fill_missing=True),
        1,
    )
    assert rows["action_is_pad"][rows["origin/dataset"] == 1].all() and not rows["action_is_pad"].all()


def test_a_chain_a_nested_mixture_and_a_concatenation_fill_alike():
    members = [robot(), captions()]
    rows = take(gr.configs.mix(members, [1, 1], fill_missing=True), 1)
    assert_same(R.mix(list(map(gr.make_dataset, members)), fill_missing=True).take(np.arange(32)), rows)
    inner = having(gr.configs.mix(members, [1, 1], fill_missing=True), transforms=[T.Dropout("answer", 0.5)])
    nested = take(gr.configs.mix([inner, robot(3)], [1, 1], fill_missing=True), 2)
    assert (nested["present/answer"] == (nested["answer"] != "")).all() and nested.keys() == rows.keys()
    assert (nested["present/state"] == (nested["origin/dataset"] != 1)).all()
    assert (
        everything(gr.configs.concat(members, fill_missing=True))["present/state"].tolist() == [True] * 15 + [False] * 7
    )


def test_statistics_and_normalising_pass_over_what_is_filled_in():
    arm = robot()
    config = gr.configs.mix({"arm": arm, "captions": captions()}, [1, 5], fill_missing=True)
    config.transforms = (T.DeltaActions([True] * 2, "action"),)
    stats = gr.compute_stats(config, ["state"])
    np.testing.assert_allclose(stats["state"].mean, gr.compute_stats(arm, ["state"])["state"].mean)
    config.transforms += (T.Normalize({"state": gr.Stats(mean=np.ones(4), std=np.ones(4), rule="openpi")}),)
    rows = take(config, 1)
    assert (rows["state"].any(axis=1) == rows["present/state"]).all()
    with pytest.raises(gr.ConfigError, match="no sample of 'captions' has it"):
        gr.compute_stats(config, ["state"], dataset="captions")


def test_a_joined_key_keeps_the_real_steps_of_the_parts_that_a_dataset_has():
    source = Numbers([9, 6], arm=rng.normal(size=(15, 2)), base=rng.normal(size=(15, 1)))
    mobile = gr.configs.chunks(source, {"arm": range(3), "base": range(3)})
    fixed = gr.configs.chunks(source, {"arm": range(3)})
    config = gr.configs.concat([mobile, fixed, captions()], fill_missing=True)
    rows = everything(config, transforms=[T.Concatenate(["arm", "base"], "action")])
    is_real = everything(fixed)["masks/arm"]
    assert (rows["masks/action"] == np.concatenate([is_real, is_real, np.zeros((7, 3), bool)])).all()
    assert rows["dimension_masks/action"].sum(axis=1).tolist() == [3] * 15 + [2] * 15 + [0] * 7
    assert (rows["present/action"] == (rows["origin/dataset"] < 2)).all()
