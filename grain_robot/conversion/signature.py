"""Tells a conversion's input from any other, so that a store never mixes shards of two."""

import hashlib
from collections.abc import Sequence
from typing import Any

import google_crc32c
import numpy as np

from grain_robot.core.field import Field, step_bytes
from grain_robot.core.rows import expand, groups, without
from grain_robot.errors import DatasetError, describe, may_pass
from grain_robot.formats.opening import DatasetPath, listed, locate_all
from grain_robot.formats.rlds.scan import RldsScan
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.identity import evenly_spaced, identifying_fields, numeric_digest
from grain_robot.storage.bucket import Bucket
from grain_robot.storage.hub.location import Hub
from grain_robot.storage.local import Local
from grain_robot.storage.location import Location

_SMALL_STEP = 4096  # bytes
_ROWS_AT_ONCE = 4096


def input_signature(src: DatasetPath, scan: Any, names: Sequence[str]) -> Any:
    if isinstance(scan, RldsScan):
        return scan.signature()
    source: EpisodeSource = scan.source
    rows = evenly_spaced(len(source))
    digests = {}
    for name in identifying_fields(source):
        try:
            digests[name] = numeric_digest(source, name, rows)
        except DatasetError as error:  # The conversion reports damage, if it needs that field.
            if may_pass(error):  # Without this digest, the same job would later look like another.
                raise
    content = [google_crc32c.value(source.episode_lengths.tobytes()), digests]
    if any(isinstance(given, EpisodeSource) for given in listed(src)):  # It has no files to look at.
        return content, source.fps and float(source.fps), _digest_of_values(source, names)
    return content, [_version_of(root) for root in locate_all(src)]


def is_digested_whole(field: Field) -> bool:
    """Whether a signature covers every step of a field. Of any other it has only a few."""
    return field.kind != "image" and step_bytes(field) <= _SMALL_STEP


def _digest_of_values(source: EpisodeSource, names: Sequence[str]) -> str:
    """Of all text and small numbers in these fields, and of a few steps of the larger ones."""
    fields = {name: source.fields[name] for name in names if source.fields[name].kind != "ragged"}
    small = [name for name, field in fields.items() if is_digested_whole(field)]
    digest = hashlib.sha256()

    def add(name: str, rows: np.ndarray) -> None:
        try:
            values = source._read_by_column(name, rows)
        except DatasetError as error:  # The conversion reports damage, unless a store has that episode already.
            if may_pass(error):
                raise
            return
        digest.update(ascii(values.tolist()).encode() if values.dtype.hasobject else values.tobytes())

    episodes = without(np.flatnonzero(source.episode_lengths), source.source_info.lost)
    for _, places in groups(source.episode_starts[episodes] // _ROWS_AT_ONCE):
        rows = expand(source.episode_starts[episodes[places]], source.episode_lengths[episodes[places]])
        for name in small:
            add(name, rows)
    for name in sorted(fields.keys() - small):
        add(name, source.episode_starts[episodes[evenly_spaced(len(episodes), 8)]])
    return digest.hexdigest()


def _version_of(root: Location) -> Any:
    """A value that changes when any of a dataset's files does. On the Hub, that is the URL with its commit."""
    try:
        root = root.pinned() if isinstance(root, Hub) else root
        if isinstance(root, Bucket):
            return sorted((root.tree() or root.parent.entries([root.name])).items())
        return root.digest() if isinstance(root, Local) else root.path
    except OSError as error:
        raise DatasetError(f"Cannot list the files of {root}: {describe(error)}.") from error
