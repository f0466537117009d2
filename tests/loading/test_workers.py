import os
import shutil
import subprocess
import sys

import psutil
import pytest

import grain_robot as gr
from grain_robot.loading import workers
from tests.support import ROOT, assert_same, has_ended, having, join, rows_config, wait_until


def test_workers_give_the_same_stream_state_and_errors_and_their_death_loses_nothing(data, tmp_path):
    def transform(batch):
        import jax

        if batch["origin"]["step"][0] == 3 and (tmp_path / "fail").exists():
            raise ValueError("from the transform")
        return {
            **batch,
            "pid": batch["valid"] * os.getpid(),
            "cpu_only": batch["valid"] * (jax.config.jax_platforms == "cpu"),
        }

    plain = having(gr.configs.droid(data.droid), batch_size=8, shuffle=False, num_epochs=1)
    expected, reference = list(gr.make_loader(plain)), iter(gr.make_loader(plain))
    first_failing = next(n for n, batch in enumerate(expected) if batch["origin"]["step"][0] == 3)
    (tmp_path / "fail").touch()
    with (
        pytest.MonkeyPatch.context() as patch,
        iter(gr.make_loader(having(plain, num_workers=2, transforms=(transform,)))) as it,
    ):
        patch.delenv("JAX_PLATFORMS")
        batches = [next(it) for _ in range(first_failing)]
        with pytest.raises(ValueError, match="from the transform"):
            next(it)
        (tmp_path / "fail").unlink()
        batches += [next(it), next(it)]
        pids = {int(batch["pid"][0]) for batch in batches[-2:]}
        assert len(pids - {os.getpid()}) == 2
        psutil.Process(pids.pop()).kill()
        with pytest.raises(gr.Error, match="worker process died"):
            for batch in it:
                batches.append(batch)
        reference.seek(len(batches))
        assert it.get_state() == reference.get_state()
        batches += list(it)
    rows = join(batches)
    assert rows.pop("cpu_only")[rows["valid"]].all()
    wait_until(
        lambda: (
            not any(
                psutil.pid_exists(pid) and not has_ended(psutil.Process(pid)) for pid in set(rows["pid"].tolist()) - {0}
            )
        )
    )
    del rows["pid"]
    assert_same(rows, join(expected))


_PARENT = """
import time, grain_robot as gr
from tests.support import Numbers, having
if __name__ == "__main__":
    config = having(gr.configs.chunks(Numbers([99]), {"image": 0}, image_size=(123, 117)), batch_size=29, num_workers=2)
    it = iter(gr.make_loader(config))
    next(it), next(it)
    print("running", flush=True)
    time.sleep(300)
"""


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="shared memory is not in /dev/shm here")
def test_a_killed_parent_leaves_no_worker_and_no_shared_memory():
    def segments():
        try:
            return [entry.name for entry in os.scandir("/dev/shm") if entry.stat().st_size == 29 * 123 * 117 * 3]
        except FileNotFoundError:
            return segments()

    with subprocess.Popen([sys.executable, "-c", _PARENT], stdout=subprocess.PIPE, cwd=ROOT) as parent:
        try:
            assert parent.stdout.readline() == b"running\n"
            wait_until(segments)
            children = psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()
    assert len(children) >= 2
    wait_until(lambda: all(map(has_ended, children)) and not segments(), 30)


def test_too_little_shared_memory_is_refused_by_the_size_after_transforms(monkeypatch, tmp_path):
    monkeypatch.setattr(workers, "_SHARED_MEMORY", str(tmp_path))
    monkeypatch.setattr(workers, "_BATCHES_A_WORKER", shutil.disk_usage(tmp_path).free // (32 * 4000))
    mixture = having(gr.configs.mix([rows_config([9]), rows_config([9])], [1, 1]), num_workers=1)
    gr.make_loader(having(mixture, transforms=gr.transforms.PadDimensions("row", 100)))  # 925 bytes a sample
    with pytest.raises(gr.ConfigError, match="shm-size"):
        gr.make_loader(having(mixture, transforms=gr.transforms.PadDimensions("row", 1000)))
