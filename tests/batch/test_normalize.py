import dataclasses
import json
import pickle

import numpy as np
import pytest

import grain_robot as gr
from tests.support import Numbers, edit_json, having, older_state

T = gr.transforms
METHODS = ["z_score", "quantile", "min_max"]
NOISE = np.random.default_rng(0).normal(size=40_000)


def config_of(columns, window=0):
    values = np.stack(columns, axis=1)
    return gr.configs.chunks(Numbers([len(values)], x=values), {"x": window})


def stats_of(*columns, **options):
    return gr.compute_stats(config_of(columns), ["x"], **options)


def scaled(transform, *rows):
    return transform.map({"x": np.array(rows, float)})["x"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("zero_constant", [False, True])
@pytest.mark.parametrize(("every", "noise"), [(200, 0), (200, 1e-3), (40_000, 0), (5000, 1e-6)])
def test_a_rarely_used_gripper_is_neither_blown_up_nor_erased(method, zero_constant, every, noise):
    stats = stats_of((np.arange(len(NOISE)) % every == 0) + noise * NOISE)
    normal = scaled(T.Normalize(stats, method, zero_constant=zero_constant), [0], [1])
    assert np.abs(normal).max() < 100 and normal[1] - normal[0] > 1
    restored = scaled(T.Unnormalize(stats, method, zero_constant=zero_constant), *normal)
    np.testing.assert_allclose(restored, [[0], [1]], atol=1e-9)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("noise", [0, 1e-6])
def test_a_joint_that_never_moved_has_a_scale_of_one(method, noise, caplog):
    stats = stats_of(0.5 + noise * NOISE)
    np.testing.assert_allclose(scaled(T.Normalize(stats, method), [0.5], [0.502]), [[0], [0.002]], atol=1e-6)
    assert not scaled(T.Normalize(stats, method, zero_constant=True), [0.502]).any()
    assert not caplog.text


@pytest.mark.parametrize("method", METHODS)
def test_dimensions_that_move_keep_openpis_formula_despite_a_glitch(method):
    glitch = np.arange(len(NOISE)) == 7
    columns = NOISE, 1e-3 * NOISE, NOISE + 1e5 * glitch, 0.02 * NOISE + 6.28 * glitch
    ours, openpis = (T.Normalize(stats_of(*columns, rule=rule), method) for rule in ("guarded", "openpi"))
    assert (scaled(ours, [1] * 4) == scaled(openpis, [1] * 4)).all()


def test_the_rule_lasts_through_files_and_pickles(tmp_path):
    entry = {"mean": [0.5], "std": [0.0], "q01": [0.5], "q99": [0.5]}
    (tmp_path / "norm_stats.json").write_text(json.dumps({"norm_stats": {"x": entry}}))
    without_rule = gr.Stats(mean=np.array([0.5]), std=np.zeros(1))
    del vars(without_rule)["rule"]
    cases = [(gr.load_stats(tmp_path), 2000), (pickle.loads(pickle.dumps({"x": without_rule})), 2000)]
    for stats, expected in [*cases, (stats_of(np.full(9, 0.5)), 0.002)]:
        gr.save_stats(stats, tmp_path / "again.json")
        for same in (stats, gr.load_stats(tmp_path / "again.json"), pickle.loads(pickle.dumps(stats))):
            assert scaled(T.Normalize(same), [0.502]).item() == pytest.approx(expected)


def test_numbers_saved_as_text_are_read_and_other_text_is_named(tmp_path):
    stats, file = stats_of(NOISE), tmp_path / "norm_stats.json"
    gr.save_stats(stats, file)
    file.write_text(json.dumps(json.loads(file.read_text(), parse_int=str, parse_float=str)))
    loaded = gr.load_stats(file)["x"]
    assert (loaded.count, loaded.std) == (len(NOISE), stats["x"].std)
    edit_json(file, lambda content: content["norm_stats"]["x"].update(std=["0,5"]))
    with pytest.raises(gr.DatasetError, match="the std of 'x' must be numbers"):
        gr.load_stats(file)


@pytest.mark.parametrize("kind", [T.Normalize, T.Unnormalize])
@pytest.mark.parametrize("rule", ["guarded", "openpi"])
def test_statistics_are_cut_only_where_they_describe_padding(kind, rule):
    assert scaled(kind(stats_of(NOISE, NOISE, 0 * NOISE, rule=rule)), [1, 1]).shape == (1, 2)
    for third in (NOISE, 0 * NOISE + 1):
        with pytest.raises(gr.ConfigError, match="'x' has 2 dimensions, and its statistics 3"):
            scaled(kind(stats_of(NOISE, NOISE, third, rule=rule)), [1, 1])


def test_neither_time_nor_real_dimensions_pass_for_padding():
    stats = stats_of(NOISE, NOISE)
    with pytest.raises(gr.ConfigError, match="'row' has 1 dimension, and its statistics 2"):
        gr.make_loader(
            having(gr.configs.chunks(Numbers([9]), {"row": [0, 1]}), transforms=T.Normalize({"row": stats["x"]}))
        )
    config = having(config_of([NOISE] * 3), transforms=(T.PadDimensions("x", 8), T.Normalize(stats)))
    with pytest.raises(gr.ConfigError, match="'x' has 8 dimensions, and its statistics 2"):
        gr.make_loader(config).batch(0)


@pytest.mark.parametrize(
    ("columns", "window", "options", "differs"),
    [
        ([NOISE[:99]], 0, {}, False),
        ([NOISE[:99]], range(4), {}, True),
        ([NOISE[:99]], range(4), {"padding": False}, False),
        ([NOISE[:99]], range(4), {"padding": True}, False),
        ([NOISE[:99], np.ones(99)], 0, {}, True),
        ([NOISE[:99], np.ones(99)], range(4), {"rule": "openpi"}, False),
    ],
)
def test_an_older_state_goes_on_only_if_its_numbers_are_the_same(columns, window, options, differs, tmp_path):
    config = config_of(columns, window)
    stats = gr.compute_stats(config, ["x"], **options)
    gr.save_stats(stats, tmp_path)
    for same in (stats, gr.load_stats(tmp_path), {"x": dataclasses.replace(stats["x"])}):
        config.transforms = (T.Normalize(same),)
        with iter(gr.make_loader(config)) as it:
            if differs:
                with pytest.raises(gr.StateError, match="(?s)Normalising 'x' has changed.*rule='openpi'"):
                    it.set_state(older_state(config))
            else:
                it.set_state(older_state(config))


def test_a_rarely_used_gripper_is_not_blown_up_in_large_units_either():
    gripper = 100.0 * (np.arange(2000) % 200 == 0) + np.random.default_rng(0).normal(0, 0.02, 2000)
    config = gr.configs.chunks(Numbers([2000], gripper=gripper[:, None]), {"gripper": 0})
    normalised = T.Normalize(gr.compute_stats(config, ["gripper"]), "quantile").map({"gripper": gripper[:, None]})
    assert 0.9 < normalised["gripper"].max() < 1.1


@pytest.mark.parametrize(("method", "centre", "scale"), [("z_score", 2, 4), ("quantile", 2, 1), ("MIN_MAX", 4, 4)])
def test_normalising_and_its_inverse(method, centre, scale):
    ones = np.ones(7)
    stats = {"state": gr.Stats(mean=2 * ones, std=4 * ones, min=0 * ones, max=8 * ones, q01=ones, q99=3 * ones)}
    state = NOISE[:42].reshape(6, 7)
    masks = {"state": [True] * 6 + [False]}
    normal = T.Normalize(stats, method, masks).map({"state": state})
    np.testing.assert_allclose(normal["state"][:, :6], (state[:, :6] - centre) / scale, atol=1e-5)
    assert (normal["state"][:, 6] == state[:, 6]).all()
    padded = T.PadDimensions("state", 9).map(normal)
    restored = T.Unnormalize(stats | {"other": stats["state"]}, method, masks).map(padded)["state"]
    np.testing.assert_allclose(restored, np.pad(state, [(0, 0), (0, 2)]), atol=1e-12)


def test_a_nearly_constant_dimension_warns_unless_masked(caplog):
    stats = {"state": gr.Stats(mean=np.zeros(2), std=np.array([1, 1e-7]), rule="openpi")}
    T.Normalize(stats, masks={"state": [True, False]})
    assert not caplog.text
    T.Normalize(stats)
    assert "'state' is nearly constant in dimensions [1]" in caplog.text
    with pytest.raises(gr.ConfigError, match="q01"):
        T.Normalize(stats, "quantile")


def test_constant_dimensions_can_be_made_zero_with_one_warning(caplog):
    stats = {"state": gr.Stats(mean=np.array([1, 5.0]), std=np.array([2, 0.0]), rule="openpi")}
    scalers = [kind(stats, zero_constant=True) for kind in (T.Normalize, T.Normalize, T.Unnormalize)]
    assert caplog.text.count("nearly constant") == 1
    np.testing.assert_allclose(scalers[0].map({"state": np.array([[3, 5.1]])})["state"], [[1, 0]], atol=1e-5)
    np.testing.assert_allclose(scalers[2].map({"state": np.array([[1, 0.3]])})["state"], [[3, 5]], atol=1e-5)
