"""A recipe: how samples are cut, written down without any data."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

from grain_robot import arguments
from grain_robot.batch.adapters import as_batch_stage
from grain_robot.batch.base import RandomTransform, Transform
from grain_robot.episodes.base import Filter
from grain_robot.episodes.derive import Derivation
from grain_robot.errors import ConfigError, abridged
from grain_robot.order.samplers import Sampler
from grain_robot.readers.base import Reader
from grain_robot.readers.chunk import Chunk
from grain_robot.readers.computed import Computed

_LISTS = {
    "derived": (Derivation, "gr.transforms.Derive(name, inputs, function)"),
    "filters": (Filter, "gr.transforms.Where(predicate)"),
    "readers": (Reader, "gr.recipes.Chunk(key, field, window)"),
}


def _where_it_goes(stage: object) -> str:
    for setting, (kind, _) in _LISTS.items():
        if isinstance(stage, kind):
            return f" It goes in `{setting}`."
    return " It goes in `sampler`." if isinstance(stage, Sampler) else ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """Describes how samples are cut from a dataset. It holds no data.

    Its stages always run in the order of these arguments. `first + second` joins the lists of two recipes. It is an
    error if both have a sampler, both set `on_damage` or `max_damage`, or both give the same key.

    Args:
        derived: Stages that compute fields from whole episodes, such as `gr.transforms.Derive`.
        filters: Stages that choose the anchors, such as `gr.transforms.Trim`.
        sampler: Chooses how often each anchor is drawn. With None, an epoch visits each one once.
        readers: Stages that turn anchors into the keys of a batch, such as `Chunk`.
        transforms: Stages that change the batch. Each is a transform, or a function of a nested batch.
        on_damage: What happens to a sample whose record is damaged. None and `raise` raise an error. `redraw` puts
            another sample in its place. `mask` makes it zeros, with `valid` False, which suits evaluation.
        max_damage: With `redraw` or `mask`, a process raises an error once more than this share of its samples were
            damaged. None is 0.1.

    Example:
        ```python
        transitions = R.Recipe(
            filters=[T.Trim(end=1)],
            readers=[R.Chunk("state", "observation/state"), R.Chunk("next_state", "observation/state", window=1)],
        )
        noise = R.Recipe(transforms=[T.AddNoise("state", 0.01)])
        batch = gr.make_loader(gr.configs.custom("data/bridge", transitions + noise)).batch(0)
        ```
    """

    derived: Sequence[Derivation] = ()
    filters: Sequence[Filter] = ()
    sampler: Sampler | None = None
    readers: Sequence[Reader] = ()
    transforms: Sequence[Transform | RandomTransform | Callable[..., Any]] = ()
    on_damage: Literal["raise", "mask", "redraw"] | None = None
    max_damage: float | None = None

    def __post_init__(self) -> None:
        for setting in (*_LISTS, "transforms"):
            object.__setattr__(self, setting, arguments.as_tuple(getattr(self, setting)))
        for setting, (kind, example) in _LISTS.items():
            for stage in getattr(self, setting):
                if not isinstance(stage, kind):
                    raise ConfigError(
                        f"{stage!r} cannot be in `{setting}`, which takes such as {example}.{_where_it_goes(stage)}"
                    )
        for stage in self.transforms:
            if isinstance(stage, Reader):
                raise ConfigError(f"{stage!r} cannot be in `transforms`. It goes in `readers`.")
            as_batch_stage(stage)
        if self.sampler is not None and not isinstance(self.sampler, Sampler):
            raise ConfigError(f"sampler must be a gr.recipes.Sampler, not {self.sampler!r:.80}.")
        if self.on_damage is not None:
            policy = arguments.choice("on_damage", self.on_damage, ("raise", "mask", "redraw"))
            object.__setattr__(self, "on_damage", policy)
        if self.max_damage is not None:
            arguments.number("max_damage", self.max_damage, 0, 1)
        keys = collections.Counter(each.key for each in self.readers if isinstance(each, Chunk | Computed))
        if twice := [repr(key) for key, count in keys.items() if count > 1]:
            raise ConfigError(f"The key {abridged(twice)} is given twice. Give one of its readers another key.")

    def __add__(self, other: "Recipe") -> "Recipe":
        if not isinstance(other, Recipe):
            return NotImplemented
        joined = {setting: (*getattr(self, setting), *getattr(other, setting)) for setting in (*_LISTS, "transforms")}
        for setting in ("sampler", "on_damage", "max_damage"):
            ours = getattr(self, setting)
            theirs = getattr(other, setting)
            if ours is not None and theirs is not None:
                raise ConfigError(f"Both recipes set {setting}: {ours!r} and {theirs!r}. Leave one of them None.")
            joined[setting] = theirs if ours is None else ours
        return Recipe(**joined)  # type: ignore[arg-type]
