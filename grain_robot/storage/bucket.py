"""Locations in S3 and Google Cloud Storage, through obstore."""

import asyncio
import contextlib
import datetime
import functools
import io
import os
import pathlib
import resource
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from grain_robot import threads
from grain_robot.errors import import_extra
from grain_robot.storage.location import Entry, Location, Range

_RETRIES = {
    "max_retries": 8,
    "retry_timeout": datetime.timedelta(minutes=2),
    "backoff": {
        "init_backoff": datetime.timedelta(milliseconds=50),
        "max_backoff": datetime.timedelta(seconds=5),
        "base": 2,
    },
}
_STREAM_BYTES = 16 << 20


@functools.cache
def _client(scheme: str, bucket: str, _process: int, environment: tuple[tuple[str, str], ...]) -> Any:
    # obstore's threads only move bytes; left alone it would start one for each core.
    os.environ.setdefault("TOKIO_WORKER_THREADS", str(max(1, threads.usable_cores() // 8)))
    stores = import_extra("obstore.store", "s3" if scheme == "s3" else "gcs")
    if scheme == "gs":
        return stores.GCSStore(bucket, retry_config=_RETRIES)
    plain_http = any("ENDPOINT" in name and value.startswith("http://") for name, value in environment)
    return stores.S3Store(bucket, retry_config=_RETRIES, client_options={"allow_http": True} if plain_http else None)


@functools.cache
def _requests(_process: int) -> tuple[asyncio.AbstractEventLoop, asyncio.Semaphore]:
    """The process's loop for ranged reads, and the bound on those in flight, each of which holds a socket."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="grain_robot-requests", daemon=True).start()
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    spare = 1024 if descriptors == resource.RLIM_INFINITY else descriptors // 2
    return loop, asyncio.Semaphore(min(64 * threads.usable_cores(), spare, 1024))


def _as_os_error(error: Exception) -> OSError:
    return error if isinstance(error, OSError) else OSError(str(error).partition("\n\nDebug source")[0])


class Bucket(Location):
    remote = True

    @property
    def _key(self) -> str:
        return "/".join(self.path.split("/")[3:])

    @contextlib.contextmanager
    def _store(self) -> Iterator[Any]:
        scheme, _, bucket = self.path.split("/")[:3]
        environment = tuple((name, os.environ[name]) for name in os.environ if name.startswith(("AWS_", "GOOGLE_")))
        errors = import_extra("obstore.exceptions", "s3" if scheme == "s3:" else "gcs")
        try:
            yield _client(scheme[:-1], bucket, os.getpid(), environment)
        except errors.BaseError as error:
            raise _as_os_error(error) from error

    def size(self) -> int | None:
        try:
            with self._store() as store:
                return store.head(self._key)["size"]
        except FileNotFoundError:
            return None

    def files(self) -> dict[str, Entry]:
        return {
            entry["path"].rpartition("/")[2]: Entry(entry["size"], entry["e_tag"] or str(entry["last_modified"]))
            for entry in self._listing()["objects"]
            if entry["path"] != self._key  # The empty object that some tools leave for a folder.
        }

    def folders(self) -> list[str]:
        return sorted(prefix.rstrip("/").rpartition("/")[2] for prefix in self._listing()["common_prefixes"])

    def _listing(self) -> Any:
        with self._store() as store:
            return store.list_with_delimiter(self._key or None)

    def stream(self) -> BinaryIO:
        size = self.size()
        if size is None:
            raise FileNotFoundError(self.path)
        return io.BufferedReader(_Download(self, size), min(size + 1, _STREAM_BYTES))

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes | OSError]:
        loop, in_flight = _requests(os.getpid())
        prefix = f"{self._key}/".lstrip("/")
        results: list[bytes | OSError] = [b""] * len(ranges)
        waiting = ((number, *each) for number, each in enumerate(ranges) if each[2])
        failures: list[OSError] = []

        async def read(store: Any) -> None:
            for number, name, offset, size in waiting:
                try:
                    async with in_flight:
                        # A failure has used up its retries. Waiting for every other range to do so would be a hang.
                        if failures:
                            raise failures[0]
                        results[number] = bytes(await store.get_range_async(prefix + name, start=offset, length=size))
                except Exception as error:
                    results[number] = failure = _as_os_error(error)
                    failures.append(failure)

        async def read_all(store: Any) -> None:
            await asyncio.gather(*(read(store) for _ in range(min(len(ranges), 256))))

        with self._store() as store:
            asyncio.run_coroutine_threadsafe(read_all(store), loop).result()
        return results

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="grain_robot-")

    def publish(self, finished: pathlib.Path) -> None:
        with self._store() as store:
            store.put(self._key, finished)

    def delete(self) -> None:
        keys = [f"{self._key}/{name}" for name in self.files()] or [self._key]
        with contextlib.suppress(FileNotFoundError), self._store() as store:
            store.delete(keys)


class _Download(io.RawIOBase):
    """Reads an object in ranged requests, each retried by itself, so a slow reader never times a connection out."""

    def __init__(self, file: Bucket, size: int) -> None:
        self._file, self._size, self._position = file, size, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._position, _STREAM_BYTES)
        if count:
            with self._file._store() as store:
                data = memoryview(store.get_range(self._file._key, start=self._position, length=count))
            count = len(data)
            buffer[:count] = data
        self._position += count
        return count
