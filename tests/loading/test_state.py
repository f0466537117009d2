import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grain_robot as gr
from tests.support import assert_same, having, join, rows_config, take


def state_of(config, batches=3):
    it = iter(gr.make_loader(config))
    it.seek(batches)
    return it.get_state()


def mixture(weights, changes=None):
    return gr.configs.mix([rows_config([40], 100 * dataset) for dataset in range(len(weights))], weights, changes)


@pytest.mark.parametrize(
    ("saved", "restored", "difference"),
    [
        (rows_config([9]), rows_config([9], seed=1), "seed was 0 and is 1"),
        (rows_config([9]), rows_config([9], shuffle=False), "shuffle was True and is False"),
        (rows_config([9, 9]), rows_config([9, 9], episodes=[0]), "18 then, 9 now.*filters"),
        (rows_config([9, 9], episodes=[1]), rows_config([9, 9], episodes=[0]), "other anchors"),
        (rows_config([9]), rows_config([9], offset=1), r"dataset 0 \(numbers from 1\) holds other data in row"),
        (mixture([1, 1]), mixture([1, 1.009]), "weights were"),
        (mixture([1, 1]), mixture([1, 1], {95: [1, 2]}), "weights were"),
        (mixture([1, 1], {95: [1, 2]}), mixture([1, 1]), "weights were"),
        (mixture([1, 1]), mixture([1, 1, 1]), "2 datasets and are 3"),
        (rows_config([9]), gr.configs.concat([rows_config([9])]), "order was epochs and is concat"),
    ],
)
def test_another_streams_state_is_refused_with_the_difference(saved, restored, difference):
    it = iter(gr.make_loader(restored))
    with pytest.raises(gr.StateError, match=difference):
        it.set_state(state_of(saved))
    assert it.get_state()["position"] == 0


def test_a_moved_resized_or_thinned_dataset_is_accepted(data, copy, tmp_path):
    def config(path, **arguments):
        return gr.configs.chunks(path, {"observation/wrist_image_left": 0}, **arguments)

    gr.convert(data.droid, tmp_path / "small", (8, 8), 1, fields=["observation"])
    for other in (
        config(copy(data.droid), image_size=(4, 4)),
        having(config(tmp_path / "small"), num_epochs=9, batch_size=96),
    ):
        it = iter(gr.make_loader(other))
        it.set_state(state_of(config(data.droid)))
        assert (next(it)["origin"]["step"][:32] == gr.make_loader(config(data.droid)).batch(3)["origin"]["step"]).all()


@pytest.mark.parametrize("before", [rows_config([40]), mixture([1]), mixture([1, 2])])
def test_a_run_is_given_a_new_dataset_from_where_it_stands(before):
    weights = list(before.get("weights", [1]))
    config = mixture([*weights, 0], {96: [1] * (len(weights) + 1)})
    it = iter(gr.make_loader(config))
    it.set_state(state_of(before))
    rows = join([take(before, 3), *(next(it) for _ in range(9))])
    assert_same(rows, take(config, 12))
    for dataset in range(len(weights) + 1):
        steps = rows["origin/step"][rows["origin/dataset"] == dataset]
        assert (np.sort(steps[:80].reshape(2, 40)) == np.arange(40)).all()


def test_a_loop_that_has_fetched_ahead_names_its_batch():
    it = iter(gr.make_loader(rows_config([99])))
    assert it.peek() is it.peek() and it.get_state()["position"] == 0
    trained, fetched = next(it), next(it)
    assert it.get_state(after=trained) == it.get_state(before=fetched) == state_of(rows_config([99]), 1)
    with pytest.raises(gr.StateError, match="not one of the last"):
        it.get_state(after={"valid": np.ones(32, bool)})


def test_a_newer_version_says_to_upgrade():
    with pytest.raises(gr.StateError, match="version 5.*Upgrade"):
        iter(gr.make_loader(rows_config([9]))).set_state({"version": 5, "position": 0})


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


@given(st.integers(0, 99), st.sampled_from([None, -1, 2**80, 1.5, float("nan"), "x", [], {}, [None], "delete"]))
def test_a_fuzzed_state_is_refused_or_means_the_same(place, value):
    state, it = json.loads(json.dumps(state_of(mixture([1, 2])))), iter(gr.make_loader(mixture([1, 2])))
    holder, key = list(places(state))[place % len(list(places(state)))]
    if value == "delete":
        del holder[key]
    else:
        holder[key] = value
    try:
        it.set_state(state)
    except gr.StateError:
        assert it.get_state()["position"] == 0
    else:
        assert it.get_state() == state_of(mixture([1, 2]))


def test_a_batch_is_known_again_after_it_was_copied_to_devices():
    it = iter(gr.make_loader(rows_config([99])))
    trained, fetched, _ = jax.device_put([next(it), next(it), next(it)])
    assert it.get_state(after=trained) == it.get_state(before=fetched) == state_of(rows_config([99]), 1)


def test_a_copy_that_fits_two_positions_is_refused():
    it = iter(gr.make_loader(rows_config([32], shuffle=False)))
    first, _ = next(it), next(it)
    assert it.get_state(after=first)["position"] == 32
    with pytest.raises(gr.StateError, match=r"positions \[0, 32\]"):
        it.get_state(after=jax.device_put(first))
