"""Runs every code block in the README and the guides that is not marked with what it needs."""

import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

import grain_robot as gr
from grain_robot.configs._open_x import table
from grain_robot.sources import modalities
from tests.support import ROOT, everything, take

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(\*Needs [^\n]*\*\n\n)?```(\w*)\n(.*?)```", re.DOTALL)
MODULES = {"*Needs PyTorch.*": "torch", "*Needs Lightning.*": "lightning"}


def is_installed(needs):
    return needs in MODULES and importlib.util.find_spec(MODULES[needs])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_code_runs_and_its_links_lead_somewhere(page, data, tmp_path, monkeypatch, cli, automatic_cache):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(modalities, "registered", {})
    monkeypatch.setattr(table, "_ENTRIES", dict(table._ENTRIES))
    os.symlink(data.root, "data")
    names = {"__name__": "__docs__"}
    for needs, language, code in BLOCK.findall(page.read_text()):
        assert language in ("python", "bash", "text", "diff")
        if language == "python":
            compiled = compile(code, page.name, "exec")
            if not needs or is_installed(needs.strip()):
                exec(compiled, names)
        elif language == "bash" and not needs:
            for program, *words in map(shlex.split, code.splitlines()):
                done = cli(*words)
                assert (program, done.code) == ("grain-robot", 0), done.err
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_readme_s_example_runs_in_an_empty_folder(tmp_path):
    (code,) = [code for _, language, code in BLOCK.findall(PAGES[0].read_text()) if language == "python"]
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "(8, 96, 96, 3) (8, 16, 7)\n" and f"# {done.stdout}" in code


@pytest.mark.parametrize("name", ["recipes.md", "grain.md"])
def test_the_bridge_examples_run_on_the_real_bridge(name, data, shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("data")
    os.symlink(shared / "real/rlds/bridge/1.0.0", "data/bridge")
    os.symlink(data.droid, "data/droid")
    names = {"__name__": "__docs__"}
    for _, _, code in BLOCK.findall((ROOT / "docs" / name).read_text()):
        exec(compile(code, name, "exec"), names)
    batch, source = gr.make_loader(names["config"]).batch(0), gr.open_source("data/bridge")
    assert batch["image"].shape[-3:] == (224, 224, 3) and batch["origin"]["step"].max() == 8
    episode, step = (int(batch["origin"][key][0]) for key in ("episode", "step"))
    stored = source.episode(episode, ["action", "observation/state"])
    expected = stored["action"] if name == "grain.md" else np.diff(stored["observation/state"], axis=0)
    assert (batch["actions"][0, 0, :6] == expected[step, :6]).all()


def example(page, containing):
    return next(code for _, _, code in BLOCK.findall((ROOT / "docs" / page).read_text()) if containing in code)


@pytest.mark.parametrize("is_real", [False, True])
def test_three_robots_are_normalised_in_under_twenty_lines(is_real, request, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("data")
    real = {"bridge": "rlds/bridge/1.0.0", "agilex": "lerobot/agilex_v21", "gr1": "lerobot/gr1_picknplace_v20"}
    for name, path in real.items():
        os.symlink(request.getfixturevalue("shared") / "real" / path if is_real else data.root / name, f"data/{name}")
    code, names = example("mixing.md", "def robot"), {}
    assert len(code.splitlines()) < 20 and "lambda" not in code
    exec(code, names)
    rows = take(names["robots"], 1)
    widths = rows["dimension_masks/actions"].sum(axis=1)
    assert set(zip(rows["origin/dataset"], widths, strict=True)) == {(0, 7), (1, 14), (2, 26)}
    for name in ("widowx", "agilex", "gr1"):
        stats = gr.compute_stats(names["robots"], ["actions"], dataset=name, padding=False)["actions"]
        assert np.abs(stats.mean).max() < 1e-3 and set(stats.std.round(2)) == {0, 1}
    for name, path, field, gripper in [("widowx", "bridge", "observation/state", 6), ("gr1", "gr1", "action", 34)]:
        source, stored = names[name].path, gr.open_source(f"data/{path}").episode(0, [field])[field]
        actions = source.episode(0, ["actions"])["actions"]
        assert source.fps == names["agilex"].path.fps == 15
        assert set(actions[:, gripper]) <= set(stored[:, gripper]) and not set(actions[:, 0]) <= set(stored[:, 0])


def test_a_folder_of_bags_gives_a_batch_in_under_fifteen_lines(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("data")
    os.symlink(shared / "reference/recordings/ros2_mcap", "data/bags")
    code, names = example("recordings.md", "make_loader"), {}
    exec(code, names)
    assert len(code.splitlines()) < 15 and names["batch"]["action"].shape == (32, 16, 7)


def test_two_robots_and_captions_are_co_trained_and_served_in_under_thirty_lines(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.symlink(data.root, "data")
    code, names = example("co-training.md", "T.Choose"), {}
    exec(code, names)
    assert len(code.splitlines()) < 30 and "class " not in code
    rows = take(names["config"], 4)
    assert (np.bincount(rows["origin/dataset"][:32]) == [16, 8, 8]).all()
    assert {"", "reach", "lift", "how bright?"} < set(rows["prompt"])
    assert 0.5 < rows["present/wrist"][rows["origin/dataset"] == 0].mean() < 0.9
    assert not rows["masks/actions"][rows["origin/dataset"] == 2].any() and np.abs(rows["actions"]).max() <= 1.5
    assert names["inputs"]["prompt"] == "fold the towel" and not names["inputs"]["present"]["wrist"]
    stats = names["stats"]["bridge"]["actions"]
    np.testing.assert_allclose(names["command"]["actions"], (stats.q01 + stats.q99)[:, :7] / 2, atol=1e-3)


def test_two_rates_give_chunks_of_the_same_duration(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.symlink(data.root, "data")
    names = {}
    exec(example("co-training.md", "def at_10_hz"), names)
    for robot in ("widowx", "agilex"):
        np.testing.assert_allclose(gr.serving(names["config"], robot).windows["actions"], np.arange(8) / 10)


def test_the_dagger_loop_learns_from_every_round(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(example("rollouts.md", "def expert"), names)
    rows = take(names["config"], 4)
    assert set(rows["origin/episode"][rows["origin/dataset"] == 1]) == {0, 1, 2}
    assert (np.ones(3) @ names["weights"] < -0.2).all()


def test_the_loop_of_rollouts_is_killed_and_resumed_in_under_forty_lines(tmp_path):
    code = example("rollouts.md", "SIGKILL")
    (tmp_path / "loop.py").write_text(code)
    subprocess.run([sys.executable, "loop.py"], cwd=tmp_path, check=True, capture_output=True, timeout=300)
    state, _ = json.loads((tmp_path / "state.json").read_text())
    assert len(code.splitlines()) < 40 and state["histories"][1]["start"] == 0
    assert state["histories"][1]["weights"][-1][1].endswith("scores/2")


def test_a_lab_s_layout_is_described_in_under_ten_lines():
    assert len(example("hdf5.md", "files=").splitlines()) < 10


def test_the_n_step_recipe_sums_the_rewards_up_to_the_episodes_end(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.symlink(data.root, "data")
    names = {"gr": gr, "np": np, "R": gr.recipes}
    exec(example("stages.md", "def n_step"), names)
    rows, episode = everything(names["transitions"]), gr.open_source(data.bridge).episode(0)
    assert len(episode["reward"]) == 5
    assert rows["done"][:6].tolist() == [False, False, True, True, True, False]
    expected = [sum(r * 0.99**i for i, r in enumerate(episode["reward"][t : t + 3])) for t in range(5)]
    np.testing.assert_allclose(rows["reward"][:5], expected, 1e-6)
    assert (rows["next_state"][:5] == episode["observation/state"][[3, 4, 4, 4, 4]]).all()
