"""One bucket's connection: its credentials and region, and which failed requests are tried again."""

import asyncio
import concurrent.futures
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
from typing import Any, TypeVar

from grain_robot import threads
from grain_robot.errors import ConfigError, import_extra

T = TypeVar("T")
_log = logging.getLogger("grain_robot")
_DEFAULT_RETRY_SECONDS = 120
_FIRST_WAIT, _LONGEST_WAIT, _QUIET_SECONDS = 0.05, 5.0, 5.0
_LOOK_SECONDS = 0.2
_SILENT_SECONDS = 30  # A connection that sends nothing for this long is given up, and the request tried again.
_NO_RETRIES = {"max_retries": 0}  # obstore's own waits do not grow, so its retries are over in a second.
_PART_RETRIES = {"max_retries": 4}  # But only they can send one part of an upload again, instead of the whole file.
_PASSING_STATUSES = {408, 429, *range(500, 600)} - {501, 505}
# obstore drops these settings of the environment when it is given any, so we hand them over ourselves.
_CLIENT_OPTIONS = (
    "allow_http allow_invalid_certificates connect_timeout default_content_type http1_only http2_keep_alive_interval "
    "http2_keep_alive_timeout http2_keep_alive_while_idle http2_only pool_idle_timeout pool_max_idle_per_host "
    "proxy_url proxy_ca_certificate proxy_excludes randomize_addresses read_timeout timeout user_agent"
)
_CREDENTIAL_VARIABLES = {
    "s3": ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_", "AWS_METADATA_ENDPOINT"),
    "gs": ("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_BEARER_TOKEN"),
}
_ADVICE = {
    "s3": "Credentials come from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or from the machine's role. Profiles in "
    '~/.aws are not read: for one, run eval "$(aws configure export-credentials --format env)" first',
    "gs": "Credentials come from a service account's key in GOOGLE_APPLICATION_CREDENTIALS, from `gcloud auth "
    "application-default login` without impersonation, or from the machine's own account. For any other kind, such as "
    "external_account, mount the bucket, or set GOOGLE_BEARER_TOKEN=$(gcloud auth print-access-token), "
    "which lasts an hour",
}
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
        # obstore's threads only move bytes; left alone it would start one for each core.
        os.environ.setdefault("TOKIO_WORKER_THREADS", str(max(1, threads.usable_cores() // 8)))
        self._module = import_extra("obstore.store", "s3" if scheme == "s3" else "gcs")
        self._scheme, self._bucket, self._environment, self._seconds = scheme, bucket, dict(environment), seconds
        self._stores: dict[tuple[bool, bool, str | None], Any] = {}
        self._region: str | None = None
        self._region_lock = asyncio.Lock()
        self._silence = min(max(seconds, 5), _SILENT_SECONDS)
        self._signs_first, self._has_signed = True, False
        self._warned_at = -float("inf")

    def _store(self, is_signed: bool, is_write: bool) -> Any:
        kind = is_signed, is_write, self._region
        if kind not in self._stores:
            if is_signed and self._has_no_credentials():
                raise PermissionError("no credentials are set")
            retries = _PART_RETRIES if is_write and self._seconds else _NO_RETRIES
            settings: dict[str, Any] = {"retry_config": retries, "client_options": self._client_options(is_write)}
            settings |= {} if is_signed else {"skip_signature": True}
            if self._scheme == "gs":  # With a token, even an unused one, obstore does not open the credentials file.
                self._stores[kind] = self._module.GCSStore(
                    self._bucket, **settings, **({} if is_signed else {"bearer_token": "unused"})
                )
            else:
                self._stores[kind] = self._module.S3Store(
                    self._bucket, **settings, **({"region": self._region} if self._region else {})
                )
        return self._stores[kind]

    def _has_no_credentials(self) -> bool:
        """Whether none are set, and the machine's own identity is switched off, as the clouds' own tools do it."""
        switch = "AWS_EC2_METADATA_DISABLED" if self._scheme == "s3" else "NO_GCE_CHECK"
        login = os.path.expanduser("~/.config/gcloud/application_default_credentials.json")
        is_set = any(name.startswith(_CREDENTIAL_VARIABLES[self._scheme]) for name in self._environment)
        return (
            self._environment.get(switch, "").lower() == "true"
            and not is_set
            and not (self._scheme == "gs" and os.path.exists(login))
        )

    def _client_options(self, is_write: bool) -> dict[str, Any]:
        """A slow link may take any time over a download, as long as bytes keep coming."""
        silence = datetime.timedelta(seconds=self._silence)
        options: dict[str, Any] = {"timeout": "30min"} if is_write else {"timeout": "1day", "read_timeout": silence}
        addresses = (value for name, value in self._environment.items() if "ENDPOINT" in name or "BASE_URL" in name)
        if any(address.startswith("http://") for address in addresses):
            options["allow_http"] = True
        prefix = "AWS_" if self._scheme == "s3" else "GOOGLE_"
        own = {name: self._environment.get(prefix + name.upper()) for name in _CLIENT_OPTIONS.split()}
        return options | {name: value for name, value in own.items() if value is not None}

    async def request(self, send: Callable[[Any], Awaitable[T]], is_write: bool = False) -> T:
        """Awaits `send(store)`, and tries again after failures that may be temporary. It raises an OSError."""
        first_failure, wait = None, _FIRST_WAIT
        while True:
            try:
                async with _loop()[1]:
                    began, region = time.monotonic(), self._region
                    return await self._authorised(send, is_write)
            except Exception as error:
                if self._is_misplaced(error):
                    if await self._found_region(error, region):
                        continue
                elif isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
                    raise
                elif not self._may_pass(error):
                    raise _as_os_error(error) from error
                if first_failure is None:  # The time that a long transfer ran well does not count against it.
                    first_failure = max(began, time.monotonic() - self._silence)
                await self._pause(error, time.monotonic() - first_failure, wait)
                wait = min(2 * wait, _LONGEST_WAIT)

    async def _pause(self, error: Exception, failing_for: float, wait: float) -> None:
        if failing_for >= self._seconds:
            raise OutageError(
                f"requests failed for {failing_for:.0f} s ({_text(error)}); "
                "GRAIN_ROBOT_RETRY_SECONDS sets how long to try"
            ) from error
        if failing_for > _QUIET_SECONDS and time.monotonic() > self._warned_at + _SILENT_SECONDS:
            self._warned_at = time.monotonic()
            _log.warning(
                "Requests to %s://%s are failing, and will be tried for %g s: %s",
                self._scheme,
                self._bucket,
                self._seconds,
                _text(error),
            )
        # Random waits keep hosts from all coming back at once.
        await asyncio.sleep(min(random.uniform(wait / 2, wait), self._seconds - failing_for))

    async def _authorised(self, send: Callable[[Any], Awaitable[T]], is_write: bool) -> T:
        refusals = {}
        for is_signed in [True] if is_write else [self._signs_first, not self._signs_first]:
            try:
                result = await send(self._store(is_signed, is_write))
            except Exception as error:
                if not self._is_refusal(error):
                    raise
                refusals[is_signed] = error
            else:
                self._has_signed |= is_signed
                self._signs_first = self._signs_first if is_write else is_signed
                return result
        cause = refusals[True]
        raise PermissionError(f"access is refused ({_text(cause)}). {_ADVICE[self._scheme]}") from cause

    def _is_refusal(self, error: Exception) -> bool:
        """Whether credentials are missing, unusable or not enough. Those that have worked may fail for a while."""
        text, status = _text(error), _status(error)
        if re.search(r"token request|/latest/api/token|/latest/meta-data/|/computeMetadata/", text):
            return not self._has_signed and status not in _PASSING_STATUSES
        return isinstance(error, PermissionError) or status in (401, 403) or "service account file" in text

    def _may_pass(self, error: Exception) -> bool:
        text, status = _text(error), _status(error)
        is_network = status is None and bool(re.search("HTTP error|error sending request|timed out", text))
        # S3 also sends these with a status of 200 or 400.
        is_busy = bool(re.search("<Code>(RequestTimeout|InternalError|SlowDown)</Code>", text))
        return not isinstance(error, OSError) and (is_network or is_busy or status in _PASSING_STATUSES)

    def _is_misplaced(self, error: Exception) -> bool:
        signs = "Received redirect|AuthorizationHeaderMalformed|IllegalLocationConstraint"
        return self._scheme == "s3" and not isinstance(error, OSError) and bool(re.search(signs, _text(error)))

    async def _found_region(self, error: Exception, tried: str | None) -> bool:
        """Learns the region after a request to the wrong one. False if the bucket cannot be asked just now."""
        async with self._region_lock:
            if self._region != tried:  # Another request has learned it meanwhile.
                return True
            address = re.search(r"Error performing \w+ (https?://\S+)", _text(error))
            try:
                region = await asyncio.to_thread(_region_at, address[1], self._silence) if address else None
            except (OSError, http.client.HTTPException):
                return False
            if region in (None, tried):
                raise OSError(f"{_text(error)}. Set AWS_REGION to the bucket's region") from error
            self._region = region
            return True


_connection = functools.cache(Connection)


def _region_at(address: str, timeout: float) -> str | None:
    """S3 names a bucket's region in a header, even of a refusal. Raises an OSError for a failure that may pass."""
    try:
        reply = urllib.request.urlopen(urllib.request.Request(address, method="HEAD"), timeout=timeout)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        region = reply.headers["x-amz-bucket-region"]
        if region is None and reply.status in _PASSING_STATUSES:
            raise OSError(reply.reason)
        return region


def _text(error: BaseException) -> str:
    return str(error).partition("\n\nDebug source")[0].strip()


def _status(error: Exception) -> int | None:
    found = re.search(r"status code: (\d{3})", _text(error))
    return int(found[1]) if found else None


def _as_os_error(error: Exception) -> OSError:
    return (FileNotFoundError if isinstance(error, FileNotFoundError) else OSError)(_text(error))
