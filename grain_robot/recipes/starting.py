"""The ways to start a chain: from a source, from a recipe, and from other chains."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import grain

from grain_robot import arguments
from grain_robot.batch.adapters import as_batch_stage
from grain_robot.core.stage import ENDLESS, LAST_POSITION
from grain_robot.episodes.derive import Derivation
from grain_robot.errors import ConfigError
from grain_robot.order.mix import whole_weights
from grain_robot.recipes.chain import Chain
from grain_robot.recipes.dataset import Dataset
from grain_robot.recipes.nodes.anchors import AnchorNode
from grain_robot.recipes.nodes.combine import CombineNode, MixNode, samples_in_a_pass
from grain_robot.recipes.nodes.pooled import HoldNode, pool_in
from grain_robot.recipes.nodes.read import ReadNode
from grain_robot.recipes.nodes.reorder import contiguous_in
from grain_robot.recipes.recipe import Recipe
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.opening import DatasetPath, open_source

_LARGEST_WEIGHT = 1e100


def anchors(source: DatasetPath, derived: Sequence[Derivation] = ()) -> Chain:
    """A `grain.MapDataset` with an anchor at every step of a source, in storage order.

    Its `filter`, `seed`, `shuffle`, `repeat`, `map`, `random_map`, `batch` and slices work on whole batches, and
    `gr.configs.from_dataset` shards and resumes the result.

    Args:
        source: A source from `gr.open_source`, or a dataset's path.
        derived: Fields to compute from whole episodes, such as `gr.transforms.Derive`.

    Example:
        ds = R.anchors(source).filter(T.Trim(end=1)).seed(7).shuffle().repeat().map(R.Chunk("action", window=range(16)))
    """
    stored = source if isinstance(source, EpisodeSource) else open_source(source)
    return _start(Dataset.open(stored).derived(Recipe(derived=derived).derived))


def _start(dataset: Dataset) -> Chain:
    return Chain(AnchorNode(dataset, f"anchors({dataset.name!r})"))


def bind(recipe: Recipe, dataset: Dataset, order: Callable[[Chain], Any]) -> Chain:
    """A recipe's chain over one dataset. `order` adds what comes between anchors and readers, such as the shuffle."""
    if recipe.on_damage not in (None, "raise"):
        raise ConfigError(
            f"on_damage={recipe.on_damage!r} is not supported: a damaged record always raises an error. Leave its "
            "episode out with `episodes`."
        )
    if not recipe.readers:
        raise ConfigError(
            f"The recipe has no readers, such as gr.recipes.Chunk(key, field). {dataset.name} has the fields "
            f"{list(dataset.source.fields)}."
        )
    chain: Any = _start(dataset.derived(recipe.derived))
    for each in recipe.filters:
        chain = chain.filter(each)
    chain._node.datasets[0].log()
    chain = order(chain if recipe.sampler is None else chain.sample(recipe.sampler))
    chain = Chain(ReadNode(chain._node, recipe.readers), [chain])
    if pool := pool_in(chain._node):
        chain = Chain(HoldNode(chain._node, pool), [chain])
    return with_transforms(chain, recipe.transforms)


def with_transforms(chain: Any, transforms: Any) -> Chain:
    """Appends the `transforms` of a recipe or config, where even a plain function gets whole batches."""
    for each in Recipe(transforms=transforms).transforms:
        chain = chain.map(as_batch_stage(each))
    return chain


def mix(
    datasets: Sequence[grain.MapDataset],
    weights: Sequence[float] | None = None,
    changes: Mapping[int, Sequence[float]] | None = None,
    *,
    seed: int | None = None,
) -> grain.MapDataset:
    """One endless chain from several, each of which runs through its own epochs: the same stream as `gr.configs.mix`.

    The mixture has one seed, which takes the place of its members' seeds. If a member is not a chain of one dataset,
    the mixture is Grain's own, and `origin/dataset` is whatever each member gives.

    Args:
        datasets: Chains whose samples agree in keys and shapes.
        weights: Any non-negative numbers; they need not sum to 1. None is equal weights.
        changes: From a position on, other weights.
        seed: None is the seed that the members share, or one made from their different seeds.

    Example:
        R.mix([bridge, droid], weights=[3, 1])
    """
    if not isinstance(datasets, list | tuple) or not all(isinstance(each, grain.MapDataset) for each in datasets):
        raise ConfigError(f"mix needs a list of Grain datasets; gr.configs.mix takes configs. It got {datasets!r:.80}.")
    if not datasets or not all(map(len, datasets)):
        raise ConfigError("mix needs one or more datasets, and none of them may be empty.")
    weights = [1] * len(datasets) if weights is None else weights
    if all(isinstance(each, Chain) and not isinstance(each._node.root, CombineNode) for each in datasets):
        return mixture(datasets, weights, changes, None if seed is None else arguments.integer("seed", seed, None))
    if changes or seed is not None:
        raise ConfigError("changes and seed need every member to be a chain of one dataset, from gr.recipes.anchors.")
    used = [
        (each, weight)
        for each, weight in zip(datasets, _weights("weights", weights, len(datasets)), strict=True)
        if weight
    ]
    endless = [each if len(each) == ENDLESS else each.repeat() for each, _ in used]
    return grain.MapDataset.mix(endless, [weight for _, weight in used])


def require_one_dataset(chain: Chain) -> None:
    if isinstance(chain._node.root, CombineNode) or contiguous_in(chain._node):
        raise ConfigError("A mixture or a contiguous order cannot be part of another. List its datasets there instead.")


def mixture(members: Sequence[Chain], weights: Any, changes: Any, seed: int | None, size_power: float = 0) -> Chain:
    nodes = [member._node for member in members]
    for member in members:
        require_one_dataset(member)

    def scaled(setting: str, given: Any) -> list[int]:
        numbers = _weights(setting, given, len(nodes))
        return whole_weights(
            [w * samples_in_a_pass(node) ** size_power for w, node in zip(numbers, nodes, strict=True)]
        )

    later = {
        arguments.integer("A position in changes", position, 0, LAST_POSITION): scaled(f"changes[{position}]", each)
        for position, each in arguments.mapping("changes", changes).items()
    }
    node = MixNode(nodes, scaled("weights", weights), later, seed)
    node.log()
    return Chain(node, members)


def _weights(setting: str, given: Any, count: int) -> list[float]:
    numbers = [arguments.number(setting, weight, 0, _LARGEST_WEIGHT) for weight in arguments.as_tuple(given)]
    if len(numbers) != count or not any(numbers):
        raise ConfigError(f"{setting} must be {count} numbers, one for each dataset and not all 0, not {given}.")
    return numbers
