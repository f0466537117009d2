"""Makes our requests to the Hub through huggingface_hub, and turns its failures into messages for the user."""

import contextlib
import functools
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

from grain_robot.errors import describe, import_extra
from grain_robot.storage.hub import copies
from grain_robot.storage.location import Entry
from grain_robot.storage.requests import OutageError

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
_SECONDS = 30


class HubError(OSError):
    """The Hub has refused."""


class UnreachableError(OutageError):
    """The Hub is offline, silent or overloaded, so a copy on this machine may be read instead."""


def endpoint() -> str | None:
    return os.environ.get("HF_ENDPOINT", "").strip().rstrip("/") or None


def is_offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").strip().lower() in ("1", "on", "yes", "true")


@contextlib.contextmanager
def _asking(repo_id: str) -> Iterator[Any]:
    if is_offline():
        raise UnreachableError("it is not on this machine, and HF_HUB_OFFLINE is set. Unset that to fetch it")
    library = import_extra("huggingface_hub", "hub")
    try:
        yield library
    except Exception as error:  # Each version of the library has its own HTTP client, with its own errors.
        raise _in_words(repo_id, error) from error


def _in_words(repo_id: str, error: BaseException) -> OSError:
    while getattr(error, "response", None) is None and error.__cause__ is not None:
        error = error.__cause__
    reply: Any = getattr(error, "response", None)
    if reply is None:
        if isinstance(error, OSError) and error.filename:  # Such as a full disk.
            return HubError(f"it cannot be saved as {error.filename}: {describe(error)}")
        return UnreachableError(f"the Hub cannot be reached ({describe(error)}). Check the network and HF_ENDPOINT")
    code, status = reply.headers.get("X-Error-Code"), reply.status_code
    if code == "GatedRepo":
        return HubError(f"{repo_id} is gated. Accept its terms on its page on the Hub, and {_LOG_IN}")
    if code == "RevisionNotFound":
        return HubError(f"{repo_id} has no such revision. Give a branch, tag or commit after the @, or leave it out")
    if code == "EntryNotFound":
        return HubError(f"{repo_id} has no such file")
    if code == "RepoNotFound" or status in (401, 404):
        return HubError(
            f"the repository {repo_id} is not found on the Hub. Check its name. If it is private, {_LOG_IN}"
        )
    if status == 429:
        return UnreachableError(
            "the Hub's rate limit is reached (429). Wait five minutes and try again, as finished files are kept. "
            f"For a higher limit, {_LOG_IN}"
        )
    return (UnreachableError if status >= 500 else HubError)(f"the Hub answered with the status {status}")


def resolve(repo_id: str, revisions: Sequence[str]) -> tuple[str, str]:
    """The first of these revisions that exists, and its commit."""
    with _asking(repo_id) as library:
        # One request could list all revisions, but it takes no timeout, and so would wait for a silent Hub forever.
        info_of = functools.partial(library.HfApi(endpoint()).dataset_info, repo_id, timeout=_SECONDS)
        for revision in revisions[:-1]:
            with contextlib.suppress(library.errors.RevisionNotFoundError):
                return revision, info_of(revision=revision).sha
        return revisions[-1], info_of(revision=revisions[-1]).sha


def list_files(repo_id: str, commit: str) -> dict[str, Entry]:
    with _asking(repo_id) as library:
        found = library.HfApi(endpoint()).list_repo_tree(repo_id, recursive=True, revision=commit, repo_type="dataset")
        return {
            each.path: Entry(each.size, each.lfs.sha256 if each.lfs else each.blob_id)
            for each in found
            if hasattr(each, "size") and not {"", ".."}.intersection(each.path.split("/"))
        }


def require_access(repo_id: str, commit: str, name: str) -> None:
    """Fails at once where a download would wait and try again, such as under a rate limit."""
    with _asking(repo_id) as library:
        url = library.hf_hub_url(repo_id, name, repo_type="dataset", revision=commit, endpoint=endpoint())
        library.get_hf_file_metadata(url, timeout=_SECONDS)


def download(repo_id: str, commit: str, name: str, folder: pathlib.Path | None = None) -> pathlib.Path:
    """Fetches a file into the cache, or below a folder. It appears whole or not at all."""
    with _asking(repo_id) as library:
        places = {"cache_dir": copies.download_cache(), "local_dir": folder}
        return pathlib.Path(
            library.hf_hub_download(repo_id, name, repo_type="dataset", revision=commit, endpoint=endpoint(), **places)
        )
