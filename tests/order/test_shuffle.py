import collections

import grain
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from grain_robot.core.randomness import keys_at
from grain_robot.order.shuffle import Shuffle


@given(st.integers(1, 5000), st.integers(-(2**70), 2**70), st.integers(0, 10**9))
@example(1, 0, 0)
@example(2, 0, 1)
@example(65_537, 0, 0)
@example(262_145, 1, 3)
def test_an_epoch_is_a_permutation(count, seed, epoch):
    assert (np.sort(Shuffle(count, seed).take(epoch * count + np.arange(count))) == np.arange(count)).all()


@pytest.mark.parametrize("count", [10**6, 2**20, 4 * 10**6, 27 * 10**6])
@pytest.mark.parametrize("seed", range(3))
def test_neighbours_are_uncorrelated(count, seed):
    order = Shuffle(count, seed).take(np.arange(50_000))
    for lag in (1, 2, 256, 1000, 1024):
        assert abs(np.corrcoef(order[:-lag], order[lag:])[0, 1]) < 0.02


def test_seeds_epochs_and_datasets_are_independent():
    count = 10_000
    orders = [Shuffle(count, s, d).take(e * count + np.arange(count)) for s in (0, 1) for d in (0, 1) for e in (0, 1)]
    assert np.abs(np.corrcoef(orders) - np.eye(8)).max() < 0.05


def test_all_orders_of_a_tiny_dataset_are_equally_likely():
    counts = collections.Counter(map(tuple, Shuffle(3, 0).take(np.arange(18_000)).reshape(-1, 3).tolist()))
    assert len(counts) == 6 and max(abs(count - 1000) for count in counts.values()) < 120


def test_it_is_a_grain_dataset():
    shuffle = Shuffle(10, 0)
    assert isinstance(shuffle, grain.MapDataset) and list(shuffle[5:15]) == shuffle.take(np.arange(5, 15)).tolist()


def test_draws_are_uniform_and_independent():
    keys = keys_at(0, np.arange(20_000))
    draws = [keys.uniform("a"), keys.uniform("b"), *keys.fold("a").uniform("a", (2,)).T, np.roll(keys.uniform("a"), 1)]
    assert np.abs(np.corrcoef(draws) - np.eye(5)).max() < 0.03
    assert np.abs(np.bincount(keys.integers("c", 4)) - 5000).max() < 200
    assert abs(keys.normal("d").mean()) < 0.03 and abs(keys.normal("d").std() - 1) < 0.03


def test_a_few_draws_are_those_of_a_long_run():
    shuffle = Shuffle(777, seed=3)
    pieces = [shuffle.take(np.arange(start, start + 100)) for start in range(0, 5000, 100)]
    assert np.concatenate(pieces).tolist() == shuffle.take(np.arange(5000)).tolist()
