"""ReWiND's clips: frames up to the anchor, perhaps played backwards again, with progress targets."""

import bisect
import dataclasses
import functools
import re
from collections.abc import Sequence

import numpy as np

from grain_robot.codecs.resize import Resize
from grain_robot.errors import ConfigError
from grain_robot.readers.read import Plan, Reader, read_rows
from grain_robot.sources import access
from grain_robot.sources.base import EpisodeSource

SHORTEST_CLIP = 3


def _task_of(instruction: str) -> str:
    """Instructions that differ only in case, spacing or punctuation are one task."""
    return " ".join(re.findall(r"\w+", instruction.casefold()))


def tasks_in(source: EpisodeSource, field: str, episodes: np.ndarray) -> dict[str, str]:
    """Each task that opens one of these episodes, with one wording of it."""
    wordings = sorted(set(access.read(source, field, access.episode_starts(source)[episodes]).tolist()), reverse=True)
    return dict(sorted({_task_of(text): text for text in wordings if _task_of(text)}.items()))


@dataclasses.dataclass(frozen=True)
class ProgressClip(Reader):
    camera: str
    length: int
    random_start: bool
    rewind_probability: float
    resize: Resize | None
    prompt: str | None
    mismatch_probability: float
    tasks: dict[str, str] = dataclasses.field(default_factory=dict)

    def fields(self) -> Sequence[str]:
        return [self.camera] if self.prompt is None else [self.camera, self.prompt]

    def read(self, plan: Plan) -> dict[str, np.ndarray]:
        keys, ends = plan.keys.fold("clip"), plan.steps
        starts = keys.integers("start", ends - SHORTEST_CLIP + 2) * self.random_start
        forward = ends - starts + 1
        backward = (1 + keys.integers("rewind length", forward - 1)) * (
            keys.uniform("rewind") < self.rewind_probability
        )
        count, slots = (forward + backward)[:, None], np.arange(self.length)
        # Evenly subsampled if too long; else the last frame repeats.
        places = np.where(
            count > self.length, slots * (count - 1) // max(self.length - 1, 1), np.minimum(slots, count - 1)
        )
        frames = ends[:, None] - np.abs(places - (forward[:, None] - 1))
        progress = (frames - starts[:, None] + 1) / (plan.lengths - starts)[:, None]
        matched = keys.uniform("mismatch") >= self.mismatch_probability
        batch = {
            "video": read_rows(plan, [self.camera], plan.first_rows[:, None] + frames, resize=self.resize),
            "frames": frames,
            "progress": (progress * matched[:, None]).astype(np.float32),
            "matched": matched,
        } | {f"masks/{key}": slots < count for key in ("video", "frames", "progress")}
        if self.prompt is not None:
            batch["prompt"] = prompts = read_rows(plan, [self.prompt], plan.first_rows + ends)
            draws = keys.uniform("other task")
            for i in np.flatnonzero(~matched).tolist():
                prompts[i] = self._other_task(plan.source, self.prompt, int(plan.episodes[i]), draws[i])
        return batch

    def _other_task(self, source: EpisodeSource, field: str, episode: int, draw: float) -> str:
        own = {_task_of(text) for text in set(source.episode(episode, [field])[field].tolist())} & self.tasks.keys()
        names = self._names
        if len(own) == len(names):
            raise ConfigError(
                f"{access.name_of(source)}: episode {episode} shows every task, so no instruction is a mismatch for it."
            )
        choice = int(draw * (len(names) - len(own)))
        for taken in sorted(bisect.bisect_left(names, task) for task in own):
            choice += choice >= taken
        return self.tasks[names[choice]]

    @functools.cached_property
    def _names(self) -> list[str]:
        return list(self.tasks)
