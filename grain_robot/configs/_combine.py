"""Configs made of other configs, or of a chain."""

from collections.abc import Mapping, Sequence
from typing import Any

import grain
from ml_collections import ConfigDict

from grain_robot.configs._settings import CACHE_SETTINGS, RUN_SETTINGS, Preset, make_config, preset_of, register
from grain_robot.recipes.chain import Batches, Chain, chain_in
from grain_robot.recipes.nodes.reorder import contiguous_in
from grain_robot.recipes.starting import Weights


def mix(
    configs: Sequence[ConfigDict] | Mapping[str, ConfigDict],
    weights: Weights,
    changes: Mapping[int, Weights] | None = None,
    *,
    size_power: float = 0.0,
) -> ConfigDict:
    """One endless stream from several datasets, each with its own filters, windows and transforms.

    The seed, batch size, threads and workers are the mixture's own, and its `transforms` run last.

    Args:
        configs: One config for each dataset. Their batches must agree in keys and shapes. A dict gives them names, for
            statistics, serving, metrics and errors. In a list, each is named after its folder.
        weights: Any non-negative numbers, in a list or in a dict by name. They need not sum to 1.
        changes: From a position on, other weights. To add a dataset to a run, append it with weight 0 and a change.
        size_power: Multiplies each weight by the dataset's number of anchors to this power.

    Example:
        gr.configs.mix({"bridge": bridge, "droid": droid}, [0.3, 0.7], changes={1_000_000: [0.5, 0.5]})
    """
    return make_config("mix", locals())


def concat(configs: Sequence[ConfigDict] | Mapping[str, ConfigDict]) -> ConfigDict:
    """Several datasets as one, with every anchor once an epoch: for evaluation.

    Example:
        config = gr.configs.concat([bridge_val, droid_val])
        config.shuffle, config.num_epochs = False, 1
    """
    return make_config("concat", locals())


def contiguous(config: ConfigDict, stride: int = 1) -> ConfigDict:
    """An order for recurrent policies: each slot of the batch follows an episode, anchor after anchor.

    `is_first` is True where a slot starts anew, and its recurrent state must be reset. This order alone depends on the
    batch size.

    Args:
        config: One dataset. It is copied, and its seed, batch size and so on become the new config's.
        stride: Keeps every `stride`-th of its anchors. Set it to the window's length, unless the preset already does.

    Example:
        gr.experimental.contiguous(gr.configs.chunks(path, {"action": range(8)}), stride=8)
    """
    return _in_order("contiguous", config, stride=stride)


def pooled(config: ConfigDict, run: int = 32, lanes: int = 256) -> ConfigDict:
    """A shuffled order that reads neighbouring anchors together, for video and buckets that are too large to cache.

    Position `p` belongs to lane `p % lanes`. Each lane gives out a run of neighbouring anchors, and then another one
    from anywhere in the dataset. Every anchor is visited once an epoch, whatever the batch size and the number of
    hosts. The loader holds about `run * lanes` samples of each pooled dataset in memory, and logs their size.

    Args:
        config: One dataset, or a mixture, of which each dataset then has its own lanes. It is copied, and its seed,
            batch size and so on become the new config's.
        run: The number of anchors that are read together.
        lanes: The number of runs that are given out side by side. Make it a multiple of the batch size: then no batch
            has two samples of one run and, outside a mixture, no run is read by two hosts.

    Example:
        gr.experimental.pooled(gr.configs.lerobot(path, image_size=(224, 224)))
    """
    return _in_order("pooled", config, run=run, lanes=lanes)


def _in_order(name: str, config: ConfigDict, **given: Any) -> ConfigDict:
    preset_of(config)
    defaults = RUN_SETTINGS | CACHE_SETTINGS
    member = make_config(config.preset, dict(config.items()) | defaults)
    return make_config(name, {"config": member, **given} | {key: config.get(key) for key in defaults})


def from_dataset(dataset: grain.MapDataset) -> ConfigDict:
    """A config for a chain that starts with `gr.recipes.anchors`, which gives it sharding and exact resuming.

    The chain decides the seed and the shuffle, so the config refuses other values for them. `num_epochs` starts as the
    chain's, and `batch_size` as that of a final `.batch()`. A stage that is Grain's own is refused, with the way round.

    Example:
        config = gr.configs.from_dataset(R.anchors(source).seed(7).shuffle().repeat().map(R.Chunk("action")))
    """
    size = {"batch_size": dataset.size} if isinstance(dataset, Batches) else {}
    return make_config("from_dataset", {"dataset": dataset, **settings_of(chain_in(dataset)), **size})


def settings_of(chain: Chain) -> dict[str, Any]:
    """The settings of a config that a chain decides."""
    node = chain._node
    contiguous_order = contiguous_in(node)
    return {
        **({"batch_size": contiguous_order.batch_size} if contiguous_order else {}),
        "seed": node.seed or 0,
        "shuffle": any(each.shuffles for each in node.every_node()),
        "num_epochs": None if node.is_endless or not node.epoch_length else node.length // node.epoch_length,
    }


for _preset in (mix, concat, contiguous, pooled, from_dataset):
    register(Preset(_preset))
