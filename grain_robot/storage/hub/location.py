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
from grain_robot.storage.hub import client, copies, listings, revisions
from grain_robot.storage.hub.repository import Repository, repository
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
        """This place in one commit. If the Hub cannot be reached, it may be lerobot's own folder of the dataset."""
        repo_id, revision, inside = self._parts
        try:
            commit, unused_tag = revisions.choose(repo_id, revision, inside)
        except (client.UnreachableError, ConfigError) as error:
            if revision is None and (folder := copies.lerobot_home() / repo_id / inside).exists():
                revisions.tell_of_copy(repo_id, str(folder), error)
                return Local(str(folder))
            raise
        repository(repo_id, commit).forget_uncertain_listing()
        pinned = Hub(f"hf://datasets/{repo_id}@{commit}/{inside}".rstrip("/"))
        pinned.size()  # This lists all that is below, so that nothing there needs a request of its own.
        pinned.earlier_url = unused_tag and f"hf://datasets/{repo_id}@{unused_tag}/{inside}".rstrip("/")
        return pinned

    @functools.cached_property
    def _repository(self) -> Repository:
        repo_id, revision, inside = self._parts
        return repository(repo_id, revisions.choose(repo_id, revision, inside).commit)

    def unlisted_copy(self) -> Local | None:
        """The copy of this place, if it is known only from the files on this machine."""
        repo_id, _, inside = self._parts
        if not self._repository.is_uncertain(inside):
            return None
        return Local(str(copies.fullest_snapshot(repo_id, self._repository.commit) / inside))

    def files_due_in_lerobots_folder(self) -> list[str] | None:
        """The files that a download of this place into lerobot's own folder has, if it is known. A recording has []."""
        repo_id, _, inside = self._parts
        commit = copies.downloaded_commit(copies.lerobot_home() / repo_id)
        if commit is None:
            return []
        files = listings.known(repo_id, commit, inside)
        return None if files is None else [name.removeprefix(f"{inside}/") for name in files]

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Hub, (self.path,)

    def tree(self) -> dict[str, Entry]:
        """Every file below this folder, by its path from here."""
        prefix = f"{self._parts[2]}/".lstrip("/")
        files = self._repository.files_within(self._parts[2])
        return {name[len(prefix) :]: entry for name, entry in files.items() if name.startswith(prefix)}

    def size(self) -> int | None:
        entry = self._repository.entry(self._parts[2])
        return None if entry is None else entry.size

    def files(self) -> dict[str, Entry]:
        files = self._repository.children(self._parts[2]).files
        return {name.rpartition("/")[2]: entry for name, entry in files.items()}

    def folders(self) -> list[str]:
        return sorted(name.rpartition("/")[2] for name in self._repository.children(self._parts[2]).folders)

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
            copy = Hub(path).fetched().path
            snapshot = Snapshot(share=0)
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
