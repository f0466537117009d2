import pickle
import shutil

import numpy as np
import pytest

import grain_robot as gr
from grain_robot.formats.minestudio import pickles
from grain_robot.inspection.validation import validate
from grain_robot.sources import modalities
from tests.support import assert_same, assert_same_source, everything
from tests.writers import minestudio, pictures


def test_modalities_are_joined_by_name(data):
    source = gr.open_source(data.minestudio)
    assert [source.episode_metadata(e)["name"] for e in range(3)] == ["B", "a", "c"]
    for number, length in enumerate([24, 152, 16]):
        found = source.episode(number)
        assert (pictures.read_back(found["image"])[0] == number).all()
        assert (pictures.read_back(found["image"])[1] == np.arange(length) % 64).all()
        assert (found["meta_info/xpos"] == 1000 * number + np.arange(length)).all()
        assert (
            found["action/camera"] == minestudio.episode(number, [27, 152, 16][number])["action"]["camera"][:length]
        ).all()


def test_a_key_that_some_frames_lack_does_not_shift(data):
    np.testing.assert_array_equal(
        gr.open_source(data.minestudio).episode(0)["meta_info/yaw"][:4], [0, np.nan, 2, np.nan]
    )


def test_several_roots_old_names_stray_files_and_chunk_sizes(data, tmp_path):
    episodes = {name: minestudio.episode(e, n) for e, (name, n) in enumerate({"B": 24, "a": 152, "c": 16}.items())}
    first = minestudio.write_store(tmp_path / "one", {"c": episodes["c"], "B": episodes["B"]}, chunk_size=8)
    second = minestudio.write_store(tmp_path / "two", {"a": episodes["a"]}, chunk_size=4)
    for new, old in {"image": "video", "meta_info": "contractor_info", "segmentation": "Segment"}.items():
        (first / new).rename(first / old)
    (first / "video/.DS_Store").write_text("x")
    (first / "video/.ipynb_checkpoints").mkdir()
    source = gr.open_source([first, second])
    assert source.episode_lengths.tolist() == [24, 152, 16]
    assert_same(
        *(each.episode(1, ["action/camera", "segmentation"]) for each in (source, gr.open_source(data.minestudio)))
    )
    assert (pictures.read_back(source.episode(1)["image"])[1] == np.arange(152) % 64).all()


def test_left_out_episodes_are_reported_and_survive_conversion(tmp_path, caplog):
    episodes = {name: minestudio.episode(e, 16) for e, name in enumerate("abcd")}
    del episodes["a"]["action"]
    episodes["c"]["meta_info"] = episodes["c"]["meta_info"][:8]
    root = minestudio.write_store(tmp_path / "store", episodes, events={"e": [("a", 130), ("b", 131)]})
    assert len(gr.open_source(root).episode_lengths) == 2
    assert "a (absent from action), c (its lengths differ: 16 in action, 16 in image, 8 in meta_info" in caplog.text
    assert everything(gr.configs.minestudio_events(root, "", win_len=4))["episode"].tolist() == ["b"]
    assert "Left out 1 events" in caplog.text
    gr.convert(root, tmp_path / "converted", num_workers=1)
    for path in (root, tmp_path / "converted"):  # Other modalities would give other numbers.
        assert validate(path).good["train"] == ["b", "d"]
    for wanted, count in ((None, 2), (["image", "action"], 3), (["image"], 4)):
        original, converted = (gr.open_source(path, modalities=wanted) for path in (root, tmp_path / "converted"))
        assert len(original.episode_lengths) == count
        assert_same_source(original, converted)


def test_a_button_that_some_parts_lack_is_released_there(tmp_path):
    episodes = {name: minestudio.episode(e, 8) for e, name in enumerate("ab")}
    del episodes["a"]["action"]["drop"]
    source = gr.open_source(minestudio.write_store(tmp_path, episodes, ["action"]))
    assert source.read("action/drop", np.arange(16)).tolist() == [0] * 8 + episodes["b"]["action"]["drop"].tolist()


def test_a_requested_modality_without_a_folder_is_named(data, copy):
    root = copy(data.minestudio)
    shutil.rmtree(root / "action")
    with pytest.raises(gr.DatasetError, match="no action/"):
        gr.make_loader(gr.configs.minestudio(root))


def test_one_store_opens_twice_on_many_threads(data):
    configs = [gr.configs.minestudio(data.minestudio, 8, split=split, split_ratio=0.7) for split in ("train", "val")]
    assert set(everything(gr.configs.concat(configs), num_threads=8)["episode"]) == {"B", "a", "c"}


def test_a_users_own_modality(data, copy, monkeypatch):
    monkeypatch.setattr(modalities, "registered", {})
    root = copy(data.minestudio)
    minestudio.write_part(root / "audio/any name", {"c": bytes(range(16))})
    with pytest.raises(gr.ConfigError, match="register_modality"):
        gr.open_source(root, modalities=["audio"])
    gr.sources.register_modality("audio", lambda chunk: {"level": np.frombuffer(chunk, np.uint8)})
    rows = everything(gr.configs.minestudio(root, 12, modalities=("action", "audio")))
    assert rows["audio/level"].tolist() == [list(range(12)), [12, 13, 14, 15] + [0] * 8]
    assert rows["audio_mask"].sum() == 16


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_arrays_and_scalars_unpickle(protocol):
    value = {
        "a": np.arange(6.0).reshape(2, 3).T,
        "b": np.int32(3),
        "c": np.array(["x", 1], object),
        "d": np.arange(3, dtype=">i2"),
    }
    found = pickles.loads(pickle.dumps(value, protocol))
    assert all(np.array_equal(found[key], expected) for key, expected in value.items())


def test_no_other_global_is_called(tmp_path):
    class Planted:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    minestudio.write_database(tmp_path / "store/action/part-1", {"__chunk_size__": Planted()})
    with pytest.raises(gr.DatasetError, match="data.mdb.*open"):
        gr.open_source(tmp_path / "store")
    assert not (tmp_path / "ran").exists()


def test_two_episodes_of_one_name_are_not_taken_for_copies(tmp_path):
    roots = [minestudio.write_store(tmp_path / str(n), {"same": minestudio.episode(n, 16 + 16 * n)}) for n in range(2)]
    with pytest.raises(gr.DatasetError, match="same has 16 frames in .*0/.*, and 32 in .*1/"):
        gr.open_source(roots)
