"""What one HDF5 file holds: its episodes, and what each of their arrays is."""

import contextlib
import json
import math
import re
import sys
from typing import Any, NamedTuple

import numpy as np

from grain_robot.codecs import hdf5_filters, images
from grain_robot.core.field import Field
from grain_robot.errors import DatasetError
from grain_robot.formats.hdf5 import extents, known, objects
from grain_robot.formats.survey import Findings
from grain_robot.formats.trees import in_numeric_order
from grain_robot.storage.files import Files, OpenFile

# Raise the number when `findings_in` says something else of the same file.
SURVEY = ("hdf5", 3, objects.h5py.version.hdf5_version)
INNER_ATTRIBUTES = "@/"  # The mark of an episode in which a group below its own has attributes.
ONE_VALUE = -1  # The rows of an array that has no axis.

_NUMBERED_EPISODE = re.compile(r"((demo|traj|trajectory|ep|episode|rollout)[_-]?)?\d+", re.IGNORECASE)
_MOST_PARENTS = 4  # Groups at the top in which episodes are looked for.
_RATES = ("fps", "env_args")  # The attributes that may give the frame rate.
_SMALLEST_IMAGE = 8  # pixels on a side
_SMALLEST_IMAGE_FILE = 64  # bytes
_BUILT_IN_FILTERS = hdf5_filters.SUPPORTED | {3, 5, 6}  # Fletcher32, N-bit and scale-offset


class Array(NamedTuple):
    """An array, apart from its number of rows."""

    field: Field  # If its rows are image files, this is what they show.
    chunk_rows: int
    rows_are: str  # `files`, `bytes` that are no files, `either` numbers or padded files, or plain `values`.
    codec: str | None = None
    tag: int | None = None  # Its first value, if a layout needs that.


class Form(NamedTuple):
    """What an episode has. Most have the same form as many others, so what follows from one is worked out once."""

    arrays: dict[str, Array]
    unsupported: dict[str, str]
    marks: list[str]  # `@` with the name of each attribute, and `#` with the group's name without its digits.

    def to_text(self) -> str:
        return sys.intern(json.dumps(self, default=lambda field: [field.shape, field.dtype.str, field.kind]))

    @classmethod
    def from_text(cls, text: str) -> "Form":
        arrays, unsupported, marks = json.loads(text)
        return cls({name: Array(Field(*field), *rest) for name, (field, *rest) in arrays.items()}, unsupported, marks)


class Contents(NamedTuple):
    """The `own` part of a file's findings."""

    groups: list[str]  # For each episode. It is empty for one that is the whole file.
    rows: list[list[int]]  # For each episode, those of each array of its form.
    offsets: list[list[int]]  # Likewise, where each lies in the file if it is plain numbers in one piece, or else 0.
    masks: dict[str, list[str]]  # For each list under `mask/`, the names of its groups.
    fps: float | None


def findings_in(files: Files, path: str) -> Findings:
    with files.opened(path) as file, objects.opened(file) as root:
        groups = _episode_groups(root)
        parents = [root, objects.find(root, "data")] if next(iter(groups), "").startswith("data/") else [root]
        looks = [_Look(file, name, group, parents) for name, group in (groups or {"": root}).items()]
        attributes = {
            name: value for parent in parents for name, value in objects.attributes_of(parent, _RATES).items()
        }
        rows = [look.rows for look in looks]
        offsets = [look.offsets for look in looks]
        contents = Contents(list(groups) or [""], rows, offsets, _masks(root) if groups else {}, _rate_in(attributes))
        is_portable = not any(look.needs_plugin for look in looks)  # A plugin may be loaded or not.
        return Findings([look.form.to_text() for look in looks], contents, is_portable)


def _rate_in(attributes: dict[str, Any]) -> float | None:
    settings = attributes.get("env_args")
    fps = attributes.get("fps", objects.in_json(settings, "env_kwargs", "control_freq"))
    if fps is None:
        with contextlib.suppress(TypeError, ArithmeticError):  # Isaac Lab gives the simulator's step.
            seconds, steps = (objects.in_json(settings, "sim_args", key) for key in ("dt", "decimation"))
            fps = round(1 / seconds / steps, 4)
    return float(fps) if isinstance(fps, int | float) and 0 < fps < math.inf else None


def _has_actions(group: Any) -> bool:
    return any(group.links.exists(name.encode()) for name in known.ACTIONS)


def _episode_groups(root: Any) -> dict[str, Any]:
    """By their paths. If actions lie outside them, numbered groups such as `data/arm_1` are parts of one episode."""
    if _has_actions(root):
        return {}
    data = objects.find(root, "data")
    if objects.is_group(data) and not _has_actions(data):
        demos = {
            f"data/{name}": group
            for name, group in _groups_in(data, objects.names_in(data)).items()
            if name[-1].isdigit() or _has_actions(group)
        }
        if demos:
            return demos
    names = objects.names_in(root)
    groups = _groups_in(root, list(filter(_NUMBERED_EPISODE.fullmatch, names)))
    if not groups and len(names) <= _MOST_PARENTS:
        for parent, group in _groups_in(root, names).items():
            own_names = [name for name in objects.names_in(group) if _NUMBERED_EPISODE.fullmatch(name)]
            groups |= {f"{parent}/{name}": node for name, node in _groups_in(group, own_names).items()}
    are_named = len(groups) > 1 and not any(name.rpartition("/")[2].isdigit() for name in groups)
    return groups if are_named or any(map(_has_actions, groups.values())) else {}


def _groups_in(parent: Any, names: list[str]) -> dict[str, Any]:
    groups = {}
    for name in in_numeric_order(names):
        try:
            node = objects.find(parent, name)
        except objects.ElsewhereError as error:
            if name[-1].isdigit():
                raise ValueError(f"{name}: {error}") from error
            continue
        if objects.is_group(node):
            groups[name] = node
    return groups


def _masks(root: Any) -> dict[str, list[str]]:
    group = objects.find(root, "mask")
    lists = objects.arrays_in(group) if objects.is_group(group) else ()
    return {
        name: [f"data/{each}" for each in np.ravel(objects.values_of(array))]
        for name, array in lists
        if objects.is_array(array)
    }


class _Look:
    """At one episode."""

    def __init__(self, file: OpenFile, name: str, group: Any, parents: list[Any]) -> None:
        attributes = {attribute for owner in (*parents, group) for attribute in objects.attribute_names(owner)}
        marks = [f"#{re.sub(r'[0-9]', '', name)}", *sorted(f"@{attribute}" for attribute in attributes)]
        self.form = Form({}, {}, marks)
        self.rows: list[int] = []
        self.offsets: list[int] = []
        self.needs_plugin = False
        for path, node in objects.all_below(group):
            if objects.is_group(node):
                if INNER_ATTRIBUTES not in marks and objects.attribute_names(node):
                    marks.append(INNER_ATTRIBUTES)
                continue
            try:
                self._add(file, path, node)
            except (objects.ElsewhereError, DatasetError) as error:
                self.form.unsupported[path] = str(error).rstrip(".")

    def _add(self, file: OpenFile, path: str, array: Any) -> None:
        if isinstance(array, objects.ElsewhereError):
            raise array
        if path == "compress_len":  # ALOHA stores its JPEGs' sizes here. Stripping their padding gives the same.
            self.form.marks.append(path)
            return
        filters = extents.filters_of(array)
        self.needs_plugin |= not _BUILT_IN_FILTERS.issuperset(filters)
        described = _described(file, array, filters)
        if known.TAGGED.fullmatch(path) and array.dtype.kind in "iu" and len(array.shape) == 1 and array.shape[0]:
            described = described._replace(tag=int(extents.rows_through_h5py(array, 0, 1)[0]))
        self.form.arrays[path] = described
        self.rows.append(array.shape[0] if array.shape else ONE_VALUE)
        self.offsets.append(_offset_of(array, described))


def _offset_of(array: Any, described: Array) -> int:
    """With this, a shuffled batch need not open a file through h5py for each of its samples."""
    offset = array.get_offset()
    is_numbers = described.field.kind == "array" and array.dtype == described.field.dtype
    return offset if offset and is_numbers and extents.is_as_numpy_has_it(array) else 0


def _described(file: OpenFile, array: Any, filters: list[int]) -> Array:
    """Raises a DatasetError for an array of a kind that cannot be read."""
    shape = array.shape
    try:
        dtype = array.dtype
    except TypeError as error:  # NumPy has no type for it.
        raise DatasetError(str(error)) from error
    is_text = objects.h5py.check_string_dtype(dtype) is not None
    is_bytes = objects.h5py.check_vlen_dtype(dtype) == np.uint8 or (dtype.kind == "V" and not dtype.names)
    if shape is None or not (dtype.kind in "biuf" or is_text or (is_bytes and len(shape) == 1)):
        raise DatasetError(f"its type {dtype} is neither plain numbers nor text")
    if unknown := [each for each in filters if not objects.h5py.h5z.filter_avail(each)]:
        raise DatasetError(f"it needs the HDF5 filter {unknown[0]}. Set HDF5_PLUGIN_PATH, such as to hdf5plugin's")
    chunk_rows = (extents.chunk_shape(array) or (1,))[0]
    step = shape[1:]
    is_padded = (len(shape), dtype.kind) == (1, "S") or (len(shape), dtype) == (2, np.uint8)
    may_be_files = is_bytes or (is_padded and math.prod(step) * dtype.itemsize >= _SMALLEST_IMAGE_FILE)
    if may_be_files and (found := _picture_in(file, array)):
        picture, codec = found
        return Array(picture, chunk_rows, "files", codec)
    is_image = len(step) == 3 and step[2] in (1, 3, 4) and dtype.name in ("uint8", "uint16", "float32")
    is_image = is_image and min(step[:2]) >= (1 if dtype == np.uint8 else _SMALLEST_IMAGE)
    field = Field(step, str if is_text or is_bytes else dtype, "image" if is_image else "array")
    rows_are = "bytes" if is_bytes else "either" if may_be_files else "values"
    return Array(field, chunk_rows, rows_are, {1: "gzip", 32000: "lzf"}.get(filters[-1]) if filters else None)


def _picture_in(file: OpenFile, array: Any) -> tuple[Field, str] | None:
    """What an array's rows show, and their codec, if they are image files. A few of them may be damaged, or raw."""
    rows = array.shape[0]
    for row in sorted({0, rows // 2, rows - 1}) if rows else ():
        with contextlib.suppress(ValueError):
            where = extents.extents_of(array)
            data = image_file(
                where.rows(file, row, row + 1) if where else extents.rows_through_h5py(array, row, row + 1)
            )
            size = images.declared_size(data)
            if images.is_deep_png(data):
                return Field((*size, 1), np.uint16, "image"), images.codec_of(data)
            return Field((*size, 3), np.uint8, "image"), images.codec_of(data)
    return None


def image_file(row: np.ndarray) -> bytes:
    """The file in an array of one row, without the zeros that pad it. Neither JPEG nor PNG ends with a zero."""
    return (row[0] if row.dtype.hasobject else row).tobytes().rstrip(b"\0")
