"""The files of a dataset that is not on a disk, known from one listing of all of them."""

import collections
import fnmatch
import functools
import hashlib
from collections.abc import Iterable, Mapping

from grain_robot.storage.files import Files
from grain_robot.storage.location import Entry, Location


class ListedFiles(Files):
    waits = True

    def __init__(self, listing: Mapping[str, Entry]) -> None:
        """`listing` has whole paths."""
        self._listing = listing
        self._added: set[str] = set()

    def add(self, paths: Iterable[str]) -> None:
        self._added.update(path for path in paths if path in self._listing)

    def size(self, path: str) -> int | None:
        return self._listing[path].size if path in self._listing else None

    def entry(self, path: str) -> Entry:
        return self._listing[path]

    @functools.cached_property
    def _folders(self) -> dict[str, tuple[set[str], set[str]]]:
        folders: dict[str, tuple[set[str], set[str]]] = collections.defaultdict(lambda: (set(), set()))
        for path in self._listing:
            folder, _, name = path.rpartition("/")
            folders[folder][0].add(name)
        for folder in list(folders):
            while "/" in folder:
                folder, _, name = folder.rpartition("/")
                folders[folder][1].add(name)
        return dict(folders)

    def children(self, folder: str) -> tuple[list[str], list[str]]:
        files, folders = self._folders.get(folder, (set(), set()))
        return sorted(files - folders), sorted(folders)  # Some tools leave an empty object for each folder.

    def glob(self, root: Location, pattern: str) -> list[str]:
        found = [root.path]
        parts = [part for part in pattern.split("/") if part not in ("", ".")]
        for number, part in enumerate(parts, 1):
            below = []
            for folder in found:
                files, folders = self.children(folder)
                for name in folders if number < len(parts) else files:
                    is_hidden = name.startswith(".") and not part.startswith(".")
                    if not is_hidden and fnmatch.fnmatchcase(name, part):
                        below.append(f"{folder}/{name}")
            found = below
        return sorted(path.removeprefix(f"{root.path}/") for path in found)

    def digest(self, prefix: str = "") -> str:
        return self.digest_of(path for path in self._added if path.startswith(prefix))

    def digest_of(self, paths: Iterable[str]) -> str:
        entries = [(path, *self._listing[path]) for path in sorted(self._added.intersection(paths))]
        return hashlib.sha256(repr(entries).encode()).hexdigest()[:16]
