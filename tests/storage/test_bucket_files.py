"""LeRobot and Zarr in a bucket: the same stream as on a disk, from no more bytes than it needs."""

import collections
import pickle
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import grain_robot as gr
from tests.servers import Reply
from tests.support import assert_same, assert_same_source, having
from tests.writers import replay_buffer
from tests.writers.lerobot import VIDEO, write_lerobot

PRESETS = {
    "droid": gr.configs.droid,
    "lerobot": lambda path: gr.configs.lerobot(path, {VIDEO: [-0.1, 0], "action": [0, 0.1]}),
    "pusht": lambda path: gr.configs.chunks(path, {"img": [-1, 0], "action": range(4)}),
    "umi": lambda path: gr.configs.chunks(path, {"camera0_rgb": 0, "robot0_eef_pos": range(4)}),
}


@pytest.mark.parametrize("name", PRESETS)
def test_a_folder_a_bucket_and_a_store_go_on_from_each_others_states(fake, data, tmp_path, name):
    local = getattr(data, name)
    url = fake.upload(local, f"robots/my données/{local.name}")
    gr.convert(url, tmp_path / "store", num_workers=1)
    loaders = [gr.make_loader(having(PRESETS[name](path), batch_size=4)) for path in (local, url, tmp_path / "store")]
    state = iter(loaders[0]).get_state()
    for number, loader in enumerate(loaders[::-1] + loaders):
        with iter(loader) as it:
            it.set_state(state)
            assert_same(next(it), loaders[0].batch(number))
            state = it.get_state()


def fetched_bytes(fake, ending):
    """How often each byte of such files was asked for."""
    counts = collections.Counter()
    for request in fake.requests:
        if request.method == "GET" and request.path.endswith(ending):
            first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
            counts.update((request.path, each) for each in range(first, last + 1))
    return counts


@pytest.mark.parametrize("memory", ["0", "1024"])
def test_an_index_is_fetched_once_and_a_frame_by_its_packets(fake, tmp_path, monkeypatch, memory):
    monkeypatch.setenv("GRAIN_ROBOT_MEMORY_CACHE_MB", memory)
    root = write_lerobot(tmp_path / "long", [60, 60, 60])
    video = next(root.rglob("*.mp4")).read_bytes()
    source, local = gr.open_source(fake.upload(root, "robots/long")), gr.open_source(root)
    for row in (25, 100, 170):
        np.testing.assert_array_equal(source.read(VIDEO, np.array([row])), local.read(VIDEO, np.array([row])))
    counts, index = fetched_bytes(fake, ".mp4"), video.rindex(b"moov") - 4
    assert {count for (_, place), count in counts.items() if place >= index} == {1}
    assert sum(place < index for _, place in counts) < index / 5


def test_only_the_columns_of_a_large_table_are_fetched(fake, data, copy):
    root = copy(data.lerobot)
    file = root / "data/chunk-000/file-001.parquet"
    table = pq.read_table(file)
    noise = np.random.default_rng(0).random((len(table), 9000))
    pq.write_table(table.append_column("noise", pa.array(list(noise))), file, row_group_size=4)
    source = gr.open_source(fake.upload(root, "robots/large"))
    assert_same(source.episode(2), gr.open_source(root).episode(2))
    assert 0 < len(fetched_bytes(fake, "001.parquet")) < file.stat().st_size / 8


def test_shards_a_deflated_zip_and_scores(fake, data, copy, tmp_path):
    arrays, options = replay_buffer.pusht_arrays([9, 7]), {"img": {"chunks": (2, 24, 24, 3), "shards": (8, 24, 24, 3)}}
    folder = replay_buffer.write_buffer(tmp_path / "a.zarr", arrays, [9, 7], 3, options)
    replay_buffer.zip_folder(folder, tmp_path / "a.zip", "a folder/" * 30, zipfile.ZIP_DEFLATED)
    for path in (folder, tmp_path / "a.zip"):
        source = gr.open_source(fake.upload(path, f"robots/{path.name}"))
        assert_same_source(pickle.loads(pickle.dumps(source)), gr.open_source(folder))
    root = copy(data.lerobot)
    (root / "scores").mkdir()
    table = pa.table({"index": [1], "episode_index": [0], "frame_index": [1], "value": [0.5]})
    pq.write_table(table, root / "scores/quality.parquet")
    assert gr.open_source(fake.upload(root, "robots/cups")).read("scores/quality/value", np.array([1])) == [0.5]


@pytest.mark.parametrize("ending", ["001.mp4", "002.parquet"])
@pytest.mark.parametrize("fault", ["replaced", "deleted", "refused"])
def test_a_fault_that_may_pass_is_no_damage_and_gives_no_wrong_row(fake, data, ending, fault):
    source = gr.open_source(fake.upload(data.lerobot, f"robots/{fault}/{ending}/cups"))
    sent, key = pickle.dumps(source), next(key for key in fake.objects if key.endswith(ending))
    original = fake.objects.pop(key)
    if fault == "replaced":
        fake.objects[key] = original[:-1] + b"?"
    fake.tamper = lambda request, reply: Reply(403) if (fault, request.path) == ("refused", key) else None
    with pytest.raises(gr.DamagedRowError, match=rf"{ending}.*(changed|refused)") as raised:
        source.episode(4)
    assert not raised.value.permanent
    with pytest.raises(gr.DatasetError, match="changed"):
        pickle.loads(sent)
    fake.objects[key], fake.tamper = original, lambda request, reply: None
    assert_same(source.episode(4), gr.open_source(data.lerobot).episode(4))


@pytest.mark.parametrize("file", ["file-001.mp4", "file-002.parquet", "img/1.0.0.0"])
def test_a_cut_off_object_is_damage_with_its_url(fake, data, cli, file):
    url = fake.upload(data.lerobot if "file" in file else data.pusht, "robots/set")
    key = next(key for key in fake.objects if key.endswith(file))
    fake.objects[key] = fake.objects[key][: len(fake.objects[key]) // 2]
    result = cli("validate", url)
    assert result.code == 1 and f"DAMAGE: s3://{key}" in result.out


def test_a_zip_that_may_not_be_read_is_not_called_damaged(fake, data):
    url = fake.upload(data.umi, "robots/umi.zarr.zip")
    fake.tamper = lambda request, reply: Reply(403) if "range" in request.headers else None
    with pytest.raises(gr.DatasetError, match="access is refused"):
        gr.open_source(url)


def test_another_programs_manifest_does_not_make_a_dataset_a_store(fake, data, copy):
    cups, aloha = copy(data.lerobot), copy(data.aloha)
    for root in (cups, aloha):
        (root / "manifest.json").write_text('{"operator": "night shift"}')
    assert (len(gr.open_source(fake.upload(cups, "robots/cups"))), len(gr.open_source(aloha))) == (63, 29)


def spoil_the_next_range(fake):
    """Returns the list that then holds the request whose reply was changed."""
    spoilt = []

    def tamper(request, reply):
        if spoilt or reply.status != 206:
            return None
        spoilt.append(request)
        kept = len(reply.body) // 3
        return reply._replace(body=reply.body[:kept] + bytes(byte ^ 255 for byte in reply.body[kept:]))

    fake.tamper = tamper
    return spoilt


@pytest.mark.parametrize(
    ("name", "key"),
    [("bags", "camera/front/image_raw/compressed"), ("umi", "camera0_rgb"), ("umi", "robot0_eef_pos")],
)
def test_one_wrong_reply_is_no_damage(fake, data, name, key):
    path = getattr(data, name)
    source = gr.open_source(fake.upload(path, f"robots/spoilt/{key}/{path.name}"))
    if name == "bags":
        source.read(key, np.array([0]))  # This fetches its part of the index.
    spoilt = spoil_the_next_range(fake)
    rows = np.array([30])
    np.testing.assert_array_equal(source.read(key, rows), gr.open_source(path).read(key, rows))
    assert spoilt
