"""The loader that takes the place of a PyTorch `DataLoader`."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle
import torch
from ml_collections import ConfigDict

from grain_robot import arguments
from grain_robot.core.corrections import Correction
from grain_robot.errors import StateError
from grain_robot.integrations import _lightning as lightning
from grain_robot.integrations._torch_tensors import TensorPlacement, place_in_the_group
from grain_robot.loading import refreshing
from grain_robot.loading import state as states
from grain_robot.loading.automatic_cache import AutomaticCache
from grain_robot.loading.build import batch_size_of
from grain_robot.loading.corrections import advice_on_corrections
from grain_robot.loading.iterator import LoaderIterator
from grain_robot.loading.loops import Loops, Place
from grain_robot.loading.producer import BatchProducer
from grain_robot.loading.run import Run
from grain_robot.pipeline.pipeline import Pipeline
from grain_robot.storage.location import PathLike

_ENDLESS_UNDER_LIGHTNING = 10**9  # batches
_LOOPS_GO_ON = Correction("new_loops", "Each loop over a shuffled PyTorch loader has a new order.")


class TorchLoader:
    """The loader that `make_loader` returns. Iterating over it gives nested dicts of tensors.

    A `for` loop gives all of the config's `num_epochs`. With `shuffle`, the next loop goes on into new orders and
    new random draws. Without it, each loop starts again.
    """

    batch_sampler = None  # Lightning expects this wherever there is a `sampler`.

    def __init__(self, config: ConfigDict, share: tuple[int, int] | None, pins: bool) -> None:
        """`share` is the rank and the world size, if the user gave them."""
        self._share = share
        self._pins = pins
        self._run = Run.start(config)
        self._automatic_cache = AutomaticCache(self._pipeline)
        self._size = batch_size_of(config)
        self._accepted = arguments.names("accepted_corrections", config.accepted_corrections)
        self._producer(share or place_in_the_group(is_final=False))  # A wrong setting is an error here already.
        # The loop that took the last batch, or the loaded state. It is None while the loader is new.
        self._progress: _Progress | None = None
        self._is_resuming = False
        self._state_expects_replay = False  # It was saved when each loop gave the first one's samples again.
        self._epoch: int | None = None
        self._open_loops: weakref.WeakSet[_Loop] = weakref.WeakSet()

    @property
    def _pipeline(self) -> Pipeline:
        return self._run.pipeline

    @property
    def _loops(self) -> Loops:
        return Loops(self._pipeline.order, self._size)

    def _producer(self, share: tuple[int, int], pinned_for: int | None = None) -> BatchProducer:
        placement = TensorPlacement(self._size, *share, pinned_for)
        return BatchProducer(self._run, placement)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        share = self._share or place_in_the_group(is_final=True)
        if self._progress is None and (state := lightning.state_left_unloaded(self)) is not None:
            self.load_state_dict(state)
        loop = _Loop(self, self._producer(share, torch.cuda.current_device() if self._pins else None))
        self._open_loops.add(loop)
        return loop

    def _place_of_a_new_loop(self) -> Place:
        """A loop asks at its first batch, and not before, as frameworks make iterators that they never use."""
        if self._progress is None and self._pipeline.total is None:
            return self._loops.next_loop(Place(0, lightning.batches_trained_on(self) * self._size), 0)
        if self._progress is None:
            return self._loops.start_of_loop(self._epoch or 0)
        place = self._progress.place()
        is_later_epoch = None not in (self._epoch, self._progress.epoch) and self._epoch != self._progress.epoch
        if self._is_resuming and not is_later_epoch and self._loops.stretch_from(place):
            return place
        if self._state_expects_replay:
            advice = advice_on_corrections([_LOOPS_GO_ON], self._accepted, is_only_obstacle=True)
            raise StateError(f"The loop in which the state was saved is over, and the next would differ.{advice}")
        return self._loops.next_loop(place, self._progress.taken())

    def __len__(self) -> int:
        """The number of batches in a whole loop, which is the same for every rank."""
        if self._pipeline.total is not None:
            position = 0 if self._progress is None else self._progress.place().position
            return -(-len(self._loops.lap_at(position)) // self._size)
        if lightning.is_asking_for_a_length():
            return _ENDLESS_UNDER_LIGHTNING
        raise TypeError("An endless loader has no len(). Set config.num_epochs to make it finite.")

    def __bool__(self) -> bool:
        return True  # Or Python would ask an endless loader for its length.

    @property
    def sampler(self) -> "TorchLoader":
        """The loader itself, so that `loader.sampler.set_epoch(epoch)` works as it does with a `DistributedSampler`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Says which loop of the run comes next. This is optional, and Lightning does it by itself.

        A new loader then starts with that loop. After a state was loaded, another epoch than the state's says that the
        saved loop was broken off, and is not to be finished.

        Args:
            epoch: The number of the loop, counted from 0.

        Example:
            ```python
            loader.sampler.set_epoch(3)
            ```
        """
        self._epoch = arguments.integer("epoch", epoch, 0, 1 << 31)

    def state_dict(self) -> dict[str, Any]:
        """Returns the state from which a run continues with the first batch that has not been delivered.

        If there are several loops, it is the state of the one that took a batch last.

        Returns:
            A small dict of plain JSON values, which is equal on all ranks.

        Example:
            ```python
            torch.save({"model": model.state_dict(), "data": loader.state_dict()}, "checkpoint.pt")
            ```
        """
        progress = self._progress or _Progress(self._loops, self._place_of_a_new_loop(), self._epoch)
        place = progress.place()
        lap = self._loops.lap_at(place.loop_start)
        state = self._run.state_at(place.position)
        was_broken_off_at_the_end = place.position == lap.stop and not self._open_loops and not self._is_resuming
        if place.loop_start != lap.start and not was_broken_off_at_the_end:
            state["loop_start"] = place.loop_start
        if progress.epoch is not None:
            state["loop_number"] = progress.epoch
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next loop finish the one that a state was saved in, with any batch size or number of ranks.

        If that loop had ended, the next loop is a whole one. A loop that is under way goes on from the state too.

        Args:
            state_dict: A state from `state_dict`, or from an iterator of `gr.make_loader`. The state of another stream
                raises `gr.StateError`.

        Example:
            ```python
            loader.load_state_dict(torch.load("checkpoint.pt")["data"])
            ```
        """
        run, position = self._run.restored(state_dict, self._accepted)
        loop_start = state_dict.get("loop_start")
        epoch = state_dict.get("loop_number")
        if not all(value is None or (type(value) is int and value >= 0) for value in (loop_start, epoch)):
            raise StateError(f"The state's loop_start {loop_start!r} and loop_number {epoch!r} must be whole numbers.")
        self._run = run
        place = self._loops.resumed_at(position)
        if loop_start is not None and self._pipeline.total is not None:
            lap = self._loops.lap_at(loop_start)
            if lap.start <= position <= lap.stop:  # Otherwise num_epochs has changed, and with it the laps.
                place = Place(loop_start, position)
        self._state_expects_replay = (
            states.is_from_before_corrections(state_dict)
            and self._pipeline.order.is_shuffled
            and _LOOPS_GO_ON.name not in self._accepted
        )
        if self._state_expects_replay and position == self._pipeline.total:
            place = Place(0, position)  # That run had ended.
        self._progress = _Progress(self._loops, place, epoch)
        self._is_resuming = True

    def refresh(self, weights: PathLike | None = None, *, dataset: str | int | None = None) -> dict[str, Any] | None:
        """Takes in new episodes and weights from the next batch on, as an iterator of `gr.make_loader` does.

        Args:
            weights: A finished folder of `gr.annotate` that has the field of a dataset's sampler.
            dataset: In a mixture, the name or number of the one dataset to look at. None looks at all.

        Returns:
            The edit for the other ranks to `apply`, as plain JSON, or None if nothing is new.

        Example:
            ```python
            edits = [loader.refresh() if torch.distributed.get_rank() == 0 else None]
            torch.distributed.broadcast_object_list(edits)
            loader.apply(edits[0])
            ```
        """
        run, edit = refreshing.refreshed(self._run, self._next_position(), weights, dataset)
        self._follow(run)
        return edit

    def apply(self, edit: Mapping[str, Any] | None) -> None:
        """Takes in exactly what another rank's `refresh` did.

        Args:
            edit: What `refresh` returned. None does nothing, nor does an edit that this loader has already.

        Example:
            ```python
            loader.apply(edit)
            ```
        """
        if edit is not None:
            self._follow(refreshing.applied(self._run, edit, None if self._progress is None else self._next_position()))

    def _next_position(self) -> int:
        """Where a refresh takes effect."""
        place = self._progress.place() if self._progress is not None and self._open_loops else None
        if place is None or not self._loops.stretch_from(place):
            place = self._place_of_a_new_loop()
        return self._loops.furthest(place)

    def _follow(self, run: Run) -> None:
        self._run = run
        if self._progress is not None:
            self._progress.follow(self._loops)

    def close(self) -> None:
        """Ends the loader's threads and worker processes. Its state can still be read afterwards.

        Example:
            ```python
            loader.close()
            ```
        """
        for loop in list(self._open_loops):
            loop.close()

    def __getstate__(self) -> bytes:
        """`ddp_spawn` sends the loader to each rank. Transforms may be lambdas, which plain pickle refuses."""
        return cloudpickle.dumps({name: value for name, value in vars(self).items() if name != "_open_loops"})

    def __setstate__(self, pickled: bytes) -> None:
        vars(self).update(cloudpickle.loads(pickled), _open_loops=weakref.WeakSet())

    def __repr__(self) -> str:
        return repr(self._producer(self._share or (0, 1)))


class _Progress:
    """How far one loop has got. It outlives the loop, and holds none of its threads."""

    def __init__(self, loops: Loops, start: Place, epoch: int | None) -> None:
        self._loops = loops
        self._start = start
        self.position = loops.stretch_from(start).start
        self.epoch = epoch

    def place(self) -> Place:
        return self._loops.moved(self._start, self.position)

    def follow(self, loops: Loops) -> None:
        """Goes on in the stream as it is after a refresh, where the loop's end may have moved."""
        self._loops = loops

    def taken(self) -> int:
        """The samples that the loop has given. Unless its epoch says that it finishes a saved one, it counts as new."""
        return self.position - (self._start.position if self.epoch is None else self._start.loop_start)


class _Loop:
    """The iterator of one loop. Unlike a generator, it can go on after a read has failed."""

    def __init__(self, loader: TorchLoader, producer: BatchProducer) -> None:
        self._loader = loader
        self._producer = producer
        self._progress: _Progress | None = None
        self._stretch = range(0)
        self._batches = LoaderIterator(producer)

    def __iter__(self) -> "_Loop":
        return self

    def __next__(self) -> dict[str, Any]:
        loader = self._loader
        if self._progress is None:
            if loader._is_resuming and lightning.is_finishing_an_ended_epoch(loader):
                raise StopIteration
            self._producer = self._producer.with_caches_of(loader._automatic_cache.pipeline_of_a_new_loop())
            self._begin_stretch(loader._place_of_a_new_loop())
        elif loader._is_resuming and loader._progress is not None:  # A state was loaded while this loop was under way.
            self._begin_stretch(loader._progress.place())
        elif self._progress.position == self._stretch.stop or self._producer.run.pipeline is not loader._pipeline:
            self._progress.follow(loader._loops)
            self._begin_stretch(self._progress.place())
        assert self._progress is not None
        loader._progress = self._progress
        loader._is_resuming = False
        start = self._progress.position
        # Ctrl-C may have come after the iterator had given a batch, and before that was counted here.
        self._batches.seek(position=start)
        batch = next(self._batches)
        end = min(start + self._producer.batch_size, self._stretch.stop)
        if end - start < len(self._producer.slots) == self._producer.batch_size:  # No other rank needs the filling.
            batch = _first_samples(batch, end - start)
        self._progress.position = end
        return batch

    def _begin_stretch(self, place: Place) -> None:
        stretch = self._loader._loops.stretch_from(place)
        self._batches.close()
        if not stretch:
            raise StopIteration
        self._producer = self._producer.following(self._loader._run)
        self._batches = LoaderIterator(self._producer.until(stretch.stop))
        self._stretch = stretch
        self._progress = _Progress(self._loader._loops, place, self._loader._epoch)

    def close(self) -> None:
        self._batches.close()


def _first_samples(batch: dict[str, Any], count: int) -> dict[str, Any]:
    return {
        key: _first_samples(value, count) if isinstance(value, dict) else value[:count] for key, value in batch.items()
    }
