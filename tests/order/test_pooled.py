import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from grain_robot.order.pooled import Pooled


@settings(max_examples=150)
@given(st.integers(1, 3000), st.integers(1, 40), st.integers(1, 70), st.integers(0, 9), st.integers(0, 10**9))
def test_an_epoch_visits_each_anchor_once_and_a_run_is_neighbours_in_one_lane(count, run, lanes, seed, epoch):
    order, draws = Pooled(count, run, lanes, seed), epoch * count + np.arange(count)
    anchors, runs = order.take(draws), order.runs(draws)
    assert sorted(anchors.tolist()) == list(range(count))
    for first in np.unique(runs.first).tolist()[:: count // 100 + 1]:
        where = runs.first == first
        size = int(where.sum())
        assert set(runs.size[where].tolist()) == {size} and size <= run
        assert draws[where].tolist() == list(range(first, first + size * lanes, lanes))
        assert np.ptp(anchors[where]) == size - 1
    some = np.random.default_rng(seed).integers(count, size=5)
    assert order.take(np.append(draws[some], 0))[:-1].tolist() == anchors[some].tolist()


def test_lanes_change_runs_at_different_times():
    for run, lanes, per_step in ((32, 256, {8}), (32, 8, {0, 1})):
        draws = np.arange(lanes, 100 * lanes)
        is_new = Pooled(10**6 + 1, run, lanes, 0).runs(draws).first == draws
        assert set(is_new.reshape(-1, lanes).sum(1).tolist()) == per_step


def test_runs_come_from_anywhere_and_differ_by_epoch_seed_and_dataset():
    count, draws = 27_000_000, np.arange(256)
    first = Pooled(count, 32, 256, 0).take(draws)
    assert np.histogram(first, 4, (0, count))[0].min() > 40
    others = Pooled(count, 32, 256, 0).take(draws + count), Pooled(count, 32, 256, 1).take(draws)
    for other in (*others, Pooled(count, 32, 256, 0, dataset=1).take(draws)):
        assert not set((first // 64).tolist()) >= set((other // 64).tolist()[:3])


def test_a_run_gives_out_its_anchors_in_a_shuffled_order():
    steps = np.diff(Pooled(10**6, 32, 256, 0).take(256 * np.arange(32)))
    assert np.abs(steps).max() < 32 and (steps != 1).mean() > 0.8


def test_it_is_the_same_in_every_release():
    """Saved states continue this order."""
    assert Pooled(1000, 4, 8, 11, 2).take(np.array([0, 1, 8, 16, 999, 1000, 10**12])).tolist() == [
        324,
        620,
        321,
        323,
        331,
        940,
        996,
    ]
