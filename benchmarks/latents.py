"""Latents that `gr.annotate` stored, against a plain memory map of the same bytes.

Both gather random windows. The map is indexed in a loop, and the latents come through `source.read` and a whole loader.
"""

import functools
import pathlib
import shutil
import time
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import psutil

import grain_robot as gr
from benchmarks import measuring
from grain_robot.loading.build import build_pipeline

_EPISODE = 500
_BATCH = 256
_WINDOW = 4


def _write_dataset(steps: int, root: pathlib.Path) -> None:
    class Actions(gr.sources.EpisodeSource):
        def read(self, field: str, rows: np.ndarray) -> np.ndarray:
            return np.repeat(rows[:, None], 7, axis=1).astype(np.float32)

    source = Actions({"action": gr.sources.Field((7,), np.float32)}, [_EPISODE] * (steps // _EPISODE))
    gr.convert(source, root, num_workers=1)


def _annotate(dataset: pathlib.Path, width: int, hosts: int, folder: pathlib.Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    config = gr.configs.chunks(dataset, {"action": 0})
    config.batch_size = _BATCH
    latents = np.random.default_rng(0).normal(size=(_BATCH, width)).astype(ml_dtypes.bfloat16)
    for host in range(hosts):
        gr.annotate(config, lambda batch: {"latent": latents}, folder, host, hosts)


def _config(dataset: pathlib.Path, folder: pathlib.Path) -> Any:
    config = gr.configs.chunks(dataset, {"latent": range(_WINDOW)})
    config.derived = [gr.transforms.Join(folder)]
    config.batch_size = _BATCH
    return config


def _gathering(read: Callable[[np.ndarray], object], steps: int, seconds: float) -> dict[str, float]:
    rng = np.random.default_rng()

    def next_batch() -> object:
        return read((rng.integers(steps - _WINDOW, size=(_BATCH, 1)) + np.arange(_WINDOW)).ravel())

    _timed(next_batch, 2.5)  # As long as a loader takes to settle.
    return _timed(next_batch, seconds)


def _private_megabytes() -> float:
    """Of this process and its helpers, without the page cache."""
    own = psutil.Process()
    memories = [process.memory_info() for process in (own, *own.children(recursive=True))]
    return sum(memory.rss - memory.shared for memory in memories) / 2**20


def _timed(next_batch: Callable[[], object], seconds: float) -> dict[str, float]:
    began = time.perf_counter()
    batches = 0
    while time.perf_counter() - began < seconds:
        next_batch()
        batches += 1
    return {"rate": batches * _BATCH / (time.perf_counter() - began), "private_mb": _private_megabytes()}


def plain_map(file: pathlib.Path, width: int, seconds: float) -> dict[str, float]:
    latents = np.memmap(file, np.uint16, "r").reshape(-1, width)
    return _gathering(latents.__getitem__, len(latents), seconds)


def source_read(dataset: pathlib.Path, folder: pathlib.Path, seconds: float) -> dict[str, float]:
    source = build_pipeline(_config(dataset, folder)).datasets[0].source
    return _gathering(functools.partial(source.read, "latent"), len(source), seconds)


def loader(dataset: pathlib.Path, folder: pathlib.Path, seconds: float) -> dict[str, float]:
    with iter(gr.make_loader(_config(dataset, folder))) as it:
        measuring.settle(it.__next__, it)
        return _timed(it.__next__, seconds)


def main() -> None:
    args = measuring.arguments(
        __doc__,
        gigabytes="of latents; 20 by default",
        width="numbers in a step; 16384 by default",
        hosts="if given, also reads a second copy that so many hosts wrote",
    )
    width = int(args.width or 16384)
    steps = int(float(args.gigabytes or 20) * 1e9 / (2 * width)) // _EPISODE * _EPISODE
    dataset = measuring.once(args.data / f"latents-steps-{steps}", functools.partial(_write_dataset, steps))
    cases = {}
    for hosts in sorted({1, int(args.hosts or 1)}):
        make = functools.partial(_annotate, dataset, width, hosts)
        folder = measuring.once(args.data / f"latents-{steps}x{width}-by-{hosts}", make)
        if hosts == 1:
            (file,) = folder.rglob("part-*.0")
            cases["memory map"] = functools.partial(measuring.fresh, plain_map, file, width, args.seconds)
        for case in (source_read, loader):
            name = f"{case.__name__}, {hosts} parts"
            cases[name] = functools.partial(measuring.fresh, case, dataset, folder, args.seconds)
    rates = measuring.in_turn(cases, args.rounds)
    plain = rates.pop("memory map")
    for name, rate in rates.items():
        measuring.target(f"{name}, to the memory map", rate / plain, at_least=0.8)
    measuring.target("the loader's private MB", cases["loader, 1 parts"]()["private_mb"], at_most=500)


if __name__ == "__main__":
    main()
