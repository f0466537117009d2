"""The rows of `gr.transforms`: those of a batch against NumPy, and those of episodes against a loader without them."""

import functools
import inspect
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import cv2
import numpy as np

import grain_robot as gr
from benchmarks.everything import data
from benchmarks.everything.rows import Row, calls
from grain_robot.batch.base import call
from grain_robot.batch.guess import guess_spec
from grain_robot.core.randomness import keys_at
from grain_robot.core.tree import Flat
from tests.writers.minestudio import BUTTONS

T = gr.transforms
_SIZES = {"small": (8, 64), "large": (256, 128)}  # The samples of a batch, and the side of a picture.
_RNG = np.random.default_rng(0)
_STATS = {"actions": gr.Stats(mean=np.full(7, 0.5), std=np.full(7, 2.0))}
_MEAN, _STD = np.full(7, 0.5, np.float32), np.full(7, 2, np.float32)


@functools.cache
def _batch(size: str) -> Flat:
    count, side = _SIZES[size]
    return {
        "image": _RNG.integers(256, size=(count, side, side, 3), dtype=np.uint8),
        "actions": _RNG.random((count, 16, 7), np.float32),
        "poses": _RNG.random((count, 16, 10), np.float32),
        "state": _RNG.random((count, 7), np.float32),
        "prompt": np.array([f"put block {number % 50} in the bowl" for number in range(count)], object),
        "agent_action/buttons": _RNG.integers(8641, size=(count, 16, 1)),
        "agent_action/camera": _RNG.integers(121, size=(count, 16, 1)),
        "env_action/camera": _RNG.normal(0, 4, (count, 16, 2)),
        **{f"env_action/{name}": _RNG.integers(2, size=(count, 16)) for name in BUTTONS},
    }


def _noisy(values: np.ndarray) -> np.ndarray:
    return (values + 0.1 * _RNG.standard_normal(values.shape)).astype(np.float32)


def _cropped(batch: Flat) -> np.ndarray:
    side = batch["image"].shape[1]
    return np.stack([cv2.resize(image[side // 20 :, side // 20 :], (side, side)) for image in batch["image"]])


def _jittered(batch: Flat) -> np.ndarray:
    return np.stack([cv2.transform(image, _RNG.random((3, 4))) for image in batch["image"]])


def _count_words(sample: dict[str, Any]) -> dict[str, Any]:
    return {**sample, "words": len(sample["prompt"].split())}


def _loop_and_stack(batch: Flat) -> Flat:
    samples = [_count_words(dict(zip(batch, values, strict=True))) for values in zip(*batch.values(), strict=True)]
    return {key: np.array([sample[key] for sample in samples]) for key in samples[0]}


def _tokens(batch: Flat) -> np.ndarray:
    tokens = np.zeros((len(batch["prompt"]), 48), np.int32)
    for row, text in zip(tokens, batch["prompt"], strict=True):
        row[: len(text)] = list(text.encode())
    return tokens


# Each transform, and the plain NumPy or OpenCV that does the same, if that is a line or a loop.
_OF_BATCHES: list[tuple[Any, Callable[[Flat], object] | None]] = [
    (T.AbsoluteActions([True] * 7), lambda batch: batch["actions"] + batch["state"][:, None]),
    (T.AbsolutePoses("poses", "state"), None),
    (T.AddNoise("actions", 0.1), lambda batch: _noisy(batch["actions"])),
    (T.AddNoise("image", 0.1), lambda batch: _noisy(batch["image"])),
    (T.AgentActions(), None),
    (T.Cast(["image"], np.float32), lambda batch: batch["image"].astype(np.float32)),
    (T.Choose(["image"], "chosen"), lambda batch: batch["image"].copy()),
    (T.ColorJitter("image"), _jittered),
    (T.Concatenate(["actions", "poses"], "all"), lambda batch: np.concatenate([batch["actions"], batch["poses"]], -1)),
    (T.DeltaActions([True] * 7), lambda batch: batch["actions"] - batch["state"][:, None]),
    (T.Drop(["env_action"]), None),
    (T.Dropout("image", 0.3), lambda batch: batch["image"].copy()),
    (T.EnvActions(), None),
    (T.FillCamera("wrist", like="image"), lambda batch: np.zeros_like(batch["image"])),
    (T.Normalize(_STATS), lambda batch: (batch["actions"] - _MEAN) / _STD),
    (T.PadDimensions("actions", 32), lambda batch: np.pad(batch["actions"], [(0, 0), (0, 0), (0, 25)])),
    (T.PerSample(_count_words), _loop_and_stack),
    (T.RandomCrop("image"), _cropped),
    (T.RelativePoses("actions", "state"), None),
    (T.Rename({"image": "camera"}), None),
    (T.Select(["image", "actions"]), None),
    (T.TakeDimensions("actions", [0, 1, 2, 6]), lambda batch: batch["actions"][..., [0, 1, 2, 6]]),
    (T.Tokenize(lambda text: list(text.encode()), 48), _tokens),
    (T.Unnormalize(_STATS), lambda batch: batch["actions"] * _STD + _MEAN),
]


def _of_episodes(count: int) -> list[tuple[str, Any]]:
    """Each stage for a dataset of so many episodes, with the setting that takes it."""
    return [
        ("derived", T.ActionsFromStates("action", "state", 6)),
        ("derived", T.BinarizeGripper("action")),
        ("derived", T.Derive("action", ["state"], lambda state: state - state[0])),
        ("derived", T.GripperFromCommands("action")),
        ("derived", T.Join({"episode": np.arange(count), "score": np.ones(count)}, on="episode")),
        ("filters", T.EveryNth(2)),
        ("filters", T.Keep("state", lambda state: state[:, 0] > 0)),
        ("filters", T.KeepRanges({episode: [[2, 30]] for episode in range(count)})),
        ("filters", T.NonIdle("action")),
        ("filters", T.SkipUnlabelled("prompt")),
        ("filters", T.Split("train", 0.1)),
        ("filters", T.Trim(end=3)),
        ("filters", T.Where(lambda metadata: "7" not in metadata["file_path"])),
        ("windows", T.Seconds(np.arange(16) / 25, "linear")),
        ("windows", T.Window(np.arange(16) / 2)),
    ]


def _transformed(transform: Any, size: str) -> Callable[[], object]:
    """As a loader runs it."""
    batch = _batch(size)
    bound, _ = transform.with_spec(guess_spec(batch))
    return functools.partial(call, bound, batch, keys_at(0, np.arange(len(batch["state"]))))


def _plainly(function: Callable[[Flat], object], size: str) -> Callable[[], object]:
    return functools.partial(function, _batch(size))


def _started(folder: pathlib.Path, size: str, setting: str | None = None, stage: Any = None) -> Callable[[], object]:
    """From the config to a first batch."""
    windows = {"action": stage if setting == "windows" else range(16), "state": 0}
    path = data.episodes(folder, size)
    config = gr.configs.chunks(gr.open_source(path, stored_fps=10) if isinstance(stage, T.Seconds) else path, windows)
    if setting in ("derived", "filters"):
        config[setting] = (stage,)
    return lambda: gr.make_loader(config).batch(0)


def rows(folder: pathlib.Path) -> Iterator[Row]:
    for transform, plain in _OF_BATCHES:
        name = type(transform).__name__ + (f" of {transform.key}" if isinstance(transform, T.AddNoise) else "")
        small = calls(_transformed, transform, "small")
        for size in _SIZES:
            row = Row(f"transform {name}, {size}", calls(_transformed, transform, size), share=0.004)
            if plain is not None:
                yield row._replace(peer_name="NumPy", peer=calls(_plainly, plain, size), weighs_memory=size == "large")
            else:
                yield row if size == "small" else row._replace(peer_name="small", peer=small)
    for size, count in data.EPISODES.items():
        for setting, stage in _of_episodes(count):
            name = f"start with {type(stage).__name__}, {count:,} episodes"
            yield Row(name, calls(_started, folder, size, setting, stage), "without", calls(_started, folder, size), 0)


def missing() -> list[str]:
    timed = {type(stage) for stage, _ in _OF_BATCHES} | {type(stage) for _, stage in _of_episodes(1)}
    timed.add(T.Keys)  # It is no stage, and every random transform draws from it.
    public = [getattr(T, name) for name in T.__all__]
    return [kind.__name__ for kind in public if kind not in timed and not inspect.isabstract(kind)]
