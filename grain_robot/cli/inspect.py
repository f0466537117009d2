"""Show what a dataset holds, and a config to start from."""

import argparse
import json

from grain_robot.cli._config import add_config_arguments, dataset_of

_MOST_TASKS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def printable(text: str) -> str:
    """A dataset's text must not drive the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def run(args: argparse.Namespace) -> None:
    from grain_robot.inspection.summary import summarise

    summary = summarise(dataset_of(args)[0])
    if args.json:
        print(json.dumps(summary, indent=2))
        return
    lengths, fields, tasks = summary["episode_length"], summary["fields"], summary["tasks"]
    width = max(map(len, fields))
    lines = [
        summary["path"],
        f"Format:   {summary['format']}" + (f", {summary['fps']:g} fps" if summary["fps"] else ""),
        f"Size:     {summary['episodes']} episodes, {summary['steps']} steps",
        f"Lengths:  {lengths['min']} to {lengths['max']} steps, median {lengths['median']:g}",
        "Splits:",
        *(f"  {name}: {each['episodes']} episodes, {each['steps']} steps" for name, each in summary["splits"].items()),
        "Fields:",
        *(
            f"  {name:{width}}  {f['kind']:6} {f['dtype']}{f['shape']}  {f['codec'] or ''}".rstrip()
            for name, f in fields.items()
        ),
        *(f"  No data: {reason}" for reason in summary["fields_without_data"].values()),
        *(f"Left out: {name}: {reason}" for name, reason in summary["episodes_left_out"].items()),
        f"Metadata: {', '.join(summary['metadata_keys']) or 'none'}",
        f"Tasks:    {len(tasks)} seen",
        *(f"  {task}" for task in tasks[:_MOST_TASKS]),
        "Start from:",
        f"  config = {summary['config']}",
    ]
    print("\n".join(map(printable, lines)))
