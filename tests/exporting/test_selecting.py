import itertools

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import grain_robot as gr
from grain_robot import recipes as R
from grain_robot import transforms as T
from grain_robot.exporting.selecting import select
from grain_robot.sources import lasting_ids
from tests.exporting.support import Arrays, everything_of, export
from tests.support import PRESETS, everything, having, rows_config


def rows_by_episode(config):
    source = select(config, for_store=False).dataset
    return [source.episode(episode, ["row"])["row"].tolist() for episode in range(len(source.episode_lengths))]


@hypothesis.given(st.lists(st.lists(st.booleans(), min_size=1, max_size=8), min_size=1, max_size=4))
def test_each_run_of_kept_steps_is_an_episode(flags):
    flags = [*flags, [True]]
    is_kept = np.concatenate(flags)
    config = rows_config(list(map(len, flags)), filters=[T.Keep("row", lambda rows: is_kept[rows])])
    rows = itertools.count()
    expected = []
    for episode in flags:
        for kept, run in itertools.groupby(episode):
            numbers = [next(rows) for _ in run]
            expected += [numbers] if kept else []
    assert rows_by_episode(config) == expected


@pytest.mark.parametrize("format_", ["store", "lerobot"])
def test_a_config_is_written_with_its_derived_and_joined_fields(tmp_path, format_):
    source = Arrays([5, 3, 4], {"action": np.arange(12.0), "other": np.zeros(12)}, metadata=[{"lab": "A"}] * 3)
    config = gr.configs.chunks(source, {"action": range(4)})
    config.derived = [
        T.Derive("twice", ["action"], lambda a: 2 * a),
        T.Join({"episode": [0, 1, 2], "score": [7, 0, 9]}, on="episode"),
    ]
    config.filters = [T.Keep("score", lambda score: score > 0), T.Keep("action", lambda action: action != 2)]
    found = export(config, tmp_path / "out", format=format_, fields=["action", "score"])
    assert found.episode_lengths.tolist() == [2, 2, 4] and "other" not in found.fields
    assert everything_of(found, "twice").tolist() == [0, 2, 6, 8, 16, 18, 20, 22]
    assert everything_of(found, "score").tolist() == [7] * 4 + [9] * 4
    assert [found.metadata_column(key) for key in ("lab", "first_step", "truncated")] == [
        ["A"] * 3,
        [0, 3, 0],
        [True, False, False],
    ]


def test_a_whole_episode_keeps_its_id_and_the_parts_of_one_stay_in_one_split(tmp_path):
    config = rows_config([5] * 12, filters=[T.Keep("row", lambda rows: (rows % 5 != 2) | (rows < 5))])
    found = export(config, tmp_path / "out", format="store")
    before = lasting_ids.ids_of(config.path)
    after = lasting_ids.ids_of(found)
    assert set(before) & set(after) == {before[0]} and len(set(after)) == 23
    held_out = []
    for source in (config.path, found):
        rows = everything(having(gr.configs.chunks(source, {"row": 0}), filters=[T.Split("val", 0.5)]))["row"]
        held_out.append([row for row in rows.tolist() if row % 5 != 2])
    assert held_out[0] == held_out[1]


def test_a_presets_own_filters_count_and_anchors_past_the_end_do_not(data):
    config = gr.configs.droid(data.droid, "non_idle")
    kept = select(config, for_store=False).dataset
    expected = everything(config)["observation/joint_position"]
    assert len(kept) < len(gr.open_source(data.droid))
    np.testing.assert_allclose(everything_of(kept, "observation/joint_position"), expected, 1e-6)
    config = gr.configs.diffusion_policy(data.pusht, horizon=2, pad_before=1, pad_after=1)
    config.val_ratio = 0
    assert len(everything(config)["valid"]) > len(gr.open_source(data.pusht))
    assert select(config, for_store=False).dataset.episode_lengths.tolist() == [23, 6, 34, 19]


def test_only_lerobot_gets_what_a_preset_derives_as_a_store_may_be_read_by_the_same(data):
    config = gr.configs.umi(data.umi, repeat_frame_prob=0.5)
    config.derived = [T.Derive("mine", ["robot0_eef_pos"], np.copy)]
    stored = set(gr.open_source(data.umi).fields)
    assert set(select(config, for_store=True).dataset.fields) == stored | {"mine"}
    assert set(select(config, for_store=False).dataset.fields) > stored | {"mine"}


def test_lerobot_never_gets_another_split_than_the_configs(data):
    config = gr.configs.chunks(data.droid, {"language_instruction": 0})
    assert len(select(config, for_store=False).dataset.episode_lengths) == 10


@pytest.mark.parametrize("ordered", [gr.experimental.pooled, gr.experimental.contiguous])
def test_an_order_costs_a_store_no_split(data, tmp_path, ordered):
    config = gr.configs.chunks(data.droid, {"language_instruction": 0})
    gr.convert(ordered(config), tmp_path, num_workers=1, fields=["language_instruction"])
    assert (
        len(gr.open_source(tmp_path, "all")) == len(gr.open_source(data.droid, "all")) > len(gr.open_source(data.droid))
    )


def test_concatenations_orders_chains_and_edits():
    trimmed = rows_config([3, 2], filters=[T.Trim(1)])
    assert rows_by_episode(gr.configs.concat([trimmed, rows_config([2], 10)])) == [[1, 2], [4], [10, 11]]
    assert rows_by_episode(gr.experimental.pooled(trimmed)) == [[1, 2], [4]]
    assert rows_by_episode(gr.experimental.contiguous(trimmed, stride=2)) == [[1, 2], [4]]
    assert rows_by_episode(R.anchors(trimmed.path).filter(T.Trim(end=1)).shuffle(0).repeat()) == [[0, 1], [3]]
    assert rows_by_episode(gr.configs.custom(trimmed.path, R.Recipe(filters=[T.Trim(2)]))) == [[2]]
    assert rows_by_episode(rows_config([3, 2, 1], edits={50: R.Exclude([0]), 9: R.Grow(had=2)})) == [[3, 4], [5]]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (PRESETS["mix"], "mixture's weights"),
        (PRESETS["minestudio"], "only where its windows begin"),
        (PRESETS["minestudio_events"], "only where its windows begin"),
        (lambda data: R.anchors(data.lerobot).shuffle(0)[:9], "has a slice"),
        (lambda data: R.mix([R.anchors(data.lerobot)] * 2, [1, 2]), "mixture's weights"),
        (lambda data: gr.configs.concat([rows_config([2]), gr.configs.lerobot(data.lerobot)]), "the rates"),
        (lambda data: rows_config([2], edits={0: R.Exclude([0])}), "No step is left"),
    ],
)
def test_what_has_no_meaning_as_a_dataset_is_refused(data, tmp_path, make, words):
    with pytest.raises(gr.ConfigError, match=words):
        gr.convert(make(data), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_derived_field_is_written_though_it_replaces_a_stored_one(tmp_path):
    config = rows_config([3], derived=[T.Derive("row", ["row"], np.negative)])
    gr.convert(config, tmp_path, num_workers=1, fields=["image"])
    assert everything_of(gr.open_source(tmp_path), "row").tolist() == [0, -1, -2]


def test_an_export_may_derive_from_what_its_preset_derives(data):
    config = gr.configs.umi(data.umi, repeat_frame_prob=0.5)
    of_preset = min(select(config, for_store=False).dataset.fields.keys() - gr.open_source(data.umi).fields.keys())
    config.recipe = R.Recipe(derived=[T.Derive("mine", [of_preset], np.copy)])
    assert select(config, for_store=False).added == ["mine"]
