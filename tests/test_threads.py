import threading

import pytest

from grain_robot import threads


def test_idle_threads_help_with_one_job():
    together = threading.Barrier(3, timeout=30)
    with threads.Pool(3) as pool:
        pool.submit(threads.for_each, lambda _: together.wait(), range(3)).result()
    assert not together.broken


def test_nested_calls_finish_on_a_full_pool():
    done = []
    with threads.Pool(2) as pool:
        inner = lambda i: threads.for_each(done.append, range(10 * i, 10 * i + 10))  # noqa: E731
        for job in [pool.submit(threads.for_each, inner, range(4 * n, 4 * n + 4)) for n in range(3)]:
            job.result(timeout=30)
    assert sorted(done) == list(range(120))


def test_the_earliest_tasks_error_is_raised():
    later_failed = threading.Event()

    def work(task):
        if task == 0:
            later_failed.wait(30)
        later_failed.set()
        raise ValueError(task)

    with threads.Pool(2) as pool, pytest.raises(ValueError, match="0"):
        pool.submit(threads.for_each, work, range(2)).result()


@pytest.mark.parametrize(
    "files", [{"cpu.max": "50000 100000"}, {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}]
)
def test_a_containers_quota_limits_the_cores(tmp_path, files):
    unlimited = threads.usable_cores(tmp_path)
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu.max").write_text("max 100000")
    assert threads.usable_cores(tmp_path) == unlimited
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert threads.usable_cores(tmp_path) == 1
