"""Runs where PyTorch is installed."""

import itertools
import json
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grain_robot as gr
from grain_robot.core.tree import flatten
from tests.loading.test_refreshing import add
from tests.support import ROOT, Numbers, having, join, rows_config, wait_until

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
make_loader = gr.integrations.torch.make_loader
R, T = gr.recipes, gr.transforms


def test_tensors_hold_the_numpy_batch_without_a_copy(data):
    seen = []

    def transform(batch):
        seen.append(batch["action"])
        return batch | {"half": batch["action"].astype(ml_dtypes.bfloat16), "mirrored": batch["action"][:, ::-1]}

    config = having(gr.configs.lerobot(data.lerobot), batch_size=6, transforms=(transform,))
    batch = flatten(next(iter(make_loader(config, rank=1, world_size=2))))
    assert any(batch["action"].data_ptr() == each.ctypes.data for each in seen)
    for key, expected in flatten(gr.make_loader(config, host_index=1, host_count=2).batch(0)).items():
        assert isinstance(batch[key], list if key == "task" else torch.Tensor)
        assert (batch[key] if key == "task" else batch[key].tolist()) == expected.tolist(), key
    assert batch["half"].dtype == torch.bfloat16


def rows(batches):
    return [batch["row"].tolist() for batch in batches]


def samples(batches):
    return list(itertools.chain.from_iterable(rows(batches)))


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def loaded(config, state, **arguments):
    loader = make_loader(config, **arguments)
    loader.load_state_dict(state)
    return loader


def noisy(**settings):
    return rows_config([10, 13], **{"batch_size": 4, "num_epochs": 1, "transforms": T.AddNoise("row", 0.01)} | settings)


def chain():
    return R.anchors(Numbers([10, 13])).shuffle().map(R.Chunk("row"))


FINITE = {
    "plain": noisy,
    "pooled": lambda: gr.experimental.pooled(noisy(), 2, 4),
    "concat": lambda: having(gr.configs.concat([noisy(), noisy()]), batch_size=4, num_epochs=1),
    "chain": lambda: gr.configs.from_dataset(chain().batch(4)),
}


@pytest.mark.parametrize("name", FINITE)
def test_shuffled_loops_are_the_epochs_of_a_longer_run_and_end_with_a_short_batch(name):
    loader = make_loader(FINITE[name]())
    loops = [rows(loader) for _ in range(3)]
    assert [len(loop) for loop in loops] == [len(loader)] * 3 and len(loops[0][-1]) < 4
    longer = having(FINITE[name](), num_epochs=3)
    if name == "concat":
        longer.configs = [having(member, num_epochs=3) for member in longer.configs]
    longer = join(gr.make_loader(longer))
    assert [row for loop in loops for batch in loop for row in batch] == longer["row"][longer["valid"]].tolist()


def test_an_unshuffled_loop_starts_again_whatever_came_before():
    loader = make_loader(noisy(shuffle=False))
    first = rows(loader)
    assert rows(loaded(noisy(shuffle=False), saved(loader))) == rows(loader) == first
    next(iter(loader))
    assert rows(loader) == first


def test_ranks_stay_in_step_with_a_filled_last_batch():
    ends = [list(make_loader(noisy(), rank=rank, world_size=2))[-1]["valid"].tolist() for rank in range(2)]
    assert ends == [[True, True], [True, False]]


def test_loops_that_are_broken_off_go_through_all_samples():
    for num_epochs in (1, None):
        loader = make_loader(rows_config([48], batch_size=4, num_epochs=num_epochs))
        assert sorted(row for _ in range(6) for row in samples(itertools.islice(loader, 2))) == list(range(48))


@given(st.lists(st.integers(0, 7), max_size=4))
def test_a_whole_loop_has_each_sample_once_whatever_was_broken_off_before(lengths):
    loader = make_loader(rows_config([23], batch_size=4, num_epochs=1))
    for length in lengths:
        list(itertools.islice(loader, length))
    whole = rows(loader)
    assert len(whole) == len(loader) and sorted(itertools.chain(*whole)) == list(range(23))


@given(st.integers(0, 6), st.integers(0, 14), st.sampled_from([3, 4]))
def test_a_state_of_any_batch_finishes_its_loop_and_goes_on_into_the_next(looked_at, saved_after, batch_size):
    loader = make_loader(noisy())
    list(itertools.islice(loader, looked_at))
    states, later = [], []
    for _ in range(4):
        for batch in loader:
            iter(loader)
            states.append(saved(loader))
            later.append(batch["row"].tolist())
    resumed = loaded(noisy(batch_size=batch_size), states[saved_after])
    iter(resumed)
    loops = [samples(resumed), samples(resumed)]
    expected = list(itertools.chain(*later[saved_after + 1 :]))
    assert loops[0] and len(loops[1]) == 23 and loops[0] + loops[1] == expected[: len(loops[0]) + 23]


@pytest.mark.parametrize(("limit", "says_the_epoch"), [(2, False), (3, False), (4, True), (5, True)])
def test_loops_that_are_broken_off_resume_between_them(limit, says_the_epoch):
    def run(loader, epochs):
        for epoch in epochs:
            if says_the_epoch:
                loader.sampler.set_epoch(epoch)
            yield rows(itertools.islice(loader, limit)), saved(loader)

    whole = list(run(make_loader(noisy()), range(7)))
    for epoch, (_, state) in enumerate(whole[:-1], 1):
        resumed = run(loaded(noisy(), state), range(epoch, 7))
        assert [batches for batches, _ in resumed] == [batches for batches, _ in whole[epoch:]]


@pytest.mark.parametrize("position", [8, 23])
def test_an_earlier_releases_state_finishes_its_loop_and_asks_before_the_next(position):
    state = saved(make_loader(noisy())) | {"version": 2, "position": position}
    loader, fresh = loaded(noisy(), state), make_loader(noisy())
    expected = samples(fresh)[position:] + samples(fresh)
    assert position == 23 or samples(loader) == expected[:15]
    with pytest.raises(gr.StateError, match=r"accepted_corrections = \['new_loops'\]"):
        rows(loader)
    loader = loaded(noisy(accepted_corrections=["new_loops"]), state)
    assert (samples(loader) + samples(loader))[: len(expected)] == expected


def test_a_state_of_another_stream_or_with_a_wrong_loop_is_refused():
    state = saved(make_loader(noisy()))
    for config, wrong in ((noisy(seed=1), state), (noisy(), state | {"loop_start": "4"})):
        with pytest.raises(gr.StateError):
            loaded(config, wrong)


def test_loops_over_a_run_that_a_slice_ends_go_on_but_those_over_a_part_stay_in_it():
    mixture = R.mix([chain(), chain()])
    loader = make_loader(gr.configs.from_dataset(mixture[:8].batch(4)))
    assert samples(loader) + samples(loader) == mixture.take(range(16))["row"].tolist()
    loader = make_loader(gr.configs.from_dataset(chain().batch(4, drop_remainder=True)))
    assert [samples(loader), samples(loader)] == [chain().take(range(n, n + 20))["row"].tolist() for n in (0, 23)]
    loader = make_loader(gr.configs.from_dataset(chain()[:8].batch(4)))
    assert set(samples(loader)) == set(samples(loader))


def test_loops_follow_a_dataset_that_grows():
    loader = make_loader(rows_config([6, 3], batch_size=2, num_epochs=1, edits={12: R.Grow(had=1)}))
    assert [sorted(samples(loader)) for _ in range(4)] == [list(range(count)) for count in (6, 6, 9, 9)]


def test_a_recurrent_loop_starts_its_lanes_anew():
    loader = make_loader(gr.experimental.contiguous(noisy()))
    next(iter(loader))
    assert next(iter(loader))["is_first"].all()


def test_the_rank_is_looked_up_when_a_loop_begins_also_in_a_pickled_loader(monkeypatch):
    loader = make_loader(noisy(transforms=lambda batch: batch))
    for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    expected = gr.make_loader(noisy(transforms=()), host_index=1, host_count=2)
    assert rows(pickle.loads(pickle.dumps(loader)))[:-1] == rows(loader)[:-1] == rows(expected)[:-1]
    with pytest.raises(gr.ConfigError, match="2 PyTorch ranks.*host_count=1"):
        gr.make_loader(noisy())


def test_processes_that_would_all_get_the_same_samples_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = make_loader(rows_config([10]))
    with pytest.raises(gr.ConfigError, match="init_process_group"):
        iter(loader)
    with pytest.raises(gr.ConfigError, match="world_size 3"):
        make_loader(rows_config([10]), rank=0, world_size=3)
    with pytest.raises(TypeError, match="num_epochs"):
        len(loader)


def test_pinning_follows_the_gpu(caplog):
    batch = next(iter(make_loader(rows_config([10]), pin_memory=True)))
    assert batch["row"].is_pinned() == torch.cuda.is_available() == ("no effect" not in caplog.text)


TRAINER = """
import json, pathlib, sys
import torch, torch.distributed as dist
import grain_robot as gr

path, folder, rank, world = sys.argv[1], pathlib.Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
dist.init_process_group("gloo", init_method=f"file://{folder}/meeting{world}", rank=rank, world_size=world)
config = gr.configs.lerobot(path, {"action": [0, 0.1]})
config.update(batch_size=4, transforms=(gr.transforms.AddNoise("action", 1.0),))
loader, state = gr.integrations.torch.make_loader(config), folder / "state.pt"
if state.exists():
    loader.load_state_dict(torch.load(state))
for count, batch in enumerate(loader, 1):
    parts = [torch.empty_like(batch["action"]) for _ in range(world)]
    dist.all_gather(parts, batch["action"])
    if rank == 0:
        print(json.dumps(torch.cat(parts).tolist()), flush=True)
    if world > 1 and rank == 0 and count == 5:
        torch.save(loader.state_dict(), folder / "unfinished")
        (folder / "unfinished").rename(state)
    if world == 1 and count == 20:
        break
dist.destroy_process_group()
assert not sys.modules["jax._src.xla_bridge"].backends_are_initialized()
"""


def test_two_killed_processes_resume_on_one_and_start_no_jax_backend(data, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    command = [sys.executable, "-c", TRAINER, data.lerobot, tmp_path]
    with (tmp_path / "log").open("w") as log:
        started = [subprocess.Popen([*command, rank, "2"], stdout=log, cwd=ROOT) for rank in "01"]
    try:
        wait_until(lambda: (tmp_path / "state.pt").exists() or any(each.poll() is not None for each in started))
    finally:
        for process in started:
            process.kill()
            process.wait()
    resumed = subprocess.run([*command, "0", "1"], stdout=subprocess.PIPE, text=True, check=True).stdout
    before, after = (
        [json.loads(line) for line in text.splitlines()[:most] if line.startswith("[[")]
        for text, most in (((tmp_path / "log").read_text(), 9), (resumed, None))
    )
    config = gr.configs.lerobot(data.lerobot, {"action": [0, 0.1]})
    loader = gr.make_loader(having(config, batch_size=4, transforms=(gr.transforms.AddNoise("action", 1.0),)))
    np.testing.assert_array_equal(before[:5] + after, [loader.batch(n)["action"] for n in range(25)])


def test_a_look_at_the_first_batch_inside_a_loop_leaves_its_state(data):
    loader = make_loader(having(gr.configs.chunks(data.bridge, {"action": 0}), batch_size=4))
    for step, _ in zip(range(5), loader, strict=False):
        if step == 2:
            next(iter(loader))
    assert loader.state_dict()["position"] == 20


def test_a_loop_that_is_under_way_goes_back_to_a_state_that_is_loaded():
    loader = make_loader(rows_config([23], batch_size=4, num_epochs=1))
    loop = iter(loader)
    next(loop)
    state = loader.state_dict()
    expected = [next(loop)["row"].tolist() for _ in range(2)]
    loader.load_state_dict(state)
    again = [batch["row"].tolist() for batch in loop]
    assert again[:2] == expected and len(again) == 5


def test_the_second_loop_fills_the_automatic_cache_and_the_third_reads_it(data, automatic_cache):
    loader = make_loader(having(gr.configs.lerobot(data.lerobot), num_epochs=1))
    iter(loader)  # Frameworks make iterators that they never use.
    rates = []
    for _ in range(3):
        loop = iter(loader)
        for _ in range(len(loader)):
            next(loop)
        rates.append(loop._batches.metrics().get("frame_cache_hit_rate"))
    assert rates[0] is None and rates[1] < rates[2] == 1


def all_rows(batches):
    return list(itertools.chain(*rows(batches)))


def test_a_refresh_holds_in_the_loop_under_way_in_later_ones_and_after_a_resume(tmp_path):
    config = having(gr.configs.chunks(add(tmp_path, 8), {"row": 0}), batch_size=4, num_epochs=1)
    loader, other_rank = make_loader(config), make_loader(config, rank=1, world_size=2)
    loop, other_loop = iter(loader), iter(other_rank)
    next(loop), next(other_loop)
    add(tmp_path, 4)
    other_rank.apply(loader.refresh())
    state = json.loads(json.dumps(loader.state_dict()))
    rest = all_rows(loop)
    assert sorted(rest) == list(range(12)) and all_rows(other_loop) == [row for n, row in enumerate(rest) if n % 4 > 1]
    add(tmp_path, 4)
    assert loader.refresh() and len(loader) == 4 and sorted(all_rows(loader)) == list(range(16))
    resumed = pickle.loads(pickle.dumps(make_loader(config)))
    resumed.load_state_dict(state)
    assert all_rows(resumed) == rest and sorted(all_rows(resumed)) == list(range(12))


def test_a_loader_that_starts_each_loop_again_has_the_new_episodes_in_the_next(tmp_path):
    loader = make_loader(having(gr.configs.chunks(add(tmp_path, 3), {"row": 0}), shuffle=False, num_epochs=1))
    assert all_rows(loader) == [0, 1, 2]
    add(tmp_path, 2)
    assert loader.refresh() and all_rows(loader) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("batches", [3, 4])
def test_a_refresh_in_a_loop_that_has_come_round_leaves_the_stream_so_far(tmp_path, batches):
    config = having(gr.configs.chunks(add(tmp_path, 8), {"row": 0}), batch_size=2, num_epochs=1)
    loader, other_rank = make_loader(config), make_loader(config, rank=1, world_size=2)
    for each in (loader, other_rank):
        for _ in range(2):  # The next loop starts inside the first lap, and ends with that lap's start.
            next(iter(each))
    loop, other_loop = iter(loader), iter(other_rank)
    seen = all_rows(itertools.islice(loop, batches - 1))
    list(itertools.islice(other_loop, batches - 1))
    add(tmp_path, 4)
    edit = loader.refresh()
    other_rank.apply(edit)
    assert edit["position"] == 8 and other_rank.state_dict() == loader.state_dict()
    assert sorted(seen + all_rows(loop)) == list(range(8)) and sorted(all_rows(loader)) == list(range(12))
