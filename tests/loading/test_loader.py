import functools
import itertools
import json
import threading

import grain
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grain_robot as gr
from grain_robot.core.tree import flatten
from tests.support import PRESETS, Numbers, assert_same, flip, having, join, rows_config, take, wait_until
from tests.writers import hdf5


@pytest.fixture(scope="module")
def stream(data):
    return functools.cache(lambda name: take(having(PRESETS[name](data), batch_size=48, num_threads=1), 1))


def rows_of(batch, start, stop):
    return {key: value[start:stop] for key, value in flatten(batch).items()}


@pytest.mark.parametrize("name", PRESETS)
@settings(max_examples=4)
@given(st.integers(1, 8), st.integers(1, 6), st.integers(0, 3), st.integers(1, 8), st.integers(1, 6))
def test_any_batch_size_and_thread_count_give_and_resume_one_stream(
    data, stream, name, size, threads, count, size2, threads2
):
    with iter(gr.make_loader(having(PRESETS[name](data), batch_size=size, num_threads=threads))) as it:
        batches = [next(it) for _ in range(count)]
        state = json.loads(json.dumps(it.get_state()))
    with iter(gr.make_loader(having(PRESETS[name](data), batch_size=size2, num_threads=threads2))) as it:
        it.set_state(state)
        batches += [next(it), next(it)]
    assert_same(join(batches), rows_of(stream(name), 0, count * size + 2 * size2))


@pytest.mark.parametrize("name", PRESETS)
def test_samples_and_direct_batches_are_that_stream(data, stream, name):
    config = having(PRESETS[name](data), batch_size=5)
    dataset, loader = gr.make_dataset(config), gr.make_loader(config)
    assert isinstance(dataset, grain.MapDataset) and isinstance(loader, grain.IterDataset)
    assert isinstance(iter(loader), grain.DatasetIterator)
    assert_same(dataset[7], {key: value[7] for key, value in stream(name).items()})
    batch = flatten(loader.batch(3))
    assert_same(batch, rows_of(stream(name), 15, 20))
    assert all(value.flags.writeable for value in batch.values())
    assert not any(
        np.shares_memory(a, b)
        for a, b in itertools.combinations([*batch.values(), *flatten(loader.batch(3)).values()], 2)
    )


@pytest.mark.parametrize("name", [name for name in PRESETS if name not in ("mix", "concat")])
def test_a_converted_dataset_gives_the_same_stream_and_takes_the_state(data, stream, tmp_path, name):
    config = having(PRESETS[name](data), batch_size=24)
    with iter(gr.make_loader(config)) as it:
        it.seek(1)
        state = it.get_state()
    gr.convert(config.path, tmp_path / "store", num_workers=1)
    with iter(gr.make_loader(having(config, path=tmp_path / "store"))) as it:
        it.set_state(state)
        assert it.get_state() == state
        assert_same(next(it), rows_of(stream(name), 24, 48))


@given(st.integers(1, 30), st.integers(1, 9), st.integers(1, 3))
def test_a_finite_run_counts_every_sample_once_and_can_be_extended(count, size, epochs):
    loader = gr.make_loader(rows_config([count], batch_size=size, num_epochs=epochs))
    it = iter(loader)
    rows = join(list(it))
    assert len(rows["valid"]) == size * loader.num_batches == -(-count * epochs // size) * size
    assert (rows["valid"] == (np.arange(len(rows["valid"])) < count * epochs)).all()
    assert (np.sort(rows["row"][rows["valid"]].reshape(epochs, count)) == np.arange(count)).all()
    assert next(it, None) is None and len(gr.make_dataset(rows_config([count], num_epochs=epochs))) == count * epochs
    with pytest.raises(IndexError):
        loader.batch(loader.num_batches)
    longer = iter(gr.make_loader(rows_config([count], batch_size=count)))
    longer.set_state(it.get_state())
    assert_same(next(longer), gr.make_loader(rows_config([count], batch_size=count)).batch(epochs))


def test_restoring_far_out_replays_nothing():
    source = Numbers([100])
    loader = gr.make_loader(having(gr.configs.chunks(source, {"image": 0}), batch_size=4, num_threads=1))
    saved, it = iter(loader), iter(loader)
    saved.seek(10**12)
    it.set_state(saved.get_state())
    batch = next(it)
    it.close()
    assert len(source.pictures_read) <= 3 * 4
    assert_same(batch, loader.batch(10**12))


def test_the_next_batches_are_built_while_the_loop_works():
    built = []
    with iter(
        gr.make_loader(
            rows_config(
                [9], num_threads=1, transforms=(lambda batch: built.append(threading.current_thread()) or batch,)
            )
        )
    ) as it:
        next(it)
        wait_until(lambda: len(built) == 3)
        assert it.get_state()["position"] == 32 and threading.current_thread() not in built
    assert not any(thread.is_alive() for thread in built)
    with pytest.raises(gr.ConfigError, match="closed"):
        next(it)


def test_a_damaged_record_is_named_and_retried_or_stepped_over(data, copy):
    root = copy(data.store)
    loader = gr.make_loader(having(gr.configs.droid(root, split="val"), batch_size=4, shuffle=False))
    expected, it = [loader.batch(n) for n in range(8)], iter(loader)
    cell = gr.open_source(root, "val")._inner._contents.cells(
        "observation/wrist_image_left", np.array([len(gr.open_source(root)) + 17])
    )
    damage = functools.partial(flip, next(root.glob("val-*")), int(cell["offset"][0]) + 100)
    damage()
    for n in range(4):
        assert_same(next(it), expected[n])
    state = it.get_state()
    for _ in range(2):
        with pytest.raises(
            gr.DatasetError,
            match=r"val-00002-of-00003.array_record.*episode 1, step 2: checksum.*seek\(5\) on every host",
        ):
            next(it)
        assert it.get_state() == state
    it.seek(5)
    assert_same(next(it), expected[5])
    damage()
    it.set_state(state)
    assert_same(next(it), expected[4])


def test_metrics():
    config = having(gr.configs.mix([rows_config([64]), rows_config([512])], [1, 1]), batch_size=512)
    with iter(gr.make_loader(config)) as it:
        assert set(it.metrics().values()) == {0}
        next(it), next(it)
        metrics = it.metrics()
    assert (metrics["epochs/0"], metrics["epochs/1"]) == (8, 1)
    assert metrics["samples_per_second"] > 0 and metrics["wait_seconds"] > 0 and 0 < metrics["wait_fraction"] <= 1
    assert "position 1024" in repr(it) and "512 samples an epoch" in repr(it)


def test_after_a_change_of_batch_size_the_advice_steps_over_one_batch_and_no_more():
    class Damaged(Numbers):
        def read(self, field, rows):
            if 13 in rows:
                raise gr.DamagedRowError("file", "it is damaged", field, 13, 0, 13)
            return super().read(field, rows)

    it = iter(gr.make_loader(having(gr.configs.chunks(Damaged([40]), {"row": 0}), batch_size=4, shuffle=False)))
    it.seek(position=10)
    with pytest.raises(gr.DamagedRowError, match=r"seek\(position=14\) on every host") as caught:
        next(it)
    assert caught.value.step == 13
    it.seek(position=14)
    assert next(it)["row"].tolist() == [14, 15, 16, 17]


def test_changing_what_peek_returned_changes_no_batch():
    loader = gr.make_loader(rows_config([99]))
    it = iter(loader)
    peeked = it.peek()
    assert_same(peeked, loader.batch(0))
    peeked["row"][:] = -1
    del peeked["valid"], peeked["origin"]["step"]
    assert_same(next(it), loader.batch(0))
    assert_same(it.peek(), loader.batch(1))


def test_a_loader_behaves_as_grains_datasets_do():
    finite, endless = (gr.make_loader(rows_config([70], num_epochs=epochs)) for epochs in (1, None))
    assert len(finite) == 3 and endless
    with pytest.raises(TypeError, match="num_epochs"):
        len(endless)
    stacks = list(finite.stack(2))
    assert [each["row"].shape for each in stacks] == [(2, 32), (1, 32)]
    assert (stacks[0]["row"][1] == finite.batch(1)["row"]).all()
    it = iter(finite)
    it.close()
    with pytest.raises(ValueError, match="closed"):
        next(it)


def test_a_few_numbers_from_memory_take_one_thread_unless_more_are_asked_for(data, monkeypatch, tmp_path):
    monkeypatch.setattr("grain_robot.threads.usable_cores", lambda: 8)

    def threads_for(field, **settings):
        return gr.make_loader(having(gr.configs.chunks(data.pusht, {field: 0}), **settings))._producer.threads

    assert [threads_for("action"), threads_for("action", num_threads=3)] == [1, 3]
    assert threads_for("action", transforms=(lambda batch: batch,)) == 8
    assert threads_for("img") == 1  # These small frames are decoded once, and kept in memory.
    assert gr.make_loader(gr.configs.droid(data.droid))._producer.threads == 8
    small_plain_frames = gr.configs.chunks(hdf5.write_aloha(tmp_path / "raw", [3], False), {hdf5.CAMERA: 0})
    assert gr.make_loader(small_plain_frames)._producer.threads == 1


def test_a_file_that_is_away_gets_no_advice_to_go_past_damage(data, copy, tmp_path):
    root = copy(data.aloha)
    config = gr.configs.chunks(root, {"action": range(3)})
    config.on_damage = "redraw"
    loader = gr.make_loader(config)
    (root / "episode_1.hdf5").rename(tmp_path / "elsewhere")
    with pytest.raises(gr.DamagedRowError, match=r"episode_1\.hdf5.*seek\(1\)") as raised:
        next(iter(loader))
    assert "config.on_damage" not in str(raised.value)
