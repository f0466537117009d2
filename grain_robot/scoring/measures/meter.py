"""Measures each episode of a scan against the habits of a sample of them, so that memory holds no steps."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from grain_robot import threads
from grain_robot.core.rows import block_of, groups, starts_of
from grain_robot.errors import DatasetError
from grain_robot.formats.scan import Episode, Scan
from grain_robot.progress import progress_bar
from grain_robot.scoring.measures import motion
from grain_robot.scoring.measures.cameras import Frozen, Watch
from grain_robot.scoring.measures.lag import Following, Lag
from grain_robot.scoring.measures.signals import Roles, Signals
from grain_robot.sources.identity import evenly_spaced

_SAMPLED_EPISODES = 48
_SAMPLED_STEPS = 2048  # of each


class Measures(NamedTuple):
    """Of one episode. `digest` is that of its actions and states, and None if it has nothing to compare."""

    frozen: Mapping[str, Frozen]
    largest_jump: float
    step_of_jump: int
    lag: Lag
    idle_share: float
    digest: bytes | None
    glimpses: bytes


class Meter:
    """Threads may share it."""

    def __init__(self, scan: Scan, roles: Roles) -> None:
        """Reads the numbers of some episodes, and no picture."""
        self.roles = roles
        sample = list(_sample(scan, roles)) if roles.names else []
        self._following = Following(sample)
        self._scales = motion.usual_steps([signals.action for signals in sample]) if sample else np.array(np.inf)
        self._stillness = motion.Stillness([_moving_part(signals) for signals in sample] or [np.zeros((1, 0))])

    @property
    def usual_lag(self) -> int:
        return self._following.usual

    def measure(self, length: int, values: Mapping[str, np.ndarray], cameras: Mapping[str, Watch]) -> Measures:
        """`values` has all the steps of the fields in `roles`."""
        if not length:
            return Measures({}, 0.0, 0, Lag(self.usual_lag, False), 0.0, None, b"")
        signals = self.roles.signals(values, length)
        travel = self._stillness.travel(_moving_part(signals))
        glimpses = b"".join(glimpse.tobytes() for watch in cameras.values() for glimpse in watch.glimpses)
        with np.errstate(over="ignore"):
            content = np.hstack(signals).astype(np.float32).tobytes() or glimpses
        return Measures(
            {name: frozen for name, watch in cameras.items() if (frozen := watch.frozen(travel))},
            *motion.largest_jump(signals.action, self._scales),
            self._following.lag_of(signals),
            float((travel == 0).mean()) if len(travel) else 0.0,
            hashlib.blake2b(b"%d/" % length + content, digest_size=16).digest() if content else None,
            glimpses,
        )


def _moving_part(signals: Signals) -> np.ndarray:
    return signals.state if signals.state.size else signals.action


def _sample(scan: Scan, roles: Roles) -> Iterator[Signals]:
    starts = starts_of([shard.episodes for shard in scan.shards])
    chosen = evenly_spaced(int(starts[-1]), _SAMPLED_EPISODES)
    for shard, places in groups(block_of(starts, chosen)):
        for episode in scan.episodes(shard, (chosen[places] - starts[shard]).tolist()):
            if isinstance(episode, DatasetError) or episode.length < 2:
                continue
            with contextlib.suppress(DatasetError):  # The pass over all episodes reports it.
                signals = roles.signals({name: episode.values(name) for name in roles.names}, episode.length)
                start = max(0, (episode.length - _SAMPLED_STEPS) // 2)
                yield Signals(*(values[start : start + _SAMPLED_STEPS].copy() for values in signals))


def for_each_episode(scan: Scan, label: str, work: Callable[[Episode | DatasetError, int, int], None]) -> None:
    """Calls `work` with each episode, its shard and its place there, on all cores and with a progress bar."""
    total = sum(shard.episodes for shard in scan.shards)
    with progress_bar(label, total) as bar, threads.Pool(threads.usable_cores()) as pool:

        def work_through(shard: int) -> None:
            for place, episode in enumerate(scan.episodes(shard)):
                work(episode, shard, place)
                bar.update()
                if pool.closed:
                    break

        for job in [pool.submit(work_through, shard) for shard in range(len(scan.shards))]:
            job.result()
