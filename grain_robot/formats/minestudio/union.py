"""Keeps every episode of a store through conversion.

Which episodes are usable depends on the modalities that a run joins. So a converted copy holds them all, with blanks
for a modality that an episode lacks, and makes the same choice when it is opened.
"""

import dataclasses
import logging
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from grain_robot import arguments
from grain_robot.core.field import Field, empty_rows
from grain_robot.errors import abridged
from grain_robot.formats.minestudio import events
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.info import ByModality
from grain_robot.sources.modalities import canonical
from grain_robot.sources.views import SourceView
from grain_robot.storage.location import Location
from grain_robot.storage.snapshot import Snapshot

_log = logging.getLogger("grain_robot")
MODALITIES_KEY = "_modalities"


class AllEpisodes(EpisodeSource):
    def __init__(self, roots: Sequence[Location], sources: dict[str, EpisodeSource]) -> None:
        """`sources` has each modality opened alone."""
        self._sources = sources
        numbers_by_name: dict[str, dict[str, int]] = {}  # For each episode, its number in each modality that has it.
        fields: dict[str, Field] = {}
        for modality, source in sources.items():
            fields.update(source.fields)
            for number, name in enumerate(source.metadata_column("name")):
                numbers_by_name.setdefault(name, {})[modality] = number
        self._names = sorted(numbers_by_name)
        self._usable = []
        lengths = []
        for name in self._names:
            numbers = numbers_by_name[name]
            frames = {modality: sources[modality].episode_lengths[number] for modality, number in numbers.items()}
            # An episode has one length here: that of the pictures, which nearly every run reads.
            length = frames.get("image") or statistics.mode(frames.values())
            lengths.append(length)
            self._usable.append({modality: numbers[modality] for modality in numbers if frames[modality] == length})
        first = next(iter(sources.values()))
        super().__init__(fields, lengths, first.fps, first.source_info.name)
        self.source_info = dataclasses.replace(self.source_info, format="MineStudio", videos=first.source_info.videos)
        snapshot = Snapshot()
        stores = events.stores_of(roots)
        snapshot.add(file.path for file in stores)
        self._extras = events.conversion_metadata(stores, snapshot, self._names)
        self._chunk_sizes = sources["segmentation"].metadata_column("_chunk_size") if "segmentation" in sources else []

    def read(self, field: str, rows: np.ndarray) -> np.ndarray:
        modality = field.partition("/")[0]
        source = self._sources[modality]
        out = empty_rows(self._fields[field], len(rows))
        for episode, where, steps in self.by_episode(rows):
            number = self._usable[episode].get(modality)
            blank = "" if out.dtype.hasobject else 0
            out[where] = blank if number is None else source.read(field, source._starts[number] + steps)
        return out

    def episode_metadata(self, episode: int) -> dict[str, Any]:
        usable = self._usable[episode]
        chunk = {"_chunk_size": self._chunk_sizes[usable["segmentation"]]} if "segmentation" in usable else {}
        return {"name": self._names[episode], MODALITIES_KEY: sorted(usable), **chunk, **self._extras[episode]}


def join(store: EpisodeSource, modalities: Sequence[str] | None) -> EpisodeSource:
    """The episodes and fields of a converted store that the original would give for these modalities."""
    stored = {name.partition("/")[0] for name in store.fields}
    wanted = set(map(canonical, arguments.as_tuple(modalities))) or stored
    for modality in wanted - stored:
        store._column_of(modality)
    names = store.metadata_column("name")
    lacking = [sorted(wanted - set(usable)) for usable in store.metadata_column(MODALITIES_KEY)]
    fields = [name for name in store.fields if name.partition("/")[0] in wanted]
    joined = SourceView(store, np.flatnonzero([not lacks for lacks in lacking]), fields)
    left_out = {}
    for name, lacks in zip(names, lacking, strict=True):
        if lacks:
            left_out[name] = ByModality(f"no usable {', '.join(lacks)}")
    joined.source_info = dataclasses.replace(joined.source_info, left_out=left_out)
    if left_out:
        reasons = abridged(f"{name} ({reason})" for name, reason in left_out.items())
        _log.warning("%s: left out %d of %d episodes: %s.", store.source_info.name, len(left_out), len(names), reasons)
    return joined
