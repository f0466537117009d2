"""All the recordings at some places, each with its index."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from grain_robot import limits, threads
from grain_robot.caches import folder as cache_folder
from grain_robot.errors import DatasetError, abridged
from grain_robot.formats.recordings import names
from grain_robot.formats.recordings.index import file as index_file
from grain_robot.formats.recordings.index import keeping
from grain_robot.formats.recordings.index.keeping import Job
from grain_robot.formats.recordings.recording import Recording
from grain_robot.formats.recordings.split_bags import are_parts
from grain_robot.formats.trees import Pattern
from grain_robot.sources import lasting_ids
from grain_robot.sources.base import EpisodeSource
from grain_robot.storage import documents
from grain_robot.storage.files import Files
from grain_robot.storage.location import Location
from grain_robot.storage.opening import files_at
from grain_robot.storage.paths import locate

_log = logging.getLogger("grain_robot")
_FORMATS = {"mcap": "MCAP", "db3": "rosbag2", "bag": "ROS 1 bag"}


class Catalog(EpisodeSource):
    """Has an episode of no steps for each recording. Those carry its metadata and its lasting id."""

    def __init__(
        self,
        roots: Sequence[Location],
        share: float = 1,
        shared_index: Location | None = None,
        pattern: Pattern | None = None,
    ) -> None:
        if shared_index is None and os.environ.get("GRAIN_ROBOT_INDEX"):
            shared_index = locate(os.environ["GRAIN_ROBOT_INDEX"])
        self._roots = roots
        jobs = _jobs_at(roots, share, shared_index, pattern)
        if not jobs:
            raise DatasetError(f"{roots[0]} has no recordings.")
        folders = {job.index.parent.path: job.index.parent for _, job in jobs}
        self._holds = [keeping.hold(folder) for folder in folders.values() if shared_index is None]
        self.recordings, lost = _indexed(jobs)
        if len(joined := list(_with_parts_joined(self.recordings))) < len(jobs):
            jobs = joined
            self.recordings, lost = _indexed(jobs)
        super().__init__({}, np.zeros(len(jobs), np.int64), name=abridged(roots, 1))
        endings = dict.fromkeys(names.ending_of(job.found.files[0].rpartition("/")[2]) for _, job in jobs)
        self.source_info = dataclasses.replace(
            self.source_info,
            format=" and ".join(_FORMATS[str(ending)] for ending in endings),
            remote=any(job.files.is_ranged for _, job in jobs),
            lost={number: lost[job.found.path] for number, (_, job) in enumerate(jobs) if job.found.path in lost},
        )
        if cuts := [line for number in range(len(jobs)) for line in self._cuts_of(number)]:
            more = f" So were {len(cuts) - 3} more files; `grain-robot validate` lists them." if len(cuts) > 3 else ""
            _log.warning("%s%s", " ".join(cuts[:3]), more)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_holds": []}

    def read(self, field: str, rows: np.ndarray) -> np.ndarray:
        raise AssertionError("A catalog has no fields.")

    def episode_metadata(self, episode: int) -> dict[str, Any]:
        recording = self.recordings[self._episode_number(episode)]
        return {**recording.metadata, "file": recording.name, **(recording.job.found.parts or {})}

    def _label_of_episode(self, episode: int) -> str:
        return self.recordings[episode].path

    def _dataset_roots(self) -> Sequence[Location]:
        return self._roots

    def _lasting_ids(self, episodes: Sequence[int]) -> list[str]:
        digests = [self.recordings[episode].digest for episode in episodes]
        return [lasting_ids.UNKNOWN if digest is None else f"ep{digest}" for digest in digests]

    def _cuts_of(self, number: int) -> Iterator[str]:
        recording = self.recordings[number]
        for name, lost in recording.cuts:
            path = recording.path_of_name(name)
            yield f"{path} was cut short, as by a crash: {lost}. What it holds before that is used."

    def _check(self, episode: int) -> list[str]:
        return list(self._cuts_of(episode))


def _indexed(jobs: Sequence[tuple[str, Job]]) -> tuple[list[Recording], dict[str, str]]:
    """Also returns why any recording cannot be read, by its path."""
    headers, lost = _headers_of([job for _, job in jobs])
    return [Recording(name, job, header) for (name, job), header in zip(jobs, headers, strict=True)], lost


def _with_parts_joined(recordings: Sequence[Recording]) -> Iterator[tuple[str, Job]]:
    for folder, group in itertools.groupby(recordings, lambda recording: recording.job.found.part_of):
        files = list(group)
        if folder is None or not are_parts(files):
            yield from ((file.name, file.job) for file in files)
            continue
        job = files[0].job
        found = names.Found(folder, [file.path for file in files])
        index = job.index.parent / keeping.index_name(job.files, found)
        name = files[0].name.rpartition("/")[0] or folder.rpartition("/")[2]
        yield name, dataclasses.replace(job, found=found, index=index)


def _jobs_at(
    roots: Sequence[Location], share: float, shared_index: Location | None, pattern: Pattern | None
) -> list[tuple[str, Job]]:
    """Each recording's name and job. The name is its path from the folder that holds all of them."""
    jobs = []
    datasets = []
    for root in roots:
        files = files_at(root, share / len(roots))
        is_file = bool(names.ending_of(root.name)) and root.size() is not None
        found = [names.Found(root.path, [root.path])] if is_file else _recordings_in(files, root, pattern)
        files.add(path for recording in found for path in [*recording.files, *filter(None, [recording.metadata])])
        dataset = root.parent if found and found[0].path == root.path else root
        datasets.append(dataset.path.rstrip("/").split("/"))
        folder = keeping.index_folder(dataset, shared_index)
        if folder.is_within(root) and shared_index is None:
            _log.warning(
                "The cache folder lies in %s, so its index is not kept. Set GRAIN_ROBOT_CACHE elsewhere.", root
            )
            folder = keeping.temporary_folder()
        elif folder.is_within(root):
            raise DatasetError(f"The index would be written into the dataset, at {folder}. Choose another folder.")
        definitions = _OwnDefinitions(files)
        for recording in found:
            if files.is_ranged and names.ending_of(recording.files[0].rpartition("/")[2]) == "db3":
                raise DatasetError(
                    f"{recording.path} is SQLite, which needs a local path or a mount. Copy or mount it, or make "
                    "MCAP of it with `ros2 bag convert`."
                )
            whole = recording.part_of or recording.path
            index = folder / keeping.index_name(files, recording)
            own = definitions.beside(dataset.path, whole.rpartition("/")[0], whole)
            jobs.append(Job(files, recording, index, own))
    shared = itertools.takewhile(lambda level: len(set(level)) == 1, zip(*datasets, strict=False))
    above = "/".join(level[0] for level in shared)
    return [(job.found.path.removeprefix(f"{above}/"), job) for job in jobs]


def _recordings_in(files: Files, root: Location, pattern: Pattern | None) -> list[names.Found]:
    if pattern is not None:
        return [
            names.Found(path, [path], parts=parts)
            for path, parts in pattern.files_in(root.path, files.children, names.ending_of).items()
        ]

    def is_bag_metadata(path: str) -> bool:
        files.add([path])
        with files.opened(path) as file:
            return names.BAG_MARK in file.read(0, 4096)

    return names.recordings_in(root.path, files.children, is_bag_metadata)


class _OwnDefinitions:
    """The user's `<package>/msg/<Type>.msg` files, for bags that hold no definitions."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._by_folder: dict[str, dict[str, str]] = {}

    def beside(self, *folders: str) -> dict[str, str]:
        found = [texts for folder in dict.fromkeys(folders) if (texts := self._in(folder))]
        if len(found) == 1:
            return found[0]  # Thousands of recordings share it.
        return {name: text for texts in found for name, text in texts.items()}

    def _in(self, folder: str) -> dict[str, str]:
        if folder not in self._by_folder:
            self._by_folder[folder] = dict(self._read(folder))
        return self._by_folder[folder]

    def _read(self, folder: str) -> Iterator[tuple[str, str]]:
        for package in self._files.children(folder)[1]:
            try:
                file_names, _ = self._files.children(f"{folder}/{package}/msg")
            except PermissionError:  # It is some other folder that happens to lie beside the recordings.
                continue
            for name in file_names:
                if name.lower().endswith(".msg") and not name.startswith("."):
                    path = f"{folder}/{package}/msg/{name}"
                    self._files.add([path])
                    with self._files.opened(path) as file:
                        text = file.read(0, limits.DEFINITION_BYTES).decode(errors="replace")
                    yield f"{package}/msg/{name[:-4]}", text


def _header_of(job: Job) -> dict[str, Any] | None:
    """None if the index is not there, is damaged, or was made with other `.msg` files."""
    try:
        header = index_file.read_header(job.index)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    used = header["own_definitions"]
    return header if used is None or used == documents.digest(job.own_definitions) else None


def _headers_of(jobs: Sequence[Job]) -> tuple[list[dict[str, Any] | None], dict[str, str]]:
    """Builds the indexes that are missing. Also returns why any recording cannot be read, by its path."""
    headers = threads.results_of(_header_of, jobs, jobs[0].index.remote)
    missing = [number for number, header in enumerate(headers) if header is None]
    if not missing:
        return headers, {}
    lost = keeping.build_all([jobs[number] for number in missing], lambda job: _header_of(job) is not None)
    cache_folder.make_room()
    for number in missing:
        headers[number] = _header_of(jobs[number])
    return headers, lost
