import os

import pytest

from grain_robot.storage import requests
from tests.servers import FakeBucket


@pytest.fixture
def fake(monkeypatch, tmp_path):
    """An empty server that all addresses lead to, with none of this machine's credentials or cached files."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    requests._connection.cache_clear()  # An earlier server may have had the same port.
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GRAIN_ROBOT_CACHE", str(tmp_path / "cache"))
    with FakeBucket() as server:
        for name, value in server.environment().items():
            monkeypatch.setenv(name, value)
        server.objects["robots/note"] = b"hello"
        yield server
