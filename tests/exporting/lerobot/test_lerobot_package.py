"""The real lerobot reads our exports. Runs where it is installed."""

import numpy as np
import pytest

import grain_robot as gr
from grain_robot import transforms as T
from grain_robot.exporting.parts import PartsSource
from tests.exporting.support import (
    FORMATS,
    Arrays,
    assert_holds,
    export,
    numbered_frames,
    odd_fields,
    packets_in,
    pairs_of_names,
    tasks_of,
    with_a_rate,
)
from tests.support import having
from tests.writers import pictures
from tests.writers.lerobot import VIDEO, write_lerobot

datasets = pytest.importorskip("lerobot.datasets.lerobot_dataset", reason="lerobot is not installed")
compute_stats = pytest.importorskip("lerobot.datasets.compute_stats")
REAL = {
    "rlds/bridge/1.0.0": "language_instruction",
    "rlds/mt_opt/1.0.0": None,
    "zarr/pusht/pusht_cchi_v7_replay.zarr": None,
    "robomimic/lift_ph": None,
    "lerobot/agilex_v21": "task",
    "lerobot/gr1_picknplace_v20": "task",
    "lerobot/pusht_scripted_v30": "task",
}


@pytest.fixture(autouse=True)
def _private_cache_of_tables(monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "tables")


def reader(root, backend="pyav"):
    """Returns the dataset, and a function that gives all steps of a feature in the form that we have."""
    dataset = datasets.LeRobotDataset("lab/export", root=root, video_backend=backend)
    items = [dataset[row] for row in range(len(dataset))]

    def read(name):
        values = np.stack([np.asarray(item[name]) for item in items])
        if name not in dataset.meta.camera_keys:
            return values
        values = values.transpose(0, 2, 3, 1)
        return values if name in dataset.meta.depth_keys else np.round(255 * values)

    return dataset, read


def check(source, task, root):
    export(source, root)
    dataset, read = reader(root)
    assert (dataset.fps, dataset.num_episodes) == (source.fps, len(source.episode_lengths))
    assert read("task").tolist() == tasks_of(source, task)
    assert read("frame_index").tolist() == [step for length in source.episode_lengths for step in range(length)]
    assert_holds(source, read)


@pytest.mark.parametrize(("name", "task"), FORMATS.items())
def test_it_reads_the_export_of_every_format(data, tmp_path, name, task):
    check(with_a_rate(getattr(data, name)), task, tmp_path / "out")


@pytest.mark.parametrize(("name", "task"), REAL.items())
def test_it_reads_the_export_of_real_data(shared, tmp_path, name, task):
    """lerobot is slow to read video with few key frames, so this takes the start of one episode."""
    first = np.zeros(1, np.int64)
    source = with_a_rate(shared / "real" / name)
    check(PartsSource(source, first, first, np.minimum(source.episode_lengths[:1], 16)), task, tmp_path / "out")


def test_it_reads_depth_masks_and_odd_arrays_exactly(tmp_path):
    source = odd_fields()
    export(source, tmp_path / "out")
    _, read = reader(tmp_path / "out")
    for field, name in pairs_of_names(source):
        expected = source.arrays[field]
        expected = expected.astype(np.float32) if expected.dtype == np.float64 else expected  # As lerobot gives all.
        np.testing.assert_array_equal(read(name).reshape(expected.shape), expected, err_msg=name)


@pytest.mark.parametrize("backend", ["pyav", "torchcodec"])
def test_both_decoders_find_every_frame_of_copied_cut_and_fractional_video(tmp_path, backend):
    if backend == "torchcodec":
        try:
            torchcodec = pytest.importorskip("torchcodec.decoders")
            torchcodec.VideoDecoder(pictures.video(numbered_frames([2])))
        except (RuntimeError, OSError):
            pytest.skip("torchcodec finds no FFmpeg")
    root = write_lerobot(tmp_path / "in", [14, 15, 20, 8], "v2.1")
    keep = T.Keep("observation.state", lambda state: (state[:, 0] != 2) | (state[:, 1] != 6))
    export(having(gr.configs.lerobot(root), filters=[keep]), tmp_path / "cut")
    _, read = reader(tmp_path / "cut", backend)
    assert (np.stack(pictures.read_back(read(VIDEO)), 1) == read("observation.state")).all()
    frames = numbered_frames([21, 1, 8])
    export(Arrays([21, 1, 8], {"image": frames}, 30000 / 1001), tmp_path / "ntsc")
    _, read = reader(tmp_path / "ntsc", backend)
    assert np.array_equal(pictures.read_back(read("observation.images.image")), pictures.read_back(frames))


def test_its_own_writer_and_statistics_give_what_we_wrote(tmp_path):
    camera = "observation.images.top"
    actions = np.random.default_rng(0).uniform(size=(300, 3)).astype(np.float32)
    frames = numbered_frames([180, 120]).repeat(4, axis=1).repeat(3, axis=2)  # Small pictures get a slower preset.
    frames[..., 1] //= 2
    export(Arrays([180, 120], {"action": actions, camera: frames}), tmp_path / "ours", task="fold")
    ours, _ = reader(tmp_path / "ours")
    features = {
        name: {key: ours.features[name][key] for key in ("dtype", "shape", "names")} for name in (camera, "action")
    }
    theirs = datasets.LeRobotDataset.create("lab/arm", fps=10, features=features, root=tmp_path / "theirs")
    for row in range(300):
        theirs.add_frame({camera: frames[row], "action": actions[row], "task": "fold"})
        if row in (179, 299):
            theirs.save_episode()
    theirs.finalize()
    assert packets_in(tmp_path / "ours") == packets_in(tmp_path / "theirs")
    assert ours.meta.stats.keys() == theirs.meta.stats.keys()
    for name, expected in theirs.meta.stats.items():
        assert ours.meta.stats[name].keys() == expected.keys()
        for kind in expected if name == camera else ("min", "max", "mean", "std", "count"):
            assert ours.meta.stats[name][kind].shape == expected[kind].shape
            np.testing.assert_allclose(ours.meta.stats[name][kind], expected[kind], 1e-5, 1e-3, err_msg=name + kind)
    # Its writer keeps the outermost of the episodes' quantiles. Ours are those that it finds for all steps at once.
    for kind, expected in compute_stats.get_feature_stats(actions, axis=0, keepdims=False).items():
        np.testing.assert_allclose(ours.meta.stats["action"][kind], expected, atol=0.02 * np.ptp(actions), err_msg=kind)


def test_its_tools_edit_an_export(tmp_path):
    from lerobot.datasets import dataset_tools

    source = Arrays([9, 14, 6], {"action": np.arange(29.0), "image": numbered_frames([9, 14, 6])})
    export(source, tmp_path / "out", task="fold")
    dataset, _ = reader(tmp_path / "out")
    dataset_tools.delete_episodes(dataset, [1], tmp_path / "fewer", "lab/fewer")
    assert_holds(gr.sources.SourceView(source, [0, 2]), reader(tmp_path / "fewer")[1])
    dataset_tools.merge_datasets([dataset, dataset], "lab/merged", tmp_path / "merged")
    assert_holds(gr.sources.SourceView(source, [0, 1, 2] * 2), reader(tmp_path / "merged")[1])
