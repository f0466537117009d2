"""What per-step statistics, segments, `Choose`, `Dropout`, `fill_missing` and `block` add to a batch with pictures."""

import functools
import io
import pathlib
import time
from typing import Any

import numpy as np
from PIL import Image

import grain_robot as gr
from benchmarks import measuring
from benchmarks.photos import photo_frames
from grain_robot import transforms as T
from grain_robot.loading.build import build_pipeline

EPISODES, STEPS = 8, 100


class Robot(gr.sources.EpisodeSource):
    def __init__(self, size: tuple[int, int]) -> None:
        camera = gr.sources.Field((*size, 3), np.uint8, "image")
        vector = gr.sources.Field((14,), np.float32)
        fields = {"image": camera, "wrist": camera, "state": vector, "actions": vector}
        super().__init__(fields | {"task": gr.sources.Field((), str)}, [STEPS] * EPISODES)
        self._frames = np.stack(list(photo_frames(0, STEPS, size)))

    def read(self, field: str, rows: np.ndarray) -> np.ndarray:
        if field == "task":
            return np.full(len(rows), "fold the towel", object)
        return self._frames[rows % STEPS] if field in ("image", "wrist") else np.sin(rows[:, None] / np.arange(1, 15))


def mixture(store: pathlib.Path, has_new_stages: bool, rate: float) -> Any:
    """With a rate of 0, both decode the same pictures, so that no saving hides the stages' cost."""
    starts = np.tile(np.arange(0, STEPS, 20), EPISODES)
    table = {"episode": np.repeat(range(EPISODES), 5), "start": starts, "end": starts + 20, "subtask": ["lift"] * 40}
    robots = {}
    for name in ("left", "right"):
        windows: dict[str, Any] = {"image": 0, "wrist": 0, "state": 0, "task": 0, "actions": range(50)}
        if has_new_stages:
            windows |= {"subtask": 0, "actions": T.Window(range(50), within="subtask")}
        robots[name] = gr.configs.chunks(store, windows, image_size=(224, 224))
        robots[name].derived = [T.Join(table, on="episode")] if has_new_stages else []
        robots[name].transforms = [T.DeltaActions([True] * 14)]
    if not has_new_stages:
        config = gr.configs.mix(robots, [1, 1])
        config.transforms = [T.Normalize(gr.compute_stats(config, ["state", "actions"]), "quantile")]
        return config
    config = gr.configs.mix(robots, [1, 1], fill_missing=True, block=64)
    stats = gr.compute_stats(config, ["state", "actions"], per_step=True, per_dataset=True)
    config.transforms = [T.Normalize(stats, "quantile", clip=1.5), T.Choose(["task", "subtask"], "prompt")]
    config.transforms += [T.Dropout("prompt", 0.1), T.Dropout("state", 0.1), T.Dropout("wrist", rate)]
    return config


def captions(size: tuple[int, int]) -> list[dict[str, Any]]:
    elements = []
    for number, frame in enumerate(photo_frames(1, 256, size)):
        file = io.BytesIO()
        Image.fromarray(frame[: size[0] - number % 32]).save(file, "JPEG", quality=90)
        elements.append({"image": file.getvalue(), "prompt": f"caption {number}"})
    return elements


def with_pillow(elements: list[dict[str, Any]], number: int) -> None:
    for place in range(64):
        picture = Image.open(io.BytesIO(elements[(64 * number + place) % len(elements)]["image"]))
        picture.thumbnail((224, 224), Image.Resampling.BILINEAR)
        np.asarray(picture)


def costs(cases: dict[str, Any], batches: int) -> dict[str, float]:
    """The median seconds of a batch on one thread. The cases take turns with each batch, so drift treats them alike."""
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for number in range(batches):
        for name, make in cases.items():
            began = time.thread_time()
            make(number)
            seconds[name].append(time.thread_time() - began)
    medians = {name: float(np.median(found)) for name, found in seconds.items()}
    for name, median in medians.items():
        print(f"{name:36}{1e3 * median:8.2f} ms a batch of 64")
    return medians


def batches_of(config: Any) -> Any:
    pipeline = build_pipeline(config)
    return lambda number: pipeline.batch(pipeline.pick(64 * number + np.arange(64)))


def main() -> None:
    args = measuring.arguments(__doc__)
    for size in ((180, 320), (480, 640)):
        write = functools.partial(gr.convert, Robot(size), image_format="jpeg")
        store = measuring.once(args.data / f"co-training-{size[0]}", write)
        elements = captions(size)
        found = costs(
            {
                "plain": batches_of(mixture(store, False, 0)),
                "new stages": batches_of(mixture(store, True, 0)),
                "new stages, wrist dropout 0.3": batches_of(mixture(store, True, 0.3)),
                "captions": batches_of(gr.configs.chunks(elements, {"image": 0, "prompt": 0}, image_size=(224, 224))),
                "captions with Pillow": functools.partial(with_pillow, elements),
            },
            30 * args.rounds,
        )
        measuring.target(f"{size}: new stages / plain", found["new stages"] / found["plain"], at_most=1.03)
        print(f"{size}: captions against Pillow: {found['captions with Pillow'] / found['captions']:.2f}x")


if __name__ == "__main__":
    main()
