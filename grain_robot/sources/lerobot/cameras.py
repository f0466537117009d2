"""A camera's videos, and a bounded pool of open files."""

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from grain_robot.codecs import mp4
from grain_robot.codecs.video import Offer, Video
from grain_robot.sources.cache import memory
from grain_robot.sources.lerobot.meta import Meta
from grain_robot.sources.lerobot.timeline import Clip, frame_numbers
from grain_robot.sources.rows import groups
from grain_robot.storage.location import Location
from grain_robot.storage.snapshot import path_of, stamp_of

# Is told the steps that show a frame, and gets a function that gives its pixels, or None if they cannot be had.
StepsOffer: TypeAlias = Callable[[list[int], Callable[[], np.ndarray | None]], None]

_MOST_IDLE = 32
_NO_TIME = np.iinfo(np.int64).min


class _OpenVideo(NamedTuple):
    name: tuple[object, ...]
    descriptor: int  # Of the very file that the video reads, to see if it changes.
    video: Video

    def close(self) -> None:
        self.video.close()
        os.close(self.descriptor)


_lock = threading.Lock()
_idle: collections.deque[_OpenVideo] = collections.deque()


class _Timeline(NamedTuple):
    ticks: dict[int, np.ndarray]  # For each episode, the time of each step's frame, or _NO_TIME.
    frames: int
    last_second: float
    is_counted: bool


class Camera:
    """Its methods raise ValueError or OSError on damage."""

    def __init__(
        self, meta: Meta, name: str, timestamps: Callable[[np.ndarray], list[np.ndarray | None]], pixel_format: str
    ) -> None:
        """`timestamps` gives those of some episodes, with None for an episode whose rows are damaged."""
        self._meta, self._name, self._timestamps, self._pixel_format = meta, name, timestamps, pixel_format
        paths, self.file_of_episode = np.unique(meta.paths(name), return_inverse=True)
        self.files = [meta.root / path for path in paths.tolist()]
        self._episodes_in = dict(groups(self.file_of_episode))
        self._token = object()  # Names this camera in caches, without keeping it alive.

    @contextlib.contextmanager
    def _borrowed(self, file: Location) -> Iterator[_OpenVideo]:
        snapshot, name = self._meta.snapshot, (file.path, self._token, os.getpid())
        with _lock:
            entry = next((each for each in reversed(_idle) if each.name == name), None)
            if entry:
                _idle.remove(entry)
        if entry:
            try:
                snapshot.check(file.path, entry.descriptor)
            except OSError:  # The open file is spoilt, but a good copy may have been moved into its place.
                entry.close()
                entry = None
        entry = entry or self._open(name, file.path)
        try:
            with snapshot.unchanged(file.path, entry.descriptor):
                yield entry
        except BaseException:
            entry.close()
            raise
        with _lock:
            _idle.append(entry)
            oldest = _idle.popleft() if len(_idle) > _MOST_IDLE else None
        if oldest:
            oldest.close()

    def _open(self, name: tuple[object, ...], path: str) -> _OpenVideo:
        descriptor = self._meta.snapshot.open(path)
        read = functools.partial(_read, descriptor)
        try:
            index = memory.get((self._token, path), lambda: self._make_index(path, descriptor))
        except BaseException:
            os.close(descriptor)
            raise
        return _OpenVideo(name, descriptor, Video(path_of(descriptor), read, index))

    def _make_index(self, path: str, descriptor: int) -> mp4.Index | None:
        with self._meta.snapshot.unchanged(path, descriptor):
            return mp4.index_of(functools.partial(_read, descriptor), self._meta.snapshot.size(path) or 0)

    def describe(self, file: int) -> tuple[tuple[int, int], str]:
        with self._borrowed(self.files[file]) as entry:
            return entry.video.container().size, entry.video.container().codec

    def stored_pixel_format(self, file: int) -> str:
        with self._borrowed(self.files[file]) as entry:
            return entry.video.container().pixel_format()

    def missing_files(self) -> dict[int, str]:
        """The episodes whose video was not there at opening."""
        absent = [number for number, file in enumerate(self.files) if self._meta.snapshot.size(file.path) is None]
        return {
            episode: f"{self.files[each]} is missing."
            for each in absent
            for episode in self._episodes_in[each].tolist()
        }

    def _timeline(self, file: int) -> _Timeline:
        return memory.get((self._token, file), functools.partial(self._make_timeline, file))

    def _make_timeline(self, file: int) -> _Timeline:
        with self._borrowed(self.files[file]) as entry:
            ticks, tick = entry.video.times()
        episodes = self._episodes_in[file]
        clips = [
            Clip(
                self._seconds(episode, "from"),
                self._seconds(episode, "to"),
                int(self._meta.lengths[episode]),
                timestamps,
            )
            for episode, timestamps in zip(episodes.tolist(), self._timestamps(episodes), strict=True)
        ]
        numbers, is_counted = frame_numbers(ticks * tick, clips, self._meta.fps)
        padded = np.append(ticks, _NO_TIME)  # NO_FRAME is -1, and so picks this.
        by_episode = {episode: padded[each] for episode, each in zip(episodes.tolist(), numbers, strict=True)}
        return _Timeline(by_episode, len(ticks), float(ticks[-1] * tick) if len(ticks) else 0.0, is_counted)

    def _seconds(self, episode: int, side: str) -> float:
        value = self._meta.episodes[episode].get(f"videos/{self._name}/{side}_timestamp")
        return np.nan if value is None else float(value)

    def frames(
        self, episode: int, steps: dict[int, int], use: Callable[[int, np.ndarray], None], offer: StepsOffer | None
    ) -> None:
        """Calls `use(place, frame)` for each `steps[place]`. A NoFrameError has the place that it concerns.

        `offer` is called for the episode's other frames that are decoded on the way.
        """
        file = self.file_of_episode.item(episode)
        timeline = self._timeline(file)
        ticks = timeline.ticks[episode]
        places_at: dict[int, list[int]] = {}
        for place, step in steps.items():
            places_at.setdefault(ticks.item(step), []).append(place)
        if _NO_TIME in places_at:
            place = places_at[_NO_TIME][0]
            raise NoFrameError(self._why_no_frame(episode, steps[place], timeline), place)
        wanted = sorted(places_at)
        with self._borrowed(self.files[file]) as entry:
            by_time = _by_time(offer, ticks, entry.descriptor) if offer else None
            frames = entry.video.frames_at(wanted, self._pixel_format, by_time)
            for tick in wanted:
                try:
                    frame = next(frames)
                except ValueError as error:
                    raise NoFrameError(str(error), places_at[tick][0]) from error
                for place in places_at[tick]:
                    use(place, frame)
            next(frames, None)  # This frees the decoder for other files.

    def _why_no_frame(self, episode: int, step: int, timeline: _Timeline) -> str:
        start, (timestamps,) = self._seconds(episode, "from"), self._timestamps(np.array([episode]))
        has = f"the video has {timeline.frames} frames, up to {timeline.last_second:.3f} s"
        if timestamps is None or (np.isnan(start) and len(timeline.ticks) > 1):
            return f"{has}, and no videos/{self._name}/from_timestamp and timestamp place this episode in it"
        lacks = timeline.ticks[episode] == _NO_TIME
        count, advice = int(lacks.sum()), "Fetch the file again, or leave the episode out"
        if lacks[-count:].all() and count < len(lacks):
            advice += f", or keep its last steps out of every window, such as with gr.transforms.Trim(end={count})"
        return (
            f"{has}, and none of this episode's is within half a frame of "
            f"{np.nan_to_num(start) + timestamps[step]:.3f} s. "
            f"Steps without a frame: {count} of {len(lacks)}. {advice}"
        )

    def notes(self, episode: int) -> list[str]:
        """What validation should say of the file that starts with this episode."""
        file = int(self.file_of_episode[episode])
        if self._episodes_in[file][0] != episode:
            return []
        timeline = self._timeline(file)
        if timeline.is_counted:
            return [
                f"{self.files[file]}: the timestamps do not fit its frames, so frames are counted, one for each row."
            ]
        shown = np.unique(np.concatenate(list(timeline.ticks.values())))
        surplus = timeline.frames - int((shown != _NO_TIME).sum())
        return (
            [f"{self.files[file]} has {surplus} surplus frames of {timeline.frames}, which no step shows."]
            if surplus
            else []
        )


def _read(descriptor: int, offset: int, size: int) -> bytes:
    return os.pread(descriptor, size, offset)


def _by_time(offer: StepsOffer, ticks: np.ndarray, descriptor: int) -> Offer:
    stamp = stamp_of(descriptor)

    def offer_time(time: int, pixels: Callable[[], np.ndarray | None]) -> None:
        steps = np.flatnonzero(ticks == time).tolist()
        # A change to the file fails the read only at its end, when an offered frame can no longer be taken back.
        if steps and stamp_of(descriptor) == stamp:
            offer(steps, pixels)

    return offer_time


class NoFrameError(ValueError):
    def __init__(self, reason: str, place: int) -> None:
        super().__init__(reason)
        self.place = place
