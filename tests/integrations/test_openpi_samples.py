import importlib.util
import sys

import numpy as np
import pytest

import grain_robot as gr
from grain_robot.integrations._openpi_samples import Pipeline, without_needless_work

SAMPLE = {"used": np.zeros((4, 5, 3), "u1"), "unused": np.zeros((4, 5, 3), "u1"), "task": "go", "valid": True}


def either_type(data):
    assert data.keys() == {"used", "unused", "task", "prompt"} and data["used"].shape == (3, 4, 5)
    return {"image": data["used"] if data["used"].dtype == "u1" else (255 * data["used"]).astype("u1")}


@pytest.mark.parametrize(
    ("transform", "floats"), [(either_type, False), (lambda data: {"image": 2 * data["used"]}, True)]
)
def test_only_what_changes_no_result_is_saved(transform, floats):
    pipeline = without_needless_work(
        Pipeline([transform], ["used", "unused"], is_lerobot=True, prompt_from_task=True), [SAMPLE]
    )
    assert (list(pipeline.unread), pipeline.float_images) == (["unused"], floats)


def test_droid_text_is_bytes_as_in_openpi():
    pipeline = Pipeline([], [], is_lerobot=False, prompt_from_task=False, text_as_bytes=True)
    assert pipeline({"prompt": "é", "origin": {"step": 1}}) == {"prompt": "é".encode()}


def test_only_the_loaders_own_keys_are_withheld():
    pipeline = Pipeline([], [], is_lerobot=False, prompt_from_task=False)
    assert pipeline({"valid": True, "validity": 3, "masks": {"actions": True}}) == {"validity": 3}


@pytest.mark.skipif(importlib.util.find_spec("openpi") is not None, reason="openpi is installed")
def test_openpi_is_imported_only_when_called():
    assert callable(gr.integrations.openpi.create_data_loader) and "openpi" not in sys.modules
