"""Convert a dataset to an ArrayRecord store, or to LeRobot.

Run again after a crash, it keeps the finished shards. With --runner beam, all other flags go to Beam, and so does a
second --runner, such as --runner=DataflowRunner.
"""

import argparse
import re
from typing import Any

from grain_robot.cli._config import OneOrMany, config_of, from_file, names_in
from grain_robot.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="SRC", nargs="*", action=OneOrMany, help="a dataset's folder, file or URL; several are merged"
    )
    parser.add_argument("dst", metavar="DST", help="a new or empty folder, or a URL")
    parser.add_argument(
        "--config",
        metavar="FILE.py",
        help="in place of SRC, a file whose get_config() returns a source, or a config whose kept steps and derived "
        "fields are written",
    )
    parser.add_argument("--format", default="store", metavar="store|lerobot", help="what to write; by default a store")
    parser.add_argument("--stored-fps", type=float, metavar="FPS", help="the data's rate, if its format does not say")
    parser.add_argument("--task", metavar="TEXT", help="for LeRobot, the task of the steps that have none")
    parser.add_argument(
        "--image-size", nargs="+", metavar="SIDE", help="resize to fit HEIGHT WIDTH, keeping the aspect"
    )
    parser.add_argument(
        "--image-format",
        metavar="jpeg|png",
        help="jpeg is lossy, and fastest to read; png gives LeRobot exact pictures",
    )
    parser.add_argument("--fields", nargs="+", metavar="NAME", help="the fields, or groups of fields, to keep")
    parser.add_argument("--append", action="store_true", help="add SRC's new episodes to the store made from it")
    parser.add_argument("--num-workers", type=int, metavar="N", help="processes; by default one for each core")
    parser.add_argument("--runner", action="append", metavar="local|beam", help="what runs the shards")
    parser.set_defaults(rest=[])


def _given_in(file: str, overrides: list[str]) -> Any:
    """The source or the config that a file gives. A source must not get a preset, whose filters would then count."""
    from ml_collections import ConfigDict

    from grain_robot.sources.base import EpisodeSource

    given = from_file(file)
    if isinstance(given, EpisodeSource) and overrides:
        raise ConfigError(f"{file} returns a source, which has no setting for {overrides[0]}. Return a config of it.")
    if isinstance(given, EpisodeSource | ConfigDict) and not overrides:
        return given
    return config_of(argparse.Namespace(path=None, config=file, openpi=None, rest=overrides))


def run(args: argparse.Namespace) -> None:
    from grain_robot.exporting.convert import convert

    if (args.path is None) == (args.config is None):
        raise ConfigError("Give either SRC or --config FILE.py, and then DST.")
    overrides = [word for word in args.rest if word.startswith("--config.") and args.config]
    source = _given_in(args.config, overrides) if args.path is None else args.path
    # 224 224, 224x224 and 224,224 are all typed.
    words = re.split(r"[\sxX,]+", " ".join(args.image_size or []).strip("() "))
    size = None
    if args.image_size is not None:
        size = tuple(int(word) if word.isdecimal() else word for word in words)
    runner, *beam_runners = args.runner or ["local"]
    convert(
        source,
        args.dst,
        size,  # type: ignore[arg-type]
        args.num_workers,
        format=args.format,
        stored_fps=args.stored_fps,
        task=args.task,
        image_format=args.image_format,
        fields=args.fields and names_in(args.fields),
        runner=runner,
        append=args.append,
        beam_options=[
            *(word for word in args.rest if word not in overrides),
            *(f"--runner={name}" for name in beam_runners),
        ],
    )
    print(f"Converted to {args.dst}")
