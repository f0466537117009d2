"""The CPU time of a Grain chain's batches of 256 against the loader's, on numbers only."""

import pathlib
import time

import grain_robot as gr
from benchmarks import droid, measuring

_WINDOWS = {"action_dict/joint_position": range(16), "observation/joint_position": 0}
_BATCH_SIZE = 256


def chain_speed(path: pathlib.Path, seconds: float, is_iterated: bool) -> dict[str, float]:
    """By index on this thread, or through Grain's own iterator."""
    chain = gr.recipes.anchors(gr.open_source(path)).seed(0).shuffle().repeat()
    for key, window in _WINDOWS.items():
        chain = chain.map(gr.recipes.Chunk(key, window=window))
    batches = chain.batch(_BATCH_SIZE)
    it = iter(batches) if is_iterated else map(batches.__getitem__, range(len(batches)))
    next(it)
    began, cpu, samples = time.perf_counter(), time.process_time(), 0
    while time.perf_counter() - began < seconds:
        samples += len(next(it)["valid"])
    return {"rate": samples / (time.perf_counter() - began), "cpu_us": 1e6 * (time.process_time() - cpu) / samples}


def main() -> None:
    args = measuring.arguments(__doc__)
    path = droid.dataset(args.data)
    gr.open_source(path)

    def per_cpu_second(found: dict[str, float]) -> dict[str, float]:
        return {"rate": 1e6 / found["cpu_us"], "wall_rate": found["rate"]}

    def loader(threads: int | None) -> dict[str, float]:
        settings = {"batch_size": _BATCH_SIZE, "num_threads": threads}
        return measuring.fresh(measuring.load, "chunks", path, args.seconds, 4, settings, windows=_WINDOWS)

    cases = {
        "loader": lambda: per_cpu_second(loader(None)),
        "loader, one thread": lambda: per_cpu_second(loader(1)),
        "chain, by index": lambda: per_cpu_second(measuring.fresh(chain_speed, path, args.seconds, False)),
        "chain, iterated": lambda: per_cpu_second(measuring.fresh(chain_speed, path, args.seconds, True)),
    }
    print("Samples for each second of CPU time:")
    rates = measuring.in_turn(cases, args.rounds)
    measuring.target(
        "CPU, by index / loader on one thread", rates["loader, one thread"] / rates["chain, by index"], at_most=1.5
    )
    measuring.target("CPU, iterated / loader", rates["loader"] / rates["chain, iterated"], at_most=1.5)


if __name__ == "__main__":
    main()
