"""The ways to start a chain: from a source, and from other chains."""

from collections.abc import Mapping, Sequence

import grain

from grain_robot import arguments
from grain_robot.core.stage import ENDLESS
from grain_robot.episodes.derive import Derivation
from grain_robot.errors import ConfigError
from grain_robot.formats.opening import DatasetPath, open_source
from grain_robot.order.shares import USUAL_BLOCK
from grain_robot.pipeline import building
from grain_robot.pipeline.dataset import Dataset
from grain_robot.pipeline.names import given_names
from grain_robot.recipes.chain import Chain
from grain_robot.recipes.recipe import Recipe
from grain_robot.recipes.weights import Weights, checked_weights, mixture
from grain_robot.sources.base import EpisodeSource


def anchors(source: DatasetPath, derived: Sequence[Derivation] = ()) -> Chain:
    """Starts a chain of Grain operators, with an anchor at every step of a source, in storage order.

    The chain's `filter`, `seed`, `shuffle`, `repeat`, `map`, `random_map`, `batch` and slices work on whole batches.
    `gr.configs.from_dataset` turns the result into a config, which can be sharded and resumed.

    Args:
        source: A source from `gr.open_source`, or a dataset's path or URL.
        derived: Stages that compute fields from whole episodes, such as `gr.transforms.Derive`.

    Returns:
        A `grain.MapDataset` whose samples have only `origin` and `valid` until a reader is mapped over them.

    Example:
        ```python
        chain = R.anchors("data/bridge").filter(T.Trim(end=1)).seed(7).shuffle().repeat()
        chain = chain.map(R.Chunk("action", window=range(16)))
        assert chain.batch(8)[0]["action"].shape == (8, 16, 7)
        ```
    """
    stored = source if isinstance(source, EpisodeSource) else open_source(source)
    return Chain(building.start(Dataset.open(stored).guarded().derived(Recipe(derived=derived).derived)))


def mix(
    datasets: Sequence[grain.MapDataset] | Mapping[str, grain.MapDataset],
    weights: Weights | None = None,
    changes: Mapping[int, Weights] | None = None,
    *,
    seed: int | None = None,
    fill_missing: bool = False,
    block: int = USUAL_BLOCK,
) -> grain.MapDataset:
    """Mixes several chains into one endless chain, which gives the same stream as `gr.configs.mix`.

    Each member runs through its own epochs. The mixture has one seed, which takes the place of its members' seeds. If a
    member is not one of our chains, the mixture is Grain's own, and `origin/dataset` is whatever each member
    gives.

    Args:
        datasets: Chains whose samples agree in keys and shapes, in a list or in a dict by name. They may be mixtures.
        weights: A non-negative number for each chain, in a list or in a dict by name. They need not sum to 1. None
            gives all the same weight.
        changes: For any position in the stream, the weights to use from there on.
        seed: The seed of the mixture. None is the seed that the members share, or one made from their different seeds.
        fill_missing: Whether a chain gets zeros or empty text for the keys that only others have.
        block: The number of positions within which the shares hold.

    Returns:
        An endless `grain.MapDataset` of samples.

    Example:
        ```python
        bridge = R.anchors("data/bridge").shuffle().map(R.Chunk("state", "observation/state"))
        droid = R.anchors("data/droid").shuffle().map(R.Chunk("state", "observation/joint_position"))
        assert R.mix([bridge, droid], weights=[3, 1]).batch(8)[0]["state"].shape == (8, 7)
        ```
    """
    names = given_names(datasets)
    datasets = list(datasets.values()) if isinstance(datasets, Mapping) else datasets
    if not isinstance(datasets, list | tuple) or not all(isinstance(each, grain.MapDataset) for each in datasets):
        raise ConfigError(f"mix needs a list of Grain datasets; gr.configs.mix takes configs. It got {datasets!r:.80}.")
    if not datasets or not all(map(len, datasets)):
        raise ConfigError("mix needs one or more datasets, and none of them may be empty.")
    weights = [1] * len(datasets) if weights is None else weights
    chains = [dataset for dataset in datasets if isinstance(dataset, Chain)]
    if len(chains) == len(datasets):
        seed = None if seed is None else arguments.integer("seed", seed, None)
        members = [chain._pipeline for chain in chains]
        return Chain(mixture(members, names, weights, changes, seed, block=block, fill_missing=fill_missing), chains)
    if changes or seed is not None or fill_missing or block != USUAL_BLOCK:
        raise ConfigError(
            "changes, seed, fill_missing and block need every member to be a chain from gr.recipes.anchors."
        )
    endless = []
    used_weights = []
    for dataset, weight in zip(
        datasets, checked_weights("weights", weights, names or [""] * len(datasets)), strict=True
    ):
        if weight:
            endless.append(dataset if len(dataset) == ENDLESS else dataset.repeat())
            used_weights.append(weight)
    return grain.MapDataset.mix(endless, used_weights)
