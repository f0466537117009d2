"""Show what a dataset holds, and a config to start from.

With a config, it also shows the chain stage by stage, and the keys of a batch.
"""

import argparse
import json
from typing import Any

from grain_robot.cli._config import add_config_arguments, config_of, dataset_of
from grain_robot.errors import DatasetError

_MOST_TASKS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def printable(text: str) -> str:
    """A dataset's text must not drive the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def run(args: argparse.Namespace) -> None:
    from grain_robot.formats.hdf5.names import NoEpisodes
    from grain_robot.inspection.summary import summarise
    from grain_robot.inspection.topics import describe_topics
    from grain_robot.sources.timed.source import NothingToAlign

    if args.config is None and args.openpi is None and all(word.startswith("--config.split=") for word in args.rest):
        try:
            found = summarise(dataset_of(args)[0])
        except NothingToAlign as error:
            if not args.json:
                print("\n".join(map(printable, _topic_lines(describe_topics(error.recordings)))))
            raise
        except NoEpisodes as error:
            from grain_robot.formats.hdf5.suggesting import description_of

            if args.json:
                raise
            print("\n".join(map(printable, _description_lines(description_of(error.listing)))))
            raise DatasetError(f"{error.fault} Open it with the description above.") from error
        lines = [*_dataset_lines(found), *_start_lines(found)]
    else:
        from grain_robot.inspection.stages import describe_chain
        from grain_robot.loading.build import batch_size_of, build_pipeline

        config = config_of(args)
        chain = describe_chain(build_pipeline(config), batch_size_of(config))
        # A config may leave out episodes that are unreadable, which alone would be an error.
        found = summarise(config.path, allow_lost=True) if "path" in config else {}
        lines = [*([*_dataset_lines(found), ""] if found else []), *_chain_lines(chain)]
        found["chain"] = chain
    print(json.dumps(found, indent=2) if args.json else "\n".join(map(printable, lines)))


def _stage_line(stage: dict[str, Any]) -> str:
    if "anchors" not in stage:
        return f"  {stage['stage']}"
    removed = f"removed {stage['removed']:,}, which leaves " if "removed" in stage else ""
    return f"  {stage['stage']}: {removed}{stage['anchors']:,} anchors in {stage['episodes']:,} episodes"


def _rate_lines(dataset: dict[str, Any]) -> list[str]:
    if dataset["fps"] is None:
        return []
    covered = "".join(f" {key!r} covers {seconds:.3g} s." for key, seconds in dataset["chunk_seconds"].items())
    return [f"  It has {dataset['fps']:g} steps a second.{covered}"]


def _chain_lines(chain: dict[str, Any]) -> list[str]:
    lines = []
    run = f"{'the first ' if chain['is_endless'] else 'its '}{chain['samples']:,} samples"
    for number, dataset in enumerate(chain["datasets"]):
        shares = []
        for era in dataset["shares"]:
            since = f" from position {era['from']:,}" if era["from"] else ""
            shares.append(f"{era['share']:.1%}{since}")
        epochs = "" if dataset["epochs"] is None else f" The run makes {dataset['epochs']:,.2f} epochs of it in {run}."
        if epochs and any(edit.startswith("Exclude") for edit in dataset["edits"]):
            epochs += " An epoch counts the excluded episodes too, whose samples are drawn again from the others."
        share = "Its share is" if epochs else "Before the mixture is sliced, its share is"
        lines += [
            f"Dataset {number}, {dataset['name']}: {dataset['path']}",
            *map(_stage_line, dataset["stages"]),
            *(f"  edit {edit}" for edit in dataset["edits"]),
            *_rate_lines(dataset),
            f"  {share} {', then '.join(shares)}.{epochs}",
        ]
    if chain["stages"]:
        lines += ["All datasets together:", *map(_stage_line, chain["stages"])]
    lines.append("A batch:")
    width = max(map(len, chain["batch"]))
    for key, each in chain["batch"].items():
        masks = f", masked by {' and '.join(each['masks'])}" if each["masks"] else ""
        lines.append(f"  {key:{width}}  {each['dtype']}{each['shape']}{masks}")
    return lines


def _dataset_lines(summary: dict[str, Any]) -> list[str]:
    lengths = summary["episode_length"]
    fields = summary["fields"]
    tasks = summary["tasks"]
    width = max(map(len, fields), default=0)
    return [
        summary["path"],
        f"Format:   {summary['format']}" + (f", {summary['fps']:g} fps" if summary["fps"] else ""),
        *_layout_lines(summary.get("layout")),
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
        *_topic_lines(summary.get("topics", {})),
    ]


def _layout_lines(layout: dict[str, Any] | None) -> list[str]:
    if layout is None:
        return []
    orders = sorted({order for own in layout["channels"].values() for order in own})
    meanings = {"rgb": "as a viewer shows them", "bgr": "which a viewer shows with red and blue exchanged"}
    colours = " and ".join(f"{order}, {meanings[order]}" for order in orders)
    if colours and layout["description"]:
        colours += ". If OpenCV's encoder was given RGB frames, give each camera's Stream channels='bgr'"
    return [f"Layout:   {' and '.join(layout['names'])}" + (f"; its image files are {colours}" if colours else "")]


def _description_lines(description: list[str]) -> list[str]:
    return ["To describe this layout, edit:", *(f"  {line}" for line in description)] if description else []


def _topic_lines(topics: dict[str, Any]) -> list[str]:
    if not topics:
        return []
    lines = ["Topics:"]
    width = max(map(len, topics))
    type_width = max(len(topic["type"]) for topic in topics.values())
    for name, topic in topics.items():
        rate = f"{topic['hz']:6.1f} Hz" if topic["hz"] else f"{'once':>9}"
        facts = [f"{topic['messages']:,} messages", "no gap"]
        if topic["gaps"]:
            facts[1] = f"gaps: {topic['gaps']:,}, of up to {topic['longest_gap']:.3f} s"
        if topic["recordings_without"]:
            facts.append(f"missing from {topic['recordings_without']:,} of the recordings")
        if topic["note"]:
            facts.append(topic["note"])
        lines.append(f"  {name:{width}}  {topic['type']:{type_width}} {rate}  {', '.join(facts)}")
    return lines


def _start_lines(summary: dict[str, Any]) -> list[str]:
    if "streams" not in summary:
        description = _description_lines(summary.get("layout", {}).get("description", []))
        return [*description, "Start from:", f"  config = {summary['config']}"]

    def stream(address: str) -> str:
        is_held = address in summary["sent_on_change"]
        return f"gr.sources.Stream({address!r}, max_age=float('inf'))" if is_held else repr(address)

    return [
        "Start from:",
        f"  windows = {summary['windows']}",
        f"  config = gr.configs.chunks({summary['opening']}{{",
        *(f"      {name!r}: {stream(address)}," for name, address in summary["streams"].items()),
        *(f"      # {name!r}: {stream(address)}," for name, address in summary["other_streams"].items()),
        "  }), windows)",
    ]
