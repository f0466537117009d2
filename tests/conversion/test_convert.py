import contextlib
import errno
import os
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
from array_record.python.array_record_module import ArrayRecordReader

import grain_robot as gr
from grain_robot.conversion.convert import _claim
from grain_robot.conversion.job import plan_job
from grain_robot.conversion.shard import convert_shard
from grain_robot.formats.zarr.array import Array
from grain_robot.sample_data.arm import arm_episode
from grain_robot.storage.local import Local
from grain_robot.storage.paths import locate
from tests.support import Numbers, assert_same_source, difference, has_ended, take, wait_until
from tests.writers.lerobot import STILL, VIDEO
from tests.writers.replay_buffer import write_buffer


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def codecs(path):
    source = gr.open_source(path)
    return {name: source._column_of(name).codec() for name, field in source.fields.items() if field.kind == "image"}


@pytest.mark.parametrize("name", ["droid", "store", "pusht", "umi", "minestudio", "lerobot"])
def test_every_format_converts_without_loss(data, tmp_path, name, capsys):
    gr.convert(getattr(data, name), tmp_path / "a new/folder")
    assert "Converting: 100%" in capsys.readouterr().err
    assert_same_source(gr.open_source(tmp_path / "a new/folder", "all"), gr.open_source(getattr(data, name), "all"))


def test_shards_are_array_record_files_of_the_untouched_images(data):
    records = ArrayRecordReader(str(data.store / "val-00002-of-00003.array_record")).read_all()
    episodes = [arm_episode(number, 5 + 7 * number % 30, (18, 32)) for number in (10, 11)]
    assert records == [
        file for episode in episodes for key in sorted(episode) if "image" in key for file in episode[key]
    ]


def test_rlds_is_read_once_and_not_indexed(data, tmp_path, monkeypatch):
    opened, stream = [], Local.stream
    monkeypatch.setattr(Local, "stream", lambda file: opened.append(file.name) or stream(file))
    monkeypatch.setenv("GRAIN_ROBOT_CACHE", str(tmp_path / "cache"))
    gr.convert(data.droid, tmp_path / "store", num_workers=1)
    assert sorted(name for name in opened if "tfrecord" in name) == sorted(
        file.name for file in data.droid.glob("*.tfrecord*")
    )
    assert not (tmp_path / "cache").exists()


def test_resizing_keeps_the_aspect_and_the_loader_pads(data, tmp_path):
    gr.convert(data.droid, tmp_path / "store", (16, 16), 1)
    assert gr.open_source(tmp_path / "store").fields["observation/wrist_image_left"].shape == (9, 16, 3)
    small, whole = (
        take(gr.configs.droid(path, image_size=(16, 16)), 1)["observation/image"]
        for path in (tmp_path / "store", data.droid)
    )
    assert difference(small, whole).mean() < 2 and not small[:, :3].any()


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("umi", {}, {"camera0_rgb": "jpegxl"}),
        ("umi", {"image_size": (8, 8)}, {"camera0_rgb": "png"}),
        ("umi", {"image_format": "JPEG"}, {"camera0_rgb": "jpeg"}),
        ("minestudio", {"image_format": "jpeg"}, {"image": "jpeg"}),
        ("lerobot", {}, {VIDEO: "png", STILL: "png"}),
        ("lerobot", {"image_size": (32, 32)}, {VIDEO: "jpeg", STILL: "png"}),
    ],
)
def test_when_jpeg_is_used(data, tmp_path, name, arguments, expected):
    gr.convert(getattr(data, name), tmp_path / "store", num_workers=1, **arguments)
    assert codecs(tmp_path / "store") == expected
    config = gr.configs.chunks(tmp_path / "store", dict.fromkeys(expected, 0), image_size=arguments.get("image_size"))
    converted, config.path = take(config, 1), getattr(data, name)
    assert all(difference(converted[key], take(config, 1)[key]).mean() < 2 for key in expected)


def test_depth_and_masks_are_never_made_jpeg(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(4, 8, 8, 1))
    path = write_buffer(tmp_path / "x.zarr", {"depth": 99 * noise.astype("u2"), "mask": noise.astype("u1")}, [4])
    gr.convert(path, tmp_path / "store", image_format="jpeg")
    assert_same_source(gr.open_source(tmp_path / "store"), gr.open_source(path))


def test_depth_that_is_packed_into_three_bytes_is_never_made_jpeg(tmp_path):
    packed = np.random.default_rng(0).integers(256, size=(4, 16, 16, 3), dtype=np.uint8)
    arrays = {"wrist_Depth": packed, "depth_camera.rgb": packed}
    gr.EpisodeWriter(tmp_path / "added", image_format="jpeg").add(arrays)
    path = write_buffer(tmp_path / "x.zarr", arrays, [4])
    gr.convert(path, tmp_path / "converted", image_format="jpeg", num_workers=1)
    for store in ("added", "converted"):
        episode = gr.open_source(tmp_path / store).episode(0)
        assert np.array_equal(episode["wrist_Depth"], packed)
        assert not np.array_equal(episode["depth_camera.rgb"], packed)


def test_a_subset_of_fields(data, tmp_path):
    gr.convert(data.droid, tmp_path / "store", num_workers=1, fields=["action_dict", "language_instruction"])
    assert len(gr.open_source(tmp_path / "store").fields) == 4
    with pytest.raises(gr.ConfigError, match="Did you mean 'language_instruction'"):
        gr.convert(data.droid, tmp_path / "other", fields=["language_instuction"])
    assert not (tmp_path / "other").exists()


def test_it_never_overwrites(data, copy, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine.txt").write_text("mine")
    store, droid = copy(data.store), copy(data.droid)
    assert _claim(plan_job(data.pusht, locate(tmp_path / "begun"), None, None, None))
    before = contents(tmp_path)
    for target in ("notes", "notes/mine.txt", store, "begun", droid, droid / "inside"):
        with pytest.raises(gr.Error):
            gr.convert(droid, tmp_path / target, (8, 8), 1)
    gr.convert(data.droid, store)  # The very same conversion has nothing left to do.
    assert contents(tmp_path) == before


_SCRIPT = """
import os, sys, time
import numpy as np
import grain_robot as gr

HOLD = sys.argv[2]

class Slow(gr.sources.EpisodeSource):
    def read(self, field, rows):
        print("a source may print")
        while len(rows) == 300 and rows[0] >= 600 and os.path.exists(HOLD):
            time.sleep(0.05)
        return np.broadcast_to(rows.astype("u1")[:, None, None, None], (len(rows), 100, 100, 3))

gr.convert(Slow({"image": gr.sources.Field((100, 100, 3), "u1", "image")}, [300] * 4), sys.argv[1], num_workers=2)
"""


def test_a_script_without_a_guard_is_killed_and_keeps_its_finished_shards(tmp_path):
    (tmp_path / "script.py").write_text(_SCRIPT)
    (tmp_path / "hold").touch()
    store = tmp_path / "store"
    command = [sys.executable, tmp_path / "script.py", store, tmp_path / "hold"]
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: len(list(store.glob("unfinished/*.json"))) == 2)
            workers = psutil.Process(process.pid).children()
        finally:
            process.kill()
    wait_until(lambda: len(workers) == 2 and all(map(has_ended, workers)))
    with pytest.raises(gr.DatasetError, match="unfinished conversion"):
        gr.open_source(store)
    finished = {file: file.stat().st_mtime_ns for file in store.glob("*.array_record")}
    (tmp_path / "hold").unlink()
    subprocess.run(command, check=True)
    assert len(finished) == 2 and all(file.stat().st_mtime_ns == time for file, time in finished.items())
    assert len(os.listdir(store)) == 6
    assert (gr.open_source(store).read("image", np.arange(1200))[:, 0, 0, 0] == np.arange(1200) % 256).all()


@pytest.mark.parametrize("name", ["droid", "pusht", "umi", "minestudio", "lerobot", "store"])
def test_a_full_disk_is_named_and_the_run_can_be_finished(data, tmp_path, name):
    script = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (5000, 5000)); import grain_robot.cli as c; c.run()"
    failed = subprocess.run(
        [sys.executable, "-B", "-c", script, "convert", getattr(data, name), tmp_path / "store"],
        capture_output=True,
        text=True,
    )
    assert (
        failed.returncode == 1
        and f"error: Cannot write {tmp_path}/store" in failed.stderr
        and "Traceback" not in failed.stderr
    )
    with pytest.raises(gr.DatasetError, match="unfinished"):
        gr.open_source(tmp_path / "store")
    gr.convert(getattr(data, name), tmp_path / "store", num_workers=1)
    assert len(gr.open_source(tmp_path / "store")) == len(gr.open_source(getattr(data, name)))


def test_a_damaged_input_is_named_by_a_worker(data, copy, tmp_path):
    root = copy(data.droid)
    os.truncate(root / "droid-val.tfrecord-00000-of-00001", 100)
    with pytest.raises(gr.DatasetError, match="droid-val.tfrecord-00000-of-00001.*cut short"):
        gr.convert(root, tmp_path / "store", num_workers=2)


def test_a_passing_fault_does_not_make_it_another_job(tmp_path, monkeypatch):
    path = write_buffer(tmp_path / "x.zarr", {"a": np.arange(1, 4)}, [3])
    chunk_bytes, faults = Array.chunk_bytes, [OSError(errno.EIO, "Input/output error")]

    def falter(array, tile):
        if array.key == "data/a" and faults:
            raise faults.pop()
        return chunk_bytes(array, tile)

    monkeypatch.setattr(Array, "chunk_bytes", falter)
    with contextlib.suppress(gr.DamagedRowError):
        gr.convert(path, tmp_path / "store", num_workers=1)
    gr.convert(path, tmp_path / "store", num_workers=1)
    assert not faults and gr.open_source(tmp_path / "store").episode(0)["a"].tolist() == [1, 2, 3]


def test_a_task_that_runs_twice_at_once_or_late_does_no_harm(data, tmp_path):
    job = plan_job(data.droid, locate(tmp_path / "store"), None, None, None)
    _claim(job)
    tasks = [threading.Thread(target=convert_shard, args=(job, shard)) for shard in (0, 0, 1, 1, 1)]
    for action in (threading.Thread.start, threading.Thread.join):
        for task in tasks:
            action(task)
    gr.convert(data.droid, tmp_path / "store", num_workers=1)
    convert_shard(job, 2)
    assert contents(tmp_path / "store") == contents(data.store)


def test_beams_local_processes_write_the_same_bytes(data, tmp_path, cli):
    assert cli("convert", data.droid, tmp_path / "store", "--runner", "beam", "--direct_num_workers", "2").code == 0
    assert contents(tmp_path / "store") == contents(data.store)
    refused = cli("convert", data.droid, tmp_path / "other", "--runner", "beam", "--runner=NoSuchRunner")
    assert refused.code == 1 and "NoSuchRunner" in refused.err
    with pytest.raises(gr.ConfigError, match="runner 'beam'"):
        gr.convert(Numbers([3]), tmp_path / "third", beam_options=["--project=x"])


@pytest.mark.parametrize("change", ["text", "one number", "rate"])
def test_a_source_that_differs_in_anything_small_is_another_job(tmp_path, change):
    def source(text="old", number=0):
        values = np.zeros(2000)
        values[1] = number
        return Numbers([1000, 1000], note=["a"] * 1999 + [text], value=values)

    _claim(plan_job(gr.open_source(source(), stored_fps=10), locate(tmp_path), None, None, None))
    other = source("new" if change == "text" else "old", change == "one number")
    with pytest.raises(gr.ConfigError, match="unfinished conversion of other data"):
        gr.convert(other, tmp_path, num_workers=1, stored_fps=20 if change == "rate" else 10)
    gr.convert(source(), tmp_path, num_workers=1, stored_fps=10)


def test_a_group_of_lerobots_fields_has_a_dot(data, tmp_path):
    gr.convert(data.lerobot, tmp_path, num_workers=1, fields=["observation"])
    expected = [name for name in gr.open_source(data.lerobot).fields if name.startswith("observation.")]
    assert sorted(gr.open_source(tmp_path).fields) == sorted(expected) and len(expected) > 1
