import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grain_robot.order import mix
from grain_robot.order.mix import Mix, whole_weights

FIFTY = np.random.default_rng(0).uniform(0.05, 1, 50)


def test_each_of_fifty_counts_is_within_8_of_its_share():
    stage, positions = Mix(whole_weights(FIFTY), seed=0), np.arange(200 * 1024)
    datasets = stage.take(positions)[0]
    counts = np.cumsum([np.bincount(block, minlength=50) for block in datasets.reshape(-1, 1024)], axis=0)
    assert np.abs(counts - np.arange(1, 201)[:, None] * 1024 * FIFTY / FIFTY.sum()).max() <= 8
    far = 10**12 // 1024 * 1024
    assert np.abs(stage.drawn(far) - far * FIFTY / FIFTY.sum()).max() <= 8
    assert all(len(set(row)) == 50 for row in datasets.reshape(-1, 32).T.tolist())


def test_planning_far_out_takes_the_same_steps_as_at_the_start(monkeypatch):
    calls, apportion = [], mix.apportion
    monkeypatch.setattr(mix, "apportion", lambda *args: calls.append(args) or apportion(*args))
    for start in (0, 10**12):
        calls.clear()
        Mix(whole_weights(FIFTY), seed=0).take(start + np.arange(256))
        assert len(calls) == 2


weights = (
    st.lists(st.sampled_from([0, 1, 1.009, 0.7, 1e-3, 250]), min_size=3, max_size=3).filter(any).map(whole_weights)
)


@given(weights, st.dictionaries(st.integers(0, 4000), weights, max_size=3))
def test_draws_count_up_without_gap_or_repeat_across_changes(first, changes):
    stage = Mix(first, 1, changes)
    datasets, draws = stage.take(np.arange(4100))
    for dataset in range(3):
        assert draws[datasets == dataset].tolist() == list(range(stage.drawn(4100)[dataset]))
    cut = min(changes, default=4100)
    assert (datasets[:cut] == Mix([*first, 0], 1).take(np.arange(cut))[0]).all()
    assert all(first[dataset] for dataset in set(datasets[:cut].tolist()))


def test_close_weights_stay_apart_and_scale_does_not_matter():
    assert Mix(whole_weights([1, 1.009]), 0).drawn(2009 * 1024).tolist() == [1000 * 1024, 1009 * 1024]
    assert whole_weights([0.7, 0.2, 0.1]) == whole_weights([7, 2, 1])


@pytest.mark.parametrize("hosts", [2, 4])
def test_no_stride_of_positions_is_tied_to_a_dataset(hosts):
    datasets = Mix([1, 1], 0).take(np.arange(8192))[0]
    assert np.abs(datasets.reshape(-1, hosts).mean(axis=0) - 0.5).max() < 0.05
