"""A camera's videos: which frame of which file each step is, and a bounded pool of open decoders."""

import collections
import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from grain_robot.codecs.video import Video, nearest
from grain_robot.sources.cache import memory
from grain_robot.sources.lerobot.meta import Meta
from grain_robot.sources.rows import groups, starts_of
from grain_robot.storage.location import Location

_MOST_IDLE = 32
_lock = threading.Lock()
_idle: collections.deque[tuple[object, Video]] = collections.deque()


@contextlib.contextmanager
def _borrowed(file: Location) -> Iterator[tuple[object, Video]]:
    stat = os.stat(file.path)
    key = (os.getpid(), file.path, stat.st_size, stat.st_mtime_ns)
    with _lock:
        entry = next((each for each in reversed(_idle) if each[0] == key), None)
        if entry:
            _idle.remove(entry)
    entry = entry or (key, Video(file.path))
    try:
        yield entry
    except BaseException:
        entry[1].close()
        raise
    with _lock:
        _idle.append(entry)
        oldest = _idle.popleft() if len(_idle) > _MOST_IDLE else None
    if oldest:
        oldest[1].close()


class Camera:
    """Its methods raise ValueError or OSError on damage."""

    def __init__(self, meta: Meta, name: str) -> None:
        self._meta, self._name = meta, name
        paths, self.file_of_episode = np.unique(meta.paths(name), return_inverse=True)
        self.files = [meta.root / path for path in paths.tolist()]
        self._episodes_in = dict(groups(self.file_of_episode))
        self._first_frames = np.full(len(meta.lengths), -1)
        self._stops = np.full(len(meta.lengths), sys.maxsize)  # Where the next episode begins, if the times say so.

    def describe(self, file: int) -> tuple[tuple[int, int], str]:
        with _borrowed(self.files[file]) as (_, video):
            return video.size, video.codec

    def frames(self, episode: int, steps: np.ndarray) -> Iterator[np.ndarray]:
        """The frames of ascending, distinct steps."""
        file = int(self.file_of_episode[episode])
        with _borrowed(self.files[file]) as (key, video):
            times = video.listed_times() or memory.get(key, video.scan_times)
            if self._first_frames[episode] < 0:
                self._place_episodes(file, video, times)  # type: ignore[arg-type]
            first, length = int(self._first_frames[episode]), int(self._meta.lengths[episode])
            if (found := min(len(times), self._stops[episode]) - first) < length:
                raise ValueError(f"the video has {found} frames for this episode, which has {length} steps")
            yield from video.frames_at([int(times[first + step]) for step in steps.tolist()])

    def _place_episodes(self, file: int, video: Video, times: Sequence[int]) -> None:
        episodes = self._episodes_in[file]
        column = f"videos/{self._name}/from_timestamp"
        seconds = np.array([self._meta.episodes[episode].get(column) for episode in episodes.tolist()], float)
        if len(episodes) == 1 and np.isnan(seconds[0]):
            seconds[0] = 0
        order = np.argsort(seconds, kind="stable")
        counted = starts_of(self._meta.lengths[episodes[order]])
        if counted[-1] == len(times):  # One frame for each row: counting is exact, however far the clock drifted.
            self._first_frames[episodes[order]] = counted[:-1]
        elif not len(times) or abs(video.rate / self._meta.fps - 1) > 0.05:
            raise ValueError(f"it has {len(times)} frames at {video.rate:g} fps for {counted[-1]} rows")
        elif np.isnan(seconds).any():
            raise ValueError(f"it has {len(times)} frames for {counted[-1]} rows, and no {column} places the episodes")
        else:
            firsts = np.array([nearest(times, times[0] + start / video.tick) for start in seconds[order].tolist()])
            self._stops[episodes[order[:-1]]] = firsts[1:]
            self._first_frames[episodes[order]] = firsts
