"""Start-up, memory and speed at DROID's size (76,000 episodes, 27 million steps, 2,048 shards) and at a tenth of it.

The data takes about 15 GB with its indexes. Its cameras hold a 1x1 PNG, so that nothing but the size is measured.
"""

import functools
import json
import pathlib
import resource
import time
from typing import Any

import numpy as np

import grain_robot as gr
from benchmarks import measuring
from grain_robot.codecs import images
from grain_robot.sample_data.arm import arm_episode
from grain_robot.sample_data.rlds import write_rlds

_EPISODES, _SHARDS = 76_000, 2048
_NUMBERS = {"action_dict/joint_position": range(16), "observation/joint_position": 0}


def _length(number: int) -> int:
    return 156 + number * 7919 % 400


def _folder(number: int) -> str:
    return f"gs://xembodiment_data/r2d2/r2d2-data-full/LAB/success/2023-07-07/Fri_Jul__7_{number:08d}_2023"


def _write(path: pathlib.Path, episodes: int, shards: int) -> None:
    longest, dot = arm_episode(0, 556, size=(8, 8)), images.encode(np.zeros((1, 1, 3), np.uint8), "png")
    longest |= {key: [dot] * 556 for key in longest if "image" in key}

    def episode(number: int) -> dict[str, Any]:
        steps = {key: value[: _length(number)] for key, value in longest.items() if key.startswith("steps/")}
        return steps | {
            **{key: value + number / episodes for key, value in steps.items() if "joint" in key},
            "steps/language_instruction": [f"put object {number} in the box"] * _length(number),
            "episode_metadata/file_path": f"{_folder(number)}/trajectory.h5",
            "episode_metadata/recording_folderpath": f"{_folder(number)}/recordings/MP4",
        }

    write_rlds(path, "droid", {"train": [map(episode, range(shard, episodes, shards)) for shard in range(shards)]})
    ranges = {
        f"{_folder(number)}/recordings/MP4--{_folder(number)}/trajectory.h5": [
            [3, 60],
            [70, 120],
            [130, _length(number) - 10],
        ]
        for number in range(episodes)
    }
    path.with_suffix(".json").write_text(json.dumps(ranges))


def full_size(data: pathlib.Path) -> pathlib.Path:
    return measuring.once(data / "shape-full", functools.partial(_write, episodes=_EPISODES, shards=_SHARDS))


def limited(function: Any, *args: Any, **kwargs: Any) -> Any:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    return function(*args, **kwargs)


def restore_seconds(path: pathlib.Path) -> float:
    """From `set_state` on a new loader to its first batch, ten billion samples into a run."""
    config = gr.configs.droid(path, path.with_suffix(".json"))
    config.batch_size = 256
    saved, it = iter(gr.make_loader(config)), iter(gr.make_loader(config))
    saved.seek(10**10 // 256)
    state = saved.get_state()
    began = time.perf_counter()
    it.set_state(state)
    next(it)
    return time.perf_counter() - began


def statistics_seconds(path: pathlib.Path) -> tuple[float, int]:
    config = gr.configs.droid(path, split="train[:2900]")
    config.transforms = (gr.transforms.DeltaActions([True] * 7, state="observation/joint_position"),)
    began = time.perf_counter()
    stats = gr.compute_stats(config, ["actions", "observation/joint_position"])
    return time.perf_counter() - began, stats["observation/joint_position"].count or 0


def main() -> None:
    args = measuring.arguments(__doc__)
    full = full_size(args.data)
    tenth = measuring.once(
        args.data / "shape-tenth", functools.partial(_write, episodes=_EPISODES // 10, shards=_SHARDS // 10)
    )
    indexes = {path: gr.open_source(path)._index.path for path in (full, tenth)}
    print(gr.open_source(full))
    found = []

    def timed(preset: str, path: pathlib.Path, batch_size: int, warm: int, **given: Any) -> dict[str, float]:
        measuring.page_in(indexes[path])
        load = functools.partial(measuring.load, preset, path, args.seconds, warm)
        found.append(measuring.fresh(limited, load, {"batch_size": batch_size}, **given))
        return found[-1]

    def droid(path: pathlib.Path, *cameras: str) -> Any:
        return lambda: timed("droid", path, 256, 3, keep_ranges=path.with_suffix(".json"), cameras=cameras)

    cases = {
        "with images, full size": droid(full, "image", "wrist_image"),  # Its shards are too large to page in.
        "with images, a tenth": droid(tenth, "image", "wrist_image"),
        "without images, full size": droid(full),
        "without images, a tenth": droid(tenth),
        "numbers only, full size": lambda: timed("chunks", full, 1024, 3, windows=_NUMBERS),
    }
    rates = measuring.in_turn(cases, args.rounds)
    measuring.target("first batch, seconds", max(each["first_batch"] for each in found), at_most=5)
    measuring.target("private MB", max(each["private_mb"] for each in found), at_most=1000)
    measuring.target("restoring a late state, seconds", measuring.fresh(limited, restore_seconds, full), at_most=1)
    for kind in ("with images", "without images"):
        measuring.target(
            f"time a batch {kind}, full / tenth", rates[f"{kind}, a tenth"] / rates[f"{kind}, full size"], at_most=1.5
        )
    measuring.target("numbers only, samples a second", rates["numbers only, full size"], 200_000)
    seconds, samples = measuring.fresh(statistics_seconds, full)
    measuring.target(f"statistics of {samples:,} samples, seconds", seconds, at_most=30)


if __name__ == "__main__":
    main()
