"""Whole batches and saved states that every later release must keep. Never regenerate the files in `stored/`."""

import hashlib
import json

import pytest

import grain_robot as gr
from tests.pinned_streams import STREAMS, config_of, digest, plain
from tests.support import ROOT, assert_same_state, join, take

PINS = json.loads((ROOT / "tests/stored/v1/streams.json").read_text())


def test_every_preset_and_augmentation_is_pinned(data):
    released = "chunks concat contiguous diffusion_policy droid lerobot minestudio minestudio_events mix rewind umi"
    assert {make(data).preset for make in STREAMS.values()} == {*released.split(), "umi_steps"}
    classes = {name: getattr(gr.transforms, name) for name in gr.transforms.__all__ if name != "RandomTransform"}
    random = {name for name, each in classes.items() if issubclass(each, gr.transforms.RandomTransform)}
    assert random <= {*PINS, "Choose", "Dropout"}  # Those two are in the run of version 4.
    assert PINS.keys() == STREAMS.keys()


@pytest.mark.parametrize("name", STREAMS)
def test_the_batches_and_the_state_are_those_of_the_first_release(data, name):
    loader, pin = gr.make_loader(config_of(name, data)), PINS[name]
    with iter(loader) as it:
        assert digest(join([next(it), next(it)])) == pin["before"]
        assert_same_state(it.get_state(), pin["state"])
    with iter(loader) as it:
        it.set_state(pin["state"])
        assert digest(join([next(it), next(it)])) == pin["after"]


PURPOSES = {
    "chunks": ["11/shuffle/0"],
    "chunks, filtered": ["0/split"],
    "droid": ["11/position", "choose observation/image", "choose prompt"],
    "umi": ["AddNoise work/robot0_start 1"],
    "umi, two arms": ["AddNoise work/robot1_start 1"],
    "umi, repeated frames": ["RepeatLastFrame  1", "repeat"],
    "minestudio, objects": ["object"],
    "minestudio, augmented": ["RandomCrop image 1", "ColorJitter image 1"],
    "rewind": ["episode", "anchor", "clip", "start", "rewind", "rewind length", "mismatch", "other task"],
    "RandomCrop": ["RandomCrop image 1", "scale", "corner"],
    "ColorJitter": ["ColorJitter image 1", "colour"],
    "AddNoise": ["AddNoise state 1", "AddNoise state 2", "noise"],
    "own transforms": ["Shift  1", "Shift  2", "GrainShift  1"],
    "mix": ["11/mix/0/0", "11/mix/20/0", "11/shuffle/2", "joined"],
    "concat": ["11/shuffle/0", "joined"],
    "contiguous": ["11/contiguous/0", "joined"],
}


@pytest.mark.parametrize(("name", "purpose"), [(name, each) for name, listed in PURPOSES.items() for each in listed])
def test_a_pin_fails_when_one_of_its_purposes_changes(data, monkeypatch, name, purpose):
    blake2b = hashlib.blake2b

    def changed(text, **options):
        return blake2b(text + b"!" if text == purpose.encode() else text, **options)

    monkeypatch.setattr(hashlib, "blake2b", changed)
    assert digest(take(config_of(name, data), 2)) != PINS[name]["before"]


class Skewed(gr.recipes.Sampler):
    def bind(self, anchors, source):
        return self

    def __len__(self):
        return 40

    def take(self, numbers, keys):
        return numbers + keys.integers("skew", 100)


def version_2_config():
    """It has every key that version 2 added, and the draws of `future_step` and of a user's `random_map`."""
    goal = gr.recipes.Chunk("goal", "state", at=gr.recipes.future_step)
    sampled = gr.recipes.anchors(plain()).sample(Skewed()).seed(3).shuffle().map(goal).shuffle()
    sliced = gr.recipes.anchors(plain("b")).seed(4).shuffle()[5::2].shuffle(seed=9).repeat(reseed_each_epoch=False)
    mixed = gr.recipes.mix([sampled, sliced.map(goal)], [1, 2])[7:]
    return gr.configs.from_dataset(
        mixed.random_map(lambda each, rng: each | {"raw": rng.bit_generator.random_raw() % 99})
    )


def test_a_version_2_state_continues_the_same_stream():
    pin = json.loads((ROOT / "tests/stored/v2/stream.json").read_text())
    with iter(gr.make_loader(version_2_config())) as it:
        it.set_state(pin["state"])
        assert_same_state(it.get_state(), pin["state"])
        assert digest(join([next(it), next(it)])) == pin["after"]


def version_4_config(folder):
    """It has the draws of `Choose`, `Dropout` and a small block, and a store that was empty at first."""
    T = gr.transforms
    datasets = [gr.configs.chunks(path, {"a": 0, "b": 0}) for path in (folder / "first", folder / "later")]
    datasets[1].sampler = gr.recipes.Weighted("a")
    config = gr.configs.mix(datasets, [2, 1], block=8)
    config.update(batch_size=8, transforms=[T.Choose(["a", "b"], "c", [2, 1]), T.Dropout("c", 0.3)])
    return config


def test_a_version_4_state_continues_the_same_stream_and_gives_its_earlier_batches(monkeypatch):
    monkeypatch.chdir(folder := ROOT / "tests/stored/refreshed_v4")
    pin = json.loads((folder / "run.json").read_text())
    with iter(gr.make_loader(version_4_config(folder))) as it:
        it.set_state(pin["state"])
        assert_same_state(it.get_state(), pin["state"])
        it.seek(0)
        assert digest(join([next(it) for _ in range(8)])) == pin["batches"]
