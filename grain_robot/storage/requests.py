"""One bucket's connection: its credentials and region, and which failed requests are tried again."""

import asyncio
import concurrent.futures
import contextlib
import datetime
import functools
import http.client
import logging
import os
import random
import re
import resource
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ClassVar, TypeVar

from grain_robot import threads
from grain_robot.errors import ConfigError, import_extra
from grain_robot.storage import failures
from grain_robot.storage.credentials import CredentialsError, GoogleCredentials, credentials_for

T = TypeVar("T")
_log = logging.getLogger("grain_robot")
_DEFAULT_RETRY_SECONDS = 120
_FIRST_WAIT = 0.05
_LONGEST_WAIT = 5.0
_QUIET_SECONDS = 5.0
_LOOK_SECONDS = 0.2
_SILENT_SECONDS = 30  # A connection that sends nothing for this long is given up, and the request tried again.
_SEARCH_SECONDS = 1  # After this long without credentials, a read sees whether the bucket is public.
# obstore's RetryConfig cannot keep our promises for a whole request. It does not retry a listing that is cut, nor S3's
# RequestTimeout; it waits out a 501, and overshoots its bound; and its last error does not say that it was an outage.
_NO_RETRIES = {"max_retries": 0}
_PART_RETRIES = {"max_retries": 4}  # But only it can send one part of an upload again, instead of the whole file.
# obstore drops these settings of the environment when it is given any, so we hand them over ourselves.
_CLIENT_OPTIONS = (
    "allow_http allow_invalid_certificates connect_timeout default_content_type http1_only http2_keep_alive_interval "
    "http2_keep_alive_timeout http2_keep_alive_while_idle http2_only pool_idle_timeout pool_max_idle_per_host "
    "proxy_url proxy_ca_certificate proxy_excludes randomize_addresses read_timeout timeout user_agent"
)
_jitter = random.SystemRandom()  # The module's own generator is the user's, who may have seeded it.
_process: int | None = None  # The id of the process in which requests were first made.


class OutageError(OSError):
    """A request kept failing for as long as it may be tried."""


def is_outage(error: BaseException | None) -> bool:
    """Whether an error is an `OutageError`, or has one in its chain of causes."""
    return error is not None and (isinstance(error, OutageError) or is_outage(getattr(error, "cause", error.__cause__)))


def retry_seconds() -> float:
    text = os.environ.get("GRAIN_ROBOT_RETRY_SECONDS", "").strip() or str(_DEFAULT_RETRY_SECONDS)
    if not re.fullmatch(r"\d{1,9}(\.\d*)?", text):
        raise ConfigError(f"GRAIN_ROBOT_RETRY_SECONDS must be a number of seconds, not {text!r}.")
    return float(text)


class Retries:
    """How long one request to a bucket or to the Hub waits after each failure, and when it gives up."""

    _warned_at: ClassVar[dict[str, float]] = {}  # By service, so that a thousand failing requests give one warning.

    def __init__(self, service: str, seconds: float) -> None:
        self._service = service
        self._seconds = seconds
        self._first_failure: float | None = None
        self._wait = _FIRST_WAIT

    def wait_after(self, cause: str, took: float, asked_to_wait: float = 0) -> float:
        """The seconds to wait after an attempt that took so long and failed. Past the bound, raises an OutageError."""
        now = time.monotonic()
        if self._first_failure is None:  # The time that a long transfer ran well does not count against it.
            self._first_failure = now - min(took, _silence(self._seconds))
        failing_for = now - self._first_failure
        if failing_for + asked_to_wait >= self._seconds:
            raise OutageError(
                f"requests failed for {failing_for:.0f} s ({cause}); GRAIN_ROBOT_RETRY_SECONDS sets how long to try"
            )
        warned_at = self._warned_at.get(self._service, -float("inf"))
        if failing_for + asked_to_wait > _QUIET_SECONDS and now > warned_at + _SILENT_SECONDS:
            self._warned_at[self._service] = now
            _log.warning(
                "Requests to %s are failing, and will be tried for %g s: %s", self._service, self._seconds, cause
            )
        wait = _jitter.uniform(self._wait / 2, self._wait)  # Random waits keep hosts from all coming back at once.
        self._wait = min(2 * self._wait, _LONGEST_WAIT)
        return min(asked_to_wait + wait, self._seconds - failing_for)


def _silence(retry_bound: float) -> float:
    return min(max(retry_bound, 5), _SILENT_SECONDS)


@functools.cache
def _loop() -> tuple[asyncio.AbstractEventLoop, asyncio.Semaphore]:
    """The process's loop for requests, and the bound on those in flight, each of which holds a socket."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="grain_robot-requests", daemon=True).start()
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    spare = 1024 if descriptors == resource.RLIM_INFINITY else descriptors // 2
    return loop, asyncio.Semaphore(min(64 * threads.usable_cores(), spare, 1024))


def wait_for(requests: Coroutine[Any, Any, T]) -> T:
    future = asyncio.run_coroutine_threadsafe(requests, _loop()[0])
    try:
        while not concurrent.futures.wait([future], _LOOK_SECONDS).done:
            threads.raise_if_closed()
        return future.result()
    finally:
        future.cancel()  # This stops the retries after the pool has closed, or after Ctrl-C.


def connection_to(scheme: str, bucket: str) -> "Connection":
    global _process
    if _process not in (None, os.getpid()):
        raise ConfigError(
            f"{scheme}://{bucket} cannot be read in a forked process whose parent has used a bucket: the threads that "
            'make requests do not survive a fork. Start processes with multiprocessing\'s "spawn", or use num_workers.'
        )
    _process = os.getpid()
    prefixes = ("AWS_", "GOOGLE_", "NO_GCE_CHECK")
    environment = tuple((name, os.environ[name]) for name in os.environ if name.startswith(prefixes))
    return _connection(scheme, bucket, environment, retry_seconds())


class Connection:
    """Reads fall back to unsigned requests, for this bucket alone, so a public bucket needs no credentials."""

    def __init__(self, scheme: str, bucket: str, environment: tuple[tuple[str, str], ...], seconds: float) -> None:
        self._module = import_extra("obstore.store", "s3" if scheme == "s3" else "gcs")
        self._scheme = scheme
        self._bucket = bucket
        self._environment = dict(environment)
        self._seconds = seconds
        self._credentials = credentials_for(scheme, self._environment)
        self._settings = self._credentials.settings() if self._credentials else {}
        self._stores: dict[tuple[bool, bool, str | None], Any] = {}
        self._region: str | None = None
        self._region_lock = asyncio.Lock()
        self._silence = _silence(seconds)
        self._signs_first = True
        self._has_signed = False

    def _store(self, is_signed: bool, is_write: bool) -> Any:
        kind = is_signed, is_write, self._region
        if kind not in self._stores:
            retries = _PART_RETRIES if is_write and self._seconds else _NO_RETRIES
            settings = self._settings | {"retry_config": retries, "client_options": self._client_options(is_write)}
            if self._region:
                settings["region"] = self._region
            if is_signed:
                settings["credential_provider"] = self._credentials
            else:
                settings["skip_signature"] = True
            if not is_signed and self._scheme == "gs":
                settings["bearer_token"] = "unused"  # With a token, obstore does not open the credentials file.
            store_type = self._module.S3Store if self._scheme == "s3" else self._module.GCSStore
            self._stores[kind] = store_type(self._bucket, **settings)
        return self._stores[kind]

    def _client_options(self, is_write: bool) -> dict[str, Any]:
        """A slow link may take any time over a download, as long as bytes keep coming."""
        silence = datetime.timedelta(seconds=self._silence)
        options: dict[str, Any] = {"timeout": "30min"} if is_write else {"timeout": "1day", "read_timeout": silence}
        addresses = [value for name, value in self._environment.items() if "ENDPOINT" in name or "BASE_URL" in name]
        addresses.append(self._settings.get("endpoint", ""))
        if any(address.startswith("http://") for address in addresses):
            options["allow_http"] = True
        prefix = "AWS_" if self._scheme == "s3" else "GOOGLE_"
        own = {name: self._environment.get(prefix + name.upper()) for name in _CLIENT_OPTIONS.split()}
        return options | {name: value for name, value in own.items() if value is not None}

    async def request(self, send: Callable[[Any], Awaitable[T]], is_write: bool = False) -> T:
        """Awaits `send(store)`, and tries again after failures that may be temporary. It raises an OSError."""
        retries = Retries(f"{self._scheme}://{self._bucket}", self._seconds)
        while True:
            try:
                async with _loop()[1]:
                    began = time.monotonic()
                    region = self._region
                    return await self._authorised(send, is_write)
            except FileNotFoundError as error:
                raise FileNotFoundError(failures.text_of(error)) from error
            except OSError:
                raise
            except Exception as error:
                if self._scheme == "s3" and (url := failures.misplaced_url(error)):
                    if await self._found_region(url, region, error):
                        continue
                elif not self._may_pass(error):
                    raise OSError(failures.text_of(error)) from error
                await asyncio.sleep(retries.wait_after(failures.text_of(error), time.monotonic() - began))

    async def _authorised(self, send: Callable[[Any], Awaitable[T]], is_write: bool) -> T:
        if not is_write and await self._awaits_credentials():
            with contextlib.suppress(Exception):  # Whatever is wrong, the requests below will meet it too.
                return await self._sent(send, is_signed=False, is_write=False)
        refusals = {}
        for is_signed in [True] if is_write else [self._signs_first, not self._signs_first]:
            try:
                return await self._sent(send, is_signed, is_write)
            except Exception as error:
                lacks_credentials = isinstance(error, CredentialsError) and not self._has_signed
                if not lacks_credentials and not failures.is_refusal(error):
                    raise
                refusals[is_signed] = error
        cause = refusals[True]
        if self._may_pass(cause):
            raise cause
        advice = (self._credentials or GoogleCredentials).advice
        raise PermissionError(f"access is refused ({failures.text_of(cause)}). {advice}") from cause

    async def _awaits_credentials(self) -> bool:
        if self._credentials is None or not self._signs_first:
            return False
        return await self._credentials.take_longer_than(_SEARCH_SECONDS)

    async def _sent(self, send: Callable[[Any], Awaitable[T]], is_signed: bool, is_write: bool) -> T:
        if is_signed and self._credentials is not None:
            await self._credentials.ready()
        result = await send(self._store(is_signed, is_write))
        self._has_signed |= is_signed
        if not is_write:
            self._signs_first = is_signed
        return result

    def _may_pass(self, error: Exception) -> bool:
        if isinstance(error, CredentialsError):  # Those that have worked may fail for a while, for any reason.
            return error.may_pass or self._has_signed
        return failures.may_pass(error)

    async def _found_region(self, url: str, tried: str | None, error: Exception) -> bool:
        """Learns the region after a request to the wrong one. False if the bucket cannot be asked just now."""
        async with self._region_lock:
            if self._region != tried:  # Another request has learned it meanwhile.
                return True
            try:
                region = await asyncio.to_thread(_region_at, url, self._environment.get("AWS_PROXY_URL"), self._silence)
            except (OSError, http.client.HTTPException):
                return False
            if region in (None, tried):
                raise OSError(f"{failures.text_of(error)}. Set AWS_REGION to the bucket's region") from error
            self._region = region
            return True


_connection = functools.cache(Connection)


def _region_at(url: str, proxy: str | None, timeout: float) -> str | None:
    """S3 names a bucket's region in a header, which obstore does not show. An OSError is a failure that may pass."""
    proxies = urllib.request.ProxyHandler({"http": proxy, "https": proxy} if proxy else None)
    try:
        reply = urllib.request.build_opener(proxies).open(urllib.request.Request(url, method="HEAD"), timeout=timeout)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        region = reply.headers["x-amz-bucket-region"]
        if region is None and reply.status in failures.PASSING_STATUSES:
            raise OSError(reply.reason)
        return region
