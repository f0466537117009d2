"""Locations on the Hub: `hf://datasets/owner/name[@revision][/folder]`. A file is fetched whole when it is read."""

import contextlib
import functools
import pathlib
import re
import tempfile
import urllib.parse
from collections.abc import Iterable, Sequence
from typing import BinaryIO, NoReturn

from grain_robot.errors import ConfigError
from grain_robot.storage import documents
from grain_robot.storage.files import OpenFile
from grain_robot.storage.hub import client, copies
from grain_robot.storage.hub.repository import Repository, commit_of, repository
from grain_robot.storage.listed import ListedFiles
from grain_robot.storage.local import Local
from grain_robot.storage.location import Entry, Location, Range
from grain_robot.storage.snapshot import Snapshot

# A revision's slashes are written as %2F, except in those that the Hub makes itself.
_URL = re.compile(
    rf"hf://datasets/({copies.REPO_ID.pattern})(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?", re.ASCII
)


class Hub(Location):
    remote = True

    @functools.cached_property
    def _parts(self) -> tuple[str, str | None, str]:
        """The repository, the revision, and the path in it."""
        found = _URL.fullmatch(self.path)
        if not found or ".." in urllib.parse.unquote(self.path).replace("@", "/").split("/"):
            raise ConfigError(f"Cannot read {self.path}: a dataset on the Hub is hf://datasets/owner/name[@revision].")
        return found[1], found[2] and urllib.parse.unquote(found[2]), found[3] or ""

    def pinned(self) -> Location:
        """This place in one commit. If the Hub cannot be asked, it may be lerobot's own folder of the dataset."""
        repo_id, revision, inside = self._parts
        try:
            commit = commit_of(repo_id, revision)
        except (client.UnreachableError, ConfigError):
            if revision is None and (folder := copies.lerobot_home() / repo_id / inside).exists():
                return Local(str(folder))
            raise
        repository(repo_id, commit).forget_uncertain_listing()
        return Hub(f"hf://datasets/{repo_id}@{commit}/{inside}".rstrip("/"))

    @functools.cached_property
    def _repository(self) -> Repository:
        repo_id, revision, _ = self._parts
        return repository(repo_id, commit_of(repo_id, revision))

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Hub, (self.path,)

    def tree(self) -> dict[str, Entry]:
        """Every file below this folder, by its path from here."""
        prefix = f"{self._parts[2]}/".lstrip("/")
        return {name[len(prefix) :]: each for name, each in self._repository.files.items() if name.startswith(prefix)}

    def size(self) -> int | None:
        entry = self._repository.files.get(self._parts[2])
        return None if entry is None else entry.size

    def files(self) -> dict[str, Entry]:
        return {name: entry for name, entry in self.tree().items() if "/" not in name}

    def folders(self) -> list[str]:
        return sorted({name.partition("/")[0] for name in self.tree() if "/" in name})

    def fetched(self) -> Local:
        """A copy of this file."""
        return Local(str(self._repository.fetch(self._parts[2])))

    def fetched_with(self, names: Sequence[str]) -> Local:
        """A copy of this folder that has at least these files."""
        inside = self._parts[2]
        return Local(str(self._repository.gather(f"{inside}/{name}".lstrip("/") for name in names) / inside))

    def is_fetched(self) -> bool:
        return self._repository.find(self._parts[2]) is not None

    def stream(self) -> BinaryIO:
        return self.fetched().stream()

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes | OSError]:
        @functools.cache
        def copy_of(name: str) -> Local | OSError:
            try:
                return (self / name).fetched()
            except OSError as error:
                return error

        found = [copy_of(name) for name, _, _ in ranges]
        return [
            copy if isinstance(copy, OSError) else copy.parent.read_ranges([(copy.name, offset, size)])[0]
            for copy, (_, offset, size) in zip(found, ranges, strict=True)
        ]

    def _refuse_to_write(self) -> NoReturn:
        raise ConfigError(f"Cannot write to {self.path}. Write to a local folder, and send that with `hf upload`.")

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        self._refuse_to_write()

    def publish(self, finished: pathlib.Path) -> None:
        self._refuse_to_write()

    def delete(self) -> None:
        self._refuse_to_write()


class HubFiles(ListedFiles):
    def __init__(self, root: Hub) -> None:
        super().__init__({f"{root.path}/{name}": entry for name, entry in root.tree().items()})
        self._copies: dict[str, tuple[str, Snapshot]] = {}

    def _copy(self, path: str) -> tuple[str, Snapshot]:
        if path not in self._copies:
            copy, snapshot = Hub(path).fetched().path, Snapshot(share=0)
            snapshot.add([copy])
            if snapshot.size(copy) != self.size(path):
                raise OSError(f"its copy has {snapshot.size(copy)} bytes, not {self.size(path)}. Delete {copy}")
            self._copies[path] = copy, snapshot
        return self._copies[path]

    def open(self, path: str) -> OpenFile:
        copy, snapshot = self._copy(path)
        return snapshot.open(copy)

    def on_disk(self, path: str) -> contextlib.AbstractContextManager[str]:
        return contextlib.nullcontext(self._copy(path)[0])

    def needs_download(self, path: str) -> bool:
        return path not in self._copies and not Hub(path).is_fetched()

    def digest_of(self, paths: Iterable[str]) -> str:
        """The paths are enough, as they name the commit. Hashes would be missing from a listing made offline."""
        return documents.digest(sorted(self._added.intersection(paths)))
