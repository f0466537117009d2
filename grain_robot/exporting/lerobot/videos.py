"""Writes one camera's videos for some episodes."""

import contextlib
import itertools
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from grain_robot import threads
from grain_robot.codecs import encoding, remuxing
from grain_robot.codecs.container import Container
from grain_robot.exporting.lerobot.copying import copied_pieces
from grain_robot.exporting.lerobot.features import Feature
from grain_robot.exporting.lerobot.frames import frames_of
from grain_robot.exporting.lerobot.plan import VIDEO_PATH, Plan, Shard, place_of_file
from grain_robot.exporting.lerobot.records import Written, stats_columns
from grain_robot.exporting.lerobot.stats import PixelSample

_FRAMES_AT_ONCE = 2048  # Their video is held in memory.
# Of a copied episode, only the statistics need pixels. Decoding lerobot's whole sample would take most of the time.
_DECODED_PIXELS = 8 << 20
_FEWEST_DECODED = 16


def write_videos(plan: Plan, shard: Shard, scratch: str, cores: int, episode_done: Callable[[], object]) -> Written:
    """Episodes share a file while one decoder fits them. A file has the number of its first episode."""
    camera = shard.camera
    assert camera is not None
    written = Written({}, [])
    video = None
    height, width, _ = camera.field.shape
    most_decoded = max(_FEWEST_DECODED, _DECODED_PIXELS // (height * width))
    with contextlib.ExitStack() as open_file:
        for run, copied in _with_copies(plan, camera, shard.runs):
            samples = [PixelSample(len(plan.rows_of(episode)), most_decoded if copied else None) for episode in run]
            batches = iter([copied]) if copied else _encoded(plan, camera, run.start, samples[0], cores)
            first = next(batches)
            if video is None or not video.takes(first):
                open_file.close()
                place = place_of_file(run.start)
                video = remuxing.JoinedVideo(pathlib.Path(scratch, f"{run.start}.mp4"), first, plan.rate)
                open_file.callback(video.close)
                written.files[VIDEO_PATH.format(video_key=camera.name, **place)] = video.path
            start = video.frames
            for piece in itertools.chain(first, itertools.chain.from_iterable(batches)):
                video.add(piece)
            for episode, sample in zip(run, samples, strict=True):
                if copied:
                    for _ in frames_of(plan, camera, episode, sample.steps, sample):
                        pass  # The sample sees them.
                stop = start + len(plan.rows_of(episode))
                times = {"from_timestamp": float(start / plan.rate), "to_timestamp": float(stop / plan.rate)}
                record = {f"videos/{camera.name}/{key}": value for key, value in (place | times).items()}
                written.records.append(record | stats_columns(camera.name, sample.stats()))
                start = stop
                episode_done()
    return written._replace(facts=_facts_of(next(iter(written.files.values()))))


def _with_copies(
    plan: Plan, camera: Feature, runs: Sequence[range]
) -> Iterator[tuple[range, list[remuxing.Piece] | None]]:
    """Each run with its stored video. A run that cannot be copied falls apart, so None comes with one episode."""
    for run in runs:
        copied = None if camera.is_resized else copied_pieces(plan.source, camera.field_name, plan.episodes[run])
        if copied and copied[0].codec != camera.codec:
            copied = None
        if copied or len(run) == 1:
            yield run, copied
        else:
            yield from _with_copies(plan, camera, [range(episode, episode + 1) for episode in run])


def _encoded(
    plan: Plan, camera: Feature, episode: int, sample: PixelSample, cores: int
) -> Iterator[list[remuxing.Piece]]:
    """An episode's video, a piece at a time. All have the same settings, and so fit one file."""
    assert camera.codec is not None
    steps = np.arange(len(plan.rows_of(episode)))
    for some in threads.pieces(len(steps), _FRAMES_AT_ONCE):
        arrays = (frames for _, frames in frames_of(plan, camera, episode, steps[some], sample))
        file = encoding.encode(itertools.chain.from_iterable(arrays), camera.field.shape[:2], camera.codec, cores)
        piece = remuxing.whole(file)
        if piece is None or len(piece.packets) != len(steps[some]):
            raise ValueError(f"the {camera.codec} encoder did not give every frame of {camera.name!r}")
        yield [piece]


def _facts_of(file: pathlib.Path) -> dict[str, Any]:
    with file.open("rb") as stream, contextlib.closing(Container(stream)) as container:
        return {"video.codec": container.codec, "video.pix_fmt": container.pixel_format()}
