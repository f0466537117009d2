import numpy as np
import pytest

import grain_robot as gr
from tests.support import Numbers, everything

T = gr.transforms


def derived(values, *derivations, key="a", lengths=None, **more):
    source = Numbers(lengths or [len(values)], a=np.float32(values), **more)
    return everything(gr.configs.chunks(source, {key: 0}), derived=derivations)[key]


def test_octos_gripper_rules():
    binary = derived([[9, g] for g in (1, 0.5, 0, 0.95, 1, 0.6, 0.4)], T.BinarizeGripper("a"))
    np.testing.assert_allclose(binary, [[9, g] for g in (1, 0, 0, 1, 1, 0.4, 0.4)])
    assert derived([0, 0.5, 0.05, -1, 0], T.GripperFromCommands("a")).tolist() == [1, 0, 0, 1, 1]
    assert derived([0, -1, 0, 0, 0], T.GripperFromCommands("a"), lengths=[3, 2]).tolist() == [0, 1, 1, 1, 1]


def test_actions_from_states():
    found = derived([[0, 7]] * 3, T.ActionsFromStates("a", "s", 1), s=[[1.0, 0], [3, 0], [8, 0]])
    assert found.tolist() == [[2, 7], [5, 7], [5, 7]]


def test_derivations_see_one_episode_and_each_other():
    steps = T.Derive("b", ["a"], np.cumsum), T.Derive("c", ["a", "b"], np.add)
    assert derived([1, 2, 3, 4], *steps, key="c", lengths=[0, 2, 2]).tolist() == [2, 5, 6, 11]


def test_a_derivation_of_another_length_is_refused():
    with pytest.raises(gr.ConfigError, match="Deriving 'b'"):
        derived([1, 2], T.Derive("b", ["a"], np.diff))


@pytest.mark.parametrize("dtype", [int, bool])
def test_a_gripper_that_is_already_binary_stays(dtype):
    assert derived([0] * 4, T.BinarizeGripper("g"), key="g", g=np.array([1, 0, 0, 1], dtype)).tolist() == [1, 0, 0, 1]


def test_an_episode_left_out_is_never_derived_from():
    config = gr.configs.chunks(Numbers([1, 1]), {"inverse": 0}, episodes=[1])
    config.derived = (each for each in [T.Derive("inverse", ["row"], lambda rows: [1 / int(rows[0])])])
    assert everything(config)["inverse"].tolist() == everything(config)["inverse"].tolist() == [1]


@pytest.mark.parametrize("name", ["image", "other"])
@pytest.mark.parametrize("function", [lambda images: 255 - images, lambda images: images / 255])
def test_a_derived_image_is_resized(name, function):
    config = gr.configs.chunks(Numbers([3]), {name: 0}, image_size=(4, 4))
    found = everything(config, derived=T.Derive(name, ["image"], function))[name]
    assert found.shape == (3, 4, 4, 3)
    np.testing.assert_allclose(found[:, 2, 2, 0], function(np.arange(3, dtype="u1")), atol=1e-7)


def test_is_image_overrules_and_an_ignored_image_size_is_reported(caplog):
    def shape(**options):
        grid = T.Derive("grid", ["row"], lambda rows: np.zeros((len(rows), 16, 16, 1), "f4"), **options)
        return everything(gr.configs.chunks(Numbers([1]), {"grid": 0}, image_size=(4, 4)), derived=grid)["grid"].shape

    assert shape(is_image=True) == (1, 4, 4, 1) and not caplog.text
    assert shape() == (1, 16, 16, 1) and "image_size leaves 'grid' as it is" in caplog.text


def test_statistics_see_a_derived_image_as_it_is():
    grid = T.Derive("grid", ["row"], lambda rows: np.tile(rows.astype("u1")[:, None, None, None], (1, 2, 2, 1)))
    config = gr.configs.chunks(Numbers([20]), {"grid": 0})
    config.update(derived=grid, transforms=lambda batch: {"mean": batch["grid"].mean(axis=(1, 2, 3))})
    assert gr.compute_stats(config, ["mean"])["mean"].mean == 9.5
