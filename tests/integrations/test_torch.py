"""Runs where PyTorch is installed."""

import itertools
import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import grain_robot as gr
from grain_robot.core.tree import flatten
from tests.support import ROOT, having, rows_config, wait_until

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
make_loader = gr.integrations.torch.make_loader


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


def test_a_loop_starts_at_the_loaded_state_and_the_next_one_at_the_start():
    config = rows_config([10], batch_size=3, num_epochs=2)
    loader, expected = make_loader(config), rows(gr.make_loader(config))
    assert len(loader) == 7 and rows(itertools.islice(loader, 2)) == expected[:2]
    resumed = make_loader(config)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    iter(resumed)
    assert resumed.state_dict() == loader.state_dict()
    assert (rows(resumed), rows(resumed)) == (expected[2:], expected)
    with pytest.raises(gr.StateError):
        make_loader(having(config, seed=1)).load_state_dict(loader.state_dict())


def test_processes_that_would_all_get_the_same_samples_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(gr.ConfigError, match="init_process_group"):
        make_loader(rows_config([10]))
    with pytest.raises(gr.ConfigError, match="world_size 3"):
        make_loader(rows_config([10]), rank=0, world_size=3)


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
