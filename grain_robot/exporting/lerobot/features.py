"""The form in which LeRobot holds each field, or the reason why it cannot."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from grain_robot import arguments
from grain_robot.codecs import encoding
from grain_robot.codecs.resize import Resize
from grain_robot.core.field import Field, computed_field
from grain_robot.core.ids import holds_ids, must_be_exact
from grain_robot.errors import ConfigError, DatasetError, abridged, unknown
from grain_robot.exporting.lerobot.copying import codec_of_whole_copy
from grain_robot.exporting.lerobot.names import COUNTERS, feature_names
from grain_robot.sources.base import EpisodeSource

_log = logging.getLogger("grain_robot")
_MOST_AXES = 5


@dataclasses.dataclass(frozen=True)
class Options:
    resize: Resize | None
    image_format: str | None
    fields: Sequence[str] | None
    task: str

    @classmethod
    def checked(cls, image_size: Any, image_format: Any, fields: Any, task: Any) -> "Options":
        if image_format is not None:
            image_format = arguments.choice("image_format", image_format, ("jpeg", "jpg", "png")).replace("jpg", "jpeg")
        return cls(
            None if image_size is None else Resize(arguments.image_size(image_size), "fit"),
            image_format,
            None if fields is None else arguments.names("fields", fields),
            "" if task is None else arguments.name("task", task),
        )


@dataclasses.dataclass(frozen=True)
class Feature:
    name: str
    field_name: str  # In the source.
    field: Field  # As it is written.
    form: Literal["numbers", "text", "image", "video"]
    codec: str | None = None  # What pictures are encoded with. Video is copied only if it has this one.
    is_resized: bool = False
    dimension_names: Sequence[str] | None = None

    @property
    def is_depth(self) -> bool:
        return self.form == "image" and self.field.dtype != np.uint8 and not holds_ids(self.field_name, self.field)

    def description(self) -> dict[str, Any]:
        """Its entry in `meta/info.json`."""
        shape = list(self.field.shape) or [1]
        if self.form in ("image", "video"):
            axes = ["height", "width", "channels"]
            return {"dtype": self.form, "shape": shape, "names": axes, "info": {"is_depth_map": self.is_depth}}
        dtype = "string" if self.form == "text" else self.field.dtype.name
        return {"dtype": dtype, "shape": shape, "names": self.dimension_names and list(self.dimension_names)}


def counters() -> list[Feature]:
    types = dict.fromkeys(COUNTERS, "int64") | {"timestamp": "float32"}
    return [Feature(name, name, Field((), dtype), "numbers") for name, dtype in types.items()]


def features_of(source: EpisodeSource, options: Options, is_lerobot: bool, covered: Sequence[str]) -> list[Feature]:
    """`covered` are the fields that LeRobot's own columns and its table of tasks stand for."""
    fields = {name: source._readable_column(name).field for name in _chosen(source, options) if name not in covered}
    refusals = []
    for name, field in fields.items():
        if reason := _why_not_held(field):
            refusals.append(f"{name!r} ({field}), as {reason}")
        if lacking := source.source_info.missing.get(name):
            raise DatasetError(
                f"{next(iter(lacking.values()))} The episodes {abridged(lacking)} lack {name!r}. Leave them out with a "
                "config's `episodes`, or the field with fields=."
            )
    if refusals:
        raise ConfigError(
            f"{source.source_info.name}: LeRobot cannot hold {abridged(refusals)}. Name the other fields with fields=, "
            "or make one that fits with gr.transforms.Derive."
        )
    features = []
    for field_name, name in feature_names(fields, is_lerobot).items():
        field = fields[field_name]
        if field.kind == "image":
            features.append(_camera(source, name, field_name, options, is_lerobot))
        elif field.kind == "text":
            features.append(Feature(name, field_name, field, "text"))
        else:
            features.append(_numbers(source, name, field_name))
    return features


def _chosen(source: EpisodeSource, options: Options) -> list[str]:
    info = source.source_info
    if options.fields is None:
        for name in sorted(info.absent.keys() - info.unsupported):  # Opening has warned of the others.
            _log.warning("%s It is left out.", info.absent[name][1])
        return list(source.fields)
    if not options.fields:
        raise ConfigError("fields is empty. Leave it out to convert every field.")
    chosen = set()
    for wanted in options.fields:
        found = [name for name in (*source.fields, *info.absent) if name == wanted]
        found += [name for name in source.fields if name.startswith((f"{wanted}/", f"{wanted}."))]
        if not found:
            raise ConfigError(f"{info.name}: {unknown('field', wanted, source.fields)}")
        chosen.update(found)
    return sorted(chosen)


def _why_not_held(field: Field) -> str | None:
    if field.kind == "ragged":
        return "its size varies by step"
    if field.kind == "text":
        return None if field.shape in ((), (1,)) else "it has several texts a step"
    if field.kind == "image" and not _fits_an_image_file(field):
        return "pictures with several channels must be uint8, and those with one uint8, uint16 or float32"
    if len(field.shape) > _MOST_AXES:
        return f"it has more than {_MOST_AXES} axes"
    if 0 in field.shape:
        return "it is empty"
    return "its numbers have more than 64 bits" if field.dtype.itemsize > 8 else None


def _fits_an_image_file(field: Field) -> bool:
    return field.dtype == np.uint8 or (field.shape[2] == 1 and field.dtype.name in ("uint16", "float32"))


def _numbers(source: EpisodeSource, name: str, field_name: str) -> Feature:
    field = source.fields[field_name]
    if field.dtype.kind not in "biuf":  # Arrow has no bfloat16, and float32 holds each of its values.
        field = Field(field.shape, np.float32)
    dimensions = source.source_info.dimension_names.get(field_name)
    names_fit = dimensions is not None and (len(dimensions),) == field.shape
    return Feature(name, field_name, field, "numbers", dimension_names=dimensions if names_fit else None)


def _camera(source: EpisodeSource, name: str, field_name: str, options: Options, is_lerobot: bool) -> Feature:
    stored = source.fields[field_name]
    shape = options.resize.output_shape(stored.shape) if options.resize else stored.shape
    is_resized = shape != stored.shape
    still = Feature(name, field_name, computed_field(shape, stored.dtype, "image"), "image", "png", is_resized)
    if stored.dtype == np.float32:
        return dataclasses.replace(still, codec="tiff")
    if stored.shape[2] != 3:
        return still
    is_exact = must_be_exact(field_name, stored)
    if options.image_format is not None:
        return still if is_exact else dataclasses.replace(still, codec=options.image_format)
    is_video = field_name in source.source_info.videos
    if is_lerobot and not is_video:  # Its maker chose stills.
        return still
    may_encode = encoding.can_encode(shape, stored.dtype) and not is_exact
    if is_resized:
        return dataclasses.replace(still, form="video", codec="av1") if may_encode else still
    codec = _video_codec(source, field_name, may_encode)
    return dataclasses.replace(still, form="video", codec=codec) if codec else still


def _video_codec(source: EpisodeSource, field_name: str, may_encode: bool) -> str | None:
    """A camera has one codec. Episodes that must be encoded get that of those which are copied, or none is copied."""
    if not may_encode:
        return codec_of_whole_copy(source, field_name)
    stored = (source._column_of(field_name).codec() or "").removesuffix(" video")
    if stored in encoding.CODECS:
        return stored
    return codec_of_whole_copy(source, field_name) or "av1"
