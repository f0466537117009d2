"""The base class of readers, and how the readers of one batch are run."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import grain
import numpy as np

from grain_robot.codecs.resize import Resize
from grain_robot.core.corrections import Correction
from grain_robot.core.sample import TrackedSample, provenance_of
from grain_robot.core.spec import Spec, checked_spec, differences
from grain_robot.core.tree import Flat, checked_batch, flatten, nest
from grain_robot.errors import ConfigError, abridged, without_stopping
from grain_robot.order.anchors import Anchors
from grain_robot.readers.frames import decoded, decoded_in_full
from grain_robot.readers.gather import Wanted, resize_corrections
from grain_robot.readers.plan import Plan
from grain_robot.sources.base import EpisodeSource

_RESERVED = ("valid", "origin", "masks")


class Reader(grain.transforms.Map):
    """The base class of readers, which turn anchors into keys of a batch. A subclass implements `bind` and `read`.

    A reader must treat each sample alone. Several threads call it at once.

    Example:
        ```python
        class LastState(R.Reader):
            def bind(self, anchors, source):
                return self, {"last_state": R.KeySpec(source.fields["observation/state"])}

            def read(self, plan):
                return {"last_state": plan.read("observation/state", plan.lengths - 1)}

        config = gr.configs.chunks("data/bridge", {"action": 0})
        config.readers = [LastState()]
        assert gr.make_loader(config).batch(0)["last_state"].shape == (32, 7)
        ```
    """

    @abc.abstractmethod
    def bind(self, anchors: Anchors, source: EpisodeSource) -> tuple["Reader", Spec]:
        """Prepares the reader for one dataset, before any batch is read. The example of the class shows how.

        Args:
            anchors: The anchors that the filters kept.
            source: The dataset, with its derived fields.

        Returns:
            The reader to run on this dataset, which is usually this one, and a `KeySpec` for each key that it gives.
        """

    @abc.abstractmethod
    def read(self, plan: Plan) -> Flat:
        """Reads this reader's keys for one batch. The example of the class shows an implementation.

        Args:
            plan: The anchors of the batch.

        Returns:
            A new array `[B, ...]` for each key that `bind` declared.
        """

    def map(self, element: Mapping[str, Any]) -> dict[str, Any]:
        """Adds this reader's keys to one sample. Grain's own operators call this, while a chain reads whole batches.

        Args:
            element: A sample of a chain that starts with `gr.recipes.anchors`.

        Returns:
            The sample with the new keys, as a nested dict.

        Example:
            ```python
            assert R.Chunk("action").map(R.anchors("data/bridge")[0])["action"].shape == (7,)
            ```
        """
        given = provenance_of(self, element)
        flat = flatten(element)
        bound = bind_reader(self, given.anchors, given.source, given.spec)
        episode, step, label = np.array([[flat["origin/episode"]], [flat["origin/step"]], [given.label]])
        pixels = decoded_in_full if given.decodes_in_full else decoded
        plan = Plan(given.source, episode, step, label, given.random_keys, pixels)
        found = without_stopping(read_together, [bound], plan)
        values = nest(flat | {key: value[0] for key, value in found.items()})
        return TrackedSample(values, dataclasses.replace(given, spec={**given.spec, **bound.spec}))

    def _fields_read(self) -> Sequence[str]:
        """The fields that must have data before a loader starts, as far as they are known."""
        return ()

    def _resize_asked(self) -> Resize | None:
        """How it has the images among those fields resized."""
        return None

    def _corrections(self, source: EpisodeSource) -> list[Correction]:
        """The mended defaults that change what this reads. Only the restore of an older state asks."""
        fields = self._fields_read() or list(source.fields)
        found = [correction for field in fields for correction in source._column_of(field).corrections()]
        if not self._fields_read():  # It may give `plan.read` an image_size for any field.
            found += resize_corrections(source, fields, None)
        return found

    def _wanted(self, plan: Plan, spec: Spec) -> Mapping[str, np.ndarray | Wanted]:
        """`read`, checked against the spec. A built-in reader only says which rows it wants."""
        found = checked_batch(self, self.read(plan), len(plan.steps))
        if problems := differences(spec, found):
            raise ConfigError(f"{self!r} did not give what it declared: {abridged(problems)}.")
        return found


@dataclasses.dataclass(frozen=True)
class BoundReader:
    reader: Reader
    spec: Spec


def bind_reader(reader: Reader, anchors: Anchors, source: EpisodeSource, before: Spec) -> BoundReader:
    """Binds a reader, and checks what it declares. `before` describes the keys that a sample has already."""
    result = reader.bind(anchors, source)
    if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[0], Reader):
        raise ConfigError(f"{reader!r}: bind() must return a reader and the spec of its keys, not {result!r:.80}.")
    spec = checked_spec(reader, result[1])
    if lost := [mask.key for each in result[1].values() for mask in each.masks if mask.key not in spec]:
        raise ConfigError(f"{reader!r} declares the mask {lost[0]!r}, but has no such key.")
    masks = {mask.key for each in spec.values() for mask in each.masks}
    for key in spec:
        group = key.partition("/")[0]
        if group in _RESERVED and not (group == "masks" and key in masks):
            raise ConfigError(
                f"{source.source_info.name}: the key {key!r} collides with a batch's own {_RESERVED}. Read the field "
                "under another key, with gr.recipes.Chunk(key, field) in `config.readers`."
            )
        if key in before:
            raise ConfigError(f"The key {key!r} is given twice. Give one of its readers another key.")
    nest({**before, **spec})
    return BoundReader(result[0], spec)


def wanted_by(readers: Sequence[BoundReader], plan: Plan) -> dict[str, np.ndarray | Wanted]:
    found: dict[str, np.ndarray | Wanted] = {}
    for bound in readers:
        found |= bound.reader._wanted(plan, bound.spec)
    return found


def read_together(readers: Sequence[BoundReader], plan: Plan) -> Flat:
    return plan._arrays(wanted_by(readers, plan))
