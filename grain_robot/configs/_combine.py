"""Configs made of other configs, or of a chain."""

from collections.abc import Mapping, Sequence
from typing import Any

import grain
from ml_collections import ConfigDict

from grain_robot.configs._settings import (
    CACHE_SETTINGS,
    RECIPE_SETTINGS,
    RUN_SETTINGS,
    Preset,
    assigned_settings,
    make_config,
    mark_as_assigned,
    preset_of,
    register,
)
from grain_robot.order.lanes import lanes_of
from grain_robot.order.shares import USUAL_BLOCK
from grain_robot.recipes.batches import Batches
from grain_robot.recipes.chain import Chain, chain_in
from grain_robot.recipes.weights import Weights


def mix(
    configs: Sequence[ConfigDict] | Mapping[str, ConfigDict],
    weights: Weights,
    changes: Mapping[int, Weights] | None = None,
    *,
    size_power: float = 0.0,
    fill_missing: bool = False,
    block: int = USUAL_BLOCK,
) -> ConfigDict:
    """Mixes several datasets into one endless stream. Each keeps its own filters, windows and transforms.

    The seed, the batch size, the threads and the workers are the mixture's own, and its `transforms` run last.

    Args:
        configs: A config for each dataset, or for a mixture or concatenation of several. Their batches must agree in
            keys and shapes. A dict gives them names for
            statistics, serving, metrics and errors. In a list, each is named after its folder.
        weights: A non-negative number for each dataset, in a list or in a dict by name. They need not sum to 1.
        changes: For any position in the stream, the weights to use from there on. To add a dataset to a run, append it
            with the weight 0, and give it its weight in a change.
        size_power: Each weight is multiplied by the dataset's number of anchors to this power.
        fill_missing: Whether a dataset gets zeros or empty text for the keys that only others have. `present/<key>`
            then says which samples have such a key.
        block: The number of positions within which the shares hold: exactly where they divide it, and otherwise to one
            sample. With the batch size, every batch has them.

    Returns:
        A locked config for `gr.make_loader`, which holds these arguments and settings such as `batch_size`.

    Example:
        ```python
        bridge = gr.configs.chunks("data/bridge", {"language_instruction": 0})
        droid = gr.configs.chunks("data/droid", {"language_instruction": 0})
        config = gr.configs.mix({"bridge": bridge, "droid": droid}, [0.3, 0.7], changes={1_000_000: [0.5, 0.5]})
        assert set(gr.make_loader(config).batch(0)["origin"]["dataset"]) == {0, 1}
        ```
    """
    return make_config("mix", locals())


def concat(configs: Sequence[ConfigDict] | Mapping[str, ConfigDict], *, fill_missing: bool = False) -> ConfigDict:
    """Joins several datasets into one, in which an epoch visits every anchor once. This suits evaluation.

    Args:
        configs: One config for each dataset, in a list or in a dict by name. Their batches must agree in keys and
            shapes.
        fill_missing: As for `mix`.

    Returns:
        A locked config for `gr.make_loader`, which holds these arguments and settings such as `batch_size`.

    Example:
        ```python
        bridge = gr.configs.chunks("data/bridge", {"language_instruction": 0}, split="train[90%:]")
        droid = gr.configs.chunks("data/droid", {"language_instruction": 0}, split="val")
        config = gr.configs.concat([bridge, droid])
        config.shuffle, config.num_epochs = False, 1
        samples = sum(batch["valid"].sum() for batch in gr.make_loader(config))
        ```
    """
    return make_config("concat", locals())


def contiguous(config: ConfigDict, stride: int = 1) -> ConfigDict:
    """Orders a dataset for a recurrent policy, so that each slot of the batch follows one episode from batch to batch.

    The batch gains `is_first`, which is True where a slot starts anew and its recurrent state must be reset. This is
    the only order that depends on the batch size. As in a mixture, the new config's `transforms` run after those of
    the dataset. One that the dataset has already does not run again.

    Args:
        config: The config of one dataset. It is copied, and its seed, batch size and other settings of the run become
            those of the new config.
        stride: The distance between the anchors that are kept. Set it to the length of the window, unless the preset
            already spaces its anchors.

    Returns:
        A locked config for `gr.make_loader`, which holds these arguments and settings such as `batch_size`.

    Example:
        ```python
        config = gr.experimental.contiguous(gr.configs.chunks("data/bridge", {"action": range(4)}), stride=4)
        assert gr.make_loader(config).batch(0)["is_first"].all()
        ```
    """
    return _in_order("contiguous", config, stride=stride)


def pooled(config: ConfigDict, run: int = 32, lanes: int = 256) -> ConfigDict:
    """Shuffles so that neighbouring anchors are read together, for video and buckets that are too large to cache.

    Position `p` belongs to lane `p % lanes`. Each lane gives out a run of neighbouring anchors, and then another run
    from anywhere in the dataset. An epoch visits every anchor once, whatever the batch size and the number of hosts.
    The loader holds about `run * lanes` samples of each pooled dataset in memory, and logs their size.

    Args:
        config: The config of one dataset, of a chain, of a concatenation, or of a mixture, in which each dataset then
            has its own lanes. It is copied,
            and its seed, batch size and other settings of the run become those of the new config.
        run: The number of anchors that are read together.
        lanes: The number of runs that are given out side by side. Make it a multiple of the batch size. Then no batch
            has two samples of one run and, outside a mixture, no run is read by two hosts.

    Returns:
        A locked config for `gr.make_loader`, which holds these arguments and settings such as `batch_size`.

    Example:
        ```python
        config = gr.experimental.pooled(gr.configs.lerobot("data/lerobot"), run=4, lanes=8)
        config.batch_size = 8
        batch = next(iter(gr.make_loader(config)))
        ```
    """
    return _in_order("pooled", config, run=run, lanes=lanes)


def _in_order(name: str, config: ConfigDict, **given: Any) -> ConfigDict:
    preset_of(config)
    defaults = RUN_SETTINGS | CACHE_SETTINGS
    member = make_config(config.preset, dict(config.items()) | defaults)
    ordered = make_config(name, {"config": member, **given} | {key: config[key] for key in defaults})
    mark_as_assigned(ordered, assigned_settings(config).intersection(defaults))
    return ordered


def from_dataset(dataset: grain.MapDataset) -> ConfigDict:
    """Makes a config from a chain of Grain operators, so that the chain can be sharded and resumed exactly.

    The chain decides the seed and the shuffle, so the config refuses other values for them. `num_epochs` starts as the
    chain's, and `batch_size` as that of a final `.batch()`. The config takes `on_damage` and, if the chain is of one
    dataset, `edits`.

    Args:
        dataset: A chain that starts with `gr.recipes.anchors`. A stage that is Grain's own is refused, and the error
            says what to use instead.

    Returns:
        A locked config for `gr.make_loader`, which holds the chain and settings such as `batch_size`.

    Example:
        ```python
        chain = R.anchors("data/bridge").seed(7).shuffle().repeat().map(R.Chunk("action"))
        config = gr.configs.from_dataset(chain.batch(8))
        assert gr.make_loader(config).batch(0)["action"].shape == (8, 7)
        ```
    """
    size = {"batch_size": dataset._size} if isinstance(dataset, Batches) else {}
    return make_config("from_dataset", {"dataset": dataset, **settings_of(chain_in(dataset)), **size})


def settings_of(chain: Chain) -> dict[str, Any]:
    """The settings of a config that a chain decides."""
    pipeline = chain._pipeline
    order = pipeline.order
    settings = {
        "seed": pipeline.seed,
        "shuffle": order.is_shuffled,
        "num_epochs": order.length // order.epoch_length if order.epoch_length and not order.is_endless else None,
    }
    lanes = lanes_of(order)
    return settings if lanes is None else {"batch_size": lanes} | settings


for _preset in (mix, concat, contiguous):
    register(Preset(_preset))
register(Preset(from_dataset, more_defaults={**RECIPE_SETTINGS, "recipe": None, "edits": {}}))
register(Preset(pooled, has_own_transforms=False))
