import json

import numpy as np
import pytest

import grain_robot as gr
from tests.support import ROOT, having, take

T = gr.transforms
SPREAD = {"mean": [1, 0.5], "std": [2, 0.5], "min": [-4, 0], "max": [6, 1]}
OPENVLA = {"action": SPREAD | {"q01": [-3, 0], "q99": [5, 1], "mask": [True, False]}, "num_transitions": 70}
OCTO = {"action": SPREAD | {"p01": [-3, 0], "p99": [5, 1], "mask": [True, False]}, "num_transitions": 70}


def written(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))
    return file


@pytest.mark.parametrize("content", [OCTO, {"bridge": OCTO}, {"bridge": OPENVLA}])
def test_octos_and_openvlas_files_keep_their_quantiles_and_their_mask(content, tmp_path):
    written(tmp_path / "dataset_statistics.json", content)
    gr.save_stats(gr.load_stats(tmp_path), tmp_path / "ours")
    for stats in (gr.load_stats(tmp_path), gr.load_stats(tmp_path / "ours")):
        assert stats.keys() == {"action"} and stats["action"].count == 70
        found = T.Normalize(stats, "quantile").map({"action": np.array([[5.0, 0.25]])})["action"]
        np.testing.assert_allclose(found, [[1, 0.25]], atol=1e-6)


def test_a_file_of_several_datasets_gives_each_by_name(tmp_path):
    file = written(tmp_path / "dataset_statistics.json", {"bridge": OPENVLA, "taco": {"action": SPREAD}})
    assert gr.load_stats(file).keys() == {"bridge", "taco"} and gr.load_stats(file)["taco"]["action"].q01 is None


def test_lerobots_file_gives_what_is_to_be_normalised(tmp_path):
    picture = dict.fromkeys(SPREAD, np.ones((3, 1, 1)).tolist())
    still = {"mean": [3.0], "std": [0.0], "count": [9]}
    codes = dict.fromkeys(["index", "subtask_index", "next.done", "annotation.human.validity"], still)
    written(tmp_path / "meta/stats.json", {"action": SPREAD, "grip": still, "top": picture, **codes})
    stats = gr.load_stats(tmp_path)
    assert stats.keys() == {"action", "grip"} and stats["grip"].count == 9
    assert T.Normalize(stats).map({"action": np.ones((1, 2)), "grip": np.array([[3.5]])})["grip"] == 0.5


@pytest.mark.parametrize(
    "content", [{}, [], {"action": 3}, {"action": {"mean": [1]}}, {"a": {"action": SPREAD | {"mask": [1]}}}]
)
def test_another_file_is_refused_by_name(content, tmp_path):
    with pytest.raises(gr.DatasetError, match="stats.json"):
        gr.load_stats(written(tmp_path / "stats.json", content))


def test_the_files_that_lerobot_and_octo_wrote(shared):
    dataset = shared / "reference/lerobot/v30"
    config = having(gr.configs.lerobot(dataset), transforms=[T.Normalize(gr.load_stats(dataset))], num_epochs=1)
    rows = take(having(config, batch_size=len(gr.open_source(dataset))), 1)
    np.testing.assert_allclose([rows["action"].mean(axis=0) + 1, rows["action"].std(axis=0)], 1, atol=1e-3)
    octos = shared / "reference/openx/bridge_dataset.statistics.json"
    assert gr.load_stats(octos)["proprio"].q99.tolist() == json.loads(octos.read_text())["proprio"]["p99"]


def test_a_stored_file_with_steps_datasets_and_a_mask_normalises_as_it_did():
    stats = gr.load_stats(ROOT / "tests/stored/v3")
    assert stats.keys() == {"arm", "bridge", "captions"} and stats["captions"] == {}
    batch = {"action": np.full((1, 2, 2), 5.0)}
    np.testing.assert_allclose(T.Normalize(stats["arm"]).map(batch)["action"], [[[4, 3], [1, 0.25]]], atol=1e-5)
    np.testing.assert_allclose(T.Normalize(stats["bridge"]).map(batch)["action"], [[[2, 5], [2, 5]]], atol=1e-5)
