import os
import pathlib
import shutil
import types

import hypothesis
import numpy as np
import pytest

from grain_robot.sample_data.arm import arm_episode
from grain_robot.sample_data.rlds import write_rlds
from grain_robot.storage import requests
from grain_robot.storage.hub import repository
from tests.hub import FakeHub
from tests.servers import FakeBucket
from tests.writers import hdf5, layouts, lerobot, minestudio, recordings, replay_buffer
from tests.writers.captions import write_co_training
from tests.writers.open_x import SCHEMAS, write_open_x
from tests.writers.robots import write_robots

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["SVT_LOG"] = "1"
os.environ["NO_GCE_CHECK"] = os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
for name in [name for name in os.environ if name.startswith(("GRAIN_ROBOT_", "HF_", "HUGGINGFACE_"))]:
    del os.environ[name]
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # The Hub's tests bring their own server.

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


def pytest_configure():
    import jax

    jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _no_automatic_cache():
    """With it, a test that reads a dataset in two ways would compare the first way's frames with themselves."""
    from grain_robot.loading import automatic_cache

    decide = automatic_cache._with_cache
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(automatic_cache, "_with_cache", lambda pipeline: pipeline)
        yield decide


@pytest.fixture
def automatic_cache(_no_automatic_cache, monkeypatch, tmp_path):
    """Lets frame_cache="auto" act as it does for users. Returns its folder, which does not exist yet."""
    from grain_robot.caches.frame_cache import automatic, disks

    monkeypatch.setattr("grain_robot.loading.automatic_cache._with_cache", _no_automatic_cache)
    monkeypatch.setenv("GRAIN_ROBOT_CACHE", str(tmp_path / "cache"))
    # The machine's temporary folder may be in memory, or nearly full.
    if disks.other_than_a_disk(tmp_path):
        monkeypatch.setattr(disks, "other_than_a_disk", lambda path: None)
    if automatic.AutomaticFolder(str(tmp_path), None).is_disk_full():
        monkeypatch.setattr(automatic, "_FULLEST_DISK", 1)
    return tmp_path / "cache/decoded-frames"


@pytest.fixture(scope="session")
def shared():
    """Datasets written by the original tools, with their loaders' outputs."""
    folder = pathlib.Path(__file__).parents[2] / "shared/data"
    if not folder.is_dir():
        pytest.skip("the reference and real datasets are not beside this clone, in ../shared/data")
    return folder


def bridge_like(episode):
    names = {
        "observation/image_0": "observation/wrist_image_left",
        "observation/state": "observation/joint_position",
        "action": "action_dict/joint_velocity",
        "language_instruction": "language_instruction",
    }
    steps = {f"steps/{new}": episode[f"steps/{old}"] for new, old in names.items()}
    return steps | {"steps/reward": np.arange(len(steps["steps/action"]), dtype=np.float32)}


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """One small dataset of each format. Tests that change one take a `copy`."""
    import grain_robot as gr

    root = tmp_path_factory.mktemp("data") / "robot données"
    episodes = [arm_episode(number, 5 + 7 * number % 30, (18, 32)) for number in range(12)]
    droid = write_rlds(root / "droid", "droid", {"train": [episodes[:4], episodes[4:10]], "val": [episodes[10:]]})
    gr.convert(droid, root / "store", num_workers=1)
    mined = {name: minestudio.episode(e, n) for e, (name, n) in enumerate({"B": 27, "a": 152, "c": 16}.items())}
    events = {
        "minecraft.mine:log": [("a", 100), ("a", 130), ("a", 133), ("a", 150)],
        "minecraft.use:door": [("a", 140)],
    }
    write_robots(root)
    write_co_training(root)
    layouts.lab(root / "lab", [9, 14, 6])
    for name in SCHEMAS:
        write_open_x(root / "open_x", name, [5, 6, 4], val=int(name == "bridge_dataset"))
    return types.SimpleNamespace(
        root=root,
        open_x=root / "open_x",
        droid=droid,
        bridge=write_rlds(root / "bridge", "bridge", {"train": [[bridge_like(each) for each in episodes * 2]]}),
        store=root / "store",
        pusht=replay_buffer.write_buffer(
            root / "pusht.zarr", replay_buffer.pusht_arrays([23, 6, 34, 19]), [23, 6, 34, 19]
        ),
        umi=replay_buffer.write_umi(root / "umi.zarr.zip", replay_buffer.umi_arrays([60, 1, 52]), [60, 1, 52]),
        two_arms=replay_buffer.write_umi(root / "two.zarr.zip", replay_buffer.umi_arrays([50], arms=2), [50]),
        minestudio=minestudio.write_store(root / "minestudio", mined, events=events),
        aloha=hdf5.write_aloha(root / "aloha", [9, 14, 6]),
        robomimic=hdf5.write_demos(root / "lift" / "image.hdf5", [7, 12, 5, 9], {"train": [3, 0, 1], "valid": [2]}),
        bags=recordings.write_arms(root / "bags"),
        lerobot=lerobot.write_lerobot(root / "lerobot", [13, 5, 20, 9, 16]),
    )


@pytest.fixture
def copy(tmp_path):
    def copied(path):
        target = tmp_path / path.name
        for file in [
            each for each in (path, *path.rglob("*")) if each.is_file()
        ]:  # Writable, whatever the original is.
            (target / file.relative_to(path)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target / file.relative_to(path))
        return target

    return copied


@pytest.fixture
def cli(capsys):
    """Runs a command, and returns its exit code and all that it printed."""
    from grain_robot.cli import main

    def run(*words):
        capsys.readouterr()
        code = main([str(word) for word in words])
        return types.SimpleNamespace(code=code, **capsys.readouterr()._asdict())

    return run


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """An empty Hub, and empty caches."""
    from huggingface_hub import constants, file_download

    with FakeHub() as server:
        settings = {"HF_ENDPOINT": server.endpoint, "HF_HUB_OFFLINE": "0", "HF_HOME": tmp_path / "hf"}
        settings |= dict.fromkeys(("https_proxy", "HTTPS_PROXY"), server.endpoint)  # No request can get any further.
        for name, value in (settings | {"GRAIN_ROBOT_CACHE": tmp_path / "cache"}).items():
            monkeypatch.setenv(name, str(value))
        # The library has read these when it was imported.
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
        files = server.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", files, raising=False)  # In older versions.
        repository._repository.cache_clear()
        requests.Retries._warned_at.clear()
        yield server


@pytest.fixture
def fake(monkeypatch, tmp_path):
    """An empty server that all addresses lead to, with none of this machine's credentials or cached files."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "CLOUDSDK_"))]:
        monkeypatch.delenv(name)
    requests.Retries._warned_at.clear()
    requests._connection.cache_clear()  # An earlier server may have had the same port.
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GRAIN_ROBOT_CACHE", str(tmp_path / "cache"))
    with FakeBucket() as server:
        for name, value in server.environment().items():
            monkeypatch.setenv(name, value)
        server.objects["robots/note"] = b"hello"
        yield server
