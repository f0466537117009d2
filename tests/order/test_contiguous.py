import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grain_robot as gr
from tests.support import assert_same, join, rows_config


def loader(lengths, stride=2, **settings):
    return gr.make_loader(gr.experimental.contiguous(rows_config(lengths, **settings), stride))


@given(st.lists(st.integers(1, 12), min_size=4, max_size=9), st.integers(1, 4), st.integers(1, 3))
def test_rows_follow_episodes_and_an_epoch_has_every_window_once(lengths, size, stride):
    rows = {
        key: value.reshape(-1, size)
        for key, value in join(loader(lengths, stride, batch_size=size, num_epochs=2)).items()
    }
    episodes, steps, first = rows["origin/episode"], rows["origin/step"], rows["is_first"]
    goes_on = (episodes[1:] == episodes[:-1]) & (steps[1:] == steps[:-1] + stride)
    assert first[0].all() and first[steps == 0].all() and (goes_on | first[1:]).all()
    assert (steps[first & (np.arange(len(steps)) % (len(steps) // 2) > 0)[:, None]] == 0).all()
    expected = [sum(lengths[:e]) + t for e, length in enumerate(lengths) for t in range(0, length, stride)]
    for epoch in np.split(np.where(rows["valid"], rows["row"], -1), 2):
        assert sorted(epoch[epoch >= 0]) == expected


def test_it_is_shuffled_resumes_and_knows_its_batch_size():
    it = iter(loader([4] * 30, batch_size=3))
    epochs = [join([next(it) for _ in range(20)])["row"] for _ in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) and (epochs[0] != epochs[1]).any()
    next(it)
    resumed = iter(loader([4] * 30, batch_size=3))
    resumed.set_state(state := it.get_state())
    assert_same(next(resumed), next(it))
    with pytest.raises(gr.StateError, match="batch_size was 3 and is 4"):
        iter(loader([4] * 30, batch_size=4)).set_state(state)
