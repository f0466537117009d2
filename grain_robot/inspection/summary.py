"""What a dataset holds, and a config to start from."""

import collections
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from grain_robot.core.field import Field
from grain_robot.core.rows import block_of
from grain_robot.formats.hdf5 import names as hdf5
from grain_robot.formats.opening import DatasetPath, open_whole, refuse_lost
from grain_robot.inspection import topics
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.identity import evenly_spaced
from grain_robot.sources.timed.stream import FOR_A_LOOK

_MOST_STEPS_READ = 100_000
_CHUNK = 16
_INSTRUCTION = re.compile("instruction|language|task|prompt", re.IGNORECASE)


def instruction_fields(fields: Mapping[str, Field]) -> list[str]:
    return [name for name, field in fields.items() if field.kind == "text" and _INSTRUCTION.search(name)]


def _instructions(source: EpisodeSource) -> list[str]:
    """The fields that hold the instruction, or else the keys of the metadata that give one for every episode."""
    if (names := instruction_fields(source.fields)) or not len(source):
        return names
    keys = (key for key in source.episode_metadata(0) if _INSTRUCTION.search(key) and key not in source.fields)
    return [key for key in keys if all(isinstance(each, str) for each in source.metadata_column(key))]


def action_fields(fields: Mapping[str, Field]) -> list[str]:
    names = [name for name, field in fields.items() if field.kind == "array" and re.match(r"actions?($|[/._])", name)]
    return [name for name in names if name in ("action", "actions")] or names


def suggest_preset(source: EpisodeSource) -> tuple[str, dict[str, Any]]:
    """A preset's name and its arguments after the path."""
    fields = source.fields
    split = {} if "train" in source.source_info.splits else {"split": next(iter(source.source_info.splits))}
    if {"action_dict/joint_position", "observation/exterior_image_2_left", "language_instruction_3"} <= fields.keys():
        return "droid", split
    if {"robot0_eef_pos", "robot0_demo_start_pose"} <= fields.keys():
        return "umi", {} if source.episode_lengths.max() > 45 else {"action_padding": True}
    if {"action/camera", "image"} <= fields.keys():
        return "minestudio", {"win_len": _CHUNK}
    actions = action_fields(fields)
    if source.fps and "task_index" in fields:
        offsets = [round(step / source.fps, 6) for step in range(_CHUNK // 2)]
        return "lerobot", {"delta_timestamps": dict.fromkeys(actions, offsets), **split}
    usable = [
        name
        for name, field in fields.items()
        if field.kind != "ragged" and name.partition("/")[0] not in ("valid", "masks", "origin")
    ]
    # robomimic's `next_obs` shows what the action has led to, which a policy must not see.
    seen = [name for name in usable if not re.search(r"(^|/)next[_./]", name)]
    states = [name for name in seen if fields[name].dtype.kind == "f" and re.search("state|pos|proprio|joint", name)]
    now = [*(name for name in seen if fields[name].kind == "image"), *states[:2], *_instructions(source)[:1]]
    windows: dict[str, Any] = dict.fromkeys(now, 0) | dict.fromkeys(actions, range(_CHUNK))
    return "chunks", {"windows": windows or dict.fromkeys(usable, range(_CHUNK)), **split}


def summarise(path: DatasetPath, allow_lost: bool = False) -> dict[str, Any]:
    source = open_whole(path, allow_lost=allow_lost, timing=FOR_A_LOOK)
    lengths = source.episode_lengths
    refuse_lost(source, [] if allow_lost else range(len(lengths)))
    splits = {name: np.concatenate(shards) for name, shards in source.source_info.splits.items()}
    paths = [str(each) for each in path] if isinstance(path, list | tuple) else source.source_info.name
    spread = lengths if len(lengths) else np.zeros(1, int)
    return {
        "path": source.source_info.name,
        "format": source.source_info.format,
        "fps": source.fps,
        "episodes": len(lengths),
        "steps": len(source),
        "episode_length": {"min": int(spread.min()), "median": float(np.median(spread)), "max": int(spread.max())},
        "splits": {name: {"episodes": len(each), "steps": int(lengths[each].sum())} for name, each in splits.items()},
        "fields": {
            name: {
                "kind": field.kind,
                "dtype": "str" if field.dtype.hasobject else field.dtype.name,
                "shape": list(field.shape),
                "codec": source._column_of(name).codec(),
            }
            for name, field in source.fields.items()
        },
        "fields_without_data": {name: reason for name, (_, reason) in source.source_info.absent.items()},
        "episodes_left_out": source.source_info.left_out,
        "metadata_keys": sorted(source.episode_metadata(0)) if len(lengths) else [],
        "tasks": [] if source.source_info.lost else _tasks(source),
        **_layout_of(source),
        **_start_from(source, paths),
    }


def _layout_of(source: EpisodeSource) -> dict[str, Any]:
    stored = topics.stored_in(source)
    if stored.source_info.format != hdf5.FORMAT or stored._sources_shown:
        return {}
    from grain_robot.formats.hdf5.suggesting import describe_layout

    return {"layout": describe_layout(stored.catalog)}  # type: ignore[attr-defined]


def _start_from(source: EpisodeSource, paths: object) -> dict[str, Any]:
    """A config as an expression. Recordings also get their topics, and the parts of that expression."""
    recordings = topics.recordings_in(source)
    if recordings is None:
        preset, arguments = suggest_preset(source)
        call = ", ".join([repr(paths), *(f"{name}={value!r}" for name, value in arguments.items())])
        return {"config": f"gr.configs.{preset}({call})"}
    chosen = topics.suggest_streams(recordings)
    streams = {short: topics.address_to_start_from(recordings.addresses[name]) for short, name in chosen.items()}
    others = {name: address for name, address in recordings.addresses.items() if name not in chosen.values()}
    windows = repr({name: range(_CHUNK) if name == "action" else 0 for name in streams})
    opening = f"gr.open_source({paths!r}, fps={recordings.fps:g}, streams="
    described = topics.describe_topics(recordings.catalog)
    return {
        "topics": described,
        "streams": streams,
        "sent_on_change": topics.sent_on_change(recordings, described),
        "other_streams": others,
        "opening": opening,
        "windows": windows,
        "config": f"gr.configs.chunks({opening}{streams!r}), {windows})",
    }


def _tasks(source: EpisodeSource) -> list[str]:
    """The commonest first. A large dataset is sampled."""
    names = _instructions(source)
    if not names or not len(source):
        return []
    rows = np.arange(len(source)) if len(source) <= _MOST_STEPS_READ else evenly_spaced(len(source), 512)
    lacking = source.source_info.missing.get(names[0], {})
    rows = rows[~np.isin(block_of(source.episode_starts, rows), list(lacking))]
    return [text for text, _ in collections.Counter(source._read_by_column(names[0], rows).flat).most_common() if text]
