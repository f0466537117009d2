import pytest

import grain_robot as gr


def test_a_wrong_path_is_told_the_datasets_below_it_and_nothing_inside_those(tmp_path):
    for folder in ("b/arm.zarr", "b/arm.zarr/inner", "a/hand.zarr", ".trash/old.zarr"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / ".zgroup").write_text("{}")
    with pytest.raises(gr.DatasetError) as raised:
        gr.open_source(tmp_path)
    assert f"Did you mean {tmp_path}/a/hand.zarr, {tmp_path}/b/arm.zarr?" in str(raised.value)
