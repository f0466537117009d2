"""The CPU time of resizing and of decoding PNG, and how far their pixels are from Pillow's."""

import importlib.util
import io
import pathlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import measuring
from benchmarks.photos import photo_frames
from grain_robot.codecs import images, resize

SIZES = (96, 96), (180, 320), (256, 256), (480, 640), (720, 1280)
TARGET = (224, 224)


def module_of(checkout: str, name: str) -> Any:
    """One file of another checkout's codecs, loaded beside ours."""
    spec = importlib.util.spec_from_file_location(name, pathlib.Path(checkout, f"grain_robot/codecs/{name}.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def compare(title: str, cases: dict[str, Callable[[np.ndarray], object]], shape: Any, seconds: float) -> dict[str, Any]:
    """Calls the cases in turn, each to fill an array. Prints their medians, and returns each turn's microseconds."""
    outs, times = {name: np.empty(shape, np.uint8) for name in cases}, {name: [] for name in cases}
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        for name, case in cases.items():
            began = time.thread_time()
            for _ in range(4):
                case(outs[name])
            times[name].append((time.thread_time() - began) / 4 * 1e6)
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, out in outs.items():
        error = np.abs(out.astype(int) - outs["Pillow"])
        print(f"{title:20}{name:16}{medians[name]:8,.0f} µs  from Pillow: mean {error.mean():.3f}, most {error.max()}")
    return times


def pillow_resize(frame: np.ndarray, out: np.ndarray) -> None:
    out[...] = Image.fromarray(frame).resize(out.shape[1::-1], Image.Resampling.BILINEAR)


def pillow_decode(data: bytes, out: np.ndarray) -> None:
    out[...] = Image.open(io.BytesIO(data))


def main() -> None:
    args = measuring.arguments(__doc__, checkout="the folder of a checkout to compare with")
    scalers = {"Pillow": pillow_resize, "ours": resize.Resize(TARGET).scale}
    decoders = {"Pillow": pillow_decode, "ours": images.decode}
    if args.checkout:
        scalers["other checkout"] = module_of(args.checkout, "resize").Resize(TARGET).scale
        decoders["other checkout"] = module_of(args.checkout, "images").decode
    seconds, resizing = args.seconds / len(SIZES), {}
    for size in SIZES:
        frame, name, file = next(photo_frames(0, 1, size)), f"{size[0]}x{size[1]}", io.BytesIO()
        cases = {who: partial(scale, frame) for who, scale in scalers.items()}
        resizing[size] = compare(f"resize {name}", cases, (*resize.fitted_size(size, TARGET), 3), seconds)
        Image.fromarray(frame).save(file, "PNG")
        cases = {who: partial(decode, file.getvalue()) for who, decode in decoders.items()}
        compare(f"PNG {name}", cases, frame.shape, seconds)
    if args.checkout:
        ratios = np.divide(resizing[720, 1280]["other checkout"], resizing[720, 1280]["ours"])
        measuring.target("resizing 720p, this checkout / the other", float(np.median(ratios)), 3)


if __name__ == "__main__":
    main()
