"""One commit of a repository: which files it has, and a local copy of each when it is needed."""

import concurrent.futures as futures
import contextlib
import functools
import pathlib
import threading
from collections.abc import Iterable

from grain_robot import threads
from grain_robot.errors import abridged
from grain_robot.progress import progress_bar
from grain_robot.storage.hub import client, copies, listings
from grain_robot.storage.location import Entry

_DOWNLOADS_AT_ONCE = 8


class Repository:
    """Its methods raise OSErrors. Any thread may use it."""

    def __init__(self, repo_id: str, commit: str) -> None:
        self.repo_id = repo_id
        self.commit = commit
        self._turns = threading.Semaphore(_DOWNLOADS_AT_ONCE)
        self.new_revisions: set[str] = set()  # Those that name this commit, and are not yet noted for offline use.
        self._has_access = False
        self._listings: dict[str, dict[str, Entry]] = {}  # By the path of the folder or file that was listed.
        self._uncertain: set[str] = set()  # The paths whose listings have only the files on this machine.

    @property
    def files(self) -> dict[str, Entry]:
        return self.files_within("")

    def files_within(self, path: str) -> dict[str, Entry]:
        """The file at a path or the files below it: all of them or, if nobody can list them, those on this machine."""
        return listings.within(self._covering(path), path)

    def entry(self, name: str) -> Entry | None:
        return self._covering(name).get(name)

    def _covering(self, path: str) -> dict[str, Entry]:
        listed_path = self._listed_path(path)
        files = None if listed_path is None else self._listings.get(listed_path)
        return self._list(path) if files is None else files

    def children(self, folder: str) -> client.Listing:
        """What is directly in a folder. Unlike `files_within`, this does not have the Hub list all that is below."""
        if self._listed_path(folder) is None:
            with contextlib.suppress(client.UnreachableError):
                return client.list_folder(self.repo_id, self.commit, folder, recursive=False)
        prefix = f"{folder}/".lstrip("/")
        files = {}
        folders = set()
        for name, entry in self.files_within(folder).items():
            child, slash, _ = name[len(prefix) :].partition("/")
            if slash:
                folders.add(prefix + child)
            elif child:
                files[name] = entry
        return client.Listing(files, sorted(folders))

    def has_file(self, name: str) -> bool:
        """As the Hub says, or has said."""
        if self._listed_path(name) is not None and not self.is_uncertain(name):
            return self.entry(name) is not None
        return name in client.list_folder(self.repo_id, self.commit, name.rpartition("/")[0], recursive=False).files

    def is_uncertain(self, path: str) -> bool:
        return self._listed_path(path) in self._uncertain

    def _listed_path(self, path: str) -> str | None:
        """The path whose listing covers this one, if that is in memory or on the disk."""
        for folder in listings.enclosing(path):
            if folder in self._listings:
                return folder
        if (kept := listings.kept(self.repo_id, self.commit, path)) is None:
            return None
        self._listings[kept[0]] = kept[1]
        return kept[0]

    def _list(self, path: str) -> dict[str, Entry]:
        try:
            files = listings.within(client.list_folder(self.repo_id, self.commit, path, recursive=True).files, path)
            if path and not files:  # It may be a file, which the Hub lists only with its folder.
                beside = client.list_folder(self.repo_id, self.commit, path.rpartition("/")[0], recursive=False)
                files = listings.within(beside.files, path)
            if files:
                listings.keep(self.repo_id, self.commit, path, files)
        except client.UnreachableError:
            if (all_files := listings.kept_by_library(self.repo_id, self.commit)) is not None:
                files = listings.within(all_files, path)
            elif files := listings.within(self._files_here(), path):
                self._uncertain.add(path)
            else:
                raise
        self._listings[path] = files
        return files

    def forget_uncertain_listing(self) -> None:
        """Lets a new opening ask the Hub again, if it gave no listing to an earlier one."""
        if self._uncertain:
            self._listings = {path: files for path, files in self._listings.items() if path not in self._uncertain}
            self._uncertain = set()

    def _files_here(self) -> dict[str, Entry]:
        return {
            file.relative_to(folder).as_posix(): Entry(file.stat().st_size, "")
            for folder in copies.snapshots(self.repo_id, self.commit)
            for file in folder.rglob("*")
            if file.is_file()
        }

    def find(self, name: str) -> pathlib.Path | None:
        if (entry := self.entry(name)) is None:
            raise FileNotFoundError(name)
        return copies.find_file(self.repo_id, self.commit, name, entry)

    def fetch(self, name: str) -> pathlib.Path:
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
        try:
            self._download_all(missing, len(names), folder)
        except client.UnreachableError as error:
            raise client.UnreachableError(f"{error}. The copy in {folders[0]} lacks {abridged(missing)}") from error
        return folders[0]

    def _download_all(self, missing: list[str], total: int, folder: pathlib.Path | None) -> None:
        with (
            progress_bar(f"Fetching {self.repo_id}", total, "file", total - len(missing)) as bar,
            threads.Pool(_DOWNLOADS_AT_ONCE) as pool,
        ):
            for job in futures.as_completed([pool.submit(self._download, name, folder) for name in missing]):
                job.result()
                bar.update()


def repository(repo_id: str, commit: str) -> Repository:
    return _repository(repo_id, commit, (client.endpoint(), client.is_offline()))


@functools.lru_cache(256)
def _repository(repo_id: str, commit: str, settings: object) -> Repository:
    return Repository(repo_id, commit)
