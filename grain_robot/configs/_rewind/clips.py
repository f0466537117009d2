"""ReWiND's clips: frames up to the anchor, perhaps played backwards again, with progress targets."""

import bisect
import dataclasses
import functools
import re
from collections.abc import Sequence

import numpy as np

from grain_robot import arguments
from grain_robot.codecs.resize import Resize
from grain_robot.configs._sized import size_for
from grain_robot.core.corrections import Correction
from grain_robot.core.field import Field
from grain_robot.core.spec import FLAG, Spec
from grain_robot.errors import ConfigError
from grain_robot.recipes import Anchors, Chunk, KeySpec, Mask, Plan, Reader
from grain_robot.sources.base import EpisodeSource

SHORTEST_CLIP = 3
_UNLABELLED = Correction("rewind_unlabelled", "An episode without an instruction is never given as a mismatch.")


def _task_of(instruction: str) -> str:
    """Instructions that differ only in case, spacing or punctuation are one task."""
    return " ".join(re.findall(r"\w+", instruction.casefold()))


def _tasks_in(source: EpisodeSource, field: str, episodes: np.ndarray) -> dict[str, str]:
    """Each task that opens one of these episodes, with one wording of it."""
    wordings = sorted(set(source._read_by_column(field, source.episode_starts[episodes]).tolist()), reverse=True)
    return dict(sorted({_task_of(text): text for text in wordings if _task_of(text)}.items()))


def _tasks_shown(source: EpisodeSource, field: str, episode: int) -> set[str]:
    wordings = set(source.episode(episode, [field])[field].tolist())
    return {_task_of(text) for text in wordings} - {""}


@dataclasses.dataclass(frozen=True)
class ProgressClip(Reader):
    camera: str
    length: int
    random_start: bool
    rewind_probability: float
    image_size: tuple[int, int] | None
    prompt: str | None
    mismatch_probability: float
    tasks: dict[str, str] = dataclasses.field(default_factory=dict)
    episodes: Sequence[int] = dataclasses.field(default=(), repr=False)  # Those that have anchors.

    def _fields_read(self) -> Sequence[str]:
        return [self.camera] if self.prompt is None else [self.camera, self.prompt]

    def _resize_asked(self) -> Resize | None:
        return self.image_size and Resize(arguments.image_size(self.image_size))

    def bind(self, anchors: Anchors, source: EpisodeSource) -> tuple[Reader, Spec]:
        tasks: dict[str, str] = {}
        if self.mismatch_probability:
            tasks = _tasks_in(source, self.prompt, anchors.distinct_episodes()) if self.prompt else {}
            if len(tasks) < 2:
                name = source.source_info.name
                raise ConfigError(f"mismatch_probability needs two tasks with instructions; {name} has {len(tasks)}.")
        size = size_for(source, self.camera, self.image_size)
        _, frame = Chunk("video", self.camera, image_size=size).bind(anchors, source)
        spec = {"matched": KeySpec(FLAG)} | ({"prompt": KeySpec(Field((), str))} if self.prompt else {})
        windows = {"video": frame["video"].field, "frames": Field((), np.int64), "progress": Field((), np.float32)}
        for key, field in windows.items():
            spec[key] = KeySpec(field, self.length, (Mask(f"masks/{key}"),))
            spec[f"masks/{key}"] = KeySpec(FLAG, self.length)
        episodes = anchors.distinct_episodes().tolist() if tasks else []
        return dataclasses.replace(self, image_size=size, tasks=tasks, episodes=episodes), spec

    def read(self, plan: Plan) -> dict[str, np.ndarray]:
        keys = plan.keys.fold("clip")
        ends = plan.steps
        starts = keys.integers("start", ends - SHORTEST_CLIP + 2) if self.random_start else np.zeros_like(ends)
        forward = ends - starts + 1
        rewinds = keys.uniform("rewind") < self.rewind_probability
        backward = np.where(rewinds, 1 + keys.integers("rewind length", forward - 1), 0)
        count = (forward + backward)[:, None]
        slots = np.arange(self.length)
        # A clip that is too long is evenly subsampled. In a shorter one, the last frame repeats.
        places = np.where(
            count > self.length, slots * (count - 1) // max(self.length - 1, 1), np.minimum(slots, count - 1)
        )
        frames = ends[:, None] - np.abs(places - (forward[:, None] - 1))
        progress = (frames - starts[:, None] + 1) / (plan.lengths - starts)[:, None]
        matched = keys.uniform("mismatch") >= self.mismatch_probability
        batch = {}
        if self.prompt is not None:
            batch["prompt"] = prompts = plan.read(self.prompt, ends)
            draws = keys.uniform("other task")
            for i in np.flatnonzero(~matched).tolist():
                other = self._other_task(plan._source, self.prompt, int(plan.episodes[i]), draws[i])
                if other is None:
                    matched[i] = True
                else:
                    prompts[i] = other
        batch |= {
            "video": plan.read(self.camera, frames, self.image_size),
            "frames": frames,
            "progress": np.where(matched[:, None], progress, 0).astype(np.float32),
            "matched": matched,
        } | {f"masks/{key}": slots < count for key in ("video", "frames", "progress")}
        return batch

    def _corrections(self, source: EpisodeSource) -> list[Correction]:
        found = super()._corrections(source)
        if self.mismatch_probability and self.prompt is not None:
            for episode in self.episodes:
                if not _tasks_shown(source, self.prompt, episode):
                    return [*found, _UNLABELLED]
        return found

    def _other_task(self, source: EpisodeSource, field: str, episode: int, draw: float) -> str | None:
        """None for an episode without an instruction, which may show any task."""
        shown = _tasks_shown(source, field, episode)
        if not shown:
            return None
        own = shown & self.tasks.keys()
        names = self._names
        if len(own) == len(names):
            raise ConfigError(
                f"{source.source_info.name}: episode {episode} shows every task, so no instruction is a mismatch "
                "for it."
            )
        choice = int(draw * (len(names) - len(own)))
        for taken in sorted(bisect.bisect_left(names, task) for task in own):
            if choice >= taken:  # The episode's own tasks are stepped over.
                choice += 1
        return self.tasks[names[choice]]

    @functools.cached_property
    def _names(self) -> list[str]:
        return list(self.tasks)
