"""One pass over a whole dataset, shard by shard: what conversion and validation read."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from grain_robot import threads
from grain_robot.codecs.encoded import ImageFile
from grain_robot.core.field import Field, holds_pictures, step_bytes
from grain_robot.core.rows import groups, starts_of
from grain_robot.errors import DatasetError
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.identity import ELEMENTS_FORMAT
from grain_robot.sources.splits import stored_splits

_SHARD_BYTES = 4 << 30  # decoded; a few hundred MB as JPEG
_PIECE_BYTES = 128 << 20


@dataclasses.dataclass(frozen=True)
class Shard:
    split: str
    first: int  # The number of its first episode within the split.
    episodes: int


class Episode(Protocol):
    """One episode of a scan. Its methods raise DatasetError on damage."""

    length: int

    def metadata(self) -> dict[str, Any]: ...

    def values(self, name: str) -> np.ndarray:
        """All steps of a field that is not an image."""

    def images(self, name: str) -> Iterator[ImageFile | np.ndarray]:
        """Each frame: the stored file if there is one, else pixels."""

    def warnings(self) -> list[str]: ...


class Scan(Protocol):
    name: str
    fps: float | None
    shards: list[Shard]
    videos: set[str]  # The image fields that were recorded as video.
    named_only: frozenset[str]
    dimension_names: Mapping[str, Sequence[str]]
    subsets: Mapping[str, np.ndarray]  # If splits overlap, the shards are of `all`, and these are the other splits.

    @property
    def fields(self) -> Mapping[str, Field]: ...

    def holds_image_files(self, name: str) -> bool:
        """Whether each step of a field is one image file, which `Episode.images` gives even if its size varies."""

    def episodes(self, shard: int, numbers: Sequence[int] | None = None) -> Iterator[Episode | DatasetError]:
        """The shard's episodes, or those with these ascending numbers in it. A lost episode comes as an error."""


class SourceScan:
    """A scan of any source."""

    def __init__(self, source: EpisodeSource) -> None:
        info = source.source_info
        self.source = source
        self.name = info.name
        self.fps = source.fps
        self.videos = set(info.videos)
        self.named_only = info.named_only
        self.dimension_names = info.dimension_names
        self.shards: list[Shard] = []
        self._members: list[np.ndarray] = []
        row_bytes = max(1, sum(map(step_bytes, source.fields.values())))
        # Small datasets are cut finer, so that several workers have something to do.
        rows = max(1, min(_SHARD_BYTES // row_bytes, max(len(source) // 16, (8 << 20) // row_bytes)))
        splits = stored_splits(source)
        self.subsets: Mapping[str, np.ndarray] = {
            name: np.concatenate(shards) for name, shards in info.splits.items() if name not in splits
        }
        for split, stored in splits.items():
            parts = stored
            if len(stored) == 1:  # A format with shards of its own keeps them, as slices can name them.
                parts = [
                    stored[0][where] for _, where in groups(starts_of(source.episode_lengths[stored[0]])[:-1] // rows)
                ]
            for part, first in zip(parts, starts_of([len(part) for part in parts]).tolist(), strict=False):
                self.shards.append(Shard(split, first, len(part)))
                self._members.append(part)

    @property
    def fields(self) -> Mapping[str, Field]:
        return self.source.fields

    def holds_image_files(self, name: str) -> bool:
        column = self.source._column_of(name)
        are_photos = self.source.source_info.format == ELEMENTS_FORMAT and holds_pictures(column.field)
        return are_photos or column.codec() in ("jpeg", "png")

    def members(self, shard: int) -> np.ndarray:
        """The numbers, in the source, of a shard's episodes."""
        return self._members[shard]

    def episodes(self, shard: int, numbers: Sequence[int] | None = None) -> Iterator[Episode | DatasetError]:
        for episode in self._members[shard][slice(None) if numbers is None else list(numbers)].tolist():
            lost = self.source.source_info.lost.get(episode)
            yield DatasetError(lost) if lost else _SourceEpisode(self.source, episode)


class _SourceEpisode:
    def __init__(self, source: EpisodeSource, episode: int) -> None:
        self._source = source
        self._episode = episode
        self._rows = source._rows_of_episode(episode)
        self.length = len(self._rows)

    def metadata(self) -> dict[str, Any]:
        return self._source._all_metadata(self._episode)

    def values(self, name: str) -> np.ndarray:
        return self._source._read_by_column(name, self._rows)

    def images(self, name: str) -> Iterator[ImageFile | np.ndarray]:
        size = max(1, _PIECE_BYTES // step_bytes(self._source.fields[name]))
        for piece in threads.pieces(self.length, size):
            rows = self._rows[piece]
            yield from self._source._image_files_of(name, rows) or self._source._read_by_column(name, rows)

    def warnings(self) -> list[str]:
        return self._source._check(self._episode)
