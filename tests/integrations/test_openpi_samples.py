import importlib.util
import sys

import pytest

import grain_robot as gr
from grain_robot.integrations._openpi_samples import SampleTransforms, Transforms


def test_droid_text_is_bytes_as_in_openpi():
    pipeline = SampleTransforms(Transforms([]), [], channels_first=False, prompt_from_task=False, text_as_bytes=True)
    assert pipeline({"prompt": "é", "origin": {"step": 1}}) == {"prompt": "é".encode()}


def test_only_the_loaders_own_keys_are_withheld():
    pipeline = SampleTransforms(Transforms([]), [], channels_first=False, prompt_from_task=False)
    assert pipeline({"valid": True, "validity": 3, "masks": {"actions": True}}) == {"validity": 3}


@pytest.mark.skipif(importlib.util.find_spec("openpi") is not None, reason="openpi is installed")
def test_openpi_is_imported_only_when_called():
    assert callable(gr.integrations.openpi.create_data_loader) and "openpi" not in sys.modules
