import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grain_robot as gr
from tests.support import PRESETS, Numbers, edit_json, everything, having, older_state, restored


def assert_describes(stats, values):
    rows = values.reshape(-1, values.shape[-1]).astype(np.float64)
    assert stats.count == len(rows) and (stats.min == rows.min(0)).all() and (stats.max == rows.max(0)).all()
    np.testing.assert_allclose([stats.mean, stats.std], [rows.mean(0), rows.std(0)], atol=1e-9, rtol=0)
    bound = np.minimum(np.ptp(rows, axis=0), 20 * rows.std(0)) / 8192 + 1e-9
    assert (np.abs([stats.q01, stats.q99] - np.quantile(rows, [0.01, 0.99], axis=0)) <= bound).all()


@given(st.sampled_from([1, 2, 3, 50, 101, 20_000]), st.integers(0, 99))
def test_they_equal_numpys(count, seed):
    rng = np.random.default_rng(seed)
    columns = [
        10_000 + rng.normal(size=count),
        rng.standard_cauchy(count),
        rng.random(count) < 0.3,
        np.full(count, 0.1),
    ]
    values = np.stack(columns, axis=1).astype("f4")
    assert_describes(gr.compute_stats(gr.configs.chunks(Numbers([count], x=values), {"x": 0}), ["x"])["x"], values)


def test_they_describe_what_the_model_sees(data):
    delta = gr.transforms.DeltaActions([True] * 7, state="observation/joint_position")
    config = having(PRESETS["droid"](data), transforms=(delta, gr.transforms.RandomCrop("observation/image")))
    assert_describes(gr.compute_stats(config, "actions", padding=True)["actions"], everything(config)["actions"])
    scalars = gr.configs.chunks(Numbers([5]), {"row": [0, 1]})
    assert_describes(gr.compute_stats(scalars, ["row"])["row"], np.array([0, 1, 1, 2, 2, 3, 3, 4, 4])[:, None])


def test_no_image_is_read(data, copy):
    root = copy(data.lerobot)
    shutil.rmtree(root / "videos")
    config = having(PRESETS["lerobot"](data), path=root, transforms=(gr.transforms.PerSample(dict),))
    whole = everything(PRESETS["lerobot"](data))
    assert_describes(gr.compute_stats(config, ["action"])["action"], whole["action"][~whole["action_is_pad"]])


def test_a_mixture_by_weight_or_by_dataset(caplog):
    values = np.linspace(0, 1, 1000)[:, None], np.full((10, 1), 5.0)
    config = gr.configs.mix([gr.configs.chunks(Numbers([len(x)], x=x), {"x": 0}) for x in values], [1, 3])
    stats, pooled = gr.compute_stats(config, ["x"])["x"], np.concatenate([values[0], np.full((3000, 1), 5.0)])
    np.testing.assert_allclose([stats.mean, stats.std], [pooled.mean(0), pooled.std(0)], atol=1e-9)
    np.testing.assert_allclose([stats.q01, stats.q99], [[0.04], [5]], atol=0.005)
    assert_describes(gr.compute_stats(config, ["x"], dataset=1)["x"], values[1])
    assert not caplog.text
    gr.compute_stats(config, ["x"], dataset=1, rule="openpi")
    assert "nearly constant" in caplog.text


@pytest.mark.parametrize(("key", "message"), [("x", "episode 1, step 0"), ("image", "an image"), ("y", "Unknown key")])
def test_what_has_no_statistics_is_named(key, message):
    with pytest.raises(gr.Error, match=message):
        gr.compute_stats(gr.configs.chunks(Numbers([1, 1], x=[0, np.nan]), {"x": 0, "image": 0}), [key])


def test_the_file(data, tmp_path):
    stats = gr.compute_stats(gr.configs.droid(data.droid), ["actions"])
    gr.save_stats(stats, tmp_path / "assets/droid/")
    file = tmp_path / "assets/droid/norm_stats.json"
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-16"))
    for name, value in vars(gr.load_stats(file.parent)["actions"]).items():
        assert np.array_equal(value, getattr(stats["actions"], name))
    edit_json(file, lambda content: content["norm_stats"]["actions"]["std"].pop())
    with pytest.raises(gr.DatasetError, match="norm_stats.json: 'actions'"):
        gr.load_stats(file)
    edit_json(file, lambda content: content.update(version=4))
    with pytest.raises(gr.DatasetError, match="Upgrade"):
        gr.load_stats(file)


@pytest.mark.parametrize("name", ["pi05_libero", "pi0_aloha_robotwin"])
def test_openpis_own_files(shared, name):
    stats = gr.load_stats(shared / "real/openpi" / name)
    batch = {key: np.stack([each.q01, each.q99]) for key, each in stats.items()}
    for normal in gr.transforms.Normalize(stats, "quantile").map(batch).values():
        np.testing.assert_allclose(normal.T, np.tile([-1, 1], (normal.shape[1], 1)), atol=1e-3)


def with_a_target():
    config = gr.configs.chunks(Numbers([3], action=np.arange(3.0)[:, None]), {"action": range(3)})
    return having(config, transforms=(lambda batch: {**batch, "target": 2 * batch["action"]},))


def test_a_window_that_a_function_makes_leaves_padding_out_whatever_its_name():
    assert_describes(gr.compute_stats(with_a_target(), ["target"])["target"], np.array([[0, 2, 4, 2, 4, 4]]).T)


def test_an_older_run_that_counted_the_padding_of_such_a_window_goes_on_only_by_its_rule():
    def normalized(rule):
        config = with_a_target()
        stats = gr.compute_stats(config, ["target"], padding=False, rule=rule)
        config.transforms += (gr.transforms.Normalize(stats),)
        return config, stats["target"].count

    earlier, count = normalized("openpi")
    assert count == 9
    restored(earlier, older_state(earlier))
    with pytest.raises(gr.StateError, match="guarded_statistics"):
        restored(normalized("guarded")[0], older_state(earlier))


def test_padded_steps_are_left_out(data):
    values = np.arange(7.0)[:, None]
    config = gr.configs.chunks(Numbers([3, 4], x=values), {"x": range(-1, 3)})
    real = [step for steps in ([0, 1, 2], [3, 4, 5, 6]) for at in steps for step in steps if -1 <= step - at < 3]
    assert_describes(gr.compute_stats(config, ["x"])["x"], values[real])
    assert gr.compute_stats(config, ["x"], padding=True)["x"].count == 28
    assert gr.compute_stats(config, ["x"], rule="openpi")["x"].count == 28
    assert gr.compute_stats(config, ["x"], rule="openpi", padding=False)["x"].count == len(real)
    config.transforms = (lambda batch: {**batch, "doubled": 2 * batch["x"]},)
    assert_describes(gr.compute_stats(config, ["doubled"])["doubled"], 2 * values[real])
    config = gr.configs.lerobot(data.lerobot, {"action": [0, 0.1]}, fields=[])  # Its masks are True on padding.
    assert gr.compute_stats(config, ["action"])["action"].count == 2 * 63 - 5
    config = gr.configs.open_x(data.open_x, "toto", 2, 2, corrected=True)  # Its actions have two time axes.
    assert gr.compute_stats(config, ["action"], padding=False)["action"].count == 4 * 15 - 3 * 3
    with pytest.raises(gr.DatasetError, match="only padding in 'x'"):
        gr.compute_stats(gr.configs.chunks(Numbers([2], x=values), {"x": [5]}), ["x"], padding=False)


def test_a_count_from_numpy_is_saved(tmp_path):
    gr.save_stats({"a": gr.Stats(mean=np.zeros(1), std=np.ones(1), count=np.ones(5, bool).sum())}, tmp_path)
    assert gr.load_stats(tmp_path)["a"].count == 5


def two_robots():
    """Joints near 10, of which one robot has 2 and the other 3, padded to 4."""
    values = [10 + np.random.default_rng(width).normal(size=(50, width)) for width in (2, 3)]
    members = [gr.configs.chunks(Numbers([50], x=own), {"x": [0]}) for own in values]
    for member in members:
        member.transforms = (gr.transforms.PadDimensions("x", 4),)
    return gr.configs.mix(members, [1, 1]), values


@pytest.mark.parametrize("padding", [None, True])
def test_each_dimension_describes_the_robots_that_have_it(padding):
    config, (narrow, wide) = two_robots()
    stats = gr.compute_stats(config, ["x"], padding=padding)["x"]
    columns = [*np.concatenate([narrow, wide[:, :2]]).T, wide[:, 2], np.zeros(1)]
    for dimension, column in enumerate(columns):
        found = [getattr(stats, name)[dimension] for name in ("mean", "std", "min", "max", "q01", "q99")]
        expected = [column.mean(), column.std(), column.min(), column.max(), *np.quantile(column, [0.01, 0.99])]
        np.testing.assert_allclose(found, expected, atol=1e-3)
    assert gr.compute_stats(config, ["x"], rule="openpi")["x"].mean[2] == pytest.approx(wide[:, 2].mean() / 2)


@pytest.mark.parametrize("method", ["z_score", "quantile", "min_max"])
def test_padded_dimensions_stay_zero_and_each_robot_gets_its_actions_back(method):
    config, values = two_robots()
    config.transforms = (gr.transforms.Normalize(gr.compute_stats(config, ["x"]), method),)
    batch = gr.make_loader(config).batch(0)
    assert not batch["x"][:, 0][~batch["dimension_masks"]["x"]].any() and np.abs(batch["x"]).max() < 5
    for slot in range(6):
        dataset, step = batch["origin"]["dataset"][slot], batch["origin"]["step"][slot]
        command = gr.serving(config, int(dataset), actions=["x"]).outputs({"x": batch["x"][slot]}, {})
        np.testing.assert_allclose(command["x"][0], values[dataset][step])


def test_a_mask_of_single_values_applies_even_to_nans():
    class Gaps(gr.recipes.Reader):
        def bind(self, anchors, source):
            mask = gr.recipes.Mask("lost", "dimension", true_is_pad=True)
            numbers, flags = (gr.sources.Field((2,), dtype) for dtype in (np.float64, bool))
            return self, {"x": gr.recipes.KeySpec(numbers, 2, (mask,)), "lost": gr.recipes.KeySpec(flags, 2)}

        def read(self, plan):
            values = np.tile([[1, np.nan], [3, 5]], (len(plan.steps), 1, 1))
            return {"x": values, "lost": np.isnan(values)}

    config = gr.configs.custom(Numbers([4]), gr.recipes.Recipe(readers=[Gaps()]))
    stats = gr.compute_stats(config, ["x"])["x"]
    assert (stats.mean.tolist(), stats.std.tolist(), stats.q01.tolist()) == ([2, 5], [1, 0], [1, 5])


@pytest.mark.parametrize(
    "function",
    [
        lambda image: image.mean((1, 2)),
        lambda image: (image > 100).all((1, 2)),
        lambda image: image[:, 0, 0] / image[:, 1, 1].clip(1),
    ],
)
def test_a_key_made_from_pixels_describes_the_real_ones(function):
    source = Numbers([200])
    config = gr.configs.chunks(source, {"image": 0, "row": 0})
    config.transforms = (lambda batch: {**batch, "seen": function(batch["image"]).astype(float)},)
    gr.compute_stats(config, ["row"])
    assert not source.pictures_read
    assert_describes(gr.compute_stats(config, ["seen"])["seen"], everything(config)["seen"])
