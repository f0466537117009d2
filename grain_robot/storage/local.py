"""Locations on a disk or mount."""

import contextlib
import fcntl
import hashlib
import logging
import os
import pathlib
import re
import shutil
import socket
import tempfile
import urllib.request
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from grain_robot.storage.location import Entry, Location, Range
from grain_robot.storage.stamps import Stamp

_log = logging.getLogger("grain_robot")
SCRATCH_PREFIX = ".grain_robot-scratch-"
_OWN_SCRATCH = f"{SCRATCH_PREFIX}{socket.gethostname()}~"


def looks_like_url(text: str) -> bool:
    """Whether the text names something that is not on this machine. pathlib leaves one slash of a URL's two."""
    if text.startswith("file://"):
        return False
    return bool(re.match(r"[a-z][a-z0-9+]+://|(s3|gs|hf):/", text, re.IGNORECASE))


def local_path(text: str) -> str:
    """The absolute path that a user means."""
    if text.startswith("file://"):
        text = urllib.request.url2pathname(text.removeprefix("file://"))
    return os.path.abspath(os.path.expanduser(text))


class Local(Location):
    remote = False

    def __fspath__(self) -> str:
        return self.path

    def size(self) -> int | None:
        return os.path.getsize(self.path) if os.path.isfile(self.path) else None

    def files(self) -> dict[str, Entry]:
        return {found.name: Stamp.of(found.path).entry for found in self._entries() if found.is_file()}

    def file_names(self) -> list[str]:
        return [found.name for found in self._entries() if found.is_file()]

    def entries(self, names: Sequence[str]) -> dict[str, Entry]:
        paths = {name: f"{self.path}/{name}" for name in names}
        return {name: Stamp.of(path).entry for name, path in paths.items() if os.path.isfile(path)}

    def folders(self) -> list[str]:
        return sorted(entry.name for entry in self._entries() if entry.is_dir())

    def _entries(self) -> list[os.DirEntry[str]]:
        return list(os.scandir(self.path)) if os.path.isdir(self.path) else []

    def digest(self) -> str:
        """Changes when this file, or any file below this folder, is written or moved."""
        root = os.path.realpath(self.path)
        files = [f"{folder}/{name}" for folder, _, names in os.walk(root) for name in names if name != ".DS_Store"]
        digest = hashlib.sha256()
        for file in sorted(files) or [root]:
            with contextlib.suppress(FileNotFoundError):
                stamp = Stamp.of(file)
                digest.update(repr((file, stamp.size, stamp.modified)).encode())
        return digest.hexdigest()[:16]

    def stream(self) -> BinaryIO:
        return open(self.path, "rb")

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes | OSError]:
        # No descriptor outlives the call. Opening costs a hundredth of a JPEG decode, and any number of shards then
        # reads at one speed under any limit on open files.
        results: list[bytes | OSError] = []
        opened = None
        descriptor = -1
        for name, offset, size in ranges:
            try:
                if name != opened:
                    if opened is not None:
                        opened = None
                        os.close(descriptor)
                    descriptor = os.open(f"{self.path}/{name}", os.O_RDONLY)
                    opened = name
                results.append(os.pread(descriptor, size, offset))
            except OSError as error:
                results.append(error)
        if opened is not None:
            os.close(descriptor)
        return results

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        os.makedirs(self.path, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=_OWN_SCRATCH, dir=self.path, ignore_cleanup_errors=True)

    def publish(self, finished: pathlib.Path) -> None:
        with finished.open("rb") as file:
            os.fsync(file.fileno())
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        os.replace(finished, self.path)

    def delete(self) -> None:
        if os.path.isdir(self.path):
            shutil.rmtree(self.path, ignore_errors=True)
        else:
            pathlib.Path(self.path).unlink(missing_ok=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes this folder and holds it against other processes. The lock ends with the process, however it ends."""
        os.makedirs(self.path, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                _log.warning("Waiting for another process that is writing %s.", self)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            except OSError:
                pass  # Some mounts have no locks. Writes are atomic, so the lock only saves work.
            else:
                # This host's scratch folders were left by killed processes. On NFS, another host's may still be in use.
                for name in self.folders():
                    if name.startswith(_OWN_SCRATCH):
                        (self / name).delete()
            yield
        finally:
            os.close(descriptor)
