"""An RLDS dataset's description, and one pass over its shards."""

import re
from collections.abc import Iterator

import numpy as np

from grain_robot.errors import DatasetError, describe
from grain_robot.sources.rlds import shards
from grain_robot.sources.rlds.episode import RldsEpisode
from grain_robot.sources.rlds.features import read_features
from grain_robot.sources.scan import Shard
from grain_robot.storage import documents
from grain_robot.storage.location import Location

_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class RldsScan:
    def __init__(self, root: Location) -> None:
        self.root, self.name = root, str(root)
        self.fps: float | None = None
        self.videos: set[str] = set()
        self.leaves = read_features(root / "features.json")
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
        if root.remote and self.container == "array_record":
            raise DatasetError(f"{root} is in TFDS's array_record file format, which needs a local path or a mount.")
        self.listing = root.files()

    def _add_split(self, dataset: str, split: dict) -> None:
        counts = [int(count) for count in split.get("shardLengths", [])]
        width, first = max(5, len(str(len(counts)))), 0
        for number, count in enumerate(counts):
            if not 0 <= count <= 1 << 24:
                raise ValueError(f"a shard cannot hold {count} episodes; the limit is {1 << 24}")
            index, total = f"{number:0{width}d}", f"{len(counts):0{width}d}"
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

    def episodes(self, shard: int) -> Iterator[RldsEpisode | DatasetError]:
        """Damage gives errors in the episodes' places. A failure to read, which may pass, is raised."""
        file, info = self.root / self.files[shard], self.shards[shard]
        records = (shards.tfrecords if self.container == "tfrecord" else shards.array_records)(file)
        fault: Exception | None = None
        for number in range(info.episodes):
            where = f"{file}, episode {info.first + number} of split {info.split!r}"
            item: tuple[int, bytes] | Exception
            try:
                item = fault or next(records, None) or ValueError(f"the file ends after {number} of its records")
                if number == info.episodes - 1 and next(records, None) is not None:
                    item = ValueError(f"the file holds more than the {info.episodes} records in dataset_info.json")
            except (ValueError, FileNotFoundError) as error:
                item = fault = error
            except OSError as error:
                raise DatasetError(f"Cannot read {where}: {documents.explain(file, error)}.") from error
            if isinstance(item, Exception):
                yield DatasetError(f"Cannot read {where}: {documents.explain(file, item)}.")
                continue
            try:
                episode: RldsEpisode | DatasetError = RldsEpisode(item[1], item[0], self.leaves, where)
            except DatasetError as error:
                episode = error
            yield episode
            del item, episode
