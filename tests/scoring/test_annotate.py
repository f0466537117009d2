import concurrent.futures as futures
import contextlib
import shutil

import hypothesis
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import grain_robot as gr
from grain_robot import recipes as R
from grain_robot import transforms as T
from grain_robot.sources.annotations.manifest import columns_of, digest_of
from tests.scoring.support import LENGTHS, Model, assert_right, config, contents, joining, outputs, source
from tests.support import PRESETS, Numbers, everything, flip, having

ALL = list(range(sum(LENGTHS)))


def stopped(folder, calls, given=None, **hosts):
    model = Model(calls)
    with pytest.raises(KeyboardInterrupt):
        gr.annotate(given or config(), model, folder, **hosts)
    return model


def test_every_anchor_comes_once_in_order_with_progress(tmp_path, capsys):
    model = Model()
    gr.annotate(config(batch_size=5), model, tmp_path / "out")
    assert model.rows == assert_right(tmp_path / "out") == ALL
    assert "Annotating: 100%" in capsys.readouterr().err
    assert columns_of(tmp_path / "out") == ["caption", "latent", "score"]


def test_a_sampler_a_mixture_and_a_dataset_listed_twice_change_nothing(tmp_path):
    other = source([3, 4], 100)
    weighted = config(recipe=R.Recipe(sampler=R.Weighted("row")))
    model = Model()
    gr.annotate(gr.configs.mix([weighted, config(other), config()], [1, 9, 1]), model, tmp_path / "out")
    assert model.rows == ALL + list(range(100, 107))
    assert_right(tmp_path / "out", [other, source(), other])


def test_episodes_that_differ_under_one_id_are_refused(tmp_path):
    class Darker(Numbers):
        def read(self, field, rows):
            return super().read(field, rows) // (2 if field == "image" else 1)

    with pytest.raises(gr.ConfigError, match="same lasting id"):
        gr.annotate(config([source(), Darker(LENGTHS)]), Model(), tmp_path / "out")


@pytest.mark.parametrize("name", ["droid", "diffusion_policy", "minestudio_events", "rewind", "lerobot", "concat"])
def test_presets_get_a_row_at_each_of_their_anchors(data, tmp_path, name):
    given = PRESETS[name](data)
    seen = []

    def steps(batch):
        origin = batch["origin"]
        seen.extend(zip(*(origin[key][batch["valid"]] for key in ("dataset", "episode", "step")), strict=True))
        return {"own_step": origin["step"]}

    gr.annotate(given, steps, tmp_path / "out")
    assert len(seen) == len(set(seen)) > 0
    first = given.configs[0] if name == "concat" else given
    reading = gr.configs.chunks(gr.open_source(first.path, first.get("split")), {"own_step": 0})
    found = everything(reading, derived=[T.Join(tmp_path / "out", fill=-1)])
    has_row = found["own_step"] >= 0
    assert has_row.any() and (found["own_step"] == found["origin/step"])[has_row].all()


@hypothesis.settings(max_examples=12)
@hypothesis.given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 6), st.integers(0, 4)), max_size=3), st.data())
def test_it_goes_on_with_any_hosts_and_batch_sizes_to_the_same_content(tmp_path_factory, attempts, data):
    root = tmp_path_factory.mktemp("resumed")
    gr.annotate(config(), Model(), root / "whole")
    computed = []
    for hosts, batch_size, calls in [*attempts, (data.draw(st.integers(1, 3)), 4, None)]:
        for host in data.draw(st.permutations(range(hosts))):
            model = Model(calls)
            with contextlib.suppress(KeyboardInterrupt):
                gr.annotate(config(batch_size=batch_size), model, root / "out", host, hosts)
            if computed and model.seen:
                assert set(model.seen.pop(0)) <= set(computed)
            computed += model.rows
    assert sorted(computed) == assert_right(root / "out") == ALL
    assert digest_of(root / "out") == digest_of(root / "whole")


@pytest.mark.parametrize("count", [3, 5])
def test_hosts_work_at_once_even_if_some_have_nothing_to_do(tmp_path, count):
    dataset = source(LENGTHS if count == 3 else [2])
    with futures.ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda host: gr.annotate(config(dataset), Model(), tmp_path / "out", host, count), range(count)))
    assert assert_right(tmp_path / "out", dataset) == list(range(len(dataset)))


def test_an_unfinished_or_missing_folder_has_no_digest_and_cannot_be_joined(tmp_path):
    gr.annotate(config(), Model(), tmp_path / "out", host_index=1, host_count=2)
    for folder, message in [(tmp_path / "out", "is unfinished"), (tmp_path / "no", "is missing"), (tmp_path, "not a")]:
        for use in (digest_of, columns_of, assert_right):
            with pytest.raises(gr.DatasetError, match=message):
                use(folder)


def test_the_digest_follows_the_content_and_not_the_path(tmp_path):
    for name, sign in {"a": 1.0, "b": -1.0}.items():
        gr.annotate(config(), lambda batch: {"x": np.ones((4, 2)) * sign}, tmp_path / name)  # noqa: B023
    shutil.copytree(tmp_path / "a", tmp_path / "c")
    assert digest_of(tmp_path / "a") == digest_of(tmp_path / "c") != digest_of(tmp_path / "b")


OTHER_MODELS = {
    "its 'score' differs": lambda own: own | {"score": own["score"] * np.float32(1.001)},
    "its 'caption' differs": lambda own: own | {"caption": own["caption"] + "."},
    "its 'latent' differs": lambda own: own | {"latent": own["latent"][:, ::-1]},
    "now gives.*float64": lambda own: own | {"score": own["score"].astype(float)},
}


@pytest.mark.parametrize("is_finished", [False, True])
def test_another_model_or_config_is_refused_and_changes_nothing(tmp_path, is_finished):
    folder = tmp_path / "out"
    gr.annotate(config(), Model(), folder) if is_finished else stopped(folder, 3)
    before = contents(folder)
    for message, change in OTHER_MODELS.items():
        with pytest.raises(gr.ConfigError, match=message):
            gr.annotate(config(), lambda batch: change(outputs(batch["row"])), folder)  # noqa: B023
    for other in (config(source(offset=1)), config(filters=[T.Trim(end=1)]), config(episodes=[0, 1])):
        with pytest.raises(gr.ConfigError, match="other data or other anchors"):
            gr.annotate(other, Model(), folder)
    if is_finished:
        gr.annotate(config(), Model(calls=1), folder, 1, 2)
    assert contents(folder) == before


def test_rounding_and_nan_do_not_make_a_model_another(tmp_path):
    def model(factor):
        return lambda batch: {"x": np.where(batch["row"] == 1, np.nan, batch["row"] * factor).astype(np.float32)}

    gr.annotate(config(), model(1), tmp_path / "out", 0, 2)
    gr.annotate(config(), model(1 + 3e-7), tmp_path / "out", 1, 2)
    assert columns_of(tmp_path / "out") == ["x"]


def test_it_goes_on_with_the_episodes_that_it_began_with(tmp_path, caplog):
    stopped(tmp_path / "out", 2)
    gr.annotate(config(source([*LENGTHS, 6])), Model(), tmp_path / "out")
    assert "1 episodes have come since" in caplog.text and assert_right(tmp_path / "out") == ALL


def test_rows_that_a_crash_has_spoilt_are_computed_again(tmp_path):
    stopped(tmp_path / "out", 5)
    flip(next((tmp_path / "out").rglob("part-*.1")), 9 * 12)
    log = next((tmp_path / "out").rglob("part-*.log"))
    log.write_bytes(log.read_bytes()[:-45] + bytes(200))
    model = Model()
    gr.annotate(config(), model, tmp_path / "out")
    assert model.rows == [0, 1, 2, 3, 9, *ALL[19:]] and assert_right(tmp_path / "out") == ALL


def test_damaged_samples_that_the_config_passes_over_stay_damaged(tmp_path):
    class Damaged(Numbers):
        def read(self, field, rows):
            if field == "image" and 3 in rows:
                raise gr.DamagedRowError("file", "it is broken", field, 3, 0, 3)
            return super().read(field, rows)

    given = gr.configs.chunks(Damaged(LENGTHS), {"row": 0, "image": 0})
    with pytest.raises(gr.DamagedRowError):
        gr.annotate(given, Model(), tmp_path / "out")
    masking = R.Recipe(on_damage="mask", max_damage=1)
    gr.annotate(having(given, recipe=masking), Model(), tmp_path / "out")
    with pytest.raises(gr.DamagedRowError, match="step 3: the sample was damaged"):
        assert_right(tmp_path / "out")
    assert assert_right(tmp_path / "out", recipe=masking) == ALL[:3] + ALL[4:]
    assert everything(joining(tmp_path / "out", fill=-1))["score"][2:5].tolist() == [0.5, -1, 1]


def test_jax_arrays_lists_and_nested_dicts_are_stored(tmp_path):
    def model(batch):
        rows = batch["row"]
        words = [[str(row), "b"] for row in rows]
        return {"a": {"half": jnp.asarray(rows, jnp.bfloat16), "odd": rows % 2 == 1}, "words": words}

    gr.annotate(config(), model, tmp_path / "out")
    found = everything(joining(tmp_path / "out", windows={"a/half": 0, "a/odd": 0, "words": 0}))
    assert found["a/half"].dtype == jnp.bfloat16 and found["a/half"].tolist() == ALL
    assert found["a/odd"][:2].tolist() == [False, True] and found["words"][11].tolist() == ["11", "b"]


def test_tensors_come_back_as_tensors(tmp_path):
    torch = pytest.importorskip("torch")

    def model(batch):
        rows = torch.tensor(batch["row"], dtype=torch.float32, requires_grad=True)
        return {"half": torch.stack([rows, -rows]).bfloat16().T, "full": rows * 2}

    gr.annotate(config(), model, tmp_path / "out")
    reading = joining(tmp_path / "out", windows={"half": [0, 1], "full": 0}, shuffle=False, batch_size=2)
    batch = next(iter(gr.integrations.torch.make_loader(reading)))
    assert batch["half"].dtype == torch.bfloat16 and batch["half"][1].tolist() == [[1, -1], [2, -2]]
    assert batch["full"].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (np.zeros(4), "must return a dict"),
        ({}, "must return a dict"),
        ({"x": np.zeros(3)}, r"'x' the shape \(3,\) for a batch of 4"),
        ({"x": 1.0}, r"'x' the shape \(\)"),
        ({"x": np.zeros((4, 0))}, "'x' the shape"),
        ({"x": [[1], [1, 2], [], []]}, "cannot store 'x'"),
        ({"x": [None] * 4}, "cannot store 'x'"),
        ({"x": np.zeros(4, complex)}, "cannot store 'x'"),
    ],
)
def test_outputs_that_cannot_be_stored_are_refused_before_anything_is_written(tmp_path, result, message):
    with pytest.raises(gr.ConfigError, match=message):
        gr.annotate(config(), lambda batch: result, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_outputs_that_change_their_shape_are_refused(tmp_path):
    with pytest.raises(gr.ConfigError, match=r"float64\[1\], and the function now gives 'x' as array float64\[5\]"):
        gr.annotate(config(), lambda batch: {"x": np.zeros((4, 1 + batch["row"][0]))}, tmp_path / "out")


def test_it_writes_only_into_a_folder_of_its_own(data, tmp_path):
    (tmp_path / ".DS_Store").touch()
    (tmp_path / "notes.txt").touch()
    with pytest.raises(gr.ConfigError, match=r"holds notes\.txt"):
        gr.annotate(config(), Model(), tmp_path)
    with pytest.raises(gr.DatasetError, match="Cannot write"):
        gr.annotate(config(), Model(), tmp_path / "notes.txt")
    with pytest.raises(gr.ConfigError, match="lies in the dataset"):
        gr.annotate(gr.configs.chunks(data.lerobot, {"action": 0}), Model(), data.lerobot / "scores")
    with pytest.raises(gr.ConfigError, match="host_index is 2"):
        gr.annotate(config(), Model(), tmp_path, 2, 2)
    (tmp_path / "notes.txt").unlink()
    gr.annotate(config(), Model(), tmp_path)
    assert assert_right(tmp_path) == ALL


def add_rows(store, rows):
    with gr.EpisodeWriter(store) as writer:
        writer.add({"row": np.array(rows)})
    return store


def test_a_store_that_a_mixture_waits_for_gets_no_rows(tmp_path):
    gr.EpisodeWriter(tmp_path / "empty")
    model = Model()
    gr.annotate(gr.configs.mix([config(tmp_path / "empty"), config()], [1, 1]), model, tmp_path / "out")
    assert model.rows == assert_right(tmp_path / "out") == ALL


def test_a_host_takes_the_episodes_of_one_that_opened_later_and_began_the_folder_first(tmp_path):
    store = add_rows(tmp_path / "store", range(5))

    def slow_model(batch):
        if not (tmp_path / "out").exists():
            gr.annotate(config(add_rows(store, range(5, 9))), Model(), tmp_path / "out", 1, 2)
        return outputs(batch["row"])

    gr.annotate(config(store), slow_model, tmp_path / "out", 0, 2)
    assert assert_right(tmp_path / "out", store) == list(range(9))
