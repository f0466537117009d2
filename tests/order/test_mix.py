import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grain_robot as gr
from grain_robot.order.mix import Mix
from grain_robot.order.shares import UsualShares, whole_weights
from tests.support import ROOT, assert_same, having, join, restored, rows_config, take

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
    calls, after = [], UsualShares.after
    monkeypatch.setattr(UsualShares, "after", lambda *args: calls.append(args) or after(*args))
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


@given(st.lists(st.integers(0, 40), min_size=2, max_size=9).filter(any), st.integers(1, 70), st.integers(0, 10**14))
def test_each_block_is_within_one_sample_of_every_share_and_nothing_drifts(weights, block, first):
    stage = Mix(weights, 3, block=block)
    datasets, draws = stage.take(first * block + np.arange(60 * block))
    exact = block * np.array(weights) / sum(weights)
    for some in datasets.reshape(60, block):
        assert (np.abs(np.bincount(some, minlength=len(weights)) - exact) < 1).all()
    before = stage.drawn(first * block)
    for dataset, weight in enumerate(weights):
        own = draws[datasets == dataset]
        assert own.tolist() == list(range(before[dataset], before[dataset] + len(own)))
        assert abs(int(before[dataset]) - first * block * weight // sum(weights)) <= 4


@given(st.integers(1, 100))
def test_blocks_stay_in_step_with_the_batches_after_a_change(position):
    datasets, draws = Mix([1, 1], 0, {position: [1, 3]}, block=8).take(np.arange(200))
    assert (datasets[:position] == Mix([1, 1], 0, block=8).take(np.arange(position))[0]).all()
    assert (datasets[104:].reshape(-1, 8).sum(axis=1) == 6).all()
    for dataset in (0, 1):
        assert draws[datasets == dataset].tolist() == list(range((datasets == dataset).sum()))


def halves(**settings):
    return having(gr.configs.mix([rows_config([9, 4]), rows_config([30], 100)], [1, 1], **settings), batch_size=8)


def test_every_batch_has_the_shares_in_a_config_and_in_a_chain():
    rows = take(halves(block=8), 20)
    assert (rows["origin/dataset"].reshape(20, 8).sum(axis=1) == 4).all()
    assert len(set(map(tuple, rows["origin/dataset"].reshape(20, 8)))) > 10
    chain = gr.recipes.mix([gr.make_dataset(member) for member in halves().configs], block=8)
    assert_same(chain.take(np.arange(160)), rows)


def test_a_state_holds_a_block_only_where_it_has_decided_samples():
    with iter(gr.make_loader(halves(block=8))) as it, iter(gr.make_loader(halves(block=1024))) as usual:
        next(it)
        state = it.get_state()
        assert "blocks" not in usual.get_state()
        assert_same(next(restored(halves(block=8), state)), next(it))
    with pytest.raises(gr.StateError, match="block was 8 and is 1024"):
        restored(halves(), state)
    with iter(gr.make_loader(rows_config([9, 4], batch_size=8))) as alone:
        next(alone)
        joined = having(halves(block=8), weights=[1, 0], changes={8: [1, 1]})
        assert next(restored(joined, alone.get_state()))["origin"]["dataset"].sum() == 4


@pytest.mark.parametrize("block", [0, 2.5, None, 1 << 20])
def test_a_block_must_be_a_number_of_positions(block):
    with pytest.raises(gr.ConfigError, match="block"):
        gr.make_loader(halves(block=block))


def test_a_stored_state_with_a_block_goes_on_as_it_did():
    stored = json.loads((ROOT / "tests/stored/v3/block_state.json").read_text())
    members = [rows_config([5]), rows_config([7], 100), rows_config([4], 200)]
    config = having(gr.configs.mix(members, [3, 2, 2], {12: [1, 1, 2]}, block=8), batch_size=8)
    with restored(config, stored["state"]) as it:
        assert join([next(it) for _ in range(3)])["row"].tolist() == stored["rows"]
