import numpy as np
import pytest

import grain_robot as gr
from tests.support import PRESETS, having

R, T = gr.recipes, gr.transforms


def test_a_config_prints_as_it_was_written_without_its_defaults():
    stats = {"actions": gr.Stats(mean=np.zeros(500), std=np.ones(500))}
    droid = gr.configs.droid("data/droid", image_size=(224, 224))
    droid.update(episodes=list(range(10_000)), transforms=(T.Normalize(stats), T.RandomCrop(["a", "b"]), np.sort))
    own = gr.configs.custom("data/own", R.Recipe(readers=[R.Chunk("actions", "action", range(50))]))
    assert str(having(gr.configs.mix({"droid": droid, "own": own}, [3, 1]), batch_size=256)) == """\
mix(
    configs={
        'droid': droid(
            path='data/droid',
            image_size=(224, 224),
            transforms=(Normalize(<statistics of ['actions']>, 'z_score'), RandomCrop(key=('a', 'b')), sort),
            episodes=[0, 1, 2, 3, <9995 more>, 9999],
        ),
        'own': custom(
            path='data/own',
            recipe=Recipe(readers=[Chunk(key='actions', field='action', window=range(0, 50))]),
        ),
    },
    weights=[3, 1],
    batch_size=256,
)"""  # fmt: skip


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_is_short(data, name):
    text = str(PRESETS[name](data))
    assert text.startswith(f"{name}(") and len(text.splitlines()) < 20 and "num_threads" not in text
