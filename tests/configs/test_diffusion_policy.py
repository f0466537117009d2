import logging

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grain_robot as gr
from tests.support import Numbers, everything


@given(st.lists(st.integers(1, 9), max_size=3), st.integers(1, 6), st.integers(-1, 7), st.integers(-1, 7))
def test_windows_against_the_rule(lengths, horizon, before, after):
    lengths = [6, *lengths]
    rows = everything(gr.configs.diffusion_policy(Numbers(lengths), horizon, before, after, fields=["row"]))
    before, after = np.clip([before, after], 0, horizon - 1)
    expected = [
        (sum(lengths[:e]) + np.clip(p + np.arange(horizon), 0, length - 1)).tolist()
        for e, length in enumerate(lengths)
        for p in range(-before, length - horizon + after + 1)
    ]
    assert rows["row"].tolist() == expected


def test_diffusion_policys_own_samples(shared):
    rows = everything(gr.configs.diffusion_policy(shared / "reference/diffusion_policy/pusht_like.zarr.zip"))
    expected = np.load(shared / "reference/diffusion_policy/expected.npz")
    assert (rows["origin/episode"] == expected["episode"]).all() and (rows["origin/step"] == expected["step"] + 1).all()
    assert all(np.array_equal(rows[key], expected[key]) for key in ("img", "state", "action"))


@pytest.mark.parametrize(
    ("count", "settings", "expected"),
    [
        (10, {"val_ratio": 0.25, "split": "val"}, [0, 7]),
        (206, {"val_ratio": 0.02, "split": "val"}, [18, 90, 134, 157]),
        (10, {"val_ratio": 0.25, "max_train_episodes": 3}, [1, 6, 9]),
        (10, {"val_ratio": 0.25, "max_train_episodes": 3, "split": "val"}, [0, 7]),  # It gains none of those removed.
    ],
)
def test_its_seeded_split(count, settings, expected):
    config = gr.configs.diffusion_policy(Numbers([1] * count), 1, **settings)
    assert everything(config)["origin/episode"].tolist() == expected
    assert gr.compute_stats(config, ["row"])["row"].mean == pytest.approx(np.mean(expected))


def test_short_episodes_are_reported(data, caplog):
    caplog.set_level(logging.INFO)
    gr.make_loader(gr.configs.diffusion_policy(data.pusht))
    assert "4 episodes and 82 steps" in caplog.text and "kept 3 episodes" in caplog.text
    with pytest.raises(gr.ConfigError, match="No sample is left"):
        gr.make_loader(gr.configs.diffusion_policy(data.pusht, horizon=64))
    with pytest.raises(gr.ConfigError, match="val_ratio"):
        gr.make_loader(gr.configs.diffusion_policy(data.pusht, split="val"))
