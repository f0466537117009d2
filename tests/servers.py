"""A loopback proxy that makes an S3 server slow or unreliable."""

import asyncio
import random
import threading

_BUSY = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


def bucket_environment(port):
    """Credentials are given, so that no client looks for a cloud's metadata service."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class Proxy:
    """Delays each GET by `delay` seconds, and fails a share of them: half with a 503, half by hanging up."""

    def __init__(self, target):
        self.delay, self.failure_rate = 0.0, 0.0
        self.received = self.failed = 0
        self._target, self._random, self._open = target, random.Random(0), set()

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        start = self._loop.create_server(lambda: _Client(self), "127.0.0.1", 0, backlog=1024)
        self._server = self._loop.run_until_complete(start)
        self.port = self._server.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        def stop():
            self._server.close()
            for transport in list(self._open):
                transport.abort()
            self._loop.call_later(0.05, self._loop.stop)

        self._loop.call_soon_threadsafe(stop)
        self._thread.join()
        self._loop.close()


class _Client(asyncio.Protocol):
    def __init__(self, proxy):
        self._proxy, self._upstream, self._early = proxy, None, []

    def connection_made(self, transport):
        self._transport = transport
        self._proxy._open.add(transport)
        self._connecting = self._proxy._loop.create_task(self._connect())

    async def _connect(self):
        proxy = self._proxy
        self._upstream, _ = await proxy._loop.create_connection(
            lambda: _Upstream(proxy, self._transport), "127.0.0.1", proxy._target
        )
        self._upstream.writelines(self._early)
        if self._transport.is_closing():
            self._upstream.close()

    def data_received(self, data):
        proxy, is_get = self._proxy, data.startswith(b"GET ")
        if is_get and proxy._random.random() < proxy.failure_rate:
            proxy.failed += 1
            self._transport.write(_BUSY if proxy.failed % 2 else b"")
            self._transport.close()
        elif is_get and proxy.delay:
            proxy._loop.call_later(proxy.delay, self._forward, data)
        else:
            self._forward(data)

    def _forward(self, data):
        if self._upstream is None:
            self._early.append(data)
        elif not self._upstream.is_closing():
            self._upstream.write(data)

    def connection_lost(self, _):
        self._proxy._open.discard(self._transport)
        if self._upstream is not None:
            self._upstream.close()


class _Upstream(asyncio.Protocol):
    def __init__(self, proxy, client):
        self._proxy, self._client = proxy, client

    def data_received(self, data):
        self._proxy.received += len(data)
        if not self._client.is_closing():
            self._client.write(data)

    def connection_lost(self, _):
        self._client.close()
