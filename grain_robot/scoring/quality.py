"""`quality`: a row of scores for each episode."""

import logging
from collections.abc import Sequence

import numpy as np

from grain_robot.errors import ConfigError, DatasetError, abridged, describe
from grain_robot.formats.opening import DatasetPath, open_source
from grain_robot.formats.scan import Episode, SourceScan
from grain_robot.scoring.measures import comparing
from grain_robot.scoring.measures.cameras import Watch
from grain_robot.scoring.measures.meter import Measures, Meter, for_each_episode
from grain_robot.scoring.measures.signals import Roles

_log = logging.getLogger("grain_robot")


def quality(
    source: DatasetPath, *, action: str | Sequence[str] | None = None, state: str | Sequence[str] | None = None
) -> dict[str, np.ndarray]:
    """Scores each episode of a dataset, for `gr.transforms.Join` and `gr.transforms.Keep`. It decodes every frame once.

    Args:
        source: A source, or a path as for `gr.open_source`, which opens its split `train`.
        action: The field of the actions, or a list of fields. None tells them by their names.
        state: The field of the robot's measured positions, or a list of fields. None tells them by their names.

    Returns:
        A dict of columns, with a row for each episode. `episode` is its number. `frozen_share` is the share of the
            steps with motion in which the worst camera's picture stands still. `largest_jump` is the largest change of
            an action, in usual steps of the dataset. `lag` is the number of steps by which the state follows the
            action. `idle_share` is the share of steps without motion. `duplicate_of` is the first episode with the same
            actions, states and pictures, or -1.

    Example:
        ```python
        config = gr.configs.chunks("data/bridge", {"action": range(4)})
        config.derived = [T.Join(gr.quality("data/bridge"), on="episode")]
        config.filters = [T.Keep("duplicate_of", lambda first: first < 0)]
        assert gr.make_loader(config).batch(0)["origin"]["episode"].max() < 12
        ```
    """
    scan = SourceScan(open_source(source))
    roles = Roles.of(scan, action, state)
    if not roles.names and action is None and state is None:
        raise ConfigError(
            f"Cannot tell the actions and the state among the fields of {scan.name}: {abridged(scan.fields, 40)}. Name "
            "them with action= and state=, or pass action=[] to score only the cameras."
        )
    for argument, given, told in (("action", action, roles.action), ("state", state, roles.state)):
        if given is None and not told and roles.names:
            _log.warning(
                "No field of %s looks like the %s, so every lag is 0. Pass %s=.", scan.name, argument, argument
            )
    meter = Meter(scan, roles)
    cameras = {name: field for name, field in scan.source._usual_fields.items() if field.kind == "image"}
    found: dict[int, Measures] = {}

    def measure(episode: Episode | DatasetError, shard: int, place: int) -> None:
        if isinstance(episode, DatasetError):
            raise episode
        number = int(scan.members(shard)[place])
        watches = {}
        for name, field in cameras.items():
            try:
                watches[name] = Watch(episode, name, field)
            except ValueError as error:
                message = f"{scan.name}, episode {number}: cannot decode {name!r}: {describe(error)}."
                raise DatasetError(message, episode=number) from error
        found[number] = meter.measure(episode.length, {name: episode.values(name) for name in roles.names}, watches)

    for_each_episode(scan, "Scoring", measure)
    episodes = np.array(sorted(found), np.int64)
    measures = [found[number] for number in episodes.tolist()]
    originals = comparing.originals(measures)
    return {
        "episode": episodes,
        "frozen_share": np.max([np.zeros(len(measures)), *comparing.frozen_shares(measures).values()], axis=0),
        "largest_jump": np.array([own.largest_jump for own in measures]),
        "lag": np.array([own.lag.steps for own in measures], np.int64),
        "idle_share": np.array([own.idle_share for own in measures]),
        "duplicate_of": np.where(originals < 0, -1, episodes[originals]),
    }
