import pytest

import grain_robot as gr

CONFIG = """
import grain_robot as gr
from grain_robot import recipes as R, transforms as T

def get_config():
    config = gr.configs.chunks({path!r}, {{"observation/joint_position": 0}})
    config.update({settings})
    return config
"""
DOUBLED = "derived=[T.Derive('doubled', ['observation/joint_position'], lambda joints: 2 * joints)]"


@pytest.fixture
def convert(data, cli, tmp_path):
    def run(settings, *words):
        (tmp_path / "config.py").write_text(CONFIG.format(path=str(data.droid), settings=settings))
        return cli("convert", "--config", tmp_path / "config.py", tmp_path / "store", "--num-workers", 1, *words)

    return run


@pytest.mark.parametrize(
    ("settings", "episodes"),
    [
        (DOUBLED, range(12)),
        (f"recipe=R.Recipe({DOUBLED})", range(12)),
        (f"{DOUBLED}, episodes=[4, 1]", [1, 4]),
        (f"{DOUBLED}, episodes=[1], split='val'", [11]),
    ],
)
def test_episodes_and_derived_take_effect(data, convert, tmp_path, settings, episodes):
    assert convert(settings).code == 0
    store, original = gr.open_source(tmp_path / "store", "all"), gr.open_source(data.droid, "all")
    assert store.metadata_column("file_path") == [original.episode_metadata(e)["file_path"] for e in episodes]
    assert (store.episode(0)["doubled"] == 2 * original.episode(episodes[0])["observation/joint_position"]).all()


@pytest.mark.parametrize("format_", ["store", "lerobot"])
def test_filters_and_edits_take_effect(data, convert, tmp_path, format_):
    settings = "filters=[T.Trim(1)], edits={0: R.Exclude([0])}"
    done = convert(settings, "--format", format_, "--stored-fps", 15, "--fields", "action_dict", "--config.split=val")
    assert done.code == 0, done.err
    lengths = gr.open_source(data.droid, "val").episode_lengths
    assert gr.open_source(tmp_path / "store").episode_lengths.tolist() == [lengths[1] - 1]


def test_a_source_in_a_file_gets_no_presets_filters(data, cli, tmp_path):
    source = f"gr.open_source({str(data.droid)!r})"
    (tmp_path / "source.py").write_text(f"import grain_robot as gr\ndef get_config():\n    return {source}")
    assert cli("convert", "--config", tmp_path / "source.py", tmp_path / "store", "--num-workers", 1).code == 0
    assert len(gr.open_source(tmp_path / "store")) == len(gr.open_source(data.droid))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--format lerobot --append", "does not take append"),
        ("--task fold", "task is for"),
        ("--format hdf5", "lerobot"),
    ],
)
def test_options_of_another_format_are_refused(convert, tmp_path, words, message):
    assert message in convert("", *words.split()).err
    assert not (tmp_path / "store").exists()
