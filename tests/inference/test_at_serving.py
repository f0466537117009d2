import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grain_robot as gr
from grain_robot.core.tree import flatten
from tests.support import Numbers, assert_same, having

R, T = gr.recipes, gr.transforms
rng = np.random.default_rng(0)
TEXTS = {name: np.array([f"{name} {row}" for row in range(15)], object) for name in ("task", "subtask")}
ARM = Numbers([9, 6], state=rng.normal(size=(15, 2)), action=rng.normal(size=(15, 2)), **TEXTS)
OBSERVATION = {"image": np.full((2, 2, 3), 7, np.uint8), "state": np.ones(2), "task": "fold"}


def arm(*transforms):
    config = gr.configs.chunks(ARM, {"image": 0, "state": 0, "task": 0, "subtask": 0, "action": range(4)})
    return having(config, recipe=R.Recipe(readers=[R.Chunk("side", "image", 1)]), transforms=transforms)


@given(st.floats(0, 1), st.floats(0, 5), st.integers(1, 4))
def test_serving_takes_the_first_drops_nothing_and_undoes_each_step_that_is_predicted(rate, weight, steps):
    config = arm(T.DeltaActions([True] * 2, "action"))
    stats = gr.compute_stats(config, ["action"], per_step=True)
    config.transforms += (
        T.Normalize(stats),
        T.Choose(["task", "subtask"], "prompt", [weight, 1]),
        T.Choose(["image", "side"], "camera", [weight, 1]),
        T.Dropout(["prompt", "camera", "state"], rate),
        T.Tokenize(lambda text: list(text.encode()), 12),
    )
    chain = pickle.loads(pickle.dumps(gr.serving(config)))
    inputs = flatten(chain.inputs(OBSERVATION))
    assert bytes(inputs["tokens"][inputs["masks/tokens"]].tolist()) == b"fold"
    assert (inputs["camera"] == 7).all() and (inputs["state"] == 1).all()
    assert inputs["present/prompt"] and inputs["present/camera"] and inputs["present/state"]
    command = chain.outputs({"action": np.ones((steps, 2))}, OBSERVATION)["action"]
    np.testing.assert_allclose(command, (1 + stats["action"].mean + stats["action"].std)[:steps], atol=1e-5)


def test_a_choice_without_into_serves_the_others_as_dropped():
    inputs = flatten(gr.serving(arm(T.Choose(["image", "side"]))).inputs(OBSERVATION))
    assert inputs["present/image"] and not inputs["present/side"] and not inputs["side"].any()


def test_a_choice_serves_no_camera_that_was_only_filled_in():
    chain = gr.serving(arm(T.FillCamera("wrist", "image"), T.Choose(["wrist", "image"], "camera")))
    inputs = flatten(chain.inputs(OBSERVATION))
    assert (inputs["camera"] == 7).all() and inputs["camera_masks/camera"]


def test_a_robot_gets_what_its_dataset_lacks_as_in_training():
    captions = gr.configs.chunks([{"answer": "a cup", "boxes": [1.0, 2.0]}], {"answer": 0, "boxes": 0})
    chain = gr.serving(gr.configs.mix({"arm": arm(T.Drop("side")), "vqa": captions}, [1, 1], fill_missing=True), "arm")
    inputs = flatten(chain.inputs(OBSERVATION))
    assert_same(
        {key: inputs[key] for key in ("answer", "boxes", "present/boxes", "present/state")},
        {"answer": "", "boxes": np.zeros(2), "present/boxes": False, "present/state": True},
    )


def test_statistics_for_each_step_need_the_time_axis_of_a_prediction():
    chain = gr.serving(arm(T.Normalize(gr.compute_stats(arm(), ["action"], per_step=True))))
    for shape in [(2,), (5, 2)]:
        with pytest.raises(gr.ConfigError, match="'action'.* steps"):
            chain.outputs({"action": np.zeros(shape)}, OBSERVATION)


class Halve(T.RandomTransform):
    def apply(self, batch, keys):
        is_left = (keys.uniform("side") < 0.5)[:, None, None, None]
        return {**batch, "image": np.where(is_left, batch["image"][:, :, :1], batch["image"][:, :, 1:])}


class ServedHalve(Halve):
    def at_serving(self, batch):
        return {**batch, "image": batch["image"][:, :, :1]}


class WronglyServed(Halve):
    def at_serving(self, batch):
        return batch


class Scale(T.RandomTransform):
    def apply(self, batch, keys):
        return {**batch, "action": batch["action"] * (9 + 2 * keys.uniform("scale"))[:, None, None]}

    def at_serving(self, batch):
        return {**batch, "action": batch["action"] * 10}


class ScaleAndBack(Scale):
    def undo(self, prediction, before):
        return {**prediction, "action": prediction["action"] / 10}


def test_a_users_random_transform_is_served_in_its_own_form():
    chain = gr.serving(arm(T.Drop("side"), ServedHalve(), ScaleAndBack()))
    assert chain.inputs(OBSERVATION)["image"].shape == (2, 1, 3)
    assert (chain.outputs({"action": np.full((4, 2), 30.0)}, {})["action"] == 3).all()


@pytest.mark.parametrize(
    ("transform", "message"),
    [(Halve(), "Give it the method at_serving"), (WronglyServed(), "differs in 'image'"), (Scale(), "has no inverse")],
)
def test_one_that_cannot_be_served_is_refused(transform, message):
    with pytest.raises(gr.ConfigError, match=message):
        gr.serving(arm(transform))
