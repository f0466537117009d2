"""Joining a score to each of DROID's 27 million steps, dropping the lower half, and weighting the rest by it.

The scores are random, which cuts the anchors into the most runs. It uses the data of `benchmarks.scale`.
"""

import functools
import pathlib
import shutil
import threading
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import grain_robot as gr
from benchmarks import measuring, scale

R, T = gr.recipes, gr.transforms


def _write_scores(root: pathlib.Path, file: pathlib.Path) -> None:
    source, rng = gr.open_source(root), np.random.default_rng(0)
    paths, lengths = pa.array(source.metadata_column("file_path")), source.episode_lengths
    schema = pa.schema({"file_path": pa.string(), "step": pa.int64(), "score": pa.float64()})
    with (pyarrow.csv.CSVWriter if file.suffix == ".csv" else pyarrow.parquet.ParquetWriter)(file, schema) as writer:
        for some in np.array_split(np.arange(len(lengths)), 64):
            steps = np.concatenate([np.arange(length) for length in lengths[some]])
            names = paths.take(np.repeat(some, lengths[some]))
            writer.write_table(pa.table([names, steps, rng.random(len(steps)).round(6)], schema=schema))


def speed(root: pathlib.Path, scores: pathlib.Path | None, seconds: float, has_images: bool = True) -> dict[str, float]:
    config = gr.configs.droid(root, cameras=("image", "wrist_image") if has_images else ())
    config.batch_size = 256
    if scores:
        config.derived = [T.Join(scores, on="file_path")]
        config.filters = [T.Keep("score", lambda score: score > 0.5)]
        config.recipe = R.Recipe(sampler=R.Weighted("score"))
    most, done = 0.0, threading.Event()

    def watch() -> None:  # The kernel's own peak also counts the pages of the mapped index.
        nonlocal most
        while not done.wait(0.005):
            most = max(most, measuring.megabytes("RssAnon"))

    if not seconds:  # Only the start is measured.
        threading.Thread(target=watch, daemon=True).start()
    found = measuring.timed(config, seconds or 0.1, 200 if seconds else 0)
    done.set()
    return found | {"most_private_mb": most}


def main() -> None:
    args = measuring.arguments(__doc__)
    root = scale.full_size(args.data)
    measuring.page_in(gr.open_source(root)._index.path)
    run: Any = functools.partial(measuring.fresh, speed, root)
    for kind in ("parquet", "csv"):
        scores = measuring.once(args.data / f"scores.{kind}", functools.partial(_write_scores, root))
        shutil.rmtree(args.data / "cache/tables", ignore_errors=True)
        first, again = run(scores, 0), run(scores, 0)
        print(f"{kind}, {scores.stat().st_size / 1e6:,.0f} MB:")
        measuring.target("seconds to the first batch, the first time", first["first_batch"], at_most=30)
        measuring.target("the most private MB", first["most_private_mb"], at_most=1000)
        measuring.target("seconds to the first batch, after that", again["first_batch"], at_most=10)
    kinds = {"with 1x1 images": True, "without images": False}
    cases = {
        f"{name}, {kind}": functools.partial(run, file, args.seconds, has_images)
        for kind, has_images in kinds.items()
        for name, file in (("plain", None), ("curated", args.data / "scores.parquet"))
    }
    rates = measuring.in_turn(cases, args.rounds)
    for kind in kinds:
        measuring.target(f"a batch's time, {kind}", rates[f"plain, {kind}"] / rates[f"curated, {kind}"], at_most=1.05)


if __name__ == "__main__":
    main()
