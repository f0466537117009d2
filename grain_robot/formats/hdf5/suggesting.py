"""What `inspect` says of a layout: which it is, and for an unknown one a description to start from."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from grain_robot.formats import trees
from grain_robot.formats.hdf5 import known, names
from grain_robot.formats.hdf5.catalog import Catalog
from grain_robot.formats.hdf5.kinds import CLOCK, MOST_ROWS_OF_A_MATRIX
from grain_robot.formats.hdf5.listing import Listing
from grain_robot.storage.snapshot import Snapshot

_MOST_STREAMS = 40
_MOST_VIDEOS_SEEN = 10_000


def describe_layout(catalog: Catalog) -> dict[str, Any]:
    """Plain JSON. `channels` has the orders of each camera of image files, as `Stream` names them."""
    listing = catalog.listing
    layouts = dict.fromkeys(kind.layout.name for kind in listing.kinds_with_steps())
    channels = {}
    for name, stored in catalog.stored.items():
        if stored.is_encoded.any() and stored.field.shape[-1] == 3:
            channels[name] = sorted(
                {"bgr" if is_bgr else "rgb" for is_bgr in stored.is_bgr[stored.is_encoded].tolist()}
            )
    is_unknown = known.UNKNOWN.name in layouts and not listing.description.has_streams
    description = description_of(listing) if is_unknown else []
    return {"names": list(layouts), "channels": channels, "description": description}


def description_of(listing: Listing) -> list[str]:
    """The lines of a call that opens the dataset, going by its first episode."""
    episode = int((listing.lengths > 0).argmax())
    pattern = _pattern_of(listing.file_names)
    parts = pattern.parts_in(listing.file_name(episode)) or {}
    kind = listing.kinds[listing.kind_of[episode]]
    if several := kind.several_actions():
        streams = dict(_streams_of_episodes(kind.form.arrays, several[0]))
    else:
        streams = dict(_array_streams(listing, episode)) | dict(_video_streams(listing, pattern, parts))
    rate = "fps" if streams and all("times=" in stream for stream in streams.values()) else "stored_fps"
    lines = [f"source = gr.open_source({listing.folder!r}, files={pattern.text!r}, {rate}=None, streams={{"]
    lines += [f"    {name!r}: {stream}," for name, stream in itertools.islice(streams.items(), _MOST_STREAMS)]
    return [*lines, f"}})  # Set {rate} to the steps in a second, and delete the streams that you do not need."]


def _streams_of_episodes(arrays: Iterable[str], actions: re.Match[str]) -> Iterator[tuple[str, str]]:
    """For a file whose episodes are told apart as these actions are."""
    own = actions[0].removeprefix(actions["before"]).removesuffix(actions["after"])
    for name in sorted(arrays):
        if actions["after"] and name.startswith(group := f"{actions['before']}{own}/"):
            yield name.removeprefix(group), repr(f"{actions['before']}{{episode}}/{name.removeprefix(group)}")
        elif not actions["after"] and re.fullmatch(rf".*\D{own}", name):
            yield name.removesuffix(own).rstrip("_-"), repr(f"{name.removesuffix(own)}{{episode}}")


def _pattern_of(files: list[str]) -> trees.Pattern:
    """Whatever differs between the paths becomes a part."""
    by_level = list(zip(*(file.split("/") for file in files), strict=False))
    ending = os.path.splitext(files[0])[1]
    if len({file.count("/") for file in files}) > 1:
        return trees.Pattern(f"**/{{episode}}{ending}")
    varying = [level for level, own in enumerate(by_level) if len(set(own)) > 1]
    pieces = files[0].split("/")
    for level, part in zip(
        reversed(varying), ["episode", "folder", *(f"folder{n + 2}" for n in range(len(varying)))], strict=False
    ):
        shapes = {re.sub(r"\d+", f"{{{part}}}", name, count=1) for name in by_level[level]}
        pieces[level] = shapes.pop() if len(shapes) == 1 else f"{{{part}}}{ending if level == len(pieces) - 1 else ''}"
    return trees.Pattern("/".join(pieces))


def _array_streams(listing: Listing, episode: int) -> Iterator[tuple[str, str]]:
    kind = listing.kinds[listing.kind_of[episode]]
    rows = dict(zip(kind.form.arrays, kind.rows[kind.episodes.tolist().index(episode)].tolist(), strict=True))
    clocks = {name: listing.clocks_beside(name, episode) for name in rows if not CLOCK.search(name)}
    long_enough = min(MOST_ROWS_OF_A_MATRIX + 1, listing.lengths[episode])
    arrays = sorted(name for name in clocks if rows[name] >= long_enough)
    has_several_rates = len({rows[name] for name in arrays}) > 1
    steps = min((rows[name] for name in arrays if not clocks[name]), default=listing.lengths[episode])
    for name in arrays:
        if has_several_rates and clocks[name]:
            clock = clocks[name][0]
            unit = "" if kind.form.arrays[clock].field.dtype.kind == "f" else ", time_unit=None"
            yield name, f"gr.sources.Stream({name!r}, times={clock!r}{unit})"
        elif rows[name] - steps in (0, 1) or rows[name] == listing.lengths[episode]:
            yield name, repr(name)


def _video_streams(listing: Listing, pattern: trees.Pattern, parts: trees.Parts) -> Iterator[tuple[str, str]]:
    """The videos whose paths have all the parts of an episode's."""
    stem = os.path.splitext(os.path.basename(pattern.text))[0]  # Such as `trial{episode}`, which is one word.
    texts = {stem: trees.Pattern(stem).filled(parts)} | {f"{{{part}}}": text for part, text in parts.items()}
    videos = trees.files_below(listing.folder, Snapshot().children, names.is_video)
    for path in itertools.islice(videos, _MOST_VIDEOS_SEEN):
        address = path[len(listing.folder) + 1 :]
        for general, text in texts.items():
            found = re.search(rf"(?<![^\W_]){re.escape(text)}(?![^\W_])", address)
            if found and general not in address:
                address = address[: found.start()] + general + address[found.end() :]
        is_elsewhere = listing.is_one_file and "/" in address and listing.name(0) not in address
        if all(f"{{{part}}}" in address for part in parts) and not is_elsewhere:
            words = re.findall(r"[^\W_]+", re.sub(r"\{\w+\}|\.\w+$|episode|videos?", " ", address.replace(stem, " ")))
            yield "_".join(words) or "video", repr(address)
