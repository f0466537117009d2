"""Locations in S3 and Google Cloud Storage, through obstore."""

import asyncio
import contextlib
import functools
import io
import pathlib
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, BinaryIO, TypeVar

from grain_robot.storage import failures
from grain_robot.storage.location import Entry, Location, Range
from grain_robot.storage.ranges import Joining, coalesced
from grain_robot.storage.requests import Connection, OutageError, connection_to, wait_for

T = TypeVar("T")
_STREAM_BYTES = 16 << 20
_MOST_RANGES_AT_ONCE = 256


def _entry(found: dict[str, Any]) -> Entry:
    return Entry(found["size"], found["e_tag"] or str(found["last_modified"]))


async def _range(
    connection: Connection, key: str, offset: int, size: int, seen: set[Entry] | None = None
) -> memoryview:
    """Reads a range, and returns fewer bytes only if the object ends. After a short reply, it asks for the rest.

    The size and version of the object in each reply are added to `seen`.
    """
    data = memoryview(b"")
    while len(data) < size:
        send = functools.partial(_get_range, key, offset + len(data), size - len(data), seen)
        try:
            more = await connection.request(send)
        except OSError as error:
            if not failures.is_past_the_end(error):
                raise
            break
        if not len(more):
            break
        data = memoryview(b"".join([data, more]) if data else more)  # A whole reply is not copied.
    return data


async def _get_range(key: str, offset: int, size: int, seen: set[Entry] | None, store: Any) -> Any:
    if seen is None:
        return await store.get_range_async(key, start=offset, length=size)
    reply = await store.get_async(key, options={"range": (offset, offset + size)})
    seen.add(_entry(reply.meta))
    return await reply.bytes_async()


class Bucket(Location):
    remote = True

    @property
    def _key(self) -> str:
        return "/".join(self.path.split("/")[3:])

    @property
    def _connection(self) -> Connection:
        scheme, _, bucket = self.path.split("/")[:3]
        return connection_to(scheme[:-1], bucket)

    def _request(self, send: Callable[[Any], Awaitable[T]], is_write: bool = False) -> T:
        return wait_for(self._connection.request(send, is_write))

    def size(self) -> int | None:
        try:
            return self._request(lambda store: store.head_async(self._key))["size"]
        except FileNotFoundError:
            return None

    def files(self) -> dict[str, Entry]:
        return {
            entry["path"].rpartition("/")[2]: _entry(entry)
            for entry in self._listing()["objects"]
            if entry["path"] != self._key  # The empty object that some tools leave for a folder.
        }

    def entries(self, names: Sequence[str]) -> dict[str, Entry]:
        """Asks for each file by name if listing fails, as it does without that right or if a key has `//` in it."""
        try:
            return super().entries(names)
        except OutageError:
            raise
        except OSError as error:
            refusal = error
        connection = self._connection
        prefix = f"{self._key}/".lstrip("/")

        async def head(name: str) -> tuple[str, Entry] | None:
            try:
                return name, _entry(await connection.request(lambda store: store.head_async(prefix + name)))
            except (FileNotFoundError, PermissionError):  # Those who may not list are refused a missing file too.
                return None

        async def head_all() -> dict[str, Entry]:
            heads = [asyncio.create_task(head(name)) for name in names]
            try:
                return dict(filter(None, await asyncio.gather(*heads)))
            finally:
                for each in heads:  # After one has failed, the others would go on trying for nobody.
                    each.cancel()

        if found := wait_for(head_all()):
            return found
        raise refusal

    def folders(self) -> list[str]:
        return sorted(prefix.rstrip("/").rpartition("/")[2] for prefix in self._listing()["common_prefixes"])

    def tree(self) -> dict[str, Entry]:
        """Every file below this folder, by its path from here."""
        prefix = f"{self._key}/".lstrip("/")
        found = self._request(self._list_all)
        return {each["path"].removeprefix(prefix): _entry(each) for each in found if each["path"].startswith(prefix)}

    def _list_all(self, store: Any) -> Awaitable[list[dict[str, Any]]]:
        return store.list(self._key or None).collect_async()

    def _listing(self) -> Any:
        return self._request(lambda store: store.list_with_delimiter_async(self._key or None))

    def stream(self) -> BinaryIO:
        size = self.size()
        if size is None:
            raise FileNotFoundError(self.path)
        return io.BufferedReader(_Download(self, size), min(size + 1, _STREAM_BYTES))

    def read_ranges(
        self, ranges: Sequence[Range], join: Joining = coalesced, seen: dict[str, set[Entry]] | None = None
    ) -> list[bytes | OSError]:
        """`join` says which ranges share a request. `seen` gets, by file, the versions that were read."""
        requests = list(join(ranges))
        results: list[bytes | OSError] = [b""] * len(ranges)
        fetched = self._read_each([whole for whole, _ in requests], seen)
        for whole, numbers in reversed(requests):
            data = fetched.pop()  # Each reply is freed in turn, so that its memory can hold the next one's ranges.
            for number in numbers:
                start = ranges[number][1] - whole[1]
                size = ranges[number][2]
                results[number] = data if isinstance(data, OSError) else bytes(data[start : start + size])
        return results

    def _read_each(self, ranges: Sequence[Range], seen: dict[str, set[Entry]] | None) -> list[memoryview | OSError]:
        connection = self._connection
        prefix = f"{self._key}/".lstrip("/")
        results: list[memoryview | OSError] = [memoryview(b"")] * len(ranges)
        waiting = ((number, *each) for number, each in enumerate(ranges))
        outages: list[OutageError] = []

        async def read() -> None:
            for number, name, offset, size in waiting:
                if outages:  # Otherwise each further range would also be retried for the full time.
                    results[number] = outages[0]
                    continue
                try:
                    versions = None if seen is None else seen.setdefault(name, set())
                    results[number] = await _range(connection, prefix + name, offset, size, versions)
                except OSError as error:
                    results[number] = error
                    if isinstance(error, OutageError):
                        outages.append(error)

        async def read_all() -> None:
            await asyncio.gather(*(read() for _ in range(min(len(ranges), _MOST_RANGES_AT_ONCE))))

        wait_for(read_all())
        return results

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="grain_robot-")

    def publish(self, finished: pathlib.Path) -> None:
        self._request(lambda store: store.put_async(self._key, finished), is_write=True)

    def delete(self) -> None:
        keys = [f"{self._key}/{name}" for name in self.files()] or [self._key]
        with contextlib.suppress(FileNotFoundError):
            self._request(lambda store: store.delete_async(keys), is_write=True)


class _Download(io.RawIOBase):
    """Reads an object in ranged requests, each retried by itself, so a slow reader never times a connection out."""

    def __init__(self, file: Bucket, size: int) -> None:
        self._file = file
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._position, _STREAM_BYTES)
        data = wait_for(_range(self._file._connection, self._file._key, self._position, count))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
