import dataclasses
import tracemalloc

import grain
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import grain_robot as gr
from grain_robot.core.randomness import keys_at
from grain_robot.core.tree import flatten, nest, sample_at
from tests.support import Numbers, assert_same, having, join, rows_config, take
from tests.writers import minestudio

T, rng = gr.transforms, np.random.default_rng(0)
R = gr.recipes
WINDOWS = ("image", "actions", "predicted")
BATCH = {
    "image": rng.integers(256, size=(6, 1, 8, 10, 3), dtype="u1").repeat(2, axis=1),
    "actions": rng.normal(size=(6, 4, 7)),
    "masks/actions": rng.random((6, 4)) < 0.7,
    "predicted": rng.normal(size=(6, 4, 10)),
    "state": rng.normal(size=(6, 7)),
    "prompt": np.array(["a", "bb", "a", "", "cccccc", "bb"], object),
    "agent_action/buttons": rng.integers(8641, size=(6, 1)),
    "agent_action/camera": rng.integers(121, size=(6, 1)),
    **{f"env_action/{key}": value[:6] for key, value in minestudio.episode(0, 8)["action"].items()},
}
OWN = {
    "valid": np.ones(6, bool),
    "origin/dataset": np.zeros(6, np.int64),
    "origin/episode": np.zeros(6, np.int64),
    "origin/step": np.arange(6),
}
STATS = {
    "state": gr.Stats(
        mean=np.full(7, 2.0),
        std=np.full(7, 4.0),
        min=np.zeros(7),
        max=np.full(7, 8.0),
        q01=np.ones(7),
        q99=np.full(7, 3.0),
    )
}


class Jitter(grain.transforms.RandomMap):
    def random_map(self, batch, rng):
        return {**batch, "state": batch["state"] + rng.normal(size=batch["state"].shape)}


EVERY_TRANSFORM = [
    T.AbsoluteActions([True, False]),
    T.AbsolutePoses("predicted", "state", "delta"),
    T.AddNoise("state", 1),
    T.AgentActions(),
    T.Cast(["state"], "float32"),
    T.Choose(["state", "env_action/camera"]),
    T.Choose(["agent_action/buttons", "agent_action/camera"], "either"),
    T.ColorJitter("image"),
    T.Concatenate(["actions", "predicted"], "both"),
    T.DeltaActions([True] * 7),
    T.Drop("env_action"),
    T.Dropout(["image", "actions", "prompt"], 0.5),
    T.EnvActions(),
    T.FillCamera("wrist", "image"),
    T.Normalize(STATS),
    T.PadDimensions("actions", 9),
    T.PerSample(lambda sample: {**sample, "state": np.add(sample["state"], 1, out=sample["state"])}),
    T.RandomCrop("image", 0.5),
    T.RelativePoses("actions", "state"),
    T.Rename({"actions": "a/b"}),
    T.Select(["state"]),
    T.TakeDimensions(["state", "actions"], [3, 0]),
    T.Tokenize(lambda text: list(text.encode()), 3, truncate=True),
    T.Unnormalize(STATS),
]


@dataclasses.dataclass
class Given(R.Reader):
    """Gives step `i` the `i`-th sample of a batch."""

    batch: dict

    def bind(self, anchors, source):
        spec = {}
        for key, value in self.batch.items():
            steps = value.shape[1] if key.removeprefix("masks/") in WINDOWS else None
            field = gr.sources.Field(
                value.shape[2 if steps else 1 :], value.dtype, "image" if key == "image" else "array"
            )
            spec[key] = R.KeySpec(field, steps, [R.Mask("masks/actions")] if key == "actions" else [])
        return self, spec

    def read(self, plan):
        return {key: value[plan.steps] for key, value in self.batch.items()}


def config(*transforms, batch=BATCH, **settings):
    recipe = R.Recipe(readers=[Given(batch)], transforms=transforms)
    return having(gr.configs.custom(Numbers([6]), recipe), **{"shuffle": False, "batch_size": 6, **settings})


def run(*transforms, batch=BATCH):
    return flatten(gr.make_loader(config(*transforms, batch=batch)).batch(0))


def call(transform, element, keys):
    return transform.random_map(element, keys) if isinstance(transform, T.RandomTransform) else transform.map(element)


def name_of(transform):
    return type(transform).__name__


def test_the_list_has_every_public_transform():
    classes = {getattr(T, name) for name in T.__all__} - {T.Transform, T.RandomTransform}
    assert {each for each in classes if issubclass(each, T.Transform | T.RandomTransform)} <= set(
        map(type, EVERY_TRANSFORM)
    )


@pytest.mark.parametrize("transform", [*EVERY_TRANSFORM, Jitter()], ids=name_of)
@settings(max_examples=6)
@given(st.integers(0, 99), st.sampled_from([1, 2, 3, 4]), st.integers(1, 3), st.integers(0, 5))
def test_a_sample_is_the_same_alone_in_any_batch_and_on_any_host(transform, seed, hosts, each, n):
    shuffled = config(transform, seed=seed, shuffle=True, batch_size=hosts * each)
    whole = flatten(gr.make_loader(shuffled).batch(n))
    assert_same(join(gr.make_loader(shuffled, None, host, hosts).batch(n) for host in range(hosts)), whole)
    dataset = gr.make_dataset(shuffled)
    for slot in range(hosts * each):
        assert_same(dataset[n * hosts * each + slot], sample_at(whole, slot))


@pytest.mark.parametrize("transform", EVERY_TRANSFORM, ids=name_of)
@settings(max_examples=6)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=7), st.integers(0, 99))
def test_called_directly_it_knows_a_sample_from_a_batch_and_leaves_its_input(transform, chosen, seed):
    batch, keys = {key: value[chosen] for key, value in (BATCH | OWN).items()}, keys_at(seed, np.array(chosen))
    whole = flatten(call(transform, nest(batch), keys))
    assert (
        whole.keys() != batch.keys()
        or any(not np.array_equal(whole[key], batch[key]) for key in batch)
        or (whole["state"].dtype != batch["state"].dtype)
    )
    for slot in range(len(chosen)):
        assert_same(call(transform, sample_at(batch, slot), keys[slot : slot + 1]), sample_at(whole, slot))
    assert_same(batch, {key: value[chosen] for key, value in (BATCH | OWN).items()})


@pytest.mark.parametrize("transform", EVERY_TRANSFORM, ids=name_of)
def test_its_spec_is_that_of_its_batches_and_takes_no_read(transform, monkeypatch):
    with monkeypatch.context() as patch:
        if not isinstance(transform, T.PerSample):  # A user's function has to be tried.
            patch.setattr(Given, "read", None)
        loader = gr.make_loader(config(transform))
        assert loader.element_spec
    expected = {key: (value.shape, value.dtype) for key, value in flatten(loader.batch(0)).items()}
    assert {key: (each.shape, each.dtype) for key, each in flatten(loader.element_spec).items()} == expected


@pytest.mark.parametrize("transform", EVERY_TRANSFORM, ids=name_of)
def test_it_runs_on_the_samples_of_a_plain_grain_pipeline(transform):
    assert isinstance(transform, grain.transforms.Map | grain.transforms.RandomMap)
    samples = grain.MapDataset.source([sample_at(BATCH | OWN, slot) for slot in range(6)]).seed(1)
    found, expected = (
        samples.map(transform) if isinstance(transform, T.Transform) else samples.random_map(transform),
        run(transform),
    )
    for slot in range(6):
        one, other = flatten(found[slot]), flatten(sample_at(expected, slot))
        assert {key: np.shape(value) for key, value in one.items()} == {k: np.shape(v) for k, v in other.items()}
        if isinstance(transform, T.Transform):
            assert_same(one, other)
    if isinstance(transform, T.RandomCrop | T.ColorJitter):
        assert all((found[slot]["image"][0] == found[slot]["image"][1]).all() for slot in range(6))


def test_adding_a_random_transform_changes_no_other():
    alone = run(T.AddNoise("state", 1))["state"]
    assert (run(T.RandomCrop("image"), T.AddNoise("actions", 1), T.AddNoise("state", 1))["state"] == alone).all()
    assert not np.allclose(run(T.AddNoise("state", 1), T.AddNoise("state", 1))["state"] - alone, alone - BATCH["state"])


@pytest.mark.parametrize("transform", [T.RandomCrop("image", 0.5), T.ColorJitter("image")])
def test_a_clip_gets_one_draw(transform):
    same_rows = BATCH | {"image": BATCH["image"][:1].repeat(6, axis=0)}
    clips = run(transform, batch=same_rows)["image"]
    assert (clips[:, 0] == clips[:, 1]).all() and len({clip.tobytes() for clip in clips}) > 3
    nothing = dataclasses.replace(
        transform,
        **(
            {"min_scale": 1}
            if isinstance(transform, T.RandomCrop)
            else dict.fromkeys(["brightness", "contrast", "saturation", "hue"], 0)
        ),
    )
    assert (run(nothing)["image"] == BATCH["image"]).all()


def test_layout():
    found = run(
        T.Rename({"actions": "act", "image": "cameras/top"}),
        T.PadDimensions("act", 9),
        T.FillCamera("cameras/wrist", "cameras/top"),
        T.FillCamera("cameras/top", "cameras/top"),
        T.Tokenize(lambda text: list(text.encode()), 3, truncate=True),
        T.Select(["act", "cameras", "tokens"]),
    )
    assert_same(
        found,
        {
            "act": np.pad(BATCH["actions"], [(0, 0), (0, 0), (0, 2)]),
            "masks/act": BATCH["masks/actions"],
            "dimension_masks/act": np.tile(np.arange(9) < 7, (6, 1)),
            "cameras": {"top": BATCH["image"], "wrist": 0 * BATCH["image"]},
            "camera_masks/cameras": {"top": np.ones(6, bool), "wrist": np.zeros(6, bool)},
            "tokens": (tokens := np.int32([[97, 0, 0], [98, 98, 0], [97, 0, 0], [0, 0, 0], [99, 99, 99], [98, 98, 0]])),
            "masks/tokens": tokens > 0,
            **OWN,
        },
    )


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (T.Select(["actoins"]), "Did you mean 'actions'"),
        (T.Rename({"state": "actions"}), "two arrays under one key"),
        (T.PadDimensions("actions", 3), "never cuts"),
        (T.Concatenate(["image", "state"], "x"), "cannot join"),
        (lambda batch: {"state": batch["state"][0]}, "PerSample"),
        (lambda batch: None, "must return"),
        (T.PerSample(lambda sample: {"x": np.zeros(len(sample["prompt"]))}), "differ in keys or shapes"),
    ],
)
def test_misuse_is_explained(transform, message):
    with pytest.raises(gr.ConfigError, match=message):
        run(transform)


def test_origins_survive_a_users_function():
    rows = take(
        rows_config([9], shuffle=False, batch_size=2, transforms=(lambda batch: {"twice": 2 * batch["row"]},)), 1
    )
    assert {key: value.tolist() for key, value in rows.items()} == {
        "twice": [0, 2],
        "origin/step": [0, 1],
        "origin/episode": [0, 0],
        "origin/dataset": [0, 0],
        "valid": [True, True],
    }


def test_delta_actions_and_their_inverse():
    delta = run(T.DeltaActions([True, False, True]))
    expected = BATCH["actions"] - (BATCH["state"] * [1, 0, 1, 0, 0, 0, 0])[:, None]
    np.testing.assert_allclose(delta["actions"], expected)
    np.testing.assert_allclose(
        run(T.AbsoluteActions([True, False, True]), batch=BATCH | {"actions": delta["actions"]})["actions"],
        BATCH["actions"],
    )


@pytest.mark.parametrize("representation", ["relative", "absolute", "rel", "delta"])
def test_poses_against_scipy_and_back(representation):
    encoded = run(T.RelativePoses("actions", "state", representation))
    for poses, base, found in zip(BATCH["actions"], BATCH["state"], encoded["actions"], strict=True):
        bases = {"delta": np.vstack([base, poses[:-1]]), "absolute": np.zeros((4, 7))}.get(
            representation, np.tile(base, (4, 1))
        )
        turn, frame, shift = (
            Rotation.from_rotvec(poses[:, 3:6]),
            Rotation.from_rotvec(bases[:, 3:6]),
            poses[:, :3] - bases[:, :3],
        )
        shift, turn = (
            (frame.inv().apply(shift), frame.inv() * turn)
            if representation == "relative"
            else (shift, turn * frame.inv())
        )
        np.testing.assert_allclose(
            found, np.hstack([shift, turn.as_matrix()[:, :2].reshape(4, 6), poses[:, 6:]]), atol=1e-6
        )
    decoded = run(T.AbsolutePoses("actions", "state", representation), batch=BATCH | {"actions": encoded["actions"]})[
        "actions"
    ].reshape(-1, 7)
    expected = BATCH["actions"].reshape(-1, 7).copy()
    expected[:, 3:6] = Rotation.from_rotvec(expected[:, 3:6]).as_rotvec()
    np.testing.assert_allclose(decoded, expected, atol=1e-5)


def test_every_agent_action_survives_the_round_trip():
    buttons = np.arange(8641)[:, None]
    agent = {"agent_action": {"buttons": buttons, "camera": np.where(buttons % 2, 7, 60)}}
    assert_same(
        T.AgentActions().map({"env_action": T.EnvActions().map(agent)["env_action"]})["agent_action"],
        agent["agent_action"],
    )


def test_minestudios_own_action_mapping(shared):
    expected = nest(dict(np.load(shared / "reference/minestudio/action_mapping.expected.npz")))
    assert_same(T.AgentActions().map({"env_action": expected["env_action"]})["agent_action"], expected["agent_action"])
    decoded = T.EnvActions().map({"agent_action": expected["agent_action"]})["env_action"]
    assert decoded.keys() == expected["decoded"].keys()
    for key, value in decoded.items():
        np.testing.assert_allclose(value, expected["decoded"][key], atol=1e-12)


@pytest.mark.parametrize("shape", [(0,), (7,), (20_000,), (150, 160, 3)])
def test_noise_is_the_same_draw_however_it_is_cut_into_tasks(shape):
    values = rng.integers(256, size=(5, *shape), dtype="u1")
    keys = keys_at(3, np.arange(5))
    pairs = keys.uniform("noise", (*shape, 2))
    normal = np.sqrt(-2 * np.log1p(-pairs[..., 0])) * np.cos(2 * np.pi * pairs[..., 1])
    assert_same(T.AddNoise("x", 2).apply({"x": values}, keys), {"x": (values + 2 * normal).astype("f4")})


def test_noise_on_images_takes_little_more_memory_than_its_result():
    batch = {"image": np.zeros((8, 224, 224, 3), "u1")}
    tracemalloc.start()
    try:
        noisy = T.AddNoise("image", 1).apply(batch, keys_at(0, np.arange(8)))["image"]
        assert tracemalloc.get_traced_memory()[1] < 2 * noisy.nbytes
    finally:
        tracemalloc.stop()


def test_a_function_of_a_sample_may_change_swap_and_repeat_what_it_is_given():
    def change(sample):
        sample["a"] += 1
        b = sample["b"] if sample["step"] else sample["b"][::-1]
        return {"a": sample["a"], "again": sample["a"], "b": b, "step": sample["step"] or 0.5, "absent": None}

    a = np.arange(6).reshape(3, 2)
    batch = {"a": a.copy(), "b": a.copy(), "step": np.arange(3)}
    found = T.PerSample(change).apply(batch)
    b = np.array([[1, 0], [2, 3], [4, 5]])
    assert_same(found, {"a": a + 1, "again": a + 1, "b": b, "step": np.array([0.5, 1, 2])})
    assert (batch["a"] == a).all() and not np.shares_memory(found["a"], found["again"])
    with pytest.raises(gr.ConfigError, match="only some have 'late'"):
        T.PerSample(lambda sample: {"late": sample["step"] or None}).apply(batch)
