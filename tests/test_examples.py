import contextlib
import json
import re
import runpy
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

import grain_robot as gr
from tests.support import ROOT, assert_same_source, everything, free_port, take, wait_until


@pytest.fixture(scope="module")
def robomimic():
    return runpy.run_path(str(ROOT / "examples/hdf5_source.py"))["RobomimicSource"]


def test_a_users_format_works_with_chunks_mix_and_convert(robomimic, data, tmp_path):
    with h5py.File(tmp_path / "x.hdf5", "w") as file:
        for number in (10, 2):
            file[f"data/demo_{number}/actions"] = np.full((number, 2), float(number))
            file[f"data/demo_{number}/obs/camera"] = np.full((number, 4, 4, 3), number, "u1")
        file["mask/valid"] = [b"demo_10", b"demo_77"]
    source = robomimic(tmp_path / "x.hdf5")
    config = gr.configs.chunks(source, {"actions": [0, 1], "obs/camera": 0})
    assert everything(config)["obs/camera"][:, 0, 0, 0].tolist() == [2] * 2 + [10] * 10
    gr.convert(source, tmp_path / "store")
    assert_same_source(gr.open_source(tmp_path / "store"), source)
    members = [gr.configs.chunks(path, {"actions": 0}) for path in (source, tmp_path / "store")]
    members[0].filters = gr.transforms.Where(lambda metadata: not metadata["mask/valid"])
    assert set(take(gr.configs.mix(members, [1, 1]), 1)["actions"].flat) == {2, 10}


def test_real_robomimic(robomimic, shared):
    path = shared / "real/robomimic/lift_ph/lift_low_dim.hdf5"
    with h5py.File(path) as file:
        expected = np.concatenate([file[f"data/demo_{number}/actions"] for number in (0, 1)])
    assert (everything(gr.configs.chunks(robomimic(path), {"actions": 0}))["actions"] == expected).all()


def test_pusht_beats_the_mean_action(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(data.pusht), "--steps=60", f"--plot={tmp_path}/plot.png"])
    runpy.run_path(str(ROOT / "examples/train_pusht.py"), run_name="__main__")
    errors = dict(re.findall(r"validation error of (.*): (.*)", capsys.readouterr().out))
    assert float(errors["the policy"]) < float(errors["the mean action"])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@contextlib.contextmanager
def training(checkpoints, processes, devices, steps):
    command = [sys.executable, ROOT / "examples/train_multihost.py", f"--checkpoints={checkpoints}", "--digests"]
    command += [f"--steps={steps}", "--save-every=10", f"--cpu-devices={devices}", f"--processes={processes}"]
    command += [f"--coordinator=127.0.0.1:{free_port()}"] * (processes > 1)
    log = checkpoints.with_suffix(".log")
    with log.open("w") as out:
        started = [subprocess.Popen([*command, f"--process-id={rank}"], stdout=out) for rank in range(processes)]
    try:
        yield started
    finally:
        for process in started:
            process.kill()
            process.wait()


def logged(checkpoints):
    lines = re.findall(r'\{"step".*\}', checkpoints.with_suffix(".log").read_text())
    return {line["step"]: line for line in map(json.loads, lines)}


def finish(checkpoints, processes, devices, steps):
    with training(checkpoints, processes, devices, steps) as started:
        assert [process.wait(300) for process in started] == [0] * processes
    return logged(checkpoints)


def test_a_killed_run_resumes_exactly_on_other_numbers_of_processes(tmp_path):
    with training(tmp_path / "killed", 2, 2, 10**6) as started:
        wait_until(lambda: (tmp_path / "killed/10").exists() or any(each.poll() is not None for each in started), 300)
    saved = max(int(folder.name) for folder in (tmp_path / "killed").iterdir() if folder.name.isdigit())
    runs = [{step: line for step, line in logged(tmp_path / "killed").items() if step < saved + 9}]
    for processes, devices in ((1, 4), (4, 1)):
        runs.append(
            finish(shutil.copytree(tmp_path / "killed", tmp_path / f"on{processes}"), processes, devices, saved + 9)
        )
        assert list(runs[-1]) == list(range(saved, saved + 9))
    uninterrupted = finish(tmp_path / "whole", 1, 1, saved + 9)
    assert len({line["batch"] for line in uninterrupted.values()}) == saved + 9
    assert uninterrupted[saved]["loss"] < uninterrupted[0]["loss"]
    for step, line in (item for run in runs for item in run.items()):
        assert line["batch"] == uninterrupted[step]["batch"]
        assert line["loss"] == pytest.approx(uninterrupted[step]["loss"], rel=1e-4)


def test_the_curated_run_on_real_bridge_data(shared, tmp_path, monkeypatch):
    file = ROOT / "examples/curate.py"
    monkeypatch.setattr(sys, "argv", [file.name, str(shared / "real/rlds/bridge/1.0.0"), str(tmp_path)])
    names = runpy.run_path(str(file))
    assert len(file.read_text().splitlines()) < 40
    assert names["damaged"] == 1 and names["episodes"] == set(range(25)) - {1} and names["state"]["position"] > 0
    samples = take(names["config"], 200)
    counts = np.unique(samples["language_instruction"][names["state"]["position"] :], return_counts=True)[1]
    assert counts.max() < 2 * counts.min()
    scores = np.loadtxt(names["scores"], delimiter=",", skiprows=1, usecols=3).reshape(25, 10)
    assert (samples["score"] == scores[samples["origin/episode"], samples["origin/step"]]).all()
    assert (samples["score"] >= np.sort(scores)[samples["origin/episode"], 2]).all()
