"""What a conversion is to write. Everything here is a function of the input and the options."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot import arguments
from grain_robot.codecs.resize import Resize
from grain_robot.conversion.encoding import Encoder, column_for, wants_jpeg
from grain_robot.conversion.signature import input_signature
from grain_robot.core.field import Field
from grain_robot.errors import ConfigError, DatasetError, may_pass, unknown
from grain_robot.formats.opening import DatasetPath, open_scan
from grain_robot.formats.rlds.scan import RldsScan
from grain_robot.formats.scan import Scan, SourceScan
from grain_robot.formats.store import manifest
from grain_robot.formats.store.manifest import UNFINISHED, StoredField
from grain_robot.sources import lasting_ids
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.identity import evenly_spaced
from grain_robot.storage import documents
from grain_robot.storage.location import Location


@dataclasses.dataclass
class Job:
    scan: Scan
    destination: Location
    columns: dict[str, StoredField]
    resize: Resize | None
    jpeg: bool
    signature: str  # A digest of the input and options. Finished shards are kept only for a job with the same one.
    ids: Sequence[str]  # The lasting ids of a source's episodes. RLDS is read without a source, and has none here.
    # Only when appending: the store's manifest, and how many of each shard's first episodes the store has already.
    base: dict[str, Any] | None = None
    stored: Sequence[int] = ()
    # For the store's episodes that have moved, the metadata that says where they are in the source now.
    places: Mapping[int, dict[str, Any]] = dataclasses.field(default_factory=dict)

    def episodes_of(self, shard: int) -> range:
        """The numbers, in a shard of the scan, of the episodes to convert."""
        return range(self.stored[shard] if self.base else 0, self.scan.shards[shard].episodes)

    @property
    def shards(self) -> list[int]:
        """The numbers of the shards to convert."""
        return [shard for shard in range(len(self.scan.shards)) if not self.base or self.episodes_of(shard)]

    @property
    def encoder(self) -> Encoder:
        return Encoder(self.scan.fields, self.columns, self.jpeg, self.resize, self.scan.videos)

    @property
    def description(self) -> dict[str, Any]:
        """What the manifest says of the source as a whole, which may change while no episode is added."""
        found: dict[str, Any] = {}
        if self.scan.subsets:
            found["subsets"] = {name: episodes.tolist() for name, episodes in self.scan.subsets.items()}
        if named_only := sorted(self.scan.named_only & self.columns.keys()):
            found["named_only"] = named_only
        if names := {name: list(names) for name, names in self.scan.dimension_names.items() if name in self.columns}:
            found["dimension_names"] = names
        if rules := self.tick_rules:
            found["tick_rules"] = rules
        return found

    @property
    def tick_rules(self) -> dict[str, list[str]]:
        """For each field whose steps were taken from messages at other times, the rules that took them."""
        found = {}
        if isinstance(self.scan, SourceScan):
            for name in self.columns:
                if samplings := self.scan.source._column_of(name).samplings():
                    found[name] = sorted({sampling.rule for sampling in samplings})
        return found

    @property
    def is_published(self) -> bool:
        if self.base is None:
            return (self.destination / manifest.MANIFEST).size() is not None
        return manifest.read_manifest(self.destination) != self.base

    @property
    def rlds_sizes(self) -> dict[str, list[int]]:
        """The height and width that each image field has in an RLDS input. `open_x` tells copies apart by them."""
        if self.base:
            return dict(self.base.get("rlds_sizes", {}))
        if not isinstance(self.scan, RldsScan):
            return {}
        cameras = [name for name, column in self.columns.items() if column.field.kind == "image"]
        return {name: list(self.scan.fields[name].shape[:2]) for name in cameras}

    @property
    def tables_file(self) -> str:
        return f"tables-{self.signature[:8]}.bin" if self.base else manifest.TABLES

    @property
    def work(self) -> Location:
        return self.destination / UNFINISHED

    def shard_file(self, shard: int) -> str:
        split = re.sub(r"[^\w-]", "_", self.scan.shards[shard].split)
        ending = self.signature[:8] if self.base else f"of-{len(self.scan.shards):05d}"
        return f"{split}-{shard:05d}-{ending}.array_record"


def plan_job(
    src: DatasetPath, destination: Location, image_size: Any, image_format: str | None, fields: Sequence[str] | None
) -> Job:
    resize = None if image_size is None else Resize(arguments.image_size(image_size), "fit")
    jpeg = wants_jpeg(image_format)
    wanted = None if fields is None else [str(name) for name in arguments.as_tuple(fields)]
    scan = open_scan(src, wanted, keep_all=True)
    names = sorted(scan.fields if wanted is None else set().union(*(_matching(name, scan) for name in wanted)))
    if not scan.fields:
        raise ConfigError(f"{scan.name} has no episodes or fields yet, so there is nothing to convert.")
    if not names:
        raise ConfigError("fields is empty. Leave it out to convert every field.")
    columns = {name: _column(scan, name, resize) for name in names}
    described = {name: column.to_json() for name, column in columns.items()}
    shards = [dataclasses.astuple(shard) for shard in scan.shards]
    signature = documents.digest([input_signature(src, scan, names), shards, described, resize and resize.size, jpeg])
    ids = lasting_ids.ids_of(scan.source) if isinstance(scan, SourceScan) else []
    return Job(scan, destination, columns, resize, jpeg, signature, ids)


def _matching(name: str, scan: Scan) -> list[str]:
    """A field, or all the fields in a group."""
    found = [field for field in scan.fields if field == name or field.startswith(f"{name}/")]
    found = found or [field for field in scan.fields if field.startswith(f"{name}.")]  # As LeRobot's groups are.
    if not found and isinstance(scan, SourceScan) and name in scan.source.source_info.absent:
        scan.source._readable_column(name)
    if not found:
        raise ConfigError(f"{scan.name}: {unknown('field', name, scan.fields)}")
    return found


def _column(scan: Scan, name: str, resize: Resize | None) -> StoredField:
    field = scan.fields[name]
    if field.kind == "image":
        resized = Field(resize.output_shape(field.shape), field.dtype, "image") if resize else field
        is_bgr = resized == field and isinstance(scan, SourceScan) and _starts_with_bgr_files(scan.source, name)
        return dataclasses.replace(column_for(resized), is_bgr=is_bgr)
    if field.kind == "ragged" and scan.holds_image_files(name):
        return StoredField(field, "image", field.dtype)
    return column_for(field, scan.stored_dtype(name) if isinstance(scan, RldsScan) else None)


def _starts_with_bgr_files(source: EpisodeSource, name: str) -> bool:
    """Whether the first episode's image files went through OpenCV. Appending episodes cannot change the answer."""
    if not len(source):
        return False
    length = int(source.episode_lengths[np.flatnonzero(source.episode_lengths)[0]])
    try:
        files = source._image_files_of(name, evenly_spaced(length, 4))
    except DatasetError as error:  # The conversion reports damage when it reaches that episode.
        if may_pass(error):
            raise
        return False
    return files is not None and files[0].is_bgr
