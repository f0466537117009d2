"""MineStudio's RawDataset and EventDataset."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from grain_robot import arguments, limits
from grain_robot.batch.agent_actions import AgentActions
from grain_robot.batch.augment import ColorJitter, RandomCrop
from grain_robot.batch.layout import Drop
from grain_robot.configs._minestudio import labels
from grain_robot.configs._minestudio.events import AtEvents, event_anchors
from grain_robot.configs._minestudio.segmentation import Segmentation
from grain_robot.configs._minestudio.split import MineStudioSplit
from grain_robot.configs._minestudio.transforms import NarrowFloats, ShareMasks
from grain_robot.configs._settings import Preset, make_config, open_split, register
from grain_robot.configs._sized import ImageSize, Sized, image_sizes
from grain_robot.core.field import objects
from grain_robot.episodes.filters import EveryNth
from grain_robot.episodes.splits import PARTS
from grain_robot.errors import ConfigError, unknown
from grain_robot.readers.window import Window
from grain_robot.recipes import Chunk, Filter, Reader, Recipe
from grain_robot.sources import access
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.labels.names import metadata_values
from grain_robot.sources.minestudio.events import find_events
from grain_robot.sources.minestudio.modalities import canonical
from grain_robot.sources.opening import DatasetPath


def minestudio(
    path: DatasetPath,
    win_len: int = 128,
    skip_frame: int = 1,
    image_size: ImageSize = (128, 128),
    modalities: Sequence[str] = ("image", "action"),
    prev_action: bool = False,
    *,
    stride: int | None = None,
    read_bias: Mapping[str, int] | None = None,
    win_bias: Mapping[str, int] | None = None,
    object_event: str | None = None,
    augment: bool = False,
    short_name: bool = False,
    split: str | None = None,
    split_ratio: float | None = None,
    split_seed: int | None = None,
) -> ConfigDict:
    """RawDataset's windows and keys. The anchor is a window's start.

    Args:
        path: A store's root, a list of roots, or a converted copy.
        win_len: Steps in a window.
        skip_frame: Frames from one step to the next.
        image_size: Stretches frames and masks to (height, width). A dict gives each modality its own size.
        modalities: Of `image`, `action`, `meta_info`, `segmentation` and those registered.
        prev_action: Adds `env_prev_action` and `agent_prev_action`: the action one step earlier.
        stride: Frames between the starts of windows. None is `win_len`; 1 gives windows at any offset.
        read_bias, win_bias: For any modality, frames added to its start, and steps added to its length.
        object_event: Follows only the objects of this event, instead of a seeded choice.
        augment: Crops and colour-jitters the images, with one draw for each clip.
        short_name: Gives `episode` as the first 8 hex digits of the name's MD5.
        split: `train` or `val`. None is all episodes, or `train` if `split_ratio` is set.
        split_ratio: The training share, 0.8 if not set.
        split_seed: Shuffles the episodes before they are split, as `shuffle_episodes` does.

    Example:
        gr.configs.minestudio(["6xx", "7xx"], win_len=128, prev_action=True, split="train")
    """
    return make_config("minestudio", locals())


def minestudio_events(
    path: DatasetPath,
    event_regex: str,
    bias: int = 0,
    min_nearby: int | None = None,
    max_within: int | None = None,
    win_len: int = 128,
    skip_frame: int = 1,
    image_size: ImageSize = (128, 128),
    modalities: Sequence[str] = ("image", "action"),
    prev_action: bool = False,
    *,
    read_bias: Mapping[str, int] | None = None,
    win_bias: Mapping[str, int] | None = None,
    object_event: str | None = None,
    augment: bool = False,
    short_name: bool = False,
    split: str | None = None,
    split_ratio: float | None = None,
) -> ConfigDict:
    """EventDataset's windows and keys: one window for each event, name after name. Splits divide each name's events.

    Args:
        event_regex: Keeps the events whose name it matches from the start.
        bias: A window starts `win_len - bias` frames before its event.
        min_nearby: Skips an event within this many frames of the last one kept, of its name in its episode.
        max_within: Keeps at most this many events of each name from each root.

    The other arguments are those of `minestudio`.

    Example:
        gr.configs.minestudio_events("10xx", "minecraft.mine_block:.*", bias=16, min_nearby=64)
    """
    return make_config("minestudio_events", locals())


def _modalities(config: ConfigDict) -> list[str]:
    if not arguments.as_tuple(config.modalities):
        raise ConfigError("modalities is empty.")
    return list(dict.fromkeys(map(canonical, arguments.as_tuple(config.modalities))))


def _open(config: ConfigDict) -> EpisodeSource:
    return open_split(config, None, _modalities(config))


def _split(config: ConfigDict) -> tuple[str | None, float]:
    ratio = 0.8 if config.split_ratio is None else arguments.number("split_ratio", config.split_ratio, 0, 1)
    if config.split is None and config.split_ratio is None and config.get("split_seed") is None:
        return None, ratio
    return arguments.choice("split", config.split or "train", PARTS), ratio


def _windows(config: ConfigDict, source: EpisodeSource, masks: Mapping[str, tuple[str, ...]]) -> Recipe:
    """The readers and transforms that both datasets share. `masks` names the masks that each modality gives."""
    length = arguments.integer("win_len", config.win_len, 1, limits.WINDOW_STEPS)
    skip = arguments.integer("skip_frame", config.skip_frame, 1)
    sizes = image_sizes(config, masks)
    read_bias, win_bias = (arguments.mapping(name, config[name]) for name in ("read_bias", "win_bias"))
    if strays := sorted((read_bias | win_bias).keys() - masks.keys()):
        raise ConfigError(
            f"read_bias and win_bias are for the modalities read. {unknown('modality', strays[0], masks)}"
        )
    for setting, modality in (("prev_action", "action"), ("augment", "image"), ("object_event", "segmentation")):
        if config[setting] and modality not in masks:
            raise ConfigError(f"{setting} needs {modality!r} among the modalities.")
    if arguments.flag("augment", config.augment) and "segmentation" in masks:
        raise ConfigError("augment would crop the images but not the masks. Put a ColorJitter in `transforms` instead.")

    short = arguments.flag("short_name", config.short_name)
    readers: list[Reader] = [
        labels.episode_name(objects(metadata_values(source, "name")), short),
        labels.timestamp(range(0, length * skip, skip)),
    ]
    # One reader gives a mask for its whole modality. A modality without one goes by the batch's `mask`.
    groups = {name: own or ("mask",) for name, own in masks.items()}
    groups |= dict.fromkeys(["env_action", "env_prev_action"], groups.pop("action", ()))
    transforms: list[Any] = [ShareMasks(groups)]
    for modality, own_masks in masks.items():
        start = arguments.integer("read_bias", read_bias.get(modality, 0), None)
        steps = length + arguments.integer("win_bias", win_bias.get(modality, 0), 1 - length, limits.WINDOW_STEPS)
        offsets = range(start, start + steps * skip, skip)
        window = Window(offsets, "zero")
        fields = [name for name in source.fields if name.partition("/")[0] == modality] or [modality]
        if modality == "segmentation":
            chunk_sizes = objects(metadata_values(source, "_chunk_size"))
            readers.append(
                Segmentation(offsets, sizes[modality] or (360, 640), own_masks, chunk_sizes, config.object_event)
            )
        elif modality == "action":
            readers += [
                Chunk(f"env_{name}", name, window, masks=own_masks if name == fields[0] else ()) for name in fields
            ]
            transforms.append(AgentActions("env_action", "agent_action"))
            if arguments.flag("prev_action", config.prev_action):
                earlier = Window([offset - skip for offset in offsets], "zero")
                readers += [Chunk(f"env_prev_{name}", name, earlier, masks=()) for name in fields]
                transforms.append(AgentActions("env_prev_action", "agent_prev_action"))
        else:
            if modality == "image" and config.augment:  # Padding stays black, by a mask that is then dropped.
                own_masks = (*own_masks, "work/real")
                transforms += [RandomCrop("image"), ColorJitter("image", mask="work/real"), Drop(["work"])]
            fill = float("nan") if modality == "meta_info" else 0
            for name in fields:
                chunk = Chunk(name, window=window, fill=fill, masks=own_masks if name == fields[0] else ())
                readers.append(Sized(chunk, sizes[modality], stretch=True))
    return Recipe(readers=readers, transforms=transforms)


def _raw_recipe(config: ConfigDict, source: EpisodeSource) -> Recipe:
    modalities = _modalities(config)
    masked = "action" if "action" in modalities else modalities[0]
    masks = {name: (f"{name}_mask", "mask") if name == masked else (f"{name}_mask",) for name in modalities}
    windows = _windows(config, source, masks)
    stride = config.win_len if config.stride is None else arguments.integer("stride", config.stride, 1)
    part, ratio = _split(config)
    filters: list[Filter] = []
    if part is not None:
        filters.append(MineStudioSplit(part, 1 - ratio, config.split_seed or 0, ratio, config.split_seed is not None))
    return windows + Recipe(
        filters=[*filters, EveryNth(stride)], readers=[labels.text(["raw"]), labels.progress(stride)]
    )


def _events_recipe(config: ConfigDict, source: EpisodeSource) -> Recipe:
    modalities = _modalities(config)
    windows = _windows(config, source, {name: ("mask",) if name == modalities[-1] else () for name in modalities})
    try:
        events = find_events(source, re.compile(config.event_regex).match)
    except (re.error, TypeError) as error:
        raise ConfigError(f"event_regex {config.event_regex!r} is not a regular expression: {error}.") from error
    lead = config.win_len - arguments.integer("bias", config.bias, None)
    near, most = (None if config[n] is None else arguments.integer(n, config[n]) for n in ("min_nearby", "max_within"))
    anchors, names = event_anchors(events, lead, near, most, *_split(config))
    if not len(anchors):
        raise ConfigError(
            f"{access.name_of(source)}: event_regex {config.event_regex!r} matches {len(events)} events, and none "
            "is kept. It must match from the name's start, as 'minecraft.mine_block:.*' does; "
            "events before frame 128 are skipped."
        )
    text = labels.text([name.replace("minecraft.", "") for name in names])
    # MineStudio keeps `meta_info` in lists, and so at full precision.
    narrow = NarrowFloats(["env_action", "env_prev_action", *(each for each in modalities if each != "meta_info")])
    return windows + Recipe(filters=[AtEvents(anchors)], readers=[text], transforms=[narrow])


register(Preset(minestudio, _raw_recipe, _open))
register(Preset(minestudio_events, _events_recipe, _open))
