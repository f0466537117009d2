import json
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

import grain_robot as gr
from grain_robot.conversion import shard
from grain_robot.sample_data.arm import arm_episode
from grain_robot.sample_data.rlds import write_rlds
from grain_robot.sources.lasting_ids import ids_of
from tests.support import ROOT, Numbers, assert_same, assert_same_source, having, join
from tests.writers import hdf5, lerobot, minestudio, replay_buffer

LENGTHS = [6, 9, 4, 7, 5, 8]


def rlds(path, count):
    episodes = [arm_episode(number, LENGTHS[number], (8, 8)) for number in range(count)]
    return write_rlds(path, "arm", {"train": [episodes[:3], episodes[3:]][: 1 + (count > 3)], "val": [episodes[1::2]]})


def zarr(path, count):
    arrays = {name: each[: sum(LENGTHS[:count])] for name, each in replay_buffer.pusht_arrays(LENGTHS).items()}
    return replay_buffer.write_buffer(path, arrays, LENGTHS[:count])


WRITERS = {
    "rlds": rlds,
    "zarr": zarr,
    "lerobot": lambda path, count: lerobot.write_lerobot(path, LENGTHS[:count], "v2.1"),
    "minestudio": lambda path, count: minestudio.write_store(
        path, {f"day {e}": minestudio.episode(e, 12 + LENGTHS[e]) for e in range(count)}
    ),
}


@pytest.mark.parametrize("format_", WRITERS)
def test_appending_converts_only_new_episodes_and_equals_converting_all(tmp_path, monkeypatch, format_):
    converted, add, store = [], shard._add_episode, tmp_path / "store"
    monkeypatch.setattr(shard, "_add_episode", lambda *given: converted.append(1) or add(*given))
    for count in (2, 5, 6, 6):
        shutil.rmtree(tmp_path / "set", ignore_errors=True)
        before = {file: file.stat().st_mtime_ns for file in store.glob("*.array_record")}
        gr.convert(WRITERS[format_](tmp_path / "set", count), store, num_workers=1, append=True)
        assert all(file.stat().st_mtime_ns == time for file, time in before.items())
    assert len(converted) == (9 if format_ == "rlds" else 6)
    assert len(list(store.glob("tables*"))) == 2 and json.loads((store / "manifest.json").read_text())["version"] == 2
    gr.convert(tmp_path / "set", tmp_path / "whole", num_workers=1)
    for split in (None, "all"):
        assert_same_source(gr.open_source(store, split), gr.open_source(tmp_path / "whole", split))


def test_a_run_reads_on_during_an_append_and_then_grows(tmp_path, cli):
    gr.convert(rlds(tmp_path / "old", 2), tmp_path / "store", num_workers=1)
    with iter(gr.make_loader(gr.configs.droid(tmp_path / "store"))) as it:
        assert cli("convert", rlds(tmp_path / "new", 6), tmp_path / "store", "--append").code == 0
        before, state = join([next(it) for _ in range(9)]), it.get_state()
    for path in ("store", "new"):
        loader = gr.make_loader(having(gr.configs.droid(tmp_path / path), edits={288: gr.recipes.Grow(had=2)}))
        iter(loader).set_state(state)
        assert_same(join(map(loader.batch, range(9))), before)
        assert loader.batch(9)["origin"]["episode"].max() == 5


# It ends, as a kill would end it, just before the n-th file gets its name.
KILLED = """
import os, sys
import grain_robot as gr
replace, left = os.replace, int(sys.argv[3])
def dying(*given):
    global left
    left -= 1
    replace(*given) if left else os._exit(9)
os.replace = dying
gr.convert(sys.argv[1], sys.argv[2], num_workers=1, append=True)
"""


def test_a_kill_at_any_moment_leaves_the_old_store_whole(tmp_path):
    old, new, newer = (zarr(tmp_path / f"{count}.zarr", count) for count in (2, 4, 6))
    gr.convert(old, tmp_path / "first", num_workers=1)
    for step in range(2, 99, 2):  # After the mark, the shard, its part and summary, and the tables.
        store = shutil.copytree(tmp_path / "first", tmp_path / f"store {step}")
        if not subprocess.run([sys.executable, "-c", KILLED, new, store, str(step)], cwd=ROOT).returncode:
            break
        assert_same_source(gr.open_source(store), gr.open_source(old))
        following = newer if step == 6 else new
        gr.convert(following, store, num_workers=1, append=True)
        assert_same_source(gr.open_source(store), gr.open_source(following))
        assert len(list(store.iterdir())) == 5
    assert step == 8


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (Numbers([3, 4]), {}, "the store has 3 episodes and the source 2"),
        (Numbers([3, 5, 5, 6]), {}, "episode 1 had 4 steps and has 5"),
        (Numbers([3, 4, 5, 6], offset=1), {}, "episode 0 holds other values of 'row'"),
        (gr.sources.SourceView(Numbers([3, 3, 4, 5, 6]), [1, 2, 3, 4]), {}, "episode 0 has another 'lab'"),
        (Numbers([3, 4, 5, 6]), {"image_size": (1, 1)}, r"'image' is image uint8\[2, 2, 3\] there"),
        (Numbers([3, 4, 5, 6]), {"fields": ["row"]}, "would be absent"),
        (Numbers([3, 4, 5, 6]), {"append": False}, "add new episodes to it with append"),
    ],
)
def test_other_data_or_options_are_refused(tmp_path, source, options, message):
    gr.convert(Numbers([3, 4, 5]), tmp_path, num_workers=1)
    files = sorted(tmp_path.iterdir())
    with pytest.raises(gr.ConfigError, match=message):
        gr.convert(source, tmp_path, num_workers=1, **{"append": True} | options)
    assert sorted(tmp_path.iterdir()) == files


def assert_appending_equals_converting_all(source, tmp_path, splits=("all",)):
    gr.convert(source, tmp_path / "store", num_workers=1, append=True)
    for split in splits:
        appended, original = gr.open_source(tmp_path / "store", split), gr.open_source(source, split)
        assert_same_source(appended, original)
        assert ids_of(appended) == ids_of(original)


def test_masks_that_come_change_and_go_are_taken_up(tmp_path):
    for masks in ({}, {"train": [0, 1], "valid": [2]}, {"train": [1, 2], "valid": [0]}, {}):
        file = hdf5.write_demos(tmp_path / "demos.hdf5", [2, 3, 4], masks)
        assert_appending_equals_converting_all(file, tmp_path, ["train", *masks])


def test_a_list_may_begin_with_one_dataset_and_may_move(tmp_path):
    for day in range(3):
        hdf5.write_demos(tmp_path / f"old/day{day}.hdf5", [2, 3 + day])
    for count in (1, 2):
        assert_appending_equals_converting_all(sorted((tmp_path / "old").iterdir())[:count], tmp_path)
    assert_appending_equals_converting_all(sorted((tmp_path / "old").rename(tmp_path / "new").iterdir()), tmp_path)


def test_any_episode_that_was_replaced_is_noticed_even_if_the_store_lacks_its_actions(tmp_path):
    gr.convert(Numbers([1] * 200, action=np.arange(200)), tmp_path, num_workers=1, fields=["row"])
    with pytest.raises(gr.ConfigError, match="episode 2 is another episode"):
        replaced = Numbers([1] * 201, action=[0, 1, -5, *range(3, 201)])
        gr.convert(replaced, tmp_path, num_workers=1, fields=["row"], append=True)


def test_a_store_without_the_attributes_of_inner_groups_takes_an_append(tmp_path):
    """As earlier releases made it. An attribute that the store has must still be the same."""
    (tmp_path / "in").mkdir()

    def add(episode, text=None):
        with h5py.File(tmp_path / f"in/{episode}.h5", "w") as file:
            file["action"] = hdf5.numbers(episode, 6, 2)
            file.create_group("meta").attrs.update({"text": text} if text else {})

    add(0)
    gr.convert(tmp_path / "in", tmp_path / "store")
    add(0, "a")
    add(1, "b")
    gr.convert(tmp_path / "in", tmp_path / "store", append=True)
    assert gr.open_source(tmp_path / "store").episode_metadata(1)["meta/text"] == "b"
    add(1, "c")
    add(2, "d")
    with pytest.raises((gr.ConfigError, gr.DatasetError), match="has another 'meta/text'"):
        gr.convert(tmp_path / "in", tmp_path / "store", append=True)


def test_the_first_episode_that_a_filter_cuts_may_be_a_new_one(tmp_path):
    def config(count):
        source = Numbers([3] * count, keep=[True] * 5 + [False], action=np.arange(6.0))
        return having(gr.configs.chunks(source, {"row": 0}), filters=[gr.transforms.Keep("keep", np.copy)])

    gr.convert(config(1), tmp_path / "grown", num_workers=1)
    gr.convert(config(2), tmp_path / "grown", num_workers=1, append=True)
    gr.convert(config(2), tmp_path / "whole", num_workers=1)
    grown = gr.open_source(tmp_path / "grown")
    assert_same_source(grown, gr.open_source(tmp_path / "whole"))
    assert grown.metadata_column("truncated") == [False, True]
