"""Train a tiny policy, stop, and resume exactly.

With no PATH, this writes a small dataset in DROID's shape and converts it. A dataset of your own is read in place.
"""

import argparse
import json
import pathlib
import tempfile
import time
from typing import Any

from grain_robot.cli._config import add_config_arguments, config_of
from grain_robot.errors import ConfigError, Error

_STEPS = 150  # before the stop, and again after it
_MOST_SECONDS = 8
_COMPARED = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(prefix="grain_robot-demo-") as folder:
        if args.path is None and args.config is None and args.openpi is None:
            args.path = _make_dataset(pathlib.Path(folder))
        _train(config_of(args, batch_size=64, image_size=(36, 64)), pathlib.Path(folder, "state.json"))


def _make_dataset(folder: pathlib.Path) -> str:
    from grain_robot.exporting.convert import convert
    from grain_robot.sample_data.arm import arm_episode
    from grain_robot.sample_data.rlds import write_rlds

    print("Writing 80 episodes of a drawn arm as RLDS, and converting them to ArrayRecord.", flush=True)
    shards: Any = [(arm_episode(number, 40) for number in range(first, first + 20)) for first in range(0, 80, 20)]
    convert(write_rlds(folder / "rlds", "demo", {"train": shards}), folder / "converted", image_size=(36, 64))
    return str(folder / "converted")


def _examples(batch: dict[str, Any]) -> tuple[list[Any], Any]:
    """The policy's inputs and its target: the widest key of actions, or failing that of floats."""
    import numpy as np

    from grain_robot.core.tree import flatten

    flat = {
        key: value
        for key, value in flatten(batch).items()
        if value.dtype.kind == "f" or (value.dtype == "uint8" and value.ndim > 3)
    }
    floats = [key for key, value in flat.items() if value.dtype.kind == "f"]
    if not floats:
        raise ConfigError("The demo needs a batch with floats to predict.")
    target = max(floats, key=lambda key: ("action" in key, flat[key].size))
    inputs = [value for key, value in flat.items() if key != target and "action" not in key] or [
        batch["origin"]["step"]
    ]
    return [np.nan_to_num(each, posinf=0, neginf=0) for each in inputs], np.nan_to_num(flat[target], posinf=0, neginf=0)


def _train(config: Any, state_file: pathlib.Path) -> None:
    import jax
    import numpy as np

    from grain_robot.loading.loader import make_loader
    from grain_robot.sample_data import policy

    config.num_epochs = None
    step = 0

    def train(it: Any, model: Any) -> Any:
        nonlocal step
        began = time.perf_counter()
        first = step
        losses = []
        while step < first + _STEPS and (step == first or time.perf_counter() - began < _MOST_SECONDS):
            model, loss = policy.train_step(model, *_examples(next(it)))
            losses.append(float(loss))
            step += 1
            if step == 1 or step % 50 == 0:
                print(f"  step {step:4}  loss {np.mean(losses[-10:]):.4f}", flush=True)
        rate = (step - first) * config.batch_size / (time.perf_counter() - began)
        print(f"  {rate:,.0f} samples per second, training included; loss {np.mean(losses[-10:]):.4f} at step {step}")
        return model

    print("Training.", flush=True)
    with iter(make_loader(config)) as it:
        model = train(it, policy.start(*_examples(it.peek())))
        state_file.write_text(json.dumps(it.get_state()))
        uninterrupted = [next(it) for _ in range(_COMPARED)]
    print(f"Stopped after step {step}. The loader's state is {state_file.stat().st_size} bytes of JSON. Resuming.")
    with iter(make_loader(config)) as it:
        it.set_state(json.loads(state_file.read_text()))
        resumed = [next(it) for _ in range(_COMPARED)]
        for before, after in zip(jax.tree.leaves(uninterrupted), jax.tree.leaves(resumed), strict=True):
            if not np.array_equal(before, after, equal_nan=before.dtype.kind == "f"):
                raise Error("The resumed batches differ from the uninterrupted run's. Is a transform not seeded?")
        it.set_state(it.get_state(before=resumed[0]))
        train(it, model)
    print(f"The {_COMPARED} resumed batches compared were identical to the uninterrupted run's.")
