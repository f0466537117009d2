"""Opens a dataset, in whichever format it is."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from grain_robot import arguments, threads
from grain_robot.errors import ConfigError, DatasetError, abridged, describe
from grain_robot.formats.elements.elements import RandomAccess
from grain_robot.formats.elements.source import ElementSource, has_elements
from grain_robot.formats.finding import locate_dataset, readable
from grain_robot.formats.scan import Scan, SourceScan
from grain_robot.formats.table import Format, Options
from grain_robot.formats.trees import relative_pattern
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.info import NotThere
from grain_robot.sources.many.source import ManySource
from grain_robot.sources.splits import select_split
from grain_robot.sources.timed.resampled import resampled
from grain_robot.sources.timed.stream import Stream, Timing
from grain_robot.storage.location import Location, PathLike
from grain_robot.storage.paths import locate

_log = logging.getLogger("grain_robot")

DatasetPath: TypeAlias = PathLike | EpisodeSource | RandomAccess | Sequence[PathLike | EpisodeSource | RandomAccess]
_Found: TypeAlias = EpisodeSource | tuple[Location, Format]  # A source, or a place with its format.


def open_source(
    path: DatasetPath,
    split: str | None = None,
    *,
    streams: Mapping[str, str | Stream] | None = None,
    fps: float | None = None,
    stored_fps: float | None = None,
    files: str | None = None,
    modalities: Sequence[str] | None = None,
) -> EpisodeSource:
    """Opens an RLDS, LeRobot, Zarr, HDF5, MineStudio or converted dataset in place, or MCAP files and ROS bags.

    The format is recognised from the files. The first opening of an RLDS dataset or of a recording reads all of it, to
    build an index.

    Args:
        path: A folder, a Zarr zip, an HDF5 file, a recording, a `gs://`, `s3://` or `hf://datasets/` URL, or a source.
            A list of those is opened as one dataset. An `owner/name` that is not a folder is looked for
            among the datasets that have already been fetched from the Hugging Face Hub. Any random-access source of
            dicts, such as a `grain.MapDataset` or a Hugging Face dataset, opens as episodes of one step.
        split: The name of a split, or a TFDS slice such as `train[:95%]`. None opens `train` if the dataset has
            splits, and otherwise everything.
        streams: The fields that the source is to have, each with its address or a `gr.sources.Stream`. None gives all
            that can be read.
        fps: The steps in a second that the source is to have. None keeps the stored rate, and gives a recording that of
            its slowest camera, rounded.
        stored_fps: The steps in a second that the data has, if its format does not say.
        files: A pattern for the episodes' HDF5 files or recordings below `path`, such as `{task}/{episode}/data.h5`.
            Its parts become metadata, and addresses may use them. None takes all that are there.
        modalities: The modalities of a MineStudio dataset to join. None joins all that are there.

    Returns:
        A `gr.sources.EpisodeSource` of the split's episodes, which are numbered from 0.

    Example:
        ```python
        source = gr.open_source("data/droid", split="val")
        print(source.episode_lengths, list(source.fields))
        joints = source.episode(0)["observation/joint_position"]
        ```
    """
    pattern = None if files is None else relative_pattern("files", arguments.name("files", files))
    timing = Timing.checked(streams, fps, stored_fps)
    options = Options(split, modalities, timing=timing, files=pattern)
    source = _open(_find(path, options), options)
    if modalities is not None and source.source_info.format not in ("MineStudio", "ArrayRecord store"):
        raise ConfigError(
            f"modalities= is for MineStudio stores; {source.source_info.name} is {source.source_info.format}."
        )
    source = select_split(source, split)
    lost = source.source_info.lost
    # A plain path can be given to a config that leaves such episodes out. A description can only be given here.
    if lost and len(source) and (streams or fps or stored_fps or files):
        _log.warning("%s A loader refuses the episodes %s.", next(iter(lost.values())), abridged(lost))
    else:
        refuse_lost(source, range(len(source.episode_lengths)))
    if not any(source is given for given in (path if isinstance(path, list | tuple) else [path])):
        settings = {"streams": streams and dict(streams), "fps": fps, "stored_fps": stored_fps, "files": files}
        source._opening = path, split, settings | {"modalities": modalities}
    return source


def opened_again(path: DatasetPath) -> DatasetPath:
    """The same dataset, with the episodes that it has now. A source that `open_source` did not make stays as it is."""
    if isinstance(path, list | tuple) and not has_elements(path):
        return [opened_again(given) for given in path]
    if not isinstance(path, EpisodeSource) or path._opening is None:
        return path
    given, split, settings = path._opening
    return open_source(opened_again(given), split, **settings)


def open_whole(
    path: DatasetPath,
    split: str | None = "all",
    modalities: Sequence[str] | None = None,
    allow_lost: bool = False,
    wanted_episode: int = 0,
    timing: Timing | None = None,
) -> EpisodeSource:
    """Opens all splits as one source.

    `split` only says which shards must be there before RLDS is indexed, and `wanted_episode` only which file to fetch
    from the Hub to learn the fields' types.
    """
    return _open(_find(path), Options(split, modalities, allow_lost, wanted_episode, timing=timing or Timing()))


def listed(path: DatasetPath) -> Sequence[PathLike | EpisodeSource]:
    if isinstance(path, list | tuple) and not path:
        raise ConfigError("The list of datasets is empty. If a pattern made it, check the pattern.")
    is_a_list = isinstance(path, list | tuple) and not has_elements(path)
    datasets: Any = path if is_a_list else [path]
    return [ElementSource(given) if has_elements(given) else given for given in datasets]


def locate_all(path: DatasetPath) -> list[Location]:
    """The locations of the datasets that are given as paths. Those given as sources are left out."""
    return [locate_dataset(given) for given in listed(path) if not isinstance(given, EpisodeSource)]


def roots_of(path: DatasetPath) -> list[Location]:
    """The places that hold a dataset's files, into which nothing may be written."""
    roots = locate_all(path)
    for given in listed(path):
        if isinstance(given, EpisodeSource):
            # A user's source may be named for its path.
            roots += given._dataset_roots() or [locate(given.source_info.name)]
    return roots


def _find(path: DatasetPath, options: Options | None = None) -> list[_Found]:
    datasets = [given if isinstance(given, EpisodeSource) else locate_dataset(given) for given in listed(path)]

    def find(dataset: EpisodeSource | Location) -> _Found:
        if isinstance(dataset, EpisodeSource):
            if options and options.files:
                raise ConfigError("files= is for a path, and not for a source that is already open.")
            return dataset
        with naming(dataset):
            return readable(dataset, options)

    waits = any(isinstance(dataset, Location) and dataset.remote for dataset in datasets)
    return threads.results_of(find, datasets, waits)


def _one_dataset(found: list[_Found]) -> tuple[list[Location], Format] | None:
    """The roots and the format, if these are the places of one stored dataset."""
    places = [place for place in found if isinstance(place, tuple)]
    if len(places) < len(found):
        return None
    _, format_ = places[0]
    if len(places) == 1 or (format_.joins_roots and all(other is format_ for _, other in places)):
        return [root for root, _ in places], format_
    return None


def _open(found: list[_Found], options: Options) -> EpisodeSource:
    if stored := _one_dataset(found):
        roots, format_ = stored
        with naming(roots[0]):
            source = format_.open(roots, options)
        return source if format_.has_clocks else resampled(source, options.timing)
    if len(found) == 1 and isinstance(found[0], EpisodeSource):
        return resampled(found[0], options.timing)
    of_member = dataclasses.replace(options, share=1 / len(found), wanted_episode=0, fields=None, keep_all=False)

    def open_member(member: _Found) -> EpisodeSource:
        try:
            return _open([member], of_member)
        except ConfigError:  # This dataset may lack a split that others have.
            return _open([member], dataclasses.replace(of_member, split="all"))

    waits = any(isinstance(member, tuple) and member[0].remote for member in found)
    return ManySource(threads.results_of(open_member, found, waits), waits)


def open_scan(
    path: DatasetPath, fields: Sequence[str] | None = None, keep_all: bool = False, timing: Timing | None = None
) -> Scan:
    """Opens a dataset for one pass over these fields or groups. RLDS needs no index for that.

    With `keep_all`, a MineStudio store also gives the episodes that lack a modality.
    """
    found = _find(path)
    options = Options(fields=fields, keep_all=keep_all, timing=timing or Timing())
    if stored := _one_dataset(found):
        roots, format_ = stored
        with naming(roots[0]):
            if scan := format_.scan(roots, options):
                return scan
    return SourceScan(_open(found, options))


def is_damage(reason: str) -> bool:
    """Whether an episode was lost because its bytes are wrong, and not because its file is missing or was replaced."""
    return not isinstance(reason, NotThere)


def refuse_lost(source: EpisodeSource, episodes: Sequence[int] | range) -> None:
    """Raises a DatasetError if any of these episodes was found to be unreadable at opening."""
    reasons = source.source_info.lost
    if reasons and (lost := [episode for episode in episodes if episode in reasons]):
        raise DatasetError(
            f"{reasons[lost[0]]} Unreadable episodes: {abridged(lost)}. Fetch the file again, or "
            "train without them: `grain-robot validate PATH --good-episodes good.json` writes the list for "
            "`config.episodes`. A run that has begun takes R.Exclude in `config.edits` instead, or on_damage if the "
            "file is damaged.",
            file=source.source_info.name,
            episode=lost[0],
        )


@contextlib.contextmanager
def naming(root: Location) -> Iterator[None]:
    """Turns an OSError into a DatasetError that names the dataset."""
    try:
        yield
    except OSError as error:
        file = "" if root.remote and not error.filename else f"{error.filename or root.name}: "
        raise DatasetError(f"Cannot open {root}: {file}{describe(error)}.") from error
