"""What can be said of an episode only beside all the others."""

import collections
from collections.abc import Sequence

import numpy as np

from grain_robot.scoring.measures.cameras import Stills
from grain_robot.scoring.measures.meter import Measures

_FAR_MORE = 4
_RARE = 0.05  # of the steps
_SAME_GLIMPSES = 6  # Encoding a picture again moves the mean of a sixteenth of it by no more.
_MOST_COMPARED = 64


def frozen_shares(measures: Sequence[Measures]) -> dict[str, np.ndarray]:
    """For each camera, a share for each episode."""
    shares = {}
    for name in sorted({name for own in measures for name in own.frozen}):
        episodes = [episode for episode, own in enumerate(measures) if name in own.frozen]
        found = [measures[episode].frozen[name] for episode in episodes]
        exactly = _shares_of([own.exactly for own in found])
        but_for_noise = _shares_of([own.but_for_noise for own in found])
        if np.quantile(but_for_noise, 0.5, method="lower") > _RARE:  # It often sees nothing move, as on an arm at rest.
            but_for_noise = exactly
        shares[name] = np.zeros(len(measures))
        shares[name][episodes] = np.max([exactly, but_for_noise, [own.is_one_picture for own in found]], axis=0)
    return shares


def _shares_of(episodes: Sequence[Stills]) -> list[float]:
    """A camera that is slow, coarse or far away needs more travel to show a change. Far more than that is a freeze."""
    needed = np.quantile([stills.usual_travel for stills in episodes], 0.5, method="lower")
    return [float(stills.shares[stills.travels > _FAR_MORE * max(needed, 1)].sum()) for stills in episodes]


def originals(measures: Sequence[Measures]) -> np.ndarray:
    """For each episode, the first with the same actions, states and pictures, or -1 if it is that one."""
    found = np.full(len(measures), -1)
    with_digest: dict[bytes, list[int]] = collections.defaultdict(list)
    with_glimpses: dict[tuple[bytes, bytes], int] = {}
    for episode, own in enumerate(measures):
        if own.digest is None:
            continue
        first = with_glimpses.get((own.digest, own.glimpses))
        if first is None:
            candidates = with_digest[own.digest][:_MOST_COMPARED]
            first = next((other for other in candidates if _look_alike(own, measures[other])), episode)
            with_glimpses[own.digest, own.glimpses] = first
        if first == episode:
            with_digest[own.digest].append(episode)
        else:
            found[episode] = first
    return found


def _look_alike(one: Measures, other: Measures) -> bool:
    differences = np.frombuffer(one.glimpses, np.uint8).astype(int) - np.frombuffer(other.glimpses, np.uint8)
    return bool(np.abs(differences).max(initial=0) <= _SAME_GLIMPSES)
