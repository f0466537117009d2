"""`annotate`: runs a model over a dataset, and keeps its outputs as columns on disk."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from grain_robot import arguments
from grain_robot.conversion import claiming
from grain_robot.core.field import Field
from grain_robot.core.tree import Flat, nest
from grain_robot.errors import ConfigError, describe, without_stopping
from grain_robot.loading.build import batch_size_of, checked_pipeline
from grain_robot.loading.concurrency import thread_count
from grain_robot.loading.placement import require_one_process
from grain_robot.progress import progress_bar
from grain_robot.scoring import outputs, unfinished
from grain_robot.scoring.part_writer import PartWriter
from grain_robot.scoring.samples import Samples
from grain_robot.sources.annotations.layout import Layout
from grain_robot.sources.annotations.manifest import local_folder
from grain_robot.storage.location import Location, PathLike

_log = logging.getLogger("grain_robot")


def annotate(
    config: ConfigDict,
    function: Callable[[dict[str, Any]], Mapping[str, Any]],
    folder: PathLike,
    host_index: int = 0,
    host_count: int | None = None,
) -> None:
    """Calls a function on batches of a config's anchors, and stores one row for each, for `gr.transforms.Join`.

    Every anchor comes once, in storage order, whatever the config shuffles, repeats, mixes or samples.

    After a kill or a full disk, call it again, with any batch size and on any number of hosts. It computes one stored
    batch again, refuses if the outputs differ, and goes on where it stopped. A finished folder is only checked in that
    way, and never changes.

    Args:
        config: Any config. Each host's batches have its `batch_size`. A short one is filled up with samples whose
            `valid` is False.
        function: Takes a batch of NumPy arrays, and returns a dict of columns. Each is a NumPy, JAX or PyTorch array
            `[batch_size, ...]`, or a list of texts.
        folder: Where to store the columns: a new folder outside the dataset, on a disk that all hosts share.
        host_index: The number of this host. The call returns when this host's share is stored.
        host_count: The number of hosts that share the work. The last to end finishes the folder. A distributed run must
            give it.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"observation/image_0": 0})
        gr.annotate(config, lambda batch: {"colour": batch["observation"]["image_0"].mean(axis=(1, 2))}, "colours")

        config = gr.configs.chunks("data/bridge", {"colour": [-1, 0], "action": range(4)})
        config.derived = [T.Join("colours")]
        assert gr.make_loader(config).batch(0)["colour"].shape == (32, 2, 3)
        ```
    """
    arguments.function("annotate's function", function)
    if host_count is None:
        require_one_process()
    count = 1 if host_count is None else arguments.integer("host_count", host_count, 1)
    host = unfinished.Host(arguments.integer("host_index", host_index, 0, count - 1), count)
    _Job(config, function, local_folder(folder), host).run()


class _Computed(NamedTuple):
    rows: np.ndarray
    columns: Flat
    is_blank: np.ndarray  # The samples that `on_damage` has masked.


class _Job:
    def __init__(
        self, config: ConfigDict, function: Callable[..., Any], folder: Location, host: unfinished.Host
    ) -> None:
        self._config = config
        self._function = function
        self._folder = folder
        self._host = host
        with claiming.writing(folder):  # Before the dataset is opened, which then has every episode that this knows.
            self._layout = unfinished.layout_in(folder)
        self._batch_size = batch_size_of(config)
        self._thread_count = thread_count(config)
        self._pipeline = checked_pipeline(config)
        claiming.require_outside(folder, [dataset.stored for dataset in self._pipeline.datasets])
        self._samples = self._samples_for(self._layout)

    def run(self) -> None:
        first = None
        if self._layout is None:
            layout, first = self._begin()
        else:
            layout = self._layout
        self._require_same_model(layout)
        if unfinished.is_finished(self._folder):
            return
        share = unfinished.Share(self._folder, layout, self._host)
        with contextlib.ExitStack() as stack:
            with claiming.writing(self._folder):
                stack.enter_context(share.own_folder.locked())
                pending = share.find_stored()
            self._store(share, layout, pending, first)
            with claiming.writing(self._folder):
                share.hand_in()

    def _samples_for(self, layout: Layout | None) -> Samples:
        if layout is None:
            return Samples(self._pipeline, self._batch_size)
        try:
            samples = Samples(self._pipeline, self._batch_size, layout.steps)
        except ValueError as error:
            raise self._refusal(describe(error)) from error
        if samples.new_episodes:
            _log.warning(
                "%d episodes have come since %s was begun, and get no rows.", samples.new_episodes, self._folder
            )
        return samples

    def _begin(self) -> tuple[Layout, _Computed | None]:
        """Computes a first batch, which shows the columns. Returns the folder's layout, and that batch if it fits."""
        rows = self._host.rows(len(self._samples.steps))[: self._batch_size]
        (first,) = self._computed(self._samples.in_batches(rows if len(rows) else np.arange(1))[:1])
        own = Layout(self._samples.steps, outputs.fields_of(first.columns))
        with claiming.writing(self._folder):
            layout = unfinished.claim(self._folder, own)
        if layout.digest == own.digest:
            return layout, first
        self._pipeline = checked_pipeline(self._config)  # The host that came first may have seen other episodes.
        self._samples = self._samples_for(layout)
        return layout, None

    def _require_same_model(self, layout: Layout) -> None:
        with claiming.writing(self._folder):
            stored = unfinished.some_stored(self._folder, layout, self._batch_size)
        if stored is None:
            return
        rows, columns = stored
        (again,) = self._computed(self._samples.in_batches(rows)[:1])
        self._require_fields(again, layout)
        is_compared = np.isin(rows, again.rows[~again.is_blank])
        for name, values in columns.items():
            if not outputs.are_alike(values[is_compared], again.columns[name][~again.is_blank]):
                raise self._refusal(
                    f"a stored batch was computed again, and its {name!r} differs. So the model or its input is "
                    "another, or the function draws random numbers"
                )

    def _require_fields(self, computed: _Computed, layout: Layout) -> None:
        fields = outputs.fields_of(computed.columns)
        if fields != layout.fields:
            raise self._refusal(f"it holds {_listed(layout.fields)}, and the function now gives {_listed(fields)}")

    def _store(self, share: unfinished.Share, layout: Layout, pending: np.ndarray, first: _Computed | None) -> None:
        """Computes and stores the pending rows. `first` may have some of them already."""
        batches = self._samples.in_batches(pending)
        ready = [first] if first and batches and np.array_equal(first.rows, batches[0]) else []
        with (
            contextlib.closing(PartWriter(share.new_part, layout.fields)) as writer,
            contextlib.closing(self._computed(batches[len(ready) :])) as others,
            progress_bar("Annotating", len(share.rows), "sample", len(share.rows) - len(pending)) as bar,
        ):
            for computed in itertools.chain(ready, others):
                self._require_fields(computed, layout)
                with claiming.writing(self._folder):
                    writer.add(*computed)
                bar.update(len(computed.rows))
        if batches:
            share.note_written(np.concatenate(batches))

    def _computed(self, batches: Sequence[np.ndarray]) -> Generator[_Computed, None, None]:
        with contextlib.closing(self._samples.read(batches, self._thread_count)) as read:
            for rows, batch in zip(batches, read, strict=True):
                is_blank = ~batch["valid"][: len(rows)]
                columns = outputs.as_columns(without_stopping(self._function, nest(batch)), self._batch_size)
                yield _Computed(rows, {name: values[: len(rows)] for name, values in columns.items()}, is_blank)

    def _refusal(self, reason: str) -> ConfigError:
        return ConfigError(f"Cannot annotate into {self._folder}: {reason}. Choose a new folder, or delete this one.")


def _listed(fields: Mapping[str, Field]) -> str:
    return ", ".join(f"{name!r} as {field}" for name, field in fields.items())
