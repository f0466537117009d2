import tracemalloc

import pytest

import grain_robot as gr
from grain_robot import transforms as T
from tests.support import Numbers, having, rows_config


def wide_windows(data):
    config = gr.configs.chunks(Numbers([9], wide=[[0.0] * 64] * 9), {"wide": range(65536)})
    return having(config, batch_size=4096)


TOO_MUCH = {
    "window times batch": (wide_windows, "GiB|limit"),
    "padding": (lambda data: rows_config([9], transforms=(T.PadDimensions("row", 10**9),)), "PadDimensions"),
    "tokens": (lambda data: rows_config([9], transforms=(T.Tokenize(list, length=10**9),)), "length"),
    "episodes": (lambda data: rows_config([9], episodes=range(10**9)), "episodes"),
    "offsets": (lambda data: gr.configs.lerobot(data.lerobot, {"action": range(10**8)}), "limit"),
    "trim": (lambda data: rows_config([9], filters=(T.Trim(10**30),)), "Trim"),
    "weights": (lambda data: gr.configs.mix([rows_config([9]), rows_config([9])], [1e308, 1e308]), "weight"),
}


@pytest.mark.parametrize(("config", "cause"), TOO_MUCH.values(), ids=TOO_MUCH)
def test_too_much_is_refused_before_it_is_allocated(data, config, cause):
    gr.make_loader(gr.configs.lerobot(data.lerobot))  # So that imports are not counted.
    tracemalloc.start()
    try:
        with pytest.raises(gr.ConfigError, match=cause):
            gr.make_loader(config(data))
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
