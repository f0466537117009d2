import av
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import grain_robot as gr
from grain_robot import sources as S
from grain_robot import transforms as T
from grain_robot.exporting.lerobot import plan, videos
from tests.exporting.support import Arrays, assert_same_frames, everything_of, export, meta, numbered_frames, packets_in
from tests.formats.recordings.test_cameras import CODECS, packets_and_frames
from tests.support import having
from tests.writers import pictures, recordings
from tests.writers.lerobot import STILL, VIDEO, write_lerobot

CAMERA = "observation.images.image"


@pytest.mark.parametrize(
    ("version", "codec"),
    [
        ("v2.1", "libx264"),
        ("v2.1", "libx265"),
        ("v2.1", "mpeg4"),
        ("v3.0", "libsvtav1"),
        ("v3.0", "libx264"),
        ("v3.0", "libx265"),
    ],
)
def test_whole_video_is_copied(tmp_path, monkeypatch, version, codec):
    """In v3, these episodes do not begin at key frames, so the shards must not part them."""
    monkeypatch.setattr(plan, "_SMALLEST_SHARD", 1)
    root = write_lerobot(tmp_path / "in", [13, 6, 20, 8], version, codec)
    found = export(root, tmp_path / "out")
    assert packets_in(tmp_path / "out") == packets_in(root)
    for name in (VIDEO, STILL):
        assert (everything_of(found, name) == everything_of(gr.open_source(root), name)).all()


def test_minestudios_chunks_are_copied(data, tmp_path):
    found = export(data.minestudio, tmp_path / "out", fields=["image"])
    assert (everything_of(found, CAMERA) == everything_of(gr.open_source(data.minestudio), "image")).all()


@pytest.mark.parametrize("codec", CODECS)
def test_a_recordings_video_is_copied_unless_frames_are_skipped(tmp_path, codec):
    packets, _ = packets_and_frames(codec)
    messages = [recordings.packet(number / 10, data, CODECS[codec][0]) for number, data in enumerate(packets)]
    bag = recordings.write_mcap(tmp_path / "in/episode.mcap", messages)
    source = gr.open_source(bag, streams={"image": "/video"})
    assert (everything_of(export(source, tmp_path / "all"), CAMERA) == everything_of(source, "image")).all()
    slower = gr.open_source(bag, streams={"image": "/video"}, fps=5)
    assert_same_frames(everything_of(export(slower, tmp_path / "half"), CAMERA), everything_of(slower, "image"))


def test_only_the_episodes_that_are_cut_are_encoded_and_with_the_same_codec(tmp_path):
    root = write_lerobot(tmp_path / "in", [14, 20, 8], "v2.1")
    keep = T.Keep("observation.state", lambda state: (state[:, 0] != 1) | (state[:, 1] != 6))
    found = export(having(gr.configs.lerobot(root), filters=[keep]), tmp_path / "out")
    assert found.episode_lengths.tolist() == [14, 6, 13, 8]
    assert (
        np.stack(pictures.read_back(everything_of(found, VIDEO)), 1) == everything_of(found, "observation.state")
    ).all()
    stored = packets_in(root)
    written = packets_in(tmp_path / "out")
    assert (written[:14], written[-8:]) == (stored[:14], stored[-8:])
    assert found._column_of(VIDEO).codec() == "h264 video"
    assert meta(tmp_path / "out")["features"][VIDEO]["info"]["video.codec"] == "h264"


def test_video_that_is_turned_or_has_its_colours_exchanged_is_written_as_it_is_read(tmp_path):
    root = write_lerobot(tmp_path / "in", [9], "v2.1")
    (file,) = root.glob("videos/**/*.mp4")
    frames = pictures.frames(0, 9, (64, 96))
    frames[..., 0] = 250
    file.write_bytes(pictures.video(frames, rate=10))
    bgr = gr.open_source(root, streams={"image": S.Stream(VIDEO, channels="bgr")})
    assert_same_frames(everything_of(export(bgr, tmp_path / "bgr"), "image"), frames[..., ::-1])
    file.write_bytes(pictures.with_display_matrix(file.read_bytes(), -1, 0, 0, -1))
    assert_same_frames(everything_of(export(root, tmp_path / "turned"), VIDEO), frames[:, ::-1, ::-1])


@pytest.mark.parametrize("fps", [30000 / 1001, 12.5, 0.5, 1000])
def test_any_rate_gives_the_right_frames_however_long_an_episode_is(tmp_path, monkeypatch, fps):
    monkeypatch.setattr(videos, "_FRAMES_AT_ONCE", 8)
    frames = numbered_frames([21, 1, 8])
    found = export(Arrays([21, 1, 8], {"image": frames}, fps), tmp_path / "out")
    assert found.fps == fps and found.source_info.videos and not found._check(0)
    assert np.array_equal(pictures.read_back(everything_of(found, CAMERA)), pictures.read_back(frames))


def test_pictures_are_resized_or_kept_as_files(data, tmp_path):
    resized = export(data.lerobot, tmp_path / "resized", image_size=(96, 200), fields=[VIDEO])
    assert resized.fields[VIDEO].shape == (96, 144, 3)
    expected = pictures.read_back(everything_of(gr.open_source(data.lerobot), VIDEO))
    assert np.array_equal(pictures.read_back(everything_of(resized, VIDEO)), expected)
    source = gr.open_source(data.bags, streams={"image": recordings.FRONT})
    stills = export(source, tmp_path / "stills", image_format="jpeg")
    assert stills.read_encoded(CAMERA, np.arange(9)) == source.read_encoded("image", np.arange(9))
    bgr = gr.open_source(data.bags, streams={"image": S.Stream(recordings.FRONT, channels="bgr")})
    exact = export(bgr, tmp_path / "exact", image_format="png")
    assert (everything_of(exact, CAMERA) == everything_of(bgr, "image")).all()


def test_damaged_video_is_named(tmp_path):
    root = write_lerobot(tmp_path / "in", [9, 9], "v2.1")
    file = max(root.glob("videos/**/*.mp4"))
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(gr.DatasetError, match=file.name):
        export(root, tmp_path / "out")


@hypothesis.settings(max_examples=12)
@hypothesis.given(st.sets(st.integers(0, 62), max_size=3), st.lists(st.integers(0, 4), min_size=1, unique=True))
def test_any_steps_of_a_shared_file_get_their_own_frames_and_no_others(data, tmp_path_factory, dropped, episodes):
    source = gr.sources.SourceView(gr.open_source(data.lerobot), episodes)
    config = having(gr.configs.lerobot(source), filters=[T.Keep("index", lambda index: ~np.isin(index, list(dropped)))])
    out = tmp_path_factory.mktemp("steps") / "out"
    found = export(config, out, fields=[VIDEO, "observation.state"])
    shown = np.stack(pictures.read_back(everything_of(found, VIDEO)), 1)
    assert (shown == everything_of(found, "observation.state")).all() and len(packets_in(out)) == len(found)


def codecs_in(root):
    found = set()
    for file in root.glob("videos/**/*.mp4"):
        with av.open(file) as container:
            found.add(container.streams.video[0].codec_context.codec.canonical_name)
    return found


@pytest.mark.parametrize("codecs", [["mpeg4"], ["libx264", "libx265"]])
def test_a_camera_has_one_codec_though_only_some_episodes_could_be_copied(tmp_path, codecs):
    """lerobot joins a camera's files without decoding them."""
    roots = [write_lerobot(tmp_path / codec, [14, 20, 8], "v2.1", codec) for codec in codecs]
    keep = T.Keep("observation.state", lambda state: (state[:, 0] != 1) | (state[:, 1] != 6))
    found = export(having(gr.configs.chunks(roots, {"action": 0}), filters=[keep]), tmp_path / "out")
    assert codecs_in(tmp_path / "out") == {meta(tmp_path / "out")["features"][VIDEO]["info"]["video.codec"]}
    assert (
        np.stack(pictures.read_back(everything_of(found, VIDEO)), 1) == everything_of(found, "observation.state")
    ).all()


def test_a_small_picture_keeps_the_part_that_changes(tmp_path):
    frames = np.zeros((64, 128, 128, 3), np.uint8)
    frames[:, :, :64] = 200, 20, 30
    for bit in range(8):
        frames[np.arange(64) >> bit & 1 == 1, 16 * bit : 16 * bit + 16, 64:] = 255
    found = everything_of(export(Arrays([64], {"image": frames}, 10), tmp_path / "out"), CAMERA)
    assert np.abs(found.astype(int) - frames).mean(axis=(1, 2, 3)).max() < 2
