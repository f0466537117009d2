"""Groups, arrays and attributes through h5py, without ever leaving the file. Damage raises ValueError."""

import contextlib
import errno
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from grain_robot import limits
from grain_robot.errors import MALFORMED, import_extra
from grain_robot.storage.files import OpenFile

h5py = import_extra("h5py", "hdf5")

_MOST_OBJECTS = 1 << 14  # in one episode


class ElsewhereError(ValueError):
    def __init__(self) -> None:
        super().__init__("it is a link to another file, and those are not followed. Copy its data into this file")


@contextlib.contextmanager
def opened(file: OpenFile) -> Iterator[Any]:
    """Gives the root group. HDF5 gets a stream, so it locks no file and shares nothing with a user's own handle."""
    try:
        with open(str(file.for_library()), "rb") as stream, h5py.File(stream, "r") as root:
            yield root["/"].id
    except (OSError, RuntimeError, KeyError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        text = str(error)
        if "signature not found" in text:
            raise ValueError("it is not an HDF5 file") from error
        problem = "cut short" if "truncated" in text else "damaged, or still being written"
        raise ValueError(f"the HDF5 file is {problem} ({text}). Fetch it again, or move it away") from error


def is_group(node: Any) -> bool:
    return isinstance(node, h5py.h5g.GroupID)


def is_array(node: Any) -> bool:
    return isinstance(node, h5py.h5d.DatasetID)


def names_in(group: Any) -> list[str]:
    return [name.decode(errors="surrogateescape") for name in group]


def find(group: Any, path: str, depth: int = 0) -> Any:
    """The group or array at a path, or None."""
    if depth > limits.NESTING:
        raise ValueError(f"its links go on past the limit of {limits.NESTING}")
    node = h5py.h5o.open(group, b"/") if path.startswith("/") else group
    for name in (part.encode(errors="surrogateescape") for part in path.split("/") if part not in ("", ".")):
        if not is_group(node) or not node.links.exists(name):
            return None
        kind = node.links.get_info(name).type
        if kind == h5py.h5l.TYPE_HARD:
            node = h5py.h5o.open(node, name)
        elif kind == h5py.h5l.TYPE_SOFT:
            node = find(node, node.links.get_val(name).decode(errors="surrogateescape"), depth + 1)
        else:
            raise ElsewhereError
    if is_array(node):
        settings = node.get_create_plist()
        if settings.get_external_count() or settings.get_layout() == h5py.h5d.VIRTUAL:
            raise ElsewhereError
    return node


def arrays_in(top: Any) -> Iterator[tuple[str, Any]]:
    """Every array below a group, by its path. A link to another file comes as an ElsewhereError."""
    return ((path, node) for path, node in all_below(top) if not is_group(node))


def all_below(top: Any) -> Iterator[tuple[str, Any]]:
    """As `arrays_in`, with the groups."""
    waiting = [("", top, [top])]
    count = 0
    while waiting:
        prefix, group, above = waiting.pop()
        for name in names_in(group):
            count += 1
            if count > _MOST_OBJECTS or len(above) > limits.NESTING:
                raise ValueError(f"an episode is over the limit of {_MOST_OBJECTS} arrays or {limits.NESTING} levels")
            try:
                node = find(group, name)
            except ElsewhereError as error:
                yield prefix + name, error
                continue
            if is_array(node):
                yield prefix + name, node
            elif is_group(node) and node not in above:
                yield prefix + name, node
                waiting.append((f"{prefix}{name}/", node, [*above, node]))


def values_of(array: Any) -> Any:
    """Reads a whole array. Text comes as `str`."""
    if array.shape and np.prod(array.shape, dtype=float) * array.dtype.itemsize > limits.RECORD_BYTES:
        raise ValueError(f"an array of {array.shape} is over the limit of {limits.RECORD_BYTES} bytes")
    return as_text(h5py.Dataset(array, readonly=True)[()])


def as_text(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, np.ndarray) and value.dtype.kind in "OS":
        return np.frompyfunc(as_text, 1, 1)(value) if value.size else value.astype(object)
    return value


def attribute_names(group: Any) -> list[str]:
    return list(h5py.Group(group).attrs) if h5py.h5a.get_num_attrs(group) else []


def attributes_of(group: Any, names: Sequence[str] | None = None) -> dict[str, Any]:
    """Reads the attributes of a group that are numbers or text: all, or those with these names."""
    found = {}
    attributes = h5py.Group(group).attrs
    for name in attributes if names is None else filter(attributes.__contains__, names):
        with contextlib.suppress(TypeError):  # NumPy has no type for it.
            value = as_text(attributes[name])
            items = np.asarray(value)
            if items.dtype.kind in "biufU" or all(isinstance(each, str) for each in items.flat):
                found[name] = value.item() if isinstance(value, np.generic) else value
    return found


def in_json(text: Any, *keys: str) -> Any:
    """A value in an attribute that holds JSON, or None."""
    try:
        value = json.loads(text)
        for key in keys:
            value = value[key]
    except MALFORMED:
        return None
    return value
