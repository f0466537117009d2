"""Shuffled LeRobot video (two AV1 cameras of 480x640, batch 32) against the lerobot package and the codec limit."""

import functools
import pathlib
from typing import Any

import av
import numpy as np

import grain_robot as gr
from benchmarks import measuring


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
    args = measuring.arguments(__doc__, lerobot="a Python that has lerobot and a working torchcodec")
    python = args.lerobot or measuring.environment(args.data / "lerobot-package", "lerobot[dataset]")
    root = measuring.once(args.data / "lerobot", lambda path: measuring.baseline(python, "lerobot_writer.py", path))
    small = measuring.once(args.data / "lerobot-224", lambda path: gr.convert(root, path, (224, 224)))
    offsets = {"action": [step / 30 for step in range(16)]}

    def ours(path: pathlib.Path, **given: Any) -> Any:
        load = functools.partial(measuring.fresh, measuring.load, "lerobot", path, args.seconds, 3)
        return functools.partial(load, delta_timestamps=offsets, **given)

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
    }
    rates = measuring.in_turn(cases | theirs, args.rounds)
    fastest = max(rates[name] for name in theirs)
    measuring.target("in place / lerobot", rates["in place"] / fastest, 1.4)
    measuring.target("in place / codec limit", rates["in place"] / rates["codec limit"], 0.8)
    measuring.target("converted at 224 / lerobot", rates["converted at 224"] / fastest, 25)


if __name__ == "__main__":
    main()
