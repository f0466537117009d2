"""An RLDS dataset's description, and one pass over its shards."""

import collections
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from grain_robot.errors import DatasetError, describe
from grain_robot.formats.rlds import shards
from grain_robot.formats.rlds.episode import RldsEpisode
from grain_robot.formats.rlds.features import read_features
from grain_robot.formats.scan import Shard
from grain_robot.storage import documents
from grain_robot.storage.location import Location

_log = logging.getLogger("grain_robot")
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class LostEpisodeError(DatasetError):
    unverified: RldsEpisode | DatasetError | None = None  # What a record that fails its checksum seems to hold.

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetError, self.args, {"file": self.file}


class RldsScan:
    def __init__(self, root: Location, is_quiet: bool = False) -> None:
        self.root = root
        self.name = str(root)
        self.fps: float | None = None
        self.videos: set[str] = set()
        self.dimension_names: Mapping[str, Sequence[str]] = {}
        self.subsets: Mapping[str, np.ndarray] = {}
        self.named_only: frozenset[str] = frozenset()
        self.leaves, self.unsupported = read_features(root / "features.json")
        if not is_quiet:
            for reason in self.unsupported.values():
                _log.warning("%s It is left out.", reason)
        self.fields = {leaf.name: leaf.field for leaf in self.leaves if leaf.in_steps}
        self.shards: list[Shard] = []
        self.files: list[str] = []
        info_file = root / "dataset_info.json"
        info = documents.read_json(info_file)
        with documents.parsing(info_file):
            self.container = (info.get("fileFormat") or "tfrecord").strip().lower()
            if self.container not in ("tfrecord", "array_record"):
                raise ValueError(f"the file format {self.container!r} is not supported, only tfrecord and array_record")
            for split in info["splits"]:
                self._add_split(info["name"], split)
            if not self.shards:
                raise ValueError("it lists no shards")
        self.listing = root.entries(self.files)
        self._chunks: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)  # of `array_record` shards

    def _add_split(self, dataset: str, split: dict) -> None:
        counts = [int(count) for count in split.get("shardLengths", [])]
        width = max(5, len(str(len(counts))))
        first = 0
        for number, count in enumerate(counts):
            if not 0 <= count <= 1 << 24:
                raise ValueError(f"a shard cannot hold {count} episodes; the limit is {1 << 24}")
            index = f"{number:0{width}d}"
            total = f"{len(counts):0{width}d}"
            names = {"DATASET": dataset, "SPLIT": split["name"], "FILEFORMAT": self.container}
            names |= {"SHARD_INDEX": index, "NUM_SHARDS": total, "SHARD_X_OF_Y": f"{index}-of-{total}"}
            parts = re.split(r"\{(\w+)\}", split.get("filepathTemplate") or _TEMPLATE)
            self.files.append("".join(names[part] if i % 2 else part for i, part in enumerate(parts)))
            if "/" in self.files[-1]:
                raise ValueError(f"the shard {self.files[-1]!r} is not in the dataset's own folder")
            self.shards.append(Shard(split["name"], first, count))
            first += count

    def holds_image_files(self, name: str) -> bool:
        return any(leaf.name == name and leaf.encoding == "image" and len(leaf.sequences) == 1 for leaf in self.leaves)

    def stored_dtype(self, name: str) -> np.dtype:
        """TFDS has already narrowed listed float64 values to float32."""
        leaf = next(leaf for leaf in self.leaves if leaf.in_steps and leaf.name == name)
        return np.dtype(np.float32) if leaf.encoding == "none" and leaf.dtype == np.float64 else leaf.dtype

    def signature(self) -> str:
        """Changes when the description or any shard does."""
        files = [(name, self.listing.get(name)) for name in self.files]
        # Copies can give different datasets the same sizes and times, but not the same last checksums.
        tails = [(name, max(entry.size - 4, 0), min(entry.size, 4)) for name, entry in files if entry][:8]
        ends = []
        for (name, _, _), data in zip(tails, self.root.read_ranges(tails), strict=True):
            if isinstance(data, OSError):
                raise DatasetError(f"Cannot read {self.root / name}: {describe(data)}.") from data
            ends.append(data.hex())
        leaves = [[leaf.key, leaf.shape, leaf.dtype.name, leaf.encoding, leaf.sequences] for leaf in self.leaves]
        return documents.digest([files, ends, leaves, [shard.episodes for shard in self.shards]])

    def require_unchanged(self) -> None:
        now = self.root.entries(self.files)
        if changed := [name for name in self.files if now.get(name) != self.listing.get(name)]:
            raise DatasetError(f"{self.root / changed[0]} changed while it was read. Try again when it is complete.")

    def shard_entry(self, shard: int) -> dict[str, Any]:
        """What an index says of a shard, once it has been read."""
        file = self.files[shard]
        entry = {"file": file, "split": self.shards[shard].split, "episodes": self.shards[shard].episodes}
        is_fetched_in_chunks = self.root.remote and self.container == "array_record" and file in self.listing
        return entry | (
            {"size": self.listing[file].size, "chunks": self._chunks[shard]} if is_fetched_in_chunks else {}
        )

    def _records(self, shard: int, numbers: Sequence[int] | None) -> Iterator[shards.Record | ValueError]:
        file = self.root / self.files[shard]
        if file.name not in self.listing:
            raise ValueError("the file is missing")
        end = self.listing[file.name].size
        if self.container != "tfrecord":
            yield from shards.array_records(file, end, self._chunks[shard], numbers)
        else:
            yield from shards.tfrecords(file, end) if numbers is None else shards.chosen_tfrecords(file, end, numbers)

    def episodes(self, shard: int, numbers: Sequence[int] | None = None) -> Iterator[RldsEpisode | DatasetError]:
        """All of a shard's episodes, or those with these ascending numbers in it.

        A damaged episode is yielded as an error. A failure of the disk or the network is raised instead.
        """
        file = self.root / self.files[shard]
        info = self.shards[shard]
        # Only a whole pass finds that a shard has too many records, which is counted against its last episode.
        whole = numbers is None or (numbers[-1] == info.episodes - 1 and self.container != "tfrecord")
        records = self._records(shard, None if whole else numbers)
        fault: Exception | None = None
        for number in range(info.episodes) if whole or numbers is None else numbers:
            where = f"{file}, episode {info.first + number} of split {info.split!r}"
            item: shards.Record | Exception
            try:
                item = fault or next(records, None) or ValueError(f"the file ends after {number} of its records")
                if number == info.episodes - 1 and self._has_more(shard, records, item):
                    item = ValueError(f"the file holds more than the {info.episodes} records in dataset_info.json")
            except ValueError as error:
                item = fault = error
            except OSError as error:
                raise DatasetError(f"Cannot read {where}: {documents.explain(file, error)}.") from error
            if numbers is None or number in numbers:
                yield self._episode(item, file, where)
            del item

    def _has_more(self, shard: int, records: Iterator[Any], last: shards.Record | Exception) -> bool:
        if self.container == "tfrecord" and isinstance(last, shards.Record):
            return last.checksum_at + 4 < self.listing[self.files[shard]].size
        return next(records, None) is not None

    def _episode(self, item: shards.Record | Exception, file: Location, where: str) -> RldsEpisode | DatasetError:
        if isinstance(item, Exception):
            error = LostEpisodeError(f"Cannot read {where}: {documents.explain(file, item)}.", file=str(file))
            if isinstance(item, shards.ChecksumError):
                error.unverified = self._episode(item.record, file, where)
            return error
        try:
            return RldsEpisode(item.payload, item.offset, self.leaves, where, item.checksum_at)
        except DatasetError as unreadable:
            return unreadable
