"""Where lerobot and `hf download` keep what they have fetched. Nothing here uses the network."""

import contextlib
import hashlib
import os
import pathlib
import re

from grain_robot.storage.location import Entry

REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
COMMIT = re.compile(r"[0-9a-f]{40}")
# lerobot reads the tag of its format's version. The branch `main` may hold a push that is not finished.
DEFAULT_REVISIONS = ("v3.0", "v2.1", "v2.0", "main")


def _setting(name: str, default: str | pathlib.Path) -> pathlib.Path:
    return pathlib.Path(os.environ.get(name) or default).expanduser().absolute()


def _home() -> pathlib.Path:
    return _setting("HF_HOME", _setting("XDG_CACHE_HOME", "~/.cache") / "huggingface")


def lerobot_home() -> pathlib.Path:
    return _setting("HF_LEROBOT_HOME", _home() / "lerobot")


def download_cache() -> pathlib.Path:
    return _setting("HF_HUB_CACHE", _setting("HUGGINGFACE_HUB_CACHE", _home() / "hub"))


def _caches(repo_id: str) -> list[pathlib.Path]:
    return [each / f"datasets--{repo_id.replace('/', '--')}" for each in (download_cache(), lerobot_home() / "hub")]


def snapshots(repo_id: str, commit: str) -> list[pathlib.Path]:
    """The folders that may hold files of a commit. Downloads go to the first."""
    return [cache / "snapshots" / commit for cache in _caches(repo_id)]


def cached_commit(repo_id: str, revision: str | None) -> str | None:
    """The commit that a revision was when it was last fetched, if any of its files are here."""
    for name in DEFAULT_REVISIONS if revision is None else [revision]:
        refs = [file for cache in _caches(repo_id) if (file := cache / "refs" / name).is_file()]
        newest_first = sorted(refs, key=os.path.getmtime, reverse=True)
        for commit in [name, *(file.read_text().strip() for file in newest_first)]:
            if COMMIT.fullmatch(commit) and any(each.is_dir() for each in snapshots(repo_id, commit)):
                return commit
    return None


def remember(repo_id: str, revision: str, commit: str) -> None:
    """Notes a revision's commit for offline use. huggingface_hub does not, because we ask it for files by commit."""
    file = _caches(repo_id)[0] / "refs" / revision
    with contextlib.suppress(OSError):  # The cache may be read-only.
        if not file.is_file() or file.read_text() != commit:
            file.parent.mkdir(parents=True, exist_ok=True)
            unfinished = file.with_name(f".{file.name}.{os.getpid()}")
            unfinished.write_text(commit)
            unfinished.replace(file)


def find_file(repo_id: str, commit: str, name: str, entry: Entry) -> pathlib.Path | None:
    """A copy of a commit's file. The entry's stamp is the file's hash on the Hub."""
    for folder in snapshots(repo_id, commit):
        if (folder / name).is_file():
            return folder / name
    folder = lerobot_home() / repo_id  # lerobot records here, and older versions download here.
    file, note = folder / name, folder / f".cache/huggingface/download/{name}.metadata"
    if not file.is_file() or file.stat().st_size != entry.size:
        return None
    if note.is_file() and note.stat().st_mtime >= file.stat().st_mtime and note.read_text().startswith(commit):
        return file
    # Large files are known by their SHA-256, and the others by Git's hash.
    start = hashlib.sha256() if len(entry.stamp) == 64 else hashlib.sha1(b"blob %d\0" % entry.size)
    with file.open("rb") as stream:
        return file if hashlib.file_digest(stream, lambda: start).hexdigest() == entry.stamp else None
