"""What every later release must keep: the public names, the stream, and the files that users stored.

Never regenerate `stored/` or a digest here. A new format version adds its own sample beside the old.
"""

import dataclasses
import hashlib
import importlib
import inspect
import json
import os
import re
import shutil

import numpy as np
import pytest

import grain_robot as gr
from tests.support import ROOT, Numbers, assert_same, having, join, take

STORED, STORED_2 = ROOT / "tests/stored/v1", ROOT / "tests/stored/v2"
PUBLIC = {
    "": "ConfigError DamagedRowError DatasetError EpisodeWriter Error StateError Stats annotate checkpoint "
    "compute_stats configs convert experimental integrations load_stats make_dataset make_loader open_source quality "
    "recipes save_stats serving sources transforms",
    ".checkpoint": "restore_args save_args",
    ".configs": "chunks concat custom diffusion_policy droid from_dataset lerobot minestudio minestudio_events mix "
    "open_x open_x_mix register_open_x rewind umi umi_steps",
    ".integrations.openpi": "compute_norm_stats create_data_loader save_state",
    ".integrations.torch": "make_loader",
    ".recipes": "Anchors Balanced Chunk Computed Exclude Filter Grow KeySpec Mask Plan Reader Recipe Sampler "
    "StepsToEnd Weighted anchors future_step mix",
    ".sources": "DamagedRowError EpisodeSource Field SourceInfo SourceView Stream register_modality",
    ".transforms": "AbsoluteActions AbsolutePoses ActionsFromStates AddNoise AgentActions BinarizeGripper Cast Choose "
    "ColorJitter Concatenate DeltaActions Derive Drop Dropout EnvActions EveryNth FillCamera GripperFromCommands Join "
    "Keep KeepRanges Keys NonIdle Normalize PadDimensions PerSample RandomCrop RandomTransform RelativePoses Rename "
    "Seconds Select SkipUnlabelled Split TakeDimensions Tokenize Transform Trim Unnormalize Where Window",
}


def is_documented(value):
    """A dataclass or named tuple that has no docstring is given its signature as one."""
    return bool(value.__doc__) and not value.__doc__.startswith(f"{getattr(value, '__name__', '')}(")


def test_a_generated_docstring_does_not_count():
    assert not is_documented(dataclasses.make_dataclass("Bare", ["size"]))


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_are_these_and_the_reference_has_their_signatures(name):
    module, reference = importlib.import_module(f"grain_robot{name}"), (ROOT / "docs/api.md").read_text()
    assert module.__all__ == PUBLIC[name].split()
    for each in module.__all__:
        value = getattr(module, each)
        assert is_documented(value) and re.search(rf"[`.]{each}\b", reference), each
        if inspect.isfunction(value) or f"`{each}(" in reference:
            parameters = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
            assert f"`{each}{inspect.Signature(parameters)}`" in reference


def digest(rows, keys=None):
    return hashlib.sha256(json.dumps({key: rows[key].tolist() for key in keys or sorted(rows)}).encode()).hexdigest()[
        :16
    ]


class Draws(gr.transforms.RandomTransform):
    def apply(self, batch, keys):
        draws = {"uniform": keys.uniform("a", (2,)), "integer": keys.integers("b", 1000)}
        return batch | draws | {"normal": keys.normal("c").astype(np.float16)}


def numbers(count, **settings):
    return having(gr.configs.chunks(Numbers([7] * count), {"row": 0}), transforms=Draws(), **settings)


STREAMS = {
    "shuffle": (lambda data: numbers(9363, seed=5), "96e2cba463e93349"),
    "split": (
        lambda data: numbers(40, filters=gr.transforms.Split("val", 0.2, seed=1, stable=False)),
        "8350b0cc982cbc10",
    ),
    "mix": (
        lambda data: gr.configs.mix([numbers(3), numbers(9), numbers(1)], [0.7, 0.3, 0], {50: [1, 1.009, 2]}),
        "ba020beee4641270",
    ),
    "concat": (
        lambda data: having(gr.configs.concat([numbers(3), numbers(4)]), transforms=Draws()),
        "cb610c62e79983a0",
    ),
    "droid": (lambda data: gr.configs.droid(data.droid, cameras=()), "5c8826f419fb7f35"),
    "rewind": (
        lambda data: gr.configs.rewind(
            Numbers([9, 30, 4], task=list("a" * 9 + "b" * 30 + "cccc")), "row", 6, True, 0.5, 0.5
        ),
        "b2865b83fa1b8c51",
    ),
}


@pytest.mark.parametrize("name", STREAMS)
def test_origins_and_draws_are_the_same_on_every_stack(data, name):
    rows = take(STREAMS[name][0](data), 4)
    assert digest(rows, ["step_id", "prompt"] if name == "droid" else None) == STREAMS[name][1]


def stored_config(path):
    return having(gr.configs.droid(path, action_horizon=3), seed=7, batch_size=5)


@pytest.mark.parametrize("form", ["store", "rlds"])
def test_version_1_files_continue_the_same_stream(form, tmp_path, monkeypatch):
    root = shutil.copytree(STORED / form, tmp_path / form)
    for file in root.iterdir():
        os.utime(file, (0, 0))  # An index is named for its shards' times, which git does not keep.
    monkeypatch.setenv("GRAIN_ROBOT_INDEX", str(shutil.copytree(STORED / "indexes", tmp_path / "indexes")))
    monkeypatch.setenv("GRAIN_ROBOT_CACHE", str(tmp_path / "cache"))
    with iter(gr.make_loader(stored_config(root))) as it:
        it.set_state(json.loads((STORED / "state.json").read_text()))
        assert digest(join(next(it) for _ in range(4))) == "2eec250ac38086a6"
    assert gr.open_source(root, "val").episode_metadata(0)["calibration"].tolist() == [[1, 0], [0, 1]]
    assert not (tmp_path / "cache").exists(), "the stored index was not used"


def test_a_version_2_index(tmp_path, monkeypatch):
    root = shutil.copytree(STORED_2 / "rlds", tmp_path / "rlds")
    for file in root.iterdir():
        os.utime(file, (0, 0))
    monkeypatch.setenv("GRAIN_ROBOT_INDEX", str(shutil.copytree(STORED_2 / "indexes", tmp_path / "indexes")))
    monkeypatch.setenv("GRAIN_ROBOT_CACHE", str(tmp_path / "cache"))
    source = gr.open_source(root)
    assert source.episode_lengths.tolist() == [2, 1]
    for row in range(3):
        picture = (np.arange(192) + row).reshape(8, 8, 3).astype(np.uint8)
        assert_same(source[row], {"row": row, "picture": picture, "points": np.full((row, 2), row, np.float32)})
    assert not (tmp_path / "cache").exists(), "the stored index was not used"


def test_a_version_2_store():
    source = gr.open_source(STORED_2 / "store")
    assert source.source_info.named_only == {"extra"}
    assert [source.read(name, np.arange(3)).tolist() for name in ("row", "extra")] == [[0, 1, 2], [7, 8, 9]]
    with iter(gr.make_loader(gr.configs.chunks(STORED_2 / "store", {"row": 0}))) as it:
        assert list(it.get_state()["datasets"][0]["fields"]) == ["row"]


def test_version_2_stores_with_exchanged_channels_and_with_splits_that_overlap():
    frames = gr.open_source(STORED_2 / "bgr").episode(0)["observations/images/cam_high"]
    np.testing.assert_allclose(frames.mean(axis=(0, 1, 2)), [24, 17, 7], atol=1)
    splits = {name: gr.open_source(STORED_2 / "subsets", name) for name in ("train", "half", "valid")}
    assert [each.episode_lengths.tolist() for each in splits.values()] == [[1, 2], [2], [3]]
    assert splits["half"].episode(0)["actions"][:, 0].tolist() == [100, 101]


def test_version_1_statistics():
    stored = gr.load_stats(STORED)["actions"]
    computed = dict(vars(gr.compute_stats(stored_config(STORED / "store"), ["actions"], rule="openpi")["actions"]))
    assert stored.rule == computed.pop("rule")
    for name, value in computed.items():
        np.testing.assert_allclose(getattr(stored, name), value, atol=1e-9)


def test_version_2_statistics():
    stats = gr.load_stats(STORED_2)
    batch = {key: np.array([[1.0, 0.502]]) for key in stats}
    scaled = gr.transforms.Normalize(stats, "quantile").map(batch)
    np.testing.assert_allclose([scaled["new"][0], scaled["old"][0]], [[1, 0.002], [1999999, 3999]], rtol=1e-5)


def nested_mixture():
    inner = gr.configs.mix([numbers(3), numbers(4)], [1, 1], {20: [1, 3]})
    return gr.configs.mix([numbers(5), inner], [1, 2], {40: [1, 1]})


def test_a_version_3_state_after_an_inner_mixture_has_changed():
    stored = json.loads((ROOT / "tests/stored/v3/nested_state.json").read_text())
    assert stored["changes"] == [{"from": 40, "member": []}, {"from": 20, "member": [1]}]
    with iter(gr.make_loader(nested_mixture())) as it:
        it.set_state(stored)
        assert it.get_state() == stored
        assert digest(join(next(it) for _ in range(4))) == "fb29a349d6218e48"
