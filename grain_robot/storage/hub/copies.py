"""Where lerobot and `hf download` keep what they have fetched. Nothing here uses the network."""

import contextlib
import hashlib
import os
import pathlib
import re
from types import ModuleType

from grain_robot.errors import import_extra
from grain_robot.storage.location import Entry

REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
COMMIT = re.compile(r"[0-9a-f]{40}")
_NOTES = ".cache/huggingface/download"  # In a folder into which huggingface_hub has downloaded, one for each file.


def library(module: str = "") -> ModuleType:
    return import_extra(f"huggingface_hub.{module}".rstrip("."), "hub")


def _setting(name: str, default: str | pathlib.Path) -> pathlib.Path:
    """huggingface_hub's constants are fixed when it is imported, and would miss what a program sets after that."""
    return pathlib.Path(os.path.expandvars(os.environ.get(name) or default)).expanduser().absolute()


def _home() -> pathlib.Path:
    return _setting("HF_HOME", _setting("XDG_CACHE_HOME", "~/.cache") / "huggingface")


def lerobot_home() -> pathlib.Path:
    return _setting("HF_LEROBOT_HOME", _home() / "lerobot")


def download_cache() -> pathlib.Path:
    return _setting("HF_HUB_CACHE", _setting("HUGGINGFACE_HUB_CACHE", _home() / "hub"))


def caches(repo_id: str) -> list[pathlib.Path]:
    """A repository's folders in the caches of huggingface_hub and of lerobot. Downloads go to the first."""
    name = library("file_download").repo_folder_name(repo_id=repo_id, repo_type="dataset")
    return [download_cache() / name, lerobot_home() / "hub" / name]


def snapshots(repo_id: str, commit: str) -> list[pathlib.Path]:
    """The folders that may hold files of a commit. The library has no call that names one before it is filled."""
    return [cache / "snapshots" / commit for cache in caches(repo_id)]


def fullest_snapshot(repo_id: str, commit: str) -> pathlib.Path:
    return max(snapshots(repo_id, commit), key=lambda folder: sum(len(files) for _, _, files in os.walk(folder)))


def cached_file(repo_id: str, commit: str, name: str) -> pathlib.Path | None:
    for cache in caches(repo_id):
        found = library().try_to_load_from_cache(repo_id, name, cache.parent, commit, "dataset")
        if isinstance(found, str):
            return pathlib.Path(found)
    return None


def cached_commit(repo_id: str, revision: str) -> str | None:
    """The commit that a revision was when it was last fetched, into either cache, if any of its files are here."""
    refs = [file for cache in caches(repo_id) if (file := cache / "refs" / revision).is_file()]
    for file in sorted(refs, key=os.path.getmtime, reverse=True):
        commit = file.read_text().strip()
        if COMMIT.fullmatch(commit) and any(folder.is_dir() for folder in snapshots(repo_id, commit)):
            return commit
    return None


def downloaded_commit(folder: pathlib.Path) -> str | None:
    """The commit that was last downloaded into an ordinary folder. A recording has none."""
    notes = list((folder / _NOTES).rglob("*.metadata"))
    return max(notes, key=os.path.getmtime).read_text().partition("\n")[0] if notes else None


def remember(repo_id: str, revision: str, commit: str) -> None:
    """Notes a revision's commit for offline use. huggingface_hub does not, because we ask it for files by commit."""
    file = caches(repo_id)[0] / "refs" / revision
    with contextlib.suppress(OSError):  # The cache may be read-only.
        if not file.is_file() or file.read_text() != commit:
            file.parent.mkdir(parents=True, exist_ok=True)
            unfinished = file.with_name(f".{file.name}.{os.getpid()}")
            unfinished.write_text(commit)
            unfinished.replace(file)


def find_file(repo_id: str, commit: str, name: str, entry: Entry) -> pathlib.Path | None:
    """A copy of a commit's file. The entry's tag is the file's hash on the Hub."""
    if cached := cached_file(repo_id, commit, name):
        return cached
    folder = lerobot_home() / repo_id  # lerobot records here, and older versions download here.
    file = folder / name
    note = folder / f"{_NOTES}/{name}.metadata"
    if not file.is_file() or file.stat().st_size != entry.size:
        return None
    if note.is_file() and note.stat().st_mtime >= file.stat().st_mtime and note.read_text().startswith(commit):
        return file
    # Large files are known by their SHA-256, and the others by Git's hash.
    start = hashlib.sha256() if len(entry.tag) == 64 else hashlib.sha1(b"blob %d\0" % entry.size)
    with file.open("rb") as stream:
        return file if hashlib.file_digest(stream, lambda: start).hexdigest() == entry.tag else None
