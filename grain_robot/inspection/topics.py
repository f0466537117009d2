"""What recordings hold: their topics, and streams to start from."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.timed.source import AlignedSource
from grain_robot.sources.timed.track import SECOND, Beat

if TYPE_CHECKING:
    from grain_robot.formats.recordings.catalog import Catalog
    from grain_robot.formats.recordings.source import RecordingsSource

_PLANNED_POSITIONS = ".points[:].positions"  # Of a JointTrajectory, which is a command.
# The first field of numbers or text whose address fits gets the name.
_ROLES = (
    ("action", "array", r"action|command|cmd|target|leader|teleop"),
    ("action", "array", re.escape(_PLANNED_POSITIONS)),
    ("state", "array", r"joint.*position|position.*joint"),
    ("state", "array", r"state|pos"),
    ("prompt", "text", r"instruction|language|task|prompt"),
)
_SLOWEST_SENSOR = 2  # Hz
_SAYS_NOTHING = re.compile(r"cameras?|images?(_raw|_rect\w*)?|compressed|video|ffmpeg|color|rgb|raw")


def _is_recordings(source: EpisodeSource) -> "TypeGuard[RecordingsSource]":
    """That class cannot be imported without the ROS libraries."""
    return isinstance(source, AlignedSource) and source._is_of_topics


def stored_in(source: EpisodeSource) -> EpisodeSource:
    """The one dataset that a source shows, or else the list that it shows."""
    while len(source._sources_shown) == 1 and not _is_recordings(source):
        (source,) = source._sources_shown
    return source


def recordings_in(source: EpisodeSource) -> "RecordingsSource | None":
    """The recordings that a source shows, if it shows nothing else."""
    stored = stored_in(source)
    return stored if _is_recordings(stored) else None


def describe_topics(catalog: "Catalog") -> dict[str, dict[str, Any]]:
    """Plain JSON, with the totals of all recordings. The rate is their median."""
    described: dict[str, dict[str, Any]] = {}
    for name in sorted({name for recording in catalog.recordings for name in recording.topic_names}):
        topics = [recording.topic(name) for recording in catalog.recordings if name in recording.topic_names]
        rates = [topic.rate for topic in topics if topic.rate]
        notes = [topic.problem or topic.clock_fault for topic in topics]
        longest = max((Beat(*topic.log_beat).longest_period for topic in topics if topic.gaps), default=0)  # type: ignore[arg-type]
        described[name] = {
            "type": topics[0].type_name,
            "recordings_without": len(catalog.recordings) - len(topics),
            "messages": sum(topic.messages for topic in topics),
            "hz": float(np.median(rates)) if rates else None,
            "gaps": sum(topic.gaps for topic in topics),
            "longest_gap": float(longest / SECOND),
            "note": next(filter(None, notes), None),
        }
    return described


def sent_on_change(source: "RecordingsSource", described: Mapping[str, Any]) -> list[str]:
    """The addresses of numbers that come too seldom to be a sensor's, so that they should have no age limit."""
    slow = {name for name, topic in described.items() if 0 < (topic["hz"] or 0) < _SLOWEST_SENSOR}
    return [
        address
        for field, address in source.addresses.items()
        if source.fields[field].kind == "array" and any(address.startswith(f"{topic}.") for topic in slow)
    ]


def suggest_streams(source: "RecordingsSource") -> dict[str, str]:
    """For the fields that a policy is likely to need, a short name and the field that it stands for."""
    fields = {name: field for name, field in source.fields.items() if name in source.addresses}
    chosen: dict[str, str] = {}
    for name in (name for name, field in fields.items() if field.kind == "image"):
        short = "_".join(part for part in name.split("/") if not _SAYS_NOTHING.fullmatch(part)) or "image"
        is_taken = short in chosen or short in ("valid", "origin", "masks", "action", "state", "prompt")
        chosen[name.replace("/", "_") + "_camera" if is_taken else short] = name
    for role, kind, pattern in _ROLES:
        for name, field in fields.items():
            is_free = role not in chosen and name not in chosen.values()
            if is_free and field.kind == kind and re.search(pattern, source.addresses[name], re.IGNORECASE):
                chosen[role] = name
    return chosen or {name: name for name in list(fields)[:1]}


def address_to_start_from(address: str) -> str:
    """Of a trajectory only the first point, as messages may differ in how many they have."""
    return address.replace(_PLANNED_POSITIONS, ".points[0].positions")
