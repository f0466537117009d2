"""The source over one or more roots, their modalities joined by episode name."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot import arguments
from grain_robot.codecs import mp4, video_files
from grain_robot.core.field import Field
from grain_robot.errors import ConfigError, DatasetError, abridged, unknown
from grain_robot.formats.minestudio import database, decoders, events, pickles
from grain_robot.formats.minestudio.columns import Chunks, Entry, ImageColumn, ValueColumn
from grain_robot.formats.minestudio.folders import find_parts
from grain_robot.formats.minestudio.union import AllEpisodes
from grain_robot.formats.reopening import reopen
from grain_robot.sources import modalities
from grain_robot.sources.column import Column
from grain_robot.sources.composed import StoredSource
from grain_robot.sources.identity import evenly_spaced
from grain_robot.sources.info import ByModality
from grain_robot.storage import documents
from grain_robot.storage.location import Location
from grain_robot.storage.snapshot import Snapshot
from grain_robot.warn_once import WarnOnce

_log = logging.getLogger("grain_robot")
_META_INFO_SAMPLES = 256


def _entries(files: list[Location], snapshot: Snapshot) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for file in files:
        with documents.parsing(file), database.reading(file, snapshot) as get:
            size = int(pickles.loads(get("__chunk_size__")))
            if not 0 < size < 1 << 31:
                raise ValueError(f"its chunk size is {size}")
            for info in pickles.loads(get("__chunk_infos__")):
                name = str(info["episode"])
                entry = Entry(file, int(info["episode_idx"]), int(info["num_frames"]), size)
                if name in entries and entries[name].frames != entry.frames:
                    raise DatasetError(
                        f"The episode {name} has {entries[name].frames} frames in {entries[name].file}, and "
                        f"{entry.frames} in {file}. Move one part away, or open the stores one by one and join their "
                        "configs with gr.configs.concat.",
                        file=str(file),
                    )
                if name in entries:
                    _log.warning("%s repeats the episode %s; the earlier copy is not used.", file, name)
                entries[name] = entry
    return entries


def _joined_by_name(entries: Mapping[str, Mapping[str, Entry]]) -> tuple[list[str], dict[str, str]]:
    """The episodes that every modality has at one length, and the reason for each of the others."""
    names = []
    left_out: dict[str, str] = {}
    for episode in sorted(set().union(*entries.values())):
        frames = {modality: by_name[episode].frames for modality, by_name in entries.items() if episode in by_name}
        if len(frames) < len(entries):
            left_out[episode] = ByModality(f"absent from {abridged(sorted(entries.keys() - frames.keys()))}")
        elif len(set(frames.values())) > 1:
            counts = abridged(f"{count} in {modality}" for modality, count in frames.items())
            left_out[episode] = ByModality(f"its lengths differ: {counts}")
        else:
            names.append(episode)
    return names, left_out


class MineStudioSource(StoredSource, events.EventStores):
    def __init__(
        self,
        roots: Sequence[Location],
        wanted: Sequence[str] | None,
        custom: Mapping[str, modalities.Decoder] | None = None,
    ) -> None:
        self._roots = roots
        self._custom = dict(modalities.registered if custom is None else custom)
        name = ", ".join(map(str, roots))
        parts: dict[str, list[Location]] = {}
        for root in roots:
            for modality, files in find_parts(root, self._custom).items():
                parts.setdefault(modality, []).extend(files)
        self._wanted = list(dict.fromkeys(map(modalities.canonical, arguments.as_tuple(wanted)))) or sorted(parts)
        self._event_stores = events.stores_of(roots)
        paths = [file.path for file in self._event_stores]
        for modality in self._wanted:
            if modality not in (*modalities.BUILT_IN, *self._custom):
                known = unknown("modality", modality, (*modalities.BUILT_IN, *self._custom))
                raise ConfigError(f"{known} gr.sources.register_modality adds your own.")
            if modality not in parts:
                raise DatasetError(f"{name} has no {modality}/<part>/data.mdb. It has: {abridged(parts)}.")
            paths += [file.path for file in parts[modality]]
        self._snapshot = Snapshot()
        self._snapshot.add(paths)
        self._identity = self._snapshot.digest()
        entries = {modality: _entries(parts[modality], self._snapshot) for modality in self._wanted}
        self._names, left_out = _joined_by_name(entries)
        self._chunks = {}
        for modality, by_name in entries.items():
            self._chunks[modality] = Chunks([by_name[episode] for episode in self._names], self._snapshot)
        lengths = [entry.frames for entry in self._chunks[self._wanted[0]].entries]
        reasons = abridged(f"{episode} ({reason})" for episode, reason in left_out.items())
        if not any(lengths):
            raise DatasetError(
                f"{name}: no episode is in all of {abridged(self._wanted)}. Left out: {reasons or 'none'}."
            )
        if left_out:
            _log.warning(
                "%s: left out %d of %d episodes: %s.", name, len(left_out), len(left_out) + len(lengths), reasons
            )
        super().__init__({}, lengths, 20.0, name)
        self._set_info(format="MineStudio", left_out=left_out, videos=frozenset({"image"}))
        self._warn_once = WarnOnce()
        fields: dict[str, Field] = {}
        for modality in self._wanted:
            fields |= self._fields_of(modality)
        self._fields = dict(sorted(fields.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (
            self.source_info.name,
            self._identity,
            MineStudioSource,
            self._roots,
            self._wanted,
            self._custom,
        )

    def _make_column(self, name: str) -> Column:
        modality = name.partition("/")[0]
        if modality != "image":
            decode = functools.partial(self._decode, modality)
            return ValueColumn(self._chunks[modality], name, self._fields[name], decode)
        # The other modalities decide which episodes there are, and the order of the roots which copy of each is read.
        places = [(entry.file.path, entry.number) for entry in self._chunks[modality].entries]
        stamp = documents.digest([self._snapshot.stamp_of({path for path, _ in places}), repr(places)])
        return ImageColumn(self._chunks[modality], self._fields[name], stamp)

    def _decode(self, modality: str, first_row: int) -> dict[str, np.ndarray]:
        data, counts = self._chunks[modality].read(first_row)
        if modality == "meta_info":
            decoded = decoders.decode_meta_info(data, self._fields)
        elif modality in self._custom:
            decoded = decoders.columns(modality, self._custom[modality](data))
        else:
            decoded = (decoders.decode_action if modality == "action" else decoders.decode_segmentation)(data)
        if self._fields and (unseen := decoded.keys() - self._fields.keys()):
            self._warn_once(
                "%s: %s is too rare to have been found at opening, and is no field.",
                self.source_info.name,
                abridged(unseen),
                about=unseen,
            )
        if any(not values.ndim or len(values) not in counts for values in decoded.values()):
            raise ValueError(f"the chunk does not hold {counts.start} frames")
        return decoded

    def _fields_of(self, modality: str) -> dict[str, Field]:
        chunks = self._chunks[modality]
        fields: dict[str, Field] = {}
        if modality == "segmentation":
            return {modality: Field((), str)}
        if modality == "image":
            with documents.decoding(chunks.file_of(0)):
                data, _ = chunks.read(0)
                size, _ = video_files.size_and_codec(data, mp4.index_in(data))
            return {modality: Field((*size, 3), np.uint8, "image")}
        if modality == "meta_info":
            for row, _ in chunks.holding(evenly_spaced(len(self), _META_INFO_SAMPLES)):
                with documents.decoding(chunks.file_of(row)):
                    data, _ = chunks.read(row)
                    found = decoders.meta_info_fields([data])
                fields |= {name: field for name, field in found.items() if name not in fields or field.kind == "text"}
            return fields
        # The converter keeps whatever keys it is given, so each part may have others.
        seen = set()
        for entry, first_row in zip(chunks.entries, self._starts.tolist(), strict=False):
            if entry.frames and entry.file.path not in seen:
                seen.add(entry.file.path)
                with documents.decoding(entry.file):
                    for name, values in self._decode(modality, first_row).items():
                        fields.setdefault(name, Field(values.shape[1:], values.dtype))
        return fields

    def _dataset_roots(self) -> Sequence[Location]:
        return self._roots

    def episode_metadata(self, episode: int) -> dict[str, Any]:
        return {"name": self._names[self._episode_number(episode)]}

    def metadata_column(self, key: str) -> list[Any]:
        if key == "_chunk_size" and "segmentation" in self._chunks:
            return self._chunks["segmentation"].sizes.tolist()
        return list(self._names) if key == "name" else super().metadata_column(key)

    def _all_metadata(self, episode: int) -> dict[str, Any]:
        metadata = self.episode_metadata(episode)
        if "segmentation" in self._chunks:
            metadata["_chunk_size"] = int(self._chunks["segmentation"].sizes[episode])
        return metadata | self._event_metadata[episode]

    @functools.cached_property
    def _event_metadata(self) -> list[dict[str, Any]]:
        return events.conversion_metadata(self._event_stores, self._snapshot, self._names)

    def stored_events(self, keep: events.NameFilter) -> list[events.Event]:
        if not self._event_stores:
            raise DatasetError(f"{abridged(self._roots)} has no event/data.mdb.")
        return events.read_events(self._event_stores, self._snapshot, self._names, keep)


def open_all_episodes(roots: Sequence[Location], wanted: Sequence[str] | None) -> AllEpisodes:
    names = wanted or sorted({modality for root in roots for modality in find_parts(root)})
    return AllEpisodes(roots, {modalities.canonical(name): MineStudioSource(roots, [name]) for name in names})
