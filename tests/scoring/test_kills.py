"""Kills `annotate` at random moments, and fills its disk."""

import os
import random
import resource
import signal
import subprocess
import sys

import pytest

import grain_robot as gr
from grain_robot.sources.annotations.manifest import digest_of
from tests.scoring.support import Model, assert_right, config
from tests.support import ROOT

ROUNDS = 5
DISK_FULL = 3
ENDINGS = {0, DISK_FULL, -signal.SIGKILL}


def attempt(folder, rng, hosts, host):
    """Runs in a fork. It dies at a random one of its calls of the system, or its files cannot grow past a size."""
    calls_left = rng.randrange(120)

    def count(frame, event, function):
        nonlocal calls_left
        if event == "c_return" and function.__name__ in (
            "write",
            "flush",
            "open",
            "mkdir",
            "fsync",
            "replace",
            "rmdir",
        ):
            calls_left -= 1
            if calls_left < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    if rng.random() < 0.35:
        resource.setrlimit(resource.RLIMIT_FSIZE, (rng.randrange(1500),) * 2)
    else:
        sys.setprofile(count)
    try:
        gr.annotate(config(batch_size=rng.randint(2, 5)), Model(), folder, host, hosts)
    except gr.DatasetError as error:
        return DISK_FULL if "File too large. Mend that and run this again" in str(error) else 1
    return 0


def run_until_finished(root):
    """Forks save importing everything for each attempt. It prints how each one ended."""
    assert gr.annotate and config()  # These import what the forks need.
    rng = random.Random(0)
    for number in range(ROUNDS):
        folder = f"{root}/{number}"
        while not os.path.exists(f"{folder}/finished.json"):
            with pytest.raises(gr.DatasetError, match=r"unfinished|missing|not a folder"):
                digest_of(folder)
            hosts = rng.randint(1, 3)
            for host in range(hosts):
                seed = rng.random()
                if not (child := os.fork()):
                    os._exit(attempt(folder, random.Random(seed), hosts, host))
                ending = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
                assert ending in ENDINGS
                print(ending, flush=True)


def test_whenever_it_is_killed_or_the_disk_is_full_it_ends_with_the_same_content(tmp_path):
    code = f"from tests.scoring.test_kills import run_until_finished; run_until_finished({str(tmp_path)!r})"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    assert set(map(int, done.stdout.split())) == ENDINGS
    gr.annotate(config(), Model(), tmp_path / "whole")
    for number in range(ROUNDS):
        assert_right(tmp_path / str(number))
        assert digest_of(tmp_path / str(number)) == digest_of(tmp_path / "whole")
