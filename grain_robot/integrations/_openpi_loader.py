"""The loader that openpi's training scripts get, and its place in their checkpoints."""

import collections
import importlib
import json
import logging
import os
import pathlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from grain_robot import arguments
from grain_robot.batch import stats_file
from grain_robot.batch.stats import ByDataset
from grain_robot.errors import ConfigError, StateError
from grain_robot.integrations._openpi_configs import openpi_module
from grain_robot.loading.iterator import LoaderIterator
from grain_robot.loading.loader import Loader
from grain_robot.storage.documents import read_json
from grain_robot.storage.location import PathLike
from grain_robot.storage.paths import locate
from grain_robot.warn_once import WarnOnce

_log = logging.getLogger("grain_robot")
_STATE_FILE = "grain_robot_state.json"  # In a checkpoint's `assets` folder.
_STEPS_REMEMBERED = 1024


def resume_point(config: Any, framework: str) -> tuple[int, Any]:
    """The step at which openpi's trainer will start, and the checkpoint that it will restore, or None."""
    if not getattr(config, "resume", False) or not config.checkpoint_dir.exists():
        return 0, None
    if framework == "pytorch":
        steps = [int(each.name) for each in config.checkpoint_dir.iterdir() if each.name.isdigit()]
    else:
        steps = importlib.import_module("orbax.checkpoint").utils.checkpoint_steps(config.checkpoint_dir)
    latest = max(steps, default=0)
    if latest == 0:  # openpi starts anew if its only checkpoint is that of step 0.
        return 0, None
    # PyTorch's checkpoints are named for the number of steps taken, and JAX's for the last step taken.
    return latest if framework == "pytorch" else latest + 1, config.checkpoint_dir / str(latest)


class DataLoader:
    """The loader that `create_data_loader` returns. It follows openpi's `DataLoader` protocol.

    Iterating over it gives `(Observation, actions)` for each step. Each `iter()` starts again at the first step.

    Attributes:
        iterator: The iterator that the latest `iter()` reads or, before that, the one that the first will read.
    """

    def __init__(
        self,
        data_config: Any,
        loader: Loader,
        start: int,
        checkpoint: Any,
        num_batches: int | None,
        framework: str,
        dataset_stats: ByDataset,
    ) -> None:
        self._dataset_stats = dataset_stats
        self._data_config, self._loader, self._start = data_config, loader, start
        self._num_batches, self._framework = num_batches, framework
        self.iterator = iter(loader)
        total, size = self.iterator._producer.end, self.iterator._size
        if total is not None and total < size:
            raise ConfigError(
                f"The data has {total} samples, and openpi needs full batches of {size}. Lower batch_size, or raise "
                "num_epochs."
            )
        _go_to_start(self.iterator, start, checkpoint)
        self._first_position = self.iterator._position
        self._batches, self._is_started = self._batches_of(self.iterator), False

    def data_config(self) -> Any:
        """Returns the data config, from which openpi saves the statistics with each checkpoint.

        Returns:
            The `DataConfig` that openpi made from `config.data`.

        Example:
            ```python
            norm_stats = loader.data_config().norm_stats
            ```
        """
        return self._data_config

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        if self._is_started:
            self.iterator = iter(self._loader)
            self.iterator.seek(position=self._first_position)
            self._batches = self._batches_of(self.iterator)
        self._is_started = True
        return self._batches

    def _batches_of(self, iterator: LoaderIterator) -> "_Batches":
        return _Batches(iterator, self._num_batches, self._framework)

    def refresh(self, weights: PathLike | None = None, *, dataset: str | int | None = None) -> dict[str, Any] | None:
        """Takes in new episodes and weights from the next batch on. It is `refresh` of `iterator`.

        Args:
            weights: A finished folder of `gr.annotate` that has the field of a dataset's sampler.
            dataset: In a mixture, the name or number of the one dataset to look at. None looks at all.

        Returns:
            The edit for the other processes to `apply`, as plain JSON, or None if nothing is new.

        Example:
            ```python
            edit = data_loader.refresh()
            ```
        """
        return self.iterator.refresh(weights, dataset=dataset)

    def apply(self, edit: Mapping[str, Any] | None) -> None:
        """Takes in exactly what another process's `refresh` did.

        Args:
            edit: What `refresh` returned. None does nothing.

        Example:
            ```python
            data_loader.apply(edit)
            ```
        """
        self.iterator.apply(edit)

    def write_state(self, checkpoint: str | os.PathLike[str], next_step: int) -> None:
        """Writes, into a checkpoint's folder, the state from which a resumed run gets the batch of `next_step`.

        A trainer that does not use `save_state`, such as openpi's for PyTorch, calls this.

        Args:
            checkpoint: The checkpoint's folder. The state is written to a file in its `assets` folder.
            next_step: The training step at which a resumed run will start. The loop may have fetched batches beyond it.

        Example:
            ```python
            loader.write_state(tmp_ckpt_dir, global_step)
            ```
        """
        self._state_writer(next_step)(pathlib.Path(checkpoint) / "assets")

    def _state_writer(self, next_step: int) -> Callable[[Any], None]:
        """Returns a function that writes the state into an `assets` folder. It may run later, and on any thread."""
        count, ends = self._batches.count, self._batches.ends
        later = count - (arguments.integer("The step", next_step) - self._start)  # The batches fetched ahead.
        if not 0 <= later < len(ends):
            last = self._start + count
            raise ConfigError(
                f"The loader has no state for a run that goes on at step {next_step}, only at steps "
                f"{last - len(ends) + 1} to {last}. Take one batch for each step from one iter(loader), and if the "
                "loop does not start where the loader did, pass its first step as start_step."
            )
        with iter(self._loader) as spare:  # It reads nothing, and leaves the loop's iterator where it is.
            spare.seek(position=ends[-1 - later])
            text = json.dumps(spare.get_state())

        def write(assets: Any) -> None:
            assets.mkdir(parents=True, exist_ok=True)
            (assets / _STATE_FILE).write_text(text)
            for name, stats in self._dataset_stats.items():
                (assets / name).mkdir(parents=True, exist_ok=True)
                (assets / name / stats_file.FILE).write_text(stats_file.text_of(stats))

        return write


def _go_to_start(iterator: LoaderIterator, step: int, checkpoint: Any) -> None:
    file = None if checkpoint is None else checkpoint / "assets" / _STATE_FILE
    if file is None or not file.exists():
        iterator.seek(step)
        unchecked = "" if file is None else " The checkpoint has no loader state to check the data against."
        _log.info("The first batch is that of step %d.%s", step, unchecked)
        return
    try:
        iterator.set_state(read_json(locate(str(file)), StateError))
    except StateError as error:
        raise StateError(
            f"Cannot resume from {file}. To ignore that file, pass start_step={step} to create_data_loader, or "
            f"start_step=0 for a loader of validation data. Make any setting that follows in the function that "
            f"you give as edit=. {error}"
        ) from error
    _log.info("The first batch is that of step %d, at position %d, from %s.", step, iterator._position, file)


def _are_all_true(flags: Any) -> bool:
    pieces = [shard.data for shard in flags.addressable_shards] if isinstance(flags, jax.Array) else [flags]
    return all(np.asarray(piece).all() for piece in pieces)


class _Batches:
    """Gives `(Observation, actions)` for each batch. Unlike a generator, it can go on after a failed read.

    Attributes:
        count: The batches given so far.
        ends: The position at the start, and then after each batch. Only the latest ones are kept.
    """

    def __init__(self, iterator: LoaderIterator, limit: int | None, framework: str) -> None:
        self._iterator, self._limit, self._framework = iterator, limit, framework
        self._is_closed = False
        self._warn_once = WarnOnce()
        self.count, self.ends = 0, collections.deque([iterator._position], _STEPS_REMEMBERED)

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> tuple[Any, Any]:
        it, observation = self._iterator, openpi_module("models.model").Observation
        # openpi's own loader drops a last batch that is not full. Its loss would count the rows that fill it up.
        is_over = it._producer.end is not None and it._position + it._size > it._producer.end
        if self._is_closed or is_over or self.count == self._limit:
            self.close()
            raise StopIteration
        batch = next(it)
        self.count += 1
        self.ends.append(it._position)
        self._warn_of_rows_without_data(batch)
        if self._framework == "pytorch":
            as_tensor = importlib.import_module("torch").as_tensor
            batch = jax.tree.map(lambda x: x if x.dtype.hasobject else as_tensor(x), batch)
        return observation.from_dict(batch), batch["actions"]

    def _warn_of_rows_without_data(self, batch: dict[str, Any]) -> None:
        if not _are_all_true(batch.get("present", {}).get("actions", True)):
            self._warn_once(
                "A batch has rows without actions, and openpi's loss trains on their zeros as on any others. To mask "
                "them, read present/actions in one of openpi's transforms, and hand it to your loss.",
            )
        if not _are_all_true(batch["valid"]):
            self._warn_once(
                "A batch has rows with valid=False, and openpi trains on them as on any other. If they stand for "
                "damaged records, use on_damage='redraw' and not 'mask'."
            )

    def close(self) -> None:
        self._is_closed = True
        self._iterator.close()
