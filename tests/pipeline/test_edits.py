import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grain_robot as gr
from grain_robot.formats.opening import open_whole
from grain_robot.formats.rlds import index
from tests.pipeline.test_damage import ORDERS, Spoilt, config_of
from tests.support import PRESETS, ROOT, Numbers, assert_same, flip, having, join, take
from tests.writers import lerobot

R, T = gr.recipes, gr.transforms
LENGTHS = [9, 14, 5, 11, 8, 12]


def sliced(samples, where):
    return {key: value[where] for key, value in samples.items()}


def state_at(config, position):
    with iter(gr.make_loader(config)) as it:
        it.seek(position=position)
        return json.loads(json.dumps(it.get_state()))


def resumed(config, state, batches):
    with iter(gr.make_loader(config)) as it:
        it.set_state(state)
        return join([next(it) for _ in range(batches)])


def edited(order, count, edits=None, is_weighted=False, batch_size=200):
    source = Spoilt(LENGTHS[:count], w=1 + np.arange(sum(LENGTHS[:count])) % 3)
    config = config_of(source, None, None, R.Weighted("w") if is_weighted and order != "pooled" else None, edits=edits)
    return having(ORDERS[order](having(config, filters=[T.Trim(end=1)])), batch_size=batch_size)


@settings(max_examples=15)
@given(st.sampled_from(list(ORDERS)), st.integers(0, 90), st.integers(0, 90), st.booleans())
def test_an_exclusion_moves_only_its_own_samples_from_its_position_on(order, first, gap, is_weighted):
    edits, before = {}, take(edited(order, 6, None, is_weighted), 1)
    for position, episodes in ((first, [1]), (first + gap + 1, [0, 3, 5])):
        state = state_at(edited(order, 6, edits, is_weighted), position)
        edits = edits | {position: R.Exclude(episodes)}
        after = join([gr.make_loader(edited(order, 6, edits, is_weighted)).batch(0)])
        is_ours = (before["origin/dataset"] == before["origin/dataset"].max()) & (np.arange(200) >= position)
        is_hit = is_ours & np.isin(before["origin/episode"], episodes)
        assert_same(sliced(after, ~is_hit), sliced(before, ~is_hit))
        assert not np.isin(after["origin/episode"][is_ours], [1, *episodes]).any() and after["valid"].all()
        found = resumed(edited(order, 6, edits, is_weighted, batch_size=3), state, 6)
        assert_same(found, sliced(after, slice(position, position + 18)))
        before = after


@settings(max_examples=15)
@given(st.sampled_from(sorted(ORDERS.keys() - {"joined"})), st.integers(0, 60), st.integers(1, 60), st.booleans())
def test_growth_keeps_the_past_and_starts_an_epoch_over_all(order, first, gap, is_weighted):
    edits, before = {}, take(edited(order, 2, None, is_weighted, 300), 1)
    for position, had, count in ((first, 2, 3), (first + gap, 3, 6)):
        state = state_at(edited(order, had, edits, is_weighted), position)
        with pytest.raises(gr.StateError, match="has gained episodes") as raised:
            resumed(edited(order, count, edits, is_weighted), state, 1)
        edits = edits | {position: R.Grow(had=had)}
        assert eval(re.search(r"config.edits = (.*)", str(raised.value))[1]) == edits
        after = join([gr.make_loader(edited(order, count, edits, is_weighted, 300)).batch(0)])
        assert_same(sliced(after, slice(position)), sliced(before, slice(position)))
        is_ours = after["origin/dataset"] == after["origin/dataset"].max()
        assert_same(sliced(after, ~is_ours), sliced(before, ~is_ours))
        anchors = sorted(set(range(sum(LENGTHS[:count]))) - set(np.cumsum(LENGTHS) - 1))
        epoch = after["row"][position:][is_ours[position:]][: len(anchors)].tolist()
        assert max(epoch) >= sum(LENGTHS[:had]) or count == 3 if is_weighted else sorted(epoch) == anchors
        found = resumed(edited(order, count, edits, is_weighted, 7), state, 6)
        assert_same(found, sliced(after, slice(position, position + 42)))
        before = after


def test_an_edit_in_the_past_must_stay_as_it_was():
    edits = {10: [R.Grow(4), R.Exclude([1])]}
    state = state_at(edited("alone", 6, edits), 50)
    resumed(edited("alone", 6, {10: [R.Exclude([1]), R.Grow(4)], 50: R.Exclude(2)}), state, 1)
    for other in ({}, {10: R.Grow(4)}, edits | {49: R.Exclude([2])}):
        with pytest.raises(gr.StateError, match=r"were \{10: \[R.Grow\(had=4\), R.Exclude\(\[1\]\)\]\} .* 50 or later"):
            resumed(edited("alone", 6, other), state, 1)


def test_edits_and_a_policy_can_be_added_to_a_state_of_the_first_release(data):
    from tests.pinned_streams import config_of as pinned

    state = json.loads((ROOT / "tests/stored/v1/streams.json").read_text())["chunks"]["state"]
    config = having(pinned("chunks", data), recipe=R.Recipe(on_damage="redraw"), edits={32: R.Exclude([0])})
    before, after = resumed(pinned("chunks", data), state, 3), resumed(config, state, 3)
    is_kept = before["origin/episode"] != 0
    assert_same(sliced(after, is_kept), sliced(before, is_kept))
    assert after["origin/episode"].all() and not is_kept.all()


def test_growth_is_refused_if_the_first_episodes_or_their_anchors_changed():
    def make(source, stable=True, **settings):
        return having(gr.configs.chunks(source, {"row": 0}), filters=[T.Split("train", 0.3, stable=stable)], **settings)

    grow = {64: R.Grow(had=30)}
    resumed(make(Numbers([5] * 60), edits=grow), state_at(make(Numbers([5] * 30)), 64), 1)
    for grown, stable, message in [
        (Numbers([5] * 60), False, "stable=True"),
        (Numbers([6] * 60), True, "other anchors"),
        (Numbers([5] * 60, offset=1), "v1", "holds other data"),
    ]:
        with pytest.raises(gr.StateError, match=message):
            resumed(make(grown, stable, edits=grow), state_at(make(Numbers([5] * 30), stable), 64), 1)


def test_growth_is_neither_advised_nor_accepted_if_validation_episodes_would_leak():
    def make(count, **settings):
        return having(
            gr.configs.chunks(Numbers([5] * count), {"row": 0}),
            filters=[T.Split("train", 0.3, stable=False)],
            **settings,
        )

    assert [set(take(make(count), 1)["origin/episode"]) for count in (3, 4)] == [{0, 1}, {0, 1, 2}]
    for edits in ({}, {64: R.Grow(2)}, {64: R.Grow(3)}):
        with pytest.raises(gr.StateError, match="stable=True"):
            resumed(make(4, edits=edits), state_at(make(3), 64), 1)


def test_the_advice_drops_an_edit_that_came_too_early_and_works_on_a_pooled_config():
    state, config = state_at(edited("pooled", 3), 64), edited("pooled", 6, {2: R.Exclude([1])})
    with pytest.raises(gr.StateError) as raised:
        resumed(config, state, 1)
    exec(str(raised.value).splitlines()[-1].strip())
    assert config.edits == {64: R.Grow(3)} and resumed(config, state, 1)["origin/episode"].max() == 5


def test_a_setting_in_the_wrong_place_says_where_it_goes():
    for config, key, message in [
        (edited("mixed", 3), "edits", r"configs\[i\].edits"),
        (edited("mixed", 3), "on_damage", r"configs\[i\].on_damage"),
    ]:
        with pytest.raises(gr.ConfigError, match=message):
            config[key] = None
    with pytest.raises(gr.ConfigError, match="goes in `sampler`"):
        gr.make_loader(having(edited("alone", 3), filters=[R.Weighted("w")]))


def test_a_shrunk_dataset_is_to_be_restored_and_its_episodes_excluded():
    for shrunk in (edited("alone", 5), having(edited("alone", 6), episodes=[0, 1, 2, 4, 5])):
        with pytest.raises(gr.StateError, match=r"restore them, and exclude them .* = \{40: R.Exclude"):
            resumed(shrunk, state_at(edited("alone", 6), 40), 1)


def test_growth_leaves_the_weights_by_size_and_the_other_tasks_of_earlier_samples(data):
    def mixed(count, edits):
        return gr.configs.mix([edited("alone", count, edits), edited("alone", 3)], [1, 1], {9: [1, 2]}, size_power=1)

    state = state_at(mixed(2, None), 64)
    resumed(mixed(6, {64: R.Grow(2)}), state, 1)
    assert_same(take(mixed(6, {64: R.Grow(2)}), 2), take(mixed(2, None), 2))
    old = gr.sources.SourceView(gr.open_source(data.droid), range(4))
    clips = [having(PRESETS["rewind"](data), **each) for each in ({"path": old}, {"edits": {64: R.Grow(4)}})]
    assert_same(take(clips[0], 2), take(clips[1], 2))


def test_a_finite_run_does_not_count_the_epoch_that_growth_cut_short():
    def make(position):
        return having(gr.configs.chunks(Numbers([10, 5]), {"row": 0}), num_epochs=2, edits={position: R.Grow(1)})

    assert [len(gr.make_dataset(make(position))) for position in (4, 10, 13, 20, 99)] == [34, 25, 28, 20, 20]
    with iter(gr.make_loader(make(13))) as it:
        assert join(it)["valid"].sum() == 28 and it.metrics()["epochs/0"] == pytest.approx(2.3)


class Unreadable(Numbers):
    def read(self, field, rows):
        assert rows.min() >= 50, "episode 0 was read"
        return super().read(field, rows)


def test_start_up_states_and_statistics_never_read_an_excluded_episode(caplog):
    def make(kind, **settings):
        config = gr.configs.chunks(kind([50, 9, 9]), {"row": 0, "twice": 0}, image_size=None)
        derived = [T.Derive("twice", ["row"], lambda row: 2 * row)]
        return having(config, derived=derived, transforms=[lambda batch: batch, T.Cast("row", np.float32)], **settings)

    config = make(Unreadable, edits={7: R.Exclude([0])})
    assert resumed(config, state_at(make(Numbers), 7), 3)["row"].min() >= 50
    assert "not checked against the values" in caplog.text
    assert gr.compute_stats(config, ["row"])["row"].count == 18
    state = state_at(config, 99)
    with pytest.raises(gr.StateError, match="holds other data"):
        resumed(having(config, path=Unreadable([50, 9, 9], offset=1)), state, 1)


@pytest.mark.parametrize("pattern", ["episode_000002.mp4", "episode_000002.*"])
def test_a_run_goes_on_without_the_files_of_an_excluded_episode(tmp_path, pattern):
    root = lerobot.write_lerobot(tmp_path / "set", [6, 5, 20, 7], "v2.1")
    state, before = state_at(gr.configs.lerobot(root), 32), sliced(take(gr.configs.lerobot(root), 3), slice(32, None))
    for file in root.rglob(pattern):
        file.unlink()
    with pytest.raises(gr.DatasetError, match="R.Exclude in `config.edits`") as raised:
        gr.make_loader(gr.configs.lerobot(root))
    after = resumed(having(gr.configs.lerobot(root), edits={32: R.Exclude([raised.value.episode])}), state, 2)
    assert_same(*(sliced(each, before["origin/episode"] != 2) for each in (after, before)))
    assert 2 not in after["origin/episode"]


def test_a_run_on_rlds_goes_on_after_a_flipped_bit_has_been_indexed(data, copy):
    root = copy(data.droid)
    config = gr.configs.droid(root, "non_idle")
    state, before = state_at(config, 32), sliced(take(config, 3), slice(32, None))
    source, episode = gr.open_source(root), int(before["origin/episode"][0])
    (picture,) = source.read_encoded("observation/wrist_image_left", source.episode_starts[episode : episode + 1])
    shard = next(file for file in root.glob("*tfrecord*") if picture in file.read_bytes())
    flip(shard, shard.read_bytes().index(picture) + len(picture) - 9)
    with pytest.raises(gr.DatasetError, match="checksum mismatch"):
        gr.make_loader(config)
    for change in ({"recipe": R.Recipe(on_damage="redraw")}, {"edits": {32: R.Exclude([episode])}}):
        after = resumed(having(gr.configs.droid(root, "non_idle"), **change), state, 2)
        assert_same(*(sliced(each, before["origin/episode"] != episode) for each in (after, before)))
        assert episode not in after["origin/episode"]
    with pytest.raises(gr.DatasetError, match=f"Episode {episode} is lost"):  # Before its exclusion, it cannot be had.
        gr.make_loader(having(config, edits={320: R.Exclude([episode])})).batch(1)


def test_an_index_that_kept_nothing_of_a_lost_episode_is_built_again(data, copy, monkeypatch):
    root = copy(data.droid)
    (picture,) = gr.open_source(root).read_encoded("observation/wrist_image_left", np.array([7]))
    shard = next(file for file in root.glob("*tfrecord*") if picture in file.read_bytes())
    flip(shard, shard.read_bytes().index(picture) + len(picture) - 9)
    with monkeypatch.context() as as_first_released:
        write = index.manifest.write_manifest
        as_first_released.setattr(index, "_stand_in", lambda *_: (0, {}, {}))
        as_first_released.setattr(
            index.manifest, "write_manifest", lambda at, all_: (all_.pop("stand_ins"), write(at, all_))
        )
        assert open_whole(root).episode_lengths[1] == 0
    assert open_whole(root).episode_lengths[1] == 12


def test_a_filter_that_cannot_read_says_why_excluding_does_not_help():
    config = config_of(Spoilt([5, 5], [1]), None, edits={9: R.Exclude([0])}, filters=[T.Keep("image", np.any)])
    with pytest.raises(gr.DatasetError, match="decides the whole stream"):
        gr.make_loader(config)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (R.Grow(2), "edits must be a dict"),
        ({-1: R.Grow(2)}, "A position in edits"),
        ({1: [1, 2]}, r"edits\[1\] must be R.Exclude"),
        ({1: R.Exclude([6])}, "has episodes 0 to 5"),
        ({1: R.Exclude(range(3)), 9: R.Exclude(range(3, 6))}, "exclude every episode"),
        ({1: R.Exclude([0, 1]), 2: R.Grow(2)}, "exclude every episode .* at position 1"),
        ({1: R.Grow(7)}, "has only 6"),
        ({1: R.Grow(3), 5: R.Grow(2)}, "no fewer episodes"),
    ],
)
def test_a_wrong_edit_is_refused(edits, message):
    with pytest.raises(gr.ConfigError, match=message):
        gr.make_loader(edited("alone", 6, edits))


def test_a_concatenation_cannot_grow():
    with pytest.raises(gr.ConfigError, match="cannot have a Grow in a concatenation"):
        gr.make_loader(edited("joined", 6, {5: R.Grow(2)}))


def test_configs_do_not_share_their_edits():
    one, other = (gr.configs.chunks(Numbers([3, 3]), {"row": 0}) for _ in range(2))
    one.edits[0] = R.Exclude([0])
    assert not other.edits and take(one, 1)["row"].min() == 3
