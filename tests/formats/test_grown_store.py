"""Reading a store to which episodes are being added."""

import os
import pickle
import shutil

import numpy as np
import pytest

import grain_robot as gr
from grain_robot.formats.opening import open_whole
from grain_robot.formats.store import log
from grain_robot.inspection.summary import summarise
from grain_robot.inspection.validation import validate
from grain_robot.sources.lasting_ids import ids_of
from tests.support import ROOT, assert_same, assert_same_source, flip, having, python_calls_during, take
from tests.writers.rollouts import add_rollouts, assert_holds, rollout


@pytest.fixture(autouse=True)
def _small_files(monkeypatch):
    monkeypatch.setattr(log, "RECORDS_A_FILE", 2000)


def converted(folder, numbers):
    add_rollouts(folder / "first", numbers)
    gr.convert(folder / "first", folder / "store", num_workers=1)
    return folder / "store"


@pytest.mark.parametrize("old", [0, 2])
def test_an_open_source_and_its_pickle_keep_their_episodes_and_ids(tmp_path, old):
    root = converted(tmp_path, range(old)) if old else tmp_path
    writer = gr.EpisodeWriter(root, 10)
    sources = []
    for number in range(old, old + 7):
        sources.append(open_whole(root))
        writer.add(rollout(number), {"number": number})
    ids = ids_of(gr.open_source(root))
    for count, source in enumerate(sources, old):
        for same in (source, pickle.loads(pickle.dumps(source))):
            assert_holds(same, range(count))
            assert ids_of(same) == ids[:count] and bool(same.fields) == bool(count)


def test_equal_episodes_have_ids_of_their_own_which_a_converted_copy_keeps(tmp_path):
    add_rollouts(tmp_path / "store", [1, 1, 1])
    ids = ids_of(gr.open_source(tmp_path / "store"))
    gr.convert(tmp_path / "store", tmp_path / "copy", num_workers=1)
    assert len(set(ids)) == 3 and ids_of(gr.open_source(tmp_path / "copy")) == ids
    add_rollouts(tmp_path / "copy", [1])
    assert len(set(ids_of(gr.open_source(tmp_path / "copy")))) == 4


def test_it_gives_the_stream_of_its_converted_copy_also_from_a_bucket(tmp_path, fake):
    root = converted(tmp_path, range(2))
    add_rollouts(root, range(2, 9))
    gr.convert(root, tmp_path / "copy", num_workers=1)
    fake.upload(root, "bucket/store")
    remote = gr.open_source("s3://bucket/store")
    add_rollouts(root, [9])
    fake.upload(root, "bucket/store")
    windows = {"image": [-1, 0], "action": range(4), "note": 0, "number": 0}
    sources = [tmp_path / "copy", pickle.loads(pickle.dumps(remote)), gr.sources.SourceView(open_whole(root), range(9))]
    expected, *others = (take(having(gr.configs.chunks(source, windows), batch_size=16), 4) for source in sources)
    for batches in others:
        assert_same(batches, expected)
    assert_holds(remote, range(9))
    assert_holds(gr.open_source("s3://bucket/store"), range(10))


def test_frames_in_full_files_keep_their_place_in_the_frame_cache(tmp_path):
    def stamps(source):
        parts = source._column_of("image").located(np.arange(len(source)))
        return [(part.column.stamp(), part.column.length) for part in parts]

    root = converted(tmp_path, [0])
    of_converted = stamps(gr.open_source(root))
    add_rollouts(root, range(1, 6))
    source = gr.open_source(root)
    copy = pickle.dumps(source)
    before = stamps(source)
    add_rollouts(root, range(6, 9))
    after = stamps(gr.open_source(root))
    assert len(before) > 2 and before[:1] == of_converted and before[:-1] == after[: len(before) - 1]
    assert before[-1] not in after and stamps(pickle.loads(copy)) == before
    config = having(gr.configs.chunks(root, {"image": 0}), batch_size=32)
    assert_same(take(having(config, frame_cache=str(tmp_path / "frames")), 4), take(config, 4))


def test_opening_and_adding_do_no_more_with_more_episodes_and_hold_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "RECORDS_A_FILE", 1 << 30)
    calls = []
    for count in (3, 60):
        writer = gr.EpisodeWriter(tmp_path)
        for _ in range(count):
            writer.add({"x": [1.0]})
        open_whole(tmp_path)
        calls.append(python_calls_during(lambda: (gr.EpisodeWriter(tmp_path).add({"x": [1.0]}), open_whole(tmp_path))))
    assert len(calls[1]) < len(calls[0]) + 50
    sources = [gr.open_source(tmp_path) for _ in range(3)]
    assert all(source[0]["x"] == 1 for source in sources)
    files = {file.stat().st_ino for file in tmp_path.iterdir()}
    assert not files & {entry.stat().st_ino for entry in os.scandir("/dev/fd")}


def test_inspect_and_validate_take_it_from_when_it_is_empty(tmp_path):
    for numbers in ([], range(5)):
        add_rollouts(tmp_path, numbers)
        assert summarise(tmp_path)["episodes"] == len(numbers)
        report = validate(tmp_path)
        assert all("no field looks like" in problem.message for problem in report.problems)
        assert report.good.get("train", []) == list(numbers)


def test_damage_in_a_file_that_has_grown_since_is_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "RECORDS_A_FILE", 1 << 30)
    add_rollouts(tmp_path, range(3))
    source = gr.open_source(tmp_path)
    add_rollouts(tmp_path, range(3, 9))
    flip(tmp_path / log.records_name(0), 50)
    flip(tmp_path / log.TABLES, 50)
    for name in ("image", "action"):
        with pytest.raises(gr.DamagedRowError, match=r"episode 0, step 0: checksum mismatch") as caught:
            source.episode(0, [name])
        assert caught.value.permanent
    assert_same(gr.open_source(tmp_path).episode(8), rollout(8))


def test_records_that_are_cut_short_lose_only_their_episodes(tmp_path):
    add_rollouts(tmp_path, range(5))
    os.truncate(tmp_path / log.records_name(0), 1000)
    with pytest.raises(gr.DatasetError, match="Unreadable episodes: 1, 2\\."):
        gr.open_source(tmp_path)
    assert validate(tmp_path).good["train"] == [0, 3, 4]


@pytest.mark.parametrize("name", [log.INDEX, log.TABLES, log.CHECKSUMS])
@pytest.mark.parametrize("harm", [flip, os.unlink])
def test_a_harmed_file_never_passes_for_fewer_or_other_episodes(tmp_path, name, harm):
    add_rollouts(tmp_path, range(5))
    harm(tmp_path / name)
    with pytest.raises(gr.DatasetError, match="Cannot read"):
        assert_holds(gr.open_source(tmp_path), range(5))


def test_another_store_copied_over_an_open_one_is_noticed(tmp_path):
    add_rollouts(tmp_path / "store", [0, 1])
    add_rollouts(tmp_path / "other", [5, 1, 2])
    source = gr.open_source(tmp_path / "store")
    assert_holds(source, [0, 1])
    shutil.copytree(tmp_path / "other", tmp_path / "store", dirs_exist_ok=True)
    with pytest.raises(gr.DatasetError, match="has changed"):
        source.episode(0, ["action"])
    with pytest.raises(gr.DatasetError, match="has changed"):
        pickle.loads(pickle.dumps(source))


def test_the_stored_samples_of_version_3_open_and_take_more(copy):
    """Never regenerate them."""
    stored = ROOT / "tests/stored/added_v3"
    for name in ("written", "converted_then_added"):
        source = gr.open_source(stored / name)
        assert source.metadata_column("number") == [0, 1, 2] and source.fps == 10
        assert ids_of(source) == (stored / f"{name}.ids").read_text().split()
        assert source[-1]["note"] == "step 4 of 2"
        root = copy(stored / name)
        gr.EpisodeWriter(root).add(source.episode(1), {"number": 1})
        assert_same_source(gr.sources.SourceView(gr.open_source(root), [0, 3, 2]), source)
        assert_same_source(source, gr.open_source(stored / "as_version_1"))
