"""Write a page of exactly what the model sees in one batch, or an episode as a video."""

import argparse
from typing import Any

from grain_robot.cli._config import add_config_arguments, config_of, name_or_number
from grain_robot.cli._output import write_output
from grain_robot.errors import ConfigError

_MOST_SAMPLES = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--out", required=True, metavar="FILE", help="FILE.html for a batch, FILE.mp4 for an episode")
    parser.add_argument("--dataset", metavar="NAME|N", help="show only this dataset of a mixture")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--batch", type=int, metavar="N", help="the batch that training step N took, counting from 0")
    what.add_argument("--episode", type=int, metavar="E", help="the episode to export")


def run(args: argparse.Namespace) -> None:
    is_video = args.out.lower().endswith(".mp4") and args.batch is None
    if not is_video and not (args.out.lower().endswith((".html", ".htm")) and args.episode is None):
        raise ConfigError("--batch goes with --out FILE.html, and --episode with --out FILE.mp4.")
    config = config_of(args, batch_size=8)
    print(f"Wrote {(_write_video if is_video else _write_page)(args, config)}")


def _write_video(args: argparse.Namespace, config: Any) -> str:
    from grain_robot.configs._settings import preset_of
    from grain_robot.inspection.movie import export_episode
    from grain_robot.loading.build import build_pipeline

    if preset_of(config).recipe is not None and args.dataset is None:
        source = preset_of(config).open(config)
    else:
        pipeline = build_pipeline(config)
        if args.dataset is None and len(pipeline.datasets) > 1:
            raise ConfigError(f"This config has several datasets. Give --dataset one of: {', '.join(pipeline.names)}.")
        source = pipeline.datasets[_dataset_number(args, pipeline) or 0].stored
    return write_output(args.out, source, lambda out: export_episode(source, args.episode or 0, str(out)))


def _write_page(args: argparse.Namespace, config: Any) -> str:
    import numpy as np

    from grain_robot.core.tree import flatten
    from grain_robot.inspection.page import batch_page
    from grain_robot.loading.loader import make_loader
    from grain_robot.sources.identity import evenly_spaced

    loader = make_loader(config)
    title = f"Batch {args.batch or 0}"
    pipeline = loader._producer.pipeline
    dataset = _dataset_number(args, pipeline)
    if dataset is not None and args.batch is None:  # A dataset of little weight may have no row in the first batch.
        title = f"Samples of {pipeline.names[dataset]}"
        epoch = pipeline.one_epoch(dataset)
        numbers = evenly_spaced(epoch.order.length, min(config.batch_size, _MOST_SAMPLES))
        batch = epoch.batch(epoch.pick(numbers)).flat()
    else:
        batch = flatten(loader.batch(args.batch or 0))
    rows = np.flatnonzero(
        np.isin(batch["origin/dataset"], range(len(pipeline.datasets)) if dataset is None else dataset)
    )
    if not len(rows):
        raise ConfigError(f"{title} has no row of the dataset {args.dataset}. Leave out --batch to see samples of it.")
    page = batch_page(batch, pipeline, title, rows).encode(errors="replace")
    return write_output(args.out, [each.stored for each in pipeline.datasets], lambda out: out.write_bytes(page))


def _dataset_number(args: argparse.Namespace, pipeline: Any) -> int | None:
    from grain_robot.pipeline.names import number_of

    return None if args.dataset is None else number_of(name_or_number(args.dataset), pipeline.names)
