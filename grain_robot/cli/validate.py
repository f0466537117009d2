"""Read everything, and list every problem.

Exits with 1 if data is damaged or missing, and with 0 if there are only warnings.
"""

import argparse
import json

from grain_robot.cli._config import add_config_arguments, dataset_of
from grain_robot.cli._output import write_output
from grain_robot.cli.inspect import printable
from grain_robot.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--good-episodes",
        metavar="FILE.json",
        help="write the episodes that no line names, for config.episodes; of `train`, or of --config.split=NAME",
    )
    for role, what in (("action", "the actions"), ("state", "the robot's measured positions")):
        text = f"the field of {what}, if its name does not tell; may be given several times"
        parser.add_argument(f"--{role}", action="append", metavar="FIELD", help=text)


def _spans(numbers: tuple[int, ...]) -> str:
    """`0-3, 7`"""
    members = set(numbers)
    firsts, lasts = ([n for n in numbers if n + side not in members] for side in (-1, 1))
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def run(args: argparse.Namespace) -> int:
    from grain_robot.inspection.validation import validate
    from grain_robot.sources.splits import split_names

    path, split = dataset_of(args)
    report = validate(path, action=args.action, state=args.state)
    for problem in report.problems:
        plural = "s" if len(problem.episodes) > 1 else ""
        where = f" [{problem.split}, episode{plural} {_spans(problem.episodes)}]" if problem.episodes else ""
        print(printable(f"{'DAMAGE' if problem.is_damage else 'warning'}: {problem.message}{where}"))
    damage = sum(problem.is_damage for problem in report.problems)
    print(f"{report.episodes} episodes read. Damage: {damage}. Warnings: {len(report.problems) - damage}.")
    if args.good_episodes:
        name = split_names(split, list(report.good), path)[0]
        if split not in (None, name):
            raise ConfigError(f"--good-episodes numbers the episodes of one whole split, not of {split!r}.")
        file = write_output(args.good_episodes, path, lambda out: out.write_text(json.dumps(report.good[name])))
        advice = (
            "Set config.episodes to it." if report.good[name] else "Every episode was reported; see its lines above."
        )
        print(f"Wrote the {len(report.good[name])} good episodes of {name!r} to {file}. {advice}")
    return 1 if damage else 0
