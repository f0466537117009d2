"""Compute normalisation statistics of what the model sees."""

import argparse

from grain_robot.cli._config import add_config_arguments, config_of, name_or_number, names_in


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--keys", nargs="+", metavar="KEY", help="keys of the batch; by default all that hold floats")
    parser.add_argument("--out", metavar="FILE", help="a .json file, or a folder for openpi's norm_stats.json")
    parser.add_argument("--dataset", metavar="NAME|N", help="describe only this dataset of a mixture")
    parser.add_argument(
        "--padding", action=argparse.BooleanOptionalAction, help="count the steps that pad a window; by default not"
    )
    parser.add_argument(
        "--rule", choices=["guarded", "openpi"], default="guarded", help="openpi: its numbers and formulas exactly"
    )


def run(args: argparse.Namespace) -> None:
    import numpy as np

    from grain_robot.batch.stats import ARRAYS
    from grain_robot.batch.stats_file import save_stats
    from grain_robot.statistics.compute import compute_stats, float_keys

    config = config_of(args)
    keys = names_in(args.keys) if args.keys else float_keys(config)
    stats = compute_stats(config, keys, dataset=name_or_number(args.dataset), padding=args.padding, rule=args.rule)
    for key, own in stats.items():
        print(f"{key} ({own.count} rows)")
        for name in ARRAYS:
            print(f"  {name:4} {np.array2string(getattr(own, name), 120, 4, True, threshold=64, prefix=' ' * 7)}")
    if args.out:
        save_stats(stats, args.out)
        print(f"Saved to {args.out}")
