"""Against a real S3 server on loopback."""

import json
import logging
import os
import urllib.request

import pytest
from moto.server import ThreadedMotoServer

import grain_robot as gr
from grain_robot.storage.paths import locate
from tests.servers import Proxy, bucket_environment
from tests.support import Numbers, assert_same, assert_same_source, everything, having, take


@pytest.fixture(scope="module")
def server(data):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    port = moto.get_host_and_port()[1]
    urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{port}/robots", method="PUT")).close()
    with Proxy(port) as proxy, pytest.MonkeyPatch.context() as patch:
        for name, value in bucket_environment(proxy.port).items():
            patch.setenv(name, value)
        for folder in (data.droid, data.store):
            for file in folder.iterdir():
                (locate(f"s3://robots/my données/{folder.name}") / file.name).publish(file)
        for folder in (data.lerobot, data.pusht):
            for file in filter(os.path.isfile, folder.rglob("*")):
                (locate("s3://robots/more données") / str(file.relative_to(data.root))).publish(file)
        locate("s3://robots/aloha").write("episode_0.hdf5", b"")
        locate("s3://robots/minestudio/image/part-1").write("data.mdb", b"")
        yield proxy
    moto.stop()


@pytest.fixture
def proxy(server, monkeypatch, tmp_path):
    monkeypatch.setenv("GRAIN_ROBOT_CACHE", str(tmp_path / "cache"))
    server.failure_rate = server.failed = server.requests = 0
    return server


@pytest.mark.parametrize("form", ["droid", "store"])
@pytest.mark.parametrize("failure_rate", [0, 0.05])
def test_the_stream_equals_the_local_one(data, proxy, form, failure_rate):
    proxy.failure_rate = failure_rate
    remote, local = (having(gr.configs.droid(p), batch_size=8) for p in (f"s3://robots/my données/{form}/", data.droid))
    assert_same(take(remote, 4), take(local, 4))
    assert iter(gr.make_loader(remote)).get_state() == iter(gr.make_loader(local)).get_state()
    assert bool(proxy.failed) == bool(failure_rate)


@pytest.mark.parametrize("name", ["lerobot", "pusht"])
def test_lerobot_and_zarr_outlast_failed_requests(data, proxy, name):
    proxy.failure_rate, local = 0.1, getattr(data, name)
    assert_same_source(gr.open_source(f"s3://robots/more données/{local.name}"), gr.open_source(local))
    assert proxy.failed


def test_a_lasting_failure_names_the_url_and_moves_nothing(data, proxy, monkeypatch):
    monkeypatch.setenv("GRAIN_ROBOT_RETRY_SECONDS", "0.2")
    it = iter(gr.make_loader(having(gr.configs.droid("s3://robots/my données/store"), batch_size=2)))
    proxy.failure_rate = 1
    with pytest.raises(gr.DatasetError, match="s3://robots/my données/store/"):
        next(it)
    proxy.failure_rate = 0
    assert_same(next(it), take(having(gr.configs.droid(data.store), batch_size=2), 1))
    it.close()


def test_convert_from_and_to_a_bucket(data, proxy):
    gr.convert("s3://robots/my données/droid", "s3://robots/converted", num_workers=2, fields=["action_dict"])
    assert not locate("s3://robots/converted").folders()
    assert_same(
        gr.open_source("s3://robots/converted").episode(7),
        gr.open_source(data.droid).episode(
            7, [f"action_dict/{name}" for name in ("gripper_position", "joint_position", "joint_velocity")]
        ),
    )
    with pytest.raises(gr.ConfigError, match="not empty"):
        gr.convert(data.droid, "s3://robots/my données/droid")


def test_filter_files_and_statistics_take_urls(data, proxy):
    name = "--".join(map(gr.open_source(data.droid).episode_metadata(1).get, ("recording_folderpath", "file_path")))
    locate("s3://robots").write("ranges.json", json.dumps({name: [[2, 5]]}).encode())
    config = gr.configs.droid(data.droid, "s3://robots/ranges.json")
    assert everything(config)["origin/step"].tolist() == [2, 3, 4]
    stats = gr.compute_stats(config, ["actions"])
    gr.save_stats(stats, "s3://robots/assets")
    assert (gr.load_stats("s3://robots/assets/norm_stats.json")["actions"].std == stats["actions"].std).all()


def test_hosts_share_one_index(data, proxy, cli, monkeypatch, tmp_path):
    assert cli("index", "s3://robots/my données/droid", "--out", "s3://robots/indexes").code == 0
    monkeypatch.setenv("GRAIN_ROBOT_CACHE", str(tmp_path / "other host"))
    monkeypatch.setenv("GRAIN_ROBOT_INDEX", "s3://robots/indexes")
    remote = gr.open_source("s3://robots/my données/droid", "val")
    assert os.listdir(tmp_path / "other host") == ["tables"]
    monkeypatch.delenv("GRAIN_ROBOT_INDEX")
    assert_same_source(remote, gr.open_source(data.droid, "val"))


@pytest.mark.parametrize(("megabytes", "fetched_again"), [(1, True), (64, False)])
def test_tables_are_cached_under_a_cap(proxy, monkeypatch, tmp_path, megabytes, fetched_again):
    monkeypatch.setenv("GRAIN_ROBOT_DISK_CACHE_MB", str(megabytes))
    url, rows = f"s3://robots/numbers-{megabytes}", 200_000
    gr.convert(Numbers([rows]), url, fields=["row"])
    for _ in range(2):
        proxy.received = 0
        assert gr.open_source(url).episode(0)["row"].tolist() == list(range(rows))
    assert (proxy.received > 100_000) == fetched_again
    assert (
        sum(file.stat().st_blocks * 512 for file in (tmp_path / "cache/tables").iterdir()) <= (megabytes << 20) + 8192
    )


def test_what_cannot_be_opened_says_why(proxy):
    for name in ("aloha", "aloha/episode_0.hdf5", "minestudio"):
        with pytest.raises(gr.DatasetError, match=r"local path or a mount.*convert"):
            gr.open_source(f"s3://robots/{name}")
    with pytest.raises(gr.DatasetError, match="Did you mean s3://robots/my données/droid"):
        gr.open_source("s3://robots/my données")
    with pytest.raises(gr.DatasetError, match="s3://no-such-bucket/data"):
        gr.open_source("s3://no-such-bucket/data")
