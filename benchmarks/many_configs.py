"""The CPU time of a mixture of 200 configs against one config, at batch 256, and the descriptors that 500 hold."""

import functools
import pathlib
from typing import Any

import psutil

import grain_robot as gr
from benchmarks import droid, measuring

_NUMBERS = {"action_dict/joint_position": range(16), "observation/joint_position": 0}


def _config(path: pathlib.Path, count: int, has_images: bool) -> Any:
    members = [gr.configs.droid(path) if has_images else gr.configs.chunks(path, _NUMBERS) for _ in range(count)]
    config = members[0] if count == 1 else gr.configs.mix(members, [1] * count)
    config.update(droid.BATCH)
    return config


def speed(path: pathlib.Path, seconds: float, count: int, has_images: bool) -> dict[str, float]:
    """Samples for each second of CPU time, once the mixture reads ahead at its full size."""
    measuring.page_in(path)
    found = measuring.timed(_config(path, count, has_images), seconds, 12)
    return {"rate": 1e6 / found["cpu_us"], "first_batch": found["first_batch"], "peak_mb": found["peak_mb"]}


def descriptors(path: pathlib.Path, count: int) -> int:
    with iter(gr.make_loader(_config(path, count, False))) as it:
        next(it)
        return psutil.Process().num_fds()


def main() -> None:
    args = measuring.arguments(__doc__)
    store = measuring.once(args.data / "droid-store", lambda path: gr.convert(droid.dataset(args.data), path))
    kinds = {"numbers only": False, "with images": True}
    cases = {
        f"{count}, {kind}": functools.partial(measuring.fresh, speed, store, args.seconds, count, has_images)
        for kind, has_images in kinds.items()
        for count in (1, 200)
    }
    rates = measuring.in_turn(cases, args.rounds)
    for kind in kinds:
        measuring.target(f"CPU, 200 configs / one, {kind}", rates[f"1, {kind}"] / rates[f"200, {kind}"], at_most=3)
    measuring.target("descriptors with 500 configs", measuring.fresh(descriptors, store, 500), at_most=64)


if __name__ == "__main__":
    main()
