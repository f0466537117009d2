import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation, Slerp

import grain_robot as gr
from tests.support import Numbers, everything, having

Window = gr.transforms.Window


@given(
    st.lists(st.integers(0, 6), min_size=1, max_size=4).filter(any),
    st.lists(st.integers(-8, 8), min_size=1, max_size=5),
    st.sampled_from(["edge", "zero", "stride"]),
)
def test_windows_against_a_plain_loop(lengths, offsets, padding):
    window = Window([*offsets, 0], padding)
    rows = everything(gr.configs.chunks(Numbers(lengths, 100), {"row": window, "image": window}))
    assert len(rows["row"]) == sum(lengths)
    for i, (episode, step) in enumerate(zip(rows["origin/episode"], rows["origin/step"], strict=True)):
        steps = [step + offset for offset in window.offsets]
        real = [0 <= t < lengths[episode] for t in steps]
        reached = (
            [t for t, ok in zip(steps, real, strict=True) if ok] if padding == "stride" else [0, lengths[episode] - 1]
        )
        expected, shown = (
            sum(lengths[:episode]) + np.clip(steps, min(reached), max(reached)),
            np.array(real) | (padding != "zero"),
        )
        assert (rows["row"][i] == (100 + expected) * shown).all() and (
            rows["image"][i, :, 0, 0, 0] == expected * shown
        ).all()
        assert rows["masks/row"][i].tolist() == real


def test_a_strided_window_wholly_outside_takes_the_near_edge():
    rows = everything(
        gr.configs.chunks(Numbers([5]), {"row": Window([-4, -2], "stride"), "image": Window(1, "stride")})
    )
    assert rows["row"][0].tolist() == [0, 0] and rows["image"][-1].max() == 4


def test_each_frame_is_read_once_and_other_fields_not_at_all():
    source = Numbers([4])
    gr.make_loader(having(gr.configs.chunks(source, {"row": 0}), batch_size=4)).batch(0)
    assert source.pictures_read == []
    gr.make_loader(having(gr.configs.chunks(source, {"image": range(-3, 3)}), batch_size=8)).batch(0)
    assert source.pictures_read == [0, 1, 2, 3]


def test_fractional_times_interpolate_along_the_shortest_arc():
    turns = Rotation.from_rotvec([[0, 0, 3.0], [0, 0.1, -3.0], [1, 0, 0]])
    source = Numbers([3], x=[[0.0], [10.0], [30.0]], vector=turns.as_rotvec(), quaternion=turns.as_quat())
    arc = Window([0.25], rotation=True)
    rows = everything(gr.configs.chunks(source, {"x": [-0.5, 0.25], "vector": arc, "quaternion": arc}))
    assert rows["x"][..., 0].tolist() == [[0, 2.5], [5, 15], [20, 30]]
    assert rows["masks/x"].tolist() == [[False, True], [True, True], [True, False]]
    expected = Slerp([0, 1, 2], turns)([0.25, 1.25, 2])
    np.testing.assert_allclose(rows["vector"][:, 0], expected.as_rotvec(), atol=1e-12)
    np.testing.assert_allclose(
        Rotation.from_quat(rows["quaternion"][:, 0]).as_matrix(), expected.as_matrix(), atol=1e-12
    )


@pytest.mark.parametrize(
    "windows", [{"row": []}, {"row": range(10**12)}, {"row": "0"}, {"row": [0.5]}, {"row": [2**70]}, {}, ["row"]]
)
def test_impossible_windows_are_refused(windows):
    with pytest.raises(gr.ConfigError):
        gr.make_loader(gr.configs.chunks(Numbers([3]), windows))


@pytest.mark.parametrize("names", [["valid"], ["origin/step"], ["masks"], ["a", "a/b"]])
def test_colliding_fields_are_refused(names):
    with pytest.raises(gr.ConfigError, match="collides"):
        gr.make_loader(gr.configs.chunks(Numbers([1], **{name: [0] for name in names}), dict.fromkeys(names, 0)))


def test_a_batch_too_large_is_refused_before_allocating():
    config = having(gr.configs.chunks(Numbers([3]), {"image": range(64)}, image_size=(4000, 4000)), batch_size=64)
    with pytest.raises(gr.ConfigError, match="over the limit"):
        gr.make_loader(config).batch(0)


def test_steps_to_the_end():
    config = gr.configs.custom(Numbers([3, 1, 2]), gr.recipes.Recipe(readers=[gr.recipes.StepsToEnd()]))
    assert everything(config)["steps_to_end"].tolist() == [2, 1, 0, 0, 1, 0]
