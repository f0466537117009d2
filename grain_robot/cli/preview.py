"""Write a page of exactly what the model sees in one batch, or an episode as a video."""

import argparse

from grain_robot.cli._config import add_config_arguments, config_of, source_of
from grain_robot.cli._output import write_output
from grain_robot.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--out", required=True, metavar="FILE", help="FILE.html for a batch, FILE.mp4 for an episode")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--batch", type=int, metavar="N", help="the batch that training step N took, counting from 0")
    what.add_argument("--episode", type=int, metavar="E", help="the episode to export")


def run(args: argparse.Namespace) -> None:
    if args.out.lower().endswith(".mp4") and args.batch is None:
        from grain_robot.inspection.movie import export_episode

        path, source = source_of(args)
        file = write_output(args.out, path, lambda out: export_episode(source, args.episode or 0, str(out)))
    elif args.out.lower().endswith((".html", ".htm")) and args.episode is None:
        from grain_robot.core.tree import flatten
        from grain_robot.inspection.page import batch_page
        from grain_robot.loading.loader import make_loader

        config = config_of(args, batch_size=8)
        loader, n = make_loader(config), args.batch or 0
        stream = loader._producer.stream
        page = batch_page(flatten(loader.batch(n)), stream.spec, n, [dataset.name for dataset in stream.datasets])
        file = write_output(args.out, config.get("path"), lambda out: out.write_bytes(page.encode(errors="replace")))
    else:
        raise ConfigError("--batch goes with --out FILE.html, and --episode with --out FILE.mp4.")
    print(f"Wrote {file}")
