"""Writers that race, are killed, or fill the disk."""

import concurrent.futures
import errno
import itertools
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import grain_robot as gr
from grain_robot.conversion.adding import Destination
from grain_robot.formats.opening import open_whole
from grain_robot.formats.store import log
from tests.support import ROOT
from tests.writers.rollouts import add_rollouts, assert_holds, contents_of, rollout

# Each round forks three writers, of which one has little room, and kills them. A writer notes each `add` that returns.
# In between, the store is read as a run would read it.
KILLING = """
import os, random, resource, signal, sys, time
import grain_robot as gr
from grain_robot.formats.opening import open_whole
from grain_robot.formats.store import log
from tests.writers.rollouts import assert_holds, rollout

log.RECORDS_A_FILE = 20_000
store, chance, seen, returned, full = sys.argv[1], random.Random(0), [], set(), 0

def write(first, room, notes):
    writer = gr.EpisodeWriter(store, fps=10)
    if room:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    for number in range(first, first + 12):
        try:
            writer.add(rollout(number), {"number": number})
            os.write(notes, b"%d\\n" % number)
        except gr.DatasetError as error:
            os.write(notes, b"full\\n" if "too large" in str(error) else f"{error}\\n".encode())

gr.EpisodeWriter(store + "-warm").add(rollout(0))
for turn in range(25):
    reading, notes = os.pipe()
    tables = os.path.join(store, log.TABLES)
    room = (os.path.getsize(tables) if os.path.exists(tables) else 0) + chance.randrange(1, 20_000)
    children = []
    for child in range(3):
        children.append(os.fork())
        if not children[-1]:
            try:
                write((turn * 3 + child) * 100, room if child == 0 else None, notes)
            finally:
                os._exit(0)
    os.close(notes)
    with open(reading) as stream:
        # So that a slow machine gets as far, the kills wait for some episodes, and at times for the disk to be full.
        lines, wanted = [], chance.randrange(4)
        while len(lines) - lines.count("full\\n") < wanted or (turn % 5 == 4 and "full\\n" not in lines):
            lines.append(stream.readline())
            assert lines[-1], lines
        if lines:
            during = open_whole(store)
        for child in chance.sample(children, 3):
            time.sleep(chance.random() * 0.004)
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        lines += stream.readlines()
    full += lines.count("full\\n")
    returned.update(int(line) for line in lines if line != "full\\n")
    gr.EpisodeWriter(store, fps=10)
    source = open_whole(store)
    numbers = source.metadata_column("number")
    assert numbers[: len(seen)] == seen and returned <= set(numbers) and len(set(numbers)) == len(numbers)
    assert_holds(source, numbers)
    if "during" in globals():
        assert_holds(during, numbers[: len(during.episode_lengths)])
    seen = numbers
assert len(returned) > 20 and full >= 5, (returned, full)
"""


def run(script, *given):
    done = subprocess.run([sys.executable, "-c", script, *given], cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def test_kills_and_a_full_disk_lose_no_episode_whose_add_returned_and_show_none_in_part(tmp_path):
    run(KILLING, tmp_path / "store")


class Killed(BaseException):
    pass


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), Killed()], ids=["full", "kill"])
@pytest.mark.parametrize("had", [[], [3]])
def test_a_failure_at_any_write_loses_only_the_episode_in_hand(tmp_path, monkeypatch, failure, had):
    write = os.pwrite
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # No power is cut here, and a busy disk is slow.
    for failing in itertools.count():
        root = tmp_path / str(failing)
        writer = add_rollouts(root, had)
        calls = itertools.count()

        def half_write(descriptor, data, offset, calls=calls, failing=failing):
            if next(calls) != failing:
                return write(descriptor, data, offset)
            write(descriptor, data[: len(data) // 2], offset)
            raise failure

        def failing_sync(descriptor, calls=calls, failing=failing):
            if next(calls) == failing:
                raise failure

        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", half_write)
            patch.setattr(os, "fsync", failing_sync)
            try:
                writer.add(rollout(4), {"number": 4})
                break
            except (gr.DatasetError, Killed):
                pass
        numbers = open_whole(root).metadata_column("number")
        assert numbers in (had, [*had, 4])
        writer.add(rollout(5), {"number": 5})
        assert_holds(gr.open_source(root), [*numbers, 5])
    assert failing > 10


def test_all_that_an_entry_names_is_on_the_disk_before_it_and_it_is_before_add_returns(tmp_path, monkeypatch):
    writer = gr.EpisodeWriter(tmp_path)
    write, sync = os.pwrite, os.fsync
    unsynced = set()
    named = set()

    def noting_write(descriptor, data, offset):
        inode = os.fstat(descriptor).st_ino
        if inode == (tmp_path / log.INDEX).stat().st_ino:
            assert not unsynced and set(tmp_path.glob("added.*")) <= named
        unsynced.add(inode)
        return write(descriptor, data, offset)

    def noting_sync(descriptor):
        sync(descriptor)
        unsynced.discard(os.fstat(descriptor).st_ino)
        if os.fstat(descriptor).st_ino == tmp_path.stat().st_ino:
            named.update(tmp_path.iterdir())

    monkeypatch.setattr(os, "pwrite", noting_write)
    monkeypatch.setattr(os, "fsync", noting_sync)
    for number in range(4):
        writer.add(rollout(number))
        assert not unsynced
    assert tmp_path / log.CHECKSUMS in named


def test_an_entry_that_a_power_cut_left_blank_is_no_episode(tmp_path):
    writer = add_rollouts(tmp_path, [0])
    with (tmp_path / log.INDEX).open("ab") as index:
        index.write(bytes(log.ENTRY.itemsize))
    assert_holds(gr.open_source(tmp_path), [0])
    writer.add(rollout(1), {"number": 1})
    assert_holds(gr.open_source(tmp_path), [0, 1])


@pytest.mark.parametrize("name", [log.TABLES, log.CHECKSUMS, log.records_name(0), log.INDEX])
def test_a_store_that_lacks_a_file_takes_no_more(tmp_path, name):
    writer = add_rollouts(tmp_path, range(3))
    (tmp_path / name).unlink()
    before = contents_of(tmp_path)
    with pytest.raises(gr.DatasetError, match="missing"):
        writer.add(rollout(3))
    assert contents_of(tmp_path) == before


def test_threads_share_a_writer_and_its_pickle(tmp_path):
    writer = gr.EpisodeWriter(tmp_path)
    writers = [writer, pickle.loads(pickle.dumps(writer))]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda number: writers[number % 2].add(rollout(number), {"number": number}), range(30)))
    numbers = gr.open_source(tmp_path).metadata_column("number")
    assert sorted(numbers) == list(range(30))
    assert_holds(gr.open_source(tmp_path), numbers)


def test_of_first_writers_with_other_rates_one_wins(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        openings = {fps: pool.submit(gr.EpisodeWriter, tmp_path / "store", fps) for fps in range(1, 7)}
    refused = [fps for fps, opening in openings.items() if isinstance(opening.exception(), gr.ConfigError)]
    assert set(openings) - set(refused) == {open_whole(tmp_path / "store").fps}


def test_a_first_episode_that_is_overtaken_is_checked_against_the_one_that_won(tmp_path, monkeypatch):
    add = Destination.add

    def overtaken(destination, episode):
        monkeypatch.setattr(Destination, "add", add)
        gr.EpisodeWriter(destination.root).add({"x": np.float32([1])})
        return add(destination, episode)

    monkeypatch.setattr(Destination, "add", overtaken)
    with pytest.raises(gr.ConfigError, match="lacks the store's 'x'"):
        gr.EpisodeWriter(tmp_path / "other").add({"y": [2.0]})
    monkeypatch.setattr(Destination, "add", overtaken)
    gr.EpisodeWriter(tmp_path / "same").add({"x": [2.0]})
    assert len(gr.open_source(tmp_path / "other")) == 1
    assert gr.open_source(tmp_path / "same").read("x", np.arange(2)).tolist() == [1, 2]


# The parent forks while it holds the lock, and ends without letting go. Its child then adds through the same writer.
FORKING = """
import os, signal, sys
import grain_robot as gr
from grain_robot.storage.appending import holding

writer = gr.EpisodeWriter(sys.argv[1])
held = holding(sys.argv[1] + "/added.index", may_create=False)
held.__enter__()
if not os.fork():
    signal.alarm(60)
    writer.add({"x": [1]})
os._exit(0)
"""


def test_a_fork_does_not_keep_the_lock_of_a_parent_that_died(tmp_path):
    run(FORKING, tmp_path)
    assert len(open_whole(tmp_path)) == 1


# One thread forks while another is making the store. The child adds the first episode.
FORKING_MEANWHILE = """
import os, signal, sys, threading, time
import grain_robot as gr
from grain_robot.conversion.adding import Destination

publish, has_begun = Destination._publish, threading.Event()
Destination._publish = lambda *given: (has_begun.set(), time.sleep(0.1), publish(*given))
threading.Thread(target=gr.EpisodeWriter, args=[sys.argv[1]]).start()
has_begun.wait()
if not os.fork():
    signal.alarm(60)
    gr.EpisodeWriter(sys.argv[1]).add({"x": [1]})
    os._exit(0)
os.wait()
"""


def test_a_fork_does_not_keep_the_lock_of_a_thread_that_was_making_the_store(tmp_path):
    run(FORKING_MEANWHILE, tmp_path)
    assert len(open_whole(tmp_path)) == 1
