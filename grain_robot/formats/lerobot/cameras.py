"""A LeRobot camera, whose videos may each hold many episodes."""

from collections.abc import Callable

import numpy as np

from grain_robot.codecs import video_files
from grain_robot.codecs.encoded import StoredFile
from grain_robot.codecs.orientation import AS_STORED
from grain_robot.core.corrections import Correction
from grain_robot.core.rows import groups
from grain_robot.formats.lerobot.meta import Meta
from grain_robot.formats.videos.camera import NO_TIME, Camera, Timeline
from grain_robot.formats.videos.timeline import Matching, Stretch, frame_numbers
from grain_robot.sources import corrections
from grain_robot.sources.info import AboutTheDataset
from grain_robot.storage.location import Location


class LeRobotCamera(Camera):
    def __init__(self, meta: Meta, name: str, timestamps: Callable[[np.ndarray], list[np.ndarray | None]]) -> None:
        """`timestamps(episodes)` returns each episode's timestamps, or None for one whose rows are damaged."""
        self._meta = meta
        self._name = name
        self._timestamps = timestamps
        paths, file_of_episode = np.unique(meta.paths(name), return_inverse=True)
        self.locations = [meta.root / path for path in paths.tolist()]
        super().__init__(meta.snapshot, [location.path for location in self.locations], file_of_episode)
        self._episodes_in = dict(groups(self.file_of_episode))

    def location(self, file: int) -> Location:
        return self.locations[file]

    def size_and_codec(self, file: int) -> tuple[tuple[int, int], str]:
        path = self.paths[file]
        return video_files.size_and_codec(StoredFile(self._meta.snapshot, path), self.indexes.of(path))

    def stored_pixel_format(self, file: int) -> str:
        path = self.paths[file]
        return video_files.pixel_format_of(StoredFile(self._meta.snapshot, path), self.indexes.fetched_before(path))

    def missing_files(self) -> dict[int, str]:
        """The episodes whose video was not there at opening."""
        reasons = {}
        for number, file in enumerate(self.locations):
            if self._meta.snapshot.size(file.path) is None:
                reasons.update(dict.fromkeys(self._episodes_in[number].tolist(), f"{file} is missing. Fetch it again."))
        return reasons

    def _frames_of(self, file: int, seconds: np.ndarray) -> tuple[dict[int, np.ndarray], Matching]:
        episodes = self._episodes_in[file]
        stretches = []
        for episode, timestamps in zip(episodes.tolist(), self._timestamps(episodes), strict=True):
            start = self._seconds(episode, "from")
            stop = self._seconds(episode, "to")
            stretches.append(Stretch(start, stop, int(self._meta.lengths[episode]), timestamps))
        numbers, matching = frame_numbers(seconds, stretches, self._meta.fps)
        return dict(zip(episodes.tolist(), numbers, strict=True)), matching

    def _seconds(self, episode: int, side: str) -> float:
        value = self._meta.episodes[episode].get(f"videos/{self._name}/{side}_timestamp")
        if not isinstance(value, int | float | str | None):
            raise ValueError(f"its {side}_timestamp is {value!r:.40}, not a number")
        return np.nan if value is None else float(value)

    def why_no_frame(self, episode: int, step: int, timeline: Timeline) -> str:
        start = self._seconds(episode, "from")
        (timestamps,) = self._timestamps(np.array([episode]))
        has = f"the video has {timeline.frames} frames, up to {timeline.last_second:.3f} s"
        if timestamps is None or (np.isnan(start) and len(timeline.ticks) > 1):
            return f"{has}, and no videos/{self._name}/from_timestamp and timestamp place this episode in it"
        lacks = timeline.ticks[episode] == NO_TIME
        count = int(lacks.sum())
        advice = "Fetch the file again, or leave the episode out"
        if lacks[-count:].all() and count < len(lacks):
            advice += (
                ", or keep its last steps out of every window, such as with "
                f"config.filters = [gr.transforms.Trim(end={count})]. To convert the dataset, give convert that "
                "config in place of the path"
            )
        return (
            f"{has}, and none of this episode's is within half a frame of "
            f"{np.nan_to_num(start) + timestamps[step]:.3f} s. "
            f"Steps without a frame: {count} of {len(lacks)}. {advice}"
        )

    def corrections(self, file: int) -> list[Correction]:
        found = []
        if self.timeline(file).orientation != AS_STORED:
            found.append(corrections.TURNED_VIDEO)
        if self.timeline(file).matching is Matching.COUNTED_FOR_A_STEP_WITHOUT_FRAME:
            found.append(corrections.COUNTED_FRAMES)
        return found

    def notes(self, episode: int) -> list[str]:
        """What validation should say of the file that starts with this episode."""
        file = int(self.file_of_episode[episode])
        if self._episodes_in[file][0] != episode:
            return []
        note = AboutTheDataset if len(self._episodes_in[file]) > 1 else str
        timeline = self.timeline(file)
        if timeline.matching is not Matching.BY_TIME:
            reason = "the timestamps do not fit its frames, so frames are counted, one for each row"
            return [note(f"{self.locations[file]}: {reason}.")]
        shown = np.unique(np.concatenate(list(timeline.ticks.values())))
        surplus = timeline.frames - int((shown != NO_TIME).sum())
        return (
            [note(f"{self.locations[file]} has {surplus} surplus frames of {timeline.frames}, which no step shows.")]
            if surplus
            else []
        )
