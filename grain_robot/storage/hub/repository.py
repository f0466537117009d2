"""One commit of a repository: which files it has, and a local copy of each when it is needed."""

import concurrent.futures as futures
import contextlib
import functools
import json
import logging
import pathlib
import threading
from collections.abc import Iterable

from grain_robot import threads
from grain_robot.errors import MALFORMED, ConfigError
from grain_robot.progress import progress_bar
from grain_robot.storage import documents
from grain_robot.storage.hub import client, copies
from grain_robot.storage.location import Entry
from grain_robot.storage.paths import cache_folder

_log = logging.getLogger("grain_robot")
_LISTINGS = "hub-v1"  # Raise this when a listing is stored in another way.
_DOWNLOADS_AT_ONCE = 8


class Repository:
    """Its methods raise OSErrors. Any thread may use it."""

    def __init__(self, repo_id: str, commit: str) -> None:
        self.repo_id, self.commit = repo_id, commit
        self._turns = threading.Semaphore(_DOWNLOADS_AT_ONCE)
        self.new_revisions: set[str] = set()  # Those that name this commit, and are not yet noted for offline use.
        self._has_access = False
        self._may_lack_files = False

    @functools.cached_property
    def files(self) -> dict[str, Entry]:
        """All files of the commit or, if the Hub cannot list them, those that are on this machine."""
        if (files := kept_listing(self.repo_id, self.commit)) is not None:
            return files
        try:
            files = client.list_files(self.repo_id, self.commit)
        except (client.UnreachableError, ConfigError):
            if not (files := self._files_here()):
                raise
            self._may_lack_files = True
            _log.warning(
                "The Hub cannot be asked which files %s has, so it is read from the %d on this machine. If their "
                "download was not finished, episodes may be missing.",
                self.repo_id,
                len(files),
            )
            return files
        with contextlib.suppress(OSError, ConfigError):
            (cache_folder() / _LISTINGS).write(_listing_name(self.repo_id, self.commit), json.dumps(files).encode())
        return files

    def forget_uncertain_listing(self) -> None:
        """Lets a new opening ask the Hub again, if it gave no listing to an earlier one."""
        if self._may_lack_files:
            self._may_lack_files = False
            vars(self).pop("files", None)

    def _files_here(self) -> dict[str, Entry]:
        return {
            file.relative_to(folder).as_posix(): Entry(file.stat().st_size, "")
            for folder in copies.snapshots(self.repo_id, self.commit)
            for file in folder.rglob("*")
            if file.is_file()
        }

    def find(self, name: str) -> pathlib.Path | None:
        return copies.find_file(self.repo_id, self.commit, name, self.files[name])

    def fetch(self, name: str) -> pathlib.Path:
        if name not in self.files:
            raise FileNotFoundError(name)
        file = self.find(name) or self._download(name)
        self._remember_revisions()
        return file

    def _remember_revisions(self) -> None:
        """Until some files are here, an offline run must still find the commit that a revision named before."""
        with contextlib.suppress(KeyError):  # The set is empty.
            while True:
                copies.remember(self.repo_id, self.new_revisions.pop(), self.commit)

    def _download(self, name: str, folder: pathlib.Path | None = None) -> pathlib.Path:
        with self._turns:
            threads.raise_if_closed()
            if not self._has_access:
                client.require_access(self.repo_id, self.commit, name)
                self._has_access = True
            return client.download(self.repo_id, self.commit, name, folder)

    def gather(self, names: Iterable[str], folder: pathlib.Path | None = None) -> pathlib.Path:
        """A folder that has all these files: the given one, or one that has them already, or that of the cache."""
        found = self._gathered(list(names), folder)
        self._remember_revisions()
        return found

    def _gathered(self, names: list[str], folder: pathlib.Path | None) -> pathlib.Path:
        folders = [folder] if folder else copies.snapshots(self.repo_id, self.commit)
        for each in folders:
            if all((each / name).is_file() for name in names):
                return each
        own = copies.lerobot_home() / self.repo_id
        if folder is None and all(self.find(name) == own / name for name in names):
            return own
        missing = [name for name in names if not (folders[0] / name).is_file()]
        with (
            progress_bar(f"Fetching {self.repo_id}", len(names), "file", len(names) - len(missing)) as bar,
            threads.Pool(_DOWNLOADS_AT_ONCE) as pool,
        ):
            for job in futures.as_completed([pool.submit(self._download, name, folder) for name in missing]):
                job.result()
                bar.update()
        return folders[0]


def _listing_name(repo_id: str, commit: str) -> str:
    return f"{documents.digest([client.endpoint(), repo_id, commit])}.json"


def kept_listing(repo_id: str, commit: str) -> dict[str, Entry] | None:
    """The listing that the Hub gave earlier, if any. A commit never changes, so workers and later runs reuse it."""
    with contextlib.suppress(OSError, ConfigError, *MALFORMED):
        kept = json.loads(pathlib.Path(cache_folder() / _LISTINGS / _listing_name(repo_id, commit)).read_bytes())
        return {path: Entry(*entry) for path, entry in kept.items()}
    return None


def repository(repo_id: str, commit: str) -> Repository:
    return _repository(repo_id, commit, (client.endpoint(), client.is_offline()))


@functools.lru_cache(256)
def _repository(repo_id: str, commit: str, settings: object) -> Repository:
    return Repository(repo_id, commit)


def commit_of(repo_id: str, revision: str | None) -> str:
    """The commit that a revision names now or, if the Hub cannot be asked, named at the last fetch.

    Without a revision, it is the one that lerobot would choose.
    """
    if revision is not None and copies.COMMIT.fullmatch(revision):
        return revision
    try:
        revision, commit = client.resolve(repo_id, copies.DEFAULT_REVISIONS if revision is None else [revision])
    except (client.UnreachableError, ConfigError):
        if (cached := copies.cached_commit(repo_id, revision)) is None:
            raise
        _log.info("The Hub was not asked, or gave no answer, so %s is read as it was last fetched.", repo_id)
        return cached
    repository(repo_id, commit).new_revisions.add(revision)
    return commit
