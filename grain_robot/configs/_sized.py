"""A preset's `image_size`: one for each camera, or one for all its fields, of which only some are images."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from ml_collections import ConfigDict

from grain_robot import arguments
from grain_robot.core.field import holds_pictures
from grain_robot.core.spec import Spec
from grain_robot.core.tree import Flat
from grain_robot.errors import ConfigError, unknown
from grain_robot.recipes import Anchors, Chunk, Plan, Reader
from grain_robot.sources import EpisodeSource

_log = logging.getLogger("grain_robot")
_SMALLEST_PICTURE = 16  # A smaller table of numbers is more likely keypoints or a matrix.

ImageSize: TypeAlias = tuple[int, int] | Mapping[str, tuple[int, int]] | None


def image_sizes(config: ConfigDict, cameras: Iterable[str]) -> dict[str, tuple[int, int] | None]:
    """The size of each of these. A camera that a dict of sizes leaves out keeps its stored size."""
    given = config.image_size
    sizes = dict.fromkeys(cameras)
    if not isinstance(given, Mapping | ConfigDict):
        return dict.fromkeys(sizes, None if given is None else arguments.image_size(given))
    for name, size in given.items():
        if name not in sizes:
            raise ConfigError(f"image_size has a size for something that is not read. {unknown('camera', name, sizes)}")
        sizes[name] = None if size is None else arguments.image_size(size)
    return sizes


def size_for(source: EpisodeSource, name: str, size: tuple[int, int] | None) -> tuple[int, int] | None:
    """The size if the field is an image, and else None."""
    field = source._column_of(name).field
    if size is None or holds_pictures(field):
        return size
    if field.kind == "array" and len(field.shape) in (2, 3) and min(field.shape[:2]) >= _SMALLEST_PICTURE:
        _log.warning(
            "image_size leaves %r as it is: it is %s, not an image. Derive(..., is_image=True) makes one.",
            name,
            field,
        )
    return None


@dataclasses.dataclass(frozen=True)
class Sized(Reader):
    """A chunk that is resized if its field is an image. A derived field's kind is not known before `bind`."""

    chunk: Chunk
    image_size: tuple[int, int] | None
    stretch: bool = False

    def bind(self, anchors: Anchors, source: EpisodeSource) -> tuple[Reader, Spec]:
        size = size_for(source, self.chunk._fields_read()[0], self.image_size)
        chunk = dataclasses.replace(self.chunk, image_size=size, stretch=self.stretch) if size else self.chunk
        return chunk.bind(anchors, source)

    def read(self, plan: Plan) -> Flat:
        raise AssertionError("bind() returns the chunk, which reads in its place.")
