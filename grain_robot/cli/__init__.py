"""The `grain-robot` command. A command imports what it needs when it runs, so that `--help` answers at once."""

import argparse
import contextlib
import logging
import os
import sys
import traceback
from collections.abc import Sequence

from grain_robot.cli import bench, convert, demo, index, inspect, preview, stats, validate
from grain_robot.errors import Error, describe
from grain_robot.version import VERSION

_COMMANDS = (demo, inspect, validate, preview, index, convert, stats, bench)
_OF_OPENING = ("fps", "stored-fps", "stored_fps", "streams", "files")
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("grain-robot", description="Robot datasets for JAX and Grain.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=VERSION)
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        text = module.__doc__ or ""
        command = commands.add_parser(name, help=text.partition("\n")[0], description=text, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument(
            "--traceback", action="store_true", default=argparse.SUPPRESS, help="show where an error came from"
        )
        command.set_defaults(module=module, parser=command)
    words = list(sys.argv[1:] if argv is None else argv)
    # argparse would take an override with a space in it for a path.
    args, rest = parser.parse_known_args([word for word in words if not word.startswith("--config.")])
    rest += [word for word in words if word.startswith("--config.")]
    if any(word.removeprefix("--").partition("=")[0] in _OF_OPENING for word in rest):
        args.parser.error(
            "fps, stored_fps, streams and files are arguments of gr.open_source. Return the source, or a config of it, "
            "from get_config() in a file, and pass --config FILE.py"
        )
    if rest and "rest" not in args:
        args.parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.rest = rest

    log = logging.getLogger("grain_robot")
    handler = logging.StreamHandler()
    before = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        return args.module.run(args) or 0
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        return 1
    except Exception as error:
        if args.traceback:
            traceback.print_exc()
        elif isinstance(error, Error):
            print(f"error: {error}", file=sys.stderr)
        elif isinstance(error, OSError) and error.filename:
            print(f"error: {error.filename}: {error.strerror}.", file=sys.stderr)
        else:
            print(f"error: {type(error).__name__}: {describe(error)}. --traceback shows where.", file=sys.stderr)
        return 1
    finally:
        log.removeHandler(handler)
        log.setLevel(before[0])
        log.propagate = before[1]


def run() -> None:
    """The console script."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    code = main()
    if code == _INTERRUPTED:  # Without waiting for the threads that are in the middle of a read.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(code)
    sys.exit(code)
