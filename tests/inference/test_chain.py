import dataclasses
import functools
import importlib
import pickle
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import grain_robot as gr
from grain_robot.core.tally import Tally
from grain_robot.core.tree import flatten, nest
from grain_robot.loading.build import build_pipeline
from tests.support import Numbers, assert_same, having
from tests.writers.lerobot import STILL, VIDEO

R, T = gr.recipes, gr.transforms
rng = np.random.default_rng(0)
ARM = Numbers([9, 6], state=rng.normal(size=(15, 6)), action=rng.normal(size=(15, 6)), grip=rng.random(15))


def normalised(config, keys, *before):
    config.transforms = before
    config.transforms += (T.Normalize(gr.compute_stats(config, keys), "quantile"), T.PadDimensions(keys, 32))
    return config


def droid(data, size):
    config = gr.configs.droid(data.droid, image_size=size)
    return normalised(
        config,
        ["actions", "observation/joint_position"],
        T.DeltaActions([True] * 7, state="observation/joint_position"),
    )


def for_each_step_and_dataset(data, size):
    robots = {
        "slow": gr.configs.droid(data.droid, image_size=size),
        "fast": gr.configs.droid(data.store, image_size=size),
    }
    robots["captions"] = gr.configs.chunks([{"prompt": "what is it?", "answer": "a cup"}], {"prompt": 0, "answer": 0})
    config = gr.configs.mix(robots, [1, 1, 1], fill_missing=True)
    config.transforms = (T.DeltaActions([True] * 7, state="observation/joint_position"),)
    keys = ["actions", "observation/joint_position"]
    config.transforms += (
        T.Normalize(gr.compute_stats(config, keys, per_step=True, per_dataset=True), clip=9),
        T.PadDimensions(keys, 32),
        # With these rates and weights, training does what serving does.
        T.Choose(["observation/image", "observation/wrist_image"], "image", weights=[1, 0]),
        T.Choose(["answer", "prompt"], "text"),
        T.Dropout(["image", "text"], 0),
    )
    return config


# Each takes the data and an image size, and gives a config and the keys of its actions in the batch.
PRESETS = {
    "chunks": lambda data, size: (
        normalised(gr.configs.chunks(data.pusht, {"img": [-1, 0], "action": range(4)}, image_size=size), ["action"]),
        ["action"],
    ),
    "droid": lambda data, size: (droid(data, size), ["actions"]),
    "for each step and dataset": lambda data, size: (for_each_step_and_dataset(data, size), ["actions"]),
    "diffusion_policy": lambda data, size: (
        normalised(
            gr.configs.diffusion_policy(data.pusht, image_size=size),
            ["action", "state"],
            T.DeltaActions([True] * 2, "action", slot=1),
        ),
        ["action"],
    ),
    "lerobot": lambda data, size: (
        normalised(
            gr.configs.lerobot(data.lerobot, {VIDEO: [-0.1, 0], "action": [0, 0.1]}, image_size=size), ["action"]
        ),
        ["action"],
    ),
    "umi": lambda data, size: (
        normalised(gr.configs.umi(data.umi, latency=1.4, start_pose_noise=0, image_size=size), ["action"]),
        ["action"],
    ),
    "umi with two arms": lambda data, size: (
        gr.configs.umi(data.two_arms, action_pose_repr="delta", image_size=size),
        ["action"],
    ),
    "minestudio": lambda data, size: (
        gr.configs.minestudio(data.minestudio, 6, image_size=size, prev_action=True),
        ["agent_action/buttons", "agent_action/camera"],
    ),
    "minestudio_events": lambda data, size: (
        gr.configs.minestudio_events(data.minestudio, "", 3, win_len=4, image_size=size),
        ["agent_action/buttons", "agent_action/camera"],
    ),
    "open_x": lambda data, size: (
        gr.configs.open_x(
            data.open_x, "bridge_dataset", image_size=size or {"wrist": (7, 12)}, goal="uniform", action_size=9
        ),
        ["action"],
    ),
    "open_x_mix": lambda data, size: (
        gr.configs.open_x_mix(data.open_x, {"language_table": 0, "jaco_play": 1}, image_size=size, proprio_size=9),
        ["action"],
    ),
}


@pytest.fixture(scope="module")
def served(data):
    @functools.cache
    def build(name):
        (config, keys), (plain, _) = PRESETS[name](data, (7, 12)), PRESETS[name](data, None)
        number = 1 if name == "open_x_mix" else 0
        trained, unsized = (build_pipeline(each).one_epoch(number) for each in (config, plain))
        return pickle.loads(pickle.dumps(gr.serving(config, number))), keys, trained, unsized

    return build


def is_action(key):
    return "action" in key and "prev" not in key and key != "action_mask"  # That one masks the previous actions too.


def assert_restored(name, found, raw):
    if name.startswith("minestudio"):  # Buttons that exclude each other are lost, and the camera is quantised.
        pressed = [{k: v[None] for k, v in each.items() if k.startswith("env_action/")} for each in (found, raw)]
        classes = [T.AgentActions().map(nest(each))["agent_action"] for each in pressed]
        assert_same(*classes)
        assert found["env_action/camera"].shape == raw["env_action/camera"].shape
        return
    parts = [
        np.atleast_2d(raw[key].T).T
        for key in raw
        if key in ("action", "actions", "work/gripper") or key.startswith("work/action")
    ]
    (value,), expected = found.values(), np.concatenate(parts, axis=-1)
    assert value.shape == expected.shape
    for arm in range(0, value.shape[-1], 7) if name.startswith("umi") else ():  # A rotation has several vectors.
        expected[:, arm + 3 : arm + 6] = Rotation.from_rotvec(expected[:, arm + 3 : arm + 6]).as_rotvec()
    np.testing.assert_allclose(value, expected, atol=2e-5 * max(1, np.abs(expected).max()))


@pytest.mark.parametrize("name", PRESETS)
@settings(max_examples=6)
@given(st.integers(0, 10**6))
def test_inputs_equal_the_training_sample_and_outputs_restore_the_actions(served, name, position):
    chain, keys, trained, unsized = served(name)
    (picks,) = trained.pick(np.array([position]))
    read = trained.decode(trained.read(picks, trained.decode, Tally()))
    (picks,) = unsized.pick(np.array([position]))
    unsized_read = unsized.decode(unsized.read(picks, unsized.decode, Tally()))
    transformed = trained.transform_merged(trained.transform(read))
    sample, raw = ({k: v[0] for k, v in each.flat().items()} for each in (transformed, unsized_read))
    observation = {key: value for key, value in raw.items() if not is_action(key) and key != "work/gripper"}
    inputs = flatten(chain.inputs(nest(observation)))
    wanted = {key for key in sample if not is_action(key) and key != "valid" and not key.startswith("origin/")}
    assert wanted - {"mask"} <= inputs.keys() and not inputs.keys() & set(keys)
    assert_same(inputs, {key: sample[key] for key in inputs})
    assert_restored(name, flatten(chain.outputs({key: sample[key] for key in keys}, observation)), raw)


def arm(*transforms, **windows):
    return having(gr.configs.chunks(ARM, {"state": 0, "action": range(3), **windows}), transforms=transforms)


def round_trip(config, keys, **options):
    sample, raw = (flatten(gr.make_dataset(each)[3]) for each in (config, having(arm(), windows=config.windows)))
    found = gr.serving(config, **options).outputs({key: sample[key] for key in keys}, {"state": raw["state"]})
    return flatten(found), raw


def test_layout_transforms_are_undone_too():
    stats = gr.compute_stats(arm(grip=range(3)), ["action", "grip"])
    config = arm(
        T.Normalize(stats),
        T.TakeDimensions(["state", "action"], [5, 4, 3, 2, 1, 0]),
        T.DeltaActions([True, False, True], ["action"]),
        T.Concatenate(["action", "grip"], "joined"),
        T.Rename({"joined": "target/actions"}),
        lambda batch: {"y": batch["target"]["actions"], "x": batch["state"] * 2},
        T.Cast("y", np.float32),
        T.AddNoise("x", 1),
        grip=range(3),
    )
    found, raw = round_trip(config, ["y"])
    assert found.keys() == {"action", "grip"}
    for key, value in found.items():
        np.testing.assert_allclose(value, raw[key], atol=1e-5)


def clip_rarely(batch):
    return {**batch, "action": np.clip(batch["action"], -50, 50)}


def replace_by_tokens(batch):
    return {"state": batch["state"], "tokens": np.digitize(batch["action"], [-1, 0, 1])}


@dataclasses.dataclass(frozen=True)
class Double(T.Transform):
    def apply(self, batch):
        return {**batch, "action": batch["action"] * 2}


class Reversible(Double):
    def undo(self, prediction, before):
        return {**prediction, "action": prediction["action"] / 2}


class AlsoShifted(Reversible):
    def apply(self, batch):
        return super().apply({**batch, "action": batch["action"] + 1})


@pytest.mark.parametrize(
    ("transform", "name"),
    [
        (clip_rarely, "clip_rarely"),
        (replace_by_tokens, "replace_by_tokens"),
        (T.PerSample(clip_rarely), "PerSample.*clip_rarely"),
        (Double(), "Double"),
        (AlsoShifted(), "AlsoShifted"),
        (T.TakeDimensions("action", [0, 1]), "TakeDimensions.*fill="),
        (T.RelativePoses("action", "action"), "RelativePoses.*the actions themselves"),
    ],
)
def test_a_transform_that_changes_an_action_without_an_inverse_is_refused_by_name(transform, name):
    with pytest.raises(gr.ConfigError, match=name):
        gr.serving(arm(T.PadDimensions("state", 8), transform))


def test_an_inverse_of_ones_own_and_a_fill():
    found, raw = round_trip(arm(Reversible(), T.TakeDimensions("action", [4, 1], fill=np.nan)), ["action"])
    np.testing.assert_array_equal(found["action"], np.where(np.isin(range(6), [1, 4]), raw["action"], np.nan))


def test_a_key_that_is_only_computed_from_the_actions_is_no_input_and_no_output():
    chain = gr.serving(arm(lambda batch: {**batch, "speed": np.abs(batch["action"]).sum(-1)}, Reversible()))
    assert chain.inputs({"state": np.ones(6)}).keys() == {"state"}
    assert (chain.outputs({"action": np.full((3, 6), 2.0)}, {})["action"] == 1).all()
    with pytest.raises(gr.ConfigError, match="'speed' and has no inverse"):
        chain.outputs({"action": np.ones((3, 6)), "speed": np.ones(3)}, {})
    with pytest.raises(gr.ConfigError, match="without the key 'action'"):
        chain.outputs({"speed": np.ones(3)}, {})


def test_actions_under_another_name():
    def config(*transforms):
        return having(gr.configs.chunks(ARM, {"state": 0, "grip": range(3)}), transforms=transforms)

    def square(batch):
        return {**batch, "grip": batch["grip"] ** 2}

    gr.serving(config(square))
    for served in (
        lambda: gr.serving(config(square), actions="grip"),
        lambda: gr.serving(config(square, T.Rename({"grip": "actions"}))),
    ):
        with pytest.raises(gr.ConfigError, match="square"):
            served()


def test_augmentation_is_left_out_unless_it_changes_a_shape(data):
    config = gr.configs.chunks(data.droid, {"observation/wrist_image_left": 0})
    config.transforms = (T.Rename({"observation/wrist_image_left": "a"}), T.RandomCrop("a", 0.5), T.ColorJitter("a"))
    image = rng.integers(256, size=(18, 32, 3), dtype=np.uint8)
    assert (gr.serving(config).inputs({"observation/wrist_image_left": image})["a"] == image).all()

    class Cut(T.RandomTransform):
        def apply(self, batch, keys):
            return {**batch, "a": batch["a"][:, 2:]}

    with pytest.raises(gr.ConfigError, match="Cut.*is random.*'a'"):
        gr.serving(having(config, transforms=(*config.transforms, Cut())))
    with pytest.raises(gr.ConfigError, match="other values of action each time"):
        gr.serving(arm(lambda batch: {**batch, "action": batch["action"] + np.random.rand()}))


def test_a_pickled_chain_needs_no_dataset_and_takes_any_camera_size(data, copy):
    root = copy(data.lerobot)
    config = gr.configs.lerobot(root, {"action": [0, 0.1]}, fields=[STILL, "task", "timestamp"], image_size=(12, 12))
    config.transforms = (lambda batch: {**batch, "words": np.array([len(x.split()) for x in batch["task"]])},)
    stored = pickle.dumps(gr.serving(config))
    shutil.rmtree(root)
    inputs = pickle.loads(stored).inputs({STILL: np.full((50, 100, 3), 9, np.uint8), "task": b"open the door"})
    assert inputs.keys() == {STILL, "task", "words"} and (inputs["task"], inputs["words"]) == ("open the door", 3)
    assert inputs[STILL][:, 0, 0].tolist() == [0] * 3 + [9] * 6 + [0] * 3
    with pytest.raises(gr.DatasetError, match="pickle the result"):
        gr.serving(config)


def test_a_window_that_reaches_the_future_takes_the_steps_so_far(data):
    config = gr.configs.diffusion_policy(data.pusht, fields=["state", "action"])
    chain = gr.serving(having(config, transforms=T.DeltaActions([True] * 2, "action", slot=1)))
    observation = {"state": np.arange(10).reshape(2, 5)}
    inputs = chain.inputs(observation)
    assert inputs["state"].shape == (2, 5) and inputs["masks"]["state"].tolist() == [True, True]
    assert chain.outputs({"action": np.zeros((8, 2))}, observation)["action"].tolist() == [[5, 6]] * 8


def test_each_dataset_of_a_mixture_has_its_own_chain():
    narrow = having(
        gr.configs.chunks(
            Numbers([4], state=np.ones((4, 2), "f4"), action=np.ones((4, 2))), {"state": 0, "action": range(3)}
        )
    )
    narrow.transforms = (T.PadDimensions(["state", "action"], 6),)
    config = gr.configs.mix({"arm": arm(T.PadDimensions(["state", "action"], 6)), "cart": narrow}, [1, 1])
    config.transforms = (Reversible(), lambda batch: {**batch, "robot": batch["origin"]["dataset"]})
    chain = gr.serving(config, "cart")
    inputs = chain.inputs({"state": [3, 4]})
    assert (inputs["state"].tolist(), inputs["state"].dtype, inputs["robot"]) == ([3, 4, 0, 0, 0, 0], np.float64, 1)
    assert chain.outputs({"action": np.ones((3, 6))}, {})["action"].tolist() == [[0.5, 0.5]] * 3
    with pytest.raises(gr.ConfigError, match="one of: arm, cart"):
        gr.serving(config)


def test_a_grain_chain_with_a_reader_after_a_function():
    ds = R.anchors(ARM).map(R.Chunk("state")).map(lambda sample: {**sample, "state": -sample["state"]})
    chain = gr.serving(
        gr.configs.from_dataset(ds.map(R.Chunk("action", window=[0])).map(T.DeltaActions([True], "action")))
    )
    assert chain.inputs({"state": np.ones(6)})["state"][0] == -1
    assert chain.outputs({"action": np.zeros((1, 6))}, {"state": np.ones(6)})["action"][0].tolist() == [
        -1,
        0,
        0,
        0,
        0,
        0,
    ]


def test_wrong_observations_and_predictions_are_named(caplog):
    config = arm(T.DeltaActions([True], "action"), T.Concatenate(["state", "grip"], "x"), image=[-1, 0], grip=0)
    chain, image = gr.serving(config), np.zeros((2, 2, 2, 3), np.uint8)
    whole = {"image": image, "state": np.ones(6), "grip": [0.5]}
    for change, message in [
        ({"image": None}, "lacks 'image'"),
        ({"grip": None}, "lacks 'grip'"),
        ({"image": image[0]}, "first axis is the steps"),
        ({"image": image / 255}, "is float64.*must be uint8"),
        ({"state": np.ones((1, 6))}, r"must be float64\[6\]"),
    ]:
        with pytest.raises(gr.ConfigError, match=message):
            chain.inputs({key: value for key, value in (whole | change).items() if value is not None})
    chain.inputs(whole | {"stat": 1})
    assert "Did you mean 'state'" in caplog.text
    for prediction, observation, message in [
        ({"actions": np.ones((3, 6))}, whole, "The actions are 'action'"),
        ({"action": np.ones((1, 3, 6))}, whole, "without a batch axis"),
        ({"action": np.ones((3, 5))}, whole, r"in training it is float64\[3, 6\]"),
        ({"action": np.ones((3, 6))}, {"image": image}, "lacks 'state'"),
    ]:
        with pytest.raises(gr.ConfigError, match=message):
            chain.outputs(prediction, observation)


def arm_chain(*transforms, windows=None, **columns):
    source = Numbers([9, 6], **ARM.columns, **columns)
    windows = windows or {"image": 0, "state": 0, "action": range(2)} | dict.fromkeys(columns, 0)
    return gr.serving(having(gr.configs.chunks(source, windows), transforms=transforms))


@pytest.mark.parametrize("first", [False, True])
def test_a_camera_and_the_flag_that_masks_it_are_both_needed(first):
    chain = arm_chain(T.FillCamera("image", "image", present="has"), has=[first] * 9 + [not first] * 6)
    whole = {"image": np.full((2, 2, 3), 9, np.uint8), "state": np.zeros(6), "has": True}
    assert chain.inputs(whole)["image"].min() == 9
    for key in ("image", "has"):
        with pytest.raises(gr.ConfigError, match=f"lacks '{key}'"):
            chain.inputs({name: value for name, value in whole.items() if name != key})


@pytest.mark.parametrize("arm", [["right"] * 12 + ["left"] * 3, [1.0] * 15])
def test_an_action_that_changes_only_for_some_observations_is_refused(arm):
    def mirror(batch):
        is_left = batch["arm"] == "left" if batch["arm"].dtype.hasobject else batch["arm"] < 0
        return batch | {"action": np.where(is_left[:, None, None], -batch["action"], batch["action"])}

    with pytest.raises(gr.ConfigError, match="mirror.*no inverse"):
        arm_chain(mirror, arm=arm)


def test_a_window_that_starts_now_is_needed_and_its_slot_counts_as_in_training():
    chain = arm_chain(T.DeltaActions([True], "action", slot=-3), windows={"state": range(4), "action": range(2)})
    with pytest.raises(gr.ConfigError, match="lacks 'state'"):
        chain.inputs({})
    state, nothing = 500.123 + np.arange(4)[:, None] + np.zeros(6), {"action": np.zeros((2, 6), np.float16)}
    assert chain.outputs(nothing, {"state": state[:3]})["action"][0, 0] == pytest.approx(501.123)
    with pytest.raises(gr.ConfigError, match="slot outside"):
        chain.outputs(nothing, {"state": state[:1]})
    for wrong in (None, "abc", [[1], [1, 2]]):
        with pytest.raises(gr.ConfigError, match="'action'"):
            chain.outputs({"action": wrong}, {"state": state})


def test_a_random_transform_that_changes_the_actions_is_pointed_out(caplog):
    class Louder(T.RandomTransform):
        def apply(self, batch, keys):
            return batch | {"action": batch["action"] * 100 + keys.normal("noise")[:, None, None]}

    class Noisy(T.RandomTransform):
        def apply(self, batch, keys):
            return batch | {"action": batch["action"] + keys.uniform("noise")[:, None, None]}

    with pytest.raises(gr.ConfigError, match="Louder.*more than augment.*'action'"):
        arm_chain(Louder())
    arm_chain(Noisy())
    assert "Noisy" in caplog.text and "serving leaves it out" in caplog.text


def test_depth_is_served_at_any_size(data):
    chain = gr.serving(
        gr.configs.open_x(data.open_x, "taco_play", 1, cameras=["primary"], image_size=(8, 8), depth=True)
    )
    seen = {"image_primary": np.zeros((1, 20, 20, 3), np.uint8), "depth_primary": np.ones((1, 20, 20))}
    depth = chain.inputs({"observation": seen | {"proprio": np.zeros((1, 7))}})["observation"]["depth_primary"]
    np.testing.assert_allclose(depth, np.ones((1, 8, 8)), 1e-5)


def test_a_prompt_is_listed_and_its_absence_is_told(caplog):
    config = gr.configs.chunks(Numbers([2], prompt=["go", "go"], action=np.eye(2)), {"prompt": 0, "action": [0]})
    chain = gr.serving(having(config, transforms=[T.Tokenize(lambda text: list(text.encode()), 4)]))
    assert "from prompt" in repr(chain)
    assert chain.inputs({"prompt": "ab"})["tokens"].tolist() == [97, 98, 0, 0] and "lacks" not in caplog.text
    assert "tokens" not in chain.inputs({}) and "lacks the text 'prompt', so the inputs lack 'tokens'" in caplog.text
    with pytest.raises(gr.ConfigError, match="has 'task', which is not used, and lacks 'prompt'"):
        chain.inputs({"task": "ab"})


def test_a_prompt_under_another_key_is_refused_though_it_stays_text(caplog):
    source = Numbers([2], prompt=["go", "go"], note=["a", "b"], action=np.eye(2))
    chain = gr.serving(gr.configs.chunks(source, {"prompt": 0, "note": 0, "action": [0]}))
    with pytest.raises(gr.ConfigError, match="has 'task', which is not used, and lacks 'note' or 'prompt'"):
        chain.inputs({"task": "ab"})
    assert chain.inputs({}) == {}
    assert chain.inputs({"prompt": "ab", "robot": "left"}) == {"prompt": "ab"} and "'robot'" in caplog.text


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, ml_dtypes.bfloat16])
def test_a_vector_is_needed_whatever_its_numbers(dtype):
    source = Numbers([2], ticks=np.ones((2, 6), dtype), action=np.eye(2))
    chain = gr.serving(gr.configs.chunks(source, {"ticks": 0, "action": [0]}))
    assert chain.inputs({"ticks": np.full(6, 3)})["ticks"].tolist() == [3] * 6
    with pytest.raises(gr.ConfigError, match="lacks 'ticks'"):
        chain.inputs({})


def test_a_module_that_the_robot_lacks_is_named(tmp_path, monkeypatch):
    (tmp_path / "lab_code.py").write_text("def same(batch):\n    return batch\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        stored = pickle.dumps(gr.serving(arm(importlib.import_module("lab_code").same)))
    del sys.modules["lab_code"]
    with pytest.raises(gr.ConfigError, match="module 'lab_code'.*Install or copy"):
        pickle.loads(stored)


def test_a_misspelt_mask_is_not_taken_for_all_real():
    chain, seen = gr.serving(arm(state=[-1, 0])), {"state": np.ones((2, 6))}
    with pytest.raises(gr.ConfigError, match="'mask/state', which is not used, and lacks 'masks/state'"):
        chain.inputs(seen | {"mask/state": [False, True]})
    assert chain.inputs(seen | {"battery": 0.5})["masks"]["state"].all()


@pytest.mark.parametrize(
    ("stage", "key"),
    [
        (T.Derive("state", ["state"], np.radians), "state"),
        (T.Derive("action", ["action", "state"], np.subtract), "action"),
        (T.ActionsFromStates("action", "state", 3), "action"),
        (T.GripperFromCommands("action"), "action"),
        (T.BinarizeGripper("state"), "state"),
    ],
)
def test_a_derived_stage_that_replaces_what_the_robot_has_is_refused(stage, key):
    readers = [R.Chunk("state"), R.Chunk("action", window=range(3))]
    chain = R.anchors(ARM, derived=[stage]).map(readers[0]).map(readers[1])
    for config in (
        having(arm(), derived=[stage]),
        gr.configs.custom(ARM, R.Recipe(derived=[stage], readers=readers)),
        gr.configs.from_dataset(chain),
        gr.configs.mix([having(arm(), derived=[stage])], [1]),
    ):
        with pytest.raises(gr.ConfigError, match=rf"{type(stage).__name__}.*as_derived=\['{key}'\]"):
            gr.serving(config)
        assert gr.serving(config, as_derived=[key]).inputs({"state": np.ones(6)})["state"].tolist() == [1] * 6


def test_derived_stages_that_leave_the_robot_its_own_units_are_served():
    stages = [T.BinarizeGripper("action"), T.Derive("grip", ["grip"], np.cumsum), T.Derive("twice", ["state"], np.copy)]
    chain = gr.serving(having(arm(grip=0, twice=0), derived=stages))
    seen = {"state": np.ones(6), "twice": np.ones(6)}
    assert "grip" not in chain.inputs(seen)
    with pytest.raises(gr.ConfigError, match=r"as_derived=\['grip'\]"):
        chain.inputs(seen | {"grip": 0.5})


def test_a_users_stage_is_followed_through_those_of_a_preset(data):
    config = gr.configs.open_x(data.open_x, "taco_play", 1, cameras=["primary"])
    config.derived = [T.Derive("observation/robot_obs", ["observation/robot_obs"], np.radians)]
    chain = gr.serving(config)
    assert "action" in chain.stats
    with pytest.raises(gr.ConfigError, match="observation/robot_obs.*'observation/proprio'"):
        chain.inputs({})


def test_serving_statistics_that_were_just_computed_gives_no_warning(caplog):
    gr.serving(arm(T.Normalize(gr.compute_stats(arm(), ["action"]))))
    assert not caplog.text
