"""`Dropout` and `Choose`."""

import numpy as np
import pytest
from scipy import stats

import grain_robot as gr
from tests.support import Numbers, assert_same, having, join, restored, take

R, T = gr.recipes, gr.transforms
rng = np.random.default_rng(0)
SOURCE = Numbers(
    [30, 20],
    task=np.array(["tidy"] * 45 + [""] * 5, object),
    subtask=np.array(["reach", "", "lift", " ", "drop"] * 10, object),
    state=rng.normal(5, 1, (50, 3)),
    grip=rng.normal(5, 1, (50, 1)),
    action=rng.normal(5, 1, (50, 3)),
)
WINDOWS = {"row": 0, "image": [-1, 0], "task": 0, "subtask": 0, "state": 0, "grip": 0, "action": range(3)}


def config(*transforms, **settings):
    return having(gr.configs.chunks(SOURCE, WINDOWS), **{"transforms": transforms, "batch_size": 500, **settings})


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.5])
def test_the_rates_pass_a_chi_square_test_and_two_dropouts_are_independent(rate):
    rows = take(config(T.Dropout("task", rate), T.Dropout("image", 0.3)), 40)
    counts = np.bincount(2 * rows["present/task"] + rows["present/image"])
    assert stats.chisquare(counts, 20_000 * np.outer([rate, 1 - rate], [0.3, 0.7]).ravel()).pvalue > 1e-3
    assert stats.chisquare(counts, 20_000 * np.outer([rate, 1 - rate], [0.32, 0.68]).ravel()).pvalue < 1e-3


def test_the_draws_are_the_same_on_any_hosts_and_after_a_resume():
    transforms = T.Choose(["task", "subtask"], "prompt"), T.Dropout("prompt", 0.3), T.Dropout("image", 0.3)
    whole = take(config(*transforms, batch_size=12), 3)
    with iter(gr.make_loader(config(*transforms, batch_size=6))) as it:
        first = [next(it), next(it)]
        state = it.get_state()
    hosts = [iter(gr.make_loader(config(*transforms, batch_size=24), None, host, 3)) for host in range(3)]
    for host in hosts:
        host.set_state(state)
    assert_same(join([*first, *map(next, hosts)]), whole)
    assert state == restored(config(), state).get_state()


def test_a_dropped_key_is_empty_with_its_masks_and_nothing_else_changes():
    plain = take(config(T.FillCamera("image", "image"), T.PadDimensions("state", 4)), 1)
    rows = take(
        config(T.FillCamera("image", "image"), T.PadDimensions("state", 4), T.Dropout(["image", "task", "state"], 0.5)),
        1,
    )
    kept = rows.pop("present/image")
    assert 200 < kept.sum() < 300
    assert (rows.pop("present/task") == kept).all() and (rows.pop("present/state") == kept).all()
    for key in ("image", "masks/image", "camera_masks/image", "state", "dimension_masks/state"):
        plain[key][~kept] = 0
    plain["task"][~kept] = ""
    assert_same(rows, plain)


def test_later_transforms_leave_a_dropped_key_empty():
    scales = gr.compute_stats(config(T.Dropout("state", 0.5)), ["state"])
    assert np.abs(scales["state"].mean - 5).max() < 1
    later = T.Normalize(scales), T.AddNoise("state", 1), T.ColorJitter("image"), T.FillCamera("image", "image")
    rows = take(
        config(T.Dropout(["state", "image"], 0.5), *later, T.Rename({"state": "x"}), T.PadDimensions("x", 4)), 1
    )
    kept = rows["present/x"]
    assert rows["x"][kept, :3].all() and not rows["x"][~kept].any() and not rows["image"][~kept].any()
    assert (rows["camera_masks/image"] == kept).all() and (rows["dimension_masks/x"][:, 0] == kept).all()


def test_a_dropped_part_of_a_joined_key_counts_as_padding():
    joined = T.Dropout("grip", 0.5), T.Concatenate(["state", "grip"], "both")
    scales = gr.compute_stats(config(*joined), ["both"])
    rows = take(config(*joined, T.Normalize(scales)), 1)
    assert np.abs(scales["both"].mean - 5).max() < 1 and "present/grip" not in rows
    assert ((rows["both"] != 0) == rows["dimension_masks/both"]).all() and not rows["both"].all()


def test_actions_are_not_measured_against_a_dropped_state():
    with pytest.raises(gr.ConfigError, match="Put Dropout after it"):
        take(config(T.Dropout("state", 0.5), T.DeltaActions([True] * 3, "action")), 1)


def test_choose_follows_its_weights_and_never_takes_an_empty_text():
    rows = take(config(T.Choose(["task", "subtask"], into="prompt", weights=[3, 1])), 20)
    task, subtask = (SOURCE.columns[name][rows["row"]] for name in ("task", "subtask"))
    has_subtask = ~np.isin(subtask, ["", " "])
    assert "task" not in rows and "subtask" not in rows
    assert (rows["prompt"] == task)[~has_subtask].all() and (rows["prompt"] == subtask)[
        (task == "") & has_subtask
    ].all()
    took_task = (rows["prompt"] == task)[has_subtask & (task != "")]
    assert stats.chisquare(np.bincount(took_task), len(took_task) * np.array([0.25, 0.75])).pvalue > 1e-3


def test_a_key_without_weight_stands_in_for_an_empty_one():
    rows = take(config(T.Choose(["subtask", "task"], "subtask", [1, 0])), 1)
    assert set(rows["subtask"][rows["row"] < 45]) == {"reach", "lift", "drop", "tidy"}
    assert (rows["subtask"][rows["row"] % 5 == 0] == "reach").all()


def test_a_chosen_window_brings_its_own_mask():
    recipe = R.Recipe(readers=[R.Chunk("past", "row", [-2, -1]), R.Chunk("future", "row", [1, 2])])
    plain = take(config(recipe=recipe), 1)
    rows = take(config(T.Choose(["past", "future"], "either"), recipe=recipe), 1)
    is_past = (rows["either"] == plain["past"]).all(axis=1, keepdims=True)
    assert 200 < is_past.sum() < 300 and "masks/past" not in rows
    assert (rows["masks/either"] == np.where(is_past, plain["masks/past"], plain["masks/future"])).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.Dropout("task", 10), "rate"),
        (lambda: T.Dropout("tsk", 0.1), "Did you mean 'task'"),
        (lambda: T.Dropout("valid", 0.1), "only describes other keys"),
        (lambda: T.Dropout("masks/action", 0.1), "only describes other keys"),
        (lambda: T.Choose(["task", "task"], "prompt"), "different keys"),
        (lambda: T.Choose(["task", "subtask"], "prompt", [1]), "a weight for each"),
        (lambda: T.Choose(["task", "subtask"], "prompt", [0, 0]), "not all 0"),
        (lambda: T.Choose(["task", "state"], "prompt"), "one shape and kind"),
        (lambda: T.Choose(["task", "subtask"], "state"), "Drop 'state' first"),
    ],
)
def test_a_wrong_argument_is_named(make, message):
    with pytest.raises(gr.ConfigError, match=message):
        gr.make_loader(config(make()))


def test_choose_takes_no_camera_that_a_dataset_of_open_x_lacks(data):
    plain = gr.configs.open_x(data.open_x, "fractal20220817_data", image_size=(8, 8), normalize=False)
    expected = take(plain, 1)
    rows = take(
        having(plain, transforms=[T.Choose(["observation/image_wrist", "observation/image_primary"], "one")]), 1
    )
    assert (rows["one"] == expected["observation/image_primary"]).all()
    assert (rows["masks/one"] == expected["observation/timestep_pad_mask"]).all()


def test_a_dropped_key_does_not_count_even_where_padding_does():
    dropping = config(T.Dropout("state", 0.5))
    assert gr.compute_stats(dropping, ["state"], padding=True)["state"].min.min() > 1


def test_a_dropped_pose_stays_zeros_when_it_is_made_relative():
    poses = Numbers([20], pose=rng.normal(size=(20, 6)), base=rng.normal(size=(20, 6)))
    transforms = [T.Dropout("pose", 0.5), T.RelativePoses("pose", "base")]
    rows = take(having(gr.configs.chunks(poses, {"pose": range(2), "base": 0}), transforms=transforms), 1)
    assert (rows["pose"].any(axis=(1, 2)) == rows["present/pose"]).all() and not rows["present/pose"].all()
