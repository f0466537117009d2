"""Shuffled LeRobot video (two AV1 cameras of 480x640, batch 32) against the lerobot package and the codec limit.

It also times the frame cache, at 224x224: while it is being filled, and once it is full.
"""

import functools
import itertools
import json
import pathlib
import shutil
import time
from typing import Any

import av
import numpy as np

import grain_robot as gr
from benchmarks import measuring

OFFSETS = {"action": [step / 30 for step in range(16)]}
LEROBOT_HELP = "a Python that has lerobot 0.7 and a working torchcodec; by default one is installed with python3.12"


def lerobot_python(args: Any) -> str:
    package = args.data / "lerobot-package"
    return args.lerobot or measuring.environment(package, "lerobot[dataset]>=0.7,<0.8", python="python3.12")


def best_streaming(python: str, root: pathlib.Path, seconds: float) -> Any:
    """Tries the settings of lerobot's streaming dataset, and returns the fastest as a case.

    The number of episodes that it mixes stays at its default of 32, as fewer would no longer be a shuffle.
    """
    run = functools.partial(measuring.baseline, python, "lerobot_loader.py", root)
    ways = [(0, measuring.CORES), (measuring.CORES, 1), (measuring.CORES, 2)]
    rates = {}
    for backend, (workers, threads), strategy in [
        *itertools.product(["torchcodec"], ways, ["remaining", "round_robin"]),
        ("pyav", ways[1], "remaining"),
    ]:
        setting = backend, workers, json.dumps({"decode_threads": threads, "sampling_strategy": strategy})
        rates[setting] = run(seconds / 2, *setting)["rate"]
        print(f"  streaming with {setting}: {rates[setting]:.0f}/s", flush=True)
    return functools.partial(run, seconds, *max(rates, key=rates.__getitem__))


def first_epoch(root: pathlib.Path, cache: pathlib.Path | None) -> dict[str, float]:
    """It leaves the cache full."""
    if cache:
        shutil.rmtree(cache, ignore_errors=True)
    config = gr.configs.lerobot(root, OFFSETS, image_size=(224, 224))
    config.update(num_epochs=1, frame_cache=cache)
    loader, began = gr.make_loader(config), time.perf_counter()
    return {"rate": sum(int(batch["valid"].sum()) for batch in loader) / (time.perf_counter() - began)}


def av1_limit(root: pathlib.Path) -> dict[str, float]:
    """Decodes from the key frame to a random frame, from packets in memory, and converts that one frame."""
    cameras = []
    for file in sorted(root.glob("videos/*/chunk-000/file-000.mp4")):
        container = av.open(file)
        container.streams.video[0].codec_context.thread_count = 1
        packets = [packet for packet in container.demux(video=0) if packet.size]
        cameras.append((container, packets, av.video.reformatter.VideoReformatter()))
    rng = np.random.default_rng(0)

    def decode(_: int) -> None:
        for container, packets, converter in cameras:
            wanted, decoder = rng.integers(len(packets)), container.streams.video[0].codec_context
            key = max(i for i in range(max(wanted - 8, 0), wanted + 1) if packets[i].is_keyframe)
            decoder.flush_buffers()
            frames = [frame for packet in packets[key : wanted + 1] for frame in decoder.decode(packet)]
            converter.reformat(frames[-1], format="rgb24", threads=1)

    return measuring.codec_limit(decode, 4)


def main() -> None:
    args = measuring.arguments(__doc__, lerobot=LEROBOT_HELP)
    python, cache = lerobot_python(args), args.data / "frames"
    root = measuring.once(args.data / "lerobot", lambda path: measuring.baseline(python, "lerobot_writer.py", path))
    small = measuring.once(args.data / "lerobot-224", lambda path: gr.convert(root, path, (224, 224)))

    def ours(path: pathlib.Path, **given: Any) -> Any:
        load = functools.partial(measuring.fresh, measuring.load, "lerobot", path, args.seconds, 3)
        return functools.partial(load, delta_timestamps=OFFSETS, **given)

    theirs = {
        f"lerobot, {backend}, uint8": functools.partial(
            measuring.baseline, python, "lerobot_loader.py", root, args.seconds, backend, measuring.CORES
        )
        for backend in ("torchcodec", "pyav")
    }
    cases = {
        "codec limit": lambda: av1_limit(root),
        "in place": ours(root),
        "converted at 224": ours(small, image_size=(224, 224)),
        "in place, 224": ours(root, image_size=(224, 224)),
        "first epoch, 224": lambda: measuring.fresh(first_epoch, root, None),
        "first epoch, 224, filling the cache": lambda: measuring.fresh(first_epoch, root, cache),
        "cached, 224": ours(root, settings={"frame_cache": cache}, image_size=(224, 224)),
    }
    rates = measuring.in_turn(
        cases | theirs | {"lerobot, streaming": best_streaming(python, root, args.seconds)}, args.rounds
    )
    fastest = max(rates[name] for name in theirs)  # in a global shuffle
    measuring.target("in place / lerobot", rates["in place"] / fastest, 1.4)
    measuring.target("in place / codec limit", rates["in place"] / rates["codec limit"], 0.8)
    measuring.target("converted at 224 / lerobot", rates["converted at 224"] / fastest, 25)
    measuring.target("cached / uncached", rates["cached, 224"] / rates["in place, 224"], 25)
    measuring.target("cached / lerobot's fastest", rates["cached, 224"] / max(fastest, rates["lerobot, streaming"]), 50)
    filling = rates["first epoch, 224"] / rates["first epoch, 224, filling the cache"]
    measuring.target("the first epoch's time, with the cache / without", filling, at_most=1.1)


if __name__ == "__main__":
    main()
