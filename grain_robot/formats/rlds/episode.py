"""Reads one RLDS record as an episode, by undoing the way in which TFDS flattens it."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import google_crc32c
import numpy as np

from grain_robot.codecs import decoding
from grain_robot.codecs.encoded import ImageFile
from grain_robot.core.field import objects
from grain_robot.errors import DatasetError, describe
from grain_robot.formats.rlds import example
from grain_robot.formats.rlds.features import Leaf
from grain_robot.formats.store.arrays import decode_array
from grain_robot.formats.store.manifest import RANGE


class RldsEpisode:
    def __init__(self, record: bytes, offset: int, leaves: Sequence[Leaf], where: str, checksum_at: int = 0) -> None:
        """`offset` and `checksum_at` are places in the record's shard, and `where` names it in errors."""
        self.checksum_at = checksum_at
        self._record = record
        self._offset = offset
        self._where = where
        self._steps = {leaf.name: leaf for leaf in leaves if leaf.in_steps}
        self._others = [leaf for leaf in leaves if not leaf.in_steps]
        with self._reading("the record"):
            self._features = example.parse_example(record)
        # The length is stored nowhere. Any field gives it, and every other must agree when it is read.
        self._counted = min(self._steps.values(), key=lambda leaf: (leaf.encoding != "none", _cost(leaf)))
        with self._reading(self._counted.key):
            self.length = len(self._decode(self._counted))

    @functools.cached_property
    def _crc(self) -> int:
        return google_crc32c.value(self._record)

    def warnings(self) -> list[str]:
        return []

    def metadata(self) -> dict[str, Any]:
        metadata = {}
        for leaf in self._others:
            with self._reading(leaf.key):
                if leaf.optional and not any(
                    key == leaf.key or key.startswith(f"{leaf.key}/") for key in self._features
                ):
                    continue
                values = self._decode(leaf)
                if not leaf.sequences and not len(values):
                    raise ValueError("it has no value")
                metadata[leaf.name] = values if leaf.sequences else values[0]
        return metadata

    def values(self, name: str) -> np.ndarray:
        leaf = self._steps[name]
        with self._reading(leaf.key):
            values = self._decode(leaf)
            self._check_length(len(values))
            return values

    def images(self, name: str) -> Iterator[ImageFile | np.ndarray]:
        if self._steps[name].encoding != "image":
            return iter(self.values(name))
        with self._reading(self._steps[name].key):
            items = self._feature(self._steps[name].key).items()
            self._check_length(len(items))
        return map(ImageFile, items)

    def ranges(self, name: str, encoding: str) -> np.ndarray:
        """Where each step's bytes lie in the shard. For the encoding `example`, that is the whole record."""
        leaf = self._steps[name]
        if encoding == "example":
            self.values(name)  # Damage is found now, as in any other field.
            return np.full(self.length, np.array((self._offset, len(self._record), self._crc), RANGE))
        with self._reading(leaf.key):
            count = math.prod(leaf.field.shape) if leaf.encoding == "none" else 0
            if encoding == "varints":
                spans = self._feature(leaf.key).integer_spans(count)
            elif leaf.encoding == "none":
                runs = self._feature(leaf.key).spans(example.FLOATS)
                if any((stop - start) % (4 * count) for start, stop in runs):
                    raise ValueError("its numbers are not packed in whole steps; use `grain-robot convert`")
                spans = [(at, at + 4 * count) for start, stop in runs for at in range(start, stop, 4 * count)]
            else:
                spans = self._feature(leaf.key).spans(example.BYTES)
            self._check_length(len(spans))
        crc = google_crc32c.value
        record = self._record
        return np.array([(self._offset + start, stop - start, crc(record[start:stop])) for start, stop in spans], RANGE)

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise DatasetError(f"{self._where}: cannot read {what}: {describe(error)}.") from error

    def _feature(self, key: str) -> example.Feature:
        if key not in self._features:
            raise ValueError(f"{key!r} is missing")
        return self._features[key]

    def _check_length(self, length: int) -> None:
        if length != self.length:
            raise ValueError(f"it has {length} steps, but {self._counted.key} has {self.length}")

    def _decode(self, leaf: Leaf) -> np.ndarray:
        """The leaf's values along its outermost sequence; one value if it is in none."""
        if len(leaf.sequences) < 2:
            return self._elements(leaf, leaf.key)
        values = self._elements(leaf, f"{leaf.key}/ragged_flat_values")
        for level in reversed(range(len(leaf.sequences) - 1)):
            lengths = self._feature(f"{leaf.key}/ragged_row_lengths_{level}").integers()
            fixed = leaf.sequences[level + 1]
            if (lengths < 0).any() or sum(lengths.tolist()) != len(values) or (fixed and (lengths != fixed).any()):
                raise ValueError("its row lengths do not fit its values")
            if fixed and None not in (*leaf.sequences[level + 2 :], *leaf.shape):
                values = values.reshape(len(lengths), fixed, *values.shape[1:])
            else:
                values = objects(np.split(values, np.cumsum(lengths))[:-1])
        return values

    def _elements(self, leaf: Leaf, key: str) -> np.ndarray:
        """The innermost values: `[N, *shape]`, or `N` objects where the shape varies."""
        if leaf.encoding == "none":
            return self._listed(leaf, self._feature(key))
        if leaf.encoding == "image":
            any_size = None, None, leaf.shape[2]
            arrays = [decoding.pixels_of(ImageFile(item), any_size, leaf.dtype) for item in self._feature(key).items()]
        else:
            shaped = leaf.shape.count(None) > 1
            items = self._feature(f"{key}/value" if shaped else key).items()
            shapes = [leaf.shape] * len(items)
            if shaped:
                shapes = self._feature(f"{key}/shape").integers().reshape(len(items), len(leaf.shape)).tolist()
            pairs = zip(items, shapes, strict=True)
            arrays = [decode_array(item, leaf.encoding, leaf.dtype, shape).copy() for item, shape in pairs]
        if None in leaf.shape:
            return objects(arrays)
        return np.array(arrays, leaf.dtype).reshape(len(arrays), *leaf.shape)

    def _listed(self, leaf: Leaf, feature: example.Feature) -> np.ndarray:
        if leaf.dtype.hasobject:
            items = feature.items()
            texts = {item: item.decode(errors="surrogateescape") for item in set(items)}
            flat = objects([texts[item] for item in items])
        else:
            flat = (feature.floats() if leaf.dtype.kind == "f" else feature.integers()).astype(leaf.dtype)
        shape = [-1 if size is None else size for size in leaf.shape]
        if None not in leaf.shape:
            return flat.reshape(-1 if math.prod(shape) else getattr(self, "length", 0), *shape)
        return objects([flat.reshape(shape)])


def _cost(leaf: Leaf) -> float:
    """Orders leaves by how cheaply they tell the episode's length. One without numbers cannot."""
    return math.prod(size or (math.inf if size == 0 else 1 << 20) for size in leaf.shape)
