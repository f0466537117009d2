"""Writing LeRobot v3, in steps a second, against the lerobot package's own writer with the same encoder settings.

Both read the same plain arrays. Our time includes starting the workers. It also times an export that copies video.
Under 224 pixels on a side we take a slower preset than lerobot does.
"""

import functools
import pathlib
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import grain_robot as gr
from benchmarks import measuring
from benchmarks.lerobot_video import LEROBOT_HELP, lerobot_python
from benchmarks.photos import photo_frames

# The episodes, their length, the cameras, and their size.
CASES = {"large": (6, 150, 2, (480, 640)), "small": (60, 60, 1, (96, 96)), "tiny": (4, 30, 1, (96, 96))}


class Arrays(gr.sources.EpisodeSource):
    def __init__(self, folder: pathlib.Path, length: int) -> None:
        self.folder = folder
        fields = {}
        for file in folder.glob("*.npy"):
            values = np.load(file, mmap_mode="r")
            fields[file.stem] = gr.sources.Field(
                values.shape[1:], values.dtype, "image" if values.ndim == 4 else "array"
            )
        super().__init__(fields, [length] * (len(values) // length), fps=30)

    def read(self, field: str, rows: np.ndarray) -> np.ndarray:
        return np.load(self.folder / f"{field}.npy", mmap_mode="r")[rows]


def write_arrays(case: str, folder: pathlib.Path) -> None:
    episodes, length, cameras, size = CASES[case]
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    for name in ("action", "observation.state"):
        np.save(folder / f"{name}.npy", rng.normal(size=(episodes * length, 7)).astype(np.float32))
    for camera in range(cameras):
        frames = []
        for episode in range(episodes):
            frames += photo_frames(cameras * episode + camera, length, size)
        np.save(folder / f"observation.images.camera{camera}.npy", frames)


def ours(source: Any, root: pathlib.Path) -> dict[str, float]:
    convert = gr.convert
    began = time.perf_counter()
    convert(source, root, format="lerobot", task="pick up the block")
    return {"rate": len(source) / (time.perf_counter() - began)}


def theirs(python: str, arrays: pathlib.Path, length: int, way: str, root: pathlib.Path) -> dict[str, float]:
    return measuring.baseline(python, "lerobot_exporter.py", arrays, root, length, way)


def in_a_new_folder(parent: pathlib.Path, write: Callable[[pathlib.Path], dict[str, float]]) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        root = pathlib.Path(folder, "dataset")
        found = write(root)
        return found | {"video_mb": sum(file.stat().st_size for file in root.rglob("*.mp4")) / 1e6}


def main() -> None:
    args = measuring.arguments(__doc__, lerobot=LEROBOT_HELP)
    python = lerobot_python(args)
    for case, (episodes, length, cameras, size) in CASES.items():
        print(f"{episodes} episodes of {length} steps, {cameras} x {size[0]}x{size[1]}")
        arrays = measuring.once(args.data / f"export-{case}", functools.partial(write_arrays, case))
        measuring.page_in(arrays)
        source = Arrays(arrays, length)
        encoded = measuring.once(args.data / f"export-{case}-encoded", functools.partial(ours, source))
        writers = {
            "lerobot at its defaults": functools.partial(theirs, python, arrays, length, "defaults"),
            "lerobot, streaming": functools.partial(theirs, python, arrays, length, "streaming"),
            "ours": functools.partial(ours, source),
            "ours, copying video": functools.partial(ours, gr.open_source(encoded)),
        }
        cases = {name: functools.partial(in_a_new_folder, args.data, write) for name, write in writers.items()}
        rates = measuring.in_turn(cases, args.rounds)
        measuring.target("ours / lerobot at its defaults", rates["ours"] / rates["lerobot at its defaults"], 2)
        print(f"       ours / lerobot, streaming: {rates['ours'] / rates['lerobot, streaming']:.3g}")


if __name__ == "__main__":
    main()
