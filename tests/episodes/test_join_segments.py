"""Labels for segments, and windows that keep to them."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grain_robot as gr
from grain_robot.sources.labels import stored
from tests.episodes.test_join import Named, joined, saved
from tests.support import Numbers, assert_same, everything, having, older_state, restored, take

R, T = gr.recipes, gr.transforms
TABLE = {"episode": [1, 0, 1], "start": [2, 0, 0], "end": [3, 2, 1], "subtask": ["lift", "reach", "reach"]}


@st.composite
def annotated(draw):
    """Episodes' lengths, a table of segments in any order, and each step's row in that table or -1."""
    lengths = draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))
    rows = []
    for episode, length in enumerate(lengths):
        edges = sorted(draw(st.sets(st.integers(0, length))) | {0, length})
        rows += [(episode, *pair, draw(st.sampled_from("ab"))) for pair in itertools.pairwise(edges)]
    rows = draw(st.permutations(rows))[: draw(st.integers(1, len(rows)))]
    owners = [np.full(length, -1) for length in lengths]
    for number, (episode, start, end, _) in enumerate(rows):
        owners[episode][start:end] = number
    return lengths, dict(zip(TABLE, map(list, zip(*rows, strict=True)), strict=True)), owners


@given(annotated(), st.sampled_from([range(4), [-3, 0, 5], [2, 3], [-2]]), st.booleans())
def test_a_window_keeps_to_the_anchors_segment_even_beside_one_with_the_same_label(case, offsets, in_seconds):
    lengths, table, owners = case
    source = Numbers(lengths)
    source.fps = 10
    window = T.Window(offsets, within="subtask")
    if in_seconds:
        window = T.Seconds([offset / 10 for offset in offsets], within="subtask")
    config = gr.configs.chunks(source, {"row": window, "subtask": 0})
    found = everything(config, derived=[T.Join(table, on="episode", fill="")])
    for row, (episode, step) in enumerate(zip(found["origin/episode"], found["origin/step"], strict=True)):
        own = owners[episode]
        assert found["subtask"][row] == ("" if own[step] < 0 else table["subtask"][own[step]])
        alike = [other for other in range(len(own)) if len(set(own[min(step, other) : max(step, other) + 1])) == 1]
        wanted = step + np.array(offsets)
        assert found["masks/row"][row].tolist() == np.isin(wanted, alike).tolist()
        assert found["row"][row].tolist() == (row - step + np.clip(wanted, alike[0], alike[-1])).tolist()


def test_a_stored_field_has_segments_where_its_value_stays_also_through_a_view():
    source = Numbers([2, 5], phase=[0, 0, 7, 7, 1, 7, 7])
    config = gr.configs.chunks(gr.sources.SourceView(source, [1]), {"row": T.Window(range(3), "zero", within="phase")})
    assert everything(config)["row"].tolist() == [[2, 3, 0], [3, 0, 0], [4, 0, 0], [5, 6, 0], [6, 0, 0]]
    assert "within='phase'" in str(config)


def test_segments_stay_apart_in_a_dataset_as_it_was_before_it_grew():
    table = {"episode": [0, 0], "start": [0, 1], "end": [1, 2], "subtask": ["a", "a"]}
    config = gr.configs.chunks(Numbers([2, 3]), {"row": T.Window(range(2), within="subtask")})
    having(config, derived=[T.Join(table, "episode", "")], edits={4: R.Grow(had=1)}, batch_size=2, shuffle=False)
    assert take(config, 1)["masks/row"].tolist() == [[True, False], [True, False]]


@pytest.mark.parametrize("name", ["labels.csv", "labels.parquet"])
def test_files_give_what_a_dict_does_also_from_the_cache(name, tmp_path, monkeypatch):
    expected = joined(TABLE, ["subtask"], fill="")
    assert expected["subtask"].tolist() == ["reach", "reach", "reach", "", "lift"]
    monkeypatch.setattr(stored, "_SMALLEST_CACHED", 0)
    file = saved({key.title() if key != "subtask" else key: value for key, value in TABLE.items()}, tmp_path / name)
    assert_same(joined(file, ["subtask"], fill=""), expected)
    monkeypatch.setattr(stored, "join", None)
    assert_same(joined(file, ["subtask"], fill=""), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"end": [3, 2, 3]}, "segments 0 to 3 and 2 to 3 of episode 1 overlap"),
        ({"start": [0, 0, 0], "end": [1, 2, 1]}, "segments 0 to 1 and 0 to 1 of episode 1 overlap"),
        ({"end": [4, 2, 1]}, "segment 2 to 4 of episode 1 lies outside that episode's 3 steps"),
        ({"start": [2, -1, 0]}, "segment -1 to 2 of episode 0 lies outside"),
        ({"end": [2, 2, 1]}, "segment 2 to 2 of episode 1 has no steps"),
        ({"start": [2.5, 0, 0]}, "segment 2.5 to 3 of episode 1 is not in whole steps"),
        ({"start": ["0:02", "0:00", "0:00"]}, "'start' must hold whole numbers"),
        ({"end": [3, None, 1]}, "a row has no 'end'"),
        ({}, "no 'subtask' for episode 1, steps 1 to 1"),
    ],
)
def test_bad_segments_are_named(change, message):
    with pytest.raises(gr.ConfigError, match=message):
        joined(TABLE | change, ["subtask"])


def test_a_name_of_several_episodes_has_no_segments():
    with pytest.raises(gr.ConfigError, match="2 episodes have id 0, so its steps are ambiguous"):
        joined({"id": [0], "start": [0], "end": [1], "subtask": ["a"]}, ["subtask"], on="id", fill="")


def test_start_and_end_alone_are_labels_of_an_episode():
    assert joined({"episode": [0, 1], "start": [0, 1], "end": [2, 2]}, ["start"])["start"].tolist() == [0, 0, 1, 1, 1]


def test_an_older_state_is_told_that_its_table_now_has_segments():
    config = having(gr.configs.chunks(Named([2, 3]), {"subtask": 0}), derived=[T.Join(TABLE, "episode", "")])
    with pytest.raises(gr.StateError, match="other names for those columns"):
        restored(config, older_state(config))


@pytest.mark.parametrize(("name", "message"), [("subtsk", "Unknown field"), ("image", "one label a step")])
def test_within_needs_a_label(name, message):
    with pytest.raises(gr.ConfigError, match=message):
        gr.make_loader(gr.configs.chunks(Numbers([3]), {"row": T.Window(range(2), within=name)}))
