import json
import os
import pickle

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import grain_robot as gr
from tests.support import Numbers, assert_same, assert_same_source, edit_json, everything, having, take
from tests.writers.lerobot import VIDEO, write_lerobot


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """Five recordings of one robot, in three formats."""
    root = tmp_path_factory.mktemp("days")
    paths = [write_lerobot(root / f"day {n}", [17 + n, 3, 20][: 1 + n % 3], ("v3.0", "v2.1")[n % 2]) for n in range(4)]
    gr.convert(paths[2], root / "store", num_workers=1)
    return [*paths, root / "store"]


@hypothesis.given(st.lists(st.integers(0, 10**6), max_size=12), st.sampled_from(["action", "task", VIDEO]))
def test_any_rows_are_those_of_the_datasets_one_after_another(days, wholes, rows, field):
    source, expected = wholes
    rows = np.array(rows, int) % len(source)
    assert_same({"": source.read(field, rows)}, {"": expected[field][rows]})


@pytest.fixture(scope="module")
def wholes(days):
    parts = [gr.open_source(path) for path in days]
    expected = {name: np.concatenate([e.read(name, np.arange(len(e))) for e in parts]) for name in parts[0].fields}
    return gr.open_source(days), expected


def test_each_episode_knows_its_dataset_also_after_merging(days, tmp_path, cli):
    assert cli("convert", *days, tmp_path / "merged", "--num-workers=1").code == 0
    source = gr.open_source(days)
    assert_same_source(gr.open_source(tmp_path / "merged"), pickle.loads(pickle.dumps(source)))
    assert source.metadata_column("dataset_index") == [0, 1, 1, 2, 2, 2, 3, 4, 4, 4]
    assert source.episode_metadata(3)["dataset"] == str(days[2])
    states = []
    for path in (days, tmp_path / "merged"):
        config = gr.configs.lerobot(path, fields=["action", "dataset_index"])
        config.filters = (gr.transforms.Where(lambda metadata: metadata["dataset"].endswith("day 1")),)
        assert everything(config)["dataset_index"].tolist() == [1] * 21
        states.append(iter(gr.make_loader(config)).get_state())
    assert states[0] == states[1]


def test_a_merged_store_takes_further_datasets(days, tmp_path):
    gr.convert(days[:2], tmp_path / "merged", num_workers=1)
    gr.convert(days[:4], tmp_path / "merged", num_workers=1, append=True)
    assert_same_source(gr.open_source(tmp_path / "merged"), gr.open_source(days[:4]))


def test_splits_are_joined_by_name(data):
    both = [data.droid, gr.open_source(data.store, "train")]
    assert [len(gr.open_source(both, split).episode_lengths) for split in (None, "val", "all")] == [20, 2, 22]
    assert len(gr.open_source([data.robomimic] * 2, "all").episode_lengths) == 8


def test_what_differs_is_listed(data, copy):
    members = [Numbers([2], a=np.zeros((2, 2))), Numbers([2], 7, a=np.zeros((2, 3)), b=[1, 2])]
    assert everything(gr.configs.chunks(members, {"row": 0}))["row"].tolist() == [0, 1, 7, 8]
    for name, message in {"a": r"is array float64\[2\] in .* but array float64\[3\]", "b": "is absent in"}.items():
        with pytest.raises(gr.DatasetError, match=f"'{name}' {message}"):
            gr.make_loader(gr.configs.chunks(members, {name: 0}))
    with pytest.raises(gr.DatasetError, match="cannot be opened as one.*configs.mix"):
        gr.open_source([data.pusht, data.robomimic])
    faster = copy(data.lerobot)
    edit_json(faster / "meta/info.json", lambda info: info.update(fps=30))
    with pytest.raises(gr.DatasetError, match=rf"frame rate is 10 in .* but 30 in {faster}"):
        gr.open_source([data.lerobot, faster])
    with pytest.raises(gr.ConfigError, match="empty"):
        gr.open_source([])


def test_damage_is_numbered_as_here_and_spoils_only_its_own_rows(days, data, copy, cli, tmp_path):
    root = copy(data.lerobot)
    os.truncate(root / "data/chunk-000/file-001.parquet", 99)
    source = gr.open_source([*days, root])
    assert_same(source.episode(11), gr.open_source(data.lerobot).episode(1))
    with pytest.raises(gr.DamagedRowError, match=r"file-001.parquet.*episode 13, step 0") as raised:
        source.episode(13, ["action"])
    assert raised.value.permanent
    assert cli("validate", *days, root, "--good-episodes", tmp_path / "good.json").code == 1
    assert json.loads((tmp_path / "good.json").read_text()) == [0, 1, 2, 3, 5, 6, 10, 11, 14]  # The others are copies.


def test_the_frame_cache_keeps_each_datasets_frames_apart(days, tmp_path):
    config = having(gr.configs.lerobot(days[:4], fields=[VIDEO]), batch_size=4)
    expected = take(config, 20)
    assert_same(take(having(config, frame_cache=tmp_path / "frames"), 20), expected)
    with iter(gr.make_loader(config)) as it:
        next(it)
        assert it.metrics()["frame_cache_hit_rate"] == 1
    with pytest.raises(gr.ConfigError, match="inside the dataset"):
        gr.make_loader(having(config, frame_cache=days[3] / "frames"))


def test_a_split_of_many_is_not_converted_into_one_of_them(data, copy):
    second = copy(data.store)
    with pytest.raises(gr.ConfigError, match="lies in the dataset"):
        gr.convert(gr.open_source([data.store, second], "val"), second / "converted", num_workers=1)
