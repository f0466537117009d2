import os
import resource

import numpy as np
import psutil
import pytest
from array_record.python.array_record_module import ArrayRecordReader
from hypothesis import example, given
from hypothesis import strategies as st

import grain_robot as gr
from grain_robot.codecs import images
from grain_robot.formats.store import records
from grain_robot.formats.store.values import decode_values, encode_values
from grain_robot.sample_data.rlds import write_rlds
from tests.support import assert_same, assert_same_source, edit_json, everything, flip
from tests.writers import pictures


@given(st.lists(st.integers(0, 200) | st.integers(65_300, 65_600) | st.integers(0, 200_000), max_size=6))
@example([65_512 - 85, 5])
@example([65_512 - 85 - 43, 5])
def test_records_are_found_by_byte_range_and_by_array_record(tmp_path_factory, sizes):
    file, payloads = tmp_path_factory.getbasetemp() / "records", [os.urandom(size) for size in sizes]
    writer = records.RecordWriter(file)
    offsets = np.array([writer.write(payload)[0] for payload in payloads], int)
    writer.close()
    content = file.read_bytes()
    ranges = zip(*records.file_ranges(offsets, np.array(sizes, int)), strict=True)
    assert [records.without_headers(content[start : start + size], start) for start, size in ranges] == payloads
    assert ArrayRecordReader(str(file)).read_all() == payloads


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
        lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["bytes", "dict", "x"]), inner),
        max_leaves=6,
    )
)
def test_metadata_values_come_back_exactly(value):
    assert decode_values([encode_values(value)]) == [value]


@given(st.sampled_from(["manifest.json", "tables.bin"]), st.integers(0, 10**7), st.integers(0, 7))
def test_a_flipped_bit_is_an_error_or_harmless(data, tmp_path_factory, name, place, bit):
    root = tmp_path_factory.mktemp("flipped")
    for file in data.store.iterdir():
        (root / file.name).write_bytes(file.read_bytes())
    flip(root / name, place % (root / name).stat().st_size, bit)
    try:
        assert_same_source(gr.open_source(root, "val"), gr.open_source(data.store, "val"))
    except gr.DatasetError as error:
        assert name in str(error)


def test_a_newer_version_says_to_upgrade(data, copy):
    root = copy(data.store)
    edit_json(root / "manifest.json", lambda manifest: manifest.update(version=4))
    with pytest.raises(gr.DatasetError, match="version 4.*Upgrade"):
        gr.open_source(root)


def test_a_manifest_saved_again_on_windows_still_reads(data, copy):
    file = copy(data.store) / "manifest.json"
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert_same(gr.open_source(file.parent)[3], gr.open_source(data.store)[3])


def test_large_tables_cut_short_while_open_do_not_kill_the_process(data, copy, monkeypatch):
    monkeypatch.setattr("grain_robot.formats.store.tables._MOST_COPIED_BYTES", 0)
    root = copy(data.store)
    source = gr.open_source(root)
    source[0]
    os.truncate(root / "tables.bin", 0)
    with pytest.raises(gr.DatasetError, match="tables.bin.*cut short"):
        source[0]


def test_open_files_do_not_grow_with_shards(tmp_path):
    shards = [[{"steps/image": [images.encode(pictures.frames(e, 1)[0], "png")]}] for e in range(150)]
    root, limits = write_rlds(tmp_path / "data", "x", {"train": shards}), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 60, limits[1]))
    try:
        rows = everything(gr.configs.chunks(root, {"image": 0}), num_threads=2)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (pictures.read_back(rows["image"])[0] == np.arange(150) % 8).all()
