"""`convert`: checks the arguments, makes a source of a config, and calls the writer of the format."""

import sys
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from grain_robot import arguments
from grain_robot.conversion.convert import convert_to_store
from grain_robot.errors import ConfigError
from grain_robot.formats.opening import DatasetPath, open_whole
from grain_robot.sources.timed.stream import Timing
from grain_robot.storage.location import PathLike


def convert(
    src: DatasetPath | ConfigDict,
    dst: PathLike,
    image_size: tuple[int, int] | None = None,
    num_workers: int | None = None,
    *,
    format: str = "store",
    image_format: str | None = None,
    fields: Sequence[str] | None = None,
    stored_fps: float | None = None,
    task: str | None = None,
    runner: str = "local",
    beam_options: Sequence[str] = (),
    append: bool = False,
) -> None:
    """Writes a dataset, or what a config keeps of it, as an ArrayRecord store or as a LeRobot v3 dataset.

    `gr.open_source` and every preset read both. The store of a whole dataset gives the same stream as the original.
    If the same call is made again after a crash, it keeps the files that were finished.

    Args:
        src: A dataset's path or URL, or a source, with all its splits. A list of those is merged into one dataset.
            A config or a chain gives its episodes, less the steps that its filters drop, with its derived and joined
            fields. Dropped steps inside an episode split it.
        dst: A new or empty folder, or a URL. Other data is never overwritten.
        image_size: Resizes images to fit (height, width), keeping their aspect. The loader adds the padding.
        num_workers: The number of processes. None starts one for each core.
        format: `store` or `lerobot`.
        image_format: `jpeg` stores colour images as JPEG, which is lossy and the fastest to read. With None, a store
            keeps image files as they are, unless they are resized, and LeRobot gets video. `png` gives LeRobot exact
            pictures.
        fields: The fields, or groups such as `observation`, to keep beside the derived ones. None keeps all,
            and also the joined ones.
        stored_fps: The steps in a second that the data has, if its format does not say. LeRobot needs a rate.
        task: For LeRobot, the task of the steps that have no text of their own.
        runner: `local` converts in processes on this machine, and `beam` makes a store in an Apache Beam pipeline.
        beam_options: Beam's own flags, such as `--runner=DataflowRunner`.
        append: If the store `dst` was converted from `src` when that had fewer episodes, adds the new ones. Give the
            same options.

    Example:
        ```python
        gr.convert("data/aloha", "aloha-small", image_size=(16, 24), num_workers=1)
        print(gr.open_source("aloha-small").fields["observations/images/cam_high"])

        config = gr.configs.lerobot("data/lerobot", episodes=[0, 2])
        gr.convert(config, "two-episodes", format="lerobot", num_workers=1)
        ```
    """
    is_store = arguments.choice("format", format, ("store", "lerobot")) == "store"
    if is_store and task is not None:
        raise ConfigError("task is for format='lerobot'. A store gets such a field from gr.transforms.Derive.")
    if not is_store and (append or runner != "local" or beam_options):
        given = "append" if append else " ".join(arguments.as_tuple(beam_options)) or f"runner={runner!r}"
        raise ConfigError(f"A LeRobot dataset is written once, on this machine, and does not take {given}.")
    workers = None if num_workers is None else max(1, arguments.integer("num_workers", num_workers))
    if _is_config(src):
        from grain_robot.exporting.selecting import select  # It imports Grain, which takes seconds.

        src, added = select(src, is_store)
        fields = None if fields is None else [*arguments.as_tuple(fields), *added]
    if stored_fps is not None:
        src = open_whole(src, timing=Timing.checked(None, None, stored_fps))
    if is_store:
        convert_to_store(
            src,
            dst,
            image_size,
            workers,
            image_format=image_format,
            fields=fields,
            runner=runner,
            beam_options=beam_options,
            append=append,
        )
        return
    from grain_robot.exporting.lerobot.export import export  # It needs the extra `lerobot`.
    from grain_robot.exporting.lerobot.features import Options

    export(src, dst, Options.checked(image_size, image_format, fields, task), workers)


def _is_config(src: Any) -> bool:
    """Nobody holds a chain unless Grain has been imported."""
    grain = sys.modules.get("grain")
    return isinstance(src, ConfigDict) or (grain is not None and isinstance(src, grain.MapDataset | grain.IterDataset))
