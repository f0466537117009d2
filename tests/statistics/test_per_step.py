"""Statistics for each step of a chunk, and for each dataset of a mixture."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grain_robot as gr
from tests.support import Numbers, assert_same, everything, having, take

T = gr.transforms


def arm(lengths=(9, 2, 30), horizon=4, width=3, offset=0, seed=0):
    walk = offset + np.random.default_rng(seed).normal(size=(sum(lengths), width)).cumsum(axis=0)
    source = Numbers(lengths, state=walk, action=walk + 0.1, grip=walk[:, 0])
    config = gr.configs.chunks(source, {"state": 0, "action": range(1, horizon + 1), "grip": range(horizon)})
    return having(config, transforms=(T.DeltaActions([True] * width, "action"),))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(1, 6), st.booleans(), st.integers(0, 99))
def test_they_equal_numpys_over_the_real_steps(lengths, horizon, padding, seed):
    config = arm([*lengths, 8], horizon, seed=seed)
    stats = gr.compute_stats(config, ["action", "grip", "state"], per_step=True, padding=padding)
    rows = everything(config)
    assert (stats["action"].mean.shape, stats["grip"].std.shape, stats["state"].q01.shape) == (
        (horizon, 3),
        (horizon, 1),
        (3,),
    )
    for key, step in [("action", horizon - 1), ("action", 0), ("grip", horizon // 2)]:
        values = rows[key][rows[f"masks/{key}"][:, step] | padding, step].reshape(-1, stats[key].mean.shape[1])
        for name in ("mean", "std", "min", "max"):
            np.testing.assert_allclose(getattr(stats[key], name)[step], getattr(np, name)(values, axis=0), atol=1e-9)
        errors = np.array([stats[key].q01[step], stats[key].q99[step]]) - np.quantile(values, [0.01, 0.99], axis=0)
        assert (np.abs(errors) <= np.ptp(values, axis=0) / 8192 + 1e-9).all()


def test_each_step_is_normalised_by_its_own_also_from_a_file(tmp_path):
    config = arm()
    config.transforms += (T.PadDimensions("action", 5),)
    gr.save_stats(gr.compute_stats(config, ["action", "grip"], per_step=True), tmp_path)
    assert json.loads((tmp_path / "norm_stats.json").read_text())["version"] == 3
    config.transforms += (T.Normalize(gr.load_stats(tmp_path), masks={"action": [True, True, False, True, True]}),)
    rows, raw = everything(config), everything(arm())
    for step in range(4):
        for values in (
            rows["action"][rows["masks/action"][:, step], step, :2],
            rows["grip"][rows["masks/grip"][:, step], step],
        ):
            np.testing.assert_allclose([values.mean(axis=0) + 1, values.std(axis=0)], 1, atol=1e-4)
    assert (rows["action"][..., 2] == raw["action"][..., 2]).all() and not rows["action"][..., 3:].any()


@pytest.mark.parametrize(("made_for", "window"), [(4, range(3)), (4, range(5)), (1, range(4)), (32, 0)])
def test_statistics_of_another_length_than_the_chunk_are_refused(made_for, window):
    stats = gr.compute_stats(arm(horizon=made_for), ["action"], per_step=True)
    config = having(arm(), windows={"action": window}, transforms=[T.Normalize(stats)])
    with pytest.raises(gr.ConfigError, match=f"statistics of 'action' are .* each of {made_for} steps"):
        gr.make_loader(config)


def test_clip_keeps_to_the_normalised_dimensions():
    stats = {"x": gr.Stats(mean=np.zeros(2), std=np.ones(2), q01=-np.ones(2), q99=np.ones(2))}
    batch = {"x": np.array([[9.0, 9.0], [-9.0, -9.0], [0.5, 0.5]])}
    clipped = T.Normalize(stats, "quantile", {"x": [True, False]}, clip=1.5).map(batch)["x"]
    np.testing.assert_allclose(clipped, [[1.5, 9], [-1.5, -9], [0.5, 0.5]], atol=1e-5)
    with pytest.raises(gr.ConfigError, match="clip"):
        T.Normalize(stats, clip=0)


def robots():
    members = {"small": arm(width=2), "far": arm(offset=100, seed=1)}
    for member in members.values():
        member.transforms += (T.PadDimensions(["state", "action"], 4),)
    members["captions"] = gr.configs.chunks([{"text": "a cup"}], {"text": 0})
    return having(gr.configs.mix(members, [1, 1, 1], fill_missing=True), transforms=[T.AddNoise("grip", 1)])


def test_a_mixture_normalises_each_dataset_by_its_own_as_if_each_had_the_transform(tmp_path):
    config, by_hand = robots(), robots()
    gr.save_stats(gr.compute_stats(config, ["state", "action"], per_step=True, per_dataset=True), tmp_path)
    stats = gr.load_stats(tmp_path)
    assert stats["captions"] == {} and (stats["far"]["state"].mean[:3] > 50).all()
    config.transforms = (*config.transforms, T.Normalize(stats), T.Dropout("state", 0.5))
    for name in ("small", "far"):
        member = by_hand.configs[name]
        member.transforms += (T.Normalize(gr.compute_stats(member, ["state", "action"], per_step=True)),)
    by_hand.transforms = (*by_hand.transforms, T.Dropout("state", 0.5))
    assert_same(take(config, 2), take(by_hand, 2))
    assert_same(*(take(gr.configs.mix([inner, robots()], [1, 1]), 2) for inner in (config, by_hand)))
    assert (gr.serving(config, "far").stats["state"].mean == stats["far"]["state"].mean).all()


def test_a_dataset_without_statistics_is_named():
    stats = gr.compute_stats(robots(), ["state"], per_dataset=True)
    with pytest.raises(gr.ConfigError, match="give it one dataset's"):
        T.Normalize(stats).map({"state": np.zeros((1, 4))})
    del stats["far"]
    with pytest.raises(gr.ConfigError, match="Unknown dataset 'far'"):
        gr.make_loader(having(robots(), transforms=[T.Normalize(stats)]))
