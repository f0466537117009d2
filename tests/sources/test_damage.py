"""Each kind of damage to each kind of file of each format gives the right result, or an error that names the file."""

import os

import pytest

import grain_robot as gr
from tests.support import assert_same, flip

# The format, a file in it, and whether a checksum covers that file.
FILES = [
    ("droid", "droid-train.tfrecord-00001-of-00002", True),
    ("droid", "dataset_info.json", False),
    ("droid", "features.json", False),
    ("store", "train-00001-of-00003.array_record", True),
    ("store", "tables.bin", True),
    ("store", "manifest.json", True),
    ("pusht", "data/img/1.0.0.0", False),
    ("pusht", "data/img/.zarray", False),
    ("pusht", "meta/episode_ends/0", False),
    ("umi", "", True),
    ("minestudio", "image/part-1/data.mdb", False),
    ("minestudio", "action/part-2/data.mdb", False),
    ("lerobot", "meta/info.json", False),
    ("lerobot", "meta/tasks.parquet", False),
    ("lerobot", "meta/episodes/chunk-000/file-000.parquet", False),
    ("lerobot", "data/chunk-000/file-001.parquet", False),
    ("lerobot", "videos/observation.images.top/chunk-000/file-000.mp4", False),
    ("aloha", "episode_1.hdf5", False),
    ("robomimic", "", False),
]
DAMAGE = {
    "truncated": lambda file: os.truncate(file, file.stat().st_size // 2),
    "flipped": lambda file: flip(file, file.stat().st_size // 3, 2),
    "empty": lambda file: file.write_bytes(b""),
    "missing": lambda file: file.unlink(),
    "pointer": lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"),
}


def read_all(path):
    source = gr.open_source(path)
    return {str(e): source.episode(e) | source.episode_metadata(e) for e in range(len(source.episode_lengths))}


def listing(root):
    return {file: file.stat().st_mtime_ns for file in [root, *root.rglob("*")]}


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize(("name", "file", "checksummed"), FILES)
def test_damage(data, copy, cli, name, file, checksummed, kind):
    root = copy(getattr(data, name))
    DAMAGE[kind](root / file)
    try:
        found = read_all(root)
    except gr.Error as error:
        names = [(root / file).name, *(["meta/episodes"] if kind == "missing" else [])]
        assert any(each in str(error) for each in names) or (kind == "flipped" and str(root) in str(error))
        assert kind != "pointer" or "Git LFS" in str(error)
        assert cli("validate", root).code == 1
    else:
        if (name, kind) == ("aloha", "missing"):  # Nothing lists the files, and users delete bad episodes.
            assert f"has no {file}" in cli("validate", root).out
            return
        assert kind == "flipped"
        if checksummed:
            assert_same(found, read_all(getattr(data, name)))


@pytest.mark.parametrize("name", ["droid", "store", "pusht", "umi", "minestudio", "lerobot"])
def test_a_parent_or_child_is_pointed_to_the_dataset(data, copy, name):
    root = copy(getattr(data, name))
    for wrong in [root.parent, *(root.iterdir() if root.is_dir() else [])]:
        with pytest.raises(gr.DatasetError) as raised:
            gr.open_source(wrong)
        assert f"Did you mean {root}" in str(raised.value)


@pytest.mark.parametrize("name", ["droid", "store", "pusht", "umi", "minestudio", "lerobot", "aloha", "robomimic"])
def test_a_read_only_dataset_is_read_and_left_untouched(data, copy, name):
    root = copy(getattr(data, name))
    before = listing(root)
    for file in before:
        file.chmod(0o555)
    assert_same(read_all(root), read_all(getattr(data, name)))
    assert listing(root) == before
    for file in before:
        file.chmod(0o755)
