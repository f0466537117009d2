import errno
import signal
import subprocess
import sys

import numpy as np
import pytest

import grain_robot as gr
from grain_robot.exporting.lerobot import plan
from grain_robot.storage.local import Local
from tests.exporting.support import Arrays, everything_of, export, files_in
from tests.support import ROOT
from tests.writers import pictures

KILLED = """
import os, signal, sys
import grain_robot as gr
from grain_robot.storage.local import Local

publish = Local.publish
def publish_or_die(self, finished):
    if self.path.endswith(".parquet"):
        os.kill(os.getpid(), signal.SIGKILL)
    publish(self, finished)
Local.publish = publish_or_die
gr.convert(sys.argv[1], sys.argv[2], format="lerobot", num_workers=1)
"""


def arrays(action=0.0, colour=0, **options):
    actions = np.arange(18.0)
    actions[5] += action
    return Arrays([9, 9], {"action": actions, "image": pictures.frames(colour, 18, (64, 64))}, **options)


def fill_the_disk(monkeypatch, after):
    """Lets this many files be published. Returns the list of their paths."""
    publish = Local.publish
    published = []

    def publish_or_fail(self, finished):
        if len(published) == after:
            raise OSError(errno.ENOSPC, "No space left on device")
        publish(self, finished)
        published.append(self.path)

    monkeypatch.setattr(Local, "publish", publish_or_fail)
    return published


def test_stopped_before_any_file_it_opens_as_no_dataset_and_goes_on_to_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_SMALLEST_SHARD", 1000)
    with monkeypatch.context() as patch:
        every_file = fill_the_disk(patch, None)
        export(arrays(), tmp_path / "whole")
    assert sum(path.endswith(".mp4") for path in every_file) == 2
    for count in range(len(every_file)):
        out = tmp_path / str(count)
        with monkeypatch.context() as patch, pytest.raises(gr.DatasetError, match="No space left"):
            fill_the_disk(patch, count)
            export(arrays(), out)
        with pytest.raises(gr.DatasetError, match="unfinished"):
            gr.open_source(out)
        with monkeypatch.context() as patch:
            rest = fill_the_disk(patch, None)
            export(arrays(), out)
        assert files_in(out) == files_in(tmp_path / "whole")
        assert count + len(rest) <= len(every_file) + 4  # Only the shard in hand, or `meta/`, is written again.


def test_it_goes_on_after_a_kill(data, tmp_path):
    out = tmp_path / "out"
    done = subprocess.run([sys.executable, "-c", KILLED, data.lerobot, out], capture_output=True)
    assert done.returncode == -signal.SIGKILL and not (out / "meta").exists()
    video = min(out.glob("videos/**/*.mp4"))
    written = video.stat().st_mtime_ns
    (out / ".DS_Store").touch()
    export(data.lerobot, out)
    export(data.lerobot, tmp_path / "whole")
    assert video.stat().st_mtime_ns == written
    assert files_in(out) == files_in(tmp_path / "whole") | {".DS_Store": b""}


@pytest.mark.parametrize("is_finished", [False, True])
def test_other_input_or_settings_are_refused(tmp_path, monkeypatch, is_finished):
    out = tmp_path / "out"
    if is_finished:
        export(arrays(), out)
    else:
        with monkeypatch.context() as patch, pytest.raises(gr.DatasetError):
            fill_the_disk(patch, 4)
            export(arrays(), out)
    before = files_in(out)
    others = [(source, {}) for source in (arrays(action=1), arrays(colour=1), arrays(fps=11))]
    settings = [{"task": "a"}, {"fields": ["image"]}, {"image_size": (16, 24)}, {"image_format": "png"}]
    for source, options in others + [(arrays(), options) for options in (*settings, {"format": "store"})]:
        with pytest.raises(gr.ConfigError, match="holds"):
            export(source, out, **options)
    assert files_in(out) == before
    export(arrays(), out)
    assert not is_finished or files_in(out) == before


def test_an_export_of_the_first_version_opens_and_is_known_as_finished(copy, caplog):
    root = copy(ROOT / "tests/stored/export_v1")
    before = files_in(root)
    source = Arrays([2, 1], {"action": np.array([[0.5, 1], [2, 3], [4, 5]], np.float32)})
    stored = export(source, root, task="fold")
    assert "already holds this conversion" in caplog.text and files_in(root) == before
    assert (everything_of(stored, "action") == source.arrays["action"]).all()
    assert everything_of(stored, "task").tolist() == ["fold"] * 3


def test_nothing_is_written_into_other_data(data, copy, tmp_path):
    root = copy(data.lerobot)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/todo.txt").write_text("keep")
    before = files_in(tmp_path)
    with pytest.raises(gr.ConfigError, match="already holds a dataset"):
        export(arrays(), root)
    with pytest.raises(gr.ConfigError, match="not empty"):
        export(arrays(), tmp_path / "notes")
    for format_ in ("store", "lerobot"):
        with pytest.raises(gr.ConfigError, match="lies in the dataset"):
            export(gr.configs.lerobot(root, episodes=[1]), root / "subset", format=format_)
    assert files_in(tmp_path) == before


def test_a_bucket_is_written_and_copied_from(data, fake, tmp_path):
    export(data.lerobot, tmp_path / "here")
    export(data.lerobot, "s3://robots/out")
    written = {name.removeprefix("robots/out/"): content for name, content in fake.objects.items() if "/out/" in name}
    assert written == files_in(tmp_path / "here")
    back = export("s3://robots/out", tmp_path / "back").episode(2)
    for name, values in gr.open_source(tmp_path / "here").episode(2).items():
        assert (back[name] == values).all()
