import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grain_robot as gr
from grain_robot.pipeline import eras
from tests.support import Numbers, assert_same, flip, having, join, restored, take
from tests.writers import hdf5, lerobot, recordings, replay_buffer
from tests.writers.open_x import write_open_x
from tests.writers.rollouts import add_rollouts

R, T = gr.recipes, gr.transforms


def add(folder, *lengths):
    """Each step's `row` is its number in the store."""
    with gr.EpisodeWriter(folder) as writer:
        first = len(gr.open_source(folder))
        for length in lengths:
            writer.add({"row": first + np.arange(length), "weight": 1.0}, metadata={"is_long": length > 1})
            first += length
    return folder


def rows(path, **settings):
    return having(gr.configs.chunks(path, {"row": 0}), **{"batch_size": 4, "num_threads": 1, **settings})


def weighted(path):
    return rows(path, recipe=R.Recipe(sampler=R.Weighted("weight"), readers=[R.Chunk("weight")]))


def mixed(config, **settings):
    return having(
        gr.configs.mix({"demos": rows(Numbers([7], 1000)), "new": config}, [1, 1], **settings),
        batch_size=4,
        num_threads=1,
    )


def as_json(value):
    return json.loads(json.dumps(value))


def chain_of(path):
    return R.anchors(path).filter(T.Trim(end=0)).shuffle().repeat().map(R.Chunk("row"))


ORDERS = {
    "alone": lambda path, **edits: rows(path, **edits),
    "in storage order": lambda path, **edits: rows(path, shuffle=False, **edits),
    "opened": lambda path, **edits: rows(gr.open_source([gr.open_source(path, streams={"row": "row"})]), **edits),
    "weighted": lambda path, **edits: having(weighted(path), **edits),
    "noisy": lambda path, **edits: rows(
        path, transforms=[T.AddNoise("row", 1)], recipe=R.Recipe(on_damage="redraw"), **edits
    ),
    "mixed": lambda path, **edits: mixed(rows(path, **edits), block=4),
    "nested": lambda path, **edits: mixed(mixed(rows(path, **edits))),
    "pooled": lambda path, **edits: gr.experimental.pooled(rows(path, **edits), 2, 4),
    "chain": lambda path, **edits: having(gr.configs.from_dataset(chain_of(path).batch(4)), **edits),
}


@pytest.mark.parametrize("order", ORDERS)
@settings(max_examples=5)
@given(st.lists(st.tuples(st.integers(1, 3), st.lists(st.integers(1, 6), max_size=2)), min_size=1, max_size=4))
def test_it_gives_the_stream_of_grow_and_any_state_goes_on_with_any_hosts(tmp_path_factory, order, rounds):
    store = add(tmp_path_factory.mktemp("store"), 3, 2)
    make = ORDERS[order]
    loader = gr.make_loader(make(store))
    it, follower = iter(loader), iter(gr.make_loader(make(store), None, 1, 2))
    batches, states, edits, had = [], [], {}, 2
    for count, lengths in rounds:
        for _ in range(count):
            batches.append(next(it))
            assert (next(follower)["row"] == batches[-1]["row"][2:]).all()
        add(store, *lengths)
        edit = as_json(it.refresh())
        assert (edit is None) == (not lengths) and it.refresh() is None
        follower.apply(edit)
        it.apply(edit)
        states.append(as_json(it.get_state()))
        assert follower.get_state() == states[-1]
        if lengths:
            edits[4 * len(batches)], had = R.Grow(had), had + len(lengths)
    batches += [next(it), next(it)]
    assert_same(join(batches), take(make(store, edits=edits), len(batches)))
    assert_same(loader.batch(len(batches) - 1), batches[-1])

    add(store, 9)
    for state in (states[0], states[-1]):
        hosts = [iter(gr.make_loader(make(store), None, host, 2)) for host in range(2)]
        for host in hosts:
            host.set_state(state)
            assert host.get_state() == state
        assert_same(join(map(next, hosts)), batches[state["position"] // 4])
    again = restored(make(store), states[-1])
    again.seek(0)
    assert_same(join(next(again) for _ in batches), join(batches))


def test_apply_takes_no_more_than_the_edit_and_a_state_from_before_any_goes_on(tmp_path):
    store = add(tmp_path, 4)
    first, second = (iter(gr.make_loader(rows(store))) for _ in range(2))
    state = first.get_state()
    add(store, 4)
    edit = first.refresh()
    add(store, 4)
    second.apply(edit)
    assert sorted(join([next(second), next(second), next(second), next(second)])["row"]) == sorted([*range(8)] * 2)
    for it in (first, iter(gr.make_loader(rows(store)))):
        it.set_state(state)
        assert join([next(it), next(it), next(it)])["row"].max() == 3


def test_a_state_of_a_converted_store_goes_on_after_a_writer_has_begun(tmp_path):
    gr.convert(add(tmp_path / "first", 4), tmp_path / "store", num_workers=1)
    state = iter(gr.make_loader(rows(tmp_path / "store"))).get_state()
    assert state["version"] == 3
    it = restored(rows(add(tmp_path / "store", 20)), state)
    assert next(it)["row"].max() == 3 and it.refresh() and next(it)["row"].max() > 3


@pytest.mark.parametrize("is_opened", [False, True])
def test_a_mixture_waits_for_a_store_until_a_refresh_finds_samples(tmp_path, is_opened):
    def config():
        path = gr.open_source(tmp_path, streams={"row": "row"}) if is_opened else tmp_path
        return mixed(rows(path, filters=[T.Where(lambda metadata: metadata["is_long"])]), block=4)

    add(tmp_path)
    it = iter(gr.make_loader(config()))
    batches, states = [next(it)], [it.get_state()]
    add(tmp_path, 1)
    assert it.refresh() is None
    batches.append(next(it))
    add(tmp_path, 3)
    assert it.refresh()
    states.append(it.get_state())
    batches += [next(it), next(it)]
    assert [batch["origin"]["dataset"].sum() for batch in batches] == [0, 0, 2, 2]
    assert {1, 2, 3} == set(join(batches)["row"]) - set(range(1000, 1007))
    assert it.metrics()["epochs/new"] == 4 / 3
    add(tmp_path, 5)
    assert_same(next(restored(config(), as_json(states[0]))), batches[1])
    again = restored(config(), as_json(states[1]))
    again.seek(0)
    assert_same(join(next(again) for _ in batches), join(batches))


def test_a_dataset_that_is_not_looked_at_stays_as_it_was(tmp_path):
    stores = {"looked": add(tmp_path / "a", 2), "waiting": add(tmp_path / "b"), "other": add(tmp_path / "c", 2)}
    it = iter(gr.make_loader(gr.configs.mix({name: rows(path) for name, path in stores.items()}, [1, 1, 1], block=32)))
    for store in stores.values():
        add(store, 5)
    it.refresh(dataset="looked")
    found = next(it)
    assert set(zip(found["origin"]["dataset"], found["origin"]["episode"], strict=True)) == {(0, 0), (0, 1), (2, 0)}


def test_an_empty_store_needs_a_mixture_and_has_nothing_to_serve(tmp_path):
    empty = rows(add(tmp_path))
    for config in (empty, gr.configs.mix([empty], [1]), gr.configs.concat([rows(Numbers([3])), empty])):
        with pytest.raises(gr.ConfigError, match="no episodes yet"):
            gr.make_loader(config)
    with pytest.raises(gr.ConfigError, match="'new'.* no samples yet"):
        gr.serving(mixed(empty), "new")
    assert list(gr.compute_stats(mixed(empty), ["row"], per_dataset=True)) == ["demos"]


def scores(store, folder, chosen):
    gr.annotate(rows(store), lambda batch: {"weight": 9.0 * np.isin(batch["row"], chosen)}, folder)
    return folder


def test_new_weights_hold_from_the_position_on_and_newer_episodes_keep_their_own(tmp_path):
    store = add(tmp_path / "store", 5, 5)
    config = having(mixed(weighted(store), fill_missing=True), batch_size=64)
    it, follower = iter(gr.make_loader(config)), iter(gr.make_loader(config))
    batches = [next(it)]
    first = scores(store, tmp_path / "first", [2, 7])
    add(store, 1)
    follower.seek(1)
    follower.apply(as_json(it.refresh(weights=first)))
    assert it.refresh(weights=first) is None
    batches += [next(it), next(it)]
    assert_same(next(follower), batches[1])
    it.refresh(weights=scores(store, tmp_path / "second", [4]))
    state = as_json(it.get_state())
    batches.append(next(it))
    drawn = [{(row, weight) for row, weight in zip(b["row"], b["weight"], strict=True) if row < 1000} for b in batches]
    assert len(drawn[0]) > 5 and drawn[1] | drawn[2] == {(2, 9), (7, 9), (10, 1)} and drawn[3] == {(4, 9)}

    again = restored(config, state)
    again.seek(0)
    assert_same(join(next(again) for _ in batches), join(batches))
    shutil.rmtree(first)
    again = restored(config, state)
    assert_same(next(again), batches[3])
    again.seek(1)
    with pytest.raises(gr.StateError, match="first is missing"):
        next(again)
    shutil.rmtree(tmp_path / "second")
    with pytest.raises(gr.StateError, match="second is missing"):
        restored(config, state)
    scores(store, tmp_path / "second", [5])
    with pytest.raises(gr.StateError, match="second holds other weights"):
        restored(config, state)


def test_weights_that_come_with_the_first_samples_last_through_later_refreshes_and_a_resume(tmp_path):
    store = add(tmp_path / "store")
    config = having(mixed(weighted(store), fill_missing=True, changes={32: [1, 3]}, block=4), batch_size=64)
    it = iter(gr.make_loader(config))
    next(it)
    it.refresh(weights=scores(add(store, 10), tmp_path / "scores", [2]))
    batches = [next(it)]
    add(store, 5)
    it.refresh()
    batches.append(next(it))
    assert [batch["origin"]["dataset"].sum() for batch in batches] == [48, 48]
    assert [{row for row in batch["row"] if row < 10} for batch in batches] == [{2}, {2}]
    again = restored(config, as_json(it.get_state()))
    again.seek(1)
    assert_same(join([next(again), next(again)]), join(batches))


def test_damage_is_counted_in_a_store_that_the_mixture_waited_for(tmp_path):
    add_rollouts(tmp_path / "new", [])
    add_rollouts(tmp_path / "demos", [0])
    demos = gr.configs.chunks(tmp_path / "demos", {"image": 0})
    new = having(gr.configs.chunks(tmp_path / "new", {"image": 0}), on_damage="mask", max_damage=0.5)
    it = iter(gr.make_loader(gr.configs.mix([demos, new], [1, 1])))
    add_rollouts(tmp_path / "new", [1])
    flip(tmp_path / "new/added.records-00000")
    it.refresh()
    assert (~next(it)["valid"]).sum() == it.metrics()["damaged_samples"] > 0


def test_weights_that_do_not_fit_change_nothing(tmp_path):
    store = add(tmp_path / "store", 5)
    gr.annotate(rows(store), lambda batch: {"score": batch["row"]}, tmp_path / "named")
    cases = [
        (rows(store), scores(store, tmp_path / "good", [1]), "R.Weighted"),
        (weighted(store), tmp_path / "named", "sampler goes by 'weight'"),
        (weighted(store), scores(add(tmp_path / "other", 3), tmp_path / "foreign", [1]), "made from other data"),
        (weighted(store), scores(store, tmp_path / "zeros", []), "0 at every anchor"),
        (weighted(store), tmp_path / "nowhere", "is missing"),
    ]
    for config, folder, message in cases:
        it = iter(gr.make_loader(config))
        state = it.get_state()
        with pytest.raises(gr.Error, match=message):
            it.refresh(weights=folder)
        assert it.get_state() == state
        assert_same(next(it), take(config, 1))


def test_a_host_that_is_out_of_step_is_told(tmp_path):
    store = add(tmp_path, 4)
    leader, ahead, behind = (iter(gr.make_loader(rows(store))) for _ in range(3))
    add(store, 4)
    late, fresh = (iter(gr.make_loader(rows(store))) for _ in range(2))
    for it in (leader, ahead, ahead, late):
        next(it)
    first = leader.refresh()
    next(leader)
    add(store, 4)
    second = leader.refresh()
    for it, edit, message in [(ahead, first, "gone on to 8"), (behind, second, "missed"), (late, first, "began with")]:
        with pytest.raises(gr.StateError, match=message):
            it.apply(edit)
    with pytest.raises(gr.StateError, match="not an edit"):
        behind.apply({"position": 4})
    fresh.apply(first)
    assert next(fresh)["row"].max() == 3


def test_two_edits_between_the_same_batches_are_neither_missed_nor_undone(tmp_path):
    stores = [add(tmp_path / name, 4) for name in "ab"]
    config = gr.configs.mix([weighted(store) for store in stores], [1, 1])
    leader, follower = (iter(gr.make_loader(config)) for _ in range(2))
    edits = []
    for number in (0, 1, 1):
        add(stores[number], 4)
        edits.append(leader.refresh())
    edits.append(leader.refresh(weights=scores(stores[1], tmp_path / "scores", [1])))
    state = leader.get_state()
    for number, edit in enumerate(edits):
        for later in edits[number + 1 :]:
            with pytest.raises(gr.StateError, match="missed"):
                follower.apply(later)
        follower.apply(edit)
        leader.apply(edit)
        assert leader.get_state() == state
    assert follower.get_state() == state


def test_a_refresh_after_going_back_takes_the_place_of_the_later_ones(tmp_path):
    store = add(tmp_path, 4)
    it = iter(gr.make_loader(rows(store)))
    it.seek(5)
    add(store, 4)
    it.refresh()
    it.seek(1)
    it.refresh()
    it.seek(0)
    assert_same(join(next(it) for _ in range(8)), take(rows(store, edits={4: R.Grow(1)}), 8))


def test_a_finite_run_has_its_epoch_over_all_episodes(tmp_path):
    store = add(tmp_path, 8)
    loader = gr.make_loader(rows(store, num_epochs=1))
    it = iter(loader)
    next(it)
    add(store, 4)
    it.refresh()
    assert sorted(join(it)["row"]) == list(range(12)) and len(loader) == 4


def test_a_thousand_refreshes_are_small_and_only_the_last_is_built(tmp_path, monkeypatch):
    store = add(tmp_path, 2)
    it = iter(gr.make_loader(mixed(rows(store))))
    state = it.get_state()
    add(store, *[2] * 1000)
    state["histories"][1] |= {"after": " ".join(["320"] * 1000), "gained": " ".join(["1"] * 1000)}
    it.set_state(state)
    it.seek(position=320_000)
    state = it.get_state()
    made, make = [], eras._Eras.__call__
    monkeypatch.setattr(eras._Eras, "__call__", lambda self, number: made.append(number) or make(self, number))
    grown = mixed(rows(store, edits={320 * had: R.Grow(had) for had in range(1, 1001)}))
    batch = next(restored(mixed(rows(store)), state))
    assert made == [1000] and len(json.dumps(state)) < 8000
    assert_same(batch, gr.make_loader(grown).batch(80_000))


def write_bags(folder, count):
    recordings.write_arms(folder.with_name("all"))
    folder.mkdir(exist_ok=True)
    for file in sorted(folder.with_name("all").iterdir())[:count]:
        if not (folder / file.name).exists():
            shutil.copy(file, folder)
    shutil.rmtree(folder.with_name("all"))
    return gr.open_source(folder, fps=10, streams={"action": "/joint_states.position"})


def write_zarr(folder, count):
    shutil.rmtree(folder, ignore_errors=True)
    arrays = {name: values[: 6 * count] for name, values in replay_buffer.pusht_arrays([6] * 3).items()}
    return replay_buffer.write_buffer(folder, arrays, [6] * count)


def write_hdf5(folder, count):
    shutil.rmtree(folder, ignore_errors=True)
    return hdf5.write_aloha(folder, [6] * count)


def write_lerobot(folder, count):
    shutil.rmtree(folder, ignore_errors=True)
    return lerobot.write_lerobot(folder, [6] * count)


@pytest.mark.parametrize("write", [write_hdf5, write_lerobot, write_zarr, write_bags])
def test_any_format_is_taken_in(write, tmp_path):
    config = gr.configs.chunks(write(tmp_path / "data", 1), {"action": 0})
    it = iter(gr.make_loader(config))
    first = next(it)
    write(tmp_path / "data", 2)
    assert it.refresh()
    state = as_json(it.get_state())
    second = next(it)
    assert set(second["origin"]["episode"]) == {0, 1}
    write(tmp_path / "data", 3)
    again = restored(config, state)
    assert_same(next(again), second)
    again.seek(0)
    assert_same(next(again), first)


def test_episodes_that_do_not_come_last_are_refused(tmp_path):
    hdf5.write_aloha(tmp_path / "all", [6] * 3)
    (tmp_path / "data").mkdir()
    for number in (0, 2):
        shutil.copy(tmp_path / f"all/episode_{number}.hdf5", tmp_path / "data")
    it = iter(gr.make_loader(gr.configs.chunks(tmp_path / "data", {"action": 0})))
    shutil.copy(tmp_path / "all/episode_1.hdf5", tmp_path / "data")
    with pytest.raises(gr.DatasetError, match="New episodes must come after"):
        it.refresh()


def test_a_state_and_an_edit_refuse_episodes_that_have_shifted_and_a_refresh_those_that_are_gone(tmp_path):
    hdf5.write_aloha(tmp_path / "all", [6] * 4)
    (tmp_path / "data").mkdir()

    def gain(number):
        shutil.copy(tmp_path / f"all/episode_{number}.hdf5", tmp_path / "data")

    gain(0)
    config = gr.configs.chunks(tmp_path / "data", {"action": 0})
    leader, follower = (iter(gr.make_loader(config)) for _ in range(2))
    first = next(leader)
    gain(2)
    edit = leader.refresh()
    state = leader.get_state(before=first)  # Only the first episode is in its fingerprint.
    gain(1)
    for take_in, given_out in ((follower.apply, edit), (follower.set_state, state)):
        with pytest.raises(gr.StateError, match="Episode 1 .* is another one"):
            take_in(given_out)
    for number in (1, 2):
        (tmp_path / f"data/episode_{number}.hdf5").unlink()
    with pytest.raises(gr.DatasetError, match="had 2 episodes, and has only 1"):
        leader.refresh()


def test_a_store_that_was_made_anew_or_grows_inside_a_list_is_refused(tmp_path):
    first, last = (add(tmp_path / name, 4, 4) for name in "ab")
    alone, listed = (iter(gr.make_loader(rows(path))) for path in (first, [first, last]))
    add(last, 4)
    assert listed.refresh()
    add(first, 4)
    with pytest.raises(gr.DatasetError, match="only the last may grow"):
        listed.refresh()
    shutil.rmtree(first)
    with gr.EpisodeWriter(first) as writer:
        for _ in range(3):
            writer.add({"row": np.full(4, 9), "weight": 1.0})
    with pytest.raises(gr.DatasetError, match="another one than the run took in"):
        alone.refresh()


def test_a_split_that_moves_episodes_and_a_concatenation_are_refused(tmp_path):
    store = add(tmp_path, *[2] * 10)
    configs = [
        rows(store, filters=[T.Split("train", 0.5, seed=1, stable=False)]),
        gr.configs.concat([rows(store), rows(store)]),
    ]
    iterators = [iter(gr.make_loader(config)) for config in configs]
    add(store, *[2] * 10)
    for it, message in zip(iterators, ["stable=True", "concatenation"], strict=True):
        with pytest.raises(gr.Error, match=message):
            it.refresh()


def test_a_store_with_writers_need_not_have_both_parts_of_a_split_yet(tmp_path):
    it = iter(gr.make_loader(mixed(rows(add(tmp_path), filters=[T.Split("train", 1e-9)]), block=4)))
    add(tmp_path, 3)
    assert it.refresh() and next(it)["origin"]["dataset"].any()


def test_workers_follow_a_refresh(tmp_path):
    store = add(tmp_path / "store", 5)
    iterators = [iter(gr.make_loader(having(weighted(store), num_workers=count))) for count in (0, 1)]
    add(store, 5)
    folder = scores(store, tmp_path / "scores", [1, 8])
    for it in iterators:
        it.seek(1)
        it.refresh(weights=folder)
        it.seek(0)
    assert_same(*(join([next(it), next(it), next(it)]) for it in iterators))
    iterators[1].close()


def test_a_list_names_its_empty_store(tmp_path):
    with pytest.raises(gr.DatasetError, match="new has no episodes yet"):
        gr.open_source([add(tmp_path / "demos", 3), add(tmp_path / "new")])


@pytest.mark.parametrize("corrected", [True, False])
def test_open_x_keeps_the_statistics_that_it_began_with(tmp_path, corrected):
    def written(lengths):
        shutil.rmtree(tmp_path / "taco_play", ignore_errors=True)
        write_open_x(tmp_path, "taco_play", lengths)

    written([6, 7])
    config = gr.configs.open_x(tmp_path, "taco_play", cameras=[], split="all", corrected=corrected)
    it = iter(gr.make_loader(having(config, batch_size=4)))
    first = next(it)["action"]
    written([6, 7, 30])
    if not corrected:
        with pytest.raises(gr.ConfigError, match="would change its statistics"):
            it.refresh()
        return
    assert it.refresh()
    it.seek(position=0)
    np.testing.assert_array_equal(next(it)["action"], first)
