"""What `EpisodeWriter` costs as its store grows, and how fast that store opens and reads beside its converted copy.

python -m benchmarks.writer
"""

import functools
import os
import pathlib
import shutil
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

import grain_robot as gr
from benchmarks import measuring

FEW = 100
MANY = 100_000
TIMED_ADDS = 100


def small_episode(number: int) -> dict[str, Any]:
    """It is so small that any cost of the store's size would show."""
    random = np.random.default_rng(number)
    steps = random.normal(size=(2, 20, 7)).astype(np.float32)
    return {"state": steps[0], "action": steps[1], "task": f"task {number % 10}"}


def camera_episode(number: int) -> dict[str, Any]:
    noise = np.random.default_rng(number).integers(8, size=(20, 128, 128, 3))
    ramp = np.arange(128)[:, None, None] + np.arange(128)[:, None] // 2
    return small_episode(number) | {"image": (ramp + noise).astype(np.uint8)}


def fill(episode_of: Callable[[int], dict[str, Any]], count: int, path: pathlib.Path) -> None:
    """This is not timed, so it does not wait for the disk."""
    shutil.rmtree(path, ignore_errors=True)
    with mock.patch("os.fsync"), gr.EpisodeWriter(path, fps=30) as writer:
        for number in range(count):
            writer.add(episode_of(number), {"success": number % 3 > 0})


def milliseconds(cases: dict[str, Callable[[], object]], rounds: int) -> list[float]:
    """Prints and returns the median of each case. They take turns, so that a noisy machine treats them alike."""
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, case in cases.items():
            start = time.perf_counter()
            case()
            times[name].append(1000 * (time.perf_counter() - start))
    medians = {name: statistics.median(found) for name, found in times.items()}
    for name, median in medians.items():
        print(f"{name:48}{median:10.2f} ms", flush=True)
    return list(medians.values())


def time_adding(stores: dict[int, pathlib.Path], scratch: pathlib.Path) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    copies = {count: shutil.copytree(store, scratch / str(count)) for count, store in stores.items()}
    os.sync()
    episode = small_episode(0)
    adding = {f"add, {count:,} episodes": gr.EpisodeWriter(copy).add for count, copy in copies.items()}
    few, many = milliseconds({name: functools.partial(add, episode) for name, add in adding.items()}, TIMED_ADDS)
    measuring.target("adding to many episodes, against few", many / few, at_most=2)
    opening = {f"open a writer, {count:,}": functools.partial(gr.EpisodeWriter, copy) for count, copy in copies.items()}
    few, many = milliseconds(opening, TIMED_ADDS)
    measuring.target("opening a writer of many, against few", many / few, at_most=2)
    shutil.rmtree(scratch)


def time_reading(name: str, written: pathlib.Path, windows: dict[str, Any], seconds: float, rounds: int) -> None:
    converted = measuring.once(written.with_name(f"{written.name}-converted"), functools.partial(gr.convert, written))
    stores = {f"{name}, written": written, f"{name}, converted": converted}
    milliseconds({f"open {label}": functools.partial(gr.open_source, path) for label, path in stores.items()}, 9)
    columns = {label: gr.open_source(path).metadata_column for label, path in stores.items()}
    milliseconds({f"metadata of {label}": functools.partial(read, "success") for label, read in columns.items()}, 3)
    cases: dict[str, Callable[[], dict[str, float]]] = {}
    for label, path in stores.items():
        measuring.page_in(path)
        config = gr.configs.chunks(path, windows)
        config.batch_size = 256
        config.frame_cache = None
        cases[label] = functools.partial(measuring.timed, config, seconds)
    of_written, of_converted = measuring.in_turn(cases, rounds).values()
    print(f"{name}: the written store reads at {of_written / of_converted:.2f} of the converted one's rate")


def main() -> None:
    args = measuring.arguments(__doc__, seconds=3)
    stores = {}
    for count in (FEW, MANY):
        stores[count] = measuring.once(args.data / f"written-{count}", functools.partial(fill, small_episode, count))
    cameras = measuring.once(args.data / "written-cameras", functools.partial(fill, camera_episode, 500))
    time_adding(stores, args.data / "written-copies")
    windows = {"state": 0, "action": range(16), "task": 0}
    time_reading("100,000 of numbers", stores[MANY], windows, args.seconds, args.rounds)
    time_reading("500 with a camera", cameras, windows | {"image": 0}, args.seconds, args.rounds)


if __name__ == "__main__":
    main()
