"""Where a dataset is, and which format it has."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator

from grain_robot.caches import folder as cache_folder
from grain_robot.errors import ConfigError, DatasetError, abridged
from grain_robot.formats.downloads import require_finished
from grain_robot.formats.recordings import names as recordings
from grain_robot.formats.store.manifest import UNFINISHED
from grain_robot.formats.table import FORMATS, HDF5, RECORDINGS, Format, Options, format_of
from grain_robot.formats.trees import Pattern, worth_a_look
from grain_robot.storage.bucket import Bucket
from grain_robot.storage.hub import copies, listings, revisions
from grain_robot.storage.hub.location import Hub
from grain_robot.storage.local import Local
from grain_robot.storage.location import Location, PathLike
from grain_robot.storage.paths import locate

_DEEPEST_LOOK = 8  # folders below the path
_NEAR = 3  # folders above or below a path that is no dataset
_LOOKS_A_LEVEL = 32
_ARCHIVE = re.compile(r".*\.(tar|tgz|7z|rar|zip)(\.[\w.-]+)?", re.IGNORECASE)


def locate_dataset(path: PathLike | Location) -> Location:
    """Locates a dataset. An `owner/name` that is not a folder is looked for among those fetched from the Hub."""
    root = locate(path)
    repo_id = str(path).rstrip("/")
    if not copies.REPO_ID.fullmatch(repo_id) or os.path.lexists(root.path):
        return root
    url = Hub(f"hf://datasets/{repo_id}")
    refusals = []
    for copy, format_, listed in _copies_of(url, repo_id):
        try:
            require_finished(copy, format_, url.path, listed)
            return copy
        except DatasetError as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]
    raise DatasetError(f"{root} does not exist. If it is a dataset on the Hub, open {url}, which fetches it.")


def _copies_of(url: Hub, repo_id: str) -> Iterator[tuple[Local, Format, Collection[str] | None]]:
    """A repository's copies on this machine, their formats, and the files that they should have, if known."""
    own = Local(str(copies.lerobot_home() / repo_id))
    if format_ := _format_of_copy(own):
        yield own, format_, url.files_due_in_lerobots_folder()
    try:
        choice = revisions.choose_here(repo_id, None, "")
    except (ConfigError, ValueError):  # huggingface_hub is not installed, or allows no such name.
        return
    if not choice:
        return
    snapshot = Local(str(copies.fullest_snapshot(repo_id, choice.commit)))
    if format_ := _format_of_copy(snapshot):
        snapshot.earlier_url = choice.unused_tag and f"{url}@{choice.unused_tag}"
        yield snapshot, format_, listings.known(repo_id, choice.commit, "")


def _format_of_copy(copy: Local) -> Format | None:
    try:
        return format_of(copy) or _format_below(copy)
    except OSError:
        return None


def readable(root: Location, options: Options | None = None) -> tuple[Location, Format]:
    """Returns the location to open, and its format.

    A dataset on the Hub is pinned to one commit. Unless its format can fetch files as it needs them, it is downloaded
    here, and the location is that of the copy.
    """
    options = options or Options()
    if isinstance(root, Hub):
        return _readable_from_hub(root, options)
    format_ = _format_at_or_below(root, options.files)
    if isinstance(root, Bucket) and format_.only_local:
        raise DatasetError(
            f"{root} is {format_.only_local}, which needs a local path or a mount. Copy or mount it, or "
            "`grain-robot convert` a local copy into the bucket."
        )
    return root, format_


def _readable_from_hub(url: Hub, options: Options) -> tuple[Location, Format]:
    root = url.pinned()
    with contextlib.suppress(ConfigError):  # The Hub can be read without a cache folder.
        cache_folder.trim_once()  # Its listing may just have been added there.
    format_ = _format_at_or_below(root, options.files)
    if not isinstance(root, Hub):
        require_finished(Local(root.path), format_, url.path, url.files_due_in_lerobots_folder())
        return root, format_
    if unlisted := root.unlisted_copy():
        require_finished(unlisted, format_, url.path, None)
    if format_.fetches_as_needed:
        return root, format_
    if root.size() is not None:
        copy = root.parent.fetched_with([root.name]) / root.name
    elif format_ is HDF5:
        from grain_robot.formats.hdf5.description import Description
        from grain_robot.formats.hdf5.needed import needed_among

        copy = root.fetched_with(needed_among(root.tree(), Description(options.files, options.timing.streams)))
    else:
        copy = root.fetched_with(list(root.tree()))
    copy.earlier_url = root.earlier_url
    return copy, format_


def _format_at_or_below(root: Location, files: Pattern | None) -> Format:
    """HDF5 files and recordings may lie in folders of any depth. That takes many looks, so it is tried last."""
    format_ = format_of(root)
    if files is not None and (format_ or root.folders() or root.file_names()):
        if format_ not in (None, HDF5, RECORDINGS) or root.size() is not None:
            raise ConfigError(f"files= is for a folder of HDF5 files or recordings, which {root} is not.")
        return RECORDINGS if recordings.ending_of(files.text.rpartition("/")[2]) else HDF5
    with contextlib.suppress(PermissionError):
        format_ = format_ or _format_below(root)
    if format_ is None:
        raise _refusal(root)
    return format_


def _format_below(root: Location) -> Format | None:
    """None for a place where several kinds of dataset are kept."""
    for level in _levels_below(root):
        if found := {format_.name: format_ for format_ in map(format_of, level) if format_}:
            format_, *others = found.values()
            return format_ if format_ in (HDF5, RECORDINGS) and not others else None
    return None


def _levels_below(root: Location, ends_at: Callable[[Location], bool] | None = None) -> Iterator[list[Location]]:
    """Some folders of each level, from as many of the level above as can be. None lies in one that it `ends_at`."""
    level = [root]
    for _ in range(_DEEPEST_LOOK):
        by_parent = []
        for parent in level:
            if ends_at is None or not ends_at(parent):
                by_parent.append([parent / name for name in worth_a_look(parent.path, parent.folders()[:1024])])
        in_turns = itertools.chain.from_iterable(itertools.zip_longest(*by_parent))
        level = [place for place in in_turns if place][:_LOOKS_A_LEVEL]
        yield level


def _archive_at(root: Location) -> Location | None:
    if root.size() is not None:
        return root if _ARCHIVE.fullmatch(root.name) else None
    with contextlib.suppress(OSError):
        for place in itertools.chain([root], *itertools.islice(_levels_below(root), _NEAR)):
            if names := sorted(filter(_ARCHIVE.fullmatch, place.file_names())):
                return place / names[0]
    return None


def _refusal(root: Location) -> DatasetError:
    if UNFINISHED in root.folders():
        return DatasetError(f"{root} is an unfinished conversion. Run the same convert again to finish it.")
    if isinstance(root, Local) and not os.path.exists(root):
        return DatasetError(f"{root} does not exist.")
    nearby = [str(place) for place in _neighbours(root) if is_dataset(place)]
    if not nearby and (archive := _archive_at(root)):
        return DatasetError(
            f"{archive} is an archive, which cannot be read at random. Unpack it, such as with `tar -xf`, and open the "
            "folder that it gives."
        )
    signs = [format_.sign for format_ in FORMATS]
    return DatasetError(
        f"{root} is not a dataset: it has no {', '.join(signs[:-1])} or {signs[-1]}."
        + (f" Did you mean {abridged(nearby)}?" if nearby else "")
        + (" A list of paths opens several datasets as one." if len(nearby) > 1 else "")
    )


def is_dataset(root: Location) -> bool:
    try:
        return format_of(root) is not None
    except OSError:
        return False


def _neighbours(root: Location) -> list[Location]:
    """A few folders above and below a mistyped path."""
    parts = root.path.split("/")
    parts_of_top = 4 if isinstance(root, Hub) else 2 if root.remote else 1  # Such as `s3://`, which is no folder.
    levels_above = min(_NEAR, len(parts) - parts_of_top - 1)
    found = [type(root)("/".join(parts[:-up])) for up in range(1, levels_above + 1)]
    found += [root / name for name in root.files() if name.lower().endswith(".zip")][:10]
    with contextlib.suppress(OSError):
        for level in itertools.islice(_levels_below(root, ends_at=is_dataset), _NEAR):
            found += sorted(level, key=str)
    return found
